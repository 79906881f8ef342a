"""The charts that compare runs: seen against unseen accuracy, and the losses and val metrics by epoch."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from ...artifacts.records import EpochRecord
from ...metrics.protocol import Margins
from ...storage.paths import slugify
from ..sources import ScoredSplit
from .charts import Chart, Series


class NamedSeeds(NamedTuple):
    """What one colour stands for."""

    name: str
    seeds: Sequence[ScoredSplit]


def build_curve_charts(groups: Sequence[NamedSeeds], topk: int) -> list[Chart]:
    """Return the charts that have any point."""
    prefix = f"top-{topk} " if topk > 1 else ""
    series = _build_series(groups, _compute_seen_unseen_curve, _average_curves)
    x_title = f"{prefix}unseen accuracy (%)"
    charts = [Chart("seen-unseen", "Seen against unseen accuracy", x_title, f"{prefix}seen accuracy (%)", series)]

    def add_epoch_chart(name: str, title: str, y_title: str, get_value: Callable[[EpochRecord], float | None]) -> None:
        series = _build_series(groups, partial(_get_epoch_curve, get_value=get_value), _average_epochs)
        charts.append(Chart(name, title, "epoch", y_title, series, "integer"))

    runs = [scored.run for group in groups for scored in group.seeds if scored.run]
    add_epoch_chart("loss", "Training loss", "training loss", lambda epoch: epoch["loss"])
    terms = dict.fromkeys(name for run in runs for epoch in run.record.epochs for name in epoch.get("terms", {}))
    for term in terms:
        get_term = partial(_get_term, name=term)
        add_epoch_chart(f"loss-{slugify(term)}", f"Training loss: {term}", f"{term} loss", get_term)
    # Each run selected its epochs at its own k.
    topks = {run.topk for run in runs}
    auc_title = "AUC" if topks <= {1} else f"top-{'/'.join(map(str, sorted(topks)))} AUC"
    add_epoch_chart("val-auc", f"Val {auc_title}", f"val {auc_title}", lambda epoch: epoch["val"].get("auc"))
    add_epoch_chart("val-tags", "Val tag accuracy", "val tag accuracy", lambda epoch: epoch["val"].get("tags"))
    return [chart for chart in charts if not chart.is_empty]


def _get_term(epoch: EpochRecord, name: str) -> float | None:
    return epoch.get("terms", {}).get(name)


def _build_series(
    groups: Sequence[NamedSeeds],
    compute_curve: Callable[[ScoredSplit], np.ndarray],
    average_curves: Callable[[list[np.ndarray]], np.ndarray],
) -> list[Series]:
    """Return each seed's curve [2, points], and the mean of a group that has several."""
    series = []
    for index, (name, seeds) in enumerate(groups):
        curves = dict(_iterate_finite_curves(seeds, compute_curve))
        for seed, curve in curves.items():
            x, y = curve.tolist()
            series.append(Series(name, index, x, y, seed, is_faint=len(curves) > 1))
        if len(curves) > 1:
            x, y = average_curves(list(curves.values())).tolist()
            series.append(Series(name, index, x, y, "mean"))
    return series


def _iterate_finite_curves(
    seeds: Sequence[ScoredSplit], compute_curve: Callable[[ScoredSplit], np.ndarray]
) -> Iterator[tuple[int, np.ndarray]]:
    """Yield each curve that has points, with its seed. Score files are numbered instead."""
    for number, scored in enumerate(seeds):
        curve = compute_curve(scored)
        curve = curve[:, np.isfinite(curve).all(0)]
        if curve.size:
            yield scored.run.record.seed if scored.run else number, curve


def _compute_seen_unseen_curve(scored: ScoredSplit) -> np.ndarray:
    if scored.pair_outcomes is None:
        return np.zeros((2, 0))
    _, seen, unseen = Margins.from_outcomes(scored.outcomes).compute_curve()
    return 100 * np.stack([unseen, seen])


def _get_epoch_curve(scored: ScoredSplit, get_value: Callable[[EpochRecord], float | None]) -> np.ndarray:
    epochs = scored.run.record.epochs if scored.run else []
    return np.array([[epoch["epoch"] for epoch in epochs], list(map(get_value, epochs))], float)


def _average_curves(curves: list[np.ndarray]) -> np.ndarray:
    """Return the mean of the points at equal shares of each seed's biases, whose number varies."""
    shares = np.linspace(0, 1, max(curve.shape[1] for curve in curves))
    resampled = [[np.interp(shares, np.linspace(0, 1, len(values)), values) for values in curve] for curve in curves]
    return np.asarray(np.mean(resampled, axis=0))


def _average_epochs(curves: list[np.ndarray]) -> np.ndarray:
    """Return the mean over the epochs that every seed reached."""
    count = min(curve.shape[1] for curve in curves)
    return np.asarray(np.mean([curve[:, :count] for curve in curves], axis=0))
