"""The tables and text that present a data set's columns."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from ..errors import format_items
from .rendering import Block, Table

if TYPE_CHECKING:
    from ..data.check import ColumnCounts, ColumnSummary
    from ..data.initialization import InitResult

_MAX_LISTED_ITEMS = 5
_MAX_LISTED_VALUES = 50


def tabulate_columns(columns: Sequence[ColumnSummary]) -> Table:
    rows = [
        [column["name"], f"{column['values']:,}", f"{column['blank']:,}", f"{column['multi_valued']:,}"]
        for column in columns
    ]
    return Table(["column", "values", "blank cells", "cells with several"], rows)


def tabulate_value_counts(columns: Sequence[ColumnCounts]) -> Table:
    """Return each value's number of rows in each split. Of a long column, those with the fewest in train are shown."""
    rows: list[list[str]] = []
    for column in columns:
        counts = column["counts"]
        shown_values = set(sorted(counts, key=lambda value: counts[value]["train"])[:_MAX_LISTED_VALUES])
        for value in counts:
            if value in shown_values:
                rows.append([column["name"], value, *(f"{count:,}" for count in counts[value].values())])
        if len(counts) > len(shown_values):
            rows.append([column["name"], f"… and {len(counts) - len(shown_values):,} commoner values", "", "", ""])
    return Table(["column", "value", "train", "val", "test"], rows)


def format_data_init(result: InitResult) -> Iterator[Block]:
    yield f"Wrote {result['dataset']}: {result['images']:,} images from {result['rows']:,} rows."
    details = {
        "Sheet": result["sheet"],
        "Encoding": result["encoding"],
        "Image column": result["image_column"],
        "Set column": result["set_column"],
        "Group column": result["group_column"] or "none",
        "Split policy": result["split_policy"],
    }
    yield " ".join(f"{title}: {value}." for title, value in details.items() if value)

    header, rows = tabulate_columns(result["columns"])
    separators = [" ".join(map(repr, column["separators"])) for column in result["columns"]]
    yield Table([*header, "separators"], [[*row, cell] for row, cell in zip(rows, separators, strict=True)])

    for column in result["columns"]:
        if column["unsplit"]:
            items = format_items(column["unsplit"], _MAX_LISTED_ITEMS)
            yield f"Note: These values of '{column['name']}' are kept whole. To divide them, set `separators`.{items}"
    for problem in result["problems"]:
        yield f"Note: {problem['message']}{format_items(problem['items'], _MAX_LISTED_ITEMS)}"
