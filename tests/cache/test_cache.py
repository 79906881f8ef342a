"""Cache maintenance, damaged files, imports, manifests and format versions."""

import os
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
from helpers import (
    FAST_SETTINGS,
    create_pair_dataset,
    format_set_options,
    join_process,
    read_rows,
    start_process,
    write_rows,
)
from PIL import Image

import czsl_cache
from czsl_cache import Folders
from czsl_cache.cache import indexing, manifest, reader
from czsl_cache.cache.store import Feature, list_stores
from czsl_cache.data.loading import load_dataset
from czsl_cache.images.decoding import compute_content_key
from czsl_cache.storage.documents import read_json, write_json
from czsl_cache.storage.tensors import read_tensors, write_tensors


@pytest.fixture
def extract(dataset_copy, tiny_backbone):
    return ["extract", "--data", dataset_copy, "--backbone", tiny_backbone, "--for", "ulao"]


def list_shards(pattern="*/*/*"):
    return sorted(Folders().cache.glob(f"{pattern}/*.h5"))


def test_other_weights_get_another_store_and_precision_does_not(cli, extract, tiny_backbone, dataset_copy, tmp_path):
    cli(*extract, "--precision", "float32")
    assert cli.run_json(*extract, "--precision", "bfloat16")[0]["encoded"] == 0
    with h5py.File(list_shards()[0]) as file:
        assert (file.attrs["precision"], file.attrs["format"]) == ("float32", 1)
    other = Path(shutil.copytree(tiny_backbone.partition("local-dir:")[2], tmp_path / "other"))
    command = ["extract", "--data", dataset_copy, "--backbone", f"open_clip:local-dir:{other}", "--for", "zeroshot"]
    first = cli.run_json(*command)[0]
    with (other / "open_clip_model.safetensors").open("r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(b"\0\0\x80?")
    second = cli.run_json(*command)[0]
    assert second["encoded"] == 96 and second["folder"] != first["folder"]


@pytest.mark.slow
def test_training_needs_only_the_cache_and_the_labels(cli, extract, dataset_copy, tmp_path, assert_features_match):
    cli(*extract)
    shutil.rmtree(dataset_copy / "images")
    assert_features_match()
    destination = tmp_path / "destination"
    destination.mkdir()
    shutil.move(dataset_copy / "labels.csv", destination)
    shutil.move(tmp_path / "cache", destination)
    no_backbones = (
        "import sys; sys.modules['timm'] = None; import open_clip; open_clip.create_model_from_pretrained = None"
    )
    arguments = [
        "train",
        "--head",
        "ulao",
        "--data",
        destination,
        "--cache-dir",
        destination / "cache",
        *format_set_options(FAST_SETTINGS["ulao"]),
    ]
    assert join_process(start_process(*arguments, prelude=no_backbones)) == 0

    rows = read_rows(destination / "labels.csv")
    (tmp_path / "unrelated").mkdir()
    write_rows(tmp_path / "unrelated/labels.csv", [row | {"attr": row["attr"][::-1]} for row in rows])
    assert "czsl extract" in cli.get_refusal(
        "train", "--head", "ulao", "--data", "unrelated", "--cache-dir", destination / "cache"
    )


def test_mapped_rows_equal_resident_rows_and_no_hdf5_handle_stays_open(
    cli, extract, dataset_copy, tiny_backbone, monkeypatch
):
    cli(*extract)
    resident = czsl_cache.read_features(dataset_copy, tiny_backbone)["features"]
    store = list_stores(Folders().cache)[0]
    feature = Feature("crop", "pooled")
    for shard in store.open_shards(feature):
        with h5py.File(shard.path) as file:
            values = file["features"][:]
        for start in range(0, len(values), 8):
            store.add_rows(feature, shard.keys[start : start + 8], values[start : start + 8], "cpu", "float32")
        shard.path.unlink()
    monkeypatch.setattr(reader, "MAX_RESIDENT_CPU_BYTES", 0)
    assert np.array_equal(czsl_cache.read_features(dataset_copy, tiny_backbone)["features"], resident)
    assert not h5py.h5f.get_obj_ids(types=h5py.h5f.OBJ_FILE), "an open handle would be shared by a fork"


@pytest.mark.parametrize("damage", ["flip", "truncate", "empty", "wrong_directory"])
def test_damaged_shard_is_refused_reported_and_extracted_again(cli, extract, assert_features_match, damage):
    cli(*extract)
    path = list_shards("*/crop/layers")[0]
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    if damage == "wrong_directory":
        path = list_shards("*/crop/pooled")[0].rename(path.with_name(list_shards("*/crop/pooled")[0].name))
    else:
        path.write_bytes({"flip": content, "truncate": path.read_bytes()[:-64], "empty": b""}[damage])
    assert path.name in cli.get_refusal("train", "--head", "ulao")
    assert path.name in cli.get_refusal("cache", "verify")
    cli("cache", "verify", "--repair")
    cli(*extract)
    assert_features_match()


@pytest.mark.parametrize(
    "pattern, marker",
    [
        ("*/text.safetensors", b"heads"),
        ("*/text.safetensors", None),
        ("*/backbone.json", b"grid"),
        ("images/*.json", b"png"),
    ],
)
def test_a_flipped_byte_in_any_other_file_is_found(cli, extract, assert_features_match, pattern, marker):
    cli(*extract)
    path = next(Folders().cache.glob(pattern))
    content = bytearray(path.read_bytes())
    content[content.index(marker) if marker else -1] ^= 1
    path.write_bytes(content)
    assert "damaged" in cli.get_refusal("train", "--head", "zeroshot")
    assert path.name in cli.get_refusal("cache", "verify")
    cli("cache", "verify", "--repair")
    assert cli.run_json(*extract)[0]["encoded"] == 0
    cli("train", "--head", "zeroshot")
    assert_features_match()


def test_list_and_remove(cli, extract, dataset_copy, dataset_directory, tiny_backbone, assert_features_match):
    cli(*extract)
    other = Path(shutil.copytree(dataset_copy, "other"))
    Image.new("RGB", (9, 9)).save(other / "images/000.png")
    cli("extract", "--data", other, "--backbone", tiny_backbone, "--for", "ulao")
    assert "Choose one" in cli.get_refusal("train", "--head", "ulao")
    assert cli.run_json("cache", "list")["backbones"][0]["features"]["crop/layers"]["rows"] == 97
    cli("cache", "remove", "--data", dataset_copy)
    assert cli.run_json("cache", "list")["backbones"][0]["features"]["crop/layers"]["rows"] == 96
    assert cli.run_json(*extract)[0]["encoded"] == 1
    assert_features_match()
    cli("cache", "remove", tiny_backbone, "--feature", "crop/layers")
    assert list(cli.run_json("cache", "list")["backbones"][0]["features"]) == ["crop/pooled", "crop/spread"]
    cli("cache", "remove", tiny_backbone, "--feature", "crop/spread")
    assert "Name a backbone" in cli.get_refusal("cache", "remove")
    store = cli.run_json("cache", "list")["backbones"][0]
    size = store["features"]["crop/pooled"]["bytes"] + store["weights"]["text.safetensors"]
    assert cli.run_json("cache", "remove", "--backbone", tiny_backbone)["removed_bytes"] == size
    assert cli.run_json("cache", "list")["backbones"] == []


def test_imported_embeddings_train_without_image_files(
    cli, dataset_copy, dataset_directory, tiny_backbone, cached_folders, get_trained_run
):
    exported = czsl_cache.read_features(dataset_directory, tiny_backbone, folders=cached_folders)
    shutil.rmtree(dataset_copy / "images")
    images = np.char.replace(exported["image"], "/", "\\")[::-1]
    pooled = exported["features"][::-1].astype(np.float32)
    command = ["cache", "import", "exported.npz", "--data", dataset_copy, "--backbone", tiny_backbone]
    for arrays, message in [
        ({"image": images[1:], "pooled": pooled[1:]}, "images/327.png"),
        ({"image": images, "pooled": pooled[:, :7]}, "size 7"),
        ({"image": images, "pooled": pooled * 1e6}, "float16"),
        ({"image": images.astype(object), "pooled": pooled}, "dtype=str"),
    ]:
        np.savez("exported.npz", **arrays)
        assert message in cli.get_refusal(*command)
    np.savez("exported.npz", image=images, pooled=pooled)
    cli(*command)
    assert cli.run_json("train", "--head", "zeroshot")["test"] == get_trained_run("zeroshot")["test"]
    for head in ("ulao", "best"):
        result = cli.run_json("train", "--head", head, *format_set_options(FAST_SETTINGS[head]))
        assert "reproduce" in cli.get_refusal("predict", result["run"], dataset_directory / "images/000.png")
        assert cli.run_json("predict", result["run"], "exported.npz")[0]["predictions"]

    cli(*command[:-1], "my-model")
    assert "text tower" in cli.get_refusal("train", "--head", "ulao", "--backbone", "my-model")
    result = cli.run_json("train", "--backbone", "my-model", *format_set_options(FAST_SETTINGS["best"]))
    assert "imported" in cli.get_refusal("predict", result["run"], dataset_directory)


def test_a_summary_is_the_manifest_without_its_images(tmp_path):
    names = ["images", "skipped", ', "images": {', '}, "skipped": {']
    for source in ('/a, "images', '/a, "skipped'):
        dataset = create_pair_dataset("images", source, (tmp_path,), [(name, "a", "o") for name in names])
        image_index = indexing.ImageIndex(
            np.zeros(4, "S32"), [None] * 4, ["1 2 3"] * 4, dict(zip(names, names, strict=True))
        )
        indexing.update_manifest(tmp_path, dataset, image_index)
        document = manifest.read_manifest(path := manifest.get_directory_manifest_path(tmp_path, dataset))
        assert list(document.pop("images")) == names
        assert (document.pop("absent"), document.pop("labels")) == ([], {})
        assert manifest.read_summary(path) == document


@pytest.mark.parametrize("same_labels", [True, False])
def test_manifest_of_another_directory_with_the_same_name_is_not_used(
    cli, dataset_directory, tiny_backbone, same_labels
):
    first, second = (Path(shutil.copytree(dataset_directory, f"{parent}/photos")) for parent in "ab")
    cli("extract", "--data", first, "--backbone", tiny_backbone, "--for", "zeroshot")
    for path in (second / "images").iterdir():
        Image.open(path).rotate(180).save(path)
    (second / "images/004.png").unlink()
    if not same_labels:
        write_rows(second / "labels.csv", read_rows(second / "labels.csv")[:-1])
    command = ["extract", "--backbone", tiny_backbone, "--for", "zeroshot", "--data"]
    assert "images/004.png: no such file" in cli.get_refusal(*command, second)
    shutil.rmtree(first)
    shutil.move(second, first)
    assert "images/004.png: no such file" in cli.get_refusal(*command, first)


def test_moved_dataset_with_some_of_its_files_is_recognized(cli, extract, dataset_copy, tiny_backbone):
    cli(*extract)
    expected = czsl_cache.read_features(dataset_copy, tiny_backbone)["features"]
    (dataset_copy / "images/004.png").unlink()
    assert np.array_equal(czsl_cache.read_features(dataset_copy.rename("moved"), tiny_backbone)["features"], expected)


def import_embeddings(cli, data, embeddings):
    np.savez("embeddings.npz", image=[row["image"] for row in read_rows(data)], pooled=embeddings)
    cli("cache", "import", "embeddings.npz", "--data", data, "--backbone", "custom")


@pytest.mark.parametrize("wrong_value, has_shared_keys", [(0, False), (1, False), (0, True)])
def test_corrected_import_replaces_wrong_rows(cli, dataset_copy, folders, wrong_value, has_shared_keys):
    shutil.rmtree(dataset_copy / "images")
    expected = np.random.default_rng(0).normal(size=(96, 8)).astype(np.float16)
    incorrect_features = np.where(np.arange(96)[:, None] % 4, expected, wrong_value)
    if has_shared_keys:
        keys = np.array([compute_content_key(row.tobytes()) for row in incorrect_features], "S32")
        dataset = load_dataset(dataset_copy, folders.data)
        with manifest.edit_manifest(manifest.get_directory_manifest_path(folders.cache, dataset)) as document:
            manifest.register_source(document, dataset)
            document["images"] = {name: (key.decode(), "") for name, key in zip(dataset.images, keys, strict=True)}
    else:
        import_embeddings(cli, dataset_copy / "labels.csv", incorrect_features)
    import_embeddings(cli, dataset_copy / "labels.csv", expected)
    assert np.array_equal(czsl_cache.read_features(dataset_copy, "custom")["features"], expected)


def test_removing_a_subset_keeps_what_other_label_files_need(cli, dataset_copy):
    shutil.rmtree(dataset_copy / "images")
    rows = read_rows(dataset_copy / "labels.csv")
    expected = np.random.default_rng(0).normal(size=(96, 8)).astype(np.float16)
    import_embeddings(cli, dataset_copy / "labels.csv", expected)
    subset = write_rows(dataset_copy / "subset.csv", rows[:3])
    assert "own-subset alone" in cli.get_refusal("cache", "remove", "--data", subset)
    write_rows(subset, [*rows[:3], rows[3] | {"image": "extra.png"}])
    import_embeddings(cli, subset, np.vstack([expected[:3], np.ones(8)]))
    cli("cache", "remove", "--data", subset)
    listed = cli.run_json("cache", "list")
    assert [entry["source"] for entry in listed["sets"]] == [str(dataset_copy / "labels.csv")]
    assert sorted(store["features"]["crop/pooled"]["rows"] for store in listed["backbones"]) == [3, 96]
    assert np.array_equal(czsl_cache.read_features(dataset_copy, "custom")["features"], expected)
    cli("cache", "remove", "--data", dataset_copy)
    assert not list_shards() and not manifest.list_manifest_paths(Folders().cache)


def test_tiff_with_an_unversioned_fingerprint_is_hashed_again(tmp_path):
    Image.new("L", (4, 4)).save(path := tmp_path / "a.TIF")
    dataset = create_pair_dataset("tiff", "", (tmp_path,), [("a.TIF", "a", "o")])
    status = path.stat()
    fingerprint = f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
    indexing.update_manifest(
        tmp_path, dataset, indexing.ImageIndex(np.array([b"0" * 32]), [str(path)], [fingerprint], {})
    )
    assert indexing.index_images(tmp_path, dataset).keys[0].decode() == compute_content_key(path.read_bytes())


def test_signatures_are_verified_and_removed(cli, extract, dataset_copy, folders):
    pattern = "signatures/*.h5"
    write_rows(dataset_copy / "labels.csv", [row | {"set": ""} for row in read_rows(dataset_copy / "labels.csv")])
    cli(*extract)
    expected = cli.run_json("train", "--head", "zeroshot")["test"]
    path = next(folders.cache.glob(pattern))
    content = bytearray(path.read_bytes())
    content[len(content) // 4] ^= 1
    path.write_bytes(content)
    assert path.name in cli.get_refusal("cache", "verify")
    cli("cache", "verify", "--repair")
    cli(*extract)
    assert cli.run_json("train", "--head", "zeroshot")["test"] == expected
    cli("cache", "remove", "--data", dataset_copy)
    assert not list(folders.cache.glob(pattern))


NEWER_FORMAT_MESSAGE = "has format 99, from a newer czsl-cache"


def assert_newer_format_is_refused(cli, path):
    """Reading is refused, and a repair does not delete the file as damaged."""
    for command in (["train", "--head", "zeroshot"], ["cache", "verify", "--repair"]):
        assert f"{path.name} {NEWER_FORMAT_MESSAGE}" in cli.get_refusal(*command)
    assert path.exists()


@pytest.mark.parametrize("pattern", ["images/*.json", "*/backbone.json"])
def test_newer_manifest_or_store_description_is_refused(cli, extract, folders, pattern):
    cli(*extract)
    path = next(folders.cache.glob(pattern))
    write_json(path, read_json(path, 1, with_checksum=True) | {"format": 99}, with_checksum=True)
    assert_newer_format_is_refused(cli, path)


def test_newer_shard_is_refused(cli, extract, folders, monkeypatch):
    cli(*extract)
    shard = list_stores(folders.cache)[0].open_shards(Feature("crop", "pooled"))[0]
    with monkeypatch.context() as patch:
        patch.setattr("czsl_cache.cache.shards.FORMAT", 99)
        shard.retain_rows(np.arange(len(shard.keys)))
    (path,) = [path for path in list_shards("*/crop/pooled") if path.name.startswith(f"{len(shard.keys)}-")]
    assert_newer_format_is_refused(cli, path)


def test_newer_safetensors_file_is_refused(cli, extract, folders, monkeypatch):
    cli(*extract)
    path = next(folders.cache.glob("*/text.safetensors"))
    with monkeypatch.context() as patch:
        patch.setattr("czsl_cache.storage.tensors.FORMAT", 99)
        write_tensors(path, *read_tensors(path))
    assert_newer_format_is_refused(cli, path)


def test_newer_run_record_is_refused(cached_cli, get_trained_run):
    path = Path(shutil.copytree(get_trained_run("zeroshot")["run"], "run"), "run.json")
    write_json(path, read_json(path, 99) | {"format": 99})
    assert f"run.json {NEWER_FORMAT_MESSAGE}" in cached_cli.get_refusal("eval", path.parent)
