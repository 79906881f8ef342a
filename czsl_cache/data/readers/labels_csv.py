"""A labels CSV, in which each row has exactly one image, one attribute and one object."""

import re
from pathlib import Path

from ...errors import format_items
from ..dataset import UNSPLIT, Dataset
from .formats import detect_format
from .guessing import create_columns_error
from .table import SPREADSHEET_ERROR, MissingHeaderError, Table, parse_split, read_table

_NOUNS = {"image": "image", "attr": "attribute", "obj": "object"}
_LABEL_SEPARATORS = {"attr": re.compile(r"[,;|/\n]"), "obj": re.compile(r"[;|\n]")}


def read_labels_csv(path: Path) -> Table:
    """Return the table at `path`. The error for any other kind of table has the command that describes it."""
    if detect_format(path) != "csv":
        raise create_columns_error(path, (), message=f"{path} is not a labels CSV, so it needs a dataset.toml.")
    try:
        return read_table(path, tuple(_NOUNS))
    except MissingHeaderError as error:
        raise create_columns_error(path, (), message=str(error)) from error


def check_label_rows(table: Table, set_column: str | None) -> None:
    """Raise a single `UserError` that lists all invalid or ambiguous rows."""
    columns = {name: table.get_column(name) for name in _NOUNS}
    if set_column and any(table.get_column(set_column)):
        columns["set"] = table.get_column(set_column)

    errors = []
    for name, cells in columns.items():
        # An image name is invalid only if it is blank or a spreadsheet error, which starts with one of these.
        distinct_cells = {cell for cell in cells if cell[:1] in "#E"} if name == "image" else set(cells)
        reasons = {cell: _find_cell_error(name, cell) for cell in distinct_cells}
        if any(reasons.values()):
            errors += [
                (line, reasons[cell]) for line, cell in zip(table.lines, cells, strict=True) if reasons.get(cell)
            ]
    if errors:
        items = format_items([f"line {line}: {reason}" for line, reason in sorted(errors)], 100)
        message = (
            f"{table.path} has rows that cannot be used. Give each image one attribute and one object "
            f"(join the parts of a single label with spaces or hyphens), or remove its row:{items}"
        )
        raise create_columns_error(table.path, (), message=message)


def has_plain_labels(dataset: Dataset) -> bool:
    """Return whether a labels CSV accepts every attribute and object of `dataset`."""
    labels = {"attr": dataset.attrs, "obj": dataset.objs}
    return not any(_find_cell_error(column, label) for column in labels for label in labels[column])


def _find_cell_error(column: str, cell: str) -> str | None:
    if column == "set":
        return f"the split is {cell!r}, not train, val or test" if parse_split(cell) == UNSPLIT else None
    if not cell:
        return f"the {_NOUNS[column]} is blank"
    if SPREADSHEET_ERROR.fullmatch(cell):
        return f"the {_NOUNS[column]} is the spreadsheet error {cell}"
    has_separator = column in _LABEL_SEPARATORS and _LABEL_SEPARATORS[column].search(cell)
    return f"{cell!r} looks like several {_NOUNS[column]}s" if has_separator else None
