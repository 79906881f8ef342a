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


def bootstrap_auc(groups: Sequence[Sequence[Margins]], units: np.ndarray, samples: int) -> np.ndarray:
    """Return the mean AUC [samples, groups] of each group of seeds. All groups are scored on the same samples.

    `units` has each image's group ID. The IDs are drawn with replacement, stratified into seen and unseen. The seeds
    in each of `groups` are also drawn with replacement.
    """
    rng = np.random.default_rng(0)
    unseen = groups[0][0].unseen
    strata = [np.unique(units[unseen == is_unseen]) for is_unseen in (False, True)]
    draws = np.empty((samples, len(groups)))
    for sample in range(samples):
        sampled_ids = np.concatenate([rng.choice(stratum, len(stratum)) for stratum in strata])
        id_counts = np.bincount(sampled_ids, minlength=units.max() + 1)
        rows = np.repeat(np.arange(len(units)), id_counts[units])
        for column, seeds in enumerate(groups):
            indices = rng.integers(len(seeds), size=len(seeds)).tolist()
            draws[sample, column] = np.mean([seeds[index][rows].compute_auc() for index in indices])
    return draws


def compute_interval(estimate: float, draws: np.ndarray) -> Interval:
    low, high = np.percentile(draws, [2.5, 97.5])
    return {"auc": _to_optional_float(estimate), "low": _to_optional_float(low), "high": _to_optional_float(high)}


def _to_optional_float(value: float) -> float | None:
    return None if np.isnan(value) else float(value)
