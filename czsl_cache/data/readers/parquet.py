"""Reading one or several Parquet files as a table, with the conventions of Hugging Face's data sets."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute
import pyarrow.parquet

from ...errors import UserError
from ...images.embedded import EmbeddedImage
from ...storage.atomic import format_size
from ..dataset import SPLITS, TRAIN, UNSPLIT
from .cells import EmbeddedCell, format_cell
from .table import MAX_BYTES, MissingHeaderError, Table, parse_split

SPLIT_TITLE = "split"
_SAMPLE_SIZE = 16


def read_parquet_files(paths: Sequence[Path], required: Sequence[str], optional: Sequence[str] | None) -> Table:
    """Return the rows of all `paths`. If they are named after splits and have no such column, one is added."""
    tables = []
    for path, split_name in zip(paths, list_split_names(paths), strict=True):
        try:
            tables.append(_read_file(path, required, optional, split_name))
        except (pa.ArrowException, OSError) as error:
            raise UserError(f"{path} is damaged or not a Parquet file ({error}).") from error

    header = tables[0].header
    rows = []
    for table in tables:
        if sorted(table.header) != sorted(header):
            raise UserError(f"{table.path} has other columns than {paths[0]}. Name only the files of one data set.")
        indices = [table.header.index(title) for title in header]
        rows += table.rows if table.header == header else [[row[index] for index in indices] for row in table.rows]
    return Table(paths[0], header, list(range(1, len(rows) + 1)), rows, None, is_parquet=True)


def list_split_names(paths: Sequence[Path]) -> list[str | None]:
    """Return the split that each file is named after, or None for all unless their names give the splits."""
    splits = [_parse_file_split(path) for path in paths]
    has_split_names = len(set(splits)) > 1 and TRAIN in splits and UNSPLIT not in splits
    return [SPLITS[split] if has_split_names else None for split in splits]


def _parse_file_split(path: Path) -> int:
    """Return the split in a name such as `train-00000-of-00002.parquet` or `train/0000.parquet`, or UNSPLIT."""
    splits = [parse_split(word) for word in (*re.split(r"[\W\d_]+", path.stem), path.parent.name)]
    return next((split for split in splits if split != UNSPLIT), UNSPLIT)


def _read_file(path: Path, required: Sequence[str], optional: Sequence[str] | None, split_name: str | None) -> Table:
    with path.open("rb") as stream:
        file = pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
        table = Table(path, list(file.schema_arrow.names), [], [], None)
        stored_count = len(table.header)
        if split_name and not table.has_columns(["set"]):
            table.header.append(SPLIT_TITLE)
        if not table.has_columns(required):
            raise MissingHeaderError(f"{path} does not have the columns {', '.join(required)}.")

        required_indices = set(map(table.require_column, required))
        indices = table.select_columns(required, optional)
        columns = []
        for index in indices:
            if index < stored_count:
                columns.append(_read_column(path, file, index, is_required=index in required_indices))
            else:
                columns.append([split_name or ""] * file.metadata.num_rows)
    rows = list(map(list, zip(*columns, strict=True)))
    return Table(path, [table.header[index] for index in indices], [], rows, None)


def _read_column(path: Path, file: pyarrow.parquet.ParquetFile, index: int, is_required: bool) -> list[str]:
    """Return a column's cells. One that cannot be text is blank or, if it `is_required`, an error."""
    field = file.schema_arrow.field(index)
    try:
        if _holds_images(file, field):
            return _list_images(path, file, field)
        return _read_text_column(file, field)
    except (ValueError, OverflowError, pa.ArrowNotImplementedError) as error:
        if is_required:
            raise UserError(f"The column '{field.name}' of {path} cannot be read as text: {error}.") from error
        return [""] * file.metadata.num_rows


def _is_binary(data_type: pa.DataType) -> bool:
    return bool(pa.types.is_binary(data_type) or pa.types.is_large_binary(data_type))


def _holds_images(file: pyarrow.parquet.ParquetFile, field: pa.Field) -> bool:
    """Return whether `field` is a struct with `bytes`, or has bytes that are not text."""
    if pa.types.is_struct(field.type):
        return bool(field.type.get_field_index("bytes") >= 0 and _is_binary(field.type.field("bytes").type))
    if not _is_binary(field.type) or not file.metadata.num_rows:
        return False
    with suppress(pa.ArrowInvalid):
        next(file.iter_batches(_SAMPLE_SIZE, columns=[field.name])).column(0).cast(pa.large_string())
        return False
    return True


def _list_images(path: Path, file: pyarrow.parquet.ParquetFile, field: pa.Field) -> list[str]:
    """Return an `EmbeddedCell` for each row or, if the file has only the images' paths, those."""
    row_count = file.metadata.num_rows
    names = [""] * row_count
    if pa.types.is_struct(field.type) and field.type.get_field_index("path") >= 0:
        paths = file.read([f"{field.name}.path"]).column(0)
        names = list(map(format_cell, pyarrow.compute.struct_field(paths, "path").to_pylist()))
        chunks = _list_chunks(file, f"{field.name}.bytes")
        if sum(chunk.statistics.null_count if chunk.statistics else 0 for chunk in chunks) == row_count:
            return names
    location = str(path.resolve())
    return [EmbeddedCell.create(name, EmbeddedImage(location, field.name, row)) for row, name in enumerate(names)]


def _list_chunks(file: pyarrow.parquet.ParquetFile, name: str) -> list[Any]:
    """Return the metadata of the column or nested field `name` in each row group."""
    metadata = file.metadata
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    chunks = (group.column(index) for group in groups for index in range(group.num_columns))
    return [chunk for chunk in chunks if f"{chunk.path_in_schema}.".startswith(f"{name}.")]


def _read_text_column(file: pyarrow.parquet.ParquetFile, field: pa.Field) -> list[str]:
    is_list = hasattr(field.type, "value_field") and not pa.types.is_map(field.type)
    item_type = field.type.value_type if is_list else field.type
    if pa.types.is_nested(item_type):
        raise ValueError(f"it is nested ({field.type})")
    if sum(chunk.total_uncompressed_size for chunk in _list_chunks(file, field.name)) > MAX_BYTES:
        raise ValueError(f"it is over the limit of {format_size(MAX_BYTES)}")

    table = file.read([field.name])  # A name with a dot may also select the field of a struct.
    values = table.column(table.schema.get_all_field_indices(field.name)[0])
    if pa.types.is_float32(field.type):  # Direct widening would turn 7152.3 into 7152.2998046875.
        values = values.cast(pa.string()).cast(pa.float64())

    cells = values.to_pylist()
    class_names = find_class_names(file, field.name)
    if class_names and pa.types.is_integer(item_type):
        cells = [_get_class_name(cell, class_names) for cell in cells]
    return list(map(format_cell, cells))


def find_class_names(file: pyarrow.parquet.ParquetFile, name: str) -> list[str]:
    """Return the names of a `ClassLabel` column or of a list of them, or none for any other column."""
    with suppress(KeyError, TypeError, IndexError, ValueError):
        feature = json.loads(file.schema_arrow.metadata[b"huggingface"])["info"]["features"][name]
        if isinstance(feature, list):
            feature = feature[0]
        return list(map(str, feature.get("feature", feature)["names"]))
    return []


def _get_class_name(cell: int | list[int] | None, class_names: list[str]) -> object:
    """A negative index is unknown."""
    if isinstance(cell, list):
        return [_get_class_name(item, class_names) for item in cell]
    if cell is None or cell < 0:
        return None
    if cell >= len(class_names):
        raise ValueError(f"it has the index {cell}, but only {len(class_names)} class names")
    return class_names[cell]
