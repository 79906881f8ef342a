"""Read CSV files in any common delimiter, encoding and header spelling."""

import csv
import gzip
import io
import re
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import islice, takewhile
from pathlib import Path
from statistics import median_high

from ...errors import UserError, create_unknown_name_error, format_items
from ...images.names import normalize_image_name
from ...storage.atomic import format_size
from ...storage.tables import unescape_formula
from ...text import normalize_label
from ..dataset import TEST, TRAIN, UNSPLIT, VAL, Row
from .encoding import decode_text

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
_LABEL_SEPARATORS = {"attr": re.compile(r"[,;|/\n]"), "obj": re.compile(r"[;|\n]")}
SPREADSHEET_ERROR = re.compile(
    r"#[¡¿]?[^\W\da-z][^\sa-z]*[!?]|#(N/[ABD]|NV|\u041d/\u0414|I/T|YOK|GETTING_DATA|##+)|Err:\d{3}"
)
"""`#REF!`, `#NAME?` and the like in any language, the translations of `#N/A`, and LibreOffice's error codes."""
_FILE_EXTENSION = re.compile(r"\.[a-z][a-z0-9]{2,3}$", re.IGNORECASE)
SAVE_HINT = "Save it as CSV in UTF-8 (from a spreadsheet, as 'CSV UTF-8')."
_NOUNS = {"image": "image", "attr": "attribute", "obj": "object"}


class MissingHeaderError(UserError):
    """No row of the file has the required columns."""


class InvalidRowsError(UserError):
    """Rows of a labels CSV do not have exactly one image, attribute and object."""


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

    def find_column(self, name: str) -> int | None:
        """Return the index of the column with the preferred spelling of `name`, or None."""
        if name not in _SPELLINGS and self.header.count(name) == 1:
            return self.header.index(name)
        keys = [normalize_title(title) for title in self.header]
        for spelling in _SPELLINGS.get(name, (normalize_title(name) or name,)):
            if keys.count(spelling) > 1:
                raise UserError(f"{self.path} has two columns named '{spelling}'. Rename or remove one.")
            if spelling in keys:
                return keys.index(spelling)
        return None

    def has_columns(self, names: Iterable[str]) -> bool:
        return all(self.find_column(name) is not None for name in names)

    def get_title(self, name: str) -> str:
        return self.header[self.require_column(name)]

    def get_column(self, name: str) -> list[str]:
        index = self.require_column(name)
        return [row[index] for row in self.rows]

    def require_column(self, name: str) -> int:
        """Return the index of a column. Raise `UserError` if the table lacks it."""
        if (index := self.find_column(name)) is None:
            raise create_unknown_name_error(f"column of {self.path}:", name, self.header)
        return index


def normalize_title(title: str) -> str:
    return re.sub(r"[\W_]", "", title.casefold())


def read_text(path: Path) -> str:
    return _decode_file(path)[0]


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


def _decode_file(path: Path, encoding: str | None = None) -> tuple[str, str]:
    """Return the text of a file, which may be compressed, and the name of its given or detected encoding."""
    check_table_file(path)
    if (content := path.read_bytes()).startswith(_GZIP_SIGNATURE):
        content = _decompress(path, content)
    try:
        text, encoding = (content.decode(encoding), encoding) if encoding else decode_text(content)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        cause = f"is not in the `encoding` {encoding}" if encoding else "is not text, or mixes encodings"
        raise UserError(f"{path}, line {line}: the file {cause}. {SAVE_HINT}") from error
    except (LookupError, UnicodeError) as error:
        raise UserError(f"Unknown `encoding` {encoding!r} for {path}. Use a name such as utf-8 or cp1252.") from error
    return remove_invisible_characters(text), encoding


def guess_titles(readings: Iterable[Sequence[list[str]]]) -> list[str]:
    """Return the unique titles of the likeliest header, given the leading rows under each way to read a file.

    The reading with the widest typical row is used. Title rows have fewer cells than its header.
    """
    rows = max(readings, key=lambda rows: median_high(map(len, rows)) if rows else 0)
    width = median_high(sum(map(bool, row)) for row in rows) if rows else 0
    header = next((row for row in rows if sum(map(bool, row)) >= max(0.75 * width, 2)), [])
    counts = Counter(map(normalize_title, header))
    return [title for title in header if title and counts[normalize_title(title)] == 1]


def _read_leading_rows(text: str, delimiter: str) -> list[list[str]]:
    reader = csv.reader(io.StringIO(text[:_SAMPLE_LENGTH], newline=None), delimiter=delimiter, skipinitialspace=True)
    try:
        return list(islice(filter(any, ([unescape_formula(c.strip()) for c in row] for row in reader)), MAX_HEADER_ROW))
    except csv.Error:
        return []


