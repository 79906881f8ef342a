"""`czsl eval` and `czsl score`."""

from pathlib import Path
from typing import Any

import click

import czsl_cache

from ..display.evaluations import format_run_evaluation
from ..display.rendering import Table
from ..display.results import format_metric_cells, format_metric_titles
from . import options
from .output import print_result


@click.command("eval")
@click.argument("run", type=options.DIRECTORY)
@click.option("--data", help="Score this data set instead of the run's own, without the images that it was fitted on.")
@options.split(help="The split to score.  [default: test, or all images of --data]")
@options.world(default="closed", help="The candidate pairs.")
@options.topk(help="Count the top K pairs as correct.  [default: as in training]")
@options.settings(help="Override a scoring setting, without training. Repeatable.")
@click.option("--scores", type=options.FILE, help="Also export the scores to this .npz file, for `czsl score`.")
@options.overwrite
@options.trust_code
@options.device
@options.add_common_options
def evaluate_run(as_json: bool, **arguments: Any) -> None:
    """Print a finished run's metrics, or the mean over a directory of seeds."""
    from ..runtime.device import retain_freed_memory

    retain_freed_memory()
    result = czsl_cache.evaluate(**arguments)
    print_result(result, as_json, *format_run_evaluation(result))


@click.command("score")
@click.argument("file", type=options.FILE)
@options.topk(default=1, help="Count the top K pairs as correct.")
@options.json
def evaluate_scores(file: Path, topk: int, as_json: bool) -> None:
    """Print the metrics of any method's scores, from a .npz file."""
    metrics = czsl_cache.score(file, topk=topk)
    print_result(metrics, as_json, Table(format_metric_titles(topk), [format_metric_cells(metrics)]))
