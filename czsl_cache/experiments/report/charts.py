"""A chart's points, and its rendering with Matplotlib as SVG, PDF and CSV."""

import io
import textwrap
import warnings
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, MaxNLocator

from ...storage.tables import format_csv

COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9", "#6b4c9a", "#666666")
"""Distinct to colour-blind readers. Further series repeat them with other lines."""
_LINE_STYLES = ("solid", "dashed", "dotted", "dashdot")
_MARKERS = "osD^vP<>"
_WIDTH_INCHES = 3.4
"""A column of a two-column paper."""
_AXES_HEIGHT_INCHES = 2.6
_LEGEND_LINE_INCHES = 0.16
_LEGEND_LINE_LENGTH = 50
_MAX_MARKER_COUNT = 35
_STYLE = {
    "font.size": 8,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.color": "#e4e7eb",
    "legend.frameon": False,
    "text.parse_math": False,  # A user's `$` is text.
    "axes.formatter.use_mathtext": False,
    "pdf.fonttype": 42,  # Publishers refuse Type 3 fonts.
    "svg.fonttype": "none",
    "svg.hashsalt": "czsl-cache",  # The same points give the same file.
}
_EMPTY_METADATA = {
    "svg": dict.fromkeys(("Creator", "Date", "Format", "Type")),
    "pdf": dict.fromkeys(("Creator", "Producer", "CreationDate")),
}


class Series(NamedTuple):
    name: str
    style_index: int
    """Selects the colour, the line and the marker."""
    x: Sequence[Any]
    y: Sequence[float]
    seed: int | str = ""
    is_faint: bool = False
    """Whether it is a seed behind the mean of several, and has no entry in the legend."""


class Chart(NamedTuple):
    name: str
    """The stem of its files."""
    title: str
    x_title: str
    y_title: str
    series: Sequence[Series]
    x_axis: Literal["linear", "log", "integer"] | list[str] = "linear"
    """A list has the categories that are the x values."""
    has_lines: bool = True

    @property
    def is_empty(self) -> bool:
        return not any(len(series.x) for series in self.series)


def get_colour(index: int) -> str:
    return COLOURS[index % len(COLOURS)]


def format_points(chart: Chart) -> bytes:
    """Return the chart's points as CSV."""
    rows: list[Sequence[object]] = [["name", "seed", chart.x_title, chart.y_title]]
    for series in chart.series:
        rows += [[series.name, series.seed, x, y] for x, y in zip(series.x, series.y, strict=True)]
    return format_csv(rows).encode("utf-8-sig", "replace")


def render_chart(chart: Chart, format_name: Literal["svg", "pdf"]) -> bytes:
    """Return the chart without its title, which a caption replaces. The user's Matplotlib settings have no effect."""
    content = io.BytesIO()
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        if format_name == "svg":  # The viewer's fonts draw its text.
            warnings.filterwarnings("ignore", "Glyph .* missing")
        _create_figure(chart).savefig(content, format=format_name, metadata=_EMPTY_METADATA[format_name])
    return content.getvalue()


def render_inline_svg(chart: Chart) -> str:
    """Return an `svg` element for an HTML page. Matplotlib escapes its text."""
    document = render_chart(chart, "svg").decode()
    return document[document.index("<svg") :]


def _create_figure(chart: Chart) -> Figure:
    listed = [series for series in chart.series if len(series.x) and not series.is_faint]
    labels = [textwrap.fill(_clean_text(series.name), _LEGEND_LINE_LENGTH) for series in listed]
    column_count = 2 if max(map(len, labels)) < _LEGEND_LINE_LENGTH // 2 - 3 else 1
    line_count = sum(label.count("\n") + 1 for label in labels) / column_count
    height = _AXES_HEIGHT_INCHES + _LEGEND_LINE_INCHES * line_count
    figure = Figure((_WIDTH_INCHES, height), layout="constrained")
    axes = figure.add_subplot()

    for series in chart.series:
        if series.is_faint:
            _draw_series(axes, chart, series)
    lines = [_draw_series(axes, chart, series) for series in listed]
    axes.set_xlabel(_clean_text(chart.x_title))
    axes.set_ylabel(_clean_text(chart.y_title))
    if isinstance(chart.x_axis, list):
        is_crowded = sum(map(len, chart.x_axis)) > _LEGEND_LINE_LENGTH
        tick_labels = [textwrap.fill(_clean_text(label), _LEGEND_LINE_LENGTH // 2) for label in chart.x_axis]
        axes.set_xticks(range(len(tick_labels)), tick_labels, rotation=90 if is_crowded else 0)
        axes.set_xlim(-0.5, len(tick_labels) - 0.5)
    elif chart.x_axis == "log":
        axes.set_xscale("log")
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter("")
    elif chart.x_axis == "integer":
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    figure.legend(lines, labels, loc="outside lower center", ncols=column_count)
    return figure


def _draw_series(axes: Axes, chart: Chart, series: Series) -> Line2D:
    x = [chart.x_axis.index(value) for value in series.x] if isinstance(chart.x_axis, list) else series.x
    line_style = _LINE_STYLES[series.style_index // len(COLOURS) % len(_LINE_STYLES)] if chart.has_lines else "none"
    has_markers = not chart.has_lines or (not series.is_faint and len(x) <= _MAX_MARKER_COUNT)
    (line,) = axes.plot(
        x,
        series.y,
        color=get_colour(series.style_index),
        alpha=0.3 if series.is_faint else 1,
        linestyle=line_style,
        linewidth=0.6 if series.is_faint else 1.3,
        marker=_MARKERS[series.style_index % len(_MARKERS)] if has_markers else "",
        markersize=2.5 if chart.has_lines else 4,
    )
    return line


def _clean_text(text: str) -> str:
    """Replace what XML cannot hold, such as control characters and the undecodable bytes of a file's name."""
    return "".join(character if character.isprintable() else " " for character in text)
