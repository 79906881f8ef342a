"""Writing the labels and the split that a run stores as a table."""

import os
from dataclasses import replace
from pathlib import Path

import numpy as np

from ...errors import UserError, format_parameter
from ..columns import Column
from ..dataset import SPLITS, TEST, UNSPLIT, Dataset
from ..description import Description, format_relative_path
from ..readers.cells import detect_separators
from ..readers.groups import EXPLICIT_GROUP_COLUMN
from ..readers.labels_csv import has_plain_labels
from ..readers.marks import CHOSEN_MARK, CHOSEN_TITLE
from ..readers.table import Table, normalize_title
from .writer import list_relative_paths, write_table_files


def write_stored_split(dataset: Dataset, out: Path, overwrite: bool) -> Dataset:
    """Write `dataset` to the CSV file `out`, and return it with the source that loads it.

    It becomes a labels CSV if it was one, or was in the field's layout. Otherwise a description is written beside it.
    """
    if out.suffix.lower() != ".csv":
        raise UserError(f"{format_parameter('out')} must be a .csv file; got {out}.")

    dataset = replace(dataset, roots=_locate_roots(dataset, out))
    # A leaked row is related to a row of train or val, so in test it is left out of the metrics again.
    splits = [SPLITS[split] for split in np.where(dataset.split == UNSPLIT, TEST, dataset.split)]
    groups = None if dataset.groups is None or dataset.has_implied_groups else dataset.groups.tolist()
    has_preset_roots = len(dataset.roots) > 1
    if has_preset_roots and has_plain_labels(dataset):
        write_table_files(_create_table(out, _get_labels_csv_cells(dataset, splits, groups, out)), None, out, overwrite)
        return replace(dataset, name=out.stem, source=str(out), has_description_file=False)

    cells, description = _get_described_cells(dataset, splits, groups, out)
    write_table_files(_create_table(out, cells), description, out, overwrite)
    return replace(dataset, name=out.stem, source=str(out.with_suffix(".toml")), has_description_file=True)


def _locate_roots(dataset: Dataset, out: Path) -> tuple[Path, ...]:
    """Return the image directories. A data set that has moved is taken to be in the directory of `out`."""
    source = Path(dataset.source)
    if not source.is_absolute() or source.exists():
        return dataset.roots
    directory = source.parent if source.suffix.lower() in (".csv", ".gz", ".toml") else source
    return tuple((out.parent / os.path.relpath(root, directory)).resolve() for root in dataset.roots)


def _create_table(path: Path, cells: dict[str, list[str]]) -> Table:
    rows = list(map(list, zip(*cells.values(), strict=True)))
    return Table(path, list(cells), list(range(2, len(rows) + 2)), rows, None)


def _format_cells(column: Column, separator: str) -> list[str]:
    return [separator.join(column.get_labels(row)) for row in range(len(column.targets))]


def _get_labels_csv_cells(
    dataset: Dataset, splits: list[str], groups: list[str] | None, out: Path
) -> dict[str, list[str]]:
    cells = {
        "image": list_relative_paths(dataset, out.parent),
        "attr": _format_cells(dataset.attr_column, ""),
        "obj": _format_cells(dataset.obj_column, ""),
        "set": splits,
    }
    if groups:
        cells[EXPLICIT_GROUP_COLUMN] = groups
    return cells | _get_chosen_cells(dataset)


def _get_chosen_cells(dataset: Dataset) -> dict[str, list[str]]:
    marks = [CHOSEN_MARK if is_chosen else "" for is_chosen in dataset.chosen_mask]
    return {CHOSEN_TITLE: marks} if any(marks) else {}


def _get_described_cells(
    dataset: Dataset, splits: list[str], groups: list[str] | None, out: Path
) -> tuple[dict[str, list[str]], Description]:
    label_titles = {normalize_title(column.name) for column in dataset.columns}

    def choose_title(title: str) -> str:
        return f"czsl {title}" if normalize_title(title) in label_titles else title

    root = dataset.roots[0]
    image_title = choose_title("image")
    cells = {image_title: dataset.images.tolist() if len(dataset.roots) == 1 else list_relative_paths(dataset, root)}
    separators: dict[str, list[str] | str] = {}
    for column in dataset.columns:
        separator = "\n" if any(";" in value for value in column.values) else ";"  # No value has a line break.
        cells[column.name] = _format_cells(column, separator)
        expected_separators = [separator] if column.is_multi_label else []
        if detect_separators(cells[column.name], is_object=column is dataset.obj_column) != expected_separators:
            separators[column.name] = expected_separators

    group_title = None
    if groups:
        group_title = choose_title(dataset.group_column or "group")
        cells[group_title] = groups
    set_title = choose_title("set")
    cells[set_title] = splits

    description = Description(
        table=out.name,
        images=format_relative_path(root, out.with_suffix(".toml")),
        image_column=image_title,
        obj_column=dataset.obj_column.name,
        attr_columns=[column.name for column in dataset.columns[1:]],
        group_column=group_title,
        set_column=set_title,
        split="compositional" if dataset.split_origin == "compositional" else "random",
        values={column.name: column.values for column in dataset.columns if not column.count_values().all()},
        separators=separators,
    )
    return cells | _get_chosen_cells(dataset), description
