import shutil
from pathlib import Path

import numpy as np
import openpyxl
import pytest
from helpers import read_rows, write_rows
from shop import LABEL_NAMES, Shop, train_run

import czsl_cache
from czsl_cache.artifacts.run import Run
from czsl_cache.catalogue import scores
from czsl_cache.training import small_catalogues

FILL = ["fill", "run", "--data", "dataset.toml", "--out"]


def compute_accuracy(shop, rows, name):
    filled = [row for row in rows if row[f"{name} confidence"]]
    return np.mean([row[name] == shop.by_id[row["Photo"]][name] for row in filled])


def test_blank_cells_are_filled_and_nothing_else_changes(cli):
    shop = Shop()
    rows = shop.hide_labels(300)
    rows[0]["Type"] = " TYPE3 "
    rows[1]["Type"] = "type3"
    rows.append(dict.fromkeys(rows[0], "") | {"Product": "=without a photo"})
    shop.prepare_run(rows)
    result = cli.run_json(*FILL, "filled.csv")
    filled = read_rows("filled.csv")

    assert list(filled[0]) == ["Photo", "Product", *(t for name in LABEL_NAMES for t in (name, f"{name} confidence"))]
    for before, after in zip(rows, filled, strict=True):
        assert all(after[title] == cell for title, cell in before.items() if cell)
        for name in LABEL_NAMES:
            is_fillable = bool(before["Photo"]) and not before[name]
            assert bool(after[f"{name} confidence"]) == is_fillable and bool(after[name]) == bool(before["Photo"])
    assert min(compute_accuracy(shop, filled, name) for name in LABEL_NAMES) > 0.7
    assert {row["Details"] for row in filled} == {"", "d0", "d1", "d0|d1"}
    assert [(c["labelled"], c["filled"], c["without_image"]) for c in result["columns"]] == [(300, 500, 1)] * 3
    assert result["calibrated"]


def test_a_product_gets_one_answer_except_in_a_column_that_varies_within_products(cli):
    shop = Shop(noise=3)
    shop.prepare_run(shop.hide_labels(301))
    cli(*FILL, "products.csv")
    Path("photos.toml").write_text(Path("dataset.toml").read_text().replace('group_column = "Product"', ""))
    cli("fill", "run", "--data", "photos.toml", "--out", "photos.csv")
    by_product = read_rows("products.csv")
    by_photo = read_rows("photos.csv")

    for first, second in zip(by_product[300::2], by_product[301::2], strict=True):
        assert (first["Type"], first["Details"]) == (second["Type"], second["Details"])
    assert by_product[301]["Type"] == shop.truth[300]["Type"] and float(by_product[301]["Type confidence"]) > 0.98
    assert compute_accuracy(shop, by_product, "Type") > compute_accuracy(shop, by_photo, "Type")
    assert [row["Colour"] for row in by_product] == [row["Colour"] for row in by_photo]


def test_out_of_fold_thresholds_fill_cells_at_their_precision_where_val_cannot(cli, monkeypatch):
    shop = Shop(row_count=3000)
    shop.prepare_run(shop.hide_labels(500))
    result = cli.run_json(*FILL, "filled.csv", "--target-precision", 0.9)
    filled = read_rows("filled.csv")
    for column in result["columns"]:
        name = column["name"]
        assert column["filled"] > 300 and column["filled"] + column["doubtful"] == 2500
        assert compute_accuracy(shop, filled, name) >= 0.9
        assert all(bool(row[name]) == bool(row[f"{name} confidence"]) for row in filled[500:])

    monkeypatch.setattr(small_catalogues, "MAX_VAL_COUNT", 0)
    train_run(out="by-val")
    result = czsl_cache.fill("by-val", "dataset.toml", "by-val.csv", target_precision=0.95)
    assert [(column["filled"], column["threshold"]) for column in result["columns"]] == [(0, None)] * 3


def test_filled_cells_are_not_learned_or_replaced(cli):
    shop = Shop()
    first = shop.prepare_run(shop.hide_labels(200))
    cli(*FILL, "filled.csv")
    rows = read_rows("filled.csv")
    rows[-1]["Type"] = "corrected, with the confidence left"
    write_rows("table.csv", rows)
    second = train_run(out="second")
    assert Run.read(Path(second["run"])).id == Run.read(Path(first["run"])).id
    cli(*FILL, "again.csv")
    assert read_rows("again.csv") == rows

    guessed = czsl_cache.init_data("filled.csv", image_column="Photo", out="guessed.toml")
    assert sorted(column["name"] for column in guessed["columns"]) == sorted(LABEL_NAMES)

    description = Path("dataset.toml")
    description.write_text(f"learn_filled = true\n{description.read_text()}")
    assert cli.run_json("data", "check", description, status=0)["columns"][0]["blank"] == 0


