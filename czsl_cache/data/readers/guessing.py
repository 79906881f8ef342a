"""Guess the role of each column of a table, to suggest a `czsl data init` command."""

import os
import re
import shlex
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from ...errors import UserError, create_unknown_name_error
from ...images.ids import ImageMatcher, scan_image_files
from ..dataset import UNSPLIT
from .cells import detect_separators, split_cell
from .formats import read_any_table
from .groups import find_group_column
from .table import Table, normalize_title, parse_split

_SAMPLE_ROW_COUNT = 3000
_MAX_SCANNED_ENTRIES = 500_000
_MAX_VALUE_COUNT = 300
_MAX_LABEL_LENGTH = 60
_IMAGE_TITLE = re.compile(r"image|img|photo|picture|file|path|url")
_OBJ_TITLE = re.compile(r"^obj|categor|class|^(product|article|item)?type$|^kind$")
_ATTR_TITLE = re.compile(r"^attr|material|colou?r|fabric|pattern")
_NUMERIC_CELL = re.compile(r"[\W\d]*")
"""Prices, counts and dates."""


def find_set_column(table: Table) -> str | None:
    """Return the title of the column `set` or `split`, if it holds the names of splits."""
    if table.find_column("set") is None:
        return None
    return (
        table.get_title("set") if any(parse_split(cell) != UNSPLIT for cell in set(table.get_column("set"))) else None
    )


def find_unused_group_column(table: Table, used_titles: Collection[str]) -> str | None:
    return find_group_column(replace(table, header=["" if title in used_titles else title for title in table.header]))


def create_columns_error(
    path: Path,
    names: Sequence[str],
    images: Path | None = None,
    encoding: str | None = None,
    sheet: str | None = None,
    message: str | None = None,
) -> UserError:
    """Return the error for a table that is refused, with a command that fits the table if one can be guessed.

    Without `message`, the error names the first of the columns `names` that the table lacks.
    """
    try:
        table = read_any_table(path, (), encoding, sheet)
    except UserError as error:
        return UserError(f"{message}\n{error}" if message else str(error))
    if message is None:
        missing = next((name for name in names if table.find_column(name) is None), names[0])
        message = str(create_unknown_name_error(f"column of {path}:", missing, filter(None, table.header)))
    else:
        message += f"\nThe columns are: {', '.join(filter(None, table.header))}."
    return UserError(
        f"{message}\nThis command describes the table as it is, with guessed columns. Check them, run it, and use its "
        f"output as the data set:\n  {_format_init_command(table, images, encoding)}"
    )


def _format_init_command(table: Table, images: Path | None, encoding: str | None) -> str:
    sample = table.rows[:: -(-len(table.rows) // _SAMPLE_ROW_COUNT)]
    columns = {
        title: [row[index] for row in sample]
        for index, title in enumerate(table.header)
        if title and table.header.count(title) == 1
    }
    image_title, image_directory = _guess_images(columns, images or table.path.parent)
    obj_title, attr_titles = _guess_label_columns({t: cells for t, cells in columns.items() if t != image_title})
    options = [
        ("sheet", table.sheet),
        ("encoding", encoding),
        ("images", image_directory or "IMAGE_DIRECTORY"),
        ("image-column", image_title),
        ("obj-column", obj_title or "OBJECT_COLUMN"),
        *(("attr-column", title) for title in attr_titles or ["ATTRIBUTE_COLUMN"]),
        ("group-column", find_unused_group_column(table, [image_title, obj_title or "", *attr_titles])),
        ("out", table.path.with_name("dataset.toml")),
    ]
    arguments = [argument for name, value in options if value for argument in (f"--{name}", str(value))]
    return shlex.join(["czsl", "data", "init", re.sub("^-", "./-", str(table.path)), *arguments])


def _guess_images(columns: dict[str, list[str]], root: Path) -> tuple[str, Path | None]:
    """Return the column whose cells match the most files under `root`, and the directory of those files."""
    matcher = ImageMatcher(root, scan_image_files(root, _MAX_SCANNED_ENTRIES))
    ids = {title: list(dict.fromkeys(cells)) for title, cells in columns.items()}
    matches = {title: [files for files in matcher.match_ids(ids[title]) if files] for title in columns}
    title = max(ids, key=lambda t: (len(matches[t]), bool(_IMAGE_TITLE.search(t.casefold())), len(ids[t])))
    # The sample may miss a subdirectory, so only the first level is trusted.
    directories = {os.path.dirname(file).partition("/")[0] for files in matches[title] for file in files}
    if len(directories) == 1 and (directory := root / directories.pop()).name != "..":
        return title, directory
    return title, root if matches[title] else None


def _guess_label_columns(columns: dict[str, list[str]]) -> tuple[str | None, list[str]]:
    """Return the object column and the attribute columns. The first of these has a single value most often."""
    value_counts = {}
    single_shares = {}
    for title, cells in columns.items():
        key = normalize_title(title)
        distinct_cells = set(cells) - {""}
        is_named = bool(_OBJ_TITLE.search(key) or _ATTR_TITLE.search(key))
        if not is_named and all(
            _NUMERIC_CELL.fullmatch(cell) or parse_split(cell) != UNSPLIT for cell in distinct_cells
        ):
            continue
        separators = detect_separators(distinct_cells)
        labels = {cell: split_cell(cell, separators) for cell in {*cells}}
        values = {value for cell_values in labels.values() for value in cell_values}
        is_categorical = 1 < len(values) <= min(_MAX_VALUE_COUNT, len(cells) // 2)
        is_identifier = find_group_column(Table(Path(), [title], [], [])) and len(values) > len(cells) ** 0.5
        if values and (
            is_named or (is_categorical and not is_identifier and max(map(len, values)) <= _MAX_LABEL_LENGTH)
        ):
            value_counts[title] = len(values)
            single_shares[title] = round(sum(len(labels[cell]) == 1 for cell in cells) / len(cells), 1)
    obj_titles = [title for title in value_counts if _OBJ_TITLE.search(normalize_title(title))]
    others = [title for title in value_counts if not _ATTR_TITLE.search(normalize_title(title))]
    obj_title = max(obj_titles or others, key=lambda title: (single_shares[title], value_counts[title]), default=None)
    attr_titles = [title for title in value_counts if title != obj_title and title not in obj_titles]
    return obj_title, sorted(attr_titles, key=lambda t: (not _ATTR_TITLE.search(normalize_title(t)), -single_shares[t]))
