import gc
import json
import os
import signal
import tomllib
import uuid
import weakref
from pathlib import Path

import optuna
import pytest
from helpers import FAST_SETTINGS, format_set_options, join_process, start_process, wait_until

from czsl_cache.experiments import plan
from czsl_cache.experiments import trials as trial_module
from czsl_cache.heads.registry import get_builtin_heads
from czsl_cache.training.step import TrainStep

# Logs each trial that ends, and with `hang` stops in the middle of the worker's second trial.
LOG_TRIALS = """
import time
from czsl_cache.experiments.sweep import SweepRunner
run_trial = SweepRunner._run_trial
completed = []
def run_and_log_trial(self, trial, number):
    value = run_trial(self, trial, number)
    if {hang} and completed:
        open({log!r} + ".hung", "w").close()
        time.sleep(120)
    completed.append(number)
    with open({log!r}, "a") as file:
        print(number, file=file)
    return value
SweepRunner._run_trial = run_and_log_trial
"""


@pytest.fixture
def sweep(dataset_directory, tiny_backbone):
    return [
        "sweep",
        "--data",
        dataset_directory,
        "--backbone",
        tiny_backbone,
        *format_set_options(FAST_SETTINGS["csp"]),
    ]


def write_sweep(text):
    Path("sweep.toml").write_text(f'head = "csp"\n{text}')
    return Path("sweep.toml").absolute()


@pytest.mark.parametrize("head", sorted(get_builtin_heads()))
def test_each_head_sweeps_its_default_space_and_its_best_trial_is_reproduced(
    cached_cli, dataset_directory, tiny_backbone, head, tiny_resnet
):
    options = [
        "--head",
        head,
        "--data",
        dataset_directory,
        "--backbone",
        tiny_resnet if head == "scd" else tiny_backbone,
    ]
    result = cached_cli.run_json("sweep", *options, *format_set_options(FAST_SETTINGS[head]), "--trials", 3)
    assert len({json.dumps(trial["settings"]) for trial in result["trials"]}) == 3
    assert result["best"]["value"] == max(trial["value"] for trial in result["trials"])
    rerun = cached_cli.run_json("train", "--config", result["recipe"])
    assert rerun["val"]["closed"]["auc"] == result["best"]["value"] and rerun["test"] == result["winner"]["test"]
    assert len(cached_cli.run_json("runs", result["sweep"])) == 1


def test_the_ulao_search_file_runs(cli, dataset_directory, tiny_backbone):
    options = ["--data", dataset_directory, "--backbone", tiny_backbone]
    kinds = ("pooled", "layers", "spread", "grid", "tokens")
    cli("extract", *options, "--for", ",".join(f"{view}/{kind}" for view in ("crop", "pad") for kind in kinds))
    path = Path(__file__).parents[2] / "sweeps/ulao.toml"
    settings = format_set_options(FAST_SETTINGS["ulao"])
    trials = cli.run_json("sweep", path, *options, *settings, "--trials", 3, "--no-test")["trials"]
    assert [trial["state"] for trial in trials] == ["complete"] * 3
    assert trials[1]["settings"].keys() == tomllib.loads(path.read_text())["space"].keys()


def test_grid_runs_each_point_once_and_continues_after_failures(cached_cli, sweep, monkeypatch):
    fit = trial_module.fit_model

    def fit_or_fail(model, *arguments, **options):
        if model.head.settings.lr == 0.02:
            raise MemoryError("no room")
        return fit(model, *arguments, **options)

    monkeypatch.setattr(trial_module, "fit_model", fit_or_fail)
    grid = write_sweep('mode = "grid"\nseeds = [0, 1]\n[space]\nlr = [0.01, 0.02]\nword_dropout = [0.0, 0.1]')
    trials = cached_cli.run_json(*sweep, grid)["trials"]
    assert [tuple(trial["settings"].values()) for trial in trials] == [(0.01, 0), (0.01, 0.1), (0.02, 0), (0.02, 0.1)]
    assert [trial["error"] for trial in trials] == [None] * 2 + ["MemoryError: no room"] * 2
    assert trials[0]["value"] == pytest.approx(sum(trials[0]["values"]) / 2)


@pytest.mark.parametrize("exception", [optuna.TrialPruned, MemoryError])
def test_pruned_or_failed_trial_frees_its_model_without_garbage_collection(
    cached_cli, sweep, monkeypatch, request, exception
):
    heads = weakref.WeakSet()
    live_head_counts = []

    def interrupt_fit(model, *arguments, **options):
        heads.add(model.head)
        live_head_counts.append(len(heads))
        raise exception

    monkeypatch.setattr(trial_module, "fit_model", interrupt_fit)
    request.addfinalizer(gc.enable)
    gc.disable()
    cached_cli(*sweep, "--head", "csp", "--trials", 3, status=1)
    assert live_head_counts == [1, 1, 1]


