"""A user's head and its data files are frozen at launch, stored with the run, and part of its identity."""

import json
import runpy
import shutil
from pathlib import Path

import pytest
from helpers import FAST_SETTINGS, FEW_STEPS, format_set_options

import czsl_cache
from czsl_cache.artifacts.run import Run
from czsl_cache.experiments.sweep import SweepRunner
from czsl_cache.training import trainer

HEAD_SOURCE = """
import json
from pathlib import Path
import torch.nn.functional as F
from torch import nn
from czsl_cache.heads import Head

class MyHead(Head):
    data_files = ["tables/scale.json"]

    def __init__(self, settings, context):
        super().__init__(settings, context)
        self.scale = json.loads(self.get_data_path("tables/scale.json").read_text())
        self.sizes = [len(self.vocabulary.attrs), len(self.vocabulary.objs)]
        self.net = nn.Linear(context.shapes["pooled"][0], sum(self.sizes))

    def logits(self, features):
        return (self.scale * self.net(features["pooled"].float())).split(self.sizes, 1)

    def loss(self, batch):
        attr, obj = self.logits(batch.features)
        return F.cross_entropy(attr, batch.attr) + F.cross_entropy(obj, batch.obj)

    def scorer(self, pairs):
        attrs, objs = self.words_of(pairs)
        return lambda features: self.logits(features)[0][:, attrs] + self.logits(features)[1][:, objs]
"""
READ_DECLARED = 'self.get_data_path("tables/scale.json")'


@pytest.fixture
def options(cached_cli, dataset_directory, tiny_backbone):
    """The options that train the head in `source/`."""
    Path("source/tables").mkdir(parents=True)
    write_head()
    inputs = ["--head", "source/my_head.py:MyHead", "--data", dataset_directory, "--backbone", tiny_backbone]
    return [*inputs, *format_set_options(FEW_STEPS)]


def write_head(source=HEAD_SOURCE, scale=1):
    Path("source/my_head.py").write_text(source)
    Path("source/tables/scale.json").write_text(str(scale))


def break_head():
    write_head(HEAD_SOURCE.replace("self.scale *", "0 *"), scale=-1)


def get_losses(run_directory):
    return [epoch["loss"] for epoch in Run.read(Path(run_directory)).record.epochs]


def call_before(monkeypatch, owner, name, callback):
    function = getattr(owner, name)

    def call_both(*arguments, **keywords):
        callback()
        return function(*arguments, **keywords)

    monkeypatch.setattr(owner, name, call_both)


@pytest.mark.parametrize("path_expression", [READ_DECLARED, '(Path(__file__).parent / "tables/scale.json")'])
def test_saving_the_files_during_several_seeds_has_no_effect(cached_cli, options, monkeypatch, path_expression):
    write_head(HEAD_SOURCE.replace(READ_DECLARED, path_expression))
    expected = cached_cli.run_json("train", *options, "--seeds", "0,1", "--out", "expected")
    call_before(monkeypatch, trainer, "fit_model", break_head)
    actual = cached_cli.run_json("train", *options, "--seeds", "0,1", "--out", "actual")
    assert get_losses("actual/seed-1") == get_losses("expected/seed-1")
    shutil.rmtree("source")
    assert cached_cli.run_json("eval", "actual")["auc"] == actual["test"]["closed"]["auc"]
    assert actual["test"] == expected["test"]