def test_a_workbook_is_filled_from_the_scores_that_data_next_computed(cli, monkeypatch):
    shop = Shop()
    workbook = openpyxl.Workbook()
    workbook.active.title = "Notes"
    sheet = workbook.create_sheet("Products")
    sheet.append(["Spring export"])
    sheet.append(list(shop.truth[0]))
    for row in shop.hide_labels(200):
        sheet.append([cell or None for cell in row.values()])
    workbook.save("table.xlsx")
    shop.describe_table("table.xlsx")
    train_run(out="run")
    (listed,) = cli.run_json("data", "next", "run", "--data", "dataset.toml", "--count", 1)
    monkeypatch.setattr(scores, "load_cached_model", None)
    cli(*FILL, "filled.xlsx")

    filled = openpyxl.load_workbook("filled.xlsx")
    assert filled.sheetnames == ["Notes", "Products"] and filled["Products"]["D2"].value == "Type confidence"
    cells = [cell.value for cell in filled["Products"][listed["row"]]]
    assert cells[0] == listed["id"] and cells[4] == listed["guesses"]["Colour"] and 0 < cells[5] < 1


def test_an_output_never_replaces_the_table_or_an_edited_copy(cli):
    shop = Shop()
    shop.prepare_run(shop.hide_labels(200))
    assert "would overwrite" in cli.get_refusal(*FILL, "table.csv", "--overwrite")
    assert "must end in .csv" in cli.get_refusal(*FILL, "filled.xlsx")
    assert "below 1" in cli.get_refusal(*FILL, "filled.csv", "--target-precision", 90)
    cli(*FILL, "filled.csv")
    cli(*FILL, "filled.csv")
    Path("filled.csv").write_text("edited")
    assert "was edited" in cli.get_refusal(*FILL, "filled.csv")


def test_a_renamed_object_column_is_filled_only_if_it_has_the_runs_values(cli):
    shop = Shop()
    shop.prepare_run(shop.hide_labels(200))
    rows = [{"Photo": row["Photo"], "Kind": row["Type"], "Tone": row["Colour"]} for row in shop.hide_labels(200)]
    shop.describe_table(write_rows("other.csv", rows), ["Kind", "Tone"], group_column=None)
    assert [column["name"] for column in cli.run_json(*FILL, "filled.csv")["columns"]] == ["Kind"]
    shop.describe_table("other.csv", ["Tone", "Kind"], group_column=None)
    assert "none of the run's label columns" in cli.get_refusal(*FILL, "filled.csv")


def test_a_shopify_export_is_filled_on_each_products_first_row(cli):
    shop = Shop()
    rows = [
        {"Handle": row["Product"], "Type": "" if index % 2 else row["Type"], "Option1 Value": row["Colour"]}
        | {"Image Src": row["Photo"]}
        for index, row in enumerate(shop.hide_labels(300))
    ]
    write_rows("table.csv", rows)
    shop.describe_table("table.csv", ["Type", "Option1 Value"], image_column="Image Src", group_column="Handle")
    train_run(out="run")
    (column,) = cli.run_json(*FILL, "filled.csv")["columns"]
    assert (column["filled"], column["without_image"]) == (250, 0)
    filled = read_rows("filled.csv")
    assert all(row["Type"] for row in filled[::2]) and not any(row["Type"] for row in filled[1::2])
    assert [row["Option1 Value"] for row in filled] == [row["Option1 Value"] for row in rows]


@pytest.fixture
def photos(cached_cli, dataset_directory, cached_folders, monkeypatch):
    """The drawn images in a directory without labels, with their features in a cache that a test may change."""
    shutil.copytree(cached_folders.cache, "own-cache")
    monkeypatch.setenv("CZSL_CACHE", "own-cache")
    return Path(shutil.copytree(dataset_directory / "images", "photos"))


