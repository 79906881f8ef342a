"""`czsl runs`, `czsl compare` and `czsl report`."""

from pathlib import Path
from typing import Any

import click

import czsl_cache

from ..api.arguments import RESAMPLING_UNITS, SAMPLES_RANGE, TABLE_FORMATS, split_names
from ..directories import Folders
from ..display.comparisons import format_comparison
from ..display.rendering import Table
from . import options
from .output import print_result

_FORMATS = click.Choice(TABLE_FORMATS, False)


@click.command("runs")
@click.argument("directories", nargs=-1, type=click.Path(path_type=Path, exists=True), metavar="[RUN]...")
@click.option("--head", help="Only this head's runs.")
@click.option("--data", help="Only this data set's runs.")
@click.option("--backbone", help="Only this backbone's runs.")
@click.option("--where", multiple=True, metavar="CONDITION", help="Such as 'lr<1e-3' or 'val.auc>30'. Repeatable.")
@click.option(
    "--sort",
    help="A column or setting, with a leading - for descending order; or `given`.  "
    "[default: -val.auc, or for catalogues -val.accuracy]",
)
@options.world(default="closed", help="The world of the columns that name none.")
@click.option("--mean", is_flag=True, help="One row for all seeds of a recipe: mean ± standard deviation.")
@click.option("--columns", multiple=True, metavar="A,B", help="Such as test.closed.auc,test.open.auc, or settings.")
@click.option("--format", "format_name", type=_FORMATS, help="The output format.  [default: from the suffix of --out]")
@click.option("--out", type=options.FILE, help="Write a .csv, .md or .tex file.")
@options.overwrite
@options.add_common_options
def list_runs(format_name: str | None, out: Path | None, as_json: bool, **arguments: Any) -> None:
    """List runs and score files, with the settings in which they differ, or write a paper's table."""
    from ..experiments.table_formats import format_cells, format_table

    rows = czsl_cache.list_runs(out=out, format=format_name, **arguments)
    columns = split_names(arguments["columns"])
    if out:
        print_result(rows, as_json, f"Wrote {out}")
    elif format_name and format_name != "table":
        print_result(rows, as_json, format_table(rows, format_name, columns, arguments["world"]).removesuffix("\n"))
    else:
        header, *cells = format_cells(rows, columns)
        print_result(rows, as_json, Table(header, cells) if rows else "No runs.")


@click.command("compare")
@click.argument("runs", nargs=-1, required=True, type=click.Path(path_type=Path), metavar="RUN...")
@options.split(help="The split to compare on.  [default: a score file's, else val]")
@options.world(help="The candidate pairs.  [default: a score file's, else closed]")
@click.option("--over", type=click.Choice(RESAMPLING_UNITS), default="images", help="The unit that is resampled.")
@click.option("--samples", type=click.IntRange(*SAMPLES_RANGE), default=1000, help="The number of bootstrap samples.")
@options.add_common_options
def compare_runs(runs: tuple[Path, ...], as_json: bool, folders: Folders, **arguments: Any) -> None:
    """Print each run's AUC, or a catalogue's accuracies, and the differences from the first, with 95% intervals."""
    result = czsl_cache.compare(*runs, **arguments)
    print_result(result, as_json, *format_comparison(result))


@click.command("report")
@click.argument("runs", nargs=-1, required=True, type=click.Path(path_type=Path), metavar="RUN...")
@click.option("--out", type=options.FILE, help="The HTML file.  [default: report.html, or none with --figures]")
@click.option("--figures", type=options.DIRECTORY, help="Write each plot here as SVG and PDF, and its points as CSV.")
@options.overwrite
@options.split(help="The split to report.  [default: a score file's, else test if all runs have it]")
@options.world(help="The candidate pairs.  [default: a score file's, else closed]")
@options.add_common_options
def write_report(as_json: bool, **arguments: Any) -> None:
    """Write a self-contained HTML page on runs, sweeps and score files, or its plots as files."""
    result = czsl_cache.report(**arguments)
    paths = [*result.get("figures", []), result["report"]]
    print_result(result, as_json, *(f"Wrote {path}" for path in paths if path))
