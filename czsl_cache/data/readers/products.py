"""The conventions of shops' exports: several photos in one cell, and labels only on a product's first row."""

import re
from dataclasses import replace

from ...images.decoding import IMAGE_SUFFIXES
from ..description import Description
from .cells import LIST_SEPARATOR, EmbeddedCell
from .groups import read_groups
from .marks import CHOSEN_TITLE
from .table import Table

ROW_GROUP_TITLE = "photos of one row"
"""The group column that a table without one gets, if its cells name several images."""
_MAX_LATER_LABEL_SHARE = 0.02
"""Of a table's objects, the fraction that may be on other rows than the first of their product."""

_ANY_SEPARATOR = re.compile(f"[,;|\n{LIST_SEPARATOR}]")
_SUFFIXES = "|".join(map(re.escape, IMAGE_SUFFIXES))
_IMAGE_END = re.compile(rf"(?i:(?:{_SUFFIXES})(?:\?[^\s,;|]*)?(?=\s*[,;|\n])|(?=\s*[,;|\n]\s*https?://))")
"""A file name or a URL may contain a separator, so one counts only after an image's suffix or before a URL."""


def split_image_cell(cell: str) -> list[str]:
    """Return the ids in a cell of the image column."""
    if isinstance(cell, EmbeddedCell) or not _ANY_SEPARATOR.search(cell):
        return [cell]
    marked = _IMAGE_END.sub(lambda match: match[0] + LIST_SEPARATOR, cell)
    ids = [part.strip(",;| \n") for part in marked.split(LIST_SEPARATOR)]
    return list(filter(None, ids)) or [cell]


def ensure_group_column(table: Table, description: Description) -> tuple[Table, Description]:
    """Return both with a blank column `ROW_GROUP_TITLE` as the group, unless `description` has a group column."""
    if description.group_column:
        return table, description
    table = table.with_column(ROW_GROUP_TITLE, [""] * len(table.rows))
    return table, description.with_values(group_column=ROW_GROUP_TITLE)


def expand_image_cells(table: Table, description: Description) -> tuple[Table, Description]:
    """Return `table` with a row for each image of a cell, in one group, and the description with that column."""
    image_index = table.require_column(description.column_names[0])
    row_ids = [split_image_cell(row[image_index]) for row in table.rows]
    if all(len(ids) == 1 for ids in row_ids):
        return table, description

    table, description = ensure_group_column(table, description)
    group_title = table.get_title(str(description.group_column))
    cells = zip(table.get_column(group_title), read_groups(table, group_title), row_ids, strict=True)
    table = table.with_column(group_title, [cell if group else ids[0] for cell, group, ids in cells])

    table = table.select_rows([row for row, ids in enumerate(row_ids) for _ in ids])
    return table.with_column(description.column_names[0], [id_ for ids in row_ids for id_ in ids]), description


def find_first_row_groups(table: Table, description: Description) -> list[list[int]]:
    """Return the rows of each group that has several, if the table's convention is to label only the first; else none.

    It is if nearly every object is on the first row of its group.
    """
    if not description.group_column:
        return []
    rows_by_group: dict[str, list[int]] = {}
    for row, group in enumerate(read_groups(table, table.get_title(description.group_column))):
        if group:
            rows_by_group.setdefault(group, []).append(row)
    groups = [rows for rows in rows_by_group.values() if len(rows) > 1]

    objs = table.get_column(description.label_names[0])
    first_count = sum(bool(objs[rows[0]]) for rows in groups)
    later_count = sum(bool(objs[row]) for rows in groups for row in rows[1:])
    is_convention = first_count and later_count <= _MAX_LATER_LABEL_SHARE * (first_count + later_count)
    return groups if is_convention else []


def share_product_labels(table: Table, description: Description) -> Table:
    """Return `table` with a label on a group's first row also on its other rows, if that is the table's convention.

    A column in which a later row of the group has another label, as a variant's colour does, is left as it is for that
    group.
    """
    groups = find_first_row_groups(table, description)
    if not groups:
        return table

    new_rows = [list(row) for row in table.rows]
    mark_names = [CHOSEN_TITLE] if table.has_columns([CHOSEN_TITLE]) else []
    for name in filter(None, (*description.label_names, description.set_column, *mark_names)):
        index = table.require_column(name)
        for rows in groups:
            label = table.rows[rows[0]][index]
            if label and all(table.rows[row][index] in ("", label) for row in rows):
                for row in rows:
                    new_rows[row][index] = label
    return replace(table, rows=new_rows)
