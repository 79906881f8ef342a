"""Confidence bounds on an accuracy, and on the precision of the tags above each probability threshold."""

from typing import NamedTuple, TypedDict

import numpy as np

from ..data.dataset import Dataset
from ..data.schema import UNKNOWN

CONFIDENCE = 0.95
GROUP_CORRELATION = 0.5
"""The minimum assumed correlation between the errors of one group's tags."""
UNREACHABLE = 2.0
"""A threshold that no probability reaches."""
_THRESHOLD_COUNT = 200


class AccuracyInterval(TypedDict):
    """A two-sided 95% interval, in percent."""

    low: float
    high: float


class SamplingGroups(NamedTuple):
    """For each image, the indices of the groups within which errors are correlated."""

    groups: np.ndarray
    """Similar photos, such as those of one product."""
    clusters: np.ndarray
    """The unit that was assigned to the split: an unseen pair, or otherwise the group."""

    @classmethod
    def create(cls, dataset: Dataset, rows: np.ndarray, seen_pairs: np.ndarray) -> "SamplingGroups":
        groups = np.arange(len(rows))
        pairs = dataset.pair[rows]
        if dataset.groups is not None:
            names = dataset.groups[rows]
            groups = np.where(names == "", groups, len(rows) + np.unique(names, return_inverse=True)[1])
        is_unseen = (pairs != UNKNOWN) & ~np.isin(pairs, seen_pairs)
        return cls(groups, np.unique(np.where(is_unseen, -1 - pairs, groups), return_inverse=True)[1])

    def select_rows(self, rows: np.ndarray) -> "SamplingGroups":
        return SamplingGroups(self.groups[rows], self.clusters[rows])


def compute_effective_size(is_correct: np.ndarray, sampling_groups: SamplingGroups) -> float:
    """Return the number of independent tags whose precision has the same variance as that of `is_correct`.

    The variance is a jackknife over clusters. It is 0 without errors, so the group sizes also limit the result.
    """
    count = len(is_correct)
    precision = is_correct.mean()
    weighted_group_size = np.square(np.bincount(sampling_groups.groups)).sum() / count
    max_size = float(count / (1 + GROUP_CORRELATION * (weighted_group_size - 1)))

    cluster_sizes = np.bincount(sampling_groups.clusters)
    residuals = np.bincount(sampling_groups.clusters, is_correct - precision)
    variance = np.square(residuals / np.maximum(count - cluster_sizes, 1)).sum()
    if variance > 1e-12:
        jackknife_size = float(precision * (1 - precision) / variance)
        cluster_count = float(np.count_nonzero(cluster_sizes))
        return min(max_size, max(jackknife_size, cluster_count))
    return max_size


def compute_accuracy_interval(outcomes: np.ndarray, sampling_groups: SamplingGroups) -> AccuracyInterval | None:
    """Return the Clopper-Pearson interval at the effective size, or None if all `outcomes` (1 or 0) are UNKNOWN."""
    from scipy.special import betaincinv

    rows = np.flatnonzero(outcomes != UNKNOWN)
    if not len(rows):
        return None
    is_correct = outcomes[rows] == 1
    size = compute_effective_size(is_correct, sampling_groups.select_rows(rows))
    correct_count = size * is_correct.mean()
    tail = (1 - CONFIDENCE) / 2
    low = betaincinv(correct_count, size - correct_count + 1, tail) if is_correct.any() else 0
    high = 1 if is_correct.all() else betaincinv(correct_count + 1, size - correct_count, 1 - tail)
    return AccuracyInterval(low=100 * float(low), high=100 * float(high))


def compute_lower_bound(share: float, size: float) -> float:
    """Return the one-sided Clopper-Pearson bound of a `share` that was observed on `size` independent trials."""
    from scipy.special import betaincinv

    return float(betaincinv(size * share, size * (1 - share) + 1, 1 - CONFIDENCE)) if share > 0 else 0.0


def compute_precision_bounds(
    probabilities: np.ndarray, is_correct: np.ndarray, sampling_groups: SamplingGroups
) -> np.ndarray:
    """Return rows of (threshold, one-sided Clopper-Pearson bound at the effective size), by ascending threshold."""
    stride = len(probabilities) // _THRESHOLD_COUNT + 1
    thresholds = np.unique(np.sort(probabilities)[::stride])
    bounds = np.zeros(len(thresholds))
    for index, threshold in enumerate(thresholds):
        rows = np.flatnonzero(probabilities >= threshold)
        size = compute_effective_size(is_correct[rows], sampling_groups.select_rows(rows))
        bounds[index] = compute_lower_bound(is_correct[rows].mean(), size)
    return np.column_stack([thresholds, bounds])


def find_threshold(bounds: np.ndarray, precision: float) -> float:
    """Return the lowest threshold whose bound reaches `precision`, or `UNREACHABLE`."""
    thresholds = bounds[:, 0]
    lower_bounds = bounds[:, 1]
    return float(thresholds[lower_bounds >= precision].min(initial=UNREACHABLE))
