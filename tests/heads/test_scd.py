"""SCD against a direct implementation of its equations."""

import itertools

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
from helpers import FAST_SETTINGS, assert_same_loss_and_gradients, create_head_and_batch, format_set_options

import czsl_cache
from czsl_cache.backbones.tuning import Tuning
from czsl_cache.heads import Batch
from czsl_cache.heads.scd import _sample_semi_negatives

# With more negatives than the batch has images, all are sampled and the loss is deterministic.
DETERMINISTIC_SETTINGS = {"precision": "float32", "dropout": 0, "negatives": 40, "batch_size": 10, "alpha": 0.7}


@pytest.fixture
def build_head(dataset_directory, cached_folders, tiny_resnet):
    return lambda **settings: create_head_and_batch(
        "scd", dataset_directory, tiny_resnet, cached_folders, **DETERMINISTIC_SETTINGS | settings
    )


def compute_embeddings(head, maps, mean=None, variance=None, training=True):
    layer = head.convolution
    x = F.conv2d(maps.float().permute(0, 3, 1, 2), layer.weight[..., None, None])
    x = F.batch_norm(x, mean, variance, layer.gain, layer.shift, training).relu().mean((2, 3))
    return [encoder(part) for encoder, part in zip(head.encoders, x.chunk(3, dim=1), strict=True)]


def compute_word_logits(head, z, row, branch):
    prototypes = head.prototypes[branch].weight
    if head.settings.modulation:
        prototypes = prototypes + prototypes * (z[2][row] / head.settings.temperature).softmax(0)  # (6)
    return prototypes @ z[branch][row]


def compute_reference_loss(head, batch):
    settings = head.settings
    z = compute_embeddings(head, batch.features["map"])
    losses = []
    for row, (attr, obj, pair) in enumerate(zip(batch.attr, batch.obj, batch.pair, strict=True)):
        loss = -(head.prototypes[2].weight @ z[2][row]).log_softmax(0)[pair]  # (1)
        for branch, label in enumerate((attr, obj)):
            loss = loss - compute_word_logits(head, z, row, branch).log_softmax(0)[label]  # (7)
            if settings.decoders:
                is_fully_negative = (batch.attr != attr) & (batch.obj != obj)
                negatives = batch.pair != pair if settings.semi_negatives == "batch" else is_fully_negative
                weights = (
                    F.cosine_similarity(z[branch][row][None], head.decoders[branch](z[2])) / settings.temperature
                ).exp()
                loss = loss - settings.alpha * (weights[row] / (weights[row] + weights[negatives].sum())).log()  # (3)
        if settings.auxiliary:
            composed = head.auxiliary(torch.cat([z[0][row], z[1][row]]))
            loss = loss - settings.alpha * (head.prototypes[2].weight @ composed).log_softmax(0)[pair]  # (4)
        losses.append(loss)  # (8)
    return torch.stack(losses).mean()


@pytest.mark.parametrize("parts", list(itertools.product([True, False], repeat=3)))
def test_loss_and_gradients_of_each_ablation(build_head, parts):
    head, batch = build_head(**dict(zip(("decoders", "auxiliary", "modulation"), parts, strict=True)))
    assert_same_loss_and_gradients(head, head.loss(batch), compute_reference_loss(head, batch))


def test_fully_negative_samples_and_a_batch_of_a_single_pair(build_head):
    head, batch = build_head(semi_negatives=0)
    assert_same_loss_and_gradients(head, head.loss(batch), compute_reference_loss(head, batch))
    first_labels = [labels[:1].expand(10) for labels in (batch.attr, batch.obj, batch.pair)]
    single_pair_batch = Batch(batch.features, *first_labels)
    assert_same_loss_and_gradients(head, head.loss(single_pair_batch), compute_reference_loss(head, single_pair_batch))


