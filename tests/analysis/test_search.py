import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import FAST_SETTINGS, read_rows, write_rows
from PIL import Image

import czsl_cache
from czsl_cache.analysis import search_index
from czsl_cache.backbones.registry import load_backbone

SETTINGS = FAST_SETTINGS["best"] | {"min_steps": 40, "lr": 0.01, "zero_shot": 0.0}


@pytest.fixture(scope="module")
def run(dataset_directory, tiny_backbone, cached_folders):
    """A run that is trained long enough for its calibrated probabilities to depend on the image."""
    return czsl_cache.train("best", dataset_directory, tiny_backbone, settings=SETTINGS, folders=cached_folders)["run"]


@pytest.fixture
def private_cache(folders, cached_folders):
    return Path(shutil.copytree(cached_folders.cache, folders.cache, ignore=shutil.ignore_patterns("search-*")))


@pytest.fixture
def search(run, dataset_directory, private_cache):
    return czsl_cache.load_search(run, dataset_directory)


def get_scores(results):
    return {result["image"]: result["score"] for result in results}


def test_known_words_are_ranked_by_the_probabilities_of_predict(search, run, dataset_directory):
    results = search.search("navy blue STARS", 1000)
    assert len(results) == 96 and list(get_scores(results).values()) == sorted(get_scores(results).values())[::-1]
    assert (results[0]["method"], results[0]["labels"]) == ("head", ["attr: Navy Blue", "obj: star"])
    assert search.search("navy blue STARS", 3) == results[:3]
    results = search.search("circle", 3)
    predictions = czsl_cache.load_run(run).predict([dataset_directory / result["image"] for result in results])
    for result, prediction in zip(results, predictions, strict=True):
        (tag,) = prediction["columns"]["obj"]
        assert (tag["label"], tag["probability"]) == ("circle", pytest.approx(result["score"], abs=0.01))


def test_conditions_combine_as_probabilities(search):
    red, green, star = (get_scores(search.search(word, 96)) for word in ("red", "green", "star"))
    assert min(red.values()) < 0.1 and max(red.values()) > 0.5
    assert get_scores(search.search("red star", 96)) == pytest.approx({k: red[k] * star[k] for k in red})
    assert get_scores(search.search("red or green", 96)) == pytest.approx({k: red[k] + green[k] for k in red})
    assert get_scores(search.search("not red", 96)) == pytest.approx({k: 1 - red[k] for k in red})


def test_other_words_are_ranked_by_the_text_tower(search, dataset_directory, tiny_backbone):
    tower = load_backbone(tiny_backbone).create_text_tower(torch.device("cpu"), torch.float32)
    cached = czsl_cache.read_features(dataset_directory, tiny_backbone, "pooled")
    images = F.normalize(torch.from_numpy(cached["features"]).float())
    stars = np.array([get_scores(search.search("star", 96))[name] for name in cached["image"]])
    for text, method, offsets in [("shiny moon", "text", 0), ("shiny star", "head+text", np.log(stars) / tower.scale)]:
        results = search.search(text, 96)
        expected = (images @ tower.encode_texts([f"a photo of {text}"])[0]).numpy() + offsets
        assert results[0]["method"] == method
        np.testing.assert_allclose([get_scores(results)[name] for name in cached["image"]], expected, atol=1e-3)


def test_query_image_ranks_first_for_every_input_type(search, dataset_directory):
    path = dataset_directory / "images/213.png"
    for query in (path, str(path), path.read_bytes(), Image.open(path), np.asarray(Image.open(path))):
        (result,) = search.search(query, 1)
        assert result == {"image": "images/213.png", "score": pytest.approx(1, abs=1e-3), "method": "image"}
    with pytest.raises(czsl_cache.UserError, match="got 96 images"):
        search.search(path.parent)
    with pytest.raises(czsl_cache.UserError, match="top"):
        search.search("star", 0)


