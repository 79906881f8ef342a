"""Files written by release 0.2.0 open, resume and give the results that it recorded.

`fixtures/make_format2.py` generates the files and the expected results. These tests use only the command line and
the public functions, so that they remain valid when internal modules move.
"""

import hashlib
import json
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import huggingface_hub.constants
import pytest
import torch
import xxhash
from helpers import read_rows

import czsl_cache

ARCHIVE_PATH = Path(__file__).parents[1] / "fixtures" / "format2.tar.xz"
with tarfile.open(ARCHIVE_PATH) as archive:
    EXPECTED = json.load(archive.extractfile("expected.json"))
ORIGINAL_DIRECTORY = "/tmp/czsl-format2"
CATALOGUE = "shop/dataset.toml"
LABELS = "shop/labels.csv"
PLUGIN_RUNS = ["plugin_clip", "plugin_siglip", "plugin_imported"]
LOSS_TOLERANCE = 1e-3
"""Relative; float32 kernels round differently on different CPUs."""
PROBABILITY_TOLERANCE = 3e-3
"""Absolute; features are rounded to float16, which amplifies a difference in float32."""
TIMING_KEYS = {"seconds", "training_seconds"}


@pytest.fixture(scope="module")
def unpacked_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("format2")
    with tarfile.open(ARCHIVE_PATH) as archive:
        archive.extractall(directory, filter="data")
    return directory


@pytest.fixture(autouse=True)
def released_files(unpacked_directory, folders, tmp_path, monkeypatch):
    """Copy the fixtures into the working directory, which differs from the one they were written in."""
    shutil.copytree(unpacked_directory, tmp_path, dirs_exist_ok=True)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    # The results are recorded in float32, and the backbone uses bfloat16 where the CPU has it.
    capabilities = {name: "bf16" not in name and value for name, value in torch.cpu.get_capabilities().items()}
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)


def assert_matches(actual, expected, tolerance=1e-3, path=""):
    """Assert that `actual` has every value of `expected` except timings. A dictionary may have additional keys."""
    if isinstance(expected, dict):
        for key in expected.keys() - TIMING_KEYS:
            assert key in actual, f"{path}/{key}"
            assert_matches(actual[key], expected[key], tolerance, f"{path}/{key}")
    elif isinstance(expected, list):
        assert len(actual) == len(expected), path
        for index, item in enumerate(expected):
            assert_matches(actual[index], item, tolerance, f"{path}/{index}")
    else:
        assert actual == pytest.approx(expected, abs=tolerance), path


def read_json(*path_parts):
    return json.loads(Path(*path_parts).read_text())


def index_records(records, key):
    return {record[key]: record for record in records}


def get_metrics(result):
    return {key: result[key] for key in ("epoch", "val", "test", "tags")}


def assert_training_matches(result, case):
    record = read_json(result["run"], "run.json")
    assert record["settings"] == case["settings"]
    assert record["definition"] == case["definition"]
    assert [epoch["loss"] for epoch in record["epochs"]] == pytest.approx(case["losses"], rel=LOSS_TOLERANCE)
    assert_matches(get_metrics(result), get_metrics(case["output"]))


def compute_splits(cli, data, image_column):
    cli("data", "split", data, "--out", "split.csv", "--overwrite")
    return {Path(row[image_column]).stem: row["set"] for row in read_rows("split.csv")}


def train_on_recorded_split(cli, case):
    """Train as the case did, after the upgrade step that writes its run's split."""
    out = "imported/pinned.csv" if "imported/labels.csv" in case["arguments"] else "shop/pinned.csv"
    data = cli.run_json("data", "split", case["output"]["run"], "--out", out)["files"][-1]
    arguments = list(case["arguments"])
    arguments[arguments.index("--data") + 1] = data
    return cli.run_json(*arguments)


def format_index_name(data_directory):
    """Return the file name that 0.2.0 gives the search index of the catalogue under `data_directory`."""
    paths = [Path("runs/finished/siglip", name) for name in ("run.json", "weights.safetensors")]
    digests = [xxhash.xxh3_128_hexdigest(path.read_bytes()) for path in paths]
    key = json.dumps([digests, str(Path(data_directory, CATALOGUE))])
    return f"search-{hashlib.sha256(key.encode()).hexdigest()[:12]}.safetensors"


def run_exported_script(export_directory):
    command = [sys.executable, f"{export_directory}/predict.py", *EXPECTED["export"]["images"]]
    return [json.loads(line) for line in subprocess.check_output(command, text=True).splitlines()]


