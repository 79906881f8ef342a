"""Moving what a workbook attaches to columns: widths, filters, rules, tables, comments, drawings and names."""

import copy
from collections.abc import Iterator, Sequence

from lxml import etree
from openpyxl.utils import range_boundaries

from .references import ColumnShift, format_column
from .sheet_rows import escape_text

Element = etree._Element
_FORMULA_TAGS = ("f", "formula", "formula1", "formula2", "definedName", "calculatedColumnFormula", "totalsRowFormula")
_RANGE_ATTRIBUTES = ("ref", "sqref", "activeCell", "topLeftCell")
_MIN_COLUMN_WIDTH = 12


def find_elements(root: Element, *names: str) -> Iterator[Element]:
    """Return an iterator over the elements with one of these local names, in any namespace."""
    return iter(list(root.iter(*(f"{{*}}{name}" for name in names))))


def _get_bounds(reference: str) -> tuple[int, int, int, int]:
    """Return the first column index, the first row number, the last column index and the last row number."""
    left, top, right, bottom = range_boundaries(reference)
    return (left or 1) - 1, top or 1, (right or 16384) - 1, bottom or 0


def find_merged_tops(sheet: Element) -> dict[tuple[int, int], int]:
    """Return the first row of each cell that is merged over several rows, by row number and column index."""
    tops: dict[tuple[int, int], int] = {}
    for element in find_elements(sheet, "mergeCell"):
        left, top, _, bottom = _get_bounds(element.get("ref", ""))
        tops |= {(number, left): top for number in range(top + 1, bottom + 1)}
    return tops


def move_formulas(root: Element, shift: ColumnShift, is_on_sheet: bool) -> None:
    """Move the references to the edited sheet, which any part may have."""
    for element in find_elements(root, *_FORMULA_TAGS):
        if element.text:
            element.text = shift.move_formula(element.text, is_on_sheet)
    for element in find_elements(root, "hyperlink"):
        if location := element.get("location"):
            element.set("location", shift.move_formula(location, is_on_sheet))
    for element in find_elements(root, "worksheetSource"):
        if element.get("sheet") == shift.sheet_name and (reference := element.get("ref")):
            element.set("ref", shift.move_ranges(reference))


def move_addresses(root: Element, shift: ColumnShift, header_number: int, titles: Sequence[str]) -> None:
    """Move the addresses in the edited sheet, or in one of its parts. `titles` are those of the new columns."""
    # A table or a filter that ends with the column before a new one grows, so that sorting keeps each row together.
    grown_ranges = {}
    for element in find_elements(root, "table", "autoFilter"):
        if reference := element.get("ref"):
            left, top, right, bottom = _get_bounds(reference)
            if top == header_number:
                last_index = shift.move_index(right + 1) - 1
                grown_ranges[element] = (
                    f"{format_column(shift.move_index(left))}{top}:{format_column(last_index)}{bottom}"
                )
            _move_filter_columns(element, shift, left)
            _insert_table_columns(element, shift, left, right if top == header_number else right - 1, titles)

    for element in root.iter("{*}*"):
        for name in _RANGE_ATTRIBUTES:
            if reference := element.get(name):
                element.set(name, shift.move_ranges(reference))
    for element, reference in grown_ranges.items():
        element.set("ref", reference)

    for element in find_elements(root, "sqref"):
        element.text = shift.move_ranges(element.text or "")
    for element in find_elements(root, "col", "Column"):  # The anchor of a drawing, or the cell of a comment's box.
        if element.text and element.text.strip().isdecimal():
            element.text = str(shift.move_index(int(element.text)))
    for element in find_elements(root, "pane"):
        if element.get("state", "").startswith("frozen") and (count := element.get("xSplit")):
            element.set("xSplit", str(shift.move_index(int(float(count)))))
    for element in find_elements(root, "dimension"):  # It is optional, and would omit an appended column.
        _remove_element(element)


def _remove_element(element: Element) -> None:
    parent = element.getparent()
    assert parent is not None
    parent.remove(element)


def _move_filter_columns(element: Element, shift: ColumnShift, left: int) -> None:
    for column in element.findall("{*}filterColumn"):
        index = left + int(column.get("colId", 0))
        column.set("colId", str(shift.move_index(index) - shift.move_index(left)))


def _insert_table_columns(element: Element, shift: ColumnShift, left: int, right: int, titles: Sequence[str]) -> None:
    """Give a table an entry for each new column that follows one of its columns from `left` to `right`."""
    columns = element.find("{*}tableColumns")
    if columns is None:
        return
    for index, new_index, title in zip(shift.indices, shift.new_indices, titles, strict=True):
        if left <= index <= right:
            new_id = max(int(column.get("id", 0)) for column in columns) + 1
            entry = columns.makeelement(columns[0].tag, {"id": str(new_id), "name": escape_text(title)})
            columns.insert(new_index - shift.move_index(left), entry)
    columns.set("count", str(len(columns)))


def move_column_formats(sheet: Element, shift: ColumnShift, titles: Sequence[str]) -> None:
    """Keep each column's width and style, and make each new column as wide as its title."""
    rows = next(find_elements(sheet, "sheetData"))
    namespace = str(rows.tag).removesuffix("sheetData")
    formats = []
    for group in find_elements(sheet, "cols"):
        _remove_element(group)
        for element in group:
            first = int(element.get("min", 1)) - 1
            last = int(element.get("max", 1)) - 1
            cuts = sorted({index for index in shift.indices if first <= index < last})
            for start, end in zip([first, *(cut + 1 for cut in cuts)], [*cuts, last], strict=True):
                piece = copy.copy(element)
                piece.set("min", str(shift.move_index(start) + 1))
                piece.set("max", str(shift.move_index(end) + 1))
                formats.append(piece)
    for index, title in zip(shift.new_indices, titles, strict=True):
        width = str(max(len(title) + 4, _MIN_COLUMN_WIDTH))
        attributes = {"min": str(index + 1), "max": str(index + 1), "width": width, "customWidth": "1"}
        formats.append(sheet.makeelement(f"{namespace}col", attributes))
    if formats:
        group = sheet.makeelement(f"{namespace}cols")
        group.extend(sorted(formats, key=lambda element: int(element.get("min", 1))))
        rows.addprevious(group)


def request_recalculation(root: Element) -> None:
    """Have a spreadsheet compute all formulas when it opens the file. Their stored order has the old addresses."""
    for element in find_elements(root, "calcPr"):
        element.set("fullCalcOnLoad", "1")
    for element in find_elements(root, "Relationship", "Override"):
        if element.get("Target", element.get("PartName", "")).endswith("calcChain.xml"):
            _remove_element(element)