@pytest.mark.slow
def test_search_prunes_trials_and_resumes_with_a_larger_budget(cached_cli, sweep):
    search = write_sweep("[space]\nlr = { low = 1e-5, high = 1e-1, log = true }\nmin_steps = { low = 1, high = 4 }")
    first = cached_cli.run_json(*sweep, search, "--set", "epochs=3", "--trials", 2, "--no-test")
    second = cached_cli.run_json(*sweep, search, "--set", "epochs=3", "--trials", 14)
    assert first["winner"]["test"] is None and second["winner"]["test"]
    assert second["trials"][:2] == first["trials"] and len(second["trials"]) == 14
    assert {trial["state"] for trial in second["trials"]} == {"complete", "pruned"}
    assert len(cached_cli.run_json(*sweep, search, "--minutes", 0.005)["trials"]) < 50


def test_a_setting_without_effect_is_not_swept(cached_cli, dataset_directory, tiny_resnet):
    arguments = [
        "sweep",
        "--data",
        dataset_directory,
        "--backbone",
        tiny_resnet,
        *format_set_options(FAST_SETTINGS["best"]),
        "--trials",
        3,
    ]
    result = cached_cli.run_json(*arguments)
    assert [(trial["error"], list(trial["settings"])) for trial in result["trials"]] == [
        (None, ["lr", "dropout", "twin", "prior"])
    ] * 3
    Path("sweep.toml").write_text("[space]\nprior = [0.5, 1.0]\nzero_shot = [0.0, 0.25]")
    assert "Remove 'zero_shot' from [space]" in cached_cli.get_refusal(*arguments, "sweep.toml")


def test_the_best_recipe_names_its_store(cached_cli, sweep):
    result = cached_cli.run_json(*sweep, "--head", "csp", "--trials", 1)
    record = json.loads(Path(result["winner"]["run"], "run.json").read_text())
    assert tomllib.loads(Path(result["recipe"]).read_text())["store"] == record["cache"]["id"]


def test_different_folds_create_a_new_study(cached_cli, sweep, monkeypatch):
    arguments = [*sweep, "--head", "csp", "--folds", 2, "--trials", 1]
    make_folds = plan.make_grouped_folds
    study = cached_cli.run_json(*arguments)["study"]
    assert cached_cli.run_json(*arguments)["study"] == study
    monkeypatch.setattr(plan, "make_grouped_folds", lambda *values: make_folds(*values[:-1], 3)[:2])
    assert cached_cli.run_json(*arguments)["study"] != study


def test_folds_never_read_a_test_row(cached_cli, sweep, monkeypatch):
    from czsl_cache.cache.reader import FeatureTable

    take = FeatureTable.take
    read = set()
    monkeypatch.setattr(FeatureTable, "take", lambda self, rows: read.update(rows.tolist()) or take(self, rows))
    result = cached_cli.run_json(*sweep, "--head", "csp", "--folds", 3, "--trials", 2, "--no-test")
    assert len(result["best"]["values"]) == 3 and len(read) == 72


@pytest.mark.parametrize(
    "text, message",
    [
        ("[space]\nrate = [1]", "Unknown setting 'rate'"),
        ("[space]\nlr = [0.1, -1]", "lr = -1"),
        ("[space]\nlr = { low = 1, hihg = 2 }", "Did you mean 'high'"),
        ("[space]\nlr = []", "no values"),
        ('mode = "grid"', "list of values"),
        ('storage = "nonsense"', "--storage"),
        ("folds = 40", "too few pairs"),
    ],
)
def test_invalid_sweep_is_refused_before_any_trial(cached_cli, sweep, text, message):
    assert message in cached_cli.get_refusal(*sweep, write_sweep(text))


@pytest.mark.slow
@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGINT])
def test_sweep_resumes_after_interrupt(cached_cli, sweep, tmp_path, signal_number):
    arguments = [*sweep, write_sweep("heartbeat = 1\ntrials = 4\nprune = false")]
    log = str(tmp_path / "log")
    worker = start_process(*arguments, prelude=LOG_TRIALS.format(log=log, hang=True))
    wait_until(Path(log + ".hung").exists)
    os.kill(worker.pid, signal_number)
    assert join_process(worker) != 0
    assert join_process(start_process(*arguments, prelude=LOG_TRIALS.format(log=log, hang=False))) == 0
    assert sorted(Path(log).read_text().split()) == list("0123")


