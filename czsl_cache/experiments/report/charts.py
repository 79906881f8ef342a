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
    span = high - low or abs(high) or 1.0
    unit = 10.0 ** math.floor(math.log10(span / 5))
    step = unit * next(factor for factor in (1, 2, 5, 10) if span / (unit * factor) <= 6)
    first = math.floor(low / step)
    return step * np.arange(first, max(math.ceil(high / step), first + 1) + 1)


def build_chart(
    title: str,
    x_title: str,
    y_title: str,
    series: Sequence[tuple[int, object, object]],
    has_lines: bool = True,
    x_labels: dict[float, str] | None = None,
) -> Chart | None:
    """Return the chart of `series`, each a colour index with x and y values; None if no point is finite."""
    arrays = [(colour, np.array([x, y], float)) for colour, x, y in series]
    arrays = [(colour, points[:, np.isfinite(points).all(0)]) for colour, points in arrays]
    all_points = np.concatenate([np.empty((2, 0)), *(points for _, points in arrays)], axis=1)
    if not all_points.size:
        return None
    x_range, y_range = (_compute_ticks(values.min(), values.max()) for values in all_points)
    if x_labels:
        padding = 0.1 * (max(x_labels) - min(x_labels) or 1)
        x_range = np.array([min(x_labels) - padding, max(x_labels) + padding])

    def scale_x(value: float) -> float:
        return round(float(np.interp(value, x_range[[0, -1]], [LEFT, WIDTH - MARGIN])), 1)

    def scale_y(value: float) -> float:
        return round(float(np.interp(value, y_range[[0, -1]], [HEIGHT - BOTTOM, MARGIN])), 1)

    x_ticks = [(scale_x(x), label) for x, label in (x_labels or {x: f"{x:.4g}" for x in x_range}).items()]
    y_ticks = [(scale_y(y), f"{y:.4g}") for y in y_range]
    pixels = [(colour, [(scale_x(x), scale_y(y)) for x, y in points.T]) for colour, points in arrays]
    return Chart(title, x_title, y_title, has_lines, x_ticks, y_ticks, pixels)
