"""Writing a copy of a label table with a generated split."""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from ...errors import UserError, format_parameter
from ...runtime.logging import logger
from ...storage.outputs import require_distinct_output
from ...storage.tables import write_csv
from ..dataset import SPLITS, TEST, TRAIN, UNSPLIT, VAL, Dataset
from ..described_copy import describe_copy, get_description_path, write_described_table
from ..description import Description
from ..editing.copies import check_copy_path, get_table_format, write_table_copy
from ..editing.edits import ColumnEdit
from ..loading import LoadedData, SourceTable, build_dataset, read_source_table
from ..readers.cells import LIST_SEPARATOR, EmbeddedCell
from ..readers.groups import EXPLICIT_GROUP_COLUMN, find_group_column, read_groups
from ..readers.guessing import find_set_column
from ..readers.table import Table
from ..sheet import Sheet, create_column_edit
from ..sources import DataSource, find_description, has_labels_file
from .generation import get_missing_splits, is_usable_split


def write_split_table(
    path: Path, out: Path, group: str | None, assign_splits: Callable[[Dataset], Dataset], overwrite: bool
) -> Dataset:
    """Write the table at `path` to `out` with a `set` column, and return the split data set.

    Every row, column and id is kept. If `path` is a description, a description of `out` is written beside it.

    Args:
        group: The group column, `none`, or None for the source's own.
        assign_splits: Completes the split of a data set.
        overwrite: Whether to replace an `out` that has other content.
    """
    source = _find_split_source(path, out)
    source_table, set_column = _read_unsplit_table(source, out, group)
    loaded = _load_initial_split(source, source_table, set_column)
    dataset = loaded.dataset
    targets = get_missing_splits(dataset.select_rows(dataset.is_labelled))
    if group and not source_table.description.group_column:  # This also disables the grouping by file name.
        dataset = replace(dataset, groups=None, group_column=None)

    if not targets:
        raise UserError(f"{path} has no labelled image to split.")
    dataset = assign_splits(dataset)
    dataset = replace(dataset, split=np.where(dataset.split == UNSPLIT, loaded.dataset.split, dataset.split))
    if not is_usable_split(dataset, targets):
        unit = "pairs" if dataset.split_policy == "compositional" else "images"
        group_condition = " and no group is divided" if dataset.group_column else ""
        raise UserError(
            f"{path} has too few {unit} to hold one out for val and one for test while train keeps half of each "
            f"value's rows{group_condition}. Label more images."
        )

    if source.preset:
        table = _relocate_labels_csv(source_table, dataset, out, group)
        write_table_files(_with_set_column(table, dataset, "set"), None, out, overwrite)
        return replace(dataset, name=out.stem)
    _write_described_copy(Sheet(source, source_table, loaded), loaded, dataset, out, overwrite)
    return replace(dataset, name=out.stem, source=str(get_description_path(out)))


def _find_split_source(path: Path, out: Path) -> DataSource:
    if path.is_dir() and not has_labels_file(path):
        return DataSource.from_image_directory(path, str(path.absolute()))
    return find_description(path) or DataSource.from_labels_csv(path, str(out))


def _load_initial_split(source: DataSource, source_table: SourceTable, set_column: str | None) -> LoadedData:
    """Return the data with its own split if that lacks only val, as training keeps it; otherwise with none."""
    keep_repeated_rows = source.preset is not None
    if set_column:
        with suppress(UserError):  # The column that is to be replaced may be absent or invalid.
            description = source_table.description.with_values(set_column=set_column)
            loaded = build_dataset(source, source_table._replace(description=description), keep_repeated_rows)
            missing_splits = get_missing_splits(loaded.dataset.select_rows(loaded.dataset.is_labelled))
            if missing_splits == (VAL,) and TEST in loaded.dataset.split:
                return loaded
            if not missing_splits:
                logger.warning(f"{source.name} has a complete split of its own, which the copy replaces.")
    return build_dataset(source, source_table, keep_repeated_rows)


def _read_unsplit_table(source: DataSource, out: Path, group: str | None) -> tuple[SourceTable, str | None]:
    """Return the table without a set column and with the group column `group`, and the name of its own set column.

    Also check the outputs' paths.
    """
    if source.preset is None:
        require_distinct_output(get_description_path(out), [source.path])
    if group and source.description.pattern:
        raise UserError(f"{format_parameter('group')} is for a table. Put {{group}} in the `pattern` of {source.path}.")

    replaced_columns: dict[str, str | None] = {"set_column": None}
    if group is not None:
        replaced_columns["group_column"] = None if group.lower() == "none" else group
    # The table is read without the replaced columns, which it may no longer have.
    partial_description = source.description.with_values(**dict.fromkeys(replaced_columns))
    source_table = read_source_table(replace(source, description=partial_description), all_columns=True)
    require_distinct_output(out, [source_table.table.path])
    if source.preset is None and out.suffix.lower() != ".csv":
        check_copy_path(source_table.table, out)
    set_column = source_table.description.set_column or source.description.set_column
    return source_table._replace(description=source_table.description.with_values(**replaced_columns)), set_column