def read_table(path: Path, required: Sequence[str], encoding: str | None = None) -> Table:
    """Find the separator and the header row that give the `required` columns, and read what follows.

    The first of `required` identifies a row. Without any, the header is guessed.
    """
    text, encoding = _decode_file(path, encoding)
    if not (required := required or guess_titles(_read_leading_rows(text, delimiter) for delimiter in _DELIMITERS)):
        raise MissingHeaderError(f"{path} has no header row with several columns. {SAVE_HINT}")
    text += f"\n{_END_SENTINEL}"
    has_quotes = '"' in text
    get_lines = cache(lambda: io.StringIO(text, newline=None).readlines())
    for delimiter in _DELIMITERS:
        reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
        rows: Iterator[list[str]] = filter(any, (list(map(str.strip, row)) for row in reader))
        if "'" in text:
            rows = (list(map(unescape_formula, row)) for row in rows)
        try:
            for header in islice(rows, MAX_HEADER_ROW):
                table = Table(path, header, [], [], encoding)
                if table.has_columns(required):
                    break
            else:
                continue
        except csv.Error:
            continue
        previous_line = reader.line_num
        try:
            for row in takewhile([_END_SENTINEL].__ne__, rows):
                if row[-1].endswith(_END_SENTINEL):
                    line = reader.line_num - row[-1].count("\n")
                    raise UserError(f"{path}, line {line}: a quote is never closed. Close or remove it.")
                if reader.line_num > previous_line + 1 and has_quotes:
                    lines = get_lines()[previous_line : reader.line_num]
                    if len(indices := _find_row_lines(table, required, lines, delimiter)) > 1:
                        raise UserError(
                            f"{path}, lines {previous_line + 1 + indices[0]} to {reader.line_num}: stray quotes join "
                            "these rows into one cell. Remove them, or quote each such cell and double its quotes."
                        )
                previous_line = reader.line_num
                if len(row) != len(header):
                    if any(row[len(header) :]):
                        raise csv.Error("more cells than the header has; put quotes around a cell with a separator")
                    row = row[: len(header)] + [""] * (len(header) - len(row))
                if row != header:
                    table.lines.append(reader.line_num)
                    table.rows.append(row)
        except csv.Error as error:
            raise UserError(f"{path}, line {reader.line_num}: {error}.") from error
        if not table.rows:
            raise UserError(f"{path} has no rows under its header.")
        return table
    raise MissingHeaderError(f"{path} has no header row with the columns {', '.join(required)}.")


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


def _find_cell_error(column: str, cell: str) -> str | None:
    if column == "set":
        return f"the split is {cell!r}, not train, val or test" if parse_split(cell) == UNSPLIT else None
    if not cell:
        return f"the {_NOUNS[column]} is blank"
    if SPREADSHEET_ERROR.fullmatch(cell):
        return f"the {_NOUNS[column]} is the spreadsheet error {cell}"
    has_separator = column in _LABEL_SEPARATORS and _LABEL_SEPARATORS[column].search(cell)
    return f"{cell!r} looks like several {_NOUNS[column]}s" if has_separator else None


def parse_label_rows(table: Table, use_splits: bool = True) -> list[Row]:
    """Return a `Row` for each table row. Raise a single `UserError` that lists all invalid or ambiguous rows."""
    columns = {name: table.get_column(name) for name in _NOUNS}
    split_cells = table.get_column("set") if use_splits and table.find_column("set") is not None else []
    errors = []
    for name, cells in (columns | ({"set": split_cells} if any(split_cells) else {})).items():
        # An image name is invalid only if it is blank or a spreadsheet error.
        distinct = set(cells) if name != "image" else {cell for cell in cells if cell[:1] in "#E"}
        if invalid := {cell: error for cell in distinct if (error := _find_cell_error(name, cell))}:
            errors += [(line, invalid[cell]) for line, cell in zip(table.lines, cells, strict=True) if cell in invalid]
    if errors:
        raise InvalidRowsError(
            f"{table.path} has rows that cannot be used. Give each image one attribute and one object "
            "(join the parts of a single label with spaces or hyphens), or remove its row:"
            + format_items([f"line {line}: {error}" for line, error in sorted(errors)], 100)
        )
    splits = list(map(cache(parse_split), split_cells)) or [UNSPLIT] * len(table.rows)
    return list(map(Row, map(normalize_image_name, columns["image"]), columns["attr"], columns["obj"], splits))
