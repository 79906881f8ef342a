"""What holds for every head, and so for a new one."""

import copy
import shutil
import tracemalloc

import numpy as np
import pytest
import torch
from helpers import (
    FAST_SETTINGS,
    HEADS,
    TRAINED,
    VARIANTS,
    RejectSynchronization,
    create_head_and_batch,
    create_model_and_batch,
    create_test_model,
    format_set_options,
)

import czsl_cache
from czsl_cache.data.schema import Vocabulary
from czsl_cache.evaluation.feasibility import compute_feasibility
from czsl_cache.heads.best import estimate_log_counts
from czsl_cache.heads.registry import get_builtin_heads
from czsl_cache.storage.tensors import compute_tensors_digest, read_tensors
from czsl_cache.training.loop import find_best_epoch, fit_model, refit_model
from czsl_cache.training.optimizer import Adam
from czsl_cache.training.step import TrainStep


@pytest.fixture
def get_backbone(tiny_backbone, tiny_resnet):
    return lambda name: tiny_resnet if get_builtin_heads()[name].backbone == "resnet18" else tiny_backbone


@pytest.mark.parametrize("name", HEADS)
def test_eval_score_and_predict_agree_with_training(
    name, get_trained_run, cached_cli, dataset_directory, tmp_path, monkeypatch
):
    cli = cached_cli
    result = get_trained_run(name)
    for world in ("closed", "open"):
        evaluated = cli.run_json("eval", result["run"], "--world", world, "--scores", "scores.npz")
        assert evaluated.items() >= result["test"][world].items()
        assert cli.run_json("score", "scores.npz") == pytest.approx(result["test"][world])
    assert cli.run_json("eval", result["run"], "--topk", 12)["unseen"] == 100

    exported = np.load("scores.npz")
    bias = evaluated["fitted"]["bias"]
    scores = np.log(exported["scores"]) if result["score"] == "probability" else exported["scores"]
    scores = scores + bias * ~exported["seen"]
    monkeypatch.setenv("CZSL_CACHE", str(tmp_path / "nowhere"))
    shutil.copytree(result["run"], "moved")
    predicted = cli.run_json(
        "predict", "moved", *(dataset_directory / image for image in exported["images"]), "--top", 12
    )
    names = [(exported["attrs"][a], exported["objs"][o]) for a, o in exported["pairs"]]
    for row, prediction in zip(scores, predicted, strict=True):
        assert (
            row[names.index((prediction["predictions"][0]["attr"], prediction["predictions"][0]["obj"]))]
            >= row.max() - 1e-2
        )
        assert sum(pair["probability"] for pair in prediction["predictions"]) == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize("name", TRAINED)
def test_seed_determines_the_weights(name, get_trained_run, cached_folders, dataset_directory, get_backbone, tmp_path):
    def read_weights_digest(directory):
        return compute_tensors_digest(read_tensors(directory / "weights.safetensors")[0])

    result = czsl_cache.train(
        name,
        dataset_directory,
        get_backbone(name),
        settings=FAST_SETTINGS[name],
        seeds=[1, 0],
        out=tmp_path,
        folders=cached_folders,
    )
    assert (
        read_weights_digest(tmp_path / "seed-0")
        == read_weights_digest(tmp_path / get_trained_run(name)["run"])
        != read_weights_digest(tmp_path / "seed-1")
    )
    aucs = [run["test"]["closed"]["auc"] for run in result["runs"]]
    assert (result["test"]["closed"]["auc"], result["sd"]["test"]["closed"]["auc"]) == (
        np.mean(aucs),
        np.std(aucs, ddof=1),
    )


@pytest.mark.parametrize("name, settings", VARIANTS)
def test_steps_reduce_the_loss_without_synchronization(name, settings, cached_folders, dataset_directory, get_backbone):
    model, batch = create_model_and_batch(
        name, dataset_directory, get_backbone(name), cached_folders, lr=3e-3, **settings
    )
    head = model.head
    train_step = TrainStep(model)
    before = head.loss(batch).item()
    with RejectSynchronization():
        train_step(batch)
    for _ in range(20):
        train_step(batch)
    assert head.loss(batch).item() < 0.9 * before
    assert {parameter.dtype for parameter in head.parameters()} == {torch.float32}


