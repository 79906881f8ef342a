"""Completing a data set's split, and making folds, under its policy."""

import math
from collections.abc import Iterable

import numpy as np

from ...errors import UserError, format_count
from ...runtime.logging import logger
from ..dataset import TEST, TRAIN, UNSPLIT, VAL, Dataset
from ..schema import UNKNOWN
from .policies import POLICIES
from .splitter import PreviousSplit, Quota, Splitter

DEFAULT_SHARE = 0.12
"""The fraction of pairs that is unseen in each held-out split, which also gets half this fraction of seen images."""
FOLD_SHARE = 0.16
_PRIORITY_OFFSETS = {VAL: 0.0, TEST: 0.5}
"""Val and test take their candidates from opposite parts of the circle of priorities."""


def get_missing_splits(dataset: Dataset) -> tuple[int, ...]:
    """Return the splits that `complete_split` would create."""
    if (dataset.split == UNSPLIT).all():
        return VAL, TEST
    return (VAL,) if TRAIN in dataset.split and VAL not in dataset.split else ()


def complete_split(
    dataset: Dataset,
    group_ids: np.ndarray,
    seed: int = 0,
    share: float = DEFAULT_SHARE,
    previous: PreviousSplit | None = None,
) -> Dataset:
    """Split a data set that has no splits, or take a missing val split from train. Others are returned unchanged.

    With `previous`, a row stays UNSPLIT if its pair is held out and its group is in train.

    Raises:
        UserError: The group column makes a split impossible.
    """
    targets = get_missing_splits(dataset)
    if not targets:
        return dataset
    initial = np.full_like(dataset.split, TRAIN) if TEST in targets else dataset.split
    initial_train_count = int((initial == TRAIN).sum())
    splitter = Splitter(dataset, group_ids, initial, seed)

    policy = POLICIES[dataset.split_policy]
    pair_row_share, sample_share = policy.compute_row_shares(share, max_pair_row_share=min(1.75 * share, 0.35))
    pair_quota = Quota.create(share, len(splitter.pairs), tolerance=0.5)
    sample_quota = Quota.create(sample_share, initial_train_count, tolerance=0.6)
    if previous:
        splitter.restore_assignments(previous)
        pair_quota = pair_quota._replace(minimum=0)
        sample_quota = sample_quota._replace(minimum=0)

    for target in targets:
        priorities = (splitter.pair_priorities + _PRIORITY_OFFSETS[target]) % 1
        splitter.hold_out_pairs(priorities, target, pair_quota, pair_row_share)
    for target in targets:
        priorities = (splitter.group_priorities + _PRIORITY_OFFSETS[target]) % 1
        splitter.hold_out_groups(priorities, target, sample_quota)

    result = dataset.with_split(splitter.split)
    min_train_count = 0.6 * (1 - 3 * share) * initial_train_count
    if not is_usable_split(result, targets) or (result.split == TRAIN).sum() < min_train_count:
        _check_group_count(dataset, len(splitter.pairs))
    return result


def make_folds(dataset: Dataset, group_ids: np.ndarray, count: int) -> list[Dataset]:
    """Return `count` splits of the train and val rows, each with different unseen pairs. Test rows are UNSPLIT."""
    policy = POLICIES[dataset.split_policy]
    pair_row_share, sample_share = policy.compute_row_shares(FOLD_SHARE, max_pair_row_share=1.25 * FOLD_SHARE)
    initial = np.where(dataset.split == TEST, UNSPLIT, TRAIN).astype(np.int8)
    sample_quota = Quota.create(sample_share, int((initial == TRAIN).sum()), tolerance=0)

    folds = []
    for index in range(count):
        splitter = Splitter(dataset, group_ids, initial, seed=0)
        ranks = splitter.pair_priorities.argsort().argsort()
        priorities = np.where(ranks % count == index, splitter.pair_priorities, math.inf)
        splitter.hold_out_pairs(priorities, VAL, Quota.create(FOLD_SHARE, len(ranks), tolerance=0), pair_row_share)
        has_held_out_pairs = VAL in splitter.split
        splitter.hold_out_groups((splitter.group_priorities - index / count) % 1, VAL, sample_quota)

        fold = dataset.with_split(splitter.split)
        is_usable = has_held_out_pairs if policy.requires_unseen_pairs else is_usable_split(fold, [VAL])
        if not is_usable:
            _check_group_count(dataset, len(ranks))
            raise UserError(f"{dataset.name} has too few pairs to hold some out in {count} folds. Use fewer.")
        folds.append(fold)
    return folds


def find_assigned_rows(dataset: Dataset) -> np.ndarray:
    """Return a mask of the rows to which `complete_split` assigned a split, and report the number of others."""
    is_assigned = dataset.split != UNSPLIT
    if omitted_count := np.sum(~is_assigned):
        omitted = format_count(omitted_count, "image")
        logger.info(f"Leaving out {omitted} of held-out pairs whose group or duplicate is in train.")
    return is_assigned


def has_unseen_pairs(dataset: Dataset, splits: Iterable[int]) -> bool:
    return all(len(np.setdiff1d(dataset.get_pairs(split), dataset.vocabulary.seen)) for split in splits)


def is_usable_split(dataset: Dataset, splits: Iterable[int]) -> bool:
    """Return whether each of `splits` has unseen pairs or, if the policy needs none, any image with a pair."""
    if POLICIES[dataset.split_policy].requires_unseen_pairs:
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
    parts = [f"train {len(dataset.get_all_rows(TRAIN)):,} images of {len(dataset.vocabulary.seen):,} pairs"]
    for name, split in (("val", VAL), ("test", TEST)):
        unseen = np.setdiff1d(dataset.pair[dataset.get_rows(split)], dataset.vocabulary.seen)
        image_count = len(dataset.get_all_rows(split))
        parts.append(f"{name} {format_count(image_count, 'image')} with {format_count(len(unseen), 'unseen pair')}")
    return ", ".join(parts)


def describe_grouping(dataset: Dataset) -> str:
    groups = f", and rows with the same '{dataset.group_column}'," if dataset.group_column else ""
    return f"Identical and near-duplicate images{groups} stay in the same split."
