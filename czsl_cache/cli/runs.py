"""`czsl runs`, `czsl compare` and `czsl report`."""

from pathlib import Path
from typing import Any

import click

import czsl_cache

from ..api.arguments import RESAMPLING_UNITS, SAMPLES_RANGE
from ..directories import Folders
from ..display.comparisons import format_comparison
from ..display.rendering import Table
from . import options
from .output import print_result

_FORMATS = click.Choice(["table", "csv", "markdown", "latex"], False)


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
def list_runs(
    directories: tuple[Path, ...],
    where: tuple[str, ...],
    sort: str,
    world: str,
    mean: bool,
    format_name: str | None,
    out: Path | None,
    overwrite: bool,
    as_json: bool,
    folders: Folders,
    **filters: str | None,
) -> None:
    """List runs, with the settings in which they differ."""
    from ..artifacts.run import find_runs, get_recorded_head_name
    from ..data.catalog import get_builtin_name
    from ..experiments import tables
    from ..storage.outputs import OutputFile

    filters["data"] = filters["data"] and (get_builtin_name(filters["data"]) or filters["data"])
    filters["head"] = filters["head"] and get_recorded_head_name(filters["head"])
    conditions = [*where, *(f"{name}={value}" for name, value in filters.items() if value)]
    directories = directories or (folders.runs,)
    rows = tables.select_rows(find_runs(directories), world, mean, conditions, sort)
    format_name = format_name or (tables.SUFFIXES.get(out.suffix.lower(), "table") if out else "table")
    cells = tables.format_cells(rows, exact=format_name == "csv")
    if format_name == "table":
        if out:
            raise click.UsageError("--out needs a .csv, .md or .tex file, or a --format.")
        return print_result(rows, as_json, Table(cells[0], cells[1:]) if rows else "No runs.")
    text = tables.FORMATS[format_name](cells)
    if out:
        content = text.encode("utf-8-sig" if format_name == "csv" else "utf-8", "replace")
        OutputFile(out, "a table of runs", directories, overwrite).write(content)
    print_result(rows, as_json, *([] if out else [text.removesuffix("\n")]))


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
