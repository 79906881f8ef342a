"""The geometry of the report's charts. The template renders them as SVG."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

WIDTH = 420
HEIGHT = 290
LEFT = 48
BOTTOM = 42
MARGIN = 14
_MAX_TICK_INTERVALS = 6


class Chart(NamedTuple):
    """Coordinates are in pixels."""

    title: str
    x_title: str
    y_title: str
    has_lines: bool
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    series: list[tuple[int, list[tuple[float, float]]]]


def _compute_ticks(low: float, high: float) -> np.ndarray:
    """Return evenly spaced round numbers that span `low` to `high`."""
    span = high - low
    if span == 0:
        span = abs(high) or 1.0
    unit = 10.0 ** math.floor(math.log10(span / 5))
    step = unit * next(factor for factor in (1, 2, 5, 10) if span / (unit * factor) <= _MAX_TICK_INTERVALS)
    first = math.floor(low / step)
    last = max(math.ceil(high / step), first + 1)
    return step * np.arange(first, last + 1)


def build_chart(
    title: str,
    x_title: str,
    y_title: str,
    series: Sequence[tuple[int, object, object]],
    has_lines: bool = True,
    x_labels: dict[float, str] | None = None,
) -> Chart | None:
    """Return the chart of `series`, each a colour index with x and y values; None if no point is finite."""
    arrays = []
    for colour, x_values, y_values in series:
        points = np.array([x_values, y_values], float)
        is_finite = np.isfinite(points).all(0)
        arrays.append((colour, points[:, is_finite]))
    all_points = np.concatenate([np.empty((2, 0)), *(points for _, points in arrays)], axis=1)
    if not all_points.size:
        return None

    all_x, all_y = all_points
    y_tick_values = _compute_ticks(all_y.min(), all_y.max())
    y_range = [y_tick_values[0], y_tick_values[-1]]
    if x_labels:
        padding = 0.1 * (max(x_labels) - min(x_labels) or 1)
        x_range = [min(x_labels) - padding, max(x_labels) + padding]
    else:
        x_tick_values = _compute_ticks(all_x.min(), all_x.max())
        x_range = [x_tick_values[0], x_tick_values[-1]]
        x_labels = {x: f"{x:.4g}" for x in x_tick_values}

    def scale_x(value: float) -> float:
        return round(float(np.interp(value, x_range, [LEFT, WIDTH - MARGIN])), 1)

    def scale_y(value: float) -> float:
        return round(float(np.interp(value, y_range, [HEIGHT - BOTTOM, MARGIN])), 1)

    def scale_points(points: np.ndarray) -> list[tuple[float, float]]:
        return [(scale_x(x), scale_y(y)) for x, y in points.T]

    x_ticks = [(scale_x(x), label) for x, label in x_labels.items()]
    y_ticks = [(scale_y(y), f"{y:.4g}") for y in y_tick_values]
    pixels = [(colour, scale_points(points)) for colour, points in arrays]
    return Chart(title, x_title, y_title, has_lines, x_ticks, y_ticks, pixels)
