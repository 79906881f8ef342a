"""Summarize a data set and find its problems."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import TypedDict

import numpy as np

from ..errors import format_count, format_parameter
from ..images.decoding import ImageReadError, decode_image, map_images, read_image_bytes
from ..runtime.logging import track_progress
from .columns import Column
from .dataset import SPLITS, TEST, TRAIN, UNSPLIT, VAL, Dataset, Finding, SplitOrigin
from .readers.cells import detect_separators, split_cell
from .schema import ATTR_COLUMN, UNKNOWN
from .splits.generation import describe_split
from .splits.leaks import Relations

_Findings = Iterator[tuple[str, str, list[str]]]
"""The kind, message and affected items of each problem. A problem without items is not reported."""
_FATAL_KINDS = {"missing", "unreadable", "no_training_set", "empty_columns"}


class ColumnSummary(TypedDict):
    """The number of distinct `values` of a label column, and of its cells with no value or with several."""

    name: str
    values: int
    multi_label: bool
    blank: int
    multi_valued: int


class ColumnCounts(ColumnSummary):
    counts: dict[str, dict[str, int]]
    """The number of rows by value and split name."""


class DatasetSummary(TypedDict):
    """The size of a data set. `images` and `pairs` are counts by split name."""

    name: str
    attrs: int
    objs: int
    images: dict[str, int]
    pairs: dict[str, int]
    split: str
    split_policy: SplitOrigin | None
    encoding: str | None
    group_column: str | None
    columns: list[ColumnCounts]


class Problem(TypedDict):
    kind: str
    message: str
    items: list[str]
    stops_training: bool


class DatasetCheck(DatasetSummary):
    leaked_images: dict[str, int]
    """By relation, the number of val and test images that the metrics omit. `images` includes them."""
    problems: list[Problem]


def summarize_column(column: Column) -> ColumnSummary:
    return {
        "name": column.name,
        "values": len(column.values),
        "multi_label": column.is_multi_label,
        "blank": int(np.sum(~column.is_known)),
        "multi_valued": int(np.sum(column.is_known & (column.single_targets == UNKNOWN))),
    }


def _count_column(column: Column, row_splits: np.ndarray) -> ColumnCounts:
    table = np.stack([column.count_values(row_splits == split) for split in range(len(SPLITS))], axis=1)
    counts = {
        value: dict(zip(SPLITS, row, strict=True)) for value, row in zip(column.values, table.tolist(), strict=True)
    }
    return {**summarize_column(column), "counts": counts}


def create_problems(findings: Iterable[tuple[str, str, list[str]]]) -> list[Problem]:
    return [
        Problem(kind=kind, message=message, items=items, stops_training=kind in _FATAL_KINDS)
        for kind, message, items in findings
        if items
    ]


def summarize_dataset(dataset: Dataset) -> DatasetSummary:
    return {
        "name": dataset.name,
        "attrs": len(dataset.columns[ATTR_COLUMN].values) if len(dataset.columns) > 1 else 0,
        "objs": len(dataset.objs),
        "images": {name: len(dataset.get_all_rows(split)) for split, name in enumerate(SPLITS)},
        "pairs": {name: len(dataset.get_pairs(split)) if dataset.has_pairs else 0 for split, name in enumerate(SPLITS)},
        "split": describe_split(dataset),
        "split_policy": dataset.split_origin,
        "encoding": dataset.text_encoding,
        "group_column": dataset.group_column,
        "columns": [_count_column(column, dataset.split) for column in dataset.columns],
    }


def check_dataset(
    dataset: Dataset, paths: list[str | None], keys: np.ndarray, skipped: Collection[str], relations: Relations
) -> DatasetCheck:
    """Return the summary and the problems of a data set whose split is complete.

    `keys` are the images' content keys, which the manifest may have even if a file is absent.
    """
    findings = [
        *dataset.findings,
        *_check_files(dataset, paths, keys, skipped),
        *_check_relations(dataset, relations),
        *_check_separators(dataset),
        find_empty_columns(dataset),
        *_check_coverage(dataset),
    ]
    return {**summarize_dataset(dataset), "leaked_images": dataset.leak_counts, "problems": create_problems(findings)}


def find_empty_columns(dataset: Dataset) -> Finding:
    message = (
        "These columns have no labels and no listed values. The images can be extracted and searched, but training "
        "needs either: see `--values` of `czsl data init`."
    )
    return Finding("empty_columns", message, [column.name for column in dataset.columns if not column.values])


def _check_separators(dataset: Dataset) -> _Findings:
    """Find the values that a column's configured separators keep whole, and that detection would divide."""
    if not dataset.has_description_file:
        return
    items = []
    for column in dataset.columns:
        separators = detect_separators(column.values, is_object=column is dataset.obj_column)
        items += [f"{column.name}: {value}" for value in column.values if len(split_cell(value, separators)) > 1]
    yield "unsplit_values", "These look like several values each. To divide them, edit `separators`.", items


