"""`czsl data init`, and reading the data sets that a `dataset.toml` describes."""

import csv
import gzip
import shlex
import shutil
from pathlib import Path

import openpyxl
import pyarrow as pa
import pyarrow.parquet
import pytest
from helpers import read_rows, write_rows

import czsl_cache
from czsl_cache import UserError
from czsl_cache.data.description import Description
from czsl_cache.data.loading import load_dataset
from czsl_cache.data.readers.cells import detect_separators, split_cell
from czsl_cache.images.files import scan_image_files
from czsl_cache.images.ids import ImageMatcher
from czsl_cache.text import NumberCell

HEADER = ["Photo ID", "Product", "Kind", "Colour", "Heel's height"]
ROWS = [
    ["7152.30", "7152", "Boots", "Black", "1in - 1 3/4in"],
    ["7152.4", "7152", "Boots", "Black/White", ""],
    ["00123", "123", "Sandals", "White", "N/A"],
    ["100627.72", "100627", "", "crème", "N/A"],
]
EXPECTED = [
    ("a/7152.30.jpg", ["Boots"], ["Black"], ["1in - 1 3/4in"]),
    ("a/b/7152.4.JPG", ["Boots"], ["Black", "White"], []),
    ("00123.png", ["Sandals"], ["White"], ["N/A"]),
    ("c/100627.72.jpg", [], ["crème"], ["N/A"]),
]
OPTIONS = (
    "--images", "photos", "--image-column", "photo id", "--obj-column", "KIND", "--attr-column", "Colour",
    "--attr-column", "Heel's height",
)  # fmt: skip


