"""Load a data set by name or path."""

import shlex
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from ..errors import UserError
from .dataset import Dataset, Row
from .readers.formats import detect_format
from .readers.groups import EXPLICIT_GROUP_COLUMN, find_group_column, read_groups
from .readers.layout import METADATA_FILE, PAIR_LIST_DIRECTORY, read_layout
from .readers.table import InvalidRowsError, MissingHeaderError, Table, parse_label_rows, read_table

LABELS_FILE = "labels.csv"
DESCRIPTION_FILE = "dataset.toml"
DIRECTORY_NAMES = {
    "mitstates": ("mit-states", "mitstates"),
    "utzappos": ("ut-zappos", "ut-zap50k", "utzappos"),
    "cgqa": ("cgqa", "c-gqa"),
    "shapes": ("shapes",),
}
_ZAPPOS_OBJECTS = {"Boots.Mid-Calf", "Shoes.Sneakers.and.Athletic.Shoes"}
"""Identify UT-Zappos in a directory of any name."""


def get_builtin_name(data: str) -> str | None:
    """Return the canonical name of the built-in data set `data`, or None."""
    spelling = data.lower().replace("_", "-")
    return next((name for name, spellings in DIRECTORY_NAMES.items() if spelling in spellings), None)


def get_dataset_directory(name: str, data_dir: Path) -> Path:
    """Return the existing or default directory of a built-in data set."""
    directories = [data_dir / spelling for spelling in DIRECTORY_NAMES[name]]
    return next((directory for directory in directories if directory.is_dir()), directories[0])


def has_labels_file(directory: Path) -> bool:
    return any((directory / name).exists() for name in (METADATA_FILE, LABELS_FILE, DESCRIPTION_FILE))


def find_description(path: Path) -> Path | None:
    """Return `path` if it is a description, or the description in the directory `path`, or None."""
    path = path / DESCRIPTION_FILE if path.is_dir() else path
    return path if path.suffix.lower() == ".toml" and path.is_file() else None


def load_dataset(
    data: str | Path, data_dir: Path, list_cached_images: Callable[[Path, str], list[str]] | None = None
) -> Dataset:
    """Load a built-in data set by name, a directory, a description or a label table.

    `shapes` is generated if it is absent. `list_cached_images` is as for `read_described_data`.
    """
    path = Path(data).expanduser()
    name = get_builtin_name(str(data))
    if name and not has_labels_file(path):
        path = get_dataset_directory(name, data_dir)
        source = name
        if name == "shapes" and not has_labels_file(path):
            from .shapes import draw_shapes

            draw_shapes(path / LABELS_FILE)
        if not path.exists():
            raise UserError(f"{name} is not in {data_dir}. Get it with: czsl data get {name}")
    else:
        source = str(path.absolute())
    if not path.exists():
        raise UserError(f"'{data}' is no file or directory, and none of {', '.join(DIRECTORY_NAMES)}.")
    # The name of a built-in data set keeps its meaning if a description is added to its directory.
    if source != name and (description_path := find_description(path)):
        from .description import Description
        from .readers.described import read_described_data

        description = Description.read(description_path)
        name = get_description_name(description_path)
        return read_described_data(description, description_path, name, None, list_cached_images).dataset
    if path.is_dir():
        has_table = (path / LABELS_FILE).exists()
        if (path / METADATA_FILE).exists() or ((path / PAIR_LIST_DIRECTORY).exists() and not has_table):
            dataset = read_layout(path, _get_dataset_name(path), source)
            published = bool(name or get_builtin_name(path.name) or dataset.name in DIRECTORY_NAMES)
            return _add_zappos_groups(replace(dataset, published=published, label_path=path.resolve()))
        if not has_table:
            raise UserError(
                f"{path} holds neither {LABELS_FILE} (columns image, attr, obj), {DESCRIPTION_FILE} nor the field's "
                f"{METADATA_FILE}. Give the path of a table or, for labels in directory names, run:\n  czsl data init "
                + shlex.join([str(path), "--pattern", "{obj}/{attr}", "--out", str(path / DESCRIPTION_FILE)])
            )
        path /= LABELS_FILE
    table, rows = read_labels_csv(path)
    group_column = find_group_column(table)
    groups = read_groups(table, group_column)
    distinct = dict(zip(rows, groups, strict=True))
    if group_column and len(distinct) < len(rows):
        for row, group in zip(rows, groups, strict=True):
            distinct[row] = max(distinct[row], group)
    return create_dataset(table, source, list(distinct), group_column, list(distinct.values()))


def read_labels_csv(path: Path, use_splits: bool = True) -> tuple[Table, list[Row]]:
    """Return a labels CSV and its rows. The error for any other table has the command that describes it."""
    try:
        if detect_format(path) != "csv":
            raise MissingHeaderError(f"{path} is not a labels CSV, so it needs a {DESCRIPTION_FILE}.")
        table = read_table(path, ("image", "attr", "obj"))
        return table, parse_label_rows(table, use_splits)
    except (MissingHeaderError, InvalidRowsError) as error:
        from .readers.guessing import create_columns_error

        raise create_columns_error(path, (), message=str(error)) from error


def get_description_name(path: Path) -> str:
    """Return the name of the data set that the file at `path` describes."""
    return path.resolve().parent.name + ("" if path.name == DESCRIPTION_FILE else f"-{path.stem}")


def create_dataset(table: Table, source: str, rows: list[Row], group_column: str | None, groups: list[str]) -> Dataset:
    """Return the data set of `rows`, which come from `table` and have the values `groups` in `group_column`."""
    path = table.path
    name = _get_dataset_name(path.parent) + ("" if path.name == LABELS_FILE else f"-{path.stem}")
    dataset = Dataset.from_rows(name, source, get_table_roots(path), rows)
    dataset = replace(dataset, label_path=dataset.roots[0] / path.name, text_encoding=table.encoding)
    if group_column:
        return replace(dataset, groups=np.array(groups, object), group_column=group_column)
    return dataset if table.find_column(EXPLICIT_GROUP_COLUMN) is not None else _add_zappos_groups(dataset)


def _add_zappos_groups(dataset: Dataset) -> Dataset:
    """Group UT-Zappos by product: its files are named `<product>.<colour>.jpg`. Other data sets are unchanged."""
    if dataset.name != "utzappos" and not _ZAPPOS_OBJECTS.issubset(dataset.objs):
        return dataset
    products = [name.rpartition("/")[2].partition(".")[0] for name in dataset.images]
    return replace(dataset, groups=np.array(products, object), group_column="file name up to its first dot")


def get_table_roots(path: Path) -> tuple[Path, ...]:
    directory = path.parent.resolve()
    return directory, directory / "images"


def _get_dataset_name(directory: Path) -> str:
    name = directory.resolve().name
    return get_builtin_name(name) or name
