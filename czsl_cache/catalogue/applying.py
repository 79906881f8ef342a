"""Turning the labels of a reviewed list into edits of the table. It needs no torch."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, TypedDict

from ..data.dataset import SPLITS, TRAIN
from ..data.editing.edits import ColumnEdit
from ..data.readers.cells import split_cell
from ..data.readers.marks import CHOSEN_MARK, CHOSEN_TITLE, format_confidence_title
from ..data.readers.table import get_title_key
from ..data.schema import OBJ_COLUMN
from ..data.sheet import DEFAULT_SEPARATOR, Sheet, create_column_edit
from ..errors import UserError, format_items
from ..text import normalize_label
from .lists import Change


class AppliedChanges(TypedDict):
    rows: int
    """The number of the table's rows that got a label."""
    cells: dict[str, int]
    """The number of changed cells, by column."""
    chosen: int
    """The number of rows that are newly marked as chosen by a model."""
    new_values: dict[str, dict[str, int]]
    """By column, the values that it did not have, each with its number of cells."""
    new_multi_label: list[str]
    """The columns that had one value in each cell, and now have several in some."""


class _CellChange(NamedTuple):
    column_index: int
    line: int
    values: tuple[str, ...]
    is_chosen: bool


class _UnfitChangeError(Exception):
    """A change does not fit the table as it is now."""


class _ChangeResolver:
    """Finds the cell of a change by its image, so a row that has only moved is still found."""

    def __init__(self, sheet: Sheet) -> None:
        self._sheet = sheet
        self._column_indices = {get_title_key(column.name): i for i, column in enumerate(sheet.dataset.columns)}
        self._rows_by_image: dict[str, list[int]] = defaultdict(list)
        for row, image in enumerate(sheet.dataset.images):
            self._rows_by_image[image].append(row)

    def _split_label(self, label: str, column_index: int) -> tuple[str, ...]:
        """A list may join values with `DEFAULT_SEPARATOR`, whichever the column has, unless they are one value."""
        column = self._sheet.dataset.columns[column_index]
        is_known_value = normalize_label(label) in map(normalize_label, column.values)
        return split_cell(
            label, [] if is_known_value else [DEFAULT_SEPARATOR, *self._sheet.get_separators(column_index)]
        )

    def _find_row(self, change: Change, column_index: int) -> int:
        sheet = self._sheet
        rows = self._rows_by_image.get(change.image, [])
        if not rows:
            raise _UnfitChangeError("no row has this image now")
        if len(rows) > 1:
            numbers = {row: {sheet.lines[row], sheet.find_label_line(row, column_index)} for row in rows}
            rows = [row for row in rows if change.row in (str(sheet.get_row_number(line)) for line in numbers[row])]
        if not rows:
            raise _UnfitChangeError("several rows have this image, and none has the listed number")
        return rows[0]

    def resolve_change(self, change: Change) -> _CellChange | None:
        """Return None if the cell has that label already."""
        column_index = self._column_indices.get(get_title_key(change.column))
        if column_index is None:
            raise _UnfitChangeError(f"'{change.column}' is not a label column")
        row = self._find_row(change, column_index)
        column = self._sheet.dataset.columns[column_index]
        labels = column.get_labels(row)
        current = set(map(normalize_label, labels))
        values = self._split_label(change.label, column_index)
        if current == set(map(normalize_label, values)):
            return None
        if current != set(map(normalize_label, self._split_label(change.previous, column_index))):
            state = repr(DEFAULT_SEPARATOR.join(labels)) if labels else "blank"
            raise _UnfitChangeError(f"{column.name} is {state} in the table, not {change.previous or change.label!r}")
        if column_index == OBJ_COLUMN and len(values) > 1:
            raise _UnfitChangeError(f"{column.name} takes one value, not {change.label!r}")
        if not self._sheet.is_writable(column_index):
            raise _UnfitChangeError(f"{column.name} describes a variant, so it must be edited in the table itself")
        line = self._sheet.find_label_line(row, column_index)
        return _CellChange(column_index, line, tuple(column.respell_values(values)), change.is_chosen)


def _resolve_changes(sheet: Sheet, changes: Sequence[Change], path: Path) -> list[_CellChange]:
    resolver = _ChangeResolver(sheet)
    resolved: dict[tuple[int, int], _CellChange] = {}
    errors = []
    for change in sorted(changes):
        try:
            cell = resolver.resolve_change(change)
            if cell and resolved.setdefault((cell.line, cell.column_index), cell).values != cell.values:
                raise _UnfitChangeError(f"an earlier line gives the same cell of {change.column} another label")
        except _UnfitChangeError as error:
            errors.append(f"line {change.line} (row {change.row or '?'}, {change.image}): {error}")
    if errors:
        raise UserError(
            f"Nothing was written, because these lines of {path} do not fit {sheet.table.path}, which may have changed "
            f"since. Correct or delete them, or write the list again:{format_items(errors, 100)}"
        )
    return list(resolved.values())


def create_change_edits(sheet: Sheet, changes: Sequence[Change], path: Path) -> tuple[list[ColumnEdit], AppliedChanges]:
    """Return the edits for the `changes` of the list at `path`. Raise `UserError` if any row has changed since."""
    table = sheet.table
    cells = _resolve_changes(sheet, changes, path)
    edits = []
    cell_counts = {}
    new_values = {}
    new_multi_label = []
    for index, column in enumerate(sheet.dataset.columns):
        changed = [cell for cell in cells if cell.column_index == index]
        if not changed:
            continue
        separator = sheet.get_separators(index)[0]
        labels = {cell.line: separator.join(cell.values) for cell in changed}
        edits.append(create_column_edit(table, column.name, labels, separator=separator))
        confidence_title = format_confidence_title(column.name)
        if table.has_columns([confidence_title]):  # The label is now the user's.
            edits.append(create_column_edit(table, confidence_title, dict.fromkeys(labels, "")))

        cell_counts[column.name] = len(changed)
        if not column.is_multi_label and any(len(cell.values) > 1 for cell in changed):
            new_multi_label.append(column.name)
        known_values = set(column.values)
        if counts := Counter(value for cell in changed for value in cell.values if value not in known_values):
            new_values[column.name] = dict(counts)

    lines = {cell.line for cell in cells}
    if set_name := sheet.description.set_column:
        read_split = sheet.create_cell_reader(set_name)
        if any(map(read_split, table.lines)):
            edits.append(create_column_edit(table, set_name, {x: SPLITS[TRAIN] for x in lines if not read_split(x)}))
    chosen_lines = {cell.line for cell in cells if cell.is_chosen}
    if chosen_lines:
        edits.append(create_column_edit(table, CHOSEN_TITLE, dict.fromkeys(chosen_lines, CHOSEN_MARK)))
    return edits, AppliedChanges(
        rows=len(lines),
        cells=cell_counts,
        chosen=len(chosen_lines),
        new_values=new_values,
        new_multi_label=new_multi_label,
    )