def test_a_directory_without_labels_is_extracted_and_searched_without_a_run(cli, photos, tiny_backbone):
    (photos / "0 notes.txt").touch()
    (result,) = cli.run_json("extract", "--data", photos, "--backbone", tiny_backbone)
    assert result["images"] == 96
    options = ["--data", photos, "--backbone", tiny_backbone, "--top", 2]
    assert [result["method"] for result in cli.run_json("search", "a red star", *options)] == ["text"] * 2
    best, _ = cli.run_json("search", photos / "117.png", *options)
    assert best["image"] == "117.png" and best["score"] == pytest.approx(1, abs=0.01)
    assert "czsl data init" in cli.get_refusal("train", "--data", photos)
    assert "quotes" in cli.get_refusal("search", "a", "red", "star", *options)


def test_a_run_fills_a_directory_with_its_own_columns(cli, photos, get_trained_run):
    run = get_trained_run("best")["run"]
    cli("fill", run, "--data", photos, "--out", "tags.csv")
    rows = read_rows("tags.csv")
    assert list(rows[0]) == ["image", "obj", "obj confidence", "attr", "attr confidence"] and len(rows) == 96
    (result,) = cli.run_json("predict", run, photos / rows[5]["image"], "--tag-novel")
    (tag,) = result["columns"]["attr"]
    assert (rows[5]["attr"], float(rows[5]["attr confidence"])) == (
        tag["label"],
        pytest.approx(tag["probability"], 0.05),
    )


def test_listed_values_alone_give_an_uncalibrated_fill_and_a_random_first_list(
    cli, photos, tiny_backbone, get_trained_run
):
    write_rows("table.csv", [{"Photo": path.stem, "Shape": ""} for path in sorted(photos.iterdir())])
    init = ["data", "init", "table.csv", "--images", photos, "--image-column", "Photo", "--obj-column", "Shape"]
    train = ["train", "--data", "dataset.toml", "--backbone", tiny_backbone, "--out", "run"]
    assert "no listed values" in cli(*init).out
    assert "--values 'Shape=A,B,C'" in cli.get_refusal(*train)

    cli(*init, "--values", "shape=circle, star", "--values", 'Colour=red,"blue, dark"', "--overwrite")
    assert "--head zeroshot" in cli.get_refusal(*train)
    assert "uncalibrated" in cli(*train, "--head", "zeroshot").out
    assert "Uncalibrated: Shape, Colour" in cli(*FILL, "filled.csv").out
    for row in read_rows("filled.csv"):
        assert row["Shape"] in ("circle", "star") and row["Colour"] in ("red", "blue, dark")
        assert row["czsl uncalibrated"] == "Shape, Colour" and float(row["Colour confidence"]) >= 0.5
    assert "needs labels" in cli.get_refusal(*FILL, "sure.csv", "--target-precision", 0.9)
    assert "uncalibrated" in cli("predict", "run", photos / "000.png").err
    assert "no labels" in cli.get_refusal("report", "run") and "run" in cli("runs", "run").out
    assert "run is omitted" in cli("report", "run", get_trained_run("best")["run"]).err

    rows = cli.run_json("data", "next", "run", "--data", "dataset.toml", "--count", 30)
    assert len(rows) == 30 and not any(row["chosen"] for row in rows)


@pytest.mark.parametrize("blank_name", ["Shape", "Colour"])
def test_a_column_without_labels_is_zero_shot_beside_trained_ones(
    cli, photos, dataset_directory, tiny_backbone, blank_name
):
    labels = read_rows(dataset_directory / "labels.csv")
    rows = [{"Photo": Path(row["image"]).name, "Shape": row["obj"], "Colour": row["attr"]} for row in labels]
    write_rows("table.csv", [row | {blank_name: ""} for row in rows])
    columns = {"image_column": "Photo", "obj_column": "Shape", "attr_columns": "Colour"}
    czsl_cache.init_data("table.csv", images=photos, values={blank_name: ["red", "star", "a hat"]}, **columns)
    cells = {}
    for head in ("best", "zeroshot"):
        settings = {"views": ["crop"], "epochs": 1} if head == "best" else {}
        run = czsl_cache.train(head, "dataset.toml", tiny_backbone, settings=settings)["run"]
        result = czsl_cache.fill(run, "dataset.toml", f"{head}.csv")
        assert [column["name"] for column in result["columns"] if not column["calibrated"]] == [blank_name]
        cells[head] = [row[blank_name] for row in read_rows(f"{head}.csv")]
    assert cells["best"] == cells["zeroshot"]