@pytest.mark.parametrize("worker_count", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_sweep_and_its_recipe_keep_the_head_of_its_launch(cached_cli, options, monkeypatch, worker_count):
    Path("grid.toml").write_text("mode = 'grid'\n[space]\nlr = [0.01]\nweight_decay = [0.0, 1e-9]")
    expected = cached_cli.run_json("train", *options, "--set", "lr=0.01")
    call_before(monkeypatch, SweepRunner, "retry_failed_trials", break_head)
    result = cached_cli.run_json("sweep", "grid.toml", *options, "--workers", worker_count, "--out", "sweep")
    assert get_losses(result["winner"]["run"]) == pytest.approx(get_losses(expected["run"]), rel=1e-3)
    assert len({trial["value"] for trial in result["trials"]}) == 1

    shutil.copy("sweep/best.toml", "copy.toml")
    assert cached_cli.run_json("train", "--config", "copy.toml")["test"] == result["winner"]["test"]


def test_the_recipe_of_a_moved_run_repeats_it_after_the_head_is_edited(cached_cli, options):
    cached_cli("train", *options, "--out", "run")
    break_head()
    shutil.move("run", "moved")
    cached_cli("train", *options, "--out", "run")
    cached_cli("train", "--config", "moved/recipe.toml", "--out", "repeated")
    assert get_losses("repeated") == get_losses("moved") != get_losses("run")

    shutil.copy("moved/recipe.toml", "copy.toml")
    assert "head_digest" in cached_cli.get_refusal("train", "--config", "copy.toml")
    cached_cli("train", "--config", "copy.toml", "--head", "source/my_head.py:MyHead", "--out", "edited")
    assert get_losses("edited") == get_losses("run")


@pytest.mark.parametrize("is_declared", [True, False])
def test_runs_with_different_data_files_are_not_merged(cached_cli, options, is_declared):
    undeclared = HEAD_SOURCE.replace(READ_DECLARED, 'Path("source/tables/scale.json")').replace("data_files", "unused")
    for scale in (1, 1, -30):
        write_head(HEAD_SOURCE if is_declared else undeclared, scale)
        cached_cli("train", *options, "--seeds", "0,1")
    assert [row["seed"] for row in cached_cli.run_json("runs", "--mean")] == ["0 1", "0 1"]


def test_seeds_of_different_built_in_code_are_not_merged(cached_cli, tiny_backbone, monkeypatch):
    for seed, digest in enumerate(["before", "before", "after"]):
        monkeypatch.setattr("czsl_cache.artifacts.run_directory.compute_heads_digest", digest.lower)
        cached_cli("train", "--head", "zeroshot", "--backbone", tiny_backbone, "--seed", seed, "--out", f"runs/{seed}")
    assert [row["seed"] for row in cached_cli.run_json("runs", "--mean")] == ["0 1", 2]


def test_runs_from_different_initial_weights_at_one_path_are_not_merged(cached_cli, tiny_resnet):
    train = ["train", "--head", "scd", "--backbone", tiny_resnet, *format_set_options(FAST_SETTINGS["scd"])]
    for seed in (0, 1):
        shutil.rmtree("initial", ignore_errors=True)
        cached_cli(*train, "--seed", seed, "--out", "initial")
        cached_cli(*train, "--seed", seed, "--set", "start_from=initial")
    assert len(cached_cli.run_json("runs", "--mean")) == 2


def test_a_class_from_python_stores_its_data_files(cached_cli, options, dataset_directory, tiny_backbone):
    script = f"""{HEAD_SOURCE}
import czsl_cache
result = czsl_cache.train(MyHead, {str(dataset_directory)!r}, {tiny_backbone!r}, settings={FEW_STEPS})
"""
    write_head(script, scale=3)
    result = runpy.run_path("source/my_head.py", run_name="__main__")["result"]
    shutil.rmtree("source")
    assert Path(result["run"], "head_imports/tables/scale.json").read_text() == "3"
    assert czsl_cache.evaluate(result["run"])["auc"] == result["test"]["closed"]["auc"]


@pytest.mark.parametrize(
    "declaration, message",
    [
        ('["absent.json"]', "is no file in"),
        ('["../source/tables/scale.json"]', "outside the head's directory"),
        ('["tables/" + "scale.json"]', "as a literal"),
        ('"tables/scale.json"', "must be a list"),
        ("[]", "add it to the `data_files`"),
    ],
)
def test_an_invalid_declaration_is_refused(cached_cli, options, declaration, message):
    write_head(HEAD_SOURCE.replace('["tables/scale.json"]', declaration))
    assert message in cached_cli.get_refusal("train", *options)


def test_a_subclass_of_best_has_its_own_statistics_for_each_setting(cli, dataset_directory, tiny_backbone):
    Path("scaled.py").write_text("""
from czsl_cache.heads.best import Best

class Scaled(Best):
    def prepare(self, batches):
        offset = 100 * self.settings.lr
        shifted = (batch._replace(features={n: x + offset for n, x in batch.features.items()}) for batch in batches)
        super().prepare(shifted)
""")

    def train_head(head, lr, cache):
        settings = format_set_options(FAST_SETTINGS["best"] | {"lr": lr})
        return get_losses(cli.run_json("train", "--head", head, "--cache-dir", cache, *settings)["run"])

    cli("extract", "--data", dataset_directory, "--backbone", tiny_backbone, "--for", "best", "--cache-dir", "first")
    shutil.copytree("first", "second")
    expected = train_head("scaled.py:Scaled", 0.01, "first")
    assert train_head("best", 0.01, "second") != expected
    train_head("scaled.py:Scaled", 0.02, "second")
    assert train_head("scaled.py:Scaled", 0.01, "second") == expected


@pytest.mark.parametrize("resume", [[], ["--resume"]])
@pytest.mark.parametrize("first_seeds, second_seeds", [("0", "0"), ("0,1", "0,1"), ("0,1", "0"), ("0", "0,1")])
def test_a_run_that_crashed_in_its_first_step_does_not_block_its_directory(
    cached_cli, options, first_seeds, second_seeds, resume
):
    write_head(HEAD_SOURCE.replace("batch.attr", "batch.typo"))
    with pytest.raises(AttributeError):
        cached_cli("train", *options, "--seeds", first_seeds, "--out", "run")
    write_head()
    result = cached_cli.run_json("train", *options, "--seeds", second_seeds, "--out", "run", *resume)
    assert cached_cli.run_json("eval", "run")["auc"] == result["test"]["closed"]["auc"]


def test_a_users_file_in_a_crashed_run_is_kept(cached_cli, options):
    write_head(HEAD_SOURCE.replace("batch.attr", "batch.typo"))
    with pytest.raises(AttributeError):
        cached_cli("train", *options, "--out", "run")
    Path("run/notes.txt").write_text("mine")
    write_head()
    assert "not empty" in cached_cli.get_refusal("train", *options, "--out", "run")
    assert Path("run/notes.txt").read_text() == "mine"


def test_a_sweep_whose_trials_all_failed_is_tried_again(cached_cli, options):
    write_head(
        HEAD_SOURCE.replace(
            "        attr, obj = self.logits(batch",
            '        open("required").close()\n        attr, obj = self.logits(batch',
        )
    )
    assert "No trial finished" in cached_cli("sweep", *options, "--trials", 2, status=1).err
    Path("required").touch()
    trials = cached_cli.run_json("sweep", *options, "--trials", 2)["trials"]
    assert [trial["state"] for trial in trials] == ["complete", "complete"]


def test_a_sweep_continues_after_its_data_set_is_renamed(cached_cli, options, dataset_copy):
    sweep = ["sweep", *options[:2], *options[4:], "--data"]
    first = cached_cli.run_json(*sweep, dataset_copy, "--trials", 1)
    second = cached_cli.run_json(*sweep, dataset_copy.rename("renamed"), "--trials", 2)
    assert second["trials"][0] == first["trials"][0]
    assert json.loads(Path(first["sweep"], "sweep.json").read_text())["trials"] == second["trials"]