def create_files(root, names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(name)


def list_labels(data):
    dataset = load_dataset(data, Path())
    return [(name, *(column.get_labels(row) for column in dataset.columns)) for row, name in enumerate(dataset.images)]


def write_csv(name="table.csv", rows=ROWS, encoding="utf-8", delimiter=",", header=HEADER):
    with (gzip.open if name.endswith(".gz") else open)(name, "wt", encoding=encoding, newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows([header, *rows])
    return name


def convert_numbers(rows):
    return [[float(row[0]), int(row[1]), *(cell or None for cell in row[2:])] for row in rows]


def write_workbook(rows=ROWS, sheet_names=("Export",)):
    workbook = openpyxl.Workbook()
    workbook.active.append(["Notes"])
    for name in sheet_names:
        sheet = workbook.create_sheet(name)
        for row in [["Spring export"], [], HEADER, *convert_numbers(rows)]:
            sheet.append([None, *row])
    workbook.save("table.xlsx")
    return "table.xlsx"


def write_parquet():
    columns = dict(zip(HEADER, zip(*convert_numbers(ROWS), strict=True), strict=True))
    columns |= {"Colour": [cell.split("/") for cell in columns["Colour"]], "Bytes": [b"\xff"] * len(ROWS)}
    pyarrow.parquet.write_table(pa.table({name: list(cells) for name, cells in columns.items()}), "table.parquet")
    return "table.parquet"


WRITERS = {
    "csv": write_csv,
    "gzip": lambda: write_csv("table.csv.gz", delimiter="\t"),
    "saved from a spreadsheet": lambda: write_csv(
        rows=[[f"{float(row[0]):.15g}", *row[1:]] for row in ROWS], encoding="cp1252", delimiter=";"
    ),
    "saved from pandas": lambda: write_csv(
        rows=[[*row[:3], row[3].split("/"), row[4]] for row in convert_numbers(ROWS)]
    ),
    "repeated rows": lambda: write_csv(rows=ROWS * 2),
    "xlsx": write_workbook,
    "parquet": write_parquet,
}


@pytest.fixture
def photos(folders, tmp_path):
    create_files(tmp_path / "photos", [row[0] for row in EXPECTED] + [".cache/00123.png", "00123.txt"])
    return tmp_path / "photos"


@pytest.mark.parametrize("form", WRITERS)
def test_table_formats_give_the_same_labels(cli, photos, form):
    content = Path(name := WRITERS[form]()).read_bytes()
    result = cli.run_json("data", "init", name, *OPTIONS)
    assert list_labels("dataset.toml") == EXPECTED
    assert (result["images"], result["group_column"], result["problems"]) == (4, "Product", [])
    assert [(c["name"], c["blank"], c["multi_label"]) for c in result["columns"]] == [
        ("Kind", 1, False),
        ("Colour", 0, True),
        ("Heel's height", 1, False),
    ]
    assert Path(name).read_bytes() == content


@pytest.mark.parametrize("form", ["csv", "gzip", "xlsx", "parquet"])
def test_refused_table_prints_a_valid_command(cli, photos, monkeypatch, form):
    name = WRITERS[form]()
    Path(name).rename(name := f"our $(new) {name}")
    command = shlex.split(cli.get_refusal("data", "check", name).strip().splitlines()[-1])
    assert command[:4] == ["czsl", "data", "init", name]
    cli(*command[1:])
    assert [row[:3] for row in list_labels(".")] == [row[:3] for row in EXPECTED]


def test_labels_csv_with_blank_cells_prints_a_valid_command(cli, dataset_copy):
    rows = read_rows(dataset_copy / "labels.csv")
    write_rows(dataset_copy / "labels.csv", [rows[0] | {"attr": ""}, *rows[1:]])
    cli(*shlex.split(cli.get_refusal("data", "check", dataset_copy).strip().splitlines()[-1])[1:])
    result = cli.run_json("data", "check", dataset_copy)
    assert result["images"] == {"train": 48, "val": 24, "test": 24}
    assert [(column["name"], column["blank"]) for column in result["columns"]] == [("obj", 0), ("attr", 1)]


def test_a_described_directory_can_be_moved(cli, photos, tmp_path):
    Path("before").mkdir()
    for name in (write_workbook(), "photos"):
        shutil.move(name, "before")
    czsl_cache.init_data(
        "before/table.xlsx", image_column="Photo ID", obj_column="Kind", attr_columns=HEADER[3:],
        images="before/photos", out="before/dataset.toml",
    )  # fmt: skip
    assert list_labels(Path("before").rename("after")) == EXPECTED


def test_rows_and_images_without_a_match_are_reported_and_omitted(cli, photos):
    create_files(photos, ["8.1.jpg", "8.10.jpg", "x/9.jpg", "y/9.jpg"])
    extra_rows = [[id_, "1", "Hats", "Red", ""] for id_ in ("8.1", "9", "10", "123456789012345678")]
    result = cli.run_json("data", "init", write_workbook(ROWS + extra_rows), *OPTIONS)
    assert {problem["kind"]: problem["items"] for problem in result["problems"]} == {
        "ambiguous_numbers": ["row 8: 8.1 fits 8.1.jpg, 8.10.jpg"],
        "ambiguous_ids": ["row 9: 9 fits x/9.jpg, y/9.jpg"],
        "rows_without_image": ["row 10: 10"],
        "rounded_ids": ["row 11: 1.23456789012346e+17"],
        "images_without_row": ["8.1.jpg", "8.10.jpg", "x/9.jpg", "y/9.jpg"],
    }
    assert list_labels("dataset.toml") == EXPECTED


@pytest.mark.parametrize(
    "ids, expected",
    [
        (["red/1.jpg", "RED\\1", "blue/1.png", "green/1.jpg"], ["x/red/1.jpg", "x/red/1.jpg", "blue/1.jpg", ""]),
        (["1", "my photo", "my_photo.PNG", ""], ["blue/1.jpg x/red/1.jpg", "My Photo.jpg", "My Photo.jpg", ""]),
        (["2.png", "2"], ["2.png", "2.jpg 2.png"]),
        (["https://shop.example/a/My%20Photo.jpg?v=2", "C:\\export\\red\\1.jpg"], ["My Photo.jpg", "x/red/1.jpg"]),
        (["old/My Photo.jpg", "new/My Photo.jpg"], ["", ""]),
        (["5.1", "5.10", "7"], ["5.1.jpg", "5.10.jpg", ""]),
        (["5.1"], ["5.1.jpg"]),
        (["5.1", "5.1"], ["5.1.jpg 5.10.jpg"] * 2),
        ([NumberCell("5.1"), "5.10", NumberCell("7")], ["5.1.jpg", "5.10.jpg", "007.jpg"]),
    ],
)
def test_ids_match_a_path_name_or_stem(tmp_path, ids, expected):
    names = ["x/red/1.jpg", "blue/1.jpg", "My Photo.jpg", "2.jpg", "2.png", "5.1.jpg", "5.10.jpg", "007.jpg"]
    create_files(tmp_path, names)
    (tmp_path / "x/loop").symlink_to(tmp_path)
    assert (files := scan_image_files(tmp_path)) == sorted(names)
    assert list(map(" ".join, ImageMatcher(tmp_path, files).match_ids(ids))) == expected


def test_identical_files_are_not_ambiguous(tmp_path):
    create_files(tmp_path, ["a/1.jpg"])
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    assert ImageMatcher(tmp_path, scan_image_files(tmp_path)).match_ids(["1"]) == [["a/1.jpg"]]


@pytest.mark.parametrize(
    "cells, separators, last_values",
    [
        (["Black", "Black/White"], ["/"], ("Black", "White")),
        (["Black/Red", "Red/White", "White / Black"], ["/"], ("White", "Black")),
        (["Black", "Black/White", "n/a"], ["/"], ("n/a",)),
        (["1", "4in", "1in - 1 3/4in"], [], ("1in - 1 3/4in",)),
        (["Summer", "Fall/Winter", "Spring/Summer"], [], ("Spring/Summer",)),
        (["1", "5", "1,5"], [], ("1,5",)),
        (["Wool", "Silk", "Wool, Silk", "Leather (cow, calf)"], [","], ("Leather (cow, calf)",)),
        (["Boots, ankle", "Boots, knee"], [], ("Boots, knee",)),
        (["Hook &amp; Loop"], [], ("Hook &amp; Loop",)),
        (["a|b", "Hook/Loop; zip;ZIP;"], [";", "|"], ("Hook/Loop", "ZIP")),
        (["Red", "#N/A"], [], ()),
    ],
)
def test_separators_are_detected(cells, separators, last_values):
    assert detect_separators(cells) == separators
    assert split_cell(cells[-1], separators) == last_values


def test_a_cell_with_several_objects_is_blank_but_a_taxonomy_path_is_a_label():
    assert detect_separators(["Boots", "Hats", "Boots;Hats"], is_object=True) == [";"]
    assert detect_separators(["Shoes", "Shoes|Boots", "Shoes|Flats"], is_object=True) == []


def test_edited_keys_take_effect_and_are_not_overwritten(cli, photos):
    cli("data", "init", write_csv(encoding="mac_roman"), *OPTIONS, "--encoding", "mac_roman")
    text = Path("dataset.toml").read_text()
    Path("dataset.toml").write_text('blank_values = ["n/a"]\n' + text + "Colour = []")
    labels = list_labels("dataset.toml")
    assert (labels[1][2], labels[3][2:]) == (["Black/White"], (["crème"], []))
    problems = cli.run_json("data", "check", "dataset.toml", status=2)["problems"]
    assert [p["items"] for p in problems if p["kind"] == "unsplit_values"] == [["Colour: Black/White"]]
    assert "edited" in cli.get_refusal("data", "init", "table.csv", *OPTIONS)


@pytest.mark.parametrize("line", ['split = "compositional"', 'blank_values = ["N/A"]', 'group_column = "Product"'])
def test_a_key_that_is_appended_below_the_separators_is_refused(tmp_path, line):
    path = tmp_path / "dataset.toml"
    description = Description(table="a.csv", image_column="id", obj_column="Kind", attr_columns=["Pattern"])
    path.write_text(description.with_values(separators={"pattern": [";"], "Removed": []}).format_toml())
    assert Description.read(path).separators["pattern"] == [";"]
    path.write_text(path.read_text() + line)
    with pytest.raises(UserError, match=f"move `{line.split()[0]}` above the line"):
        Description.read(path)


def test_merged_cells_label_each_of_their_rows(cli, photos):
    workbook = openpyxl.load_workbook(write_workbook())
    workbook["Export"].merge_cells("D4:D5")
    workbook.save("table.xlsx")
    cli("data", "init", "table.xlsx", *OPTIONS)
    assert list_labels("dataset.toml") == EXPECTED


def test_one_of_several_matching_sheets_must_be_chosen(cli, photos):
    write_workbook(sheet_names=("2025", "2026"))
    assert "'2025', '2026'" in cli.get_refusal("data", "init", "table.xlsx", *OPTIONS)
    assert "Unknown sheet" in cli.get_refusal("data", "init", "table.xlsx", *OPTIONS, "--sheet", "2027")
    assert cli.run_json("data", "init", "table.xlsx", *OPTIONS, "--sheet", "2026")["sheet"] == "2026"
    assert list_labels("dataset.toml") == EXPECTED


@pytest.mark.parametrize(
    "arguments, message",
    [
        ((*OPTIONS, "--attr-column", "Color"), "Did you mean 'Colour'?"),
        ((*OPTIONS, "--attr-column", "kind"), "more than once"),
        ((*OPTIONS[:3], "Colour", *OPTIONS[4:]), "No id in the column 'Colour'"),
        (("--images", "absent", *OPTIONS[2:]), "no directory"),
        ((*OPTIONS, "--set-column", "Product"), "must be train, val or test"),
        ((*OPTIONS, "--encoding", "ascii"), "line 5"),
        ((*OPTIONS, "--encoding", "ansi-x"), "Unknown `encoding`"),
        ((*OPTIONS, "--out", "table.csv", "--overwrite"), "must be a new .toml file"),
        (("--pattern", "{obj}/{attr}", "--obj-column", "Kind"), "--obj-column is for a table"),
        (("--pattern", "{attr}"), "must have {obj}"),
    ],
)
def test_invalid_arguments_are_refused_and_nothing_is_written(cli, photos, arguments, message):
    assert message in cli.get_refusal("data", "init", write_csv(), *arguments)
    assert not Path("dataset.toml").exists()


@pytest.mark.parametrize("form", ["gzip", "xlsx", "parquet"])
def test_a_truncated_table_is_refused(cli, photos, form):
    path = Path(WRITERS[form]())
    path.write_bytes(path.read_bytes()[:-40])
    assert "damaged" in cli.get_refusal("data", "init", path, *OPTIONS)


@pytest.mark.parametrize(
    "text, message", [("table = ", "not a valid"), ("tabel = 'a'", "Did you mean 'table'"), ("", "must have either")]
)
def test_an_invalid_description_is_refused(tmp_path, text, message):
    (tmp_path / "dataset.toml").write_text(text)
    with pytest.raises(UserError, match=message):
        load_dataset(tmp_path, tmp_path)


def test_labels_are_read_from_directory_names(cli, tmp_path):
    names = ["train/red_hat/1.jpg", "test/blue_cap/side/1.jpg", "train/dark_red_hat/2.jpg", "train/3.jpg"]
    create_files(tmp_path / "tree", names)
    result = cli.run_json("data", "init", "tree", "--pattern", "{set}/{attr}_{obj}", "--out", "tree/dataset.toml")
    assert result["problems"][0]["items"] == sorted(names[2:])
    assert list_labels("tree") == [(names[1], ["cap"], ["blue"]), (names[0], ["hat"], ["red"])]
    assert load_dataset("tree", tmp_path).split.tolist() == [2, 0]
