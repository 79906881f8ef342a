from pathlib import Path

import numpy as np
import openpyxl
import pytest
from helpers import read_rows, write_rows
from shop import LABEL_NAMES, Shop, train_run

import czsl_cache
from czsl_cache.artifacts.run import Run
from czsl_cache.data.dataset import TEST, TRAIN, VAL

NEXT = ["data", "next", "run", "--data", "dataset.toml"]
APPLY = ["data", "apply", "list.csv", "--data", "dataset.toml", "--out", "labelled.csv"]


@pytest.fixture
def shop(cli):
    shop = Shop()
    shop.prepare_run(shop.hide_labels(300))
    return shop


def type_true_labels(shop):
    rows = [row | {name: shop.by_id[row["id"]][name] for name in LABEL_NAMES} for row in read_rows("list.csv")]
    write_rows("list.csv", rows)
    return rows


def test_the_listed_rows_are_doubtful_blank_rows_of_distinct_products(cli, shop):
    rows = cli.run_json(*NEXT, "--count", 40, "--column", "colour")
    assert len({shop.by_id[row["id"]]["Product"] for row in rows}) == 40
    assert all(row["chosen"] and row["row"] == int(row["id"][1:]) + 2 > 301 for row in rows)
    cli("fill", "run", "--data", "dataset.toml", "--out", "filled.csv")
    confidences = {row["Photo"]: float(row["Colour confidence"]) for row in read_rows("filled.csv")[300:]}
    assert max(confidences[row["id"]] for row in rows) <= np.quantile(list(confidences.values()), 0.25)


def test_chosen_rows_are_trained_on_but_never_scored_or_calibrated_on(cli, shop):
    cli(*NEXT, "--count", 100, "--out", "list.csv")
    listed = type_true_labels(shop)
    result = cli.run_json(*APPLY)
    assert (result["rows"], result["chosen"], result["files"]) == (100, 100, ["labelled.csv", "labelled.toml"])
    output = cli("train", "--data", "labelled.toml", "--backbone", "custom", "--set", "epochs=1", "--out", "second")

    dataset = Run.read(Path("second")).labels.dataset
    is_listed = np.isin(dataset.images, [row["id"] for row in listed])
    assert is_listed.sum() == 100 and (dataset.split[is_listed] == TRAIN).all() and VAL in dataset.split
    assert f"fitted on {300 - np.sum(dataset.split == TEST)} images" in output.err
    evaluation = cli.run_json("eval", "run", "--data", "labelled.toml")
    assert evaluation["tags"]["images"] == np.sum(Run.read(Path("run")).labels.dataset.split == TEST)

    cli("data", "split", "second", "--out", "split.csv")
    assert [row["set"] for row in read_rows("split.csv") if row["czsl chosen"]] == ["train"] * 100


def test_a_list_has_random_rows_until_val_and_test_have_enough(cli):
    shop = Shop()
    shop.prepare_run(shop.hide_labels(80))
    assert [row["chosen"] for row in cli.run_json(*NEXT, "--count", 10)] == [False] * 5 + [True] * 5
    cli(*NEXT, "--count", 50, "--out", "list.csv")
    type_true_labels(shop)
    assert cli.run_json(*APPLY)["chosen"] == 30


def test_a_workbook_list_applies_typed_labels_and_accepted_guesses(cli, shop):
    listed = cli.run_json(*NEXT, "--count", 3, "--out", "list.xlsx")
    workbook = openpyxl.load_workbook("list.xlsx")
    titles = [cell.value for cell in workbook.active[1]]
    for number, title, text in [(2, "Type", "TYPE1"), (2, "accept", "Yes"), (3, "Details", "d1; brand new")]:
        workbook.active.cell(number, titles.index(title) + 1, text)
    workbook.save("list.xlsx")
    result = cli.run_json("data", "apply", "list.xlsx", *APPLY[3:])

    first, second, third = (read_rows("labelled.csv")[row["row"] - 2] for row in listed)
    assert {name: first[name] for name in LABEL_NAMES} == listed[0]["guesses"] | {"Type": "type1"}
    assert [second[name] for name in LABEL_NAMES] == ["", "", "d1|brand new"]
    assert not any(third[title] for title in (*LABEL_NAMES, "czsl chosen"))
    assert result["new_values"] == {"Details": {"brand new": 1}}


def test_a_mistyped_title_and_several_objects_are_refused(cli, shop):
    cli(*NEXT, "--count", 1, "--out", "list.csv")
    (row,) = read_rows("list.csv")
    write_rows("list.csv", [{"Colur" if title == "Colour" else title: cell for title, cell in row.items()}])
    assert "Restore its title" in cli.get_refusal(*APPLY)
    write_rows("list.csv", [row | {"Type": "type0;type1"}])
    assert "Type takes one value" in cli.get_refusal(*APPLY)
    write_rows("list.csv", [row | {"Colour": "colour0;colour1"}])
    assert cli.run_json(*APPLY)["new_multi_label"] == ["Colour"]


