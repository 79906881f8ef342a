"""Image files that are cells of a Parquet file. `FILE#COLUMN#ROW` names one, as a path names a file."""

import os
import re
import threading
from collections import OrderedDict
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

_NAME = re.compile(r"(.+)#([^#]+)#(\d+)", re.ASCII)
_BATCH_SIZE = 16
_READ_BUFFER_BYTES = 1 << 20
_MAX_RETAINED_BYTES = 128 << 20
"""Of the batches that were read last, since threads request the rows only nearly in order."""

_lock = threading.Lock()


class EmbeddedImage(NamedTuple):
    file: str
    column: str
    row: int

    @classmethod
    def parse(cls, name: str) -> "EmbeddedImage | None":
        match = _NAME.fullmatch(name) if "#" in name else None
        return cls(match[1], match[2], int(match[3])) if match else None

    def __str__(self) -> str:
        return f"{self.file}#{self.column}#{self.row}"

    def read_bytes(self) -> bytes | None:
        """Return the cell's content, or None if it has none. Raise `ValueError` if the file is not valid."""
        status = os.stat(self.file)
        with _lock:
            return _open_column(self.file, self.column, status.st_mtime_ns, status.st_ctime_ns).read_cell(self.row)


class _ColumnCursor:
    """Streams a column of images, so that memory does not depend on the size of a row group."""

    def __init__(self, path: str, column: str) -> None:
        import pyarrow as pa
        import pyarrow.parquet

        self._file = pyarrow.parquet.ParquetFile(path, buffer_size=_READ_BUFFER_BYTES, pre_buffer=False)
        schema = self._file.schema_arrow
        if column not in schema.names:
            raise ValueError(f"{path} has no column '{column}'")
        self._column = column
        self._is_struct = pa.types.is_struct(schema.field(column).type)

        metadata = self._file.metadata
        self._group_starts = np.cumsum([0, *(metadata.row_group(i).num_rows for i in range(metadata.num_row_groups))])
        self._batches: Iterator[Any] = iter(())
        self._next_row = 0
        self._end_row = 0
        """The end of the row group that `_batches` reads."""
        self._retained: OrderedDict[int, bytes | None] = OrderedDict()
        self._retained_bytes = 0

    def read_cell(self, row: int) -> bytes | None:
        if row >= self._group_starts[-1]:
            return None
        if row not in self._retained and not self._next_row <= row < self._end_row:
            self._start_group(int(np.searchsorted(self._group_starts, row, side="right")) - 1)
        while row not in self._retained:
            self._read_batch()
        return self._retained[row]

    def _start_group(self, index: int) -> None:
        self._batches = self._file.iter_batches(_BATCH_SIZE, [index], [self._column], use_threads=False)
        self._next_row = int(self._group_starts[index])
        self._end_row = int(self._group_starts[index + 1])

    def _read_batch(self) -> None:
        while self._retained_bytes > _MAX_RETAINED_BYTES:
            _, content = self._retained.popitem(last=False)
            self._retained_bytes -= len(content or b"")

        end_row = self._end_row
        self._end_row = 0  # If the read fails, the next one starts the row group again.
        for cell in next(self._batches).column(0).to_pylist():
            content = cell.get("bytes") if cell and self._is_struct else cell
            if self._next_row not in self._retained:
                self._retained[self._next_row] = content
                self._retained_bytes += len(content or b"")
            self._next_row += 1
        self._end_row = end_row


@lru_cache(maxsize=2)
def _open_column(path: str, column: str, modification_time: int, change_time: int) -> _ColumnCursor:
    """The times only complete the key, so that a replaced file is opened again."""
    return _ColumnCursor(path, column)


def stat_image(path: str) -> os.stat_result:
    """Return the status of an image's file, or of the Parquet file that holds it."""
    embedded = EmbeddedImage.parse(path)
    return os.stat(embedded.file if embedded and not os.path.exists(path) else path)
