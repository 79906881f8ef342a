"""Read the data set that a `dataset.toml` describes."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...errors import UserError, format_items
from ...images.ids import ImageMatcher, scan_image_files
from ...text import normalize_label
from ..columns import Column
from ..dataset import UNSPLIT, Dataset, Finding
from ..description import Description, resolve_path
from ..schema import UNKNOWN
from .cells import detect_separators, split_cell
from .formats import read_any_table
from .groups import read_groups
from .guessing import create_columns_error
from .pattern import GROUP_FIELD, IMAGE_FIELD, OBJ_FIELD, SET_FIELD, get_attr_fields, read_pattern_table
from .table import SPREADSHEET_ERROR, MissingHeaderError, Table, parse_split

_ROUNDED_NUMBER = re.compile(r"\d([.,]\d+)?e\+\d+", re.IGNORECASE)
_TEXT_HINT = "Export the table again with the ids stored as text."


class DescribedData(NamedTuple):
    dataset: Dataset
    table: Table
    table_rows: np.ndarray
    """The index in `table.rows` of each row of `dataset`."""
    separators: dict[str, list[str]]
    """By the name of each label column, whether given or detected."""


def read_described_table(description: Description, path: Path, all_columns: bool = False) -> Table:
    """Return the table of the description at `path`."""
    table_path = resolve_path(description.table or "", path)
    names = description.column_names
    try:
        return read_any_table(table_path, names, description.encoding, description.sheet, all_columns)
    except MissingHeaderError as error:
        images = resolve_path(description.images, path)
        raise create_columns_error(table_path, names, images, description.encoding, description.sheet) from error


def read_described_data(
    description: Description,
    path: Path,
    name: str,
    table: Table | None = None,
    list_cached_images: Callable[[Path, str], list[str]] | None = None,
) -> DescribedData:
    """Return the data set `name` of the description at `path`. Rows without a definite image file are omitted.

    Args:
        table: The result of `read_described_table`, if the caller has it.
        list_cached_images: Given the image directory and `name`, returns the files that were there at extraction.
            It is used if the directory has no images.
    """
    root = resolve_path(description.images, path)
    files = scan_image_files(root) or (list_cached_images(root, name) if list_cached_images else [])
    if not files:
        raise UserError(
            f"There are no image files under {root}." if root.is_dir() else f"There is no directory {root}."
        )
    if pattern := description.pattern:
        description = description.model_copy(update=_get_pattern_columns(pattern))
        table = read_pattern_table(root, files, pattern)
        images = table.get_column(IMAGE_FIELD)
        findings: list[Finding] = []
    else:
        table = table or read_described_table(description, path)
        images, findings = _match_images(table, description.column_names[0], root, files)
    reason = "are not in directories that match the pattern in exactly one way" if pattern else "have no row"
    findings.append(
        Finding("images_without_row", f"These images {reason}, and are omitted.", sorted({*files} - {*images}))
    )

    rows = np.flatnonzero(list(map(bool, images)))
    matched = replace(table, rows=[table.rows[row] for row in rows], lines=[table.lines[row] for row in rows])
    columns, separators = _read_columns(matched, description, findings)
    split = _read_splits(matched, description.set_column)
    dataset = Dataset.from_columns(name, str(path.absolute()), (root,), list(filter(None, images)), columns, split)
    if (dataset.pair == UNKNOWN).all():
        raise UserError(
            f"No row of {table.path} has one value in both '{columns[0].name}' and '{columns[1].name}'. "
            "Put an attribute column first that has a single value in some rows."
        )
    findings = [finding for finding in findings if finding.items]
    dataset = replace(dataset, label_path=path.resolve(), text_encoding=table.encoding, findings=tuple(findings))
    if description.group_column:
        title = table.get_title(description.group_column)
        dataset = replace(dataset, groups=np.array(read_groups(matched, title), object), group_column=title)
    distinct_rows = _find_distinct_rows(dataset)
    return DescribedData(dataset.select_rows(distinct_rows), table, rows[distinct_rows], separators)


def _get_pattern_columns(pattern: str) -> dict[str, object]:
    optional = {f"{field}_column": field for field in (SET_FIELD, GROUP_FIELD) if f"{{{field}}}" in pattern}
    return {"image_column": IMAGE_FIELD, "obj_column": OBJ_FIELD, "attr_columns": get_attr_fields(pattern), **optional}


def _match_images(table: Table, column: str, root: Path, files: Sequence[str]) -> tuple[list[str], list[Finding]]:
    """Return each row's file, which is empty unless exactly one fits, and the findings on the other rows."""
    ids = table.get_column(column)
    matches = ImageMatcher(root, files).match_ids(ids)
    missing, rounded, ambiguous, numeric = (list[str]() for _ in range(4))
    for line, id_, candidates in zip(table.lines, ids, matches, strict=True):
        if not candidates:
            (rounded if _ROUNDED_NUMBER.fullmatch(id_) else missing).append(f"row {line}: {id_ or '(blank)'}")
        elif len(candidates) > 1:
            has_several_stems = len({normalize_label(Path(file).stem) for file in candidates}) > 1
            (numeric if has_several_stems else ambiguous).append(f"row {line}: {id_} fits {', '.join(candidates[:4])}")
    prefix = "These rows are omitted, because"
    findings = [
        Finding("rows_without_image", f"{prefix} no file under {root} fits their id.", missing),
        Finding("rounded_ids", f"{prefix} a spreadsheet rounded their ids. {_TEXT_HINT}", rounded),
        Finding(
            "ambiguous_ids",
            f"{prefix} several files fit their id. Give the directory or the suffix in the id, or a narrower `images`.",
            ambiguous,
        ),
        Finding(
            "ambiguous_numbers",
            f"{prefix} their ids were stored as numbers, and fit several files that differ only in leading or "
            f"trailing zeros. {_TEXT_HINT}",
            numeric,
        ),
    ]
    images = [candidates[0] if len(candidates) == 1 else "" for candidates in matches]
    if not any(images):
        details = "".join(f"\n{message}{format_items(items, 3)}" for _, message, items in findings if items)
        raise UserError(
            f"No id in the column '{table.get_title(column)}' of {table.path} fits exactly one of the "
            f"{len(files):,} image files, such as {files[0]}.{details}"
        )
    return images, findings


