import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import FAST_SETTINGS, format_set_options, read_rows, write_rows

import czsl_cache


@pytest.fixture
def run(get_trained_run):
    return get_trained_run("best")["run"]


def get_pair_names(result):
    return [(pair["attr"], pair["obj"]) for pair in result["predictions"]]


def test_directory_input_word_probabilities_and_bias(run, dataset_copy):
    (dataset_copy / "images/._000.png").write_bytes(b"a resource fork")
    shutil.copy(dataset_copy / "images/000.png", dataset_copy / "UPPER.PNG")
    predictor = czsl_cache.load_run(run)
    results = predictor.predict(dataset_copy, top=12)
    assert [Path(result["image"]).name for result in results[:2]] == ["UPPER.PNG", "000.png"] and len(results) == 97
    for word in ("attr", "obj"):
        best = results[0][f"{word}s"][0]
        total = sum(pair["probability"] for pair in results[0]["predictions"] if pair[word] == best[word])
        assert best["probability"] == pytest.approx(total)
    for bias, seen in ((-1e3, True), (1e3, False)):
        assert {result["predictions"][0]["seen"] for result in predictor.predict(dataset_copy, bias=bias)} == {seen}


@pytest.mark.parametrize(
    "text",
    [
        "navy blue star\n\nRED circle\n",
        "Navy Blue;star\r\nred;circle",
        "Object,Attribute\nstar,navy blue\ncircle,red\n",
    ],
)
def test_pairs_restrict_the_candidates(cli, run, dataset_directory, text):
    Path("pairs.txt").write_text(text)
    (result,) = cli.run_json("predict", run, dataset_directory / "images/000.png", "--pairs", "pairs.txt")
    assert sorted(get_pair_names(result)) == [("Navy Blue", "star"), ("red", "circle")]
    assert sum(pair["probability"] for pair in result["predictions"]) == pytest.approx(1)


def test_invalid_input_is_named_in_the_error(cli, run, dataset_copy):
    Path("pairs.txt").write_text("red circle\nhexagon\n")
    assert "line 2: hexagon" in cli.get_refusal("predict", run, dataset_copy, "--pairs", "pairs.txt")
    assert "no file or directory" in cli.get_refusal("predict", run, "absent.jpg")
    assert "not a run" in cli.get_refusal("predict", dataset_copy, dataset_copy)
    assert "does not hold predictions" in cli.get_refusal(
        "predict", run, dataset_copy, "--out", dataset_copy / "labels.csv"
    )
    for name in ("a.jpg", "b.jpg"):
        (dataset_copy / name).write_text("no image")
    assert cli.get_refusal("predict", run, dataset_copy).count(": not an image") == 2
    results = cli.run_json("predict", run, dataset_copy, "--skip-unreadable")
    assert [bool(result["predictions"]) for result in results[:3]] == [False, False, True]


def test_csv_is_safe_in_a_spreadsheet_and_shows_abstentions(cli, run, dataset_directory):
    shutil.copy(dataset_directory / "images/000.png", "=cmd().png")
    cli("predict", run, "=cmd().png", "--out", "out.csv", "--top", 2)
    assert [(row["image"], row["rank"]) for row in read_rows("out.csv")] == [("'=cmd().png", "1"), ("'=cmd().png", "2")]
    cli("predict", run, "=cmd().png", "--out", "out.csv", "--min-probability", 1)
    assert [(row["attr"], row["note"]) for row in read_rows("out.csv")] == [("", "abstained")]


@pytest.mark.parametrize("head", ["scd", "ulao"])
def test_refit_treats_every_pair_as_seen_and_does_not_change_the_metrics(
    cached_cli, dataset_directory, get_trained_run, head
):
    result = cached_cli.run_json("train", "--head", head, *format_set_options(FAST_SETTINGS[head]), "--refit")
    assert result["test"] == get_trained_run(head)["test"]
    assert cached_cli.run_json("eval", result["run"])["auc"] == result["test"]["closed"]["auc"]
    (prediction,) = cached_cli.run_json("predict", result["run"], dataset_directory / "images/000.png", "--top", 12)
    assert all(pair["seen"] for pair in prediction["predictions"])