def _relocate_labels_csv(source_table: SourceTable, dataset: Dataset, out: Path, group: str | None) -> Table:
    """Return the table with the cells that give the same images and groups when it is read from `out`."""
    table = source_table.table
    group_column = find_group_column(table, group)
    is_grouping_disabled = bool(group) and group_column is None
    if group_column != find_group_column(table) or is_grouping_disabled:
        table = table.with_column(EXPLICIT_GROUP_COLUMN, read_groups(table, group_column))

    if out.parent.resolve() != dataset.roots[0]:
        table = table.with_column("image", list_relative_paths(dataset, out.parent))
    return table


def _write_described_copy(sheet: Sheet, loaded: LoadedData, dataset: Dataset, out: Path, overwrite: bool) -> None:
    """Write the table with the split of `dataset`, and its description. A row without an image gets train."""
    table = sheet.table
    new_set_title = "czsl split" if table.has_columns(["set"]) else "set"
    set_title = find_set_column(table) or new_set_title
    splits = dict.fromkeys(table.lines, SPLITS[TRAIN])
    lines, rows = sheet.list_line_rows()
    for line, split in zip(lines.tolist(), dataset.split[rows].tolist(), strict=True):
        if split > TRAIN:
            splits[line] = SPLITS[split]

    edits = [create_column_edit(table, set_title, splits)]
    description = describe_copy(sheet, out).with_values(set_column=set_title)
    if out.suffix.lower() == ".csv" and get_table_format(table) != "csv":
        description = description.with_values(sheet=None, encoding=None, separators=_add_list_separators(loaded))
        edits += _list_text_edits(sheet)
    write_table = partial(write_table_copy, table, edits, suffix=out.suffix)
    write_described_table(write_table, description, out, "a split", overwrite)


def _list_text_edits(sheet: Sheet) -> Iterator[ColumnEdit]:
    """Yield the cells that CSV cannot hold as they are: lists, and images, which are replaced by their names."""
    table = sheet.table
    for index, title in enumerate(table.header):
        cells = {line: row[index] for line, row in zip(table.lines, table.rows, strict=True)}
        lists = {line: cell.replace(LIST_SEPARATOR, ";") for line, cell in cells.items() if LIST_SEPARATOR in cell}
        yield ColumnEdit(title, index, False, lists)
    image_name = sheet.description.column_names[0]
    if isinstance(table.get_column(image_name)[0], EmbeddedCell):
        yield create_column_edit(table, image_name, dict(zip(sheet.lines, sheet.dataset.images, strict=True)))


def _add_list_separators(loaded: LoadedData) -> dict[str, list[str] | str]:
    table, description, _ = loaded.source_table
    separators = dict(description.separators)
    for title, column_separators in loaded.separators.items():
        has_lists = any(LIST_SEPARATOR in cell for cell in table.get_column(title))
        if has_lists and ";" not in column_separators:
            separators[title] = [*column_separators, ";"]
    return separators


def _with_set_column(table: Table, dataset: Dataset, set_title: str) -> Table:
    """An unlabelled row gets train, which learns it once it is labelled."""
    return table.with_column(set_title, [SPLITS[TRAIN if split == UNSPLIT else split] for split in dataset.split])


def list_relative_paths(dataset: Dataset, directory: Path) -> list[str]:
    """Return the names under which a labels CSV in `directory` finds the images of `dataset`."""
    directory = directory.resolve()
    if dataset.roots in ((directory, directory / "images"), (directory / "images", directory)):
        return dataset.images.tolist()
    reader = dataset.create_image_reader()
    paths = [reader.find_path(name) or dataset.roots[0] / name for name in dataset.images]
    return [Path(os.path.relpath(path, directory)).as_posix() for path in paths]


def write_table_files(table: Table, description: Description | None, out: Path, overwrite: bool) -> None:
    """Write `table` to `out`, with any description beside it. Without `overwrite`, no other split is replaced."""
    write_table = partial(write_csv, rows=[table.header, *table.rows])
    write_described_table(write_table, description, out, "a split", overwrite)
