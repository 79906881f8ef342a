"""Read a CSV file, a workbook or Parquet files as a table of text cells."""

import glob
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...errors import UserError, create_unknown_name_error, format_parameter
from ...images.files import walk_files
from .cells import format_cell
from .table import (
    MAX_HEADER_ROW,
    SAVE_HINT,
    MissingHeaderError,
    Table,
    check_table_file,
    guess_titles,
    read_table,
)

if TYPE_CHECKING:
    from python_calamine import CalamineSheet, CalamineWorkbook

_FORMATS_BY_SIGNATURE = {b"PK\x03\x04": "workbook", b"\xd0\xcf\x11\xe0": "workbook", b"PAR1": "parquet"}
_HEADER_SEARCH_ROW_COUNT = 20 * MAX_HEADER_ROW
"""The rows of a sheet that are read to find its first `MAX_HEADER_ROW` non-empty rows."""


def detect_format(path: Path) -> str:
    """Return `workbook`, `parquet` or `csv`, from the content of a file and not from its suffix."""
    if not path.is_file():
        raise UserError(f"There is no file {path}.")
    with path.open("rb") as file:
        return _FORMATS_BY_SIGNATURE.get(file.read(4), "csv")


def list_parquet_files(path: Path) -> list[Path]:
    """Return the Parquet files that `path` names, as a file, a directory or a pattern with `*`."""
    if path.is_dir():
        candidates = [path / name for name in walk_files(path, is_exhaustive=False) if name.endswith(".parquet")]
    elif path.exists():
        candidates = [path]
    else:
        pattern = glob.escape(str(path)).replace("[*]", "*")
        candidates = [Path(name) for name in glob.glob(pattern, recursive=True)]
    return sorted(
        candidate for candidate in candidates if candidate.is_file() and detect_format(candidate) == "parquet"
    )


def read_any_table(
    path: Path,
    required: Sequence[str] = (),
    encoding: str | None = None,
    sheet: str | None = None,
    optional: Sequence[str] | None = None,
) -> Table:
    """Return the table whose header has the `required` columns or, without any, the most plausible header.

    With `optional`, columns that are neither required nor optional may be omitted.

    Raises:
        MissingHeaderError: No row has the `required` columns.
    """
    if parquet_paths := list_parquet_files(path):
        from .parquet import read_parquet_files

        table = replace(read_parquet_files(parquet_paths, required, optional), path=path)
    elif detect_format(path) == "workbook":
        check_table_file(path)
        table = _read_workbook(path, required, sheet, optional)
    else:
        return read_table(path, required, encoding)
    if not table.rows:
        raise UserError(f"{path} has no rows under its header.")
    return table


def _read_workbook(
    path: Path, required: Sequence[str], sheet_name: str | None, optional: Sequence[str] | None
) -> Table:
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        with path.open("rb") as file, CalamineWorkbook.from_filelike(file) as workbook:
            names = _select_sheet_names(workbook, sheet_name)
            if sheet_name and not names:
                raise create_unknown_name_error(f"sheet of {path}:", sheet_name, workbook.sheet_names)
            sheets = [_load_sheet(workbook, name) for name in names]
            has_several = len(workbook.sheet_names) > 1
    except (CalamineError, OSError) as error:
        raise UserError(f"{path} is damaged, encrypted or not a workbook ({error}). {SAVE_HINT}") from error

    sheet, header_index, header = _select_sheet(path, sheets, required)
    table = Table(path, header, [], [], None, sheet.name if has_several else None, header_index + 1)
    indices = table.select_columns(required, optional)
    table = replace(table, header=[header[index] for index in indices])

    format_value = lru_cache(4096, typed=True)(format_cell)  # Repeated labels also share their memory.
    first_index = header_index + 1
    for line, values in enumerate(_read_sheet_rows(sheet, first_index), start=first_index + 1):
        row = [format_value(values[index]) for index in indices]
        if any(row) and row != table.header:
            table.lines.append(line)
            table.rows.append(row)
    return table


def _select_sheet_names(workbook: "CalamineWorkbook", sheet_name: str | None) -> list[str]:
    """Return the worksheets named `sheet_name` in any letter case or, without it, the visible ones."""
    from python_calamine import SheetTypeEnum, SheetVisibleEnum

    worksheets = [sheet for sheet in workbook.sheets_metadata if sheet.typ == SheetTypeEnum.WorkSheet]
    if sheet_name:
        return [sheet.name for sheet in worksheets if sheet.name.casefold() == sheet_name.casefold()]
    return [sheet.name for sheet in worksheets if sheet.visible == SheetVisibleEnum.Visible]


def _select_sheet(
    path: Path, sheets: Sequence["CalamineSheet"], required: Sequence[str]
) -> tuple["CalamineSheet", int, list[str]]:
    """Return the largest sheet that has a header, with the header's row index and cells."""
    matches = []
    for sheet in sorted(sheets, key=lambda sheet: -sheet.height * sheet.width):
        leading_rows = _read_leading_rows(sheet)
        titles = required or guess_titles([list(leading_rows.values())])
        for index, header in leading_rows.items():
            if titles and Table(path, header, [], [], None).has_columns(titles):
                matches.append((sheet, index, header))
                break

    if not matches:
        raise MissingHeaderError(f"No sheet of {path} has a header row with the columns {', '.join(required)}.")
    if required and len(matches) > 1:
        names = ", ".join(repr(sheet.name) for sheet, _, _ in matches)
        raise UserError(
            f"Several sheets of {path} have these columns: {names}. "
            f"Choose one with {format_parameter('sheet')} of `data init`, or with the key `sheet` of its output."
        )
    return matches[0]


def _read_leading_rows(sheet: "CalamineSheet") -> dict[int, list[str]]:
    """Return the first `MAX_HEADER_ROW` non-empty rows, by index."""
    rows = {}
    for index, values in enumerate(sheet.to_python(skip_empty_area=False, nrows=_HEADER_SEARCH_ROW_COUNT)):
        row = [format_cell(value) for value in values]
        if any(row):
            rows[index] = row
        if len(rows) == MAX_HEADER_ROW:
            break
    return rows


def _load_sheet(workbook: "CalamineWorkbook", name: str) -> "CalamineSheet":
    from python_calamine import MergedCellsNotSupported

    try:
        return workbook.get_sheet_by_name(name, load_merged_cells=True)
    except MergedCellsNotSupported:  # An OpenDocument file.
        return workbook.get_sheet_by_name(name, load_merged_cells=False)


def _read_sheet_rows(sheet: "CalamineSheet", start: int) -> list[list[Any]]:
    """Return the rows from index `start`. A cell that is merged over several rows has its value in each."""
    from python_calamine import MergedCellsNotSupported

    rows = sheet.to_python(skip_empty_area=False)
    with suppress(MergedCellsNotSupported):
        for (top, left), (bottom, _) in sheet.merged_cell_ranges:
            if top >= start and left < len(rows[0]):
                for row in rows[top + 1 : bottom + 1]:
                    row[left] = rows[top][left]
    return rows[start:]
