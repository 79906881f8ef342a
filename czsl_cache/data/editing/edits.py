"""The changes to a table, in any format."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

Cell = str | float
"""An empty string clears a cell."""


class ColumnEdit(NamedTuple):
    title: str
    column_index: int
    """That of the column in the original table or, if it `is_new`, of the column that it follows."""
    is_new: bool
    cells: Mapping[int, Cell]
    """By the row's entry in `Table.lines`."""
    separator: str = ";"
    """Joins the values of a cell, for a format that stores them as a list."""


def list_insertions(edits: Sequence[ColumnEdit]) -> list[ColumnEdit]:
    """Return the new columns from left to right. Those that follow the same column keep their order."""
    return sorted((edit for edit in edits if edit.is_new), key=lambda edit: edit.column_index)
