import json
import re
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
from helpers import FAST_SETTINGS, ROOT, format_set_options, join_process, read_rows, start_process, write_rows

import czsl_cache
from czsl_cache.backbones.text.tower import TextTower
from czsl_cache.data.splits import generation
from czsl_cache.evaluation.scoring import get_block_size
from czsl_cache.heads.ulao import Ulao
from czsl_cache.settings import parse_assignments
from czsl_cache.storage.tensors import compute_tensors_digest, read_tensors
from czsl_cache.tagging import assessment
from czsl_cache.training import loop, trainer
from czsl_cache.training.optimizer import Adam

SIGNAL_AT_STEP = """
import os
from czsl_cache.training import loop
from czsl_cache.training.step import TrainStep
loop.CHECKPOINT_SECONDS = {interval}
step = TrainStep.__call__
step_count = 0
def signal_and_step(self, *batches):
    global step_count
    if step_count <= {index} < step_count + len(batches):
        os.kill(os.getpid(), {signal})
    step_count += len(batches)
    step(self, *batches)
TrainStep.__call__ = signal_and_step
"""


@pytest.fixture
def train(dataset_directory, tiny_backbone):
    return [
        "train",
        "--head",
        "ulao",
        "--data",
        dataset_directory,
        "--backbone",
        tiny_backbone,
        *format_set_options(FAST_SETTINGS["ulao"]),
    ]


def read_record(run_directory):
    return json.loads(Path(run_directory, "run.json").read_text())


def read_weights_digest(run_directory, name="weights"):
    return compute_tensors_digest(read_tensors(Path(run_directory, f"{name}.safetensors"))[0])


def test_recorded_recipe_reproduces_the_run(cached_cli, train):
    result = cached_cli.run_json(*train, "--set", "epochs=4", "--set", "lr=1e-2")
    saved = read_record(result["run"])
    aucs = [epoch["val"]["auc"] for epoch in saved["epochs"]]
    assert (result["epoch"], result["val"]["closed"]["auc"]) == (1 + np.argmax(aucs), max(aucs))
    assert saved["settings"]["lr"] == 1e-2 and saved["versions"]["torch"] and saved["cache"]["identity"]["weights"]
    rerun = cached_cli.run_json("train", "--config", Path(result["run"], "recipe.toml"))
    assert rerun["run"] == result["run"] + "-2" and read_weights_digest(rerun["run"]) == read_weights_digest(
        result["run"]
    )


def test_training_does_not_depend_on_test_images(cli, dataset_copy, tiny_backbone):
    cli("extract", "--data", dataset_copy, "--backbone", tiny_backbone)
    options = ["--no-test", "--set", "feasibility=true", *format_set_options(FAST_SETTINGS["best"])]
    first = cli.run_json("train", "--data", dataset_copy, *options)
    assert first["test"] is None
    write_rows(
        dataset_copy / "labels.csv", [row for row in read_rows(dataset_copy / "labels.csv") if row["set"] != "test"]
    )
    second = cli.run_json("train", "--data", dataset_copy, *options)
    assert read_weights_digest(first["run"]) == read_weights_digest(second["run"])
    assert read_record(first["run"])["calibration"] == read_record(second["run"])["calibration"]
    assert "no test images" in cli.get_refusal("eval", second["run"])


@pytest.mark.parametrize(
    "arguments, message",
    [
        (["--set", "epoch=3"], "Did you mean 'epochs'"),
        (["--set", "lr=-1"], "lr = -1"),
        (["--set", "lr=nan"], "lr = nan"),
        (["--set", "hints=some"], "'exact'"),
        (["--set", "epochs"], "KEY=VALUE"),
        (["--head", "ulau"], "Did you mean 'ulao'"),
        (["--seeds", "0,x"], "0,1,2"),
        (["--seeds", "1,1"], "distinct"),
        (["--device", "abacus"], "not a device name"),
        (["--data", "nowhere"], "no file or directory"),
        (["--data", "cgqa"], "czsl data get cgqa"),
        (["--config", "absent.toml"], "no file absent.toml"),
        (["--backbone", "{resnet}"], "text tower"),
        (["--backbone", "clip-vit-b16"], "--backbone clip-vit-b16"),
        (["--set", "tokens=tokens"], "--for crop/tokens"),
    ],
)
def test_invalid_argument_is_refused_with_a_message(cached_cli, train, tiny_resnet, arguments, message):
    arguments = [argument.format(resnet=tiny_resnet) for argument in arguments]
    if arguments[0] in ("--head", "--data", "--backbone"):
        del train[(index := train.index(arguments[0])) : index + 2]
    assert message in cached_cli.get_refusal(*train, *arguments)


