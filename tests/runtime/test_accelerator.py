"""Training steps, feature tables and the encoder on an accelerator: the GPU or, without one, the simulator."""

import logging
from itertools import count, islice

import numpy as np
import pytest
import simulator
import torch
from helpers import VARIANTS, create_test_model, get_deterministic_settings

from czsl_cache.backbones.registry import load_backbone
from czsl_cache.cache import reader
from czsl_cache.cache.store import Feature, list_stores
from czsl_cache.data.shapes import draw_image
from czsl_cache.extraction.encoder import PixelEncoder, create_verified_encoder
from czsl_cache.heads.state import prepare_head
from czsl_cache.metrics.outcomes import OutcomeCollector, collect_outcomes
from czsl_cache.runtime.device import select_device
from czsl_cache.runtime.graphs import reject_synchronization
from czsl_cache.runtime.logging import logger
from czsl_cache.training import loop, step
from czsl_cache.training.sampler import BatchSampler
from czsl_cache.training.step import TrainStep

FURTHER_VARIANTS = [
    ("best", {"best_patch": True, "views": ["crop"]}),
    ("ulao", {"threshold": "pair", "negatives": "random", "average": True}),
]


@pytest.fixture
def messages(caplog, monkeypatch):
    monkeypatch.setattr(logger, "propagate", True)
    caplog.set_level(logging.INFO)
    return caplog


@pytest.fixture
def create_model(cached_folders, dataset_directory, tiny_backbone, tiny_resnet):
    def create_on_device(name, device, **settings):
        backbone = tiny_resnet if name == "scd" else tiny_backbone
        return create_test_model(name, dataset_directory, backbone, cached_folders, device, **settings)

    return create_on_device


def run_steps(model, dataset, capture=True):
    """Take eight cycles on different batches, at a falling learning rate. Return the step and the sum of the losses."""
    sampler = BatchSampler(model, dataset)
    prepare_head(model.head, sampler.iterate_in_order())
    train_step = TrainStep(model, capture)
    model.head.train()
    torch.manual_seed(0)
    batches = (batch for seed in count() for batch in sampler.iterate_epoch(np.random.default_rng(seed)))
    for index in range(8):
        train_step.optimizer.scale_learning_rates(1 - index / 8)
        train_step(*islice(batches, model.head.settings.cycle_length))
    return train_step, train_step.loss_sum.item()


