"""The table that presents a comparison of runs."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from .rendering import Block, Table
from .results import format_metric

if TYPE_CHECKING:
    from ..experiments.compare import Comparison
    from ..metrics.bootstrap import Interval


def format_comparison(result: Comparison) -> Iterator[Block]:
    if "columns" in result:
        yield _tabulate_columns(result)
    if "columns" in result and result["runs"]:
        yield ""
    if result["runs"]:
        yield from _format_pairs(result)


def _tabulate_columns(result: Comparison) -> Table:
    rows = []
    for name, column in result["columns"].items():
        estimates = [(run["run"], run) for run in column["runs"]]
        estimates += [(f"{run['run']} − first", run) for run in column["differences"]]
        for index, (title, run) in enumerate(estimates):
            column_cells = ["", ""] if index else [name, f"{column['images']:,}"]
            interval = f"{format_metric(run['low'])} to {format_metric(run['high'])}"
            rows.append([*column_cells, title, format_metric(run["accuracy"]), interval])
    return Table([f"column, on {result['split']}", "images", "run", "accuracy", "95% interval over groups"], rows)


def _format_pairs(result: Comparison) -> Iterator[Block]:
    intervals: list[tuple[str, Interval]] = [(run["run"], run) for run in result["runs"]]
    if "difference" in result:
        intervals.append(("second − first", result["difference"]))
    intervals += [(f"{run['run']} − first", run) for run in result.get("differences", [])]
    rows = []
    for name, interval in intervals:
        estimate = format_metric(interval.get("accuracy", interval["auc"]))
        rows.append([name, estimate, f"{format_metric(interval['low'])} to {format_metric(interval['high'])}"])
    title = "AUC" if result["metric"] == "auc" else "pair accuracy"
    if result["topk"] > 1:
        title = f"top-{result['topk']} {title}"
    yield Table([f"{result['split']}, {result['world']} world", title, f"95% interval over {result['over']}"], rows)
    if shared := result.get("shared"):
        yield (
            f"Compared on the {shared['images']:,} images that all runs scored with the same pair, of "
            f"{', '.join(f'{count:,}' for count in shared['scored'])}. Shared images with different pairs, omitted: "
            f"{shared['relabelled']:,}. Images whose pair only some runs saw in training: {shared['partly_seen']:,}."
        )
