"""Moving pairs and groups of rows out of train."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from ..dataset import TRAIN, UNSPLIT, Dataset
from ..schema import UNKNOWN
from .groups import compute_group_priorities, get_contained_pairs, hash_pairs
from .policies import POLICIES


class PreviousSplit(NamedTuple):
    """The assignments that a new split must keep."""

    split: np.ndarray
    """The split of each row; UNSPLIT for a new row."""
    pair_split: np.ndarray
    """For each row, the split of a pair of it that had no training image; otherwise UNSPLIT."""


class Quota(NamedTuple):
    """Candidates are taken while their priority is under `share`, within these bounds."""

    share: float
    minimum: int
    maximum: int

    @classmethod
    def create(cls, share: float, total: int, tolerance: float) -> "Quota":
        minimum = max(1, round(share * total * (1 - tolerance)))
        maximum = max(1, round(share * total * (1 + tolerance)))
        return cls(share, minimum, maximum)

    def is_met(self, count: int, priority: float) -> bool:
        return count >= (self.maximum if priority < self.share else self.minimum)


class _RowIndex:
    """The rows that have each value of an integer array [rows, values in a row], other than UNKNOWN."""

    def __init__(self, values: np.ndarray) -> None:
        rows = np.nonzero(values != UNKNOWN)[0]
        known_values = values[values != UNKNOWN]
        self._rows = rows[np.argsort(known_values, kind="stable")]
        self._starts = np.concatenate([[0], np.cumsum(np.bincount(known_values))])

    def __getitem__(self, value: int) -> np.ndarray:
        return self._rows[self._starts[value] : self._starts[value + 1]]


class Splitter:
    """Modifies its `split` in two passes for each kind of candidate.

    The strict pass fills a quota within every limit. If it moves nothing, the second pass moves one candidate
    regardless of its size, of `min_label_share` and of earlier assignments.
    """

    def __init__(self, dataset: Dataset, group_ids: np.ndarray, split: np.ndarray, seed: int) -> None:
        self.split = split.copy()
        self._policy = POLICIES[dataset.split_policy]
        self._row_pairs = dataset.pair
        self._group_ids = group_ids
        self._group_rows = _RowIndex(group_ids[:, None])
        self._pair_rows = _RowIndex(get_contained_pairs(dataset))
        self._is_movable = split == TRAIN
        self._is_pinned = np.zeros(len(split), bool)

        self._row_labels, self._label_count = _number_labels(dataset)
        label_counts = self._count_labels(self._is_movable)
        self._min_label_counts = np.maximum(np.ceil(label_counts * self._policy.min_label_share), 1)

        self.pairs = np.setdiff1d(self._row_pairs[self._is_movable], [UNKNOWN])
        self.pair_priorities = hash_pairs(dataset, self.pairs, seed) / 2**64
        self.group_priorities = compute_group_priorities(dataset, group_ids, seed)

    def restore_assignments(self, previous: PreviousSplit) -> None:
        """Give each group the majority split of its rows, and each new group of a held-out pair that pair's split."""
        group_splits = np.full(self._group_ids.max() + 1, UNSPLIT)
        for splits in (previous.pair_split, previous.split):
            votes = np.zeros((len(group_splits), 3), int)
            rows = self._is_movable & (splits != UNSPLIT)
            np.add.at(votes, (self._group_ids[rows], splits[rows]), 1)
            group_splits = np.where(votes.any(axis=1), votes.argmax(axis=1), group_splits)
        self._is_pinned = self._is_movable & (group_splits[self._group_ids] != UNSPLIT)
        self.split[self._is_pinned] = group_splits[self._group_ids[self._is_pinned]]

        # A row of a held-out pair in a training group would leak the group in val or test, and the pair in train.
        self.split[(self.split == TRAIN) & (previous.pair_split != UNSPLIT)] = UNSPLIT
        self._return_missing_labels()

    def hold_out_pairs(self, priorities: np.ndarray, target: int, quota: Quota, row_share: float) -> None:
        """Move pairs of finite priority to `target`, with their groups, up to `row_share` of the rows.

        Larger pairs are moved only if no other can be: they would shrink train and dominate the metrics.
        """
        label_counts = self._count_labels(self.split == TRAIN)
        assigned_pairs = self._row_pairs[self._is_movable & (self.split == target)]
        unseen_pairs = np.setdiff1d(assigned_pairs, np.append(self._row_pairs[self.split == TRAIN], UNKNOWN))
        pair_count = len(unseen_pairs)
        if not self._policy.requires_unseen_pairs:  # The sampled rows do not count towards `row_share`.
            assigned_pairs = assigned_pairs[np.isin(assigned_pairs, unseen_pairs)]
        capacity = row_share * self._is_movable.sum() - len(assigned_pairs)

        order = np.argsort(priorities)[: np.isfinite(priorities).sum()]
        for pair, priority in zip(self.pairs[order].tolist(), priorities[order].tolist(), strict=True):
            if quota.is_met(pair_count, priority):
                break
            if self._is_pinned[self._select_train(self._pair_rows[pair])].any():
                continue
            rows = self._collect_pair_groups(pair)
            if 0 < len(rows) <= capacity and self._decrement_label_counts(rows, label_counts, is_strict=True):
                self.split[rows] = target
                capacity -= len(rows)
                pair_count += 1
        if pair_count:
            return

        candidates = self.pairs[order].tolist()
        if not self._policy.requires_unseen_pairs:
            candidates.sort(key=lambda pair: len(self._pair_rows[pair]))
        for pair in candidates:
            rows = self._collect_pair_groups(pair)
            if len(rows) and self._decrement_label_counts(rows, label_counts, is_strict=False):
                self.split[rows] = target
                return

    def hold_out_groups(self, priorities: np.ndarray, target: int, quota: Quota) -> None:
        """Move groups to `target` whose pairs and labels all keep training images."""
        pair_counts = Counter(self._row_pairs[self.split == TRAIN].tolist())
        label_counts = self._count_labels(self.split == TRAIN)

        def move_rows(rows: np.ndarray, is_strict: bool) -> int:
            """Return the number of moved rows: all or none."""
            counts = Counter(self._row_pairs[rows].tolist())
            keeps_pairs = all(pair == UNKNOWN or pair_counts[pair] > counts[pair] for pair in counts)
            if not (keeps_pairs and self._decrement_label_counts(rows, label_counts, is_strict)):
                return 0
            pair_counts.subtract(counts)
            self.split[rows] = target
            return len(rows)

        is_seen = np.isin(self._row_pairs[self.split == target], [*pair_counts, UNKNOWN])
        row_count = int(is_seen.sum()) if self._is_pinned.any() else 0
        order = np.argsort(priorities).tolist()
        for group_id in order:
            if quota.is_met(row_count, priorities[group_id]):
                break
            rows = self._select_train(self._group_rows[group_id])
            if len(rows) <= quota.maximum and not self._is_pinned[rows].any():
                row_count += move_rows(rows, is_strict=True)
        for group_id in order:
            if row_count:
                break
            row_count += move_rows(self._select_train(self._group_rows[group_id]), is_strict=False)

    def _select_train(self, rows: np.ndarray) -> np.ndarray:
        return rows[self.split[rows] == TRAIN]

    def _collect_pair_groups(self, pair: int) -> np.ndarray:
        """Return the training rows of the groups that teach `pair`, or none if no training row has it as its pair."""
        rows = self._select_train(self._pair_rows[pair])
        if pair not in self._row_pairs[rows]:
            return rows[:0]
        group_rows = [self._group_rows[group_id] for group_id in np.unique(self._group_ids[rows])]
        return self._select_train(np.concatenate(group_rows))

    def _count_labels(self, rows: np.ndarray) -> np.ndarray:
        labels = self._row_labels[rows]
        return np.bincount(labels[labels != UNKNOWN], minlength=self._label_count)

    def _decrement_label_counts(self, rows: np.ndarray, label_counts: np.ndarray, is_strict: bool) -> bool:
        """Subtract the labels of `rows` from the training `label_counts` and return True, unless too few remain."""
        row_labels = self._row_labels[rows]
        labels, counts = np.unique(row_labels[row_labels != UNKNOWN], return_counts=True)
        minimums = self._min_label_counts[labels] if is_strict else 1
        if (label_counts[labels] - counts < minimums).any():
            return False
        label_counts[labels] -= counts
        return True

    def _return_missing_labels(self) -> None:
        """For each label without a training image, move the smallest group that has it back to train."""
        group_sizes = np.bincount(self._group_ids)
        for label in np.flatnonzero(self._count_labels(self.split == TRAIN) == 0):
            rows = np.flatnonzero(self._is_movable & (self._row_labels == label).any(axis=1))
            if len(rows) and not len(self._select_train(rows)):
                group_id = min(self._group_ids[rows], key=lambda i: (group_sizes[i], self.group_priorities[i]))
                group_rows = self._group_rows[group_id]
                self.split[group_rows[self._is_movable[group_rows]]] = TRAIN


def _number_labels(dataset: Dataset) -> tuple[np.ndarray, int]:
    """Return each row's labels, numbered across the columns and padded with UNKNOWN, and the number of labels."""
    parts = []
    label_count = 0
    for column in (dataset.attr_column, dataset.obj_column, *dataset.columns[2:]):
        parts.append(np.where(column.targets == UNKNOWN, UNKNOWN, column.targets + label_count))
        label_count += len(column.values)
    return np.hstack(parts), label_count