def test_options_override_the_recipe_and_the_recipe_overrides_defaults(cached_cli):
    Path("recipe.toml").write_text('head = "csp"\nseed = 3\nepochs = 1\n[settings]\nlr = 0.1\nmin_steps = 9\n')
    saved = read_record(cached_cli.run_json("train", "--config", "recipe.toml", "--set", "min_steps=1")["run"])
    assert saved["seed"] == 3
    assert saved["settings"].items() >= {"epochs": 1, "lr": 0.1, "min_steps": 1, "batch_size": 256}.items()


def test_a_loss_that_is_not_finite_stops_the_run(cached_cli, train):
    assert "The loss became" in cached_cli(*train, "--set", "lr=1e30", "--out", "run", status=1).err
    assert "--resume" in cached_cli.get_refusal("eval", "run")


@pytest.mark.slow
@pytest.mark.parametrize(
    "index, signal_number, interval, kept_count",
    [(1, signal.SIGKILL, 0, 0), (9, signal.SIGKILL, 0, 2), (13, signal.SIGKILL, 1e9, 1), (6, signal.SIGINT, 0, 1)],
)
def test_interrupted_run_resumes_to_the_same_weights(
    cached_cli, train, tmp_path, index, signal_number, interval, kept_count
):
    train = [*train, "--set", "epochs=4", "--set", f"average={signal_number == signal.SIGINT}".lower()]
    assert join_process(start_process(*train, "--out", tmp_path / "uninterrupted")) == 0
    interrupted_process = start_process(
        *train, prelude=SIGNAL_AT_STEP.format(index=index, signal=int(signal_number), interval=interval)
    )
    assert join_process(interrupted_process) == (1 if signal_number == signal.SIGINT else -signal.SIGKILL)
    (run_directory,) = (tmp_path / "runs").iterdir()
    before = read_record(run_directory)["epochs"]
    assert join_process(start_process(*train, "--resume")) == 0
    after = read_record(run_directory)["epochs"]
    uninterrupted = read_record("uninterrupted")["epochs"]
    assert len(before) == index // 4
    assert (
        sum(old == new for old, new in zip(before, after, strict=False)) == kept_count
    )  # A repeat differs in its seconds.
    assert [epoch["loss"] for epoch in after] == [epoch["loss"] for epoch in uninterrupted]
    assert read_weights_digest(run_directory) == read_weights_digest("uninterrupted")


def test_existing_output_directory_is_not_overwritten(cached_cli, train):
    first = cached_cli.run_json(*train, "--out", "run", "--no-test")
    assert "--resume" in cached_cli.get_refusal(*train, "--out", "run")
    assert "differs in its settings" in cached_cli.get_refusal(*train, "--out", "run", "--resume", "--set", "k=1")
    assert "--resume" not in cached_cli.get_refusal(*train, "--out", "run", "--set", "k=1")
    tested = cached_cli.run_json(*train, "--out", "run", "--resume")
    assert tested["val"] == first["val"] and tested["test"]
    Path("notes").mkdir()
    Path("notes/recipe.toml").write_text("mine")
    assert "not empty" in cached_cli.get_refusal(*train, "--out", "notes")