def test_the_index_is_reused_extended_and_repaired(cli, run, dataset_copy, private_cache, monkeypatch):
    compute_rows = search_index._compute_rows
    row_counts = []
    monkeypatch.setattr(search_index, "_compute_rows", lambda *a: row_counts.append(len(a[-1])) or compute_rows(*a))
    arguments = ["search", run, "red star", "--data", dataset_copy, "--top", 96]
    rows = read_rows(dataset_copy / "labels.csv")
    write_rows(dataset_copy / "labels.csv", rows[:9:-1])
    assert cli.run_json(*arguments) == cli.run_json(*arguments) and row_counts == [86]
    write_rows(dataset_copy / "labels.csv", rows)
    extended = get_scores(cli.run_json(*arguments))
    (path,) = private_cache.glob("*/derived/search-*")
    path.write_bytes(path.read_bytes()[:-100])
    assert get_scores(cli.run_json(*arguments)) == pytest.approx(extended, rel=0.01)
    assert "Ranked by the head:\n  attr: red\n  obj: star" in cli(*arguments).out
    assert row_counts == [86, 10, 96]


def test_a_run_that_is_trained_again_gets_another_index(cli, dataset_directory, tiny_backbone, private_cache):
    scores = []
    for seed in (0, 1):
        shutil.rmtree("run", ignore_errors=True)
        czsl_cache.train("best", dataset_directory, tiny_backbone, settings=SETTINGS, seeds=[seed], out="run")
        scores.append(cli.run_json("search", "run", "red", "--data", dataset_directory))
    assert scores[0] != scores[1]


@pytest.mark.parametrize("head", ["zeroshot", "ulao", "scd"])
def test_search_supports_other_heads(get_trained_run, dataset_directory, private_cache, head):
    search = czsl_cache.load_search(get_trained_run(head)["run"], dataset_directory)
    assert search.search("red circles")[0]["method"] == "head"
    assert search.search(dataset_directory / "images/213.png")[0]["image"] == "images/213.png"
    if head == "scd":
        with pytest.raises(czsl_cache.UserError, match=r"no label for 'circel', and no text tower.*'circle'"):
            search.search("red circel")


@pytest.mark.parametrize(
    "query, message", [("", "no word"), ("absent.jpg", "absent.jpg"), ("word " * 100, "token limit")]
)
def test_invalid_query_is_refused(cli, run, dataset_directory, private_cache, query, message):
    assert message in cli.get_refusal("search", run, query, "--data", dataset_directory)


def test_an_image_without_features_is_refused_with_the_extraction_command(cli, run, dataset_copy, private_cache):
    Image.new("RGB", (40, 40), "purple").save(dataset_copy / "images/000.png")
    assert "czsl extract" in cli.get_refusal("search", run, "star", "--data", dataset_copy)


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="Lists the process's mapped files.")
def test_the_index_is_not_mapped_when_it_is_replaced(run, dataset_directory, private_cache, monkeypatch):
    """Windows refuses to replace a mapped file."""
    data = Path(shutil.copytree(dataset_directory, "copy"))
    rows = read_rows(data / "labels.csv")
    write_rows(data / "labels.csv", rows[:-5])
    czsl_cache.search(run, "red", data)
    write_rows(data / "labels.csv", rows)
    is_mapped = []
    replace = Path.replace

    def record_replace(source, target):
        if Path(target).name.startswith("search-") and Path(target).exists():
            is_mapped.append(str(Path(target).resolve()) in Path("/proc/self/maps").read_text())
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", record_replace)
    czsl_cache.search(run, "red", data)
    assert is_mapped == [False]


def test_a_large_label_space_is_indexed_without_scoring_pairs(run, dataset_directory, private_cache, monkeypatch):
    expected = czsl_cache.search(run, "red", dataset_directory, top=12)
    for path in private_cache.glob("*/derived/search-*"):
        path.unlink()
    monkeypatch.setattr(search_index, "OPEN_WORLD_LIMIT", 1)
    monkeypatch.setattr(search_index, "PairScorer", None)
    results = czsl_cache.search(run, "red", dataset_directory, top=12)
    attrs = {row["image"]: row["attr"] for row in read_rows(dataset_directory / "labels.csv")}
    assert {attrs[result["image"]] for result in results + expected} == {"red"}
