"""Write a copy of a label table with a compositional split."""

import os
from collections.abc import Callable
from dataclasses import replace
from itertools import compress
from pathlib import Path

import numpy as np
import xxhash

from ..errors import UserError, format_parameter
from ..images.reader import Locator
from ..storage.outputs import OutputFile
from ..storage.tables import format_csv
from .catalog import create_dataset, find_description, get_description_name, get_table_roots, read_labels_csv
from .dataset import SPLITS, TEST, UNSPLIT, VAL, Dataset
from .description import Description, format_relative_path
from .initialization import create_description_output
from .readers.described import read_described_data, read_described_table
from .readers.formats import LIST_SEPARATOR
from .readers.groups import EXPLICIT_GROUP_COLUMN, find_group_column, read_groups
from .readers.guessing import find_set_column
from .readers.table import Table
from .splits import DEFAULT_SHARE, find_assigned_rows, is_usable_split


def write_split_table(
    path: Path,
    out: Path,
    group: str | None,
    seed: int,
    share: float | None,
    split_dataset: Callable[[Dataset, int, float], Dataset],
    overwrite: bool = False,
) -> Dataset:
    """Write the table at `path` to `out` with a `set` column, and return the split data set.

    Every column is kept, and every row that is assigned a split.
    Image names are changed only if `out` is in another directory. If `path` is a description, they are the paths of
    the matched files, and a description of `out` is written beside it.

    Args:
        group: The group column, `none`, or None to detect it. A choice that detection would not repeat is
            stored in `EXPLICIT_GROUP_COLUMN`, so that folds of the output are grouped in the same way.
        split_dataset: Completes the split of a data set, given `seed` and `share`.
        overwrite: Whether to replace an `out` that has other content.
    """

    def assign_splits(dataset: Dataset) -> Dataset:
        dataset = split_dataset(dataset, seed, share or DEFAULT_SHARE)
        if not is_usable_split(dataset, (VAL, TEST)):
            raise UserError(
                f"{path} has too few pairs to hold one out for val and one for test while every word stays in train"
                f"{' and no group is divided' if dataset.group_column else ''}. "
                "Each word of such a pair must occur in another."
            )
        return dataset

    if description_path := find_description(path):
        return _write_described_split(description_path, out, group, assign_splits, overwrite)
    table, rows = read_labels_csv(path, use_splits=False)
    _check_distinct(out, path)
    group_column = find_group_column(table, group)
    groups = read_groups(table, group_column)
    dataset = create_dataset(table, str(out), rows, group_column, groups)
    if is_grouping_disabled := bool(group and not group_column):
        dataset = replace(dataset, groups=None, group_column=None)
    dataset = assign_splits(dataset)

    if group_column != find_group_column(table) or is_grouping_disabled:
        table = _set_column(table, EXPLICIT_GROUP_COLUMN, groups)
    if (roots := get_table_roots(out)) != dataset.roots:
        locator = Locator(dataset.roots)
        paths = [locator.find(name) or dataset.roots[0] / name for name in dataset.images]
        table = _set_column(table, "image", [Path(os.path.relpath(image, roots[0])).as_posix() for image in paths])
    _write_assigned_rows(table, dataset, "set", out, overwrite)
    return replace(dataset, name=out.stem)


def _write_described_split(
    path: Path, out: Path, group: str | None, assign_splits: Callable[[Dataset], Dataset], overwrite: bool
) -> Dataset:
    original = Description.read(path)
    description_out = out.with_suffix(".toml")
    if out.suffix.lower() != ".csv":
        raise UserError(f"{format_parameter('out')} must be a .csv file; got {out}.")
    if group and original.pattern:
        raise UserError(f"{format_parameter('group')} is for a table. Put {{group}} in the `pattern` of {path}.")
    group_column = original.group_column if group is None else None if group.lower() == "none" else group
    original = original.model_copy(update={"group_column": group_column, "set_column": None})
    source_table = None if original.pattern else read_described_table(original, path, all_columns=True)
    dataset, table, rows, separators = read_described_data(original, path, get_description_name(path), source_table)
    _check_distinct(out, table.path)
    _check_distinct(description_out, path)
    dataset = assign_splits(dataset.with_split(np.full_like(dataset.split, UNSPLIT)))

    titles = [column.name for column in dataset.columns]
    image_title = table.get_title(original.image_column or "image")
    for title in titles:
        if any(LIST_SEPARATOR in cell for cell in table.get_column(title)):
            separators[title] = [*dict.fromkeys([*separators[title], ";"])]
    set_title = find_set_column(table) or ("set" if table.find_column("set") is None else "czsl split")
    description = Description(
        table=out.name, images=format_relative_path(dataset.roots[0], description_out), image_column=image_title,
        obj_column=titles[0], attr_columns=titles[1:], group_column=dataset.group_column, set_column=set_title,
        blank_values=original.blank_values, separators={**separators},
    )  # fmt: skip
    description_output = create_description_output(description_out, description, overwrite)
    table = replace(table, rows=[[cell.replace(LIST_SEPARATOR, ";") for cell in table.rows[row]] for row in rows])
    _write_assigned_rows(_set_column(table, image_title, dataset.images.tolist()), dataset, set_title, out, overwrite)
    description_output.write(description.format_toml())
    return replace(dataset, name=out.stem, source=str(description_out))


def _check_distinct(out: Path, path: Path) -> None:
    if out.exists() and out.samefile(path):
        raise UserError(f"{format_parameter('out')} would overwrite {path}. Choose another name.")


def _write_assigned_rows(table: Table, dataset: Dataset, set_title: str, out: Path, overwrite: bool) -> None:
    table = _set_column(table, set_title, [SPLITS[split] for split in dataset.split])
    rows = [table.header, *compress(table.rows, find_assigned_rows(dataset))]
    content = format_csv(rows).encode("utf-8-sig", "replace")
    # The content is its only source, so that a different split is never replaced without `overwrite`.
    OutputFile(out, "a split", [xxhash.xxh3_128_hexdigest(content)], overwrite).write(content)


def _set_column(table: Table, name: str, cells: list[str]) -> Table:
    """Return `table` with the column `name` replaced, or appended if it has none."""
    header = table.header
    index = table.find_column(name)
    if index is None:
        header, index = [*header, name], len(header)
    rows = [[*row[:index], cell, *row[index + 1 :]] for row, cell in zip(table.rows, cells, strict=True)]
    return replace(table, header=header, rows=rows)
