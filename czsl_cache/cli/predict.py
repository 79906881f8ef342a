"""`czsl predict`."""

import json
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import czsl_cache

from ..display.rendering import Table, render_terminal_table
from . import options

if TYPE_CHECKING:
    from ..inference.predictions import ImagePrediction
    from ..inference.tables import TerminalTable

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
def predict_labels(
    run: Path,
    out: Path | None,
    overwrite: bool,
    trust_code: bool,
    device: str | None,
    as_json: bool,
    folders: czsl_cache.Folders,
    **arguments: Any,
) -> None:
    """Label image files, and all the images under directories."""
    from ..inference.tables import PredictionTable, TerminalTable, open_prediction_csv
    from ..runtime.device import retain_freed_memory
    from ..runtime.logging import logger
    from ..storage.outputs import OutputFile

    output = OutputFile(out, "predictions", [run, *arguments["images"]], overwrite) if out else None
    if output:
        output.check()
    predictor = czsl_cache.load_run(run, device=device, trust_code=trust_code, folders=folders)
    results = predictor.iterate_predictions(**arguments, show_progress=True)
    retain_freed_memory()  # After loading, whose temporary tensors would otherwise stay resident.
    table = PredictionTable(predictor.column_names)
    image_count = 0
    novel_count = 0
    with ExitStack() as stack:
        writers = [stack.enter_context(open_prediction_csv(output, table))] if output else []
        if as_json or not output:
            writers.append(
                stack.enter_context(_open_json_writer() if as_json else _open_table_writer(TerminalTable(table)))
            )
        for result in stack.enter_context(closing(results)):
            image_count = image_count + 1
            novel_count = novel_count + result["novel"]
            for write_result in writers:
                write_result(result)
    if novel_count and not arguments["tag_novel"]:
        logger.info(
            f"{novel_count:,} of {image_count:,} images are unlike the training set and have no tags. "
            "Pass --tag-novel to tag them."
        )
    if output and not as_json:
        click.echo(f"Wrote the predictions for {image_count:,} images to {out}")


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
def _open_table_writer(table: "TerminalTable") -> Iterator[_Writer]:
    """Print the rows as a sequence of tables, each with the header. They are wrapped only on a terminal."""
    from rich.console import Console

    print_line = _create_printer()
    rows: list[list[object]] = []
    console = Console(file=sys.stdout, width=None if sys.stdout.isatty() else 1000)

    def flush_rows() -> None:
        if rows:
            with console.capture() as capture:
                console.print(render_terminal_table(Table(table.header, rows)))
            rows.clear()
            print_line(capture.get().rstrip("\n"))

    def write_result(result: "ImagePrediction") -> None:
        rows.extend(table.format_rows(result))
        if len(rows) >= _ROWS_PER_TABLE:
            flush_rows()

    try:
        yield write_result
    finally:
        flush_rows()
