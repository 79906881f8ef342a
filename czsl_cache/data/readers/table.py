"""Read CSV files in any common delimiter, encoding and header spelling."""

import csv
import gzip
import io
import re
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from itertools import filterfalse, islice
from pathlib import Path
from statistics import median_high
from typing import TYPE_CHECKING, NamedTuple

from ...errors import UserError, create_unknown_name_error, format_items, format_parameter
from ...storage.atomic import format_size
from ...storage.tables import unescape_formula
from ...text import normalize_label
from ..dataset import TEST, TRAIN, UNSPLIT, VAL
from .encoding import DecodedText, decode_text

if TYPE_CHECKING:
    from _csv import Reader

MAX_BYTES = 500_000_000
MAX_HEADER_ROW = 50
_SAMPLE_LENGTH = 1_000_000
_DELIMITERS = ",;\t|"
_GZIP_SIGNATURE = b"\x1f\x8b"
_INVISIBLE_CHARACTERS = re.compile("[\0\u200b\ufeff]")
_END_SENTINEL = "\ufffe"
"""A sentinel after the last row. If it is parsed as part of a cell, a quote is unclosed."""
_SPELLINGS = {
    "image": ("image", "images", "imagepath", "imagefile", "imagename", "img", "filename", "filepath", "file",
              "path", "photo"),
    "attr": ("attr", "attribute", "attrs", "attributes"),
    "obj": ("obj", "object", "objs", "objects"),
    "set": ("set", "split"),
}  # fmt: skip
_SPLIT_SPELLINGS = {"train": TRAIN, "training": TRAIN, "test": TEST, "testing": TEST} | dict.fromkeys(
    ("val", "valid", "validation", "dev"), VAL
)
SPREADSHEET_ERROR = re.compile(
    r"#[¡¿]?[^\W\da-z][^\sa-z]*[!?]|#(N/[ABD]|NV|\u041d/\u0414|I/T|YOK|GETTING_DATA|##+)|Err:\d{3}"
)
"""`#REF!`, `#NAME?` and the like in any language, the translations of `#N/A`, and LibreOffice's error codes."""
_FILE_EXTENSION = re.compile(r"\.[a-z][a-z0-9]{2,3}$", re.IGNORECASE)
csv.field_size_limit(max(csv.field_size_limit(), MAX_BYTES))  # A product's description may exceed the default.

SAVE_HINT = "Save it as CSV in UTF-8 (from a spreadsheet, as 'CSV UTF-8')."


class MissingHeaderError(UserError):
    """No row of the file has the required columns."""


class _StrayQuoteError(UserError):
    """Quotes join several rows, or are never closed."""


class Dialect(NamedTuple):
    delimiter: str = ","
    has_quoting: bool = True


