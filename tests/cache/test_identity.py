"""Data sets, imports and runs are recognised by their content, not by a path or a name."""

import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import FAST_SETTINGS, format_set_options, read_rows, write_rows
from PIL import Image

import czsl_cache
from czsl_cache import UserError


@pytest.fixture
def photo_tree(cli, dataset_directory, tiny_backbone):
    """The drawn set in directories `obj/attr`, described by `shop/dataset.toml` and extracted."""
    for row in read_rows(dataset_directory / "labels.csv"):
        directory = Path("shop/photos", row["obj"], row["attr"])
        directory.mkdir(parents=True, exist_ok=True)
        shutil.copy(dataset_directory / row["image"], directory)
    cli("data", "init", "shop/photos", "--pattern", "{obj}/{attr}", "--out", "shop/dataset.toml")
    cli("extract", "--data", "shop", "--backbone", tiny_backbone, "--for", "zeroshot")
    return Path("shop/photos")


@pytest.mark.parametrize("command", ["extract", "train"])
@pytest.mark.parametrize("new_name, objs", [("Stern", ["Stern", "circle", "square"]), (None, ["circle", "square"])])
def test_a_renamed_or_deleted_label_directory_does_not_return(cli, photo_tree, tiny_backbone, command, new_name, objs):
    if new_name:
        (photo_tree / "star").rename(photo_tree / new_name)
    else:
        shutil.rmtree(photo_tree / "star")
    head_option = "--for" if command == "extract" else "--head"
    cli(command, "--data", "shop", "--backbone", tiny_backbone, head_option, "zeroshot")
    shutil.rmtree(photo_tree)
    arrays = czsl_cache.read_features("shop", tiny_backbone)
    assert (len(arrays["image"]), sorted(set(arrays["obj"]))) == (32 * len(objs), objs)


def test_a_data_set_of_the_same_name_does_not_get_the_cached_images(cli, photo_tree):
    Path("other/shop").mkdir(parents=True)
    shutil.copy("shop/dataset.toml", "other/shop")
    assert "no directory" in cli.get_refusal("train", "--head", "zeroshot", "--data", "other/shop")


def test_a_described_table_is_recognised_under_another_name(cli, dataset_copy, tiny_backbone):
    columns = {"image_column": "image", "obj_column": "obj", "attr_columns": "attr"}
    czsl_cache.init_data(dataset_copy / "labels.csv", out=dataset_copy / "dataset.toml", **columns)
    cli("extract", "--data", dataset_copy, "--backbone", tiny_backbone, "--for", "zeroshot")
    expected = czsl_cache.read_features(dataset_copy, tiny_backbone)["features"]
    shutil.rmtree(dataset_copy / "images")
    assert np.array_equal(czsl_cache.read_features(dataset_copy.rename("moved"), tiny_backbone)["features"], expected)


def test_the_features_of_a_replaced_image_do_not_return_when_it_is_deleted(cli, dataset_copy, tiny_backbone):
    cli("extract", "--data", dataset_copy, "--backbone", tiny_backbone, "--for", "zeroshot")
    Image.new("RGB", (9, 9)).save(dataset_copy / "images/000.png")
    assert "images/000.png" in cli.get_refusal("train", "--head", "zeroshot")
    shutil.rmtree(dataset_copy / "images")
    assert "images/000.png" in cli.get_refusal("train", "--head", "zeroshot")


