"""What `prepare` computes is part of every head's run."""

from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import czsl_cache
from czsl_cache.training import trainer

SOURCE = """
import torch
import torch.nn.functional as F
from czsl_cache.heads import Head
from czsl_cache.settings import Settings, TrainSettings

class Prototypes(Head):
    Settings = {settings}

    def __init__(self, settings, context):
        super().__init__(settings, context)
        self.scale = torch.nn.Parameter(torch.ones(()))
        {declaration}

    def prepare(self, batches):
        (batch,) = batches
        features = batch.features["pooled"].float()
        sums = torch.zeros(len(self.vocabulary.objs), features.shape[1]).index_add_(0, batch.obj, features)
        means = sums / torch.bincount(batch.obj)[:, None]
        {assignment}

    def loss(self, batch):
        return F.cross_entropy(-self.scale * torch.cdist(batch.features["pooled"].float(), self.means), batch.obj)

    def scorer(self, pairs):
        _, objs = self.words_of(pairs)
        return lambda features: -torch.cdist(features["pooled"].float(), self.means)[:, objs]
"""
FORMS = [
    ("pass", "self.register_buffer('means', means)"),
    ("self.register_buffer('means', torch.empty(0))", "self.means = means"),
    ("self.register_buffer('means', None)", "self.means = means"),
    ("self.means = None", "self.means = means"),
    ("self.means = torch.zeros(3, 32)", "self.means.copy_(means)"),
]


@pytest.fixture
def options(cached_cli, dataset_directory, tiny_backbone):
    return ["--head", "head.py:Prototypes", "--data", dataset_directory, "--backbone", tiny_backbone]


def write_head(settings, declaration, assignment):
    Path("head.py").write_text(SOURCE.format(settings=settings, declaration=declaration, assignment=assignment))


@pytest.mark.parametrize("declaration, assignment", FORMS)
def test_a_head_without_training_settings_is_prepared_and_loads_again(
    cached_cli, options, dataset_directory, declaration, assignment
):
    write_head("Settings", declaration, assignment)
    result = cached_cli.run_json("train", *options, "--refit", "--out", "run")
    cached = czsl_cache.read_features(dataset_directory, options[-1], "pooled")
    features = torch.as_tensor(cached["features"]).float()
    is_train = np.array(cached["set"]) == "train"
    objs = np.array(cached["obj"])
    expected_means = torch.stack([features[is_train & (objs == obj)].mean(0) for obj in np.unique(objs)])
    assert torch.allclose(load_file("run/weights.safetensors")["means"], expected_means, atol=1e-5)
    assert cached_cli.run_json("eval", "run")["obj"] == result["test"]["closed"]["obj"]
    (prediction,) = czsl_cache.load_run("run").predict(dataset_directory / "images/000.png", tag_novel=True)
    assert len({obj["probability"] for obj in prediction["objs"]}) == 3


def test_a_sweep_prepares_a_head_without_training_settings(cached_cli, options):
    write_head("Settings", *FORMS[0])
    Path("grid.toml").write_text("[space]\nfeasibility = [false]")
    result = cached_cli.run_json("sweep", "grid.toml", *options)
    assert result["best"]["value"] == result["winner"]["val"]["closed"]["auc"]


def test_a_registered_buffer_is_resumed_from_a_checkpoint(cached_cli, options, monkeypatch):
    write_head("TrainSettings", *FORMS[0])
    train = ["train", *options, "--set", "epochs=2", "--set", "min_steps=2"]
    expected = cached_cli.run_json(*train)["test"]
    with monkeypatch.context() as patch:
        patch.setattr(trainer, "assess_head", Mock(side_effect=KeyboardInterrupt))
        cached_cli(*train, "--out", "run", status=1)
    assert cached_cli.run_json(*train, "--out", "run", "--resume")["test"] == expected


def test_a_parameter_that_prepare_creates_is_refused(cached_cli, options):
    write_head("TrainSettings", "pass", "self.means = torch.nn.Parameter(means)")
    assert "`means`" in cached_cli.get_refusal("train", *options)


def test_a_head_without_a_loss_is_told_which_settings_to_use(cached_cli, options):
    write_head("TrainSettings", *FORMS[0])
    Path("head.py").write_text(Path("head.py").read_text().replace("def loss", "def unused"))
    assert "czsl_cache.settings.Settings" in cached_cli.get_refusal("train", *options)
