"""`czsl eval --data`, and `czsl compare` on the images that runs share."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import read_rows, write_rows
from PIL import Image

import czsl_cache
from czsl_cache.artifacts.run import Run
from czsl_cache.metrics.protocol import METRICS, Margins


@pytest.fixture
def run(cli, folders, cached_folders, get_trained_run):
    """A run of `best`, with a copy of its cache as the default."""
    directory = get_trained_run("best")["run"]
    shutil.copytree(cached_folders.cache, folders.cache)
    return directory


def test_eval_on_the_training_table_scores_only_its_test_images(cli, run, get_trained_run, dataset_copy):
    rows = read_rows(dataset_copy / "labels.csv")
    write_rows(
        dataset_copy / "labels.csv", [{"image": r["image"], "attr": r["attr"].upper(), "obj": r["obj"]} for r in rows]
    )
    expected = cli.run_json("eval", run)
    actual = cli.run_json("eval", run, "--data", dataset_copy)
    assert expected["tags"] == get_trained_run("best")["tags"]["test"]
    assert actual == expected | {"split": "all", "data": actual["data"]}
    assert (actual["data"]["images"], actual["data"]["trained_images"], actual["data"]["unknown_words"]) == (24, 72, {})
    assert actual == czsl_cache.evaluate(run, data=dataset_copy)


def test_unknown_words_and_columns_are_reported(cli, run, dataset_copy):
    rows = [row for row in read_rows(dataset_copy / "labels.csv") if row["set"] == "test"]
    for unknown_count in (5, len(rows)):
        attrs = ["Mauve"] * unknown_count + [row["attr"] for row in rows[unknown_count:]]
        table = [{"id": r["image"], "Kind": r["obj"], "Size": "S", "ATTR": a} for r, a in zip(rows, attrs, strict=True)]
        write_rows(dataset_copy / "new.csv", table)
        czsl_cache.init_data(
            dataset_copy / "new.csv", image_column="id", obj_column="Kind", attr_columns=["Size", "ATTR"]
        )
        result = cli.run_json("eval", run, "--data", "dataset.toml")
        assert result["data"]["unknown_words"] == {"attr": {"Mauve": unknown_count}}
        assert (result["data"]["unknown_columns"], result["tags"]["columns"]["attr"]["images"]) == (["Size"], 24)
    assert result["tags"]["accuracy"] == 0
    assert [result[name] for name in METRICS] == [None] * len(METRICS)
    assert "attr: Mauve (24)" in cli("eval", run, "--data", "dataset.toml").out


def test_new_images_need_features_but_resized_training_images_are_omitted(cli, run, dataset_copy, tiny_backbone):
    row = next(row for row in read_rows(dataset_copy / "labels.csv") if row["set"] == "train")
    with Image.open(dataset_copy / row["image"]) as image:
        image.resize((128, 112)).save(dataset_copy / "resized.png")
    write_rows(dataset_copy / "new.csv", rows := [row, row | {"image": "resized.png"}])
    assert "All 2 images" in cli.get_refusal("eval", run, "--data", dataset_copy / "new.csv")
    Image.new("RGB", (64, 64), "purple").save(dataset_copy / "new.png")
    write_rows(dataset_copy / "new.csv", [*rows, row | {"image": "new.png"}])
    assert "czsl extract --data" in cli.get_refusal("eval", run, "--data", dataset_copy / "new.csv")
    cli("extract", "--data", dataset_copy / "new.csv", "--backbone", tiny_backbone)
    report = cli.run_json("eval", run, "--data", dataset_copy / "new.csv")["data"]
    assert (report["images"], report["trained_images"]) == (1, 2)


def test_compare_takes_several_runs_on_their_shared_images(cli, run, get_trained_run, dataset_copy, tiny_backbone):
    rows = read_rows(dataset_copy / "labels.csv")
    val_rows = [row for row in rows if row["set"] == "val"]
    val_rows[1]["obj"] = val_rows[-1]["obj"] if val_rows[1]["obj"] != val_rows[-1]["obj"] else val_rows[-2]["obj"]
    rows.remove(val_rows[0])
    write_rows(dataset_copy / "labels.csv", rows[::-1])
    arguments = "train", "--head", "zeroshot", "--data", dataset_copy, "--backbone", tiny_backbone
    runs = get_trained_run("zeroshot")["run"], run, cli.run_json(*arguments)["run"]
    result = cli.run_json("compare", *runs, "--samples", 100)
    assert result == czsl_cache.compare(*runs, samples=100)
    assert result["shared"] == {"images": 22, "scored": [24, 24, 23], "relabelled": 1, "partly_seen": 0}
    expected = Margins.from_outcomes(Run.read(Path(run)).load_outcomes("val", "closed"))[np.arange(2, 24)].compute_auc()
    assert result["runs"][1]["auc"] == pytest.approx(expected)
    assert [difference["run"] for difference in result["differences"]] == list(runs[1:])
    assert result["differences"][0]["auc"] == pytest.approx(expected - result["runs"][0]["auc"])

    swapped_sets = {"train": "train", "val": "test", "test": "val"}
    write_rows(dataset_copy / "labels.csv", [row | {"set": swapped_sets[row["set"]]} for row in rows])
    assert "share no val image" in cli.get_refusal("compare", run, cli.run_json(*arguments)["run"])
