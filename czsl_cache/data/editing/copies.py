"""Choosing the format of a table's copy, and writing it."""

from collections.abc import Sequence
from pathlib import Path

from ...errors import UserError, format_parameter
from ...storage.outputs import require_distinct_output
from ...storage.tables import write_csv
from ..readers.formats import detect_format, list_parquet_files
from ..readers.table import Table
from .edits import Cell, ColumnEdit, list_insertions
from .text_file import write_text_copy

_BINARY_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".xlsb", ".ods", ".parquet", ".toml")


def get_table_format(table: Table) -> str:
    """Return `csv`, `workbook`, `parquet` or, for a table that is derived from a directory, `none`."""
    if table.path.is_file():
        return detect_format(table.path)
    return "parquet" if table.is_parquet else "none"


def list_table_files(table: Table) -> list[Path]:
    if table.is_parquet:
        return list_parquet_files(table.path)
    return [table.path] if table.path.is_file() else []


def check_copy_path(table: Table, out: Path) -> None:
    """Raise `UserError` unless `out` can be a copy of `table` in its own format. One without a file becomes a CSV."""
    table_format = get_table_format(table)
    require_distinct_output(out, list_table_files(table))
    suffix = out.suffix.lower()
    if table_format == "workbook":
        from .workbook import require_xlsx

        require_xlsx(table.path)
        expected = ".xlsm" if table.path.suffix.lower() == ".xlsm" else ".xlsx"
    elif table_format == "parquet":
        expected = ".parquet"
    else:
        expected = ".csv" if suffix in _BINARY_SUFFIXES or table_format == "none" else suffix
    if suffix != expected:
        raise UserError(
            f"The copy has the format of {table.path}, so {format_parameter('out')} must end in {expected}."
        )


def write_table_copy(table: Table, edits: Sequence[ColumnEdit], path: Path, suffix: str) -> None:
    """Write the edited `table` to `path`, which will get the name that ends in `suffix`. `table` has all columns."""
    table_format = get_table_format(table)
    if table_format == "csv":
        write_text_copy(table, edits, path, is_compressed=suffix.lower() == ".gz")
    elif table_format == "none" or suffix.lower() == ".csv":
        _write_cells(table, edits, path)
    elif table_format == "workbook":
        from .workbook import write_workbook_copy

        write_workbook_copy(table, edits, path)
    else:
        from .parquet_file import write_parquet_copy

        write_parquet_copy(list_parquet_files(table.path), table, edits, path)


def _write_cells(table: Table, edits: Sequence[ColumnEdit], path: Path) -> None:
    """Write the header and the rows, as they were read, to a CSV file."""
    header = list(table.header)
    rows: list[list[Cell]] = [list(row) for row in table.rows]
    for edit in edits:
        if not edit.is_new:
            for line, row in zip(table.lines, rows, strict=True):
                row[edit.column_index] = edit.cells.get(line, row[edit.column_index])
    for edit in reversed(list_insertions(edits)):
        header.insert(edit.column_index + 1, edit.title)
        for line, row in zip(table.lines, rows, strict=True):
            row.insert(edit.column_index + 1, edit.cells.get(line, ""))
    write_csv(path, [header, *rows])
