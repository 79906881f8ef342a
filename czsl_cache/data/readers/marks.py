"""The columns by which a table records where its labels come from: `fill`'s confidences, and the chosen rows."""

import re
from dataclasses import replace

import numpy as np

from ..dataset import Finding
from ..description import Description
from .table import Table

CHOSEN_TITLE = "czsl chosen"
"""A row with any text in this column was chosen for labelling by a model."""
CHOSEN_MARK = "yes"
UNCALIBRATED_TITLE = "czsl uncalibrated"
"""Lists, on each row, the filled columns whose confidence no label supports."""
_CONFIDENCE = re.compile(r"0([.,]\d+)?|1([.,]0+)?")


def format_confidence_title(title: str) -> str:
    return f"{title} confidence"


def is_mark_title(table: Table, title: str) -> bool:
    """Return whether `fill` or `data apply` adds such a column to `table`."""
    return title in (CHOSEN_TITLE, UNCALIBRATED_TITLE, *map(format_confidence_title, table.header))


def list_mark_titles(description: Description) -> list[str]:
    return [CHOSEN_TITLE, *map(format_confidence_title, description.label_names)]


def read_chosen_rows(table: Table) -> np.ndarray | None:
    """Return the mask of the chosen rows, or None if the table has no such column."""
    if not table.has_columns([CHOSEN_TITLE]):
        return None
    return np.array(list(map(bool, table.get_column(CHOSEN_TITLE))))


def clear_filled_cells(table: Table, description: Description) -> tuple[Table, Finding]:
    """Return `table` with a blank in each label cell that has a confidence: a model's guess is no label."""
    items = []
    for name in () if description.learn_filled else description.label_names:
        confidence_index = table.find_column(format_confidence_title(name))
        if confidence_index is None:
            continue
        index = table.require_column(name)
        rows = list(table.rows)
        for row_index, row in enumerate(rows):
            if row[index] and _CONFIDENCE.fullmatch(row[confidence_index]):
                items.append(f"row {table.lines[row_index]}: {table.header[index]}")
                rows[row_index] = [*row[:index], "", *row[index + 1 :]]
        table = replace(table, rows=rows)
    message = (
        "These cells count as blank, because the confidence beside each marks it as a model's guess. Delete the "
        "confidence of a label that you checked, or add `learn_filled = true` to the description."
    )
    return table, Finding("filled_cells", message, items)