@dataclass(frozen=True)
class Table:
    path: Path
    header: list[str]
    lines: list[int]
    """The line of the file on which each row ends."""
    rows: list[list[str]]
    encoding: str | None = "utf-8"
    """The name of the encoding in which a text file was decoded."""
    sheet: str | None = None
    """The name of the sheet, if the workbook has several."""
    header_line: int = 0
    """The line on which the header ends."""
    dialect: Dialect = Dialect()  # noqa: RUF009
    is_parquet: bool = False
    """If so, `path` may be a directory or a pattern of several files."""

    def find_column(self, name: str) -> int | None:
        """Return the index of the column with the preferred spelling of `name`, or None."""
        if name not in _SPELLINGS and self.header.count(name) == 1:
            return self.header.index(name)
        keys = [normalize_title(title) for title in self.header]
        for spelling in _SPELLINGS.get(name, (get_title_key(name),)):
            if keys.count(spelling) > 1:
                raise UserError(f"{self.path} has two columns named '{spelling}'. Rename or remove one.")
            if spelling in keys:
                return keys.index(spelling)
        return None

    def has_columns(self, names: Iterable[str]) -> bool:
        return all(self.find_column(name) is not None for name in names)

    def select_columns(self, required: Sequence[str], optional: Sequence[str] | None) -> list[int]:
        """Return the sorted indices of these columns or, if `optional` is None, of all."""
        if optional is None:
            return list(range(len(self.header)))
        present = [name for name in optional if self.has_columns([name])]
        return sorted(set(map(self.require_column, [*required, *present])))

    def get_title(self, name: str) -> str:
        return self.header[self.require_column(name)]

    def get_column(self, name: str) -> list[str]:
        index = self.require_column(name)
        return [row[index] for row in self.rows]

    def select_rows(self, rows: Sequence[int]) -> "Table":
        return replace(self, lines=[self.lines[row] for row in rows], rows=[self.rows[row] for row in rows])

    def with_column(self, name: str, cells: Sequence[str]) -> "Table":
        """Return the table with the column `name` replaced, or appended if it has none."""
        header = self.header
        index = self.find_column(name)
        if index is None:
            index = len(header)
            header = [*header, name]
        rows = [[*row[:index], cell, *row[index + 1 :]] for row, cell in zip(self.rows, cells, strict=True)]
        return replace(self, header=header, rows=rows)

    def require_column(self, name: str) -> int:
        """Return the index of a column. Raise `UserError` if the table lacks it."""
        if (index := self.find_column(name)) is None:
            raise create_unknown_name_error(f"column of {self.path}:", name, self.header)
        return index


def normalize_title(title: str) -> str:
    return re.sub(r"[\W_]", "", title.casefold())


def get_title_key(title: str) -> str:
    """Return the key that all spellings of a column's title share."""
    return normalize_title(title) or title


def read_text(path: Path) -> str:
    decoded = _decode_file(path)
    if decoded.alternatives:
        raise UserError(f"The encoding of {path} is uncertain: {' or '.join(decoded.alternatives)}. Save it in UTF-8.")
    return decoded.text


def check_table_file(path: Path) -> None:
    if not path.is_file():
        raise UserError(f"There is no file {path}.")
    if path.stat().st_size > MAX_BYTES:
        raise UserError(f"{path} is over the limit of {format_size(MAX_BYTES)} for a table.")


def remove_invisible_characters(text: str) -> str:
    return _INVISIBLE_CHARACTERS.sub("", text)


def _decompress(path: Path, content: bytes) -> bytes:
    try:
        content = gzip.GzipFile(fileobj=io.BytesIO(content)).read(MAX_BYTES + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"{path} is a damaged gzip file ({error}).") from error
    if len(content) > MAX_BYTES:
        raise UserError(f"{path} is over the limit of {format_size(MAX_BYTES)} for a table when decompressed.")
    return content


def read_content(path: Path) -> bytes:
    """Return the bytes of a table's file, decompressed if it is a gzip file."""
    check_table_file(path)
    content = path.read_bytes()
    return _decompress(path, content) if content.startswith(_GZIP_SIGNATURE) else content


def _decode_file(path: Path, encoding: str | None = None) -> DecodedText:
    """Return the text of a file, which may be compressed, in its given or detected encoding."""
    content = read_content(path)
    try:
        decoded = DecodedText(content.decode(encoding), encoding) if encoding else decode_text(content)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        cause = f"is not in the `encoding` {encoding}" if encoding else "is not text, or mixes encodings"
        raise UserError(f"{path}, line {line}: the file {cause}. {SAVE_HINT}") from error
    except (LookupError, UnicodeError) as error:
        raise UserError(f"Unknown `encoding` {encoding!r} for {path}. Use a name such as utf-8 or cp1252.") from error
    return decoded._replace(text=remove_invisible_characters(decoded.text))


def guess_titles(readings: Iterable[Sequence[list[str]]]) -> list[str]:
    """Return the unique titles of the likeliest header, given the leading rows under each way to read a file.

    The reading with the widest typical row is used. Title rows have fewer cells than its header.
    """
    rows = max(readings, key=lambda rows: median_high(map(len, rows)) if rows else 0)
    width = median_high(sum(map(bool, row)) for row in rows) if rows else 0
    header = next((row for row in rows if sum(map(bool, row)) >= max(0.75 * width, 2)), [])
    counts = Counter(map(normalize_title, header))
    return [title for title in header if title and counts[normalize_title(title)] == 1]


