"""The group column of a table: rows with equal values in it belong in the same split."""

import re
from functools import cache

from ...text import normalize_label
from .table import SPREADSHEET_ERROR, Table, normalize_title

EXPLICIT_GROUP_COLUMN = "split_group"
"""Takes precedence over every other column. If all its cells are blank, rows are not grouped."""
_NOUNS = ("handle", "urlhandle", "product", "sku", "item", "itemgroup", "style", "group")
_TITLE = re.compile(rf"(?:parent)?({'|'.join(_NOUNS)})s?(?:id|no|nr|num|number|code|key|ref|(name))?")
_PLACEHOLDERS = {"-", "?", "na", "n/a", "#n/a", "#ref!", "nan", "none", "null", "unknown"}


def _normalize_value(cell: str) -> str:
    value = normalize_label(cell)
    if value in _PLACEHOLDERS or SPREADSHEET_ERROR.fullmatch(cell):
        return ""
    return value


def read_groups(table: Table, column: str | None) -> list[str]:
    """Return each row's normalized value in `column`: empty for a blank, placeholder or error, or no column."""
    if column is None:
        return [""] * len(table.rows)
    index = table.header.index(column)
    normalize = cache(_normalize_value)
    return [normalize(row[index]) for row in table.rows]


def find_group_column(table: Table, requested: str | None = None) -> str | None:
    """Return the title of the group column, or None.

    `requested` is a column's name, or `none`. Without it, the result is `EXPLICIT_GROUP_COLUMN` if the table
    has it, or else the first column in the order of `_NOUNS` in which a value repeats.
    """
    if requested is not None:
        return None if requested.lower() == "none" else table.get_title(requested)
    if (index := table.find_column(EXPLICIT_GROUP_COLUMN)) is not None:
        return table.header[index] if any(row[index] for row in table.rows) else None

    candidates = _list_candidate_titles(table)
    for title in candidates:
        values = list(filter(None, read_groups(table, title)))
        if len(set(values)) < len(values):
            return title
    return candidates[0] if candidates else None


def _list_candidate_titles(table: Table) -> list[str]:
    """Return the titles that may name a group column: identifiers before names, each in the order of `_NOUNS`."""
    ranks = []
    for title in table.header:
        if match := _TITLE.fullmatch(normalize_title(title)):
            noun, name_suffix = match.groups()
            ranks.append((bool(name_suffix), _NOUNS.index(noun), title))
    return [title for _, _, title in sorted(ranks)]