@pytest.mark.parametrize("name, settings", VARIANTS)
def test_captured_steps_equal_cpu_steps(name, settings, accelerator, create_model):
    tolerance = 1e-2 if "positions" in settings else 1e-3  # A GPU's generator samples other positions.
    settings = get_deterministic_settings(name) | settings
    _, expected = run_steps(*create_model(name, "cpu", **settings))
    train_step, actual = run_steps(*create_model(name, accelerator, **settings))
    assert train_step.is_captured
    assert actual == pytest.approx(expected, rel=tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("name, settings", VARIANTS + FURTHER_VARIANTS)
def test_captured_steps_equal_eager_steps_with_dropout_in_half_precision(name, settings, accelerator, create_model):
    eager_step, expected = run_steps(*create_model(name, accelerator, min_steps=8, **settings), capture=False)
    captured_step, actual = run_steps(*create_model(name, accelerator, min_steps=8, **settings))
    assert captured_step.is_captured and not eager_step.is_captured
    assert actual == pytest.approx(expected, rel=1e-3)


def test_a_short_last_cycle_is_eager_between_replays(accelerator, create_model, monkeypatch):
    settings = get_deterministic_settings("ulao") | {"text_interval": 3, "min_steps": 7, "epochs": 4}
    expected = loop.fit_model(*create_model("ulao", "cpu", **settings), 0)
    replayed_lengths = []
    run_cycle = step._Graph.run_cycle
    monkeypatch.setattr(
        step._Graph,
        "run_cycle",
        lambda self, batches: replayed_lengths.append(len(batches)) or run_cycle(self, batches),
    )
    actual = loop.fit_model(*create_model("ulao", accelerator, **settings), 0)
    assert replayed_lengths == [3] * 4
    assert [epoch["loss"] for epoch in actual] == pytest.approx([epoch["loss"] for epoch in expected], rel=2e-3)


def test_each_device_captures_on_its_own_stream(accelerator, create_model):
    if torch.accelerator.device_count() < 2:
        pytest.skip("there is only one GPU")
    first_step, expected = run_steps(*create_model("csp", f"{accelerator}:0", min_steps=8))
    second_step, actual = run_steps(*create_model("csp", f"{accelerator}:1", min_steps=8))
    assert first_step.is_captured and second_step.is_captured
    assert actual == pytest.approx(expected, rel=1e-3)


def test_an_empty_graph_is_rejected(accelerator, create_model, monkeypatch, messages):
    _, expected = run_steps(*create_model("ulao", accelerator, min_steps=8), capture=False)
    monkeypatch.setattr(step, "capture_graph", lambda function, stream: lambda: None)
    train_step, actual = run_steps(*create_model("ulao", accelerator, min_steps=8))
    assert not train_step.is_captured
    assert actual == pytest.approx(expected, rel=1e-3)
    assert "continues eagerly: a replay and an eager step differ in the loss" in messages.text


def test_graph_that_captures_a_python_value_as_a_constant_is_rejected(accelerator, create_model, messages):
    model, dataset = create_model("csp", accelerator, min_steps=8)
    compute_loss = model.head.loss
    call_numbers = iter(range(1, 100))
    model.head.loss = lambda batch: next(call_numbers) * compute_loss(batch)
    train_step, _ = run_steps(model, dataset)
    assert not train_step.is_captured
    assert "continues eagerly" in messages.text


def test_a_host_read_ends_the_capture_and_training_continues(accelerator, create_model, messages):
    _, expected = run_steps(*create_model("ulao", accelerator, min_steps=8), capture=False)
    model, dataset = create_model("ulao", accelerator, min_steps=8)
    compute_loss = model.head.loss
    model.head.loss = lambda batch: compute_loss(batch) + 0 * batch.attr.max().item()
    train_step, actual = run_steps(model, dataset)
    assert all("host read" in fault for fault in simulator.take_faults())
    assert not train_step.is_captured
    assert actual == pytest.approx(expected, rel=1e-3)
    assert "continues eagerly" in messages.text
    assert run_steps(*create_model("ulao", accelerator, min_steps=8))[0].is_captured


@pytest.mark.slow
def test_a_resumed_run_equals_an_uninterrupted_one(accelerator, create_model, tmp_path):
    def stop_training(epochs):
        raise KeyboardInterrupt

    expected = loop.fit_model(*create_model("ulao", accelerator, min_steps=6), 0)
    checkpoint = tmp_path / "checkpoint"
    with pytest.raises(KeyboardInterrupt):
        loop.fit_model(
            *create_model("ulao", accelerator, min_steps=6), 0, checkpoint=checkpoint, on_epoch_end=stop_training
        )
    actual = loop.fit_model(*create_model("ulao", accelerator, min_steps=6), 0, checkpoint=checkpoint)
    assert [epoch["loss"] for epoch in actual] == pytest.approx([epoch["loss"] for epoch in expected], rel=1e-3)


@pytest.mark.parametrize("free_bytes, is_resident", [(1 << 30, True), (0, False)])
def test_feature_tables_are_resident_or_streamed_without_synchronising(
    free_bytes, is_resident, accelerator, cached_folders, monkeypatch
):
    monkeypatch.setattr(reader, "get_free_bytes", lambda device: free_bytes)
    shards = list_stores(cached_folders.cache)[0].open_shards(Feature("crop", "pooled"))
    rows = np.array([5, 0, 5, 17])
    expected = reader.FeatureTable(shards, shards[0].keys, torch.device("cpu")).take(rows)
    table = reader.FeatureTable(shards, shards[0].keys, select_device(accelerator))
    with reject_synchronization():
        actual = table.take(rows)
    assert (table._resident is not None) == is_resident
    assert torch.equal(actual.cpu(), expected)


@pytest.mark.parametrize("view", ["crop", "aspect"])
def test_the_encoder_does_not_synchronise(view, accelerator, tiny_backbone):
    backbone = load_backbone(tiny_backbone)
    images = [draw_image("red", "star", np.random.default_rng(0)).resize(size) for size in ((40, 30), (20, 50))]
    pixels = torch.from_numpy(np.stack([backbone.preprocess.render_view(image, view, "") for image in images]))
    encoder = PixelEncoder(backbone, select_device(accelerator))
    expected = encoder(pixels, backbone.spec.shapes, view)
    with reject_synchronization():
        pending = encoder.submit_batch(pixels, backbone.spec.shapes, view)
    torch.testing.assert_close(pending.wait_for_tensors(), expected)


def test_the_encoder_falls_back_to_float32_on_the_device(accelerator, tiny_backbone, messages):
    backbone = load_backbone(tiny_backbone)
    backbone.network.visual.transformer.resblocks[0].mlp.c_fc.weight.mul_(1e6)  # Its outputs overflow float16.
    assert create_verified_encoder(backbone, select_device(accelerator), "auto").dtype == torch.float32
    assert "using float32" in messages.text


def test_ties_between_pairs_are_broken_as_on_the_cpu(accelerator):
    scores = torch.randint(3, (50, 40), generator=torch.Generator().manual_seed(0)).float()
    pairs = np.arange(40)

    def rank_pairs(device):
        return collect_outcomes([scores.to(device)], OutcomeCollector(pairs, pairs % 2 == 0, k=3), np.zeros(50)).pairs

    assert np.array_equal(rank_pairs(accelerator), rank_pairs("cpu"))


def test_float32_convolutions_are_float32(accelerator, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    device = select_device(accelerator)
    images, kernels = torch.randn(2, 64, 64, 16, 16, generator=torch.Generator().manual_seed(0))
    actual = torch.conv2d(images.to(device), kernels[..., :3, :3].to(device))
    assert not torch.backends.cudnn.allow_tf32
    torch.testing.assert_close(actual.cpu(), torch.conv2d(images, kernels[..., :3, :3]), rtol=0, atol=1e-3)


def test_local_rank_selects_the_device(accelerator, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "3")
    assert select_device() == torch.device(accelerator, 3 % torch.accelerator.device_count())
