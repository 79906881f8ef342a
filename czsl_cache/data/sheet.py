"""A data set together with the table that it is read from: which cell of that table has which image's label."""

from collections.abc import Callable, Mapping
from functools import cache, cached_property
from pathlib import Path

import numpy as np

from ..storage.outputs import hash_file, require_distinct_output
from ..text import normalize_label
from .editing.copies import get_table_format, list_table_files
from .editing.edits import Cell, ColumnEdit
from .editing.text_file import number_records
from .loading import LoadedData, SourceTable
from .readers.cells import keep_deepest_category, split_cell
from .readers.groups import read_groups
from .readers.products import find_first_row_groups
from .readers.table import Table
from .readers.variants import is_option_title, is_shopify_export
from .schema import OBJ_COLUMN
from .sources import DataSource

DEFAULT_SEPARATOR = ";"


class Sheet:
    """A *row* is a row of the data set, and a *line* identifies a row of the table, which may name several images.

    Attributes:
        table: Its cells as they are typed.
        lines: The line that names each row's image.
    """

    def __init__(self, source: DataSource, source_table: SourceTable, loaded: LoadedData) -> None:
        self.source = source
        self.dataset = loaded.dataset
        self.description = source_table.description
        self.table = source_table.table
        self.lines: list[int] = np.array(loaded.source_table.table.lines)[loaded.table_rows].tolist()
        self._loaded = loaded
        self._cells_by_line = dict(zip(self.table.lines, self.table.rows, strict=True))

    @cached_property
    def has_file(self) -> bool:
        """False if the labels come from directory names, or from the field's layout."""
        return get_table_format(self.table) != "none"

    def list_source_ids(self) -> list[str]:
        """Return what identifies the table among the sources of a copy: its content, or else its directory."""
        return [hash_file(path) for path in list_table_files(self.table)] or [self.dataset.source]

    def require_other_path(self, out: Path) -> None:
        """Raise `UserError` if `out` is a file of the table."""
        require_distinct_output(out, list_table_files(self.table))

    @cached_property
    def _row_numbers(self) -> dict[int, int]:
        return number_records(self.table) if get_table_format(self.table) == "csv" else {}

    def get_row_number(self, line: int) -> int | None:
        """Return the number that a spreadsheet shows beside `line`, or None if there is no file."""
        return self._row_numbers.get(line, line) if self.has_file else None

    @cached_property
    def _image_index(self) -> int:
        return self.table.require_column(self.description.column_names[0])

    def get_id(self, row: int) -> str:
        """Return the image of `row` as the table names it."""
        if self.dataset.ids is not None:
            return str(self.dataset.ids[row])
        return str(self._cells_by_line[self.lines[row]][self._image_index] or self.dataset.images[row])

    def list_line_rows(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the line and the row of each image that a line names, also of the repeated rows that were omitted."""
        rows_by_image = {image: row for row, image in enumerate(self.dataset.images)}
        own_rows = {key: row for row, key in enumerate(zip(self.lines, self.dataset.images, strict=True))}
        lines = []
        rows = []
        for line, image in zip(self._loaded.source_table.table.lines, self._loaded.images, strict=True):
            if image in rows_by_image:
                lines.append(line)
                rows.append(own_rows.get((line, image), rows_by_image[image]))
        return np.array(lines), np.array(rows)

    def get_separators(self, column_index: int) -> list[str]:
        """Return the strings that join the values of a cell in a label column. The first is the one to write."""
        return self._loaded.separators.get(self.dataset.columns[column_index].name) or [DEFAULT_SEPARATOR]

    @cached_property
    def is_shopify_export(self) -> bool:
        return is_shopify_export(self.table, self.description.column_names[0])

    def is_writable(self, column_index: int) -> bool:
        """A Shopify option on a row belongs to a variant, and not to the photo beside it."""
        return not (self.is_shopify_export and is_option_title(self.dataset.columns[column_index].name))

    def create_cell_reader(self, name: str) -> Callable[[int], str]:
        """Return a function from a line to its cell in the column `name`, which is blank if the table lacks it."""
        index = self.table.find_column(name)
        return lambda line: "" if index is None else self._cells_by_line[line][index]

    def create_blank_test(self, name: str) -> Callable[[int], bool]:
        """Return a function that tells whether a line's cell in the column `name` has no label."""
        read_cell = self.create_cell_reader(name)
        blank_values = set(map(normalize_label, self.description.blank_values))
        is_blank = cache(lambda cell: not split_cell(cell, [], blank_values))
        return lambda line: is_blank(read_cell(line))

    @cached_property
    def _product_lines(self) -> dict[int, list[int]]:
        """For each line that has a group, all the lines of that group, also those without an image."""
        table, description, _ = self._loaded.source_table
        lines_by_group: dict[str, list[int]] = {}
        title = table.get_title(description.group_column) if description.group_column else None
        for line, group in zip(table.lines, read_groups(table, title), strict=True):
            if group:
                lines_by_group.setdefault(group, []).append(line)
        return {line: lines for lines in lines_by_group.values() for line in lines}

    @cached_property
    def _has_first_row_labels(self) -> bool:
        has_labels = self.table.has_columns(self.description.label_names[:1])
        return self.is_shopify_export or bool(has_labels and find_first_row_groups(self.table, self.description))

    def get_product_line(self, line: int) -> int:
        """Return the first line of the product of `line`."""
        return self._product_lines.get(line, [line])[0]

    def find_label_line(self, row: int, column_index: int) -> int:
        """Return the line whose cell gives `row` its label in a column or, if it has none, the line to write one to."""
        line = self.lines[row]
        column = self.dataset.columns[column_index]
        labels = set(map(normalize_label, column.get_labels(row)))
        if not labels:
            return self.get_product_line(line) if self._has_first_row_labels else line

        read_cell = self.create_cell_reader(column.name)
        blank_values = set(map(normalize_label, self.description.blank_values))
        for candidate in [line, *self._product_lines.get(line, [])]:
            cell = read_cell(candidate)
            if column_index == OBJ_COLUMN:
                cell = keep_deepest_category(cell)
            values = split_cell(cell, self._loaded.separators.get(column.name, []), blank_values)
            if set(map(normalize_label, values)) == labels:
                return candidate
        return line


def create_column_edit(
    table: Table, name: str, cells: Mapping[int, Cell], after: str | None = None, separator: str = DEFAULT_SEPARATOR
) -> ColumnEdit:
    """Return the edit of the column `name`. If `table` lacks it, it follows the column `after`, or else the last."""
    index = table.find_column(name)
    if index is not None:
        return ColumnEdit(table.header[index], index, False, cells, separator)
    previous_index = table.find_column(after) if after else None
    return ColumnEdit(name, len(table.header) - 1 if previous_index is None else previous_index, True, cells, separator)
