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
_LOOKUP = re.compile(r'"[^"]*"|(?<![\w.])(VLOOKUP|INDEX)\(', re.IGNORECASE)
_RANGE_ARGUMENTS = {"VLOOKUP": 1, "INDEX": 0}
"""The index of the range among the arguments of a function whose third is a column's number in that range."""
_ARGUMENT_TOKEN = re.compile(r"""'[^']*'|"[^"]*"|[(){}\[\],]""")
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
        self._named_starts: dict[str, int] = {}

    def add_name(self, name: str, reference: str, is_on_sheet: bool) -> None:
        """Record the range of a table or of a defined name, if it is on the sheet."""
        if (start := self._find_start(reference, is_on_sheet)) is not None:
            self._named_starts[name.casefold()] = start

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
            if not self._is_moved(match, is_on_sheet):
                return match[0]
            return (match["sheet"] or "") + self.move_ranges(match["range"])

        return _FORMULA_TOKEN.sub(move_token, self._move_column_numbers(formula, is_on_sheet))

    def _is_moved(self, token: re.Match[str], is_on_sheet: bool) -> bool:
        if not token["sheet"]:
            return bool(token["range"]) and is_on_sheet
        name = token["sheet"].removesuffix("!").removeprefix("'").removesuffix("'").replace("''", "'")
        return name.casefold() == self.sheet_name.casefold()

    def _find_start(self, reference: str, is_on_sheet: bool) -> int | None:
        """Return the index of the first column of a range, a name or a whole table on the sheet, or else None."""
        token = _FORMULA_TOKEN.fullmatch(reference)
        if token and self._is_moved(token, is_on_sheet):
            return parse_column(_LETTERS.findall(token["range"])[0])
        return self._named_starts.get(re.sub(r"\[(#\w+)?\]$", "", reference).casefold())

    def _move_column_numbers(self, formula: str, is_on_sheet: bool) -> str:
        """Make each lookup return the same column as before. A spreadsheet would leave its number unchanged."""
        numbers = {}
        for call in _LOOKUP.finditer(formula):
            arguments = _find_arguments(formula, call.end()) if call[1] else []
            if len(arguments) < 3 or not formula[arguments[2]].strip().isdecimal():
                continue
            start = self._find_start(formula[arguments[_RANGE_ARGUMENTS[call[1].upper()]]].strip(), is_on_sheet)
            number = int(formula[arguments[2]])
            if start is not None and number:
                span = arguments[2].start, arguments[2].stop
                numbers[span] = self.move_index(start + number - 1) - self.move_index(start) + 1
        for (first, stop), number in sorted(numbers.items(), reverse=True):
            formula = f"{formula[:first]}{number}{formula[stop:]}"
        return formula


def _find_arguments(formula: str, start: int) -> list[slice]:
    """Return the arguments of the call whose opening parenthesis precedes the offset `start`."""
    arguments = []
    depth = 0
    for token in _ARGUMENT_TOKEN.finditer(formula, start):
        if not depth and token[0] in ",)":
            arguments.append(slice(start, token.start()))
            start = token.end()
        if token[0] in "({[":
            depth += 1
        elif token[0] in ")}]":
            depth -= 1
        if depth < 0:
            break
    return arguments