def _create_reader(text: str, delimiter: str, has_quoting: bool = True) -> "Reader":
    lines = io.StringIO(text, newline=None)
    return csv.reader(lines, delimiter=delimiter, quotechar='"' if has_quoting else None, skipinitialspace=True)


def _iterate_rows(reader: "Reader", text: str) -> Iterator[list[str]]:
    """Yield the stripped cells of each row that is not empty. `reader` reads `text`."""
    rows: Iterator[list[str]] = filter(any, (list(map(str.strip, row)) for row in reader))
    if "'" in text:
        rows = (list(map(unescape_formula, row)) for row in rows)
    return rows


def _read_leading_rows(text: str, delimiter: str) -> list[list[str]]:
    sample = text[:_SAMPLE_LENGTH]
    try:
        return list(islice(_iterate_rows(_create_reader(sample, delimiter), sample), MAX_HEADER_ROW))
    except csv.Error:
        return []


def read_table(path: Path, required: Sequence[str], encoding: str | None = None) -> Table:
    """Find the separator and the header row that give the `required` columns, and read what follows.

    The first of `required` identifies a row. Without any, the header is guessed.
    """
    decoded = _decode_file(path, encoding)
    titles = required or guess_titles(_read_leading_rows(decoded.text, delimiter) for delimiter in _DELIMITERS)
    if not titles:
        raise MissingHeaderError(f"{path} has no header row with several columns. {SAVE_HINT}")

    for delimiter in _DELIMITERS:
        try:
            table = _parse_table(path, decoded, titles, delimiter, has_quoting=True)
        except _StrayQuoteError:
            table = _parse_unquoted_table(path, decoded, titles, delimiter, required)
            if table is None:
                raise
        if table is not None:
            if not table.rows:
                raise UserError(f"{path} has no rows under its header.")
            _check_encoding(table, required, decoded.alternatives)
            return table

    if decoded.alternatives and not all(map(str.isascii, titles)):
        raise _create_encoding_error(path, "its header", decoded.alternatives)
    raise MissingHeaderError(f"{path} has no header row with the columns {', '.join(titles)}.")


def _parse_table(
    path: Path, decoded: DecodedText, required: Sequence[str], delimiter: str, has_quoting: bool
) -> Table | None:
    """Return None if no row has the `required` columns under this `delimiter`."""
    text = f"{decoded.text}\n{_END_SENTINEL}"
    reader = _create_reader(text, delimiter, has_quoting)
    table = _find_header(path, _iterate_rows(reader, text), required, decoded.encoding)
    if table is not None:
        table = replace(table, header_line=reader.line_num, dialect=Dialect(delimiter, has_quoting))
        try:
            _append_rows(table, reader, text, required)
        except csv.Error as error:
            raise UserError(f"{path}, line {reader.line_num}: {error}.") from error
    return table


def _parse_unquoted_table(
    path: Path, decoded: DecodedText, titles: Sequence[str], delimiter: str, required: Sequence[str]
) -> Table | None:
    """Return the table with its quotes as text, as in Amazon's reports, unless a `required` cell then is doubtful."""
    try:
        table = _parse_table(path, decoded, titles, delimiter, has_quoting=False)
    except UserError:
        return None
    if table is None or any(cell.startswith('"') for name in required for cell in table.get_column(name)):
        return None
    # A line of a cell that was meant to be quoted has too few cells.
    lines = io.StringIO(decoded.text, newline=None).readlines()
    min_width = len(table.header) // 2 + 1 if delimiter == "\t" else len(table.header)
    return table if all(lines[line - 1].count(delimiter) + 1 >= min_width for line in table.lines) else None


