"""The relations between rows, and the val and test rows that they connect to an earlier split."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ...errors import format_count
from ..dataset import TEST, UNSPLIT, Dataset
from .groups import compute_product_ids, group_rows


class Relations(NamedTuple):
    """For each kind of relation, an id for each row. Related rows share their id."""

    copies: np.ndarray
    near_duplicates: np.ndarray
    groups: np.ndarray

    @classmethod
    def create(cls, dataset: Dataset, keys: np.ndarray, clusters: np.ndarray) -> "Relations":
        """`keys` are the images' content keys. `clusters` are equal and non-zero for near-duplicates."""
        digests = [] if dataset.embedding_digests is None else [dataset.embedding_digests]
        return cls(group_rows(keys, dataset.images, *digests), group_rows(clusters), compute_product_ids(dataset))

    def compute_group_ids(self) -> np.ndarray:
        """Return an id for each row, shared by all rows that a chain of relations connects."""
        return group_rows(*(ids + 1 for ids in self))


def find_leaks(dataset: Dataset, relations: Relations) -> dict[str, np.ndarray]:
    """Return, by relation, a mask of the rows that are related to a row of an earlier split. A row is in one mask.

    A published split has none. Neither do the groups that file names imply: UT-Zappos's official split divides them.
    """
    leaks = {name: np.zeros(len(dataset), bool) for name in Relations._fields}
    if dataset.published:
        return leaks

    is_counted = np.zeros(len(dataset), bool)
    for name, ids in relations._asdict().items():
        if name == "groups" and dataset.has_implied_groups:
            continue
        first_splits = np.full(len(dataset), TEST, dataset.split.dtype)
        np.minimum.at(first_splits, ids, dataset.split)
        leaks[name] = (dataset.split > first_splits[ids]) & ~is_counted
        is_counted |= leaks[name]
    return leaks


def exclude_leaks(dataset: Dataset, leaks: dict[str, np.ndarray]) -> Dataset:
    """Return `dataset` with the rows of `leaks` UNSPLIT, so that only a refit uses them."""
    split = dataset.split.copy()
    for is_leaked in leaks.values():
        split[is_leaked] = UNSPLIT
    leak_counts = {name: int(is_leaked.sum()) for name, is_leaked in leaks.items()}
    return replace(dataset, split=split, leak_counts=leak_counts)


def describe_leaks(dataset: Dataset, given_split: np.ndarray) -> str:
    """Return a sentence on the rows that `exclude_leaks` removed from the splits `given_split`."""
    is_leaked = dataset.split == UNSPLIT
    test_count = int(np.sum(given_split[is_leaked] == TEST))
    val_count = int(is_leaked.sum()) - test_count
    titles = {"copies": "identical", "near_duplicates": "near-duplicate", "groups": f"same '{dataset.group_column}'"}
    causes = ", ".join(f"{titles[name]}: {count:,}" for name, count in dataset.leak_counts.items() if count)
    return (
        f"Leaving {format_count(val_count + test_count, 'image')} out of the metrics: {val_count:,} in val and "
        f"{test_count:,} in test are related to an image of an earlier split ({causes})."
    )
