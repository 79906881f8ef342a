"""Writing CSV files that are safe in a spreadsheet."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from .atomic import write_file

_FORMULA = r"'*[=+\-@\t\r]"


def _escape_formulas(row: Sequence[object]) -> list[object]:
    return [f"'{cell}" if isinstance(cell, str) and re.match(_FORMULA, cell) else cell for cell in row]


def format_csv(rows: Iterable[Sequence[object]]) -> str:
    """Return CSV text. A cell that a spreadsheet would evaluate as a formula is prefixed with an apostrophe."""
    text = io.StringIO()
    csv.writer(text).writerows(map(_escape_formulas, rows))
    return text.getvalue()


def write_csv(path: Path, rows: Iterable[Sequence[object]]) -> None:
    """Write `format_csv` with the byte-order mark by which Excel recognises UTF-8."""
    write_file(path, format_csv(rows).encode("utf-8-sig", "replace"))


def unescape_formula(cell: str) -> str:
    """Remove the apostrophe added by `format_csv`."""
    return cell[1:] if cell.startswith("'") and re.match(_FORMULA, cell) else cell
