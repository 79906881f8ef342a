"""Reading a data set. Every source gives a table, from which one function builds the rows and the label columns."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..images.files import scan_image_files
from ..images.names import normalize_image_name
from .columns import Column, encode_row_pairs
from .dataset import IMPLIED_GROUP_COLUMN, TEST, TRAIN, UNSPLIT, VAL, Dataset, Finding
from .description import Description, resolve_path
from .readers.cells import EmbeddedCell
from .readers.formats import read_any_table
from .readers.groups import EXPLICIT_GROUP_COLUMN, find_group_column, read_groups
from .readers.guessing import create_columns_error
from .readers.image_column import NoImagesError, list_embedded_images, match_images
from .readers.label_columns import LabelColumns, read_label_columns, read_splits
from .readers.labels_csv import check_label_rows, read_labels_csv
from .readers.layout import read_layout_table
from .readers.marks import clear_filled_cells, list_mark_titles, read_chosen_rows
from .readers.pattern import (
    GROUP_FIELD,
    IMAGE_FIELD,
    OBJ_FIELD,
    SET_FIELD,
    create_image_table,
    get_attr_fields,
    read_pattern_table,
)
from .readers.products import expand_image_cells, share_product_labels
from .readers.table import MissingHeaderError, Table
from .readers.variants import attach_variant_options, join_variations, may_have_variants
from .schema import ATTR_COLUMN, OBJ_COLUMN, UNKNOWN, LabelSchema
from .sources import DataSource, find_source

CachedImageLister = Callable[[], list[str]]
"""Returns the files that a description's directory had, for use if it has none now."""

_ZAPPOS_OBJECTS = {
    "Boots.Ankle",
    "Boots.Knee.High",
    "Boots.Mid-Calf",
    "Shoes.Boat.Shoes",
    "Shoes.Clogs.and.Mules",
    "Shoes.Flats",
    "Shoes.Heels",
    "Shoes.Loafers",
    "Shoes.Oxfords",
    "Shoes.Sneakers.and.Athletic.Shoes",
}
"""Any two of them identify UT-Zappos, or a part of it."""


class SourceTable(NamedTuple):
    """The rows of a source, before their cells are interpreted."""

    table: Table
    description: Description
    """The source's description, with the columns that the table itself determines."""
    files: list[str] | None
    """The image files under the source's root. With None, each id is taken as its image's name, as in a preset."""


class LoadedData(NamedTuple):
    dataset: Dataset
    table_rows: np.ndarray
    """The index in `source_table` of each row of `dataset`."""
    source_table: SourceTable
    """With a row for each image, which has its product's labels."""
    separators: dict[str, list[str]]
    images: list[str | None]
    """The image of each row of `source_table`, or None if it has no definite one."""


def load_dataset(data: str | Path, data_dir: Path) -> Dataset:
    """Load a built-in data set by name, a directory, a description or a labels CSV."""
    source = find_source(data, data_dir)
    return build_dataset(source, read_source_table(source)).dataset


def read_source_table(
    source: DataSource,
    all_columns: bool = False,
    list_cached_images: CachedImageLister | None = None,
    uses_files: bool = True,
) -> SourceTable:
    """Return the table of `source`. Without `all_columns`, columns that its description does not name may be absent.

    Without `uses_files`, the ids of a described table are not matched to files, as suits imported embeddings.
    """
    description = source.description
    if source.preset == "layout":
        return SourceTable(read_layout_table(source.path), description.with_values(set_column="set"), None)
    if source.preset == "labels_csv":
        table = read_labels_csv(source.path)
        set_column = "set" if table.has_columns(["set"]) else None
        description = description.with_values(set_column=set_column, group_column=find_group_column(table))
        return SourceTable(table, description, None)
    if not description.table:
        return _read_directory_table(source, _list_image_files(source, list_cached_images))
    table = _read_described_table(source, all_columns)
    has_embedded_images = isinstance(table.get_column(description.column_names[0])[0], EmbeddedCell)
    needs_files = uses_files and not has_embedded_images
    return SourceTable(table, description, _list_image_files(source, list_cached_images) if needs_files else None)


