"""Guess the role of each column of a table, for `czsl data init` and for the errors that suggest it."""

import math
import os
import re
import shlex
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ...errors import UserError, create_unknown_name_error
from ...images.files import scan_image_files
from ...images.ids import ImageMatcher
from ..dataset import UNSPLIT
from .cells import EmbeddedCell, detect_separators, split_cell
from .formats import read_any_table
from .groups import find_group_column
from .marks import is_mark_title
from .products import split_image_cell
from .table import Table, normalize_title, parse_split
from .variants import attach_variant_options, is_size_option

_SAMPLE_ROW_COUNT = 3000
_MAX_SCANNED_FILES = 500_000
_MAX_VALUE_COUNT = 300
_MAX_LABEL_LENGTH = 60
_MAX_ID_CELL_LENGTH = 10_000
_IMAGE_TITLE = re.compile(r"image|img|photo|picture|file|path|url")
_OBJ_TITLE = re.compile(r"^obj|categor|class|^(product|article|item)?type$|^kind$")
_ATTR_TITLE = re.compile(r"^attr|^option\d*value|material|colou?r|fabric|pattern")
_OPERATIONAL_TITLE = re.compile(
    r"^(attribute|option)\d+(name|visible|global|default|linkedto)$|status|published|visib|stock|inventory|tax|shipping"
    r"|fulfil|backorder|price|weight|seo|title|description|alttext|position|^(parent|name|body.*|.*sku|.*date)$"
)
"""The columns of shops' exports that describe a listing, and not what its photo shows."""
_OPERATIONAL_VALUES = {
    "true",
    "false",
    "yes",
    "no",
    "simple",
    "variable",
    "variation",
    "grouped",
    "external",
    "virtual",
}
"""Flags, and WooCommerce's `Type`."""
_NUMERIC_CELL = re.compile(r"[\W\d]*")
"""Prices, counts and dates."""


class _ColumnProfile(NamedTuple):
    single_share: float
    """The fraction of cells with exactly one value."""
    value_count: int


class ColumnGuess(NamedTuple):
    image: str
    image_directory: Path | None
    """The directory of the files that the image column matches."""
    obj: str | None
    attrs: list[str]


def find_set_column(table: Table) -> str | None:
    """Return the title of the column `set` or `split`, if it holds the names of splits."""
    if not table.has_columns(["set"]):
        return None
    has_splits = any(parse_split(cell) != UNSPLIT for cell in set(table.get_column("set")))
    return table.get_title("set") if has_splits else None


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


def guess_columns(
    table: Table,
    root: Path,
    image_name: str | None = None,
    obj_name: str | None = None,
    attr_names: Sequence[str] = (),
    other_names: Sequence[str | None] = (),
) -> ColumnGuess:
    """Return the given columns, and guesses for the others, which are none of `other_names`."""
    columns = _sample_columns(table)
    image_title = image_name and table.get_title(image_name)
    image_title, image_directory = _guess_images({image_title: columns[image_title]} if image_title else columns, root)

    given_names = [image_title, obj_name, *attr_names, *other_names]
    used_titles = {table.get_title(name) for name in given_names if name and table.has_columns([name])}
    columns = _sample_columns(attach_variant_options(table, image_title))
    candidates = {
        title: cells
        for title, cells in columns.items()
        if title not in used_titles and not is_size_option(table, title) and not is_mark_title(table, title)
    }
    obj_title, attr_titles = _guess_label_columns(candidates, needs_obj=not obj_name)
    return ColumnGuess(image_title, image_directory, obj_name or obj_title, list(attr_names) or attr_titles)


def _sample_columns(table: Table) -> dict[str, list[str]]:
    sample = table.rows[:: math.ceil(len(table.rows) / _SAMPLE_ROW_COUNT)]
    return {
        title: [row[index] for row in sample]
        for index, title in enumerate(table.header)
        if title and table.header.count(title) == 1
    }


