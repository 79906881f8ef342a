"""Every command gives the CPU's result on an accelerator: the GPU or, without one, the simulator."""

import os
import shlex
import shutil
from multiprocessing.process import BaseProcess
from pathlib import Path

import click
import numpy as np
import pytest
import simulator
import torch
from helpers import FAST_SETTINGS, HEADS, ROOT, format_set_options, get_deterministic_settings, write_catalogue

import czsl_cache
from czsl_cache.artifacts.run import Run
from czsl_cache.cli import czsl
from czsl_cache.experiments import sweep
from czsl_cache.extraction import encoder

VOLATILE_KEYS = {"seconds", "training_seconds", "device", "bytes", "finished", "started"}
COMMAND_LINES = {
    "extraction": [
        "data get {data}",
        "data check {data}",
        "data split {data}/labels.csv --out split.csv",
        "extract --data {data} --backbone {clip} --for crop/tokens,aspect/pooled,aspect/layers,aspect/spread",
        "train --head best --data {data} --backbone {clip} {best} --set 'views=[\"aspect\"]'",
        "cache list",
        "cache verify",
        "cache remove {clip} --feature crop/tokens --yes",
    ],
    **{
        head: [
            f"settings {head}",
            f"train --head {head} --data {{data}} --backbone {backbone} {{{head}}} --out run --set feasibility=true",
            "eval run --world open --scores scores.npz",
            "score scores.npz",
            "predict run {data}/images/000.png {data}/images/117.png",
            "search run red --data {data} --top 3",
        ]
        for head, backbone in [(name, "{resnet}" if name == "scd" else "{clip}") for name in HEADS]
    },
    "catalogue": [
        "data init {catalogue}/table.csv --images {data}/images --image-column Photo --obj-column Shape "
        "--attr-column Colour --out described.toml",
        "train --data {catalogue} --backbone {clip} {best} --refit --out run",
        "eval run --data {data}",
        "eval run --set prior=0",
        "predict run {data}/images/000.png --target-precision 0.6",
        "predict run {data}/images/000.png --pairs {pairs}",
        "audit --data {catalogue} --backbone {clip} --top 3",
        "search run 'red circle' --data {catalogue} --top 3",
        "search run 'something unheard of' --data {catalogue} --top 3",
        "search run {data}/images/000.png --data {catalogue} --top 3",
    ],
    "filling": [
        "train --data {catalogue}/unsplit.toml --backbone {clip} {best} --out run",
        "fill run --data {catalogue}/unsplit.toml --out filled.csv",
        "data next run --data {catalogue}/unsplit.toml --count 1",
        "data apply {labels} --data {catalogue} --out labelled.csv",
        "search red --data {data} --backbone {clip} --top 3",
        "search {data}/images/000.png --data {data} --backbone {clip} --top 1",
    ],
    "experiments": [
        "train --head csp --data {data} --backbone {clip} {csp} --seeds 0,1 --no-test --out first",
        "train --head csp --data {data} --backbone {clip} {csp} --seeds 0,1 --resume --out first",
        "reproduce {root}/pipelines/ulao-table3/2-c-ao.toml --data {data} --backbone {clip} {ulao} --seeds 0",
        "sweep {grid} --data {data} --backbone {clip} {best} --folds 2 --workers 1 --out sweep",
        "runs first",
        "compare first/seed-0 first/seed-1",
        "report first --out report.html",
    ],
    "import": [
        "cache import {embeddings} --data {data} --backbone {clip}",
        "cache import {embeddings} --data {data} --backbone custom",
        "train --data {data} --backbone custom {best} --out run",
        "predict run {embeddings} --top 1",
    ],
    "export": [
        "train --data {data} --backbone {clip} {best} --out run",
        "export run --out exported",
    ],
    "adapters": [
        "train --data {data} --backbone {clip} {best} --set finetune=lora --set finetune_checkpointing=true "
        "--set finetune_lr=0.01 --set epochs=1 --out run",
        "predict run {data}/images/000.png",
    ],
    "finetuning": [
        "train --head scd --data {data} --backbone {resnet} {scd} --set finetune=last --set epochs=1 --out run",
        "predict run {data}/images/000.png",
    ],
}
SLOW_SCENARIOS = {"catalogue", "filling", "experiments", "export"}
SCENARIOS = [pytest.param(name, marks=pytest.mark.slow) if name in SLOW_SCENARIOS else name for name in COMMAND_LINES]


def list_commands(group=czsl):
    """Return each command by its words."""
    commands = {}
    for name, command in group.commands.items():
        if isinstance(command, click.Group):
            commands |= {f"{name} {subname}": subcommand for subname, subcommand in command.commands.items()}
        else:
            commands[name] = command
    return commands


def find_command_name(line):
    return next(name for name in list_commands() if f"{line} ".startswith(f"{name} "))