@pytest.fixture
def suspects(cli):
    """An audit's two top rows, both accepted, of a table with a title and a cell of two lines."""
    shop = Shop(noise=0.5)
    rows = [row | {"Note": "two\nlines" if index == 0 else ""} for index, row in enumerate(shop.hide_labels(700))]
    for index in (10, 20):
        rows[index]["Type"] = next(f"type{i}" for i in range(4) if f"type{i}" != rows[index]["Type"])
    path = Path(write_rows("table.csv", rows))
    path.write_bytes(b"Export\r\n" + path.read_bytes())
    shop.describe_table(path)
    cli("audit", "--data", "dataset.toml", "--backbone", "custom", "--top", 2, "--out", "list.csv")
    rows = sorted(read_rows("list.csv"), key=lambda row: row["id"])
    assert [(row["row"], row["id"], row["accept"]) for row in rows] == [("13", "p0010", ""), ("23", "p0020", "")]
    return [row | {"accept": "x"} for row in rows]


def replace_in_table(old, new):
    path = Path("table.csv")
    assert old.encode() in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(old.encode(), new.encode()))


def test_only_accepted_suggestions_change_even_after_rows_moved(cli, suspects):
    assert "no label to apply" in cli.get_refusal(*APPLY)
    accepted, rejected = suspects
    write_rows("list.csv", [accepted, rejected | {"accept": "no"}])
    replace_in_table("p0002,", "\r\n,a row without a photo\r\np0002,")
    cli(*APPLY)
    expected = Path("table.csv").read_bytes().replace(b"p0010,product5," + accepted["label"].encode(), b"@")
    actual = Path("labelled.csv").read_bytes().replace(b"p0010,product5," + accepted["suggestion"].encode(), b"@")
    assert actual.replace(b"photo,,,,", b"photo") == expected
    assert "columns" in train_run("labelled.toml")["tags"]["val"]


@pytest.mark.parametrize(
    "old, new, message",
    [("p0010,product5,", "p0010,product5,new", "Type is 'newtype"), ("p0010,", "q1,", "no row has")],
)
def test_a_row_that_changed_since_is_refused_and_nothing_is_written(cli, suspects, old, new, message):
    write_rows("list.csv", suspects)
    replace_in_table(old, new)
    error = cli.get_refusal(*APPLY)
    assert message in error and "row 13" in error and "row 23" not in error and not Path("labelled.csv").exists()


def test_a_label_that_was_added_since_the_list_is_not_replaced(cli, shop):
    cli(*NEXT, "--count", 1, "--out", "list.csv")
    (row,) = type_true_labels(shop)
    prefix = f"{row['id']},{shop.by_id[row['id']]['Product']},"
    replace_in_table(prefix, f"{prefix}mine")
    assert "Type is 'mine' in the table" in cli.get_refusal(*APPLY)


@pytest.mark.parametrize(
    "change, message", [({"accept": "maybe"}, "must be yes, no or blank"), ({"column": "Kind"}, "not a label column")]
)
def test_an_unclear_list_is_refused(cli, suspects, change, message):
    write_rows("list.csv", [suspects[0] | change])
    assert message in cli.get_refusal(*APPLY)
    assert "not a list" in cli.get_refusal("data", "apply", "table.csv", *APPLY[3:])


def test_no_input_and_no_earlier_copy_is_overwritten(cli, suspects):
    write_rows("list.csv", suspects)
    for out in ("table.csv", "list.csv", "dataset.csv"):
        assert "would overwrite" in cli.get_refusal(*APPLY[:-1], out, "--overwrite")
    cli(*APPLY)
    cli(*APPLY)
    write_rows("list.csv", suspects[:1])
    assert "exists" in cli.get_refusal(*APPLY)


def test_a_label_on_a_products_first_row_is_corrected_there(cli):
    shop = Shop(noise=0.5)
    rows = [row | {"Type": "" if index % 2 else row["Type"]} for index, row in enumerate(shop.truth)]
    true_type = rows[10]["Type"]
    rows[10]["Type"] = "type0" if true_type != "type0" else "type1"
    shop.describe_table(write_rows("table.csv", rows))
    suspects = czsl_cache.audit("dataset.toml", "custom", columns="Type", top=2, out="list.csv")
    assert sorted((suspect["id"], suspect["row"]) for suspect in suspects) == [("p0010", 12), ("p0011", 12)]
    write_rows("list.csv", [row | {"accept": "yes"} for row in read_rows("list.csv")])
    cli(*APPLY)
    assert [row["Type"] for row in read_rows("labelled.csv")[10:12]] == [true_type, ""]


def test_all_photos_that_share_a_chosen_label_count_as_chosen(cli):
    shop = Shop()
    rows = [row | {"Type": "" if index % 2 else row["Type"]} for index, row in enumerate(shop.hide_labels(300))]
    shop.prepare_run(rows, ["Type"])
    cli(*NEXT, "--count", 20, "--out", "list.csv")
    write_rows("list.csv", [row | {"accept": "yes"} for row in read_rows("list.csv")])
    cli(*APPLY)
    assert not any(row["Type"] for row in read_rows("labelled.csv")[1::2])
    assert Run.read(Path(train_run("labelled.toml")["run"])).labels.dataset.chosen_mask.sum() == 40
