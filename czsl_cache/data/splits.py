"""Compositional splits: pairs are held out with all their images, and every word stays in train.

Pairs and units are selected by thresholds on hashes of their names, so that the selection does not depend on
the order of the rows, and rarely on the other rows. A unit is a group of rows that must be in the same split.

A data set with named columns is a catalogue, whose val and test estimate the accuracy on new photos. They are mostly
a random sample of its units, with few images of unseen pairs.
"""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import xxhash

from ..errors import UserError
from ..images.signatures import label_components
from ..runtime.logging import logger
from ..text import normalize_label
from .dataset import TEST, TRAIN, UNSPLIT, VAL, Dataset
from .schema import UNKNOWN

DEFAULT_SHARE = 0.12
"""The fraction of pairs that is unseen in each held-out split, which also gets half this fraction of seen images."""
FOLD_SHARE = 0.16
_CATALOGUE_UNSEEN_FRACTION = 1 / 6
"""The most that held-out pairs should make up of a catalogue's val or test."""


class PreviousSplit(NamedTuple):
    """The assignments that a new split must keep."""

    split: np.ndarray
    """The split of each row; UNSPLIT for a new row."""
    pair_split: np.ndarray
    """For each row, the split of a pair of it that had no training image; otherwise UNSPLIT."""


class _Quota(NamedTuple):
    """Candidates are taken while their priority is under `share`, within these bounds."""

    share: float
    minimum: int
    maximum: int

    @classmethod
    def create(cls, share: float, total: int, tolerance: float) -> "_Quota":
        minimum, maximum = (max(1, round(share * total * (1 + sign * tolerance))) for sign in (-1, 1))
        return cls(share, minimum, maximum)

    def is_met(self, count: int, priority: float) -> bool:
        return count >= (self.maximum if priority < self.share else self.minimum)


def group_rows(*columns: Sequence[str] | np.ndarray) -> np.ndarray:
    """Return each row's unit index. Rows that share a non-empty, non-zero value in any column share a unit."""
    edges = []
    for column in columns:
        first_rows: dict[object, int] = {}
        values = column.tolist() if isinstance(column, np.ndarray) else column
        targets = [first_rows.setdefault(value, row) if value else row for row, value in enumerate(values)]
        edges.append(np.stack([np.arange(len(targets)), targets]))
    return label_components(len(columns[0]), np.hstack(edges))


def hash_texts(texts: Iterable[str], seed: int = 0) -> np.ndarray:
    digests = (xxhash.xxh3_64_intdigest(text.encode(errors="surrogatepass"), seed % 2**64) for text in texts)
    return np.fromiter(digests, np.uint64)


def hash_pairs(dataset: Dataset, pairs: np.ndarray, seed: int = 0) -> np.ndarray:
    """Hash the pairs' labels, which unlike their indices do not change with the vocabulary."""
    attrs, objs = (np.array(list(map(normalize_label, names)), object) for names in (dataset.attrs, dataset.objs))
    attr_indices, obj_indices = dataset.encoding.decode(pairs)
    return hash_texts(attrs[attr_indices] + "\n" + objs[obj_indices], seed)


def get_contained_pairs(dataset: Dataset) -> np.ndarray:
    """Return [rows, values in a cell]: the pair of each row's object with each value of its first attribute cell.

    A row with several values teaches all these pairs, so it leaves train with any of them.
    """
    objs = dataset.columns[0].targets
    attrs = dataset.columns[1].targets.astype(np.int64)
    return np.where((objs == UNKNOWN) | (attrs == UNKNOWN), UNKNOWN, dataset.encoding.encode(attrs, objs))


def _get_row_shares(dataset: Dataset, share: float, pair_row_share: float) -> tuple[float, float]:
    """Return the fractions of all rows that a held-out split takes: at most with its pairs, and as a sample."""
    if dataset.named_columns:
        return share * _CATALOGUE_UNSEEN_FRACTION, share * (1 - _CATALOGUE_UNSEEN_FRACTION)
    return pair_row_share, share / 2


def _compute_unit_priorities(dataset: Dataset, units: np.ndarray, seed: int) -> np.ndarray:
    """Return a uniform value in [0, 1) for each unit, from its group value or else an image name."""
    names = dataset.images if dataset.groups is None else np.where(dataset.groups != "", dataset.groups, dataset.images)
    smallest = np.full(units.max() + 1, np.iinfo(np.uint64).max, np.uint64)
    np.minimum.at(smallest, units, hash_texts(names.tolist(), seed))
    # The high bits of a minimum are biased towards zero in large units; the low bits are not.
    return (smallest % 2**32) / 2**32


