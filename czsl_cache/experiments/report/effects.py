"""The effect of each setting on a sweep's objective."""

from collections.abc import Collection, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from ...artifacts.records import TrialRecord
from ...artifacts.run import Run
from ...cache.store import Store
from ...storage.paths import slugify
from ..naming import format_setting_value
from ..tables import find_differing_settings
from .charts import Chart, Series

SIGNIFICANCE_LEVEL = 0.05
MIN_RESIDUAL_DEGREES = 5
_MAX_DISCRETE_LEVELS = 6
"""A numeric setting with more values is plotted on a continuous axis, and analysed by thirds."""


class Effect(NamedTuple):
    name: str
    share: float | None
    chart: Chart


class _Factor(NamedTuple):
    """For one setting, each trial's level index and x value."""

    level_indices: np.ndarray
    x: np.ndarray
    x_axis: Literal["linear", "log"] | list[str]


def _compute_max_gap(levels: np.ndarray) -> float:
    return float(np.diff(levels).max() / np.ptp(levels))


def _build_factor(samples: list[Any]) -> _Factor:
    """`samples` has the setting's value in each trial."""
    is_numeric = all(type(value) in (int, float) for value in samples)
    if not is_numeric:
        samples = list(map(format_setting_value, samples))
    levels, level_indices = np.unique(samples, return_inverse=True)
    if not is_numeric or len(levels) <= _MAX_DISCRETE_LEVELS:
        labels = list(map(format_setting_value, levels.tolist()))
        return _Factor(level_indices, np.array(labels)[level_indices], labels)

    # The axis is logarithmic if that spreads the values more evenly.
    is_log = levels[0] > 0 and _compute_max_gap(np.log(levels)) < _compute_max_gap(levels)
    x = np.log10(samples) if is_log else np.array(samples, float)
    thirds = np.searchsorted(np.quantile(x, [1 / 3, 2 / 3]), x)
    _, level_indices = np.unique(thirds, return_inverse=True)
    return _Factor(level_indices, np.array(samples), "log" if is_log else "linear")


def find_inactive_settings(run: Run, trials: Sequence[TrialRecord]) -> set[str]:
    """Return the settings that had no effect in any trial for lack of a text tower. Format-1 sweeps varied them."""
    has_text_tower = Store.from_description(run.directory, run.record.cache).spec.has_text_tower
    if has_text_tower or ":" in run.record.head:  # A report executes no user code.
        return set()
    if "backbone" in trials[0]["settings"]:  # The run's backbone is only one of several.
        return set()
    from ...heads.registry import find_head

    head = find_head(run.record.head)
    inactive_by_trial = []
    for trial in trials:
        settings = head.Settings.model_construct(**run.record.settings | trial["settings"])
        inactive_by_trial.append(set(head.find_inactive_settings(settings, False)))
    return set.intersection(*inactive_by_trial)


def _estimate_variance_shares(values: np.ndarray, groups: Sequence[np.ndarray]) -> list[float | None]:
    """Return each factor's ω² in a type-II analysis of variance of `values`; `groups` has its level indices.

    A share is None unless the factor's F-test is significant after Bonferroni correction.
    """
    from scipy.special import fdtrc

    def fit_factors(factors: Sequence[np.ndarray]) -> tuple[float, int]:
        """Return the residual sum of squares and the rank of the additive model."""
        indicators = [np.eye(group.max() + 1)[group] for group in factors]
        design = np.column_stack([np.ones(len(values)), *indicators])
        coefficients, _, rank, _ = np.linalg.lstsq(design, values, rcond=1e-9)
        return float(np.square(values - design @ coefficients).sum()), int(rank)

    residual, rank = fit_factors(groups)
    residual_degrees = len(values) - rank
    if residual_degrees < MIN_RESIDUAL_DEGREES or np.allclose(values, values[0]):
        return [None] * len(groups)

    total = float(values.var() * len(values))
    noise = max(residual / residual_degrees, 1e-12 * total)
    shares: list[float | None] = []
    for index in range(len(groups)):
        reduced_residual, reduced_rank = fit_factors([*groups[:index], *groups[index + 1 :]])
        explained = reduced_residual - residual
        degrees = rank - reduced_rank
        p_value = fdtrc(degrees, residual_degrees, explained / degrees / noise) if degrees else 1.0
        is_significant = p_value * len(groups) < SIGNIFICANCE_LEVEL
        shares.append((explained - degrees * noise) / (total + noise) if is_significant else None)
    return shares


def compute_effect_sizes(trials: Sequence[TrialRecord], objective: str, inactive: Collection[str] = ()) -> list[Effect]:
    """Return each varied setting's chart, and the share of the objective's variance that no other setting explains.

    A setting's levels are its values, or its low, middle and high thirds where it has many. The largest share
    comes first. A share is None where the trials do not establish an effect.
    """
    trials = [trial for trial in trials if trial["value"] is not None and trial["state"] != "failed"]
    values = np.array([trial["value"] for trial in trials])
    is_complete = np.array([trial["state"] == "complete" for trial in trials])
    names = [name for name in find_differing_settings([trial["settings"] for trial in trials]) if name not in inactive]
    factors = []
    for name in names:
        samples = [trial["settings"][name] for trial in trials]
        factors.append(_build_factor(samples))
    shares = _estimate_variance_shares(values, [factor.level_indices for factor in factors])

    effects = []
    for name, (_, x, x_axis), share in zip(names, factors, shares, strict=True):
        title = f"{name}: " + ("no effect established" if share is None else f"{share:.0%} of the variance")
        series = [
            Series("finished", 0, x[is_complete].tolist(), values[is_complete].tolist()),
            Series("pruned, at its best value", 1, x[~is_complete].tolist(), values[~is_complete].tolist()),
        ]
        chart = Chart(f"effect-{slugify(name)}", title, name, objective, series, x_axis, has_lines=False)
        effects.append(Effect(name, share, chart))
    return sorted(effects, key=lambda effect: -(effect.share or 0))
