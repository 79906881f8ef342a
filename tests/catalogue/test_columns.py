"""Data sets with one label column or without pairs, and the results that lead with each column's accuracy."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import FAST_SETTINGS, format_set_options, read_rows, write_rows
from shop import SETTINGS, Shop, train_run

import czsl_cache
from czsl_cache.data.schema import UNKNOWN
from czsl_cache.metrics.bootstrap import bootstrap_accuracy
from czsl_cache.tagging.fitting import fit_thresholds
from czsl_cache.tagging.metrics import ColumnCounter
from czsl_cache.training.loop import find_best_epoch


@pytest.mark.parametrize("names", [["Type"], ["Type", "Details"]])
def test_a_table_without_pairs_has_tags_and_no_pair_metrics(cli, names):
    shop = Shop(noise=1)
    rows = [row | {"Details": f"{row['Details']}|all"} for row in shop.truth]
    result = shop.prepare_run(rows, names)
    tags = result["tags"]["test"]
    assert list(tags["columns"]) == names and tags["pair"] is None and tags["columns"]["Type"]["accuracy"] > 85
    assert set(result["test"]["closed"].values()) == {None}
    assert cli.run_json("eval", "run")["tags"] == tags
    assert cli.run_json("eval", "run", "--data", "dataset.toml")["tags"]["accuracy"] == tags["accuracy"]

    Path("sweep.toml").write_text("[space]\nlr = [0.01, 0.02]")
    options = ["--data", "dataset.toml", "--backbone", "custom", "--set", "epochs=1", "--set", "min_steps=2"]
    outputs = [cli("sweep", "sweep.toml", *options, "--folds", 2, "--out", "sweep"), cli("eval", "run")]
    outputs += [cli("runs", "run"), cli("compare", "run", "run"), cli("data", "check", "dataset.toml")]
    for output in outputs:
        assert "Type" in output.out and not any(word in output.out for word in ("AUC", ".auc", " pairs", "undefined"))
    cli("report", "run", "sweep")
    page = Path("report.html").read_text()
    assert "Type confusions" in page and "AUC" not in page

    (prediction, *_) = cli.run_json("predict", "run", "embeddings.npz", "--out", "tags.csv")
    assert list(prediction["columns"]) == names and prediction["predictions"] == []
    assert len(read_rows("tags.csv")) == len(rows)
    assert "has none" in cli.get_refusal("predict", "run", "embeddings.npz", "--pairs", "table.csv")
    assert "--head best" in cli.get_refusal("train", "--head", "scd", *options[:4])


def test_a_few_rows_with_a_pair_do_not_stop_training(cli):
    shop = Shop(noise=1)
    rows = [row | {"Details": f"{row['Details']}|all"} for row in shop.truth]
    rows[0]["Details"] = "all"
    assert shop.prepare_run(rows, ["Type", "Details"])["tags"]["test"]["pair"] is None


def test_a_tree_of_classes_needs_no_description(cli, dataset_directory, tiny_backbone):
    for row in read_rows(dataset_directory / "labels.csv"):
        directory = Path("tree", "test" if row["set"] == "test" else "train", row["attr"])
        directory.mkdir(parents=True, exist_ok=True)
        shutil.copy(dataset_directory / row["image"], directory)
    cli("extract", "--data", "tree", "--backbone", tiny_backbone)
    result = cli.run_json("train", "--data", "tree", *format_set_options(FAST_SETTINGS["best"]), "--out", "run")
    assert result["tags"]["test"]["images"] == 24 and list(result["tags"]["test"]["columns"]) == ["obj"]
    assert cli.run_json("train", "--data", "tree", "--head", "zeroshot")["tags"]["val"]["pair"] is None
    assert cli.run_json("search", "run", "red", "--data", "tree")[0]["method"] == "head"
    assert [column["values"] for column in cli.run_json("data", "init", "tree")["columns"]] == [4]
    for source in ("run", "tree"):
        cli("data", "split", source, "--out", f"{source}.csv")
    splits = [{row["image"]: row["set"] for row in read_rows(f"{source}.csv")} for source in ("run", "tree")]
    assert splits[0] == splits[1] and cli.run_json("data", "check", "tree.toml")["images"]["test"] == 24
    assert "replaces" in cli("data", "split", "tree.toml", "--out", "again.csv").err


@pytest.fixture
def results(cli):
    """A run that is trained well, and one that is hardly trained."""
    shop = Shop()
    good = shop.prepare_run(shop.truth, out="runs/good")
    return good, train_run(out="runs/bad", settings=SETTINGS | {"lr": 1e-6}, seeds=[0, 1])


def test_runs_leads_with_each_columns_accuracy(cli, results):
    good, _ = results
    header, _, first, *_ = cli("runs").out.splitlines()
    assert header.split()[-4:] == [
        "val.accuracy",
        "test.accuracy.Type",
        "test.accuracy.Colour",
        "test.accuracy.Details",
    ]
    accuracy = good["tags"]["test"]["columns"]["Colour"]["accuracy"]
    assert first.split()[0].endswith("good") and first.split()[-2] == f"{accuracy:.1f}"

    options = ["--mean", "--columns", "test.accuracy.colour", "--where", "test.accuracy.Colour>60"]
    assert cli("runs", *options, "--format", "csv").out.split()[1].endswith(f",{accuracy}")
    latex = cli("runs", "--mean", "--format", "latex").out
    assert "Test, accuracy" in latex and "Type & Colour & Details" in latex and rf"\textbf{{{accuracy:.1f}}}" in latex


def test_compare_gives_each_column_a_paired_interval(cli, results):
    good, bad = results
    columns = cli.run_json("compare", "runs/bad", "runs/good", "runs/good", "--split", "test")["columns"]
    for name, column in columns.items():
        expected = [result["tags"]["test"]["columns"][name]["accuracy"] for result in (bad, good, good)]
        assert [run["accuracy"] for run in column["runs"]] == pytest.approx(expected)
        assert 0 < column["differences"][0]["low"] < expected[1] - expected[0] < column["differences"][0]["high"]
    same = cli.run_json("compare", "runs/good", "runs/good")["columns"]["Type"]
    interval = good["tags"]["val"]["columns"]["Type"]["interval"]
    assert {name: same["runs"][0][name] for name in interval} == pytest.approx(interval)
    assert same["differences"][0]["high"] == 0
    assert cli("compare", "runs/bad", "runs/good").out.startswith("column, on val")


@pytest.mark.parametrize("extra, expected", [({}, 2), ({"tolerance": 5}, 3), ({"tolerance": 20}, 4)])
def test_a_small_val_selects_the_latest_epoch_that_it_cannot_distinguish_from_the_best(extra, expected):
    scores = [70, 80, 76, 65]
    assert find_best_epoch([{"epoch": i, "val": {"tags": x}} | extra for i, x in enumerate(scores, 1)]) == expected


@pytest.mark.parametrize("copy_count, is_tagged", [(1, False), (50, True)])
def test_a_small_sample_lowers_a_multi_label_threshold_only_on_evidence(copy_count, is_tagged):
    probabilities = np.tile([[0.9, 0.55]] * 3 + [[0.9, 0.01]] * 7, (copy_count, 1))
    truth = np.tile([[True, True]] * 2 + [[True, False]] * 8, (copy_count, 1))
    clusters = np.arange(len(truth))
    assert fit_thresholds(probabilities, truth, clusters)[1] < 0.55
    assert (fit_thresholds(probabilities, truth, clusters, is_small=True)[1] < 0.55) == is_tagged


def test_photos_of_one_product_are_resampled_together():
    outcomes = np.arange(400)[None] // 8 % 2 == 0
    by_photo, by_product = (bootstrap_accuracy([outcomes], np.arange(400) // size, 500).std() for size in (1, 8))
    assert by_product / by_photo == pytest.approx(8**0.5, rel=0.15)


def test_the_report_leads_with_the_columns_and_has_a_matrix_for_each(cli, results):
    cli("report", "runs/good")
    page = Path("report.html").read_text()
    assert page.index('id="columns"') < page.index("Curves") and "AUC" not in page
    assert [page.count(f"{name} confusions") for name in ("Type", "Colour", "Details", "Object")] == [1, 1, 1, 0]


def test_a_confusion_pairs_each_missed_label_with_each_spurious_tag():
    counter = ColumnCounter(3, is_multi_label=True)
    targets = np.array([[0, 1], [0, 1], [2, UNKNOWN], [2, UNKNOWN], [UNKNOWN, UNKNOWN]])
    tags = np.array([[1, 0, 1], [1, 0, 0], [1, 0, 1], [0, 0, 1], [1, 0, 0]], bool)
    counter.add_block(tags * 0.9, targets, tags, {})
    assert counter.list_confusions().tolist() == [[UNKNOWN, 0, 1], [1, UNKNOWN, 1], [1, 2, 1]]


def test_a_split_copy_keeps_every_row_and_id(cli, dataset_directory):
    labels = read_rows(dataset_directory / "labels.csv")
    rows = [{"id": Path(row["image"]).stem, "Shape": row["obj"]} for row in labels]
    rows += [{"id": "9839", "Shape": "star"}, {"id": "", "Shape": "circle"}, rows[0]]
    write_rows("table.csv", rows)
    czsl_cache.init_data("table.csv", images=dataset_directory / "images", image_column="id", obj_column="Shape")
    cli("data", "split", "dataset.toml", "--out", "split.csv")
    copied = read_rows("split.csv")
    assert [{"id": row["id"], "Shape": row["Shape"]} for row in copied] == rows and copied[-1] == copied[0]
    original, pinned = (cli.run_json("data", "check", name) for name in ("dataset.toml", "split.toml"))
    assert pinned["columns"] == original["columns"]