def build_dataset(source: DataSource, source_table: SourceTable, keep_repeated_rows: bool = False) -> LoadedData:
    """Return the data set of a table. Rows without a definite image are omitted."""
    table, description, files = source_table
    table = add_missing_columns(table, description)
    source_table = SourceTable(table, description, files)
    table_findings = []
    if description.table:
        table, filled_finding = clear_filled_cells(table, description)
        table_findings.append(filled_finding)
        table, description = join_variations(table, description)
        table = share_product_labels(table, description)
        table = attach_variant_options(table, description.column_names[0])
        table, description = expand_image_cells(table, description)
        source_table = SourceTable(table, description, files)
    if source.preset == "labels_csv":
        check_label_rows(table, description.set_column)
    images, findings = _read_images(source, source_table)
    rows = np.flatnonzero([image is not None for image in images])
    table = table.select_rows(rows.tolist())

    labels = _read_labels(source, table, description)
    is_labelled = np.any([column.is_known for column in labels.columns], axis=0)
    is_chosen = read_chosen_rows(table)
    split = read_splits(table, description.set_column, is_labelled)
    if is_chosen is not None:
        split[is_chosen & (split != UNSPLIT)] = TRAIN
    group_title = table.get_title(description.group_column) if description.group_column else None
    dataset = Dataset(
        name=source.name,
        source=source.source,
        roots=source.roots,
        images=np.array(images, object)[rows],
        columns=tuple(labels.columns),
        split=split,
        split_policy=description.split,
        split_origin="published" if source.preset == "layout" else "given",
        ids=None if source.preset else _read_ids(table.get_column(description.column_names[0])),
        groups=np.array(read_groups(table, group_title), object) if group_title else None,
        group_column=group_title,
        published=source.preset == "layout",
        label_path=source.label_path,
        has_description_file=source.preset is None,
        text_encoding=table.encoding,
        findings=tuple(finding for finding in findings + labels.findings + table_findings if finding.items),
        has_pairs=_has_pair_rows(labels.columns),
        is_chosen=is_chosen,
    )
    _check_label_space(dataset)

    if source.preset and not group_title and not table.has_columns([EXPLICIT_GROUP_COLUMN]):
        dataset = _add_zappos_groups(dataset)
    if source.preset == "layout":
        dataset = _add_listed_pairs(dataset)
        kept_rows = np.flatnonzero(dataset.images != "")
    elif keep_repeated_rows:
        kept_rows = np.arange(len(dataset))
    else:
        kept_rows = _find_distinct_rows(dataset)
    return LoadedData(dataset.select_rows(kept_rows), rows[kept_rows], source_table, labels.separators, images)


def _read_described_table(source: DataSource, all_columns: bool) -> Table:
    description = source.description
    path = resolve_path(description.table or "", source.path)
    names = description.required_names
    optional = [*description.label_names, *list_mark_titles(description)]
    needs_all_columns = all_columns or may_have_variants(names[0])
    try:
        return read_any_table(
            path, names, description.encoding, description.sheet, None if needs_all_columns else optional
        )
    except MissingHeaderError as error:
        raise create_columns_error(path, names, source.roots[0], description.encoding, description.sheet) from error


def _list_image_files(source: DataSource, list_cached_images: CachedImageLister | None) -> list[str]:
    root = source.roots[0]
    files = scan_image_files(root)
    if not files and list_cached_images:
        files = list_cached_images()
    if files:
        return files
    if root.is_dir():
        raise NoImagesError(f"There are no image files under {root}.")
    raise NoImagesError(f"There is no directory {root}.")


def _read_directory_table(source: DataSource, files: list[str]) -> SourceTable:
    """Return the table of a description without one. It has a label column even if nothing names any."""
    description = source.description.with_values(image_column=IMAGE_FIELD)
    pattern = description.pattern
    if not pattern:
        description = description.with_listed_columns()
        description = description.with_values(obj_column=description.obj_column or OBJ_FIELD)
        return SourceTable(create_image_table(source.roots[0], files), description, files)
    description = description.with_values(
        obj_column=OBJ_FIELD,
        attr_columns=get_attr_fields(pattern),
        set_column=SET_FIELD if f"{{{SET_FIELD}}}" in pattern else None,
        group_column=GROUP_FIELD if f"{{{GROUP_FIELD}}}" in pattern else None,
    )
    return SourceTable(read_pattern_table(source.roots[0], files, pattern), description.with_listed_columns(), files)


