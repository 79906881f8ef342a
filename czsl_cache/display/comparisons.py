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