def test_the_cache_verifies(cli):
    expected = EXPECTED["cache_verify"]["output"]
    unused_count = len(list(Path("cache/splits").iterdir()))
    assert_matches(cli.run_json("cache", "verify"), expected | {"files": expected["files"] - unused_count})


def test_cache_list_gives_the_recorded_stores_and_data_sets(cli):
    actual = cli.run_json("cache", "list", "--cache-dir", "cache")
    expected = EXPECTED["cache_list"]["output"]
    for section, key in (("backbones", "id"), ("sets", "source")):
        assert len(actual[section]) == len(expected[section])
        assert_matches(index_records(actual[section], key), index_records(expected[section], key))


def test_extract_encodes_nothing(cli):
    shards = sorted(Path("cache").glob("*/*/*/*.h5"))
    for case in EXPECTED["extract"]:
        expected = [result | {"encoded": 0, "bytes": 0} for result in case["output"]]
        assert_matches(cli.run_json(*case["arguments"], "--cache-dir", "cache"), expected)
    assert sorted(Path("cache").glob("*/*/*/*.h5")) == shards


def test_importing_the_same_embeddings_selects_the_stored_import(cli):
    case = EXPECTED["import"]
    assert_matches(cli.run_json(*case["arguments"], "--cache-dir", "cache"), case["output"])
    assert czsl_cache.read_features("imported/labels.csv", "own-embeddings")["features"].shape == (144, 8)


def test_a_labels_csv_gets_the_recorded_split(cli):
    assert compute_splits(cli, LABELS, "image") == EXPECTED["splits"][LABELS]


def test_the_split_of_a_run_is_written_and_its_record_in_the_cache_has_no_effect(cli):
    assert compute_splits(cli, "runs/finished/catalogue", "image") == EXPECTED["splits"]["recorded"]
    with_record = compute_splits(cli, CATALOGUE, "Photo")
    shutil.rmtree("cache")
    assert with_record == compute_splits(cli, CATALOGUE, "Photo") != EXPECTED["splits"]["recorded"]


@pytest.mark.parametrize("name", EXPECTED["eval"])
def test_eval_gives_the_recorded_metrics(cli, name):
    for case in EXPECTED["eval"][name]:
        assert_matches(cli.run_json(*case["arguments"]), case["output"])


@pytest.mark.parametrize("name", EXPECTED["predict"])
def test_predict_gives_the_recorded_pairs_and_tags_without_the_cache(cli, name):
    shutil.rmtree("cache")
    for case in EXPECTED["predict"][name]:
        assert_matches(cli.run_json(*case["arguments"]), case["output"], PROBABILITY_TOLERANCE)


def test_runs_lists_the_recorded_values(cli):
    actual = cli.run_json(*EXPECTED["runs"]["arguments"])
    expected = EXPECTED["runs"]["output"]
    assert len(actual) == len(expected)
    assert_matches(index_records(actual, "run"), index_records(expected, "run"), tolerance=1e-9)


def test_report_shows_the_recorded_auc_of_the_runs_and_the_sweep(cli):
    results = [case["output"] for case in EXPECTED["train"].values()]
    sweep = EXPECTED["sweep"]["output"]
    cli("report", *(result["run"] for result in results), sweep["sweep"])
    page = Path("report.html").read_text()
    pair_table = page.partition('id="summary"')[2]
    for result in [*results, sweep["winner"]]:
        row = pair_table.partition(f">{Path(result['run'])}</a>")[2].partition("</tr>")[0]
        assert f"<b>{result['test']['closed']['auc']:.1f}</b>" in row
    for column in EXPECTED["train"]["catalogue"]["output"]["tags"]["test"]["columns"]:
        assert column in page
    for setting in sweep["best"]["settings"]:
        assert f"<figcaption>{setting}:" in page


@pytest.mark.parametrize("name", EXPECTED["train"])
def test_resume_recognises_a_finished_run_without_training(cli, name):
    case = EXPECTED["train"][name]
    directory = Path(case["output"]["run"])
    contents = {path: path.read_bytes() for path in directory.iterdir()}
    assert read_json(directory, "run.json")["definition"] == case["definition"]
    result = cli.run_json(*case["arguments"], "--out", directory, "--resume")
    assert_matches(result, case["output"], tolerance=0)
    assert result["seconds"] == case["output"]["seconds"]
    assert {path: path.read_bytes() for path in directory.iterdir()} == contents