def _format_init_command(table: Table, images: Path | None, encoding: str | None) -> str:
    image_title, image_directory, obj_title, attr_titles = guess_columns(table, images or table.path.parent)
    options = [
        ("sheet", table.sheet),
        ("encoding", encoding),
        ("images", image_directory or "IMAGE_DIRECTORY"),
        ("image-column", image_title),
        ("obj-column", obj_title or "OBJECT_COLUMN"),
        *(("attr-column", title) for title in attr_titles),
        ("group-column", find_unused_group_column(table, [image_title, obj_title or "", *attr_titles])),
        ("out", table.path.with_name("dataset.toml")),
    ]
    arguments = [argument for name, value in options if value for argument in (f"--{name}", str(value))]
    return shlex.join(["czsl", "data", "init", re.sub("^-", "./-", str(table.path)), *arguments])


def _guess_images(columns: dict[str, list[str]], root: Path) -> tuple[str, Path | None]:
    """Return the column whose cells match the most files under `root`, and the directory of those files."""
    for title, cells in columns.items():
        if isinstance(cells[0], EmbeddedCell) and _IMAGE_TITLE.search(title.casefold()):
            return title, root

    matcher = ImageMatcher(root, scan_image_files(root, _MAX_SCANNED_FILES))
    ids = {
        title: list(
            dict.fromkeys(id_ for cell in cells if len(cell) < _MAX_ID_CELL_LENGTH for id_ in split_image_cell(cell))
        )
        for title, cells in columns.items()
    }
    matches = {title: matcher.match_ids(ids[title]) for title in columns}

    def rank_column(title: str) -> tuple[int, bool, int]:
        match_count = sum(map(bool, matches[title]))
        return match_count, bool(_IMAGE_TITLE.search(title.casefold())), len(ids[title])

    title = max(ids, key=rank_column)
    # The sample may miss a subdirectory, so only the first level is trusted.
    directories = {os.path.dirname(file).partition("/")[0] for files in matches[title] for file in files}
    if not directories:
        return title, None
    if len(directories) == 1 and ".." not in directories:
        return title, root / directories.pop()
    return title, root


def _guess_label_columns(columns: dict[str, list[str]], needs_obj: bool) -> tuple[str | None, list[str]]:
    """Return the object column and the attribute columns. The first of these has a single value most often."""
    profiles = {}
    for title, cells in columns.items():
        if profile := _profile_label_column(title, cells):
            profiles[title] = profile
    obj_titles = [title for title in profiles if _OBJ_TITLE.search(normalize_title(title))]
    other_titles = [title for title in profiles if not _is_attr_title(title)]
    obj_title = None
    if needs_obj:
        obj_title = max(obj_titles or other_titles, key=lambda title: profiles[title], default=None)
    attr_titles = [title for title in profiles if title != obj_title and title not in obj_titles]
    attr_titles.sort(key=lambda title: (not _is_attr_title(title), -profiles[title].single_share))
    return obj_title, attr_titles


def _is_attr_title(title: str) -> bool:
    return bool(_ATTR_TITLE.search(normalize_title(title)))


def _profile_label_column(title: str, cells: list[str]) -> _ColumnProfile | None:
    """Return None unless the column's title or its cells suggest labels."""
    distinct_cells = set(cells) - {""}
    if (
        _OPERATIONAL_TITLE.search(normalize_title(title))
        or {cell.lower() for cell in distinct_cells} <= _OPERATIONAL_VALUES
    ):
        return None
    if any("://" in cell or len(cell) > _MAX_ID_CELL_LENGTH for cell in distinct_cells):
        return None
    has_label_title = _OBJ_TITLE.search(normalize_title(title)) or _is_attr_title(title)
    has_words = any(not _NUMERIC_CELL.fullmatch(cell) and parse_split(cell) == UNSPLIT for cell in distinct_cells)
    if not (has_label_title or has_words):
        return None

    separators = detect_separators(distinct_cells)
    labels = {cell: split_cell(cell, separators) for cell in set(cells)}
    values = {value for cell_values in labels.values() for value in cell_values}
    if not values:
        return None
    if not has_label_title:
        is_categorical = 1 < len(values) <= min(_MAX_VALUE_COUNT, sum(map(bool, cells)) // 2)
        is_identifier = find_group_column(Table(Path(), [title], [], [])) and len(values) > len(cells) ** 0.5
        if not is_categorical or is_identifier or max(map(len, values)) > _MAX_LABEL_LENGTH:
            return None
    single_count = sum(len(labels[cell]) == 1 for cell in cells)
    return _ColumnProfile(round(single_count / len(cells), 1), len(values))