def test_missing_split_is_generated_and_auc_is_undefined_without_unseen_pairs(cli, dataset_copy, tiny_backbone):
    rows = read_rows(dataset_copy / "labels.csv")
    write_rows(dataset_copy / "labels.csv", [{name: row[name] for name in ("image", "attr", "obj")} for row in rows])
    cli("extract", "--data", dataset_copy, "--backbone", tiny_backbone)
    assert "gets a compositional split" in cli("train", "--head", "zeroshot").err
    write_rows(
        dataset_copy / "labels.csv",
        [row | {"set": ("train", "val", "test")[index % 3]} for index, row in enumerate(rows)],
    )
    output = cli("train", *format_set_options(FAST_SETTINGS["best"]), "--out", "run")
    assert "undefined" in output.out and read_record("run")["result"]["test"]["closed"]["auc"] is None
    (interval,) = cli.run_json("compare", "run")["runs"]
    assert interval["auc"] is None and interval["low"] <= interval["accuracy"] <= interval["high"]
    assert interval["accuracy"] == pytest.approx(read_record("run")["result"]["val"]["closed"]["seen"])
    cli("report", "run")


def test_large_open_world_is_deferred_to_eval_and_scored_in_blocks(cached_cli, train, monkeypatch, get_trained_run):
    get_trained_run("ulao")
    monkeypatch.setattr(assessment, "OPEN_WORLD_LIMIT", 11)
    result = cached_cli.run_json(*train)
    assert list(result["test"]) == ["closed"]
    expected = get_trained_run("ulao")["test"]["open"]
    assert cached_cli.run_json("eval", result["run"], "--world", "open").items() >= expected.items()
    assert 4 * get_block_size(278_362) * 278_362 < 100e6


def test_each_epoch_is_logged_to_tensorboard(cached_cli, train):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    cached_cli(*train, "--tensorboard", "--out", "run")
    logged = events.EventAccumulator("run/tensorboard").Reload().Scalars("loss")
    assert [event.value for event in logged] == pytest.approx([epoch["loss"] for epoch in read_record("run")["epochs"]])


def test_documented_head_trains_from_a_file_and_untrusted_code_is_refused(
    cached_cli, dataset_directory, tiny_backbone, monkeypatch
):
    Path("my_head.py").write_text(re.search(r"```python\n(.*?)```", (ROOT / "docs/own-head.md").read_text(), re.S)[1])
    result = cached_cli.run_json(
        "train", "--head", "my_head.py:MyHead", "--backbone", tiny_backbone, "--set", "epochs=1"
    )
    assert [row["run"] for row in cached_cli.run_json("runs", "--head", "my_head.py:MyHead")] == [result["run"]]
    assert f"{result['run']}/head.py:MyHead" in Path(result["run"], "recipe.toml").read_text()
    Path("my_head.py").unlink()
    assert cached_cli.run_json("eval", result["run"])["auc"] == result["test"]["closed"]["auc"]
    monkeypatch.setenv("XDG_STATE_HOME", "another-user")
    assert "--trust-code" in cached_cli.get_refusal("predict", result["run"], dataset_directory)
    assert len(cached_cli.run_json("predict", result["run"], dataset_directory, "--trust-code")) == 96


@pytest.mark.slow  # SCD's recipes use ResNet18.
def test_every_recipe_runs_for_a_few_steps(cli, dataset_directory, tiny_backbone, tmp_path):
    recipes = sorted((ROOT / "pipelines").rglob("*.toml"))
    for index, path in enumerate(recipes):
        text = re.sub(r"(?m)^data = .*\n", "", path.read_text())
        (tmp_path / "recipes").mkdir(exist_ok=True)
        (tmp_path / f"recipes/{index}.toml").write_text(text.replace("paper.utzappos", "paper.toy"))
    fast_options = format_set_options(
        {"epochs": 1, "max_steps": 2, "batch_size": 4, "width": 16, "hidden": 16, "finetune": "none"}
    )
    command = [
        "reproduce",
        "recipes",
        "--data",
        dataset_directory,
        "--backbone",
        tiny_backbone,
        "--seeds",
        "0",
        *fast_options,
    ]
    results = cli.run_json(*command)
    assert len(results) == len(recipes) > 40
    assert {44.3, 31.8, 29.5} <= {result["paper"].get("closed") for result in results}
    rerun = cli(*command)
    assert "Training" not in rerun.err and "44.3" in rerun.out


