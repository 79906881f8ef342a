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

    `units` has the index of each image's resampling unit. Units are drawn with replacement, stratified into seen and
    unseen. Each group's seeds are also drawn with replacement.
    """
    rng = np.random.default_rng(0)
    unseen = groups[0][0].unseen
    strata = [np.unique(units[unseen == is_unseen]) for is_unseen in (False, True)]
    draws = np.empty((samples, len(groups)))
    for sample in range(samples):
        sampled_units = np.concatenate([rng.choice(stratum, len(stratum)) for stratum in strata])
        rows = np.repeat(np.arange(len(units)), np.bincount(sampled_units, minlength=units.max() + 1)[units])
        for column, seeds in enumerate(groups):
            indices = rng.integers(len(seeds), size=len(seeds)).tolist()
            draws[sample, column] = np.mean([seeds[index][rows].compute_auc() for index in indices])
    return draws


def compute_interval(estimate: float, draws: np.ndarray) -> Interval:
    auc, low, high = (None if np.isnan(x) else float(x) for x in (estimate, *np.percentile(draws, [2.5, 97.5])))
    return {"auc": auc, "low": low, "high": high}
