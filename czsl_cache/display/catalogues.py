"""The tables and text that present a filled table, the rows to label next, and applied labels."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from ..errors import format_count, format_items
from .rendering import Block, Table

if TYPE_CHECKING:
    from ..api.catalogues import FillResult
    from ..api.datasets import ApplyResult
    from ..catalogue.sampling import NextRow


def format_fill(result: FillResult) -> Iterator[Block]:
    columns = result["columns"]
    rows = []
    for column in columns:
        counts = column["labelled"], column["filled"], column["from_product"], column["doubtful"]
        rows.append([column["name"], *(f"{count:,}" for count in (*counts, column["without_image"]))])
    yield Table(["column", "not blank", "filled", "of those from the product", "doubtful", "without an image"], rows)

    if names := [column["name"] for column in columns if not column["calibrated"]]:
        yield (
            f"Uncalibrated: {', '.join(names)}. With no labels to learn from, the values are zero-shot guesses, "
            "and a confidence is not the probability of being right."
        )
    target = result["target_precision"]
    if target and (names := [column["name"] for column in columns if column["threshold"] is None]):
        yield f"No threshold reaches a precision of {target} in: {', '.join(names)}. Label more rows, or lower it."
    if result["novel"]:
        effect = "stay blank" if target else "have the confidence 0"
        yield (
            f"Unlike the training images: {format_count(result['novel'], 'image')}. Their cells {effect}, unless their "
            "product has another photo."
        )
    yield f"Wrote {result['file']}: {format_count(result['rows'], 'row')}."


def tabulate_next_rows(rows: Sequence[NextRow]) -> Table:
    names = list(dict.fromkeys(name for row in rows for name in row["guesses"]))
    cells = [[row["row"], row["id"], *(row["guesses"].get(name, "") for name in names)] for row in rows]
    return Table(["row", "id", *(f"{name} guess" for name in names)], cells)


def summarize_next_rows(rows: Sequence[NextRow]) -> str:
    if not rows:
        return "No row outside val and test has a blank cell that the run can guess."
    chosen_count = sum(row["chosen"] for row in rows)
    if chosen_count == len(rows):
        return f"{format_count(len(rows), 'row')} with the most doubtful guesses."
    return (
        f"{format_count(len(rows) - chosen_count, 'random row')}, which val and test need, then {chosen_count:,} with "
        "the most doubtful guesses."
    )


def format_applied_labels(result: ApplyResult) -> Iterator[Block]:
    counts = ", ".join(f"{name} {count:,}" for name, count in result["cells"].items())
    yield f"Changed {format_count(result['rows'], 'row')}. Cells by column: {counts or 'none'}."
    if result["chosen"]:
        yield f"Marked {format_count(result['chosen'], 'row')} as chosen, so that no metric or threshold rests on them."
    items = [
        f"{name}: {value} ({count:,})"
        for name, value_counts in result["new_values"].items()
        for value, count in value_counts.items()
    ]
    if items:
        yield f"Note: These values are new to their columns. Check their spelling.{format_items(items)}"
    for name in result["new_multi_label"]:
        yield f"Note: '{name}' now has several values in a cell, so it is learned as a multi-label column."
    yield f"Wrote {' and '.join(result['files'])}"
