"""Reading the label columns and the split column of a table."""

from functools import cache
from typing import NamedTuple

import numpy as np

from ...errors import UserError, format_items
from ...text import normalize_label
from ..columns import Column
from ..dataset import UNSPLIT, Finding
from ..description import Description
from .cells import detect_separators, keep_deepest_category, split_cell
from .table import SPREADSHEET_ERROR, Table, parse_split


class LabelColumns(NamedTuple):
    columns: list[Column]
    separators: dict[str, list[str]]
    """By the name of each column, whether given or detected."""
    findings: list[Finding]


def read_label_columns(table: Table, description: Description) -> LabelColumns:
    """Return the object column and the attribute columns. A cell may be blank, or have several values."""
    titles = [table.get_title(name) for name in description.label_names]
    for title in titles:
        if titles.count(title) > 1:
            raise UserError(f"The column '{title}' of {table.path} is named more than once as a label column.")
    obj_title = titles[0]
    configured = _get_configured_separators(table, description)
    blank_values = set(map(normalize_label, description.blank_values))

    columns = []
    separators = {}
    errors = []
    several_objects = []
    for title in titles:
        cells = table.get_column(title)
        if title == obj_title:
            cells = list(map(cache(keep_deepest_category), cells))
        distinct_cells = set(cells)
        if title in configured:
            separators[title] = configured[title]
        else:
            separators[title] = detect_separators(distinct_cells, is_object=title == obj_title)
        labels = {cell: split_cell(cell, separators[title], blank_values) for cell in distinct_cells}
        errors += [f"{title}: {cell}" for cell in sorted(filter(SPREADSHEET_ERROR.fullmatch, distinct_cells))]
        if title == obj_title:
            several_objects = sorted("; ".join(values) for values in labels.values() if len(values) > 1)
            labels = {cell: values if len(values) == 1 else () for cell, values in labels.items()}
        column = Column.from_cells(title, [labels[cell] for cell in cells])
        columns.append(column.add_values(description.get_values(title)))

    several_message = f"These cells of '{obj_title}' have several objects, so count as blank."
    findings = [
        Finding("spreadsheet_errors", "These spreadsheet errors count as blank cells.", errors),
        Finding("several_objects", several_message, several_objects),
    ]
    return LabelColumns(columns, separators, findings)


def _get_configured_separators(table: Table, description: Description) -> dict[str, list[str]]:
    separators = {}
    for name, value in description.separators.items():
        if table.has_columns([name]):
            separators[table.get_title(name)] = [value] if isinstance(value, str) else value
    return separators


def read_splits(table: Table, column: str | None, is_labelled: np.ndarray) -> np.ndarray:
    """Return each row's split. All are UNSPLIT without a `column`, or if all its cells are blank.

    Otherwise only a row without labels may have a blank cell.
    """
    cells = table.get_column(column) if column else [""] * len(table.rows)
    splits_by_cell = {cell: parse_split(cell) for cell in set(cells)}
    splits = np.array([splits_by_cell[cell] for cell in cells], np.int8)
    invalid_rows = np.flatnonzero(splits == UNSPLIT).tolist() if any(cells) else []
    if errors := [f"row {table.lines[row]}: {cells[row]!r}" for row in invalid_rows if cells[row] or is_labelled[row]]:
        raise UserError(f"The column '{column}' of {table.path} must be train, val or test:{format_items(errors)}")
    return splits
