"""Bootstrap intervals for AUC and for accuracy."""

from collections.abc import Sequence
from typing import Literal, NotRequired, TypedDict

import numpy as np

from .protocol import Margins

MetricName = Literal["auc", "accuracy"]


class Interval(TypedDict):
    """An estimate with its 95% percentile interval; None if AUC is undefined."""

    auc: float | None
    accuracy: NotRequired[float]
    """If present, it is the estimate."""
    low: float | None
    high: float | None


def compute_metric(margins: Margins, metric: MetricName) -> float:
    return margins.compute_auc() if metric == "auc" else margins.compute_accuracy()


def bootstrap_metric(
    recipes: Sequence[Sequence[Margins]], group_ids: np.ndarray, sample_count: int, metric: MetricName = "auc"
) -> np.ndarray:
    """Return the mean `metric` [samples, recipes] of each recipe over its seeds. All are scored on the same samples.

    `group_ids` has each image's group. Groups are drawn with replacement, stratified into seen and unseen. Each
    recipe's seeds are also drawn with replacement.
    """
    rng = np.random.default_rng(0)
    unseen = recipes[0][0].unseen
    strata = [np.unique(group_ids[unseen == is_unseen]) for is_unseen in (False, True)]
    draws = np.empty((sample_count, len(recipes)))
    for sample in range(sample_count):
        sampled_ids = np.concatenate([rng.choice(stratum, len(stratum)) for stratum in strata])
        id_counts = np.bincount(sampled_ids, minlength=group_ids.max() + 1)
        rows = np.repeat(np.arange(len(group_ids)), id_counts[group_ids])
        for column, seeds in enumerate(recipes):
            indices = rng.integers(len(seeds), size=len(seeds)).tolist()
            draws[sample, column] = np.mean([compute_metric(seeds[index][rows], metric) for index in indices])
    return draws


def bootstrap_accuracy(recipes: Sequence[np.ndarray], group_ids: np.ndarray, sample_count: int) -> np.ndarray:
    """Return the mean accuracy [samples, recipes] of masks [seeds, images]. Groups and seeds are drawn as above."""
    rng = np.random.default_rng(0)
    _, group_ids = np.unique(group_ids, return_inverse=True)
    sizes = np.bincount(group_ids)
    hit_counts = [np.stack([np.bincount(group_ids, seed) for seed in seeds]) for seeds in recipes]
    draws = np.empty((sample_count, len(recipes)))
    for sample in range(sample_count):
        weights = np.bincount(rng.integers(len(sizes), size=len(sizes)), minlength=len(sizes))
        for column, seeds in enumerate(hit_counts):
            totals = seeds @ weights
            draws[sample, column] = 100 * rng.choice(totals, len(totals)).mean() / (sizes @ weights)
    return draws


def compute_interval(estimate: float, draws: np.ndarray, metric: MetricName = "auc") -> Interval:
    low, high = np.percentile(draws, [2.5, 97.5])
    if metric == "accuracy":
        return {"auc": None, "accuracy": estimate, "low": float(low), "high": float(high)}
    return {"auc": _to_optional_float(estimate), "low": _to_optional_float(low), "high": _to_optional_float(high)}


def _to_optional_float(value: float) -> float | None:
    return None if np.isnan(value) else float(value)