def test_summary_commands_do_not_import_torch(folders, get_trained_run):
    commands = [
        ["--help"],
        ["runs", get_trained_run("csp")["run"]],
        ["cache", "list"],
        ["compare", get_trained_run("csp")["run"]],
    ]
    script = f"from czsl_cache.cli import *; import sys; assert not any(run_command(czsl, c) for c in {commands!r})"
    subprocess.run(
        [sys.executable, "-c", script + "; assert 'torch' not in sys.modules"], check=True, capture_output=True
    )


def test_dataset_extracted_from_two_paths_is_not_ambiguous(cli, dataset_copy, dataset_directory, tiny_backbone):
    for source in (dataset_copy, dataset_copy / "labels.csv", dataset_directory):
        cli("extract", "--data", source, "--backbone", tiny_backbone, "--for", "zeroshot")
    assert cli.run_json("train", "--head", "zeroshot")["data"] in ("own", "toy")


@pytest.mark.parametrize("text", ['["crop", "pad"]', "[crop,pad]", "[ crop, pad ]"])
def test_list_setting_is_parsed_with_or_without_quotes(text):
    assert parse_assignments([f"views={text}"]) == {"views": ["crop", "pad"]}


def test_seeds_of_different_recipes_cannot_share_a_directory(cached_cli, train):
    cached_cli(*train, "--seeds", "0,1", "--out", "r")
    assert "differs in its settings" in cached_cli.get_refusal(*train, "--seeds", "2,3", "--out", "r", "--set", "k=1")
    assert sorted(path.name for path in Path("r").iterdir()) == ["seed-0", "seed-1"]
    cached_cli(*train, "--seed", 2, "--out", "r/seed-2", "--set", "k=1")
    assert "different recipes" in cached_cli.get_refusal("eval", "r")


@pytest.mark.parametrize("setting", ["zero_shot=0.5", "template={attr} {obj}"])
def test_a_setting_without_effect_is_refused(cached_cli, dataset_directory, setting, tiny_resnet):
    assert "has no effect" in cached_cli.get_refusal(
        "train", "--data", dataset_directory, "--backbone", tiny_resnet, "--set", setting
    )


def test_a_large_open_world_is_calibrated_without_encoding_all_its_prompts(cli, tiny_backbone, monkeypatch):
    rng = np.random.default_rng(0)
    word_count = 300
    attrs = np.tile(np.arange(word_count), 4)
    objs = np.repeat([0, 1, 0, 2], word_count)
    objs = (objs + attrs) % word_count
    splits = np.repeat(["train", "train", "val", "val"], word_count)
    images = [f"{index}.jpg" for index in range(len(attrs))]
    rows = zip(images, attrs, objs, splits, strict=True)
    write_rows("labels.csv", [{"image": i, "attr": f"a{a}", "obj": f"o{o}", "set": s} for i, a, o, s in rows])
    np.savez("all.npz", image=images, pooled=rng.normal(size=(len(images), 32)))
    cli("cache", "import", "all.npz", "--data", ".", "--backbone", tiny_backbone)
    encode = TextTower.encode_tokens
    prompts = []
    monkeypatch.setattr(TextTower, "encode_tokens", lambda self, batch: prompts.extend(batch) or encode(self, batch))
    cli("train", *format_set_options(FAST_SETTINGS["best"]), "--out", "run")
    assert 900 < len(prompts) == len(set(map(tuple, prompts))) < 4500
    assert read_record("run")["calibration"]["temperature"] != 1


def test_early_stopping_follows_the_patience_setting(cached_cli, train, monkeypatch):
    aucs = iter([10, 30, 20, 30, 99])
    monkeypatch.setattr(loop, "validate_head", lambda *_: {"auc": next(aucs)})
    result = cached_cli.run_json(*train, "--set", "epochs=9", "--set", "patience=2")
    assert result["epoch"] == 2 and len(read_record(result["run"])["epochs"]) == 4


