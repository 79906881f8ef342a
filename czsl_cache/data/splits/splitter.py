"""Moving pairs and groups of rows out of train."""

from collections import Counter
from itertools import chain
from typing import NamedTuple

import numpy as np

from ..dataset import TRAIN, Dataset
from ..schema import UNKNOWN
from .groups import compute_group_priorities, get_contained_pairs, hash_pairs

MIN_TRAIN_SHARE = 0.5
"""The fraction of each value's rows that stays in train."""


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


class _Budget:
    """For each label, the number of its rows that may still leave train."""

    def __init__(self, row_labels: np.ndarray, is_train: np.ndarray, min_share: float) -> None:
        """`row_labels` is [rows, labels in a row], padded with UNKNOWN. Each label keeps at least one row."""
        self._row_labels = row_labels
        labels, counts = np.unique(row_labels[is_train], return_counts=True)
        kept_counts = np.maximum(np.ceil(counts * min_share), 1).astype(int)
        self._remaining = dict(zip(labels.tolist(), (counts - kept_counts).tolist(), strict=True))

    def count_labels(self, rows: np.ndarray) -> Counter[int]:
        counts = Counter(chain.from_iterable(self._row_labels[rows].tolist()))
        counts.pop(UNKNOWN, None)
        return counts

    def can_subtract(self, counts: Counter[int]) -> bool:
        return all(count <= self._remaining[label] for label, count in counts.items())

    def subtract_counts(self, counts: Counter[int]) -> None:
        for label, count in counts.items():
            self._remaining[label] -= count


class Splitter:
    """Moves training rows of its `split`. Train keeps `MIN_TRAIN_SHARE` of each value, and each of `kept_pairs`."""

    def __init__(
        self, dataset: Dataset, group_ids: np.ndarray, split: np.ndarray, seed: int, kept_pairs: np.ndarray
    ) -> None:
        self.split = split.copy()
        self._row_pairs = dataset.pair
        self._group_ids = group_ids
        self._group_rows = _RowIndex(group_ids[:, None])
        self._pair_rows = _RowIndex(get_contained_pairs(dataset))

        is_train = split == TRAIN
        self._is_chosen = dataset.chosen_mask
        self.train_count = int(np.sum(is_train & ~self._is_chosen))
        """The number of training rows before any is moved, without the chosen rows, which stay with their groups."""
        self._budgets = [_Budget(_number_values(dataset), is_train, MIN_TRAIN_SHARE)]
        if len(kept_pairs):
            self._budgets.append(self._create_pair_budget(kept_pairs))

        self.pairs = np.setdiff1d(self._row_pairs[is_train], np.append(kept_pairs, UNKNOWN))
        """The candidates for `hold_out_pairs`."""
        self.pair_priorities = hash_pairs(dataset, self.pairs, seed) / 2**64
        self.group_priorities = compute_group_priorities(dataset, group_ids, seed)

    def hold_out_pairs(self, priorities: np.ndarray, target: int, quota: Quota, row_share: float) -> int:
        """Move pairs of finite priority to `target`, with their groups, and return the number of moved pairs.

        They take at most `row_share` of the rows. One larger pair is moved only if no other can be: it shrinks train
        and dominates the metrics.
        """
        order = np.argsort(priorities)[: np.isfinite(priorities).sum()]
        candidates = self.pairs[order].tolist()
        capacity = row_share * self.train_count
        pair_count = 0
        for pair, priority in zip(candidates, priorities[order].tolist(), strict=True):
            if quota.is_met(pair_count, priority):
                break
            rows = self._collect_pair_groups(pair)
            if len(rows) <= capacity and self._move_rows(rows, target, self._budgets):
                capacity -= len(rows)
                pair_count += 1
        if pair_count:
            return pair_count

        for pair in candidates:
            if self._move_rows(self._collect_pair_groups(pair), target, self._budgets):
                return 1
        return 0

    def hold_out_groups(self, priorities: np.ndarray, target: int, quota: Quota) -> None:
        """Move groups to `target` whose pairs all keep a training image.

        If `target` would have fewer rows than the quota's minimum, as when most pairs have one group, pairs may leave
        train with their groups. A group over the quota's maximum is moved only if no other can be.
        """
        order = np.argsort(priorities, kind="stable")
        candidates = list(zip(order.tolist(), priorities[order].tolist(), strict=True))

        def move_groups(quota: Quota, budgets: list[_Budget], max_group_size: int, row_count: int) -> int:
            """Return `row_count` plus the number of moved rows."""
            for group_id, priority in candidates:
                if quota.is_met(row_count, priority):
                    break
                rows = self._select_train(self._group_rows[group_id])
                if len(rows) <= max_group_size and self._move_rows(rows, target, budgets):
                    row_count += len(rows)
            return row_count

        strict_budgets = [*self._budgets, self._create_pair_budget(self.pairs)]
        if not move_groups(quota, strict_budgets, quota.maximum, 0):
            move_groups(Quota(0, 1, 1), strict_budgets, self.train_count, 0)
        row_count = int(np.sum(self.split == target))
        row_count = move_groups(quota._replace(share=0), self._budgets, quota.maximum, row_count)
        move_groups(Quota(0, 1, 1), self._budgets, self.train_count, row_count)

    def _create_pair_budget(self, pairs: np.ndarray) -> _Budget:
        """Return the budget under which each of `pairs` that is in train keeps a row there."""
        row_pairs = np.where(np.isin(self._row_pairs, pairs), self._row_pairs, UNKNOWN)
        return _Budget(row_pairs[:, None], self.split == TRAIN, min_share=0)

    def _move_rows(self, rows: np.ndarray, target: int, budgets: list[_Budget]) -> bool:
        """Move the training `rows` to `target` and return True, unless there are none or any must stay."""
        counts = [budget.count_labels(rows) for budget in budgets]
        if not len(rows) or self._is_chosen[rows].any() or not all(map(_Budget.can_subtract, budgets, counts)):
            return False
        for budget, label_counts in zip(budgets, counts, strict=True):
            budget.subtract_counts(label_counts)
        self.split[rows] = target
        return True

    def _select_train(self, rows: np.ndarray) -> np.ndarray:
        return rows[self.split[rows] == TRAIN]

    def _collect_pair_groups(self, pair: int) -> np.ndarray:
        """Return the training rows of the groups that teach `pair`, or none if no training row has it as its pair."""
        rows = self._select_train(self._pair_rows[pair])
        if pair not in self._row_pairs[rows]:
            return rows[:0]
        group_rows = [self._group_rows[group_id] for group_id in np.unique(self._group_ids[rows])]
        return self._select_train(np.concatenate(group_rows))


def _number_values(dataset: Dataset) -> np.ndarray:
    """Return each row's values, numbered across the columns and padded with UNKNOWN."""
    parts = []
    value_count = 0
    for column in dataset.columns:
        parts.append(np.where(column.targets == UNKNOWN, UNKNOWN, column.targets + value_count))
        value_count += len(column.values)
    return np.hstack(parts)
