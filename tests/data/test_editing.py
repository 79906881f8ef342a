"""A table's copy differs only in its edited cells and its new columns."""

import csv
import gzip
import io
import json
import zipfile
from pathlib import Path

import openpyxl
import pyarrow as pa
import pyarrow.parquet
import pytest
import xlsxwriter
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from czsl_cache import UserError
from czsl_cache.data.editing.copies import check_copy_path, write_table_copy
from czsl_cache.data.editing.references import ColumnShift
from czsl_cache.data.readers.formats import read_any_table
from czsl_cache.data.sheet import create_column_edit


def write_copy(path, label="new", suffix=None):
    """Give the last row this `Type`, beside a new column of confidences. Return the copy's path."""
    table = read_any_table(path, ["id", "Type"])
    out = path.with_name("copy" + (suffix or path.suffix))
    check_copy_path(table, out)
    line = table.lines[-1]
    edits = [
        create_column_edit(table, "Type", {line: label}),
        create_column_edit(table, "Type confidence", {line: 0.5}, after="Type"),
    ]
    write_table_copy(table, edits, out, out.suffix)
    return out


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("delimiter, ending", [(",", "\r\n"), (";", "\n"), ("\t", "\r")])
def test_a_text_file_keeps_its_encoding_quotes_and_other_rows(tmp_path, encoding, delimiter, ending):
    def encode(text):
        return text.replace("|", delimiter).replace("\n", ending).encode(encoding)

    path = tmp_path / "table.csv"
    path.write_bytes(encode('Décembre\n\n"id"|Type|note\n007| "café" |"=a\n""b"" | c"\n|\xa0|\n1.50||-5'))
    assert write_copy(path, '=x"').read_bytes() == encode(
        'Décembre\n\n"id"|Type|Type confidence|note\n007| "café" ||"=a\n""b"" | c"\n|\xa0|\n1.50|"\'=x"""|0.5|-5'
    )


@given(st.lists(st.text('a ,"\n\r\x85;', max_size=6), min_size=1, max_size=5))
def test_any_cell_of_a_text_file_survives(tmp_path_factory, notes):
    path = tmp_path_factory.mktemp("text") / "table.csv"
    rows = [[f"{index}.jpg", note, "old", note] for index, note in enumerate(notes)]
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([["id", "before", "Type", "after"], *rows])
    expected = [[*row[:3], "", row[3]] for row in rows]
    expected[-1][2:4] = ["new", "0.5"]
    assert list(csv.reader(io.StringIO(write_copy(path).read_bytes().decode(), newline="")))[1:] == expected


def test_a_compressed_report_without_quoting(tmp_path):
    path = tmp_path / "report.txt.gz"
    path.write_bytes(gzip.compress(b'id\ttitle\tType\n1\t"Best\tboot\n2\tplain\n'))
    expected = b'id\ttitle\tType\tType confidence\n1\t"Best\tboot\t\n2\tplain\tnew\t0.5\n'
    assert gzip.decompress(write_copy(path).read_bytes()) == expected


def test_a_label_that_the_encoding_lacks_is_refused(tmp_path):
    path = tmp_path / "table.csv"
    path.write_bytes("id,Type\n1,café crème\n2,\n".encode("cp1252"))
    with pytest.raises(UserError, match="lacks '靴'"):
        write_copy(path, "靴")


@pytest.mark.parametrize(
    "formula, is_on_sheet, expected",
    [
        ("SUM(A1:$C$9)+LOG10(D2)+B:C+1:3", True, "SUM(A1:$D$9)+LOG10(E2)+B:D+1:3"),
        ('"C1"&Other!C1&Table1[[#This Row],[C1]]&C1', True, '"C1"&Other!C1&Table1[[#This Row],[C1]]&D1'),
        ("C1+'it''s C1'!C1:C2+'C1 b'!C1+[1]Other!C1", False, "C1+'it''s C1'!D1:D2+'C1 b'!C1+[1]Other!C1"),
        (
            'VLOOKUP(IF(A1,"a,b",1),$A:$D,3,0)+INDEX(C1:D9,2,2)',
            True,
            'VLOOKUP(IF(A1,"a,b",1),$A:$E,4,0)+INDEX(D1:E9,2,2)',
        ),
        ("INDEX(B1:D9,VLOOKUP(1,Other!A:D,3),2)", True, "INDEX(B1:E9,VLOOKUP(1,Other!A:D,3),3)"),
        ("C1:XFD1+Tax_C1+1E5+ZZZ1", True, "D1:XFD1+Tax_C1+1E5+ZZZ1"),
    ],
)
def test_references_move_as_in_a_spreadsheet(formula, is_on_sheet, expected):
    assert ColumnShift("It's C1", [1]).move_formula(formula, is_on_sheet) == expected