def _check_encoding(table: Table, required: Sequence[str], alternatives: Sequence[str]) -> None:
    """Raise `UserError` if an uncertain encoding affects a cell of a `required` column."""
    for name in required if alternatives else ():
        if cell := next(filterfalse(str.isascii, table.get_column(name)), None):
            raise _create_encoding_error(table.path, repr(cell), alternatives)


def _create_encoding_error(path: Path, example: str, alternatives: Sequence[str]) -> UserError:
    return UserError(
        f"The encoding of {path} is uncertain, so {example} may be misread. The likeliest are "
        f"{', '.join(alternatives)}. Name it with {format_parameter('encoding')} of `czsl data init`, or with the key "
        f"`encoding` of its output. Or {SAVE_HINT[0].lower()}{SAVE_HINT[1:]}"
    )


def _find_header(path: Path, rows: Iterator[list[str]], required: Sequence[str], encoding: str) -> Table | None:
    """Consume `rows` up to the first with the `required` columns, and return an empty table with that header."""
    with suppress(csv.Error):
        for header in islice(rows, MAX_HEADER_ROW):
            table = Table(path, header, [], [], encoding)
            if table.has_columns(required):
                return table
    return None


def _append_rows(table: Table, reader: "Reader", text: str, required: Sequence[str]) -> None:
    """Append the remaining rows of `reader`, which reads `text`, except repetitions of the header."""
    width = len(table.header)
    has_quotes = '"' in text and reader.dialect.quotechar is not None
    surplus_lines = []
    get_lines = cache(lambda: io.StringIO(text, newline=None).readlines())
    previous_line = reader.line_num
    for row in _iterate_rows(reader, text):
        if row[-1].endswith(_END_SENTINEL):
            if row == [_END_SENTINEL]:
                break
            line = reader.line_num - row[-1].count("\n")
            raise _StrayQuoteError(f"{table.path}, line {line}: a quote is never closed. Close or remove it.")

        if has_quotes and reader.line_num > previous_line + 1:
            lines = get_lines()[previous_line : reader.line_num]
            indices = _find_row_lines(table, required, lines, reader.dialect.delimiter)
            if len(indices) > 1:
                raise _StrayQuoteError(
                    f"{table.path}, lines {previous_line + 1 + indices[0]} to {reader.line_num}: stray quotes join "
                    "these rows into one cell. Remove them, or quote each such cell and double its quotes."
                )
        previous_line = reader.line_num

        if len(row) != width:
            if any(row[width:]):
                surplus_lines.append(f"line {reader.line_num}")
            row = row[:width] + [""] * (width - len(row))
        if row != table.header:
            table.lines.append(reader.line_num)
            table.rows.append(row)

    if surplus_lines:
        raise UserError(
            f"{table.path} has rows with more cells than the header. Put quotes around each cell that has a "
            f"separator:{format_items(surplus_lines, limit=None)}"
        )


def _find_row_lines(table: Table, required: Sequence[str], lines: list[str], delimiter: str) -> list[int]:
    """Return the indices of the `lines` of a CSV record that would each be a row if quotes were literal.

    A record with an intended multi-line cell has at most one such line.
    """
    if sum(not line.isspace() for line in lines) < 2:
        return []
    split_lines = [[cell.strip().strip('"') for cell in line.split(delimiter)] for line in lines]
    image_index = table.find_column(required[0])
    has_file_names = any(_FILE_EXTENSION.search(cell) for cells in split_lines for cell in cells)

    def is_row(cells: list[str]) -> bool:
        if sum(map(bool, cells)) < len(required):
            return False
        if image_index is None or not has_file_names:
            return len(cells) >= len(table.header)
        # A quoted delimiter in an earlier cell shifts the file name to the right.
        shift = max(len(cells) - len(table.header), 0)
        return any(map(_FILE_EXTENSION.search, cells[image_index : image_index + shift + 1]))

    return [index for index, cells in enumerate(split_lines) if is_row(cells)]


def parse_split(cell: str) -> int:
    """Return the split that `cell` names, or UNSPLIT for an unknown spelling."""
    return _SPLIT_SPELLINGS.get(normalize_label(cell), UNSPLIT)