def test_a_step_reads_distinct_positions_of_each_map_and_scoring_reads_all(build_head):
    head, batch = build_head(positions=8)
    inputs = []
    head.convolution.register_forward_pre_hook(lambda _module, arguments: inputs.append(arguments[0]))
    maps = torch.arange(10 * 49).view(10, 7, 7, 1).expand_as(batch.features["map"]).half()
    head.loss(batch._replace(features={"map": maps}))
    head.eval().scorer(head.vocabulary.seen)({"map": maps})
    sampled, complete = (values[..., 0].long() for values in inputs)
    assert (sampled // 49).tolist() == [[row] * 8 for row in range(10)] and len(sampled.unique()) == 80
    assert len((sampled % 49).unique()) > 8
    assert complete.flatten().tolist() == list(range(10 * 49))


def test_running_statistics_and_scores(build_head):
    head, batch = build_head()
    mean = torch.zeros(96)
    variance = torch.ones(96)
    maps = batch.features["map"]
    head.loss(batch)
    compute_embeddings(head, maps, mean, variance)
    torch.testing.assert_close(
        (head.convolution.mean, head.convolution.variance), (mean, variance), rtol=1e-3, atol=1e-4
    )
    z = compute_embeddings(head.eval(), maps, mean, variance, training=False)
    expected = torch.outer(*(compute_word_logits(head, z, 3, branch).softmax(0) for branch in (0, 1))).flatten()  # (9)
    torch.testing.assert_close(head.scorer(np.arange(12))(batch.features)[3].exp(), expected, rtol=1e-3, atol=1e-5)


def test_semi_negatives_share_a_word_and_cover_the_train_split(build_head):
    same = np.array([0, 0, 0, 0, 1, 1, 0])
    other = np.array([0, 1, 1, 2, 0, 0, 0])
    sampled = _sample_semi_negatives(same, other, 200, np.random.default_rng(0))
    assert [set(row) for row in sampled] == [{1, 2, 3}, {0, 3, 6}, {0, 3, 6}, {0, 1, 2, 6}, {4}, {5}, {1, 2, 3}]
    head, batch = build_head(semi_negatives=2)
    attrs = batch.attr[10:].view(10, 2, 2)
    objs = batch.obj[10:].view(10, 2, 2)
    assert (attrs[:, 0] == batch.attr[:10, None]).all() and (objs[:, 1] == batch.obj[:10, None]).all()
    baseline_head, _ = build_head(semi_negatives=0)
    anchor_batch = Batch({"map": batch.features["map"][:10]}, batch.attr[:10], batch.obj[:10], batch.pair[:10])
    assert head.loss(batch) > baseline_head.loss(anchor_batch)


@pytest.fixture(scope="module")
def resnet18_run(dataset_directory, resnet18_folders):
    result = czsl_cache.train("scd", dataset_directory, settings=FAST_SETTINGS["scd"], folders=resnet18_folders)
    return result["run"]


@pytest.mark.slow
@pytest.mark.parametrize("stages", ["last", "all"])
def test_fine_tuning_changes_its_stages_and_its_run_loads_as_a_backbone(cli, dataset_copy, resnet18_run, stages):
    settings = FAST_SETTINGS["scd"] | {"epochs": 1, "max_steps": 2, "batch_size": 4, "views": 0}
    tuning = {"finetune": stages, "start_from": resnet18_run}
    result = cli.run_json(
        "train", "--head", "scd", "--data", dataset_copy, *format_set_options(settings | tuning), "--out", "tuned"
    )
    assert cli.run_json("eval", "tuned")["auc"] == result["test"]["closed"]["auc"]
    (tuned,) = Tuning.read(dataset_copy.parent / "tuned/backbone.safetensors").updates
    pretrained = timm.create_model("resnet18.tv_in1k", pretrained=True).state_dict()
    changed = {name.split(".")[0] for name in tuned if not torch.equal(tuned[name], pretrained[name])}
    assert changed == ({"layer4"} if stages == "last" else {"conv1", "bn1", "layer1", "layer2", "layer3", "layer4"})
    if stages == "last":
        cli("extract", "--data", dataset_copy, "--backbone", "tuned", "--for", "crop/map")
        second_result = cli.run_json("train", "--head", "scd", "--backbone", "tuned", *format_set_options(settings))
        assert second_result["backbone"] == result["backbone"] != "resnet18"
        assert (
            len(cli.run_json("predict", second_result["run"], dataset_copy / "images/000.png")[0]["predictions"]) == 3
        )


@pytest.mark.parametrize("score", ["probability"])
def test_the_scoring_setting_does_not_affect_the_loss(build_head, score):
    head, batch = build_head()
    other_head, _ = build_head(score=score)
    assert head.scoring_settings == {"score"}
    torch.testing.assert_close(other_head.loss(batch), head.loss(batch))
