"""`czsl runs`, `czsl compare` and `czsl report`."""

from pathlib import Path
from typing import Any

import click

import czsl_cache

from ..api.arguments import RESAMPLING_UNITS, SAMPLES_RANGE, TABLE_FORMATS
from ..directories import Folders
from ..display.comparisons import format_comparison
from ..display.rendering import Table
from . import options
from .output import print_result

_FORMATS = click.Choice(TABLE_FORMATS, False)


@click.command("runs")
@click.argument("directories", nargs=-1, type=click.Path(path_type=Path, file_okay=False, exists=True))
@click.option("--head", help="Only this head's runs.")
@click.option("--data", help="Only this data set's runs.")
@click.option("--backbone", help="Only this backbone's runs.")
@click.option("--where", multiple=True, metavar="CONDITION", help="Such as 'lr<1e-3' or 'val.auc>30'. Repeatable.")
@click.option("--sort", default="-val.auc", help="A column or setting, with a leading - for descending order.")
@options.world
@click.option("--mean", is_flag=True, help="One row for all seeds of a recipe: mean ± standard deviation.")
@click.option("--format", "format_name", type=_FORMATS, help="The output format.  [default: from the suffix of --out]")
@click.option("--out", type=options.FILE, help="Write a .csv, .md or .tex file.")
@options.overwrite
@options.add_common_options
def list_runs(format_name: str | None, out: Path | None, as_json: bool, **arguments: Any) -> None:
    """List runs, with the settings in which they differ."""
    from ..experiments.tables import format_cells, format_table

    rows = czsl_cache.list_runs(out=out, format=format_name, **arguments)
    if out:
        print_result(rows, as_json)
    elif format_name and format_name != "table":
        print_result(rows, as_json, format_table(rows, format_name).removesuffix("\n"))
    else:
        header, *cells = format_cells(rows, exact=False)
        print_result(rows, as_json, Table(header, cells) if rows else "No runs.")


@click.command("compare")
@click.argument("runs", nargs=-1, required=True, type=options.DIRECTORY, metavar="RUN...")
@options.split(default="val", help="The split to compare on.")
@options.world
@click.option("--over", type=click.Choice(RESAMPLING_UNITS), default="images", help="The unit that is resampled.")
@click.option("--samples", type=click.IntRange(*SAMPLES_RANGE), default=1000, help="The number of bootstrap samples.")
@options.add_common_options
def compare_runs(runs: tuple[Path, ...], as_json: bool, folders: Folders, **arguments: Any) -> None:
    """Print each run's AUC and its difference from the first, with 95% intervals, on the images that all share."""
    result = czsl_cache.compare(*runs, **arguments)
    print_result(result, as_json, *format_comparison(result))


@click.command("report")
@click.argument("runs", nargs=-1, required=True, type=options.DIRECTORY, metavar="RUN...")
@click.option("--out", type=options.FILE, default="report.html", help="The HTML file.")
@options.overwrite
@options.split(help="The split to report.  [default: test if every run was scored on it, else val]")
@options.world
@options.add_common_options
def write_report(as_json: bool, **arguments: Any) -> None:
    """Write a self-contained HTML page on runs and sweeps."""
    result = czsl_cache.report(**arguments)
    print_result(result, as_json, f"Wrote {result['report']}")