class _RowIndex:
    """The rows that have each value of an integer array [rows, values in a row], other than UNKNOWN."""

    def __init__(self, values: np.ndarray) -> None:
        rows = np.nonzero(values != UNKNOWN)[0]
        known_values = values[values != UNKNOWN]
        self._rows = rows[np.argsort(known_values, kind="stable")]
        self._starts = np.concatenate([[0], np.cumsum(np.bincount(known_values))])

    def __getitem__(self, value: int) -> np.ndarray:
        return self._rows[self._starts[value] : self._starts[value + 1]]


class _Splitter:
    """Moves units out of train. Rows marked in `pinned` move only if a split would otherwise lack a kind of pair."""

    def __init__(self, dataset: Dataset, units: np.ndarray, split: np.ndarray, seed: int) -> None:
        self.pair = dataset.pair
        self.units = units
        self.split = split.copy()
        self._unit_rows = _RowIndex(units[:, None])
        self._pair_rows = _RowIndex(get_contained_pairs(dataset))
        self._is_catalogue = bool(dataset.named_columns)
        self._pool = split == TRAIN
        # A word is a value of any column, numbered across the columns.
        columns = dataset.columns[1], dataset.columns[0], *dataset.columns[2:]
        *offsets, self._word_count = accumulate((len(column.values) for column in columns), initial=0)
        self._words = np.hstack(
            [
                np.where(c.targets == UNKNOWN, UNKNOWN, c.targets + start)
                for c, start in zip(columns, offsets, strict=True)
            ]
        )
        # The number of training rows that each word keeps. In a catalogue, a rare value would otherwise keep too few.
        word_counts = self._count_words(self._pool)
        self._word_minimums = np.maximum((word_counts + 1) // 2 * self._is_catalogue, 1)
        self.pairs = np.setdiff1d(self.pair[self._pool], [UNKNOWN])
        self.pair_priorities = hash_pairs(dataset, self.pairs, seed) / 2**64
        self.unit_priorities = _compute_unit_priorities(dataset, units, seed)
        self.pinned = np.zeros(len(split), bool)

    def _select_train(self, rows: np.ndarray) -> np.ndarray:
        return rows[self.split[rows] == TRAIN]

    def _count_words(self, rows: np.ndarray) -> np.ndarray:
        return np.bincount(self._words[rows].ravel() + 1, minlength=self._word_count + 1)[1:]

    def _decrement_label_counts(self, rows: np.ndarray, word_counts: np.ndarray, strict: bool) -> bool:
        """Subtract the words of `rows` from the training `word_counts` and return True, unless too few would remain."""
        words, counts = np.unique(self._words[rows], return_counts=True)
        words, counts = words[words != UNKNOWN], counts[words != UNKNOWN]
        if is_possible := bool((word_counts[words] - counts >= (self._word_minimums[words] if strict else 1)).all()):
            word_counts[words] -= counts
        return is_possible

    def restore_assignments(self, previous: PreviousSplit) -> None:
        """Give each unit the majority split of its rows, and each new unit of a held-out pair that pair's split."""
        unit_splits = np.full(self.units.max() + 1, UNSPLIT)
        for splits in (previous.pair_split, previous.split):
            votes = np.zeros((len(unit_splits), 3), int)
            rows = self._pool & (splits != UNSPLIT)
            np.add.at(votes, (self.units[rows], splits[rows]), 1)
            unit_splits = np.where(votes.any(axis=1), votes.argmax(axis=1), unit_splits)
        self.pinned = self._pool & (unit_splits[self.units] != UNSPLIT)
        self.split[self.pinned] = unit_splits[self.units[self.pinned]]
        # A row of a held-out pair in a training unit would leak the unit in val or test, and the pair in train.
        self.split[(self.split == TRAIN) & (previous.pair_split != UNSPLIT)] = UNSPLIT
        # For each word without a training image, the smallest unit that has it returns to train.
        unit_sizes = np.bincount(self.units)
        for word in np.flatnonzero(self._count_words(self.split == TRAIN) == 0):
            rows = np.flatnonzero(self._pool & (self._words == word).any(axis=1))
            if len(rows) and not len(self._select_train(rows)):
                unit = min(self.units[rows], key=lambda unit: (unit_sizes[unit], self.unit_priorities[unit]))
                rows = self._unit_rows[unit]
                self.split[rows[self._pool[rows]]] = TRAIN

    def hold_out_pairs(self, priorities: np.ndarray, target: int, quota: _Quota, row_share: float) -> None:
        """Move pairs of finite priority to `target`, with their units, up to `row_share` of the rows.

        Larger pairs are moved only if no other can be: they would shrink train and dominate the metrics.
        """
        word_counts = self._count_words(self.split == TRAIN)
        assigned = self._pool & (self.split == target)
        unseen = np.setdiff1d(self.pair[assigned], np.append(self.pair[self.split == TRAIN], UNKNOWN))
        assigned_count = np.isin(self.pair[assigned], unseen).sum() if self._is_catalogue else assigned.sum()
        count = len(unseen)
        capacity = row_share * self._pool.sum() - assigned_count
        order = np.argsort(priorities)[: np.isfinite(priorities).sum()]
        for strict in (True, False):
            if self._is_catalogue and not strict:
                order = order[np.argsort([len(self._pair_rows[pair]) for pair in self.pairs[order]], kind="stable")]
            for pair, priority in zip(self.pairs[order].tolist(), priorities[order].tolist(), strict=True):
                if quota.is_met(count, priority) if strict else count:
                    break
                rows = self._select_train(self._pair_rows[pair])
                if pair not in self.pair[rows] or (strict and self.pinned[rows].any()):
                    continue
                rows = self._select_train(np.concatenate([self._unit_rows[u] for u in np.unique(self.units[rows])]))
                if (len(rows) <= capacity or not strict) and self._decrement_label_counts(rows, word_counts, strict):
                    self.split[rows] = target
                    capacity = capacity - len(rows)
                    count = count + 1

    def hold_out_images(self, priorities: np.ndarray, target: int, quota: _Quota) -> None:
        """Move units to `target` whose pairs and words all keep training images."""
        pair_counts = Counter(self.pair[self.split == TRAIN].tolist())
        word_counts = self._count_words(self.split == TRAIN)
        is_seen = np.isin(self.pair[self.split == target], [*pair_counts, UNKNOWN])
        count = int(is_seen.sum()) if self.pinned.any() else 0
        order = np.argsort(priorities).tolist()
        for strict in (True, False):
            for unit in order:
                if quota.is_met(count, priorities[unit]) if strict else count:
                    break
                rows = self._select_train(self._unit_rows[unit])
                if strict and (len(rows) > quota.maximum or self.pinned[rows].any()):
                    continue
                counts = Counter(self.pair[rows].tolist())
                keeps_pairs = all(pair == UNKNOWN or pair_counts[pair] > counts[pair] for pair in counts)
                if keeps_pairs and self._decrement_label_counts(rows, word_counts, strict):
                    pair_counts.subtract(counts)
                    self.split[rows] = target
                    count = count + len(rows)


def get_missing_splits(dataset: Dataset) -> tuple[int, ...]:
    """Return the splits that `complete_split` would create."""
    if (dataset.split == UNSPLIT).all():
        return VAL, TEST
    return (VAL,) if TRAIN in dataset.split and VAL not in dataset.split else ()


def complete_split(
    dataset: Dataset,
    units: np.ndarray,
    seed: int = 0,
    share: float = DEFAULT_SHARE,
    previous: PreviousSplit | None = None,
) -> Dataset:
    """Split a data set that has no splits, or take a missing val split from train. Others are returned unchanged.

    With `previous`, a row stays UNSPLIT if its pair is held out and its unit is in train.

    Raises:
        UserError: The group column makes a split impossible.
    """
    if not (targets := get_missing_splits(dataset)):
        return dataset
    initial = np.full_like(dataset.split, TRAIN) if TEST in targets else dataset.split
    splitter = _Splitter(dataset, units, initial, seed)
    pair_quota = _Quota.create(share, len(splitter.pairs), 0.5)
    pair_row_share, image_share = _get_row_shares(dataset, share, min(1.75 * share, 0.35))
    image_quota = _Quota.create(image_share, int((initial == TRAIN).sum()), 0.6)
    if previous:
        splitter.restore_assignments(previous)
        pair_quota = pair_quota._replace(minimum=0)
        image_quota = image_quota._replace(minimum=0)
    offsets = dict(zip(targets, (0, 0.5), strict=False))
    for target, offset in offsets.items():
        splitter.hold_out_pairs((splitter.pair_priorities + offset) % 1, target, pair_quota, pair_row_share)
    for target, offset in offsets.items():
        splitter.hold_out_images((splitter.unit_priorities + offset) % 1, target, image_quota)
    result = dataset.with_split(splitter.split)
    minimum_train_count = 0.6 * (1 - 3 * share) * (initial == TRAIN).sum()
    if not is_usable_split(result, targets) or (result.split == TRAIN).sum() < minimum_train_count:
        _check_group_count(dataset, len(splitter.pairs))
    return result


def find_assigned_rows(dataset: Dataset) -> np.ndarray:
    """Return a mask of the rows to which `complete_split` assigned a split, and report the number of others."""
    if not (assigned := dataset.split != UNSPLIT).all():
        logger.info(f"Leaving out {np.sum(~assigned):,} images of held-out pairs whose group or duplicate is in train.")
    return assigned


def has_unseen_pairs(dataset: Dataset, splits: Iterable[int]) -> bool:
    return all(len(np.setdiff1d(dataset.get_pairs(split), dataset.vocabulary.seen)) for split in splits)


def is_usable_split(dataset: Dataset, splits: Iterable[int]) -> bool:
    """Return whether each of `splits` has unseen pairs or, in a catalogue, any image with a pair."""
    if dataset.named_columns:
        return all(len(dataset.get_rows(split)) for split in splits)
    return has_unseen_pairs(dataset, splits)


def _check_group_count(dataset: Dataset, pair_count: int) -> None:
    """After a failed split, raise UserError if groups that span several pairs can be the cause."""
    if dataset.groups is None or pair_count < max(len(dataset.attrs), len(dataset.objs)) + 2:
        return
    rows = (dataset.groups != "") & (dataset.pair != UNKNOWN)
    group_count = len(set(dataset.groups[rows]))
    if len(set(zip(dataset.groups[rows], dataset.pair[rows].tolist(), strict=True))) > group_count:
        hint = "rename it, or run `czsl data split` with `--group COLUMN` or `--group none` and use its output"
        hint = f"change or remove `group_column` in {dataset.source}" if dataset.named_columns else hint
        raise UserError(
            f"{dataset.name} cannot be split: rows with the same '{dataset.group_column}' must share a split, and "
            f"its {group_count:,} distinct values each span too many pairs. If that column does not identify a "
            f"product, {hint}."
        )


def make_folds(dataset: Dataset, units: np.ndarray, count: int) -> list[Dataset]:
    """Return `count` splits of the train and val rows, each with different unseen pairs. Test rows are UNSPLIT."""
    pool = np.where(dataset.split == TEST, UNSPLIT, TRAIN).astype(np.int8)
    folds = []
    pair_row_share, image_share = _get_row_shares(dataset, FOLD_SHARE, 1.25 * FOLD_SHARE)
    for fold in range(count):
        splitter = _Splitter(dataset, units, pool, 0)
        ranks = splitter.pair_priorities.argsort().argsort()
        priorities = np.where(ranks % count == fold, splitter.pair_priorities, math.inf)
        splitter.hold_out_pairs(priorities, VAL, _Quota.create(FOLD_SHARE, len(ranks), 0), pair_row_share)
        has_held_out_pairs = VAL in splitter.split
        image_quota = _Quota.create(image_share, int((pool == TRAIN).sum()), 0)
        splitter.hold_out_images((splitter.unit_priorities - fold / count) % 1, VAL, image_quota)
        folds.append(dataset.with_split(splitter.split))
        if not (len(folds[-1].get_rows(VAL)) if dataset.named_columns else has_held_out_pairs):
            _check_group_count(dataset, len(ranks))
            raise UserError(f"{dataset.name} has too few pairs to hold some out in {count} folds. Use fewer.")
    return folds


def describe_split(dataset: Dataset) -> str:
    parts = [f"train {len(dataset.get_all_rows(TRAIN)):,} images of {len(dataset.vocabulary.seen):,} pairs"]
    for name, split in (("val", VAL), ("test", TEST)):
        unseen = np.setdiff1d(dataset.pair[dataset.get_rows(split)], dataset.vocabulary.seen)
        parts.append(f"{name} {len(dataset.get_all_rows(split)):,} images with {len(unseen):,} unseen pairs")
    return ", ".join(parts)


def describe_grouping(dataset: Dataset) -> str:
    groups = f", and rows with the same '{dataset.group_column}'," if dataset.group_column else ""
    return f"Identical and near-duplicate images{groups} stay in the same split."
