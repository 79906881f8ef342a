"""Writing CSV files and workbooks that are safe in a spreadsheet."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from .atomic import write_file

_FORMULA = r"'*[=+\-@\t\r]"
_MAX_COLUMN_WIDTH = 40


def escape_formula(cell: str) -> str:
    return f"'{cell}" if re.match(_FORMULA, cell) else cell


def _escape_formulas(row: Sequence[object]) -> list[object]:
    return [escape_formula(cell) if isinstance(cell, str) else cell for cell in row]


def format_csv(rows: Iterable[Sequence[object]]) -> str:
    """Return CSV text. A cell that a spreadsheet would evaluate as a formula is prefixed with an apostrophe."""
    text = io.StringIO()
    csv.writer(text).writerows(map(_escape_formulas, rows))
    return text.getvalue()


def write_csv(path: Path, rows: Iterable[Sequence[object]]) -> None:
    """Write `format_csv` with the byte-order mark by which Excel recognises UTF-8."""
    write_file(path, format_csv(rows).encode("utf-8-sig", "replace"))


def write_xlsx(path: Path, rows: Sequence[Sequence[object]]) -> None:
    """Write one sheet whose strings are all text, under a frozen header."""
    from openpyxl import Workbook
    from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE, Cell
    from openpyxl.utils import get_column_letter

    workbook = Workbook(write_only=True)
    sheet = workbook.create_sheet()
    sheet.freeze_panes = "A2"
    for number, values in enumerate(zip(*rows, strict=True), 1):
        width = min(max(len(str(value)) for value in values) + 2, _MAX_COLUMN_WIDTH)
        sheet.column_dimensions[get_column_letter(number)].width = width

    def create_cell(value: object) -> object:
        if not isinstance(value, str):
            return value
        cell = Cell(sheet, 1, 1, ILLEGAL_CHARACTERS_RE.sub("", value) or None)
        cell.data_type = "s"
        cell.number_format = "@"  # What the user types stays text too.
        return cell

    for row in rows:
        sheet.append(list(map(create_cell, row)))
    workbook.save(path)


def unescape_formula(cell: str) -> str:
    """Remove the apostrophe added by `format_csv`."""
    return cell[1:] if cell.startswith("'") and re.match(_FORMULA, cell) else cell
