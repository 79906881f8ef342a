"""Editing Parquet files. Each column keeps its type if that can hold the new cells."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet

from ...errors import UserError
from ...text import normalize_label
from ..readers.cells import format_cell
from ..readers.parquet import SPLIT_TITLE, find_class_names, list_split_names
from ..readers.table import Table
from .edits import Cell, ColumnEdit, list_insertions

_BATCH_ROW_COUNT = 4096
"""Few enough that a batch of embedded images fits in memory."""


class _ColumnConverter:
    """Converts the cells of one edit to the values of an Arrow column."""

    def __init__(self, edit: ColumnEdit, file: pyarrow.parquet.ParquetFile) -> None:
        self.edit = edit
        self._class_indices: dict[str, int] = {}
        self._convert_stored: Callable[[Any], Any] = lambda value: value
        if edit.is_new or edit.title not in file.schema_arrow.names:
            has_text = any(isinstance(cell, str) and cell for cell in edit.cells.values())
            self.type = pa.string() if has_text else pa.float64()
        else:
            self.type = file.schema_arrow.field(edit.title).type
            names = find_class_names(file, edit.title)
            self._class_indices = {normalize_label(name): index for index, name in enumerate(names)}

        try:
            self._values = {cell: self._convert_cell(cell) for cell in set(edit.cells.values())}
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError):  # As in a column that had only nulls.
            self.type = pa.list_(pa.string()) if hasattr(self.type, "value_field") else pa.string()
            self._convert_stored = _convert_to_text
            self._values = {cell: self._convert_cell(cell) for cell in set(edit.cells.values())}

    def _convert_cell(self, cell: Cell) -> Any:
        if cell == "":
            return None
        if hasattr(self.type, "value_field"):
            return [self._convert_item(item, self.type.value_type) for item in str(cell).split(self.edit.separator)]
        return self._convert_item(cell, self.type)

    def _convert_item(self, item: Cell, item_type: pa.DataType) -> Any:
        if pa.types.is_dictionary(item_type):
            item_type = item_type.value_type
        if not (self._class_indices and pa.types.is_integer(item_type)):
            return pa.array([item]).cast(item_type)[0].as_py()
        with suppress(KeyError):
            return self._class_indices[normalize_label(str(item))]
        raise UserError(f"The column '{self.edit.title}' holds class indices, and its class names lack {item!r}.")

    def create_array(self, lines: range, stored: pa.Array | None) -> pa.Array:
        values = [None] * len(lines) if stored is None else list(map(self._convert_stored, stored.to_pylist()))
        for index, line in enumerate(lines):
            if line in self.edit.cells:
                values[index] = self._values[self.edit.cells[line]]
        return pa.array(values, self.type)


def _convert_to_text(value: object) -> object:
    if isinstance(value, list):
        return list(map(_convert_to_text, value))
    return str(format_cell(value)) or None


def write_parquet_copy(paths: Sequence[Path], table: Table, edits: Sequence[ColumnEdit], path: Path) -> None:
    """Write the rows of all `paths` to one file. If their names give the splits, it has those in a column."""
    with ExitStack() as stack:
        files = [stack.enter_context(pyarrow.parquet.ParquetFile(source)) for source in paths]
        ordered_edits = [edit for edit in edits if not edit.is_new] + list_insertions(edits)[::-1]
        converters = [_ColumnConverter(edit, files[0]) for edit in ordered_edits]
        writer = None
        first_line = 1
        for file, split_name in zip(files, list_split_names(paths), strict=True):
            for batch in file.iter_batches(_BATCH_ROW_COUNT):
                if len(table.header) > batch.num_columns:
                    batch = batch.append_column(SPLIT_TITLE, pa.array([split_name] * len(batch)))
                if batch.schema.names != table.header:
                    batch = batch.select(table.header)
                batch = _edit_batch(batch, converters, range(first_line, first_line + len(batch)))
                first_line += len(batch)
                if writer is None:
                    schema = batch.schema.with_metadata(files[0].schema_arrow.metadata or {})
                    writer = stack.enter_context(pyarrow.parquet.ParquetWriter(path, schema))
                writer.write_batch(batch.cast(writer.schema))


def _edit_batch(batch: pa.RecordBatch, converters: Sequence[_ColumnConverter], lines: range) -> pa.RecordBatch:
    for converter in converters:
        edit = converter.edit
        if edit.is_new:
            batch = batch.add_column(edit.column_index + 1, edit.title, converter.create_array(lines, None))
        else:
            batch = batch.set_column(
                edit.column_index, edit.title, converter.create_array(lines, batch.column(edit.column_index))
            )
    return batch