def test_an_unfinished_run_resumes_to_the_result_of_an_uninterrupted_run(cli):
    case = EXPECTED["uninterrupted"]
    (first_epoch,) = read_json("runs/unfinished/run.json")["epochs"]
    result = cli.run_json(*case["arguments"], "--out", "runs/unfinished", "--resume")
    # The novelty model is fitted after the last epoch, so it is today's, which flags other test images.
    expected_output = case["output"] | {"tags": {"val": case["output"]["tags"]["val"]}}
    assert_training_matches(result, case | {"output": expected_output})
    assert read_json("runs/unfinished/run.json")["epochs"][0] == first_epoch  # Its duration shows that it is reused.


@pytest.mark.parametrize("name", ["catalogue", "siglip", "imported", *PLUGIN_RUNS])
def test_a_new_run_has_the_recorded_settings_and_losses(cli, name):
    case = EXPECTED["train"][name]
    assert_training_matches(train_on_recorded_split(cli, case), case)


def test_a_users_head_computes_its_memoized_statistics_again(cli):
    for directory in list(Path("cache").glob("*/derived")):
        shutil.rmtree(directory)
    case = EXPECTED["train"]["plugin_clip"]
    assert_training_matches(train_on_recorded_split(cli, case), case)


def test_a_users_head_needs_trust_code_without_the_stored_trust_marker(cli):
    shutil.rmtree("state")
    Path("own_head.py").unlink()
    case = EXPECTED["eval"]["plugin_clip"][0]
    assert "--trust-code" in cli.get_refusal(*case["arguments"])
    assert_matches(cli.run_json(*case["arguments"], "--trust-code"), case["output"])


def test_a_sweep_resumes_and_continues_in_the_same_study(cli):
    case = EXPECTED["sweep"]
    resumed = cli.run_json(*case["arguments"], "--trials", 2)
    assert_matches(resumed, case["output"], tolerance=0)
    assert resumed["trials"] == case["output"]["trials"]
    extended = cli.run_json(*case["arguments"], "--trials", 4)
    assert extended["study"] == case["output"]["study"]
    assert extended["trials"][:2] == case["output"]["trials"]
    assert_matches(extended, case["extended"])
    cli("report", extended["sweep"])
    assert str(Path(extended["winner"]["run"])) in Path("report.html").read_text()


@pytest.mark.parametrize("is_index_current", [True, False])
def test_search_gives_the_recorded_results_beside_the_stored_index(cli, is_index_current):
    (index_path,) = Path("cache").glob(f"*/derived/{format_index_name(ORIGINAL_DIRECTORY)}")
    if is_index_current:  # The name depends on the data set's absolute path, which unpacking changed.
        index_path.rename(index_path.with_name(format_index_name(Path.cwd())))
    for case in EXPECTED["search"]:
        expected = case["output"]
        actual = cli.run_json(*case["arguments"], "--top", 144)
        # Images with nearly equal scores may change order on another CPU.
        top_scores = [result["score"] for result in actual[: len(expected)]]
        assert_matches(top_scores, [result["score"] for result in expected], PROBABILITY_TOLERANCE)
        assert_matches(index_records(actual, "image"), index_records(expected, "image"), PROBABILITY_TOLERANCE)


def test_the_stored_export_gives_the_recorded_predictions():
    pytest.importorskip("onnxruntime")
    assert_matches(run_exported_script("exported"), EXPECTED["export"]["predictions"])


@pytest.mark.slow
def test_a_new_export_agrees_with_the_stored_export(cli):
    pytest.importorskip("onnxruntime")
    pytest.importorskip("onnxscript")
    cli(*EXPECTED["export"]["arguments"], "--out", "new-export")
    assert_matches(read_json("new-export/model.json"), read_json("exported/model.json"))
    assert_matches(run_exported_script("new-export"), EXPECTED["export"]["predictions"])


def test_a_siglip_sweeps_report_shows_the_effect_of_zero_shot(cli):
    Path("space.toml").write_text("[space]\nzero_shot = [0.0, 1.0, 4.0]")
    options = EXPECTED["train"]["siglip"]["arguments"][1:]
    cli("sweep", "space.toml", *options, "--out", "new-sweep")
    cli("report", "new-sweep", "--out", "report.html")
    assert "<figcaption>zero_shot:" in Path("report.html").read_text("utf-8")
