import json
import tomllib
from pathlib import Path

import pytest
from helpers import FAST_SETTINGS, format_set_options

from czsl_cache.experiments import trials as trial_module


@pytest.fixture
def options(dataset_directory):
    return ["--data", dataset_directory, *format_set_options(FAST_SETTINGS["best"])]


def write_space(**axes):
    Path("sweep.toml").write_text("\n".join(["[space]", *(f"{k} = {json.dumps(v)}" for k, v in axes.items())]))
    return "sweep.toml"


def test_a_search_starts_with_each_backbone_and_its_own_defaults(cached_cli, options, tiny_backbone, tiny_resnet):
    backbones = [tiny_resnet, tiny_backbone]
    arguments = ["sweep", *options, "--backbone", backbones[0], "--backbone", backbones[1], "--trials"]
    result = cached_cli.run_json(*arguments, 2)
    assert [trial["settings"]["backbone"] for trial in result["trials"]] == backbones
    for trial, backbone in zip(result["trials"], backbones, strict=True):
        run = cached_cli.run_json("train", *options, "--backbone", backbone, "--no-test")
        assert run["val"]["closed"]["auc"] == pytest.approx(trial["value"])
    recipe = tomllib.loads(Path(result["recipe"]).read_text())
    assert recipe["backbone"] == result["winner"]["backbone"] == result["best"]["settings"]["backbone"]
    assert cached_cli.run_json("train", "--config", result["recipe"])["test"] == result["winner"]["test"]

    for record in Path(result["sweep"]).glob(".*.czsl"):  # As after copying only the visible files.
        record.unlink()
    extended = cached_cli.run_json(*arguments, 4)
    assert extended["trials"][:2] == result["trials"] and not any(trial["error"] for trial in extended["trials"])
    cached_cli("report", result["sweep"], "--out", "report.html")
    assert "<figcaption>backbone: " in Path("report.html").read_text()


def test_a_grid_compares_backbones_on_the_same_folds(cached_cli, options, tiny_backbone, monkeypatch, tiny_resnet):
    create_model = trial_module.create_model
    folds = {}

    def record_fold(head_class, settings, cached, fold, seed):
        folds.setdefault(cached.store.name, []).append((cached.keys.tolist(), fold.split.tolist()))
        return create_model(head_class, settings, cached, fold, seed)

    monkeypatch.setattr(trial_module, "create_model", record_fold)
    space = write_space(zero_shot=[0.1, 0.5], backbone=[tiny_backbone, f"{tiny_resnet}/"])  # Not canonical.
    result = cached_cli.run_json("sweep", space, *options, "--folds", 2, "--no-test")
    assert [(*trial["settings"].values(), trial["error"]) for trial in result["trials"]] == [
        (backbone, weight, None) for backbone in (tiny_backbone, tiny_resnet) for weight in (0.1, 0.5)
    ]
    assert folds[tiny_backbone] == folds[tiny_resnet] and len(folds[tiny_resnet]) == 2


def test_the_option_replaces_the_backbones_of_the_file(cached_cli, options, tiny_backbone, tiny_resnet):
    space = write_space(backbone=[tiny_backbone, "clip-vit-b16"])
    result = cached_cli.run_json("sweep", space, *options, "--backbone", tiny_resnet, "--no-test")
    assert [trial["settings"] for trial in result["trials"]] == [{"backbone": tiny_resnet}]


@pytest.mark.parametrize(
    "axes, message",
    [
        ({"backbone": ["{resnet}", "clip-vit-b16"]}, "--backbone clip-vit-b16"),
        ({"backbone": ["{resnet}"], "views": [["crop"], ["aspect"]]}, "the view 'aspect'"),
        ({"backbone": ["{resnet}", "resnet81"]}, "Unknown backbone"),
        ({"backbone": []}, "list of backbone names"),
        ({"backbone": [1]}, "list of backbone names"),
    ],
)
def test_an_unusable_backbone_is_refused_before_any_trial(cached_cli, options, folders, tiny_resnet, axes, message):
    backbones = [tiny_resnet if name == "{resnet}" else name for name in axes["backbone"]]
    assert message in cached_cli.get_refusal("sweep", write_space(**axes | {"backbone": backbones}), *options)
    assert not list(folders.runs.rglob("study.db"))
