"""Moving a workbook's cell references as a spreadsheet does when columns are inserted."""

import re
from bisect import bisect_left
from collections.abc import Sequence
from functools import cache

from openpyxl.utils import column_index_from_string, get_column_letter

MAX_COLUMN_INDEX = 16383
_CELL = r"\$?[A-Z]{1,3}\$?\d+"
_COLUMN = r"\$?[A-Z]{1,3}"
_FORMULA_TOKEN = re.compile(
    r'"[^"]*"'  # Text.
    r"|(?<![\w.$])(?P<sheet>'(?:[^']|'')+'!|(?:\[\d+\])?[\w.]+(?::[\w.]+)?!)?"
    rf"(?P<range>{_CELL}(?::{_CELL})?|{_COLUMN}:{_COLUMN})(?![\w.(!\[])"
    r"|'(?:[^']|'')+'!"  # A sheet before a name.
    r"|\[(?:[^\[\]]|\[[^\[\]]*\])*\]"  # A table's column.
)
_LETTERS = re.compile("[A-Z]+")


@cache
def format_column(index: int) -> str:
    return get_column_letter(index + 1)


@cache
def parse_column(letters: str) -> int:
    return column_index_from_string(letters) - 1


class ColumnShift:
    """The effect of inserting a column after each of the sorted `indices` of the sheet `sheet_name`."""

    def __init__(self, sheet_name: str, indices: Sequence[int]) -> None:
        self.sheet_name = sheet_name
        self.indices = indices

    @property
    def new_indices(self) -> list[int]:
        """Those of the inserted columns."""
        return [index + count for count, index in enumerate(self.indices, 1)]

    def move_index(self, index: int) -> int:
        if index > MAX_COLUMN_INDEX:  # Letters that name no column.
            return index
        return min(index + bisect_left(self.indices, index), MAX_COLUMN_INDEX)

    def move_ranges(self, ranges: str) -> str:
        """Return cells and ranges, such as `A1 $C$2:D9`, at their new addresses."""
        return _LETTERS.sub(lambda match: format_column(self.move_index(parse_column(match[0]))), ranges)

    def move_formula(self, formula: str, is_on_sheet: bool) -> str:
        """Return `formula` with its references to the sheet moved. Those that name no sheet count if `is_on_sheet`."""

        def move_token(match: re.Match[str]) -> str:
            prefix = match["sheet"] or ""
            name = prefix.removesuffix("!").removeprefix("'").removesuffix("'").replace("''", "'")
            is_moved = name.casefold() == self.sheet_name.casefold() if prefix else is_on_sheet
            return prefix + self.move_ranges(match["range"]) if match["range"] and is_moved else match[0]

        return _FORMULA_TOKEN.sub(move_token, formula)