@pytest.mark.slow
def test_workers_on_one_machine(cached_cli, sweep):
    result = cached_cli.run_json(*sweep, "--head", "csp", "--trials", 4, "--workers", 2)
    assert [trial["trial"] for trial in result["trials"]] == [0, 1, 2, 3]


@pytest.mark.slow
@pytest.mark.parametrize("storage", ["file", "postgresql"])
def test_workers_share_a_study_and_one_is_killed(cached_cli, sweep, tmp_path, storage):
    arguments = [*sweep, write_sweep("heartbeat = 1\ntrials = 12\nprune = false"), "--seeds", uuid.uuid4().int % 2**31]
    url = os.environ.get("CZSL_TEST_STORAGE")
    if storage == "postgresql" and not url:
        pytest.skip("CZSL_TEST_STORAGE names no PostgreSQL database")
    shared = storage == "postgresql"
    storage_options = [
        ["--storage", url, "--out", tmp_path / f"machine-{n}"] if shared else ["--out", tmp_path / "machine-1"]
        for n in range(3)
    ]
    log = str(tmp_path / "log")
    killed_worker = start_process(*arguments, *storage_options[0], prelude=LOG_TRIALS.format(log=log, hang=True))
    wait_until(Path(log + ".hung").exists)
    other_workers = [
        start_process(*arguments, *options, prelude=LOG_TRIALS.format(log=log, hang=False))
        for options in storage_options[1:]
    ]
    killed_worker.kill()
    assert list(map(join_process, other_workers)) == [0, 0]

    assert sorted(map(int, Path(log).read_text().split())) == list(range(12))
    document = json.loads((tmp_path / "machine-1/sweep.json").read_text())
    assert [trial["state"] for trial in document["trials"]] == ["complete"] * 12
    assert len(list(tmp_path.glob("machine-*/trial-*"))) == 1
    url = url if shared else f"sqlite:///{tmp_path}/machine-1/study.db"
    study = optuna.load_study(study_name=document["study"], storage=url)
    killed_trial, retried_trial = (trial for trial in study.trials if trial.user_attrs.get("job") == 1)
    assert killed_trial.user_attrs["settings"] == retried_trial.user_attrs["settings"]


@pytest.fixture
def trained_settings(monkeypatch):
    """The settings of each training that has started."""
    calls = []
    create = TrainStep.__init__
    monkeypatch.setattr(
        TrainStep, "__init__", lambda self, model: calls.append(model.head.settings) or create(self, model)
    )
    return calls


@pytest.mark.parametrize(
    "head, space, training_count",
    [
        ("best", "prior = [0.0, 0.8, 3.0]\ntwin = [0.0, 1.0]\nzero_shot = [0.0, 2.0]", 1),
        ("best", "prior = { low = 0, high = 3 }\nzero_shot = { low = 0, high = 3 }", 1),
        # At its default `lr`, ULAO stays near chance for these few steps, and each `score` gives the same AUC.
        ("ulao", 'score = ["probability", "log", "logsum"]\nlr = [0.01]', 1),
        ("best", "prior = [0.0, 3.0]\nlr = [0.01, 0.001]\ntwin = [0.0, 1.0]", 2),
    ],
)
def test_trials_that_differ_only_in_scoring_settings_share_a_training(
    cached_cli, dataset_directory, tiny_backbone, trained_settings, head, space, training_count
):
    options = ["--head", head, "--data", dataset_directory, "--backbone", tiny_backbone]
    options += format_set_options(FAST_SETTINGS[head] | {"epochs": 3})
    result = cached_cli.run_json("sweep", write_sweep(f"trials = 12\n[space]\n{space}"), *options)
    assert len(trained_settings) in (training_count, 2 * training_count - 1)  # Only the last training is kept.
    assert len({trial["value"] for trial in result["trials"]}) > 1
    for trial in [*result["trials"][-2:], result["best"]]:
        run = cached_cli.run_json("train", *options, *format_set_options(trial["settings"]))
        assert run["val"]["closed"]["auc"] == pytest.approx(trial["value"])
    assert (run["epoch"], run["test"]) == (result["winner"]["epoch"], result["winner"]["test"])


def test_early_stopping_prevents_sharing_a_training(cached_cli, sweep, trained_settings):
    cached_cli(
        *sweep, write_sweep("[space]\nprior = [0.0, 3.0]"), "--head", "best", "--set", "patience=1", "--set", "hidden=8"
    )
    assert [settings.prior for settings in trained_settings[:2]] == [0, 3]