def add_missing_columns(table: Table, description: Description) -> Table:
    """Return `table` with a blank column appended for each label column that it lacks."""
    for name in description.label_names:
        if not table.has_columns([name]):
            table = table.with_column(name, [""] * len(table.rows))
    return table


def _read_images(source: DataSource, source_table: SourceTable) -> tuple[list[str | None], list[Finding]]:
    """Return each row's image name, or None if the row is omitted, and the findings on omitted rows and files."""
    table, description, files = source_table
    image_column = description.column_names[0]
    images: list[str | None]
    if source.preset:
        images = [normalize_image_name(cell) if cell else "" for cell in table.get_column(image_column)]
        return images, []
    if files is None:
        cells = table.get_column(image_column)
        embedded_images = list_embedded_images(cells, source.roots[0])
        images = [normalize_image_name(cell) if cell else None for cell in embedded_images or cells]
        blank_rows = [f"row {line}" for line, image in zip(table.lines, images, strict=True) if image is None]
        return images, [Finding("rows_without_image", "These rows are omitted, because they have no id.", blank_rows)]
    if not description.table:
        images = list(table.get_column(image_column))
        findings: list[Finding] = []
        reason = "are not in directories that match the pattern in exactly one way"
    else:
        images, findings = match_images(table, image_column, source.roots[0], files)
        reason = "have no row"
    unused_files = sorted(set(files).difference(images))
    findings.append(Finding("images_without_row", f"These images {reason}, and are omitted.", unused_files))
    return images, findings


def _read_ids(cells: list[str]) -> np.ndarray | None:
    """Return None for images inside the table, unless it gives each its own name."""
    is_embedded = isinstance(cells[0], EmbeddedCell)
    if is_embedded and len(set(cells) - {""}) < len(cells):
        return None
    return np.array(list(map(str, cells)), object)


def _read_labels(source: DataSource, table: Table, description: Description) -> LabelColumns:
    if source.preset is None:
        return read_label_columns(table, description)
    columns = [Column.from_labels(name, table.get_column(name)) for name in description.label_names]
    return LabelColumns(columns, {}, [])


def _has_pair_rows(columns: list[Column]) -> bool:
    if len(columns) < 2:
        return False
    return bool((encode_row_pairs(columns[OBJ_COLUMN], columns[ATTR_COLUMN]) != UNKNOWN).any())


def _check_label_space(dataset: Dataset) -> None:
    obj_column, *attr_columns = dataset.columns
    for column in attr_columns:
        title = f"{dataset.name}, with the column '{column.name}'," if dataset.has_description_file else dataset.name
        LabelSchema(column.values, obj_column.values).check_limits(title)
    LabelSchema([], obj_column.values).check_limits(dataset.name)


def _add_zappos_groups(dataset: Dataset) -> Dataset:
    """Group UT-Zappos by product: its files are named `<product>.<colour>.jpg`. Other data sets are unchanged."""
    if len(_ZAPPOS_OBJECTS.intersection(dataset.objs)) < 2:
        return dataset
    products = [name.rpartition("/")[2].partition(".")[0] for name in dataset.images]
    return replace(dataset, groups=np.array(products, object), group_column=IMPLIED_GROUP_COLUMN)


def _add_listed_pairs(dataset: Dataset) -> Dataset:
    """In the table of the field's layout, each listed pair is a row without an image."""
    is_listed = dataset.images == ""
    listed = {split: np.unique(dataset.pair[is_listed & (dataset.split == split)]) for split in (TRAIN, VAL, TEST)}
    return replace(dataset, listed=listed)


def _find_distinct_rows(dataset: Dataset) -> np.ndarray:
    """Return one of each set of rows with the same image, labels and split: the first with their greatest group."""
    if len(set(dataset.images)) == len(dataset):
        return np.arange(len(dataset))
    labels = np.hstack([dataset.split[:, None], *(column.targets for column in dataset.columns)])
    groups = [""] * len(dataset) if dataset.groups is None else dataset.groups.tolist()
    kept_rows: dict[tuple[str, bytes], int] = {}
    for row, image in enumerate(dataset.images):
        key = image, labels[row].tobytes()
        if key not in kept_rows or groups[row] > groups[kept_rows[key]]:
            kept_rows[key] = row
    return np.sort(list(kept_rows.values()))
