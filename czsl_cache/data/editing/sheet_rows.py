"""Editing the rows of a worksheet's XML as text: a tree of millions of cells would need gigabytes."""

import html
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from xml.sax.saxutils import escape

from openpyxl.formula.translate import Translator

from .edits import Cell, ColumnEdit, list_insertions
from .references import ColumnShift, format_column, parse_column

_ROW = re.compile(r"<((?:\w+:)?)row\b([^>]*?)(?:/>|>(.*?)</\1row>)", re.DOTALL)
_CELL = re.compile(r"<(?:\w+:)?c\b([^>]*?)(?:/>|>(.*?)</(?:\w+:)?c>)", re.DOTALL)
_FORMULA = re.compile(r"<((?:\w+:)?)f\b([^>]*?)(?:/>|>(.*?)</\1f>)", re.DOTALL)
_ROW_NUMBER = re.compile(r"""\sr=["'](\d+)["']""")
_ADDRESS = re.compile(r"""\sr=["']([A-Z]+)\d+["']""")
_STYLE = re.compile(r"""\ss=["']\d+["']""")
_SPANS = re.compile(r"""\sspans=["'][^"']*["']""")
_SHARED_INDEX = re.compile(r"""\ssi=["'](\d+)["']""")
_RANGE_ATTRIBUTE = re.compile(r"""(\s(?:ref|r1|r2)=["'])([^"']*)""")
_NOT_LITERAL = re.compile(r"[\x00-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")
"""A cell's text has these as `_xHHHH_`."""


class RowEditor:
    """Moves the cells and the formulas of one worksheet, and applies any edits to it."""

    def __init__(self, shift: ColumnShift, is_edited_sheet: bool) -> None:
        self._shift = shift
        self._is_edited_sheet = is_edited_sheet
        self._cells: dict[int, dict[int, Cell]] = defaultdict(dict)
        """By row number and new column index."""
        self._header_number = 0
        self._shared_formulas: dict[str, Translator] = {}

    def add_edits(self, edits: Sequence[ColumnEdit], header_number: int, tops: Mapping[tuple[int, int], int]) -> None:
        """`tops` has, by row number and column index, the first row of a merged cell, which holds its value."""
        self._header_number = header_number
        for edit in edits:
            if not edit.is_new:
                index = self._shift.move_index(edit.column_index)
                for number, cell in edit.cells.items():
                    self._cells[tops.get((number, edit.column_index), number)].setdefault(index, cell)
        for index, edit in zip(self._shift.new_indices, list_insertions(edits), strict=True):
            self._cells[header_number][index] = edit.title
            for number, cell in edit.cells.items():
                self._cells[number][index] = cell

    def iterate_rows(self, text: str, start: int, end: int) -> Iterator[str]:
        """Yield the XML of each row between these offsets of `text`."""
        number = 0
        for match in _ROW.finditer(text, start, end):
            prefix, attributes, content = match.groups("")
            stated_number = _ROW_NUMBER.search(attributes)
            number = int(stated_number[1]) if stated_number else number + 1
            cells = self._edit_cells(prefix, number, content)
            yield f"<{prefix}row{_SPANS.sub('', attributes)}>{cells}</{prefix}row>"

    def _edit_cells(self, prefix: str, number: int, row_content: str) -> str:
        cells: dict[int, tuple[str, str]] = {}
        index = -1
        for attributes, content in _CELL.findall(row_content):
            if address := _ADDRESS.search(attributes):
                index = parse_column(address[1])
                attributes = attributes.replace(address[0], "")
            else:
                index += 1
            if formula := _FORMULA.search(content):
                content = content.replace(formula[0], self._move_formula(formula, f"{format_column(index)}{number}"))
            cells[self._shift.move_index(index) if self._is_edited_sheet else index] = attributes, content

        for index, cell in sorted(self._cells.get(number, {}).items()):
            # A new title looks like the one before it.
            styled_index = index - 1 if number == self._header_number else index
            style = _STYLE.search(cells[styled_index][0]) if styled_index in cells else None
            cells[index] = _format_cell(prefix, style[0] if style else "", cell)
        return "".join(
            f'<{prefix}c r="{format_column(index)}{number}"{attributes}>{content}</{prefix}c>'
            for index, (attributes, content) in sorted(cells.items())
        )

    def _move_formula(self, match: re.Match[str], address: str) -> str:
        """A shared formula is written out in each cell, since its copies may no longer move alike."""
        prefix, attributes, escaped = match.groups("")
        formula = html.unescape(escaped)
        if shared_index := _SHARED_INDEX.search(attributes):
            if formula:
                self._shared_formulas[shared_index[1]] = Translator(f"={formula}", address)
            formula = self._shared_formulas[shared_index[1]].translate_formula(address).removeprefix("=")
            attributes = ""
        if self._is_edited_sheet:
            attributes = _RANGE_ATTRIBUTE.sub(lambda found: found[1] + self._shift.move_ranges(found[2]), attributes)
        formula = self._shift.move_formula(formula, self._is_edited_sheet)
        return f"<{prefix}f{attributes}>{escape(formula)}</{prefix}f>"


def escape_text(text: str) -> str:
    return _NOT_LITERAL.sub(lambda match: f"_x{ord(match[0]):04X}_", text)


def _format_cell(prefix: str, style: str, cell: Cell) -> tuple[str, str]:
    """Return a cell's attributes and content. An inline string is text, whatever its first character."""
    if not isinstance(cell, str):
        return style, f"<{prefix}v>{cell}</{prefix}v>"
    if not cell:
        return style, ""
    text = f'<{prefix}t xml:space="preserve">{escape(escape_text(cell))}</{prefix}t>'
    return f'{style} t="inlineStr"', f"<{prefix}is>{text}</{prefix}is>"
