"""`czsl fill`, `czsl data next` and `czsl data apply`."""

from pathlib import Path
from typing import Any

import click

import czsl_cache

from ..api.arguments import DEFAULT_NEXT_COUNT
from ..display.catalogues import format_applied_labels, format_fill, summarize_next_rows, tabulate_next_rows
from . import options
from .output import print_result

_table_data = click.option("--data", required=True, help="A dataset.toml, or a directory of images.")


@click.command("fill")
@click.argument("run", type=options.DIRECTORY)
@_table_data
@click.option("--out", type=options.FILE, required=True, help="The copy, in the table's own format.")
@click.option("--target-precision", type=float, help="Fill only cells that are correct this often, such as 0.9.")
@options.overwrite
@options.trust_code
@options.device
@options.add_common_options
def fill_table(as_json: bool, **arguments: Any) -> None:
    """Write a copy of a table with its blank label cells filled from the cache, each beside its confidence."""
    result = czsl_cache.fill(**arguments)
    print_result(result, as_json, *format_fill(result))


@click.command("next")
@click.argument("run", type=options.DIRECTORY)
@_table_data
@click.option("--count", type=click.IntRange(1), default=DEFAULT_NEXT_COUNT, help="The number of rows.")
@click.option("--column", "columns", multiple=True, help="Choose by the doubt in this label column alone. Repeatable.")
@click.option("--out", type=options.FILE, help="Write a .csv or .xlsx file, in which to type the labels.")
@options.overwrite
@options.trust_code
@options.device
@options.add_common_options
def list_next_rows(out: Path | None, as_json: bool, **arguments: Any) -> None:
    """List the rows that are most worth labelling, with the run's guesses."""
    rows = czsl_cache.list_next_rows(out=out, **arguments)
    if out:
        hint = (
            f"Wrote {out}. Type the labels, or yes under `accept` to take a row's guesses; then run `czsl data apply`."
        )
        print_result(rows, as_json, summarize_next_rows(rows), hint)
    else:
        print_result(rows, as_json, *([tabulate_next_rows(rows)] if rows else []), summarize_next_rows(rows))


@click.command("apply")
@click.argument("file", type=options.FILE)
@click.option("--data", required=True, help="The dataset.toml, labels CSV or directory that FILE was written from.")
@click.option("--out", type=options.FILE, required=True, help="The copy, in the table's own format.")
@options.overwrite
@options.add_common_options
def apply_labels(as_json: bool, **arguments: Any) -> None:
    """Write a copy of a table with the rows of FILE that were accepted from `audit` or labelled from `data next`."""
    result = czsl_cache.apply_labels(**arguments)
    print_result(result, as_json, *format_applied_labels(result))