def test_run_keeps_its_vocabulary_when_the_labels_change(cli, dataset_copy, tiny_backbone):
    cli("extract", "--data", dataset_copy, "--backbone", tiny_backbone)
    result = cli.run_json("train", "--head", "zeroshot")
    write_rows(dataset_copy / "labels.csv", read_rows(dataset_copy / "labels.csv")[:30])
    assert cli.run_json("eval", result["run"])["auc"] == result["test"]["closed"]["auc"]


def test_every_file_is_predicted_or_counted_as_skipped(cli, run, dataset_directory):
    Path("photos").mkdir()
    Path("photos/linked").symlink_to(dataset_directory / "images")
    Path("photos/cycle").symlink_to(".")
    for name in ("a.jpe", "b.mpo", "c.heif", "notes.txt", ".hidden.png"):
        shutil.copy(dataset_directory / "images/000.png", f"photos/{name}")
    output = cli("predict", run, "photos", "--json")
    assert len(json.loads(output.out)) == 99
    assert "Skipped 2 files" in output.err and "notes.txt" in output.err


@pytest.mark.parametrize("unit_length", [False, True])
def test_an_import_predicts_from_images_only_if_the_backbone_reproduces_it(
    cli, dataset_directory, tiny_backbone, cached_folders, unit_length
):
    arrays = czsl_cache.read_features(dataset_directory, tiny_backbone, folders=cached_folders)
    pooled = arrays["features"].astype(np.float32)
    pooled /= np.linalg.norm(pooled, axis=1, keepdims=True) if unit_length else 1
    np.savez("all.npz", image=arrays["image"], pooled=pooled)
    cli("cache", "import", "all.npz", "--data", dataset_directory, "--backbone", tiny_backbone)
    run = cli.run_json("train", *format_set_options(FAST_SETTINGS["best"]))["run"]
    fitted = cli.run_json("eval", run, "--world", "open")["fitted"]
    shutil.rmtree("cache")

    results = cli.run_json("predict", run, "all.npz")
    is_correct = np.array([get_pair_names(r)[0] for r in results]) == np.stack([arrays["attr"], arrays["obj"]], axis=1)
    is_unseen_test = np.isin([name[7:9] for name in arrays["image"]], ["22", "30"])
    assert 100 * is_correct.all(1)[is_unseen_test].mean() == pytest.approx(fitted["unseen"])
    if unit_length:
        assert ".npz" in cli.get_refusal("predict", run, dataset_directory)
    else:
        assert [get_pair_names(r)[0] for r in cli.run_json("predict", run, dataset_directory / "images")] == [
            get_pair_names(r)[0] for r in results
        ]
    np.savez("short.npz", image=arrays["image"], pooled=pooled[:, :5])
    assert "[N, 32]" in cli.get_refusal("predict", run, "short.npz")


def test_a_recipe_keeps_its_store(cli, dataset_directory, tiny_backbone):
    extract = ["extract", "--data", dataset_directory, "--backbone", tiny_backbone, "--for", "zeroshot"]
    cli(*extract)
    images = czsl_cache.read_features(dataset_directory, tiny_backbone)["image"]
    results = []
    for seed in (0, 1):
        np.savez("all.npz", image=images, pooled=np.random.default_rng(seed).normal(size=(96, 32)))
        cli("cache", "import", "all.npz", "--data", dataset_directory, "--backbone", tiny_backbone)
        results.append(cli.run_json("train", "--head", "zeroshot"))
    assert results[0]["test"] != results[1]["test"]
    assert cli.run_json(*extract)[0]["encoded"] == 0
    for result in results:
        assert cli.run_json("train", "--config", Path(result["run"], "recipe.toml"))["test"] == result["test"]
