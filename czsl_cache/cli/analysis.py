"""`czsl audit` and `czsl search`."""

import os
from collections import Counter
from pathlib import Path
from typing import Any

import click

import czsl_cache

from ..api.arguments import DEFAULT_MIN_SCORE
from ..display.rendering import Table
from . import options
from .output import print_result

TERMINAL_SUSPECT_COUNT = 20
_METHOD_NAMES = {
    "head": "the head",
    "text": "the text tower",
    "head+text": "the text tower and the head",
    "image": "similarity to the image",
}


@click.command("audit")
@click.option("--data", required=True, help=options.DATA_HELP)
@options.backbone
@click.option("--column", "columns", multiple=True, help="Audit only this label column. Repeatable.")
@click.option("--top", type=click.IntRange(1), help="The number of suspects.  [default: all; 20 in the table]")
@click.option(
    "--min-score",
    type=click.FloatRange(0, 1),
    default=DEFAULT_MIN_SCORE,
    help="List only labels that are wrong with at least this probability.",
)
@click.option(
    "--out", type=options.FILE, help="Write a .csv or .xlsx table for `data apply`, or an .html page of thumbnails."
)
@options.overwrite
@options.device
@options.add_common_options
def audit_labels(top: int | None, out: Path | None, as_json: bool, **arguments: Any) -> None:
    """Rank suspected label errors, likeliest first. It needs cached features, but no run."""
    suspects = czsl_cache.audit(top=top, out=out, **arguments)
    counts = ", ".join(f"{name} {count:,}" for name, count in Counter(s["column"] for s in suspects).most_common())
    summary = f"Suspects by column: {counts}."
    if not suspects:
        summary = f"No label is wrong with a probability of {arguments['min_score']} or more. --min-score lowers that."
    if out:
        print_result(suspects, as_json, summary, f"Wrote {out}")
        return
    shown = [suspect | {"score": f"{suspect['score']:.3f}"} for suspect in suspects[: top or TERMINAL_SUSPECT_COUNT]]
    if len(shown) < len(suspects):
        summary += f" Showing {len(shown)}; --out writes all."
    titles = ["row", "id", "column", "label", "suggestion", "score"]
    tables = [Table(titles, [[suspect[title] for title in titles] for suspect in shown])] if shown else []
    print_result(suspects, as_json, *tables, summary)


@click.command("search")
@click.argument("run_and_query", nargs=-1, required=True, metavar="[RUN] QUERY")
@click.option("--data", required=True, help=options.DATA_HELP)
@click.option("--backbone", help="Without RUN, the backbone whose cached features to use.")
@click.option("--top", type=click.IntRange(1), default=10, help="The number of images.")
@options.trust_code
@options.device
@options.add_common_options
def search_images(run_and_query: tuple[str, ...], as_json: bool, **arguments: Any) -> None:
    """Rank a data set's cached images for QUERY, a text or an image file. Without RUN, the backbone alone ranks."""
    *runs, query = run_and_query
    if len(runs) > 1:
        raise click.UsageError("Expected [RUN] QUERY. Put quotes around a query of several words.")
    if not runs and os.path.isfile(os.path.join(query, "run.json")):
        raise click.UsageError(f"{query} is a run, so QUERY is missing.")
    results = czsl_cache.search(runs[0] if runs else None, query, **arguments)
    table = Table(["image", "score"], [[result["image"], f"{result['score']:.4f}"] for result in results])
    labels = "".join(f"\n  {label}" for label in results[0].get("labels", ()))
    print_result(
        results, as_json, table, f"Ranked by {_METHOD_NAMES[results[0]['method']]}{':' + labels if labels else '.'}"
    )
