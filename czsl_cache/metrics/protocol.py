"""The standard CZSL protocol: seen against unseen accuracy as a function of a bias on the unseen pairs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..data.schema import PairEncoding
from .outcomes import SEEN, Outcomes

METRICS = ("seen", "unseen", "hm", "auc", "attr", "obj")
LAST_BIAS = 1000.0
OFFSET = 1e-4
_BIAS_COUNT = 20
"""The protocol subsamples the sorted gaps with the largest stride that keeps at least this many."""

Metrics = dict[str, float | None]


@dataclass(frozen=True)
class Margins:
    """For each image, the bias above which its prediction is incorrect (if seen) or correct (if unseen)."""

    threshold: np.ndarray
    gap: np.ndarray
    """The k-th best seen score minus the true pair's. It equals `threshold` for the top 1."""
    unseen: np.ndarray

    @classmethod
    def from_outcomes(cls, outcomes: Outcomes) -> "Margins":
        rows = np.arange(len(outcomes.truth))
        stratum = outcomes.unseen.astype(int)
        hits = outcomes.pairs[rows, stratum] == outcomes.truth[:, None]
        rank = hits.argmax(1)
        is_ranked = hits.any(1)

        true_scores = np.where(is_ranked, outcomes.scores[rows, stratum, rank], 0)
        competing_rank = hits.shape[1] - 1 - rank
        competing_scores = outcomes.scores[rows, 1 - stratum, competing_rank]
        margins = np.where(is_ranked, true_scores - competing_scores, -np.inf)
        gaps = outcomes.scores[:, SEEN, -1] - true_scores
        return cls(np.where(outcomes.unseen, -margins, margins), gaps, outcomes.unseen)

    def __getitem__(self, rows: np.ndarray) -> "Margins":
        return Margins(self.threshold[rows], self.gap[rows], self.unseen[rows])

    def compute_accuracies(self, biases: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the seen and the unseen accuracy at each bias; NaN if there is no such image."""
        seen = 1 - _compute_fractions_below(self.threshold[~self.unseen], biases)
        unseen = _compute_fractions_below(self.threshold[self.unseen], biases)
        return seen, unseen

    def compute_curve(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the protocol's biases, with the seen and the unseen accuracy at each."""
        gaps = np.sort(self.gap[self.unseen & (self.threshold < LAST_BIAS)]) - OFFSET
        stride = max(len(gaps) // _BIAS_COUNT, 1)
        biases = np.append(gaps[::stride], LAST_BIAS)
        if not self.unseen.any():  # A negative bias restricts the candidates to the seen pairs.
            biases = -biases
        return biases, *self.compute_accuracies(biases)

    def compute_accuracy(self) -> float:
        """Return the percentage of all images whose prediction is correct at bias 0."""
        return 100 * float(np.mean((self.threshold < 0) == self.unseen))

    def compute_auc(self) -> float:
        """Return the area under the curve in percent; NaN without both seen and unseen images."""
        _, seen, unseen = self.compute_curve()
        return np.nan if np.isnan(seen[0] + unseen[0]) else 100 * float(np.trapezoid(seen, unseen))


def _compute_fractions_below(thresholds: np.ndarray, biases: np.ndarray) -> np.ndarray:
    """Return the fraction of `thresholds` below each bias; NaN if there are none."""
    if not len(thresholds):
        return np.full(np.shape(biases), np.nan)
    return np.searchsorted(np.sort(thresholds), biases) / len(thresholds)


def compute_harmonic_means(seen: np.ndarray, unseen: np.ndarray) -> np.ndarray:
    return 2 * seen * unseen / np.maximum(seen + unseen, 1e-12)


def to_percent(fraction: float) -> float | None:
    return None if np.isnan(fraction) else 100 * float(fraction)


def compute_metrics(outcomes: Outcomes, encoding: PairEncoding) -> Metrics:
    """Return percentages. A metric is None if it needs seen or unseen images and the split has none."""
    margins = Margins.from_outcomes(outcomes)
    _, seen, unseen = margins.compute_curve()

    predicted = outcomes.predict_pairs(0.0)
    predicted_attrs, predicted_objs = encoding.decode(predicted)
    true_attrs, true_objs = encoding.decode(outcomes.truth)

    def compute_label_accuracy(labels: np.ndarray, targets: np.ndarray) -> float:
        hits = (labels == targets[:, None]) & (predicted >= 0)
        return hits.any(1).mean()

    fractions = {
        "seen": seen.max(),
        "unseen": unseen.max(),
        "hm": compute_harmonic_means(seen, unseen).max(),
        "auc": margins.compute_auc() / 100,
        "attr": compute_label_accuracy(predicted_attrs, true_attrs),
        "obj": compute_label_accuracy(predicted_objs, true_objs),
    }
    return {name: to_percent(fractions[name]) for name in METRICS}


def get_objective_name(values: Mapping[str, float | None]) -> str:
    """Return the metric that selection on val maximises: the first defined one of `tags`, AUC and the accuracies."""
    return next(name for name in ("tags", "auc", "seen", "unseen") if values.get(name) is not None)


def get_objective(values: Mapping[str, float | None]) -> float:
    return values[get_objective_name(values)] or 0.0


def compute_mean_and_sd(documents: Sequence[Any]) -> tuple[Any, Any]:
    """Return the mean and the sample standard deviation of every number in documents of equal structure."""
    if any(document is None for document in documents):
        return None, None
    if isinstance(documents[0], dict):
        means = {}
        sds = {}
        for key in documents[0]:
            means[key], sds[key] = compute_mean_and_sd([document.get(key) for document in documents])
        return means, sds

    mean = float(np.mean(documents))
    sd = float(np.std(documents, ddof=1)) if len(documents) > 1 else None
    return mean, sd