@pytest.fixture
def placeholders(tmp_path, dataset_directory, tiny_backbone, tiny_resnet, cached_folders):
    (tmp_path / "catalogue").mkdir()
    description = write_catalogue(tmp_path / "catalogue", dataset_directory)
    description.with_stem("unsplit").write_text(description.read_text().replace("set_column = 'set'", ""))
    (tmp_path / "labels.csv").write_text("image,Shape,accept,czsl chosen\n000.png,circle,,yes\n")
    (tmp_path / "pairs.csv").write_text("attr,obj\nred,circle\npurple,star\n")
    (tmp_path / "grid.toml").write_text("head = 'best'\n[space]\nprior = [0.0, 0.8]\nhidden = [16, 32]\n")
    features = czsl_cache.read_features(dataset_directory, tiny_backbone, folders=cached_folders)
    np.savez(tmp_path / "embeddings.npz", image=features["image"], pooled=features["features"])
    paths = {
        "root": ROOT,
        "data": dataset_directory,
        "clip": tiny_backbone,
        "resnet": tiny_resnet,
        "catalogue": tmp_path / "catalogue",
        "pairs": tmp_path / "pairs.csv",
        "labels": tmp_path / "labels.csv",
        "grid": tmp_path / "grid.toml",
        "embeddings": tmp_path / "embeddings.npz",
    }
    values = {name: shlex.quote(str(path)) for name, path in paths.items()}
    for head in HEADS:
        values[head] = shlex.join(format_set_options(get_deterministic_settings(head)))
    return values


def assert_documents_match(actual, expected, location):
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys(), location
        for key in expected.keys() - VOLATILE_KEYS:
            assert_documents_match(actual[key], expected[key], f"{location}.{key}")
    elif isinstance(expected, list):
        assert len(actual) == len(expected), location
        for index, items in enumerate(zip(actual, expected, strict=True)):
            assert_documents_match(*items, f"{location}[{index}]")
    elif isinstance(expected, float) and location.endswith((".hm", ".auc")):
        # The protocol puts each bias 1e-4 from an image's margin, so rounding can move another image across it.
        assert actual == pytest.approx(expected, abs=5), location
    elif isinstance(expected, float):
        assert actual == pytest.approx(expected, rel=5e-3, abs=5e-3), location
    elif not str(expected).startswith("tuned-"):  # A fine-tuned backbone's name has the digest of its weights.
        assert actual == expected, location


def test_every_command_is_listed():
    listed = {find_command_name(line) for lines in COMMAND_LINES.values() for line in lines}
    assert listed == list_commands().keys()


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_commands_give_the_cpu_results(scenario, accelerator, cli, placeholders, cached_folders, monkeypatch, tmp_path):
    monkeypatch.setattr(encoder, "select_dtype", lambda *_: torch.float32)  # `predict` has no option for it.
    directory = tmp_path / "working"
    for name in ("cache", "runs"):
        monkeypatch.setenv(f"CZSL_{name.upper()}", str(directory / name))

    def run_commands(device):
        shutil.copytree(cached_folders.cache, directory / "cache", ignore=shutil.ignore_patterns("derived"))
        monkeypatch.chdir(directory)
        documents = []
        for line in COMMAND_LINES[scenario]:
            arguments = shlex.split(line.format_map(placeholders))
            if any(parameter.name == "device" for parameter in list_commands()[find_command_name(line)].params):
                arguments += ["--device", device]
            documents.append(cli.run_json(*arguments))
        directory.rename(tmp_path / device)
        return documents

    expected_documents = run_commands("cpu")
    actual_documents = run_commands(accelerator)
    for line, actual, expected in zip(COMMAND_LINES[scenario], actual_documents, expected_documents, strict=True):
        assert_documents_match(actual, expected, line)
    outcome_paths = list((tmp_path / "cpu").rglob("outcomes.npz"))
    assert outcome_paths
    for path in outcome_paths:
        actual_outcomes = np.load(tmp_path / accelerator / path.relative_to(tmp_path / "cpu"))
        for name, values in np.load(path).items():
            np.testing.assert_allclose(actual_outcomes[name], values, rtol=0, atol=5e-3, err_msg=f"{path}: {name}")


@pytest.mark.parametrize("head", HEADS)
def test_the_defaults_use_the_accelerator_in_half_precision(
    head, accelerator, cli, dataset_directory, tiny_backbone, tiny_resnet
):
    options = ["--data", dataset_directory, "--backbone", tiny_resnet if head == "scd" else tiny_backbone]
    cli("extract", *options, "--for", head)
    trained = cli("train", "--head", head, *options, *format_set_options(FAST_SETTINGS[head]), "--out", "run")
    assert "eagerly" not in trained.err
    record = Run.read(Path("run")).record
    assert (record.device, record.precision) == (torch.get_device_module(accelerator).get_device_name(), "bfloat16")

    def predict_probabilities(*device_option):
        [result] = cli.run_json("predict", "run", dataset_directory / "images/000.png", "--top", 12, *device_option)
        return {(pair["attr"], pair["obj"]): pair["probability"] for pair in result["predictions"]}

    assert predict_probabilities() == pytest.approx(predict_probabilities("--device", "cpu"), abs=0.05)


@pytest.mark.slow
def test_sweep_workers_share_the_accelerator(accelerator, cached_cli, dataset_directory, tiny_backbone, monkeypatch):
    if accelerator == simulator.DEVICE_TYPE:
        monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests/simulator/site"), prepend=os.pathsep)
    monkeypatch.setattr(sweep, "get_free_bytes", lambda device: 20 << 30)
    exit_codes = []
    join = BaseProcess.join
    monkeypatch.setattr(BaseProcess, "join", lambda process: (join(process), exit_codes.append(process.exitcode)))
    options = ["--data", dataset_directory, "--backbone", tiny_backbone, *format_set_options(FAST_SETTINGS["csp"])]
    result = cached_cli.run_json("sweep", "--head", "csp", *options, "--trials", 4)
    assert exit_codes == [0]
    assert [trial["state"] for trial in result["trials"]] == ["complete"] * 4
