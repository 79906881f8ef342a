"""Accuracy, precision and coverage of delivered tags, accumulated over blocks of images."""

from collections import Counter
from collections.abc import Mapping
from itertools import product
from typing import NotRequired, TypedDict

import numpy as np

from ..data.schema import UNKNOWN
from .precision import AccuracyInterval

TARGET_PRECISIONS = {"90": 0.9, "95": 0.95}
_BIN_COUNT = 1000


class CoverageMetrics(TypedDict):
    coverage: float | None
    """The share of images that get a tag."""
    precision: float | None
    """The share of those tags that are correct."""


class ColumnMetrics(TypedDict):
    """Percentages over the `images` whose cell is not blank. An image without a tag counts as an error."""

    images: float
    accuracy: float | None
    """In a multi-label column, the set of tags must equal the set of labels."""
    interval: NotRequired[AccuracyInterval | None]
    f1: float | None
    """Micro-averaged; None in a single-label column."""
    at_precision: dict[str, CoverageMetrics]


class TagMetrics(TypedDict):
    images: float
    """The number of images with a label."""
    novel: float | None
    """The share of images that are flagged as unlike the training set."""
    accuracy: float | None
    """The share of images whose every known cell is correct."""
    interval: NotRequired[AccuracyInterval | None]
    shortlist: float | None
    """The number of candidate pairs if the metrics are an estimate from a sample, and otherwise None."""
    pair: ColumnMetrics | None
    """None if the data set has no pairs."""
    columns: dict[str, ColumnMetrics]


def compute_percentage(count: float, total: float) -> float | None:
    return 100 * float(count / total) if total else None


def encode_multi_hot(targets: np.ndarray, value_count: int) -> np.ndarray:
    """Return a mask [images, `value_count`] of padded `targets`, omitting any index from `value_count` on."""
    mask = np.zeros((len(targets), value_count + 1), bool)
    indices = np.where(targets == UNKNOWN, value_count, np.minimum(targets, value_count))
    np.put_along_axis(mask, indices, True, axis=1)
    return mask[:, :value_count]


def _compute_histogram(probabilities: np.ndarray) -> np.ndarray:
    return np.bincount((probabilities * _BIN_COUNT).astype(int), minlength=_BIN_COUNT + 1)


def list_true_indices(mask: np.ndarray) -> list[list[int]]:
    indices: list[list[int]] = [[] for _ in range(len(mask))]
    for row, index in np.argwhere(mask).tolist():
        indices[row].append(index)
    return indices


class ColumnCounter:
    """Counts one column's outcomes, in memory that does not depend on the number of images."""

    def __init__(self, value_count: int, is_multi_label: bool) -> None:
        self._is_multi_label = is_multi_label
        self._image_count = 0
        self._exact_count = 0
        self._label_count = 0
        self._target_counts = {name: np.zeros(3, int) for name in TARGET_PRECISIONS}
        """For each target precision, the number of correct tags, of tags and of images with a tag."""
        self._hit_histogram = np.zeros(_BIN_COUNT + 1, int)
        self._tag_histogram = np.zeros(_BIN_COUNT + 1, int)
        self._covered_histogram = np.zeros(_BIN_COUNT + 1, int)
        self.value_counts = np.zeros((3, value_count), int)
        """For each value, the number of correct tags, of tags and of labels."""
        self._confusions: Counter[tuple[int, int]] = Counter()

    def add_block(
        self, probabilities: np.ndarray, targets: np.ndarray, tags: np.ndarray, target_tags: Mapping[str, np.ndarray]
    ) -> np.ndarray:
        """Count the mask `tags`, and the mask of each target precision.

        Return each image's outcome: 1 if its tags are correct, 0 if not, and UNKNOWN for a blank cell.
        """
        truth = encode_multi_hot(targets, tags.shape[1])
        label_counts = (targets != UNKNOWN).sum(1)
        is_known = label_counts > 0
        tags = tags & is_known[:, None]
        hits = tags & truth
        is_error = (tags != truth).any(1) | (hits.sum(1) < label_counts)

        self._image_count += int(is_known.sum())
        self._exact_count += int((is_known & ~is_error).sum())
        self._label_count += int(label_counts.sum())
        self.value_counts += np.stack([hits.sum(0), tags.sum(0), truth.sum(0)])

        self._count_confusions(truth & ~tags, tags & ~truth)

        self._hit_histogram += _compute_histogram(probabilities[hits])
        self._tag_histogram += _compute_histogram(probabilities[tags])
        self._covered_histogram += _compute_histogram(probabilities.max(1)[tags.any(1)])

        for name, mask in target_tags.items():
            known_mask = mask[is_known]
            self._target_counts[name] += [(mask & truth).sum(), known_mask.sum(), known_mask.any(1).sum()]
        return np.where(is_known, ~is_error, UNKNOWN)

    def _count_confusions(self, is_missed: np.ndarray, is_spurious: np.ndarray) -> None:
        """Pair each missed label of an image with each of its spurious tags, or with UNKNOWN if it has none."""
        rows = np.flatnonzero(is_missed.any(1) | is_spurious.any(1))
        labels = list_true_indices(is_missed[rows])
        tags = list_true_indices(is_spurious[rows])
        for row_labels, row_tags in zip(labels, tags, strict=True):
            self._confusions.update(product(row_labels or [UNKNOWN], row_tags or [UNKNOWN]))

    def list_confusions(self) -> np.ndarray:
        """Return rows of (label, tag, count) for the errors. UNKNOWN stands for no label or no tag."""
        return np.array([(*key, count) for key, count in sorted(self._confusions.items())], int).reshape(-1, 3)

    def compute_metrics(self) -> ColumnMetrics:
        hit_count, tag_count, _ = self.value_counts.sum(1)
        return ColumnMetrics(
            images=self._image_count,
            accuracy=compute_percentage(self._exact_count, self._image_count),
            f1=compute_percentage(2 * hit_count, tag_count + self._label_count) if self._is_multi_label else None,
            at_precision={
                name: CoverageMetrics(
                    coverage=compute_percentage(covered, self._image_count), precision=compute_percentage(hits, tags)
                )
                for name, (hits, tags, covered) in self._target_counts.items()
            },
        )

    def compute_curve(self) -> np.ndarray:
        """Return the coverage and the precision [2, points] in percent, as the probability threshold falls."""
        descending_bins = np.flip(np.flatnonzero(self._tag_histogram))
        hits = self._hit_histogram[descending_bins].cumsum()
        tags = self._tag_histogram[descending_bins].cumsum()
        covered = self._covered_histogram[descending_bins].cumsum()
        return 100 * np.stack([covered / max(self._image_count, 1), hits / tags])


def compute_mean_score(metrics: TagMetrics) -> float:
    """Return the mean, over the columns with labels, of the accuracy or, in a multi-label column, of F1."""
    scores = [column["accuracy"] if column["f1"] is None else column["f1"] for column in metrics["columns"].values()]
    return float(np.mean([score for score in scores if score is not None]))
