"""The directory layout that the field's repositories share."""

from functools import cache
from pathlib import Path
from typing import NamedTuple

from ...errors import UserError, format_items
from ...text import normalize_label
from ..dataset import SPLITS, UNSPLIT
from .encoding import decode_text
from .table import Table, parse_split, read_text
from .torch_pickle import load_plain_data

METADATA_FILE = "metadata_compositional-split-natural.t7"
PAIR_LIST_DIRECTORY = "compositional-split-natural"
_FIELDS = ("image", "attr", "obj", "set")
_UNLABELLED = ("NA", b"NA", None)


class Row(NamedTuple):
    image: str
    """Empty for an entry of a pair list."""
    attr: str
    obj: str
    split: int


def read_metadata(directory: Path) -> list[Row]:
    """Return a row for each record of the `.t7` file, except those whose attribute, object or split is NA."""
    path = directory / METADATA_FILE
    if not path.is_file():
        raise UserError(
            f"{path} is missing. It lists each image's attribute, object and split, and comes with a "
            "benchmark's split archive, not with its images: `czsl data get NAME` fetches both. "
            "For other images, write a labels.csv with the columns image, attr and obj."
        )
    try:
        records = load_plain_data(path)
    except Exception as error:  # A damaged or malicious pickle raises many exception types.
        raise UserError(f"{path} was refused: it is damaged or not plain data ({error}). Download it again.") from error
    if not isinstance(records, list | tuple) or not all(isinstance(record, dict) for record in records):
        raise UserError(f"{path} must be a list of records with image, attr, obj and set.")
    rows = []
    errors = []
    parse_label = cache(_parse_label)
    parse_split_name = cache(parse_split)
    for index, record in enumerate(records):
        values = [record.get(field, record.get(field.encode(), "")) for field in _FIELDS]
        image, attr, obj, split_name = values
        if any(value in _UNLABELLED for value in (attr, obj, split_name)):
            continue
        invalid_fields = [name for name, value in zip(_FIELDS, values, strict=True) if not _is_text(value)]
        if invalid_fields:
            errors.append(f"record {index}: {invalid_fields[0]} must be a non-empty string")
            continue
        split = parse_split_name(parse_label(split_name))
        if split == UNSPLIT:
            errors.append(f"record {index}: the split is {parse_label(split_name)!r}, not train, val, test or NA")
            continue
        # A byte-string path holds the file system's bytes, whatever their encoding.
        name = image.decode("utf-8", "surrogateescape") if isinstance(image, bytes) else image
        rows.append(Row(name, parse_label(attr), parse_label(obj), split))
    if errors:
        raise UserError(f"{path} has records that cannot be used:{format_items(errors)}")
    if not rows:
        raise UserError(f"{path} has no labelled records.")
    return rows


def _is_text(value: object) -> bool:
    return isinstance(value, str | bytes) and bool(value.strip())


def _parse_label(value: str | bytes) -> str:
    return decode_text(value)[0] if isinstance(value, bytes) else value


def read_pair_lists(directory: Path) -> list[Row]:
    """Return the rows, without images, of those `{train,val,test}_pairs.txt` files that exist in `directory`."""
    listed = []
    for split, path in _find_pair_lists(directory).items():
        lines = {number: line for number, line in enumerate(read_text(path).splitlines(), 1) if line.strip()}
        separator = "+" if all(line.count("+") == 1 for line in lines.values()) else None
        for number, line in lines.items():
            words = [word.strip() for word in line.split(separator)]
            if len(words) != 2 or not all(words):
                raise UserError(f"{path}, line {number}: expected all `attr obj` or all `attr+obj`, not {line!r}.")
            listed.append(Row("", words[0], words[1], split))
    return listed


def _find_pair_lists(directory: Path) -> dict[int, Path]:
    paths = [directory / f"{name}_pairs.txt" for name in SPLITS]
    return {split: path for split, path in enumerate(paths) if path.exists()}


def read_layout_table(directory: Path) -> Table:
    """Return a row for each record, then a row without an image for each listed pair.

    As in the field, records marked NA or in no pair list are omitted. Each image keeps the split of its record.
    A missing pair list is derived from the rows of its split.
    """
    list_directory = directory / PAIR_LIST_DIRECTORY
    records = read_metadata(directory)
    listed = read_pair_lists(list_directory)
    list_paths = _find_pair_lists(list_directory)
    listed += dict.fromkeys(Row("", row.attr, row.obj, row.split) for row in records if row.split not in list_paths)
    get_key = cache(normalize_label)
    listed_pairs = {(get_key(row.attr), get_key(row.obj)) for row in listed}
    rows = [row for row in records if (get_key(row.attr), get_key(row.obj)) in listed_pairs]
    if not rows:
        raise UserError(f"No row of {directory / METADATA_FILE} has a pair from the lists in {list_directory}.")
    cells = [[row.image, row.attr, row.obj, SPLITS[row.split]] for row in rows + listed]
    return Table(directory / METADATA_FILE, list(_FIELDS), list(range(len(cells))), cells, None)