@pytest.mark.parametrize(
    "schedule, expected",
    [
        ("cosine", (1 + np.cos(np.pi * np.arange(8) / 8)) / 2),
        ("constant", [1] * 8),
        ("step", np.repeat([1, 0.5, 0.25, 0.125], 2)),
    ],
)
def test_the_schedule_scales_each_step(cached_cli, train, monkeypatch, schedule, expected):
    factors = []
    step = Adam.step
    monkeypatch.setattr(Adam, "step", lambda self: factors.append(float(self._factor)) or step(self))
    cached_cli(*train, "--set", "text_interval=1", "--set", f"schedule={schedule}", "--device", "cpu")
    assert factors == pytest.approx(expected)


def test_a_scorer_of_the_wrong_shape_is_refused_with_both_shapes(cached_cli, train, monkeypatch):
    monkeypatch.setattr(Ulao, "scorer", lambda self, pairs: lambda features: features["pooled"])
    assert "returned (24, 32), not (images, pairs) = (24, 10)" in cached_cli.get_refusal(*train)


def test_errors_name_parameters_in_python_and_options_on_the_command_line(cached_cli, get_trained_run, train):
    run = get_trained_run("ulao")["run"]
    assert "Pass --resume, or another --out" in cached_cli.get_refusal(*train, "--out", run)
    with pytest.raises(czsl_cache.UserError, match="Pass resume=True, or another `out`"):
        czsl_cache.train("ulao", settings=FAST_SETTINGS["ulao"], out=run)


@pytest.mark.parametrize(
    "max_size, settings, expected", [(48, {}, (32, 3e-3)), (48, {"lr": 0.01}, (128, 0.01)), (47, {}, (128, 1e-3))]
)
def test_small_data_defaults_apply_together(cached_cli, tiny_backbone, monkeypatch, max_size, settings, expected):
    monkeypatch.setattr("czsl_cache.heads.best.Best.small_train_size", max_size)
    options = ["--backbone", tiny_backbone, *format_set_options(settings | {"epochs": 1, "max_steps": 1})]
    recorded = read_record(cached_cli.run_json("train", *options)["run"])["settings"]
    assert (recorded["bottleneck"], recorded["lr"]) == expected
    Path("sweep.toml").write_text("[space]\nlr = [0.02]")
    recorded = read_record(cached_cli.run_json("sweep", "sweep.toml", *options)["winner"]["run"])["settings"]
    assert (recorded["bottleneck"], recorded["lr"]) == (expected[0], 0.02)


@pytest.mark.parametrize("options", [[], ["--out", "runs/named"], ["--seeds", "0,1"]])
def test_a_run_of_an_earlier_release_resumes_on_its_own_split_and_defaults(
    cli, dataset_copy, tiny_backbone, monkeypatch, options
):
    rows = [{name: row[name] for name in ("image", "attr", "obj")} for row in read_rows(dataset_copy / "labels.csv")]
    write_rows(dataset_copy / "labels.csv", rows)
    cli("extract", "--data", dataset_copy, "--backbone", tiny_backbone, "--for", "best")
    train = ["train", *options, *format_set_options({"epochs": 1, "max_steps": 1})]
    complete_split = generation.complete_split
    with monkeypatch.context() as patch:  # The run starts with another split and other defaults, and no policy.
        patch.setattr(
            generation, "complete_split", lambda *arguments: replace(complete_split(*arguments, 1), split_origin=None)
        )
        patch.setattr("czsl_cache.heads.best.Best.small_train_size", 0)
        expected = cli.run_json(*train, "--runs-dir", "other") if "--out" not in options else None
        patch.setattr(trainer, "assess_head", Mock(side_effect=KeyboardInterrupt))
        cli(*train, status=1)
    (directory,) = Path("runs").iterdir()
    write_rows(dataset_copy / "labels.csv", [rows[0] | {"obj": "star"}, *rows[1:]])
    assert "other" in cli.get_refusal(
        "train", *train[1 + len(options) :], "--resume", "--out", min(directory.rglob("run.json")).parent
    )
    write_rows(dataset_copy / "labels.csv", rows)
    result = cli.run_json(*train, "--resume")
    assert Path(result["run"]).resolve() == directory.resolve() and result["test"] == (expected or result)["test"]