def _read_columns(
    table: Table, description: Description, findings: list[Finding]
) -> tuple[list[Column], dict[str, list[str]]]:
    """Return the label columns and their separators, and append to `findings`."""
    titles = list(map(table.get_title, [description.obj_column or "", *description.attr_columns]))
    if repeated := next((title for title in titles if titles.count(title) > 1), None):
        raise UserError(f"The column '{repeated}' of {table.path} is named more than once as a label column.")
    configured = {
        table.header[index]: [value] if isinstance(value, str) else value
        for key, value in description.separators.items()
        if (index := table.find_column(key)) is not None
    }
    blank_values = set(map(normalize_label, description.blank_values))
    columns: list[Column] = []
    separators = {}
    errors: list[str] = []
    several_objects: list[str] = []
    for title in titles:
        cells = table.get_column(title)
        is_object = not columns
        distinct_cells = set(cells)
        separators[title] = configured[title] if title in configured else detect_separators(distinct_cells, is_object)
        labels = {cell: split_cell(cell, separators[title], blank_values) for cell in distinct_cells}
        errors += [f"{title}: {cell}" for cell in sorted(filter(SPREADSHEET_ERROR.fullmatch, distinct_cells))]
        if is_object:
            several_objects = sorted("; ".join(values) for values in labels.values() if len(values) > 1)
            labels = {cell: values if len(values) == 1 else () for cell, values in labels.items()}
        columns.append(Column.from_cells(title, [labels[cell] for cell in cells]))
        if not columns[-1].values:
            raise UserError(f"The column '{title}' of {table.path} has no label in any row that has an image.")
    findings += [
        Finding("spreadsheet_errors", "These spreadsheet errors count as blank cells.", errors),
        Finding(
            "several_objects", f"These cells of '{titles[0]}' have several objects, so count as blank.", several_objects
        ),
    ]
    return columns, separators


def _read_splits(table: Table, column: str | None) -> np.ndarray:
    cells = table.get_column(column) if column else [""] * len(table.rows)
    splits = {cell: parse_split(cell) for cell in set(cells)}
    if any(cells) and UNSPLIT in splits.values():
        errors = [
            f"row {line}: {cell!r}" for line, cell in zip(table.lines, cells, strict=True) if splits[cell] == UNSPLIT
        ]
        raise UserError(f"The column '{column}' of {table.path} must be train, val or test:{format_items(errors)}")
    return np.array([splits[cell] for cell in cells], np.int8)


def _find_distinct_rows(dataset: Dataset) -> np.ndarray:
    """Return one of each set of rows with the same image, labels and split: the first with a group, if any has one."""
    if len(set(dataset.images)) == len(dataset):
        return np.arange(len(dataset))
    labels = np.hstack([dataset.split[:, None], *(column.targets for column in dataset.columns)])
    order = np.arange(len(dataset)) if dataset.groups is None else np.argsort(dataset.groups == "", kind="stable")
    first_rows = {(dataset.images[row], labels[row].tobytes()): row for row in order[::-1].tolist()}
    return np.sort(list(first_rows.values()))
