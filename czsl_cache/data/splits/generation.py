"""Completing a data set's split, and making folds, under its policy."""

import math
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from ...errors import UserError, format_count
from ..dataset import TEST, TRAIN, UNSPLIT, VAL, Dataset
from ..schema import UNKNOWN
from .splitter import Quota, Splitter

DEFAULT_SHARE = 0.12
"""Under `random`, the fraction of the rows in val and in test. Under `compositional`, the fraction of the pairs that is
unseen in each; each also gets half this fraction of the other rows."""
FOLD_SHARE = 0.16
_PRIORITY_OFFSETS = {VAL: 0.0, TEST: 0.5}
"""Val and test take their candidates from opposite parts of the circle of priorities."""


def get_missing_splits(dataset: Dataset) -> tuple[int, ...]:
    """Return the splits that `complete_split` would create."""
    if len(dataset) and (dataset.split == UNSPLIT).all():
        return VAL, TEST
    return (VAL,) if TRAIN in dataset.split and VAL not in dataset.split else ()


def complete_split(dataset: Dataset, group_ids: np.ndarray, seed: int = 0, share: float = DEFAULT_SHARE) -> Dataset:
    """Split a data set that has no splits, or take a missing val split from train. Others keep their splits.

    If train or val then has no row with a pair, the result has no pairs.

    Raises:
        UserError: The group column makes a split impossible.
    """
    if targets := get_missing_splits(dataset):
        dataset = _generate_splits(dataset, group_ids, targets, seed, share)
    scored_splits = [split for split in (TRAIN, VAL) if split in dataset.split]
    if not all(len(dataset.get_rows(split)) for split in scored_splits):
        return replace(dataset, has_pairs=False)
    return dataset


def _generate_splits(
    dataset: Dataset, group_ids: np.ndarray, targets: tuple[int, ...], seed: int, share: float
) -> Dataset:
    if not dataset.has_pairs:
        dataset = replace(dataset, split_policy="random")
    initial = np.full_like(dataset.split, TRAIN) if TEST in targets else dataset.split
    # Holding out a pair of the user's test split would turn its seen images into unseen ones.
    splitter = Splitter(dataset, group_ids, initial, seed, kept_pairs=np.unique(dataset.pair[initial != TRAIN]))
    sample_shares = dict.fromkeys(targets, share)
    if dataset.split_policy == "compositional":
        pair_quota = Quota.create(share, len(splitter.pairs), tolerance=0.5)
        for target in targets:
            priorities = (splitter.pair_priorities + _PRIORITY_OFFSETS[target]) % 1
            if splitter.hold_out_pairs(priorities, target, pair_quota, row_share=min(1.75 * share, 0.35)):
                sample_shares[target] = share / 2
    for target, sample_share in sample_shares.items():
        priorities = (splitter.group_priorities + _PRIORITY_OFFSETS[target]) % 1
        splitter.hold_out_groups(priorities, target, Quota.create(sample_share, splitter.train_count, tolerance=0.6))

    result = replace(dataset.with_split(splitter.split), split_origin=dataset.split_policy)
    min_train_count = 0.6 * (1 - 3 * share) * splitter.train_count
    if not is_usable_split(result, targets) or (result.split == TRAIN).sum() < min_train_count:
        _check_group_count(dataset, len(splitter.pairs))
    return result