@pytest.fixture
def workbook_path(tmp_path):
    path = tmp_path / "table.xlsx"
    Image.new("RGB", (8, 8)).save(tmp_path / "logo.png")
    with xlsxwriter.Workbook(path) as workbook:
        summary = workbook.add_worksheet("Summary")
        summary.write_formula("A1", "=SUM('My data'!C3:C4)+C1", None, 30)
        summary.write_formula("A2", "=VLOOKUP(1,Table1[],3)+VLOOKUP(1,Everything,4)")
        workbook.define_name("Everything", "='My data'!$A:$D")
        chart = workbook.add_chart({"type": "bar"})
        chart.add_series({"values": "='My data'!$C$3:$C$4"})
        summary.insert_chart("D2", chart)
        workbook.add_worksheet("Plain").write("A1", "untouched")
        workbook.define_name("Prices", "='My data'!$C$3:$C$4")

        sheet = workbook.add_worksheet("My data")
        sheet.merge_range("A1:D1", "Title")
        columns = [{"header": title} for title in ("id", "Type", "Price", "Double")]
        columns[1]["header_format"] = workbook.add_format({"bold": True})
        sheet.add_table("A2:D4", {"columns": columns})
        sheet.write_row("A3", ["007", "boot", 10])
        sheet.write_row("A4", [1.5, None, 20], workbook.add_format({"italic": True}))
        sheet.write_formula("D3", "=C3*2", None, 20)
        sheet.set_column("B:C", 30)
        sheet.freeze_panes(2, 3)
        sheet.write_comment("C3", "a comment")
        sheet.write_url("D4", "https://example.com")
        sheet.data_validation("C3:C4", {"validate": "integer", "criteria": ">", "value": "=$D$3"})
        sheet.conditional_format("C3:C4", {"type": "formula", "criteria": "=C3>5", "format": workbook.add_format()})
        sheet.insert_image("F2", tmp_path / "logo.png")
    return path


def test_a_workbook_keeps_its_sheets_formats_and_references(workbook_path):
    out = write_copy(workbook_path, "=1+<_x0041_>")
    workbook = openpyxl.load_workbook(out)
    sheet = workbook["My data"]
    assert read_any_table(out, ["id"]).rows == [
        ["007", "boot", "", "10", "20"],
        ["1.5", "=1+<_x0041_>", "0.5", "20", "https://example.com"],
    ]
    assert sheet["B4"].data_type == "s" and sheet["B4"].font.i and sheet["D4"].font.i and sheet["C2"].font.b
    assert (sheet["E3"].value, workbook["Summary"]["A1"].value) == ("=D3*2", "=SUM('My data'!D3:D4)+C1")
    assert workbook["Summary"]["A2"].value == "=VLOOKUP(1,Table1[],4)+VLOOKUP(1,Everything,5)"
    assert workbook.defined_names["Prices"].value == "'My data'!$D$3:$D$4"
    assert (str(sheet.merged_cells), sheet.freeze_panes) == ("A1:E1", "E3")
    assert sheet.column_dimensions["D"].width == sheet.column_dimensions["B"].width > 30
    assert sheet["D3"].comment.text == "a comment" and sheet["E4"].hyperlink.target == "https://example.com"
    (validation,) = sheet.data_validations.dataValidation
    (rules,) = sheet.conditional_formatting
    assert (str(validation.sqref), validation.formula1) == ("D3:D4", "$E$3")
    assert (str(rules.sqref), rules.rules[0].formula) == ("D3:D4", ["D3>5"])
    (table,) = sheet.tables.values()
    assert (table.ref, table.autoFilter.ref) == ("A2:E4", "A2:E4")
    assert table.column_names == ["id", "Type", "Type confidence", "Price", "Double"]

    with zipfile.ZipFile(workbook_path) as original, zipfile.ZipFile(out) as copy:
        assert copy.namelist() == original.namelist()
        assert b"'My data'!$D$3:$D$4" in copy.read("xl/charts/chart1.xml")
        assert b"<xdr:col>6</xdr:col>" in copy.read("xl/drawings/drawing2.xml")
        for name in ("xl/styles.xml", "xl/worksheets/sheet2.xml", "xl/drawings/drawing1.xml", "xl/media/image1.png"):
            assert copy.read(name) == original.read(name)


