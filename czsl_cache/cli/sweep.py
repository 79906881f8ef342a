"""`czsl sweep` and `czsl reproduce`."""

from pathlib import Path
from typing import Any

import click

import czsl_cache

from ..display.results import format_sweep
from . import options
from .output import print_result


@click.command("sweep")
@click.argument("config", type=options.FILE, required=False, metavar="[FILE]")
@options.head
@options.data
@click.option("--backbone", multiple=True, help="The backbone whose cached features to use. Repeat it to compare.")
@options.settings(help="Fix a setting in every trial. Repeatable.")
@click.option("--trials", type=click.IntRange(1), help="The study's total trials.  [default: 20, or all of a grid]")
@click.option("--minutes", type=float, help="Start no trial after this duration. It removes the default of --trials.")
@options.seeds(help="The seeds of each trial.")
@click.option("--folds", type=click.IntRange(2), help="Cross-validate over held-out pairs, instead of using val.")
@click.option("--storage", help="An Optuna storage URL that workers share.  [default: $CZSL_STORAGE]")
@click.option("--workers", type=click.IntRange(1), help="Parallel processes.  [default: 1, or up to 4 on a GPU]")
@click.option("--out", type=options.DIRECTORY, help="The sweep's directory.")
@options.overwrite
@click.option("--no-test", is_flag=True, help="Do not score the best trial on the test split.")
@options.device
@options.add_common_options
def sweep_settings(backbone: tuple[str, ...], no_test: bool, as_json: bool, **arguments: Any) -> None:
    """Search a head's settings, or try a grid of them. The same command resumes or joins a sweep."""
    result = czsl_cache.sweep(
        backbone=backbone[0] if len(backbone) == 1 else backbone or None, test=not no_test, **arguments
    )
    print_result(result, as_json, *format_sweep(result))


@click.command("reproduce")
@click.argument("recipes", nargs=-1, required=True, type=click.Path(path_type=Path, exists=True))
@click.option("--data", required=True, help="The benchmark.")
@click.option("--backbone", help="Override the backbone of the CLIP heads' recipes.")
@options.seeds(default="0,1,2", help="The seeds of each recipe.")
@options.settings(help="Override a setting of the heads that have it. Repeatable.")
@options.device
@options.add_common_options
def reproduce_results(as_json: bool, **arguments: Any) -> None:
    """Train recipes over seeds, and print their metrics beside the papers'. The same command resumes."""
    from ..experiments.reproduce import format_reproduction

    results = czsl_cache.reproduce(**arguments)
    print_result(results, as_json, *format_reproduction(results))