@pytest.mark.parametrize("name, reference_class", [("scd", torch.optim.Adam), ("best", torch.optim.AdamW)])
def test_optimizer_matches_torch(name, reference_class, cached_folders, dataset_directory, get_backbone):
    model, _ = create_model_and_batch(name, dataset_directory, get_backbone(name), cached_folders, weight_decay=0.1)
    head = model.head
    copies = copy.deepcopy(list(head.parameters()))
    optimizer = Adam(model)
    reference = reference_class(copies, head.settings.lr / 2, weight_decay=0.1)
    optimizer.scale_learning_rates(0.5)
    for _ in range(3):
        for parameter, parameter_copy in zip(head.parameters(), copies, strict=True):
            parameter_copy.grad = (gradient := torch.randn_like(parameter_copy)).clone()
            parameter.grad = gradient
        optimizer.step()
        reference.step()
    torch.testing.assert_close(list(head.parameters()), copies)


@pytest.mark.parametrize("refit_epoch_count", [None, 2])
def test_an_averaging_run_keeps_the_mean_of_its_steps(
    refit_epoch_count, cached_folders, dataset_directory, tiny_backbone, monkeypatch
):
    step_weights = []
    step = Adam.step
    trajectories = []
    monkeypatch.setattr(
        Adam, "step", lambda self: (step(self), step_weights.append(head.hidden.weight.detach().clone()))
    )
    for average in (False, True):
        model, dataset = create_test_model(
            "best", dataset_directory, tiny_backbone, cached_folders, lr=0.01, average=average
        )
        head = model.head
        if refit_epoch_count:
            refit_model(model, dataset, 0, refit_epoch_count)
            epoch_count = refit_epoch_count
        else:
            epoch_count = find_best_epoch(fit_model(model, dataset, 0))
        trajectories.append(torch.stack(step_weights))
        step_weights.clear()
    assert torch.equal(*trajectories), "evaluating the mean must not disturb training"
    torch.testing.assert_close(head.hidden.weight, trajectories[1][: 4 * epoch_count].mean(0))


@pytest.mark.parametrize("name", HEADS)
def test_the_feasibility_filter_is_a_mask_chosen_on_val(
    name, cached_cli, dataset_directory, get_backbone, get_trained_run
):
    options = [
        "--head",
        name,
        "--data",
        dataset_directory,
        "--backbone",
        get_backbone(name),
        *format_set_options(FAST_SETTINGS[name]),
    ]
    result = cached_cli.run_json("train", *options, "--set", "feasibility=true")
    assert result["val"]["open"]["auc"] >= get_trained_run(name)["val"]["open"]["auc"]
    assert result["test"]["closed"] == get_trained_run(name)["test"]["closed"]
    cached_cli("eval", result["run"], "--world", "open", "--scores", "scores.npz")
    assert cached_cli.run_json("score", "scores.npz") == pytest.approx(result["test"]["open"])


def test_feasibility_is_the_cosine_similarity_to_cooccurring_words(cached_folders, dataset_directory, tiny_backbone):
    head, _ = create_head_and_batch("csp", dataset_directory, tiny_backbone, cached_folders)
    attrs, objs = head.word_features()
    seen = [divmod(int(pair), 3) for pair in head.vocabulary.seen]
    for pair, value in enumerate(compute_feasibility(head)):
        a, o = divmod(pair, 3)
        cosine_sum = max(objs[o] @ objs[j] for i, j in seen if i == a) + max(
            attrs[a] @ attrs[i] for i, j in seen if j == o
        )
        assert value == (np.inf if (a, o) in seen else pytest.approx(cosine_sum.item() / 2, abs=1e-5))


def test_prior_of_an_unseen_pair_depends_on_its_word_counts():
    vocabulary = Vocabulary(list("abc"), list("xyz"), np.arange(1, 8), np.array([900, 90, 100, 90, 9, 10, 9]))
    counts = np.exp(estimate_log_counts(vocabulary))
    assert counts[1:8] == pytest.approx(vocabulary.counts)
    assert counts[0] > 100 and counts[8] < 15


def test_the_prior_needs_no_dense_design_matrix():
    seen = np.sort(np.random.default_rng(0).choice(4130 * 4000, 40_000, replace=False))
    vocabulary = Vocabulary(list(map(str, range(4130))), list(map(str, range(4000))), seen, 1 + seen % 7)
    tracemalloc.start()
    logs = estimate_log_counts(vocabulary)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 2 * logs.nbytes and np.exp(logs[seen]) == pytest.approx(vocabulary.counts)


@pytest.mark.slow
def test_best_learns_unseen_pairs_from_real_features(resnet18_folders, dataset_directory):
    result = czsl_cache.train("best", dataset_directory, "resnet18", settings={"epochs": 2}, folders=resnet18_folders)
    assert result["test"]["open"]["obj"] > 50 and result["test"]["open"]["unseen"] > 50
