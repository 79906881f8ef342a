"""Bootstrap intervals for AUC."""

from collections.abc import Sequence
from typing import TypedDict

import numpy as np

from .protocol import Margins


class Interval(TypedDict):
    """An estimate with its 95% percentile interval; None if AUC is undefined."""

    auc: float | None
    low: float | None
    high: float | None


def bootstrap_auc(recipes: Sequence[Sequence[Margins]], group_ids: np.ndarray, sample_count: int) -> np.ndarray:
    """Return the mean AUC [samples, recipes] of each recipe over its seeds. All are scored on the same samples.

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
            draws[sample, column] = np.mean([seeds[index][rows].compute_auc() for index in indices])
    return draws


def compute_interval(estimate: float, draws: np.ndarray) -> Interval:
    low, high = np.percentile(draws, [2.5, 97.5])
    return {"auc": _to_optional_float(estimate), "low": _to_optional_float(low), "high": _to_optional_float(high)}


def _to_optional_float(value: float) -> float | None:
    return None if np.isnan(value) else float(value)