def make_folds(dataset: Dataset, group_ids: np.ndarray, count: int) -> list[Dataset]:
    """Return `count` splits of the train and val rows, each with another val split. Other rows are UNSPLIT."""
    is_compositional = dataset.split_policy == "compositional" and dataset.has_pairs
    initial = np.where(np.isin(dataset.split, (TRAIN, VAL)), TRAIN, UNSPLIT).astype(np.int8)
    sample_share = FOLD_SHARE / 2 if is_compositional else FOLD_SHARE
    folds = []
    for index in range(count):
        splitter = Splitter(dataset, group_ids, initial, seed=0, kept_pairs=dataset.pair[:0])
        pair_count = 0
        if is_compositional:
            ranks = splitter.pair_priorities.argsort().argsort()
            priorities = np.where(ranks % count == index, splitter.pair_priorities, math.inf)
            pair_quota = Quota.create(FOLD_SHARE, len(ranks), tolerance=0)
            pair_count = splitter.hold_out_pairs(priorities, VAL, pair_quota, row_share=1.25 * FOLD_SHARE)
        sample_quota = Quota.create(sample_share, splitter.train_count, tolerance=0)
        splitter.hold_out_groups((splitter.group_priorities - index / count) % 1, VAL, sample_quota)

        fold = dataset.with_split(splitter.split)
        is_usable = pair_count > 0 if is_compositional else is_usable_split(fold, [VAL])
        if not is_usable:
            _check_group_count(dataset, len(splitter.pairs))
            unit = "pairs" if is_compositional else "groups"
            raise UserError(f"{dataset.name} has too few {unit} to hold some out in {count} folds. Use fewer.")
        folds.append(fold)
    return folds


def has_unseen_pairs(dataset: Dataset, splits: Iterable[int]) -> bool:
    return all(len(np.setdiff1d(dataset.get_pairs(split), dataset.vocabulary.seen)) for split in splits)


def is_usable_split(dataset: Dataset, splits: Iterable[int]) -> bool:
    """Return whether each of `splits` has unseen pairs or, if the policy needs none, any image with a pair."""
    if not dataset.has_pairs:
        return all(split in dataset.split for split in splits)
    if dataset.split_policy == "compositional":
        return has_unseen_pairs(dataset, splits)
    return all(len(dataset.get_rows(split)) for split in splits)


def _check_group_count(dataset: Dataset, pair_count: int) -> None:
    """After a failed split, raise `UserError` if groups that span several pairs can be the cause."""
    if dataset.groups is None or pair_count < max(len(dataset.attrs), len(dataset.objs)) + 2:
        return
    rows = (dataset.groups != "") & (dataset.pair != UNKNOWN)
    group_count = len(set(dataset.groups[rows]))
    group_pairs = set(zip(dataset.groups[rows], dataset.pair[rows].tolist(), strict=True))
    if len(group_pairs) == group_count:
        return
    if dataset.has_description_file:
        hint = f"change or remove `group_column` in {dataset.source}"
    else:
        hint = "rename it, or run `czsl data split` with `--group COLUMN` or `--group none` and use its output"
    raise UserError(
        f"{dataset.name} cannot be split: rows with the same '{dataset.group_column}' must share a split, and "
        f"its {group_count:,} distinct values each span too many pairs. If that column does not identify a "
        f"product, {hint}."
    )


def describe_split(dataset: Dataset) -> str:
    pair_part = f" of {len(dataset.vocabulary.seen):,} pairs" if dataset.has_pairs else ""
    parts = [f"train {len(dataset.get_all_rows(TRAIN)):,} images{pair_part}"]
    if chosen_count := np.sum(dataset.chosen_mask & dataset.is_labelled):
        parts[0] += f" (with the {chosen_count:,} that `data next` chose)"
    for name, split in (("val", VAL), ("test", TEST)):
        unseen = np.setdiff1d(dataset.pair[dataset.get_rows(split)], dataset.vocabulary.seen)
        image_count = len(dataset.get_all_rows(split))
        unseen_part = f" with {format_count(len(unseen), 'unseen pair')}" if len(unseen) else ""
        parts.append(f"{name} {format_count(image_count, 'image')}{unseen_part}")
    if unlabelled_count := np.sum(~dataset.is_labelled):
        parts.append(f"and {format_count(unlabelled_count, 'image')} without a label")
    return f"{dataset.split_origin or 'stored'} split: {', '.join(parts)}"


def describe_grouping(dataset: Dataset) -> str:
    groups = f", and rows with the same '{dataset.group_column}'," if dataset.group_column else ""
    return f"Identical and near-duplicate images{groups} stay in the same split."
