"""`czsl predict`."""

import json
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import czsl_cache

from ..display.rendering import Table, render_terminal_table
from ..errors import format_count
from . import options

if TYPE_CHECKING:
    from ..inference.predictions import ImagePrediction

_Writer = Callable[["ImagePrediction"], None]
_ROWS_PER_TABLE = 200


@click.command("predict")
@click.argument("run", type=options.DIRECTORY)
@click.argument("images", nargs=-1, required=True, type=click.Path(path_type=Path))
@click.option("--top", type=click.IntRange(1), default=3, help="The number of pairs for each image.")
@click.option(
    "--pairs",
    type=options.FILE,
    help="The candidates: a table with attr and obj, or `attr obj` lines. Words may be new.",
)
@click.option("--target-precision", type=float, help="Keep only tags that are correct this often, such as 0.9.")
@click.option("--min-probability", type=click.FloatRange(0, 1), default=0.0, help="Omit less probable pairs and tags.")
@click.option("--tag-novel", is_flag=True, help="Also tag images that are unlike the training set.")
@click.option("--bias", type=float, help="Added to unseen pairs' log-scores.  [default: fitted on val]")
@click.option("--skip-unreadable", is_flag=True, help="Report unreadable images without a prediction, and continue.")
@click.option("--out", type=options.FILE, help="Write a CSV file.")
@options.overwrite
@options.trust_code
@options.device
@options.add_common_options
def predict_labels(out: Path | None, as_json: bool, **arguments: Any) -> None:
    """Label image files, and all the images under directories."""
    if as_json:
        writer = _open_json_writer()
    elif out:
        writer = _open_counter(out)
    else:
        writer = _open_table_writer()
    with writer as write_result:
        czsl_cache.predict(out=out, on_result=write_result, **arguments)


@contextmanager
def _open_counter(out: Path) -> Iterator[_Writer]:
    """Print only the number of results."""
    image_count = 0

    def count_result(result: "ImagePrediction") -> None:
        nonlocal image_count
        image_count += 1

    yield count_result
    click.echo(f"Wrote the predictions for {format_count(image_count, 'image')} to {out}")


def _create_printer() -> Callable[[str], None]:
    """A progress bar replaces `sys.stdout` by a proxy of standard error, which suits only a terminal."""
    stream = sys.stdout
    return lambda text: print(text, file=sys.stdout if stream.isatty() else stream, flush=True)


@contextmanager
def _open_json_writer() -> Iterator[_Writer]:
    """Print one JSON list, an element at a time. It is closed only if every image has a result."""
    from ..inference.predictor import UnreadableImagesError

    print_line = _create_printer()
    previous = ""

    def write_result(result: "ImagePrediction") -> None:
        nonlocal previous
        print_line(f"{previous}," if previous else "[")
        previous = json.dumps(result, allow_nan=False)

    try:
        yield write_result
    except UnreadableImagesError:
        print_line(f"{previous}\n]")
        raise
    print_line(f"{previous or '['}\n]")


@contextmanager
def _open_table_writer() -> Iterator[_Writer]:
    """Print the rows as a sequence of tables, each with the header. They are wrapped only on a terminal."""
    from rich.console import Console

    from ..inference.tables import PredictionTable, create_prediction_table

    print_line = _create_printer()
    console = Console(file=sys.stdout, width=None if sys.stdout.isatty() else 1000)
    table: PredictionTable | None = None
    rows: list[list[object]] = []

    def flush_rows() -> None:
        if table and rows:
            with console.capture() as capture:
                console.print(render_terminal_table(Table(table.terminal_header, rows)))
            rows.clear()
            print_line(capture.get().rstrip("\n"))

    def write_result(result: "ImagePrediction") -> None:
        nonlocal table
        if table is None:
            table = create_prediction_table(list(result["columns"]))
        rows.extend(table.format_terminal_rows(result))
        if len(rows) >= _ROWS_PER_TABLE:
            flush_rows()

    try:
        yield write_result
    finally:
        flush_rows()
