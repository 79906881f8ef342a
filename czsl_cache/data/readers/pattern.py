"""Labels in directory names, described by a pattern such as `{obj}/{attr}`."""

import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from ...errors import UserError
from ..dataset import TRAIN
from .table import Table, parse_split

_FIELD = re.compile(r"\{([^{}/]+)\}")
IMAGE_FIELD = "image"
OBJ_FIELD = "obj"
SET_FIELD = "set"
GROUP_FIELD = "group"
CLASS_PATTERN = "{set}/{obj}"
"""That of a tree such as `train/CLASS/…` and `test/CLASS/…`."""


def is_class_tree(directory: Path) -> bool:
    """Return whether `directory` has a training split with subdirectories, and so fits `CLASS_PATTERN`."""
    train_directories = [path for path in directory.iterdir() if path.is_dir() and parse_split(path.name) == TRAIN]
    return any(child.is_dir() for path in train_directories for child in path.iterdir())


def get_attr_fields(pattern: str) -> list[str]:
    """Return the fields of `pattern` that are attribute columns, `attr` first. Raise `UserError` if it is invalid."""
    fields = _FIELD.findall(pattern)
    attr_fields = [field for field in fields if field not in (OBJ_FIELD, SET_FIELD, GROUP_FIELD)]
    is_separated = "}{" not in pattern and not set("{}") & set(_FIELD.sub("", pattern))
    are_distinct = IMAGE_FIELD not in fields and len(set(fields)) == len(fields)
    if not (OBJ_FIELD in fields and is_separated and are_distinct):
        raise UserError(
            f"The pattern {pattern!r} must have {{obj}}, and each field once, with text between them, as in "
            "'{obj}/{attr}' or '{set}/{obj}'. It describes directories, not file names."
        )
    return sorted(attr_fields, key=lambda field: field != "attr")


def create_image_table(root: Path, files: Sequence[str]) -> Table:
    """Return a row without labels for each of `files`."""
    return Table(root, [IMAGE_FIELD], list(range(1, len(files) + 1)), [[file] for file in files], None)


def read_pattern_table(root: Path, files: Sequence[str], pattern: str) -> Table:
    """Return a row for each of `files` whose leading directories match `pattern` in exactly one way."""
    parts = _FIELD.split(pattern.replace("\\", "/").strip("/") + "/")
    literals = [re.escape(part).replace(r"\*", "[^/]*") for part in parts[::2]]
    fields = parts[1::2]
    lazy = re.compile("([^/]+?)".join(literals), re.IGNORECASE)
    greedy = re.compile("([^/]+)".join(literals), re.IGNORECASE)

    @cache
    def parse_directory(directory: str) -> list[str]:
        first = lazy.match(directory)
        last = greedy.match(directory)
        if first and last and first.groups() == last.groups():
            return [cell.strip() for cell in first.groups()]
        return []

    rows = []
    for file in files:
        directory, slash, _ = file.rpartition("/")
        cells = parse_directory(directory + slash)
        if cells:
            rows.append([file, *cells])
    if not rows:
        raise UserError(
            f"No image under {root}, such as {files[0]}, is in directories that match {pattern!r} in exactly one way."
        )
    return Table(root, [IMAGE_FIELD, *fields], list(range(1, len(rows) + 1)), rows, None)
