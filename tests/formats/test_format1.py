"""Files written by the released code open, resume and give the results that it recorded.

`fixtures/make_format1.py` generates the files and the expected results.
"""

import json
import shutil
import tarfile
from pathlib import Path

import pytest
import tomli_w
import torch
from helpers import format_set_options

import czsl_cache

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "fixtures" / "format1"
EXPECTED = json.loads((FIXTURE_DIRECTORY / "expected.json").read_text())
LOSS_TOLERANCE = 1e-3
"""Relative; float32 kernels round differently on different CPUs."""
TIMING_KEYS = {"seconds", "training_seconds"}
SPACE = {
    "lr": {"low": 1e-4, "high": 3e-3, "log": True},
    "word_lr": {"low": 3e-4, "high": 1e-2, "log": True},
    "word_dropout": {"low": 0.0, "high": 0.3},
    "dropout": {"low": 0.0, "high": 0.5},
    "r_k": {"low": 0.05, "high": 0.9},
    "r_m": {"low": 0.1, "high": 1.0},
    "r_c": {"low": 0.0, "high": 0.6},
    "alpha": {"low": 0.05, "high": 0.8},
}
"""ULAO's released default space, which is part of a study's identity."""


@pytest.fixture(autouse=True)
def released_files(folders, tmp_path):
    """Unpack the fixtures into the working directory, which differs from the one they were written in."""
    with tarfile.open(FIXTURE_DIRECTORY / "files.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")


def flatten_document(document, prefix=""):
    if not isinstance(document, dict | list):
        return {prefix: document}
    items = document.items() if isinstance(document, dict) else enumerate(document)
    parts = [flatten_document(value, f"{prefix}/{key}") for key, value in items if key not in TIMING_KEYS]
    return {path: value for part in parts for path, value in part.items()}


def assert_matches(actual, expected, tolerance=1e-3):
    """Assert that `actual` has every value of `expected` except timings. It may have additional keys."""
    actual = flatten_document(actual)
    expected = flatten_document(expected)
    assert {path: actual.get(path, "absent") for path in expected} == pytest.approx(expected, abs=tolerance)


def get_metrics(result):
    return {key: result[key] for key in ("epoch", "val", "test")}


def read_settings(run_directory):
    return json.loads(Path(run_directory, "run.json").read_text())["settings"]


def read_losses(run_directory):
    return [epoch["loss"] for epoch in json.loads(Path(run_directory, "run.json").read_text())["epochs"]]


def test_the_cache_verifies_and_extract_encodes_nothing(cli):
    shards = sorted(Path("cache").glob("*/*/*/*.h5"))
    assert cli.run_json("cache", "verify")["damaged"] == []
    results = cli.run_json(*EXPECTED["extract"])
    assert [(result["images"], result["encoded"]) for result in results] == [(96, 0), (96, 0)]
    assert sorted(Path("cache").glob("*/*/*/*.h5")) == shards
    assert len(cli.run_json("cache", "list")["backbones"]) == 2
    assert czsl_cache.read_features("toy", "open_clip:local-dir:clip")["features"].shape == (96, 16)


def test_training_reads_the_cache_without_the_images(cli):
    shutil.rmtree("toy/images")
    case = EXPECTED["train"]["zeroshot"]
    assert_matches(get_metrics(cli.run_json(*case["arguments"])), get_metrics(case["output"]))


@pytest.mark.parametrize("head", EXPECTED["eval"])
def test_eval_gives_the_recorded_metrics(cli, head):
    for case in EXPECTED["eval"][head]:
        assert_matches(cli.run_json(*case["arguments"]), case["output"])


@pytest.mark.parametrize("head", EXPECTED["predict"])
def test_predict_gives_the_recorded_probabilities(head, monkeypatch):
    # The probabilities are recorded in float32, and the backbone uses bfloat16 where the CPU has it.
    capabilities = {name: "bf16" not in name and value for name, value in torch.cpu.get_capabilities().items()}
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)
    expected = EXPECTED["predict"][head]["output"]
    predictor = czsl_cache.load_run(f"runs/finished/{head}", device="cpu")
    assert_matches(predictor.predict([entry["image"] for entry in expected]), expected)


@pytest.mark.parametrize("command", ["runs", "compare"])
def test_summaries_give_the_recorded_values(cli, command):
    assert_matches(cli.run_json(*EXPECTED[command]["arguments"]), EXPECTED[command]["output"], tolerance=1e-9)


def test_report_shows_the_recorded_auc_of_runs_and_sweeps(cli):
    results = [case["output"] for case in EXPECTED["train"].values()]
    sweeps = [case["output"] for case in EXPECTED["sweeps"].values()]
    cli("report", *(result["run"] for result in results), *(sweep["sweep"] for sweep in sweeps))
    page = Path("report.html").read_text()
    for result in results + [sweep["winner"] for sweep in sweeps]:
        row = page.partition(f">{Path(result['run'])}</a>")[2].partition("</tr>")[0]
        assert f"<b>{result['test']['closed']['auc']:.1f}</b>" in row
    assert "of the variance" not in page
    assert page.count("<figcaption>prior:") == 3
    assert page.count("<figcaption>zero_shot:") == 2  # It had no effect in the sweep without a text tower.


