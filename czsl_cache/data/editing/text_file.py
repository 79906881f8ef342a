"""Editing a CSV file. Every other field keeps its characters, with its quotes, spaces and line ending."""

import gzip
import io
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from ...errors import UserError
from ...storage.tables import escape_formula
from ..readers.table import SAVE_HINT, Dialect, Table, read_content
from .edits import Cell, ColumnEdit, list_insertions

_LINE_ENDING = re.compile(r"\r\n|\r|\n|\Z")
_TEXT_CHARACTER = re.compile(r'[^\s"\0\u200b\ufeff]')


class _Record(NamedTuple):
    line: int
    """The line on which it ends."""
    fields: list[str]
    ending: str


def _iterate_records(text: str, dialect: Dialect) -> Iterator[_Record]:
    """Divide `text` as the reader does, which also skips spaces and invisible characters before a quote."""
    quoted_part = r'(?:[ \0\u200b\ufeff]*"[^"]*(?:""[^"]*)*")?' if dialect.has_quoting else ""
    field_pattern = re.compile(rf"{quoted_part}[^{re.escape(dialect.delimiter)}\r\n]*")
    line = 0
    start = 0
    while start < len(text):
        ending = _LINE_ENDING.search(text, start)
        assert ending
        content = text[start : ending.start()]
        line += 1
        if '"' not in content:
            fields = content.split(dialect.delimiter)
        else:
            fields = _match_fields(text, start, field_pattern, dialect.delimiter)
            content = dialect.delimiter.join(fields)
            ending = _LINE_ENDING.match(text, start + len(content))
            assert ending
            line += len(io.StringIO(content, newline="").readlines()) - 1
        yield _Record(line, fields, ending[0])
        start = ending.end()


def _match_fields(text: str, start: int, field_pattern: re.Pattern[str], delimiter: str) -> list[str]:
    fields = []
    while match := field_pattern.match(text, start):
        fields.append(match[0])
        if not text.startswith(delimiter, match.end()):
            break
        start = match.end() + 1
    return fields


def _read_text(table: Table) -> str:
    return read_content(table.path).decode(table.encoding or "utf-8")


def number_records(table: Table) -> dict[int, int]:
    """Return, by line, the number that a spreadsheet gives each row. They differ after a cell with a line break."""
    records = _iterate_records(_read_text(table), table.dialect)
    return {record.line: number for number, record in enumerate(records, 1)}


def _format_field(cell: Cell, dialect: Dialect) -> str:
    text = escape_formula(cell) if isinstance(cell, str) else str(cell)
    if dialect.has_quoting and any(character in text for character in f'{dialect.delimiter}"\r\n'):
        return '"' + text.replace('"', '""') + '"'
    return text


def write_text_copy(table: Table, edits: Sequence[ColumnEdit], path: Path, is_compressed: bool) -> None:
    """Write the edited text in the table's encoding. Title rows and empty rows get no new field."""
    dialect = table.dialect
    width = len(table.header)
    row_lines = set(table.lines)
    replacements = [edit for edit in edits if not edit.is_new]
    insertions = list_insertions(edits)[::-1]

    parts = []
    for line, fields, ending in _iterate_records(_read_text(table), dialect):
        is_row = line in row_lines
        is_header = not is_row and line >= table.header_line and any(map(_TEXT_CHARACTER.search, fields))
        if is_row or is_header:  # The header may be repeated among the rows.
            fields += [""] * (width - len(fields))
            for edit in replacements:
                if line in edit.cells:
                    fields[edit.column_index] = _format_field(edit.cells[line], dialect)
            for edit in insertions:
                cell = edit.title if is_header else edit.cells.get(line, "")
                fields.insert(edit.column_index + 1, _format_field(cell, dialect))
        parts += [dialect.delimiter.join(fields), ending]

    try:
        content = "".join(parts).encode(table.encoding or "utf-8")
    except UnicodeEncodeError as error:
        character = error.object[error.start]
        raise UserError(f"The encoding {table.encoding} of {table.path} lacks {character!r}. {SAVE_HINT}") from error
    path.write_bytes(gzip.compress(content, mtime=0) if is_compressed else content)
