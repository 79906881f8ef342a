"""Editing an xlsx workbook part by part.

A library that loads and saves a workbook drops what it does not model, such as charts and the stored results of
formulas. Here a part that cannot refer to the edited sheet is copied byte for byte.
"""

import posixpath
import re
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from lxml import etree

from ...errors import UserError
from ..readers.table import Table
from . import workbook_parts
from .edits import ColumnEdit, list_insertions
from .references import ColumnShift
from .sheet_rows import RowEditor
from .workbook_parts import Element, find_elements

WORKBOOK_PART = "xl/workbook.xml"
_ROWS_START = re.compile(r"<(?:\w+:)?sheetData\b[^>]*(?<!/)>")
_FORMULA_START = re.compile(rb"<(?:\w+:)?(?:f|formula\d?|hyperlink)[\s>]")
_ROWS_END = re.compile(r"</(?:\w+:)?sheetData>")
_REFERRING_PARTS = re.compile(r"xl/(workbook|(charts/chart|tables/|pivotCache/pivotCacheDefinition)[^/]*)\.xml")
_ANCHORED_TYPES = ("table", "comments", "threadedComment", "drawing", "vmlDrawing", "pivotTable")
_PACKAGE_PARTS = ("[Content_Types].xml", "xl/_rels/workbook.xml.rels")
_CALCULATION_CHAIN_PART = "xl/calcChain.xml"


def require_xlsx(path: Path) -> None:
    """Raise `UserError` for a workbook in another format, which can only be read."""
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            if WORKBOOK_PART in archive.namelist():
                return
    raise UserError(f"{path} is not an xlsx workbook, so it cannot be copied. Save it as .xlsx, and describe that.")


def _parse_part(content: bytes) -> Element:
    # Excel's VML parts are not always well-formed.
    return etree.fromstring(content, etree.XMLParser(resolve_entities=False, recover=True))


def _format_part(root: Element) -> bytes:
    return etree.tostring(root, encoding="UTF-8", xml_declaration=True, standalone=True)


def _read_relationships(archive: zipfile.ZipFile, part: str) -> dict[str, tuple[str, str]]:
    """Return the type and the name of each part that `part` refers to, by id."""
    directory, name = posixpath.split(part)
    listing = f"{directory}/_rels/{name}.rels"
    if listing not in archive.namelist():
        return {}
    relationships = {}
    for element in find_elements(_parse_part(archive.read(listing)), "Relationship"):
        target = posixpath.normpath(posixpath.join(directory, element.get("Target", ""))).lstrip("/")
        relationships[element.get("Id", "")] = posixpath.basename(element.get("Type", "")), target
    return relationships


def _list_worksheets(archive: zipfile.ZipFile) -> dict[str, str]:
    """Return each worksheet's part, by the sheet's name."""
    relationships = _read_relationships(archive, WORKBOOK_PART)
    parts = {}
    for element in find_elements(_parse_part(archive.read(WORKBOOK_PART)), "sheet"):
        sheet_id = next((value for name, value in element.items() if name.endswith("}id")), "")
        part_type, part = relationships.get(sheet_id, ("", ""))
        if part_type == "worksheet":
            parts[element.get("name", "")] = part
    return parts


class _WorkbookEditor:
    def __init__(self, archive: zipfile.ZipFile, table: Table, edits: Sequence[ColumnEdit]) -> None:
        self._edits = edits
        self._header_number = table.header_line
        self._worksheets = _list_worksheets(archive)
        sheet_name = table.sheet or next(iter(self._worksheets))
        self._sheet_part = self._worksheets[sheet_name]
        relationships = _read_relationships(archive, self._sheet_part).values()
        self._anchored_parts = {part for part_type, part in relationships if part_type in _ANCHORED_TYPES}
        insertions = list_insertions(edits)
        self._titles = [edit.title for edit in insertions]
        self._shift = ColumnShift(sheet_name, [edit.column_index for edit in insertions])
        for element in find_elements(_parse_part(archive.read(WORKBOOK_PART)), "definedName"):
            self._shift.add_name(element.get("name", ""), element.text or "", is_on_sheet=False)
        for root in (_parse_part(archive.read(part)) for part_type, part in relationships if part_type == "table"):
            self._shift.add_name(root.get("displayName", ""), root.get("ref", ""), is_on_sheet=True)

    def edit_part(self, name: str, content: bytes) -> Iterator[bytes]:
        """Yield the new content of the part `name`."""
        is_anchored = name in self._anchored_parts
        if name == self._sheet_part:
            yield from self._edit_worksheet(content.decode(), is_edited_sheet=True)
        elif name in self._worksheets.values() and _FORMULA_START.search(content):
            yield from self._edit_worksheet(content.decode(), is_edited_sheet=False)
        elif is_anchored or name in _PACKAGE_PARTS or _REFERRING_PARTS.fullmatch(name):
            root = _parse_part(content)
            workbook_parts.request_recalculation(root)
            workbook_parts.move_formulas(root, self._shift, is_anchored)
            if is_anchored:
                workbook_parts.move_addresses(root, self._shift, self._header_number, self._titles)
            yield _format_part(root)
        else:
            yield content

    def _edit_worksheet(self, text: str, is_edited_sheet: bool) -> Iterator[bytes]:
        start_tag = _ROWS_START.search(text)
        end_tag = _ROWS_END.search(text)
        if not (start_tag and end_tag):
            yield text.encode()
            return

        marker = "<!--rows-->"
        root = _parse_part((text[: start_tag.end()] + marker + text[end_tag.start() :]).encode())
        editor = RowEditor(self._shift, is_edited_sheet)
        workbook_parts.move_formulas(root, self._shift, is_edited_sheet)
        if is_edited_sheet:
            editor.add_edits(self._edits, self._header_number, workbook_parts.find_merged_tops(root))
            workbook_parts.move_addresses(root, self._shift, self._header_number, self._titles)
            workbook_parts.move_column_formats(root, self._shift, self._titles)

        head, _, tail = _format_part(root).partition(marker.encode())
        yield head
        yield from map(str.encode, editor.iterate_rows(text, start_tag.end(), end_tag.start()))
        yield tail


def write_workbook_copy(table: Table, edits: Sequence[ColumnEdit], path: Path) -> None:
    with zipfile.ZipFile(table.path) as archive, zipfile.ZipFile(path, "w") as output:
        editor = _WorkbookEditor(archive, table, edits)
        for entry in archive.infolist():
            if entry.filename != _CALCULATION_CHAIN_PART:
                content = b"".join(editor.edit_part(entry.filename, archive.read(entry)))
                output.writestr(zipfile.ZipInfo(entry.filename, entry.date_time), content, zipfile.ZIP_DEFLATED)