@pytest.mark.parametrize("head", EXPECTED["resume"])
def test_an_interrupted_run_resumes_to_the_recorded_losses(cli, head):
    case = EXPECTED["resume"][head]
    record_path = Path(case["output"]["run"], "run.json")
    finished_epochs = json.loads(record_path.read_text())["epochs"]
    result = cli.run_json(*case["arguments"])
    assert len(finished_epochs) == 1 and json.loads(record_path.read_text())["epochs"][:1] == finished_epochs
    assert read_losses(result["run"]) == pytest.approx(case["losses"], rel=LOSS_TOLERANCE)
    assert_matches(get_metrics(result), get_metrics(case["output"]))


@pytest.mark.parametrize("head", EXPECTED["train"])
def test_a_seeded_run_matches_the_recorded_loss_curve(cli, head):
    """ULAO's defaults have changed, so it is given the recorded settings. They name no text interval."""
    case = EXPECTED["train"][head]
    settings = read_settings(case["output"]["run"]) if head == "ulao" else {}
    result = cli.run_json(*case["arguments"], *format_set_options(settings))
    assert read_losses(result["run"]) == pytest.approx(case["losses"], rel=LOSS_TOLERANCE)
    assert_matches(get_metrics(result), get_metrics(case["output"]))


def test_earlier_defaults_apply_only_to_resuming_an_earlier_run(cli):
    case = EXPECTED["train"]["ulao"]
    earlier_run = Path(shutil.copytree(case["output"]["run"], "runs/toy-ulao-open_clip-local-dir-clip-000000"))
    assert Path(cli.run_json(*case["arguments"], "--resume")["run"]).samefile(earlier_run)
    new_run = cli.run_json(*case["arguments"])["run"]
    assert read_settings(new_run)["tokens"] == "layers" != read_settings(earlier_run)["tokens"]
    assert cli.run_json(*case["arguments"], "--resume")["run"] == new_run


def test_a_sweep_with_earlier_defaults_continues_its_study(cli):
    case = EXPECTED["train"]["ulao"]
    sweep = ["sweep", *case["arguments"][1:], "--out", "sweep"]
    Path("earlier.toml").write_text(tomli_w.dumps({"settings": read_settings(case["output"]["run"]), "space": SPACE}))
    started = cli.run_json(*sweep, "earlier.toml", "--trials", 1)
    continued = cli.run_json(*sweep, "--trials", 2)
    assert (continued["study"], continued["trials"][:1]) == (started["study"], started["trials"])
    assert read_settings(continued["winner"]["run"])["tokens"] == "grid"


def test_a_sweep_continues_with_a_larger_budget(cli):
    case = EXPECTED["sweeps"]["val"]
    result = cli.run_json(*case["arguments"], "--trials", 5)
    assert result["study"] == case["output"]["study"] and result["trials"][:3] == case["output"]["trials"]
    assert_matches(result["trials"], case["extended"]["trials"])
    assert_matches(get_metrics(result["winner"]), get_metrics(case["extended"]["winner"]))


def test_a_sweep_that_varied_an_inactive_setting_continues_without_it(cli):
    case = EXPECTED["sweeps"]["no_text"]
    result = cli.run_json(*case["arguments"], "--trials", 4)
    assert result["study"] == case["output"]["study"]
    assert [trial["value"] for trial in result["trials"][:3]] == [trial["value"] for trial in case["output"]["trials"]]
    assert [(trial["error"], "zero_shot" in trial["settings"]) for trial in result["trials"]] == [(None, False)] * 4
    retrained = cli.run_json("train", "--config", result["recipe"], "--device", "cpu")
    assert retrained["val"]["closed"]["auc"] == pytest.approx(result["best"]["value"])


def test_new_trials_do_not_join_a_study_on_ungrouped_folds(cli):
    case = EXPECTED["sweeps"]["folds"]
    assert "--overwrite" in cli.get_refusal(*case["arguments"], "--trials", 2)
    result = cli.run_json(*case["arguments"], "--trials", 2, "--overwrite")
    assert result["study"] != case["output"]["study"] and len(result["trials"]) == 2


@pytest.mark.parametrize(
    "name, old, new",
    [
        ("best.toml", "epochs = 4", "epochs = 40"),
        ("best.toml", "[settings]", "# Tuned by me.\n[settings]"),
        ("best.toml", '/toy"', '/shoes"'),
        ("sweep.json", '"format": 1,', '"format": 1, "note": "mine",'),
    ],
)
def test_a_sweep_keeps_an_edited_file(cli, name, old, new):
    path = Path("runs/sweeps/val", name)
    path.write_text(edited := path.read_text().replace(old, new))
    assert name in cli.get_refusal(*EXPECTED["sweeps"]["val"]["arguments"], "--trials", 4)
    assert path.read_text() == edited