def test_shared_formulas_merged_labels_and_a_filter_that_ends_at_the_label(tmp_path):
    workbook = openpyxl.Workbook()
    for row in (["id", "Type"], [1, None, "=A2"], [2, None, "=A3"]):
        workbook.active.append(row)
    workbook.active.merge_cells("B2:B3")
    workbook.active.auto_filter.ref = "A1:B3"
    workbook.save(tmp_path / "plain.xlsx")
    replacements = {b"<f>A2</f>": b'<f t="shared" si="0" ref="C2:C3">E2</f>', b"<f>A3</f>": b'<f t="shared" si="0"/>'}
    with zipfile.ZipFile(tmp_path / "plain.xlsx") as plain, zipfile.ZipFile(tmp_path / "table.xlsx", "w") as shared:
        for name in plain.namelist():
            content = plain.read(name)
            for old, new in replacements.items():
                content = content.replace(old, new)
            shared.writestr(name, content)

    sheet = openpyxl.load_workbook(write_copy(tmp_path / "table.xlsx")).active
    assert [sheet[address].value for address in ("B2", "D2", "D3")] == ["new", "=F2", "=F3"]
    assert sheet.auto_filter.ref == "A1:C3"


def test_a_copy_in_another_format_is_refused(workbook_path):
    with pytest.raises(UserError, match=r"must end in \.xlsx"):
        write_copy(workbook_path, suffix=".csv")


@pytest.mark.parametrize(
    "cells, label, expected",
    [
        (pa.array(["a", None]), "b", ["a", "b"]),
        (pa.array(["a", None]).dictionary_encode(), "b", ["a", "b"]),
        (pa.array([["a"], None]), "b;c", [["a"], ["b", "c"]]),
        (pa.array([7, None]), "8", [7, 8]),
        (pa.array([None, None]), "b", [None, "b"]),
        (pa.array([float("nan")] * 2), "b", [None, "b"]),
    ],
)
def test_a_parquet_column_keeps_its_type_if_that_holds_the_label(tmp_path, cells, label, expected):
    path = tmp_path / "table.parquet"
    pyarrow.parquet.write_table(pa.table({"id": [1, 2], "Type": cells, "other": [{"a": 1}, None]}), path)
    columns = pyarrow.parquet.read_table(write_copy(path, label)).to_pydict()
    assert columns == {"id": [1, 2], "Type": expected, "Type confidence": [None, 0.5], "other": [{"a": 1}, None]}


def test_parquet_files_with_class_indices_become_one_file_with_their_splits(tmp_path):
    metadata = {"huggingface": json.dumps({"info": {"features": {"Type": {"names": ["boot", "new"]}}}})}
    directory = Path(tmp_path, "hub")
    directory.mkdir()
    for name, cells in {"test": {"id": [1], "Type": [0]}, "train": {"Type": [-1], "id": [2]}}.items():
        pyarrow.parquet.write_table(pa.table(cells, metadata=metadata), directory / f"{name}.parquet")
    out = write_copy(directory, suffix=".parquet")
    assert pyarrow.parquet.read_table(out)["Type"].to_pylist() == [0, 1]
    assert read_any_table(out).rows == [["1", "boot", "", "test"], ["2", "new", "0.5", "train"]]
    with pytest.raises(UserError, match="class names lack 'hat'"):
        write_copy(directory, "hat", ".parquet")