def _check_files(dataset: Dataset, paths: list[str | None], keys: np.ndarray, skipped: Collection[str]) -> _Findings:
    items: dict[str, list[str]] = defaultdict(list)
    with track_progress("Reading images", len(paths)) as advance:
        results = map_images(lambda path: decode_image(read_image_bytes(path), 1).size, paths)
        for name, path, key, result in zip(dataset.images, paths, keys, results, strict=True):
            advance(1)
            if name in skipped:
                items["skipped"].append(name)
            elif path is None:
                items["absent" if key else "missing"].append(name)
            elif isinstance(result, ImageReadError):
                items["unreadable"].append(f"{name}: {result}")
    option = format_parameter("skip_unreadable", True)
    yield "missing", f"These files are missing. Names are relative to {dataset.roots[0]}.", items["missing"]
    yield "unreadable", f"These files cannot be read. Repair them, or extract with {option}.", items["unreadable"]
    yield "absent", "These files are absent. Training uses their cached features.", items["absent"]
    yield "skipped", "These images are omitted, because they were skipped at extraction.", items["skipped"]


def _list_shared_groups(group_ids: np.ndarray) -> list[list[int]]:
    """Return the rows of each group that has several."""
    members: dict[int, list[int]] = defaultdict(list)
    for row in np.flatnonzero(np.bincount(group_ids)[group_ids] > 1).tolist():
        members[group_ids[row]].append(row)
    return list(members.values())


def _check_relations(dataset: Dataset, relations: Relations) -> _Findings:
    copies = _list_shared_groups(relations.copies)

    def describe_row(row: int) -> str:
        cells = [";".join(column.get_labels(row)) or "?" for column in dataset.columns]
        pair = " ".join(reversed(cells[:2]))
        label = ", ".join([pair, *cells[2:]])
        return f"{dataset.images[row]} ({label}, {(*SPLITS, 'no split')[dataset.split[row]]})"

    def describe_groups(selected: Iterable[list[int]]) -> list[str]:
        return [" = ".join(map(describe_row, rows)) for rows in selected]

    def spans_splits(rows: list[int]) -> bool:
        return len(set(dataset.split[rows]) - {UNSPLIT}) > 1

    def has_conflict(rows: list[int]) -> bool:
        """Return whether the cells of a column differ. A blank cell conflicts with none."""
        cells = ({tuple(column.get_labels(row)) for row in rows} - {()} for column in dataset.columns)
        return any(len(distinct_cells) > 1 for distinct_cells in cells)

    near = [rows for rows in _list_shared_groups(relations.near_duplicates) if len(set(relations.copies[rows])) > 1]
    conflicting = list(filter(has_conflict, copies))
    redundant = [rows for rows in copies if len(set(dataset.split[rows])) == 1 and not has_conflict(rows)]

    def describe_effect(relation: str) -> str:
        if dataset.published:
            return "A published split is unchanged."
        return f"This leaves {format_count(dataset.leak_counts[relation], 'image')} out of the metrics."

    message = f"Duplicate images are in several splits. {describe_effect('copies')}"
    yield "duplicate_across_sets", message, describe_groups(filter(spans_splits, copies))
    message = f"Resized or re-encoded copies are in several splits. {describe_effect('near_duplicates')}"
    yield "near_duplicate_across_sets", message, describe_groups(filter(spans_splits, near))
    if dataset.groups is not None and not dataset.has_implied_groups:
        divided_groups = filter(spans_splits, _list_shared_groups(relations.groups))
        message = f"These values of '{dataset.group_column}' are in several splits. {describe_effect('groups')}"
        yield "group_across_sets", message, [dataset.groups[rows[0]] for rows in divided_groups]
    yield "conflicting_labels", "Duplicate images have conflicting labels.", describe_groups(conflicting)
    yield "duplicate", "Duplicate images count more than once.", describe_groups(redundant)


def _check_coverage(dataset: Dataset) -> _Findings:
    if not dataset.is_labelled.any():
        yield "no_labels", "No row has a label, so only the head `zeroshot` can run.", [dataset.name]
        return
    vocabulary = dataset.vocabulary
    obj_column, *attr_columns = dataset.columns
    nouns = {} if dataset.has_description_file else {"attr": "attribute", "obj": "object"}
    absent = [
        f"{nouns.get(column.name, f'{column.name}:')} {column.values[index]}"
        for column in (*attr_columns, obj_column)
        for index in np.flatnonzero(column.count_values(dataset.split == TRAIN) == 0)
    ]
    yield "word_not_in_train", "These words are absent from train, so they cannot be learned.", absent
    empty = [" ".join(vocabulary.names(pair)) for pair in vocabulary.seen[vocabulary.counts == 0] if dataset.has_pairs]
    yield "pair_without_images", "These listed training pairs have no images. They still count as seen.", empty
    empty = [SPLITS[split] for split in (TRAIN, VAL) if split not in dataset.split]
    yield "no_training_set", "These splits have no labelled image. Label more images, or change their splits.", empty
    # A random split estimates the accuracy on new photos, which needs no unseen pair.
    if dataset.split_policy == "random" or not dataset.has_pairs:
        return

    is_seen = np.isin(dataset.pair, vocabulary.seen)
    scored_rows = {SPLITS[split]: dataset.get_rows(split) for split in (VAL, TEST)}
    seen = {name: is_seen[rows] for name, rows in scored_rows.items() if len(rows)}
    effect = "so AUC and HM are undefined there. `czsl data split` creates splits with both."
    yield "no_unseen_pairs", f"These splits have no unseen pairs, {effect}", [name for name in seen if seen[name].all()]
    message = f"These splits have no seen pairs, {effect} For that, pairs need several images each."
    yield "no_seen_pairs", message, [name for name in seen if not seen[name].any()]