def write_numbered_table(path, objs):
    rows = [{"image": str(row), "attr": f"a{row % 4}", "obj": objs[row // 4 % 3]} for row in range(120)]
    return write_rows(path, rows)


def import_embeddings(data, seed, backbone="custom"):
    pooled = np.random.default_rng(seed).normal(size=(120, 8)).astype(np.float16)
    np.savez("embeddings.npz", image=np.arange(120), pooled=pooled)
    czsl_cache.import_embeddings("embeddings.npz", data, backbone)
    return pooled


def read_features(data, backbone="custom"):
    return czsl_cache.read_features(data, backbone)["features"]


@pytest.mark.parametrize("path", ["shoes.csv", "bags.csv"])
def test_a_table_with_the_same_row_numbers_does_not_get_the_embeddings_of_another(cli, path):
    import_embeddings(write_numbered_table("bags.csv", ["tote", "clutch", "satchel"]), 0)
    write_numbered_table(path, ["boot", "sandal", "loafer"])
    assert "czsl cache import" in cli.get_refusal("train", "--data", path, "--backbone", "custom")


@pytest.mark.parametrize("shoe_objs", [["boot", "sandal", "loafer"], ["tote", "clutch", "satchel"]])
def test_each_table_of_a_directory_keeps_its_own_import(folders, shoe_objs):
    bags = import_embeddings(write_numbered_table("bags.csv", ["tote", "clutch", "satchel"]), 0)
    shoes = import_embeddings(write_numbered_table("shoes.csv", shoe_objs), 1)
    assert np.array_equal(read_features("bags.csv"), bags)
    assert np.array_equal(read_features("shoes.csv"), shoes)


def test_an_import_follows_its_table_through_edits_splits_and_moves(cli):
    expected = import_embeddings(write_numbered_table("bags.csv", ["tote", "clutch", "satchel"]), 0)
    other = import_embeddings("bags.csv", 1, "other")
    cli("data", "split", "bags.csv", "--out", "split.csv")
    rows = read_rows("split.csv")
    Path("moved").mkdir()
    write_rows("moved/copy.csv", [rows[0] | {"obj": "clutch"}, *rows[1:]])
    write_rows("bags.csv", [rows[0] | {"attr": "new"}, *rows[1:]])
    for data in ("bags.csv", "split.csv", "moved/copy.csv"):
        assert np.array_equal(read_features(data), expected)
        assert np.array_equal(read_features(data, "other"), other)


@pytest.mark.parametrize("deleted_row", [60, 115])
def test_renumbered_rows_do_not_get_the_embeddings_of_their_neighbours(cli, deleted_row):
    import_embeddings(write_numbered_table("bags.csv", ["tote", "clutch", "satchel"]), 0)
    rows = read_rows("bags.csv")
    del rows[deleted_row]
    write_rows("bags.csv", rows)
    assert len(read_features("bags.csv")) == 119
    write_rows("bags.csv", [row | {"image": index} for index, row in enumerate(rows)])
    for options in ([], ["--backbone", "custom"]):
        assert "czsl cache import" in cli.get_refusal("train", "--data", "bags.csv", *options)


def test_a_data_set_that_was_only_trained_on_needs_no_files_afterwards(cli, photo_tree, tiny_backbone):
    shutil.copytree("shop", "copy")
    expected = cli.run_json("train", "--head", "zeroshot", "--data", "copy")["test"]
    shutil.rmtree("copy/photos")
    assert cli.run_json("train", "--head", "zeroshot", "--data", "copy")["test"] == expected


def test_extracting_another_data_set_does_not_change_the_store(cli, dataset_copy, tiny_backbone):
    names = [row["image"] for row in read_rows(dataset_copy / "labels.csv")]
    expected = np.random.default_rng(0).normal(size=(96, 32)).astype(np.float16)
    np.savez("embeddings.npz", image=names, pooled=expected)
    cli("cache", "import", "embeddings.npz", "--data", dataset_copy, "--backbone", tiny_backbone)
    cli("extract", "--data", shutil.copytree(dataset_copy, "other"), "--backbone", tiny_backbone, "--for", "zeroshot")
    assert np.array_equal(read_features(dataset_copy, tiny_backbone), expected)


@pytest.fixture
def retrain(cached_cli, dataset_directory, tiny_backbone):
    """Return a function that trains the directory `run` again."""

    def train_run(head, **settings):
        shutil.rmtree("run", ignore_errors=True)
        options = format_set_options(FAST_SETTINGS[head] | ({"epochs": 1} if head == "best" else {}) | settings)
        cached_cli("train", "--head", head, "--backbone", tiny_backbone, "--out", "run", *options)

    return train_run


@pytest.mark.parametrize("head, change", [("zeroshot", {"template": "{obj} in {attr}"}), ("best", {"twin": 0.0})])
def test_a_worker_serves_the_run_that_was_retrained_with_the_same_weights(retrain, dataset_directory, head, change):
    image = dataset_directory / "images/000.png"
    results = []
    for settings in ({}, change):
        retrain(head, **settings)
        predictor = czsl_cache.load_run("run")
        results.append(predictor.predict(image, tag_novel=True))
        assert pickle.loads(pickle.dumps(predictor)).predict(image, tag_novel=True) == results[-1]
    assert results[0] != results[1]


def test_a_loaded_predictor_reads_nothing_of_a_later_run(retrain, dataset_directory):
    image = dataset_directory / "images/000.png"
    retrain("zeroshot")
    expected = czsl_cache.load_run("run").predict(image, tag_novel=True)
    predictor = czsl_cache.load_run("run")
    retrain("zeroshot", template="{obj} in {attr}")
    assert predictor.predict(image, tag_novel=True) == expected


def test_a_pickled_predictor_refuses_a_later_run_without_weights(retrain, dataset_directory):
    retrain("zeroshot")
    content = pickle.dumps(czsl_cache.load_run("run"))
    retrain("zeroshot", template="{obj} in {attr}")
    with pytest.raises(UserError, match="Load it again"):
        pickle.loads(content).predict(dataset_directory / "images/000.png")
