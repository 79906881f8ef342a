"""Named loss terms, callbacks, warm-up, clipping, accumulation and top k."""

import copy
import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import FAST_SETTINGS, create_test_model, format_set_options

import czsl_cache
from czsl_cache import UserError
from czsl_cache.training.sampler import BatchSampler
from czsl_cache.training.step import TrainStep

TERMS_HEAD = """
from czsl_cache.heads.csp import Csp

class Terms(Csp):
    def loss(self, batch):
        loss = super().loss(batch)
        return {"most": 0.75 * loss, "rest": 0.25 * loss}
"""


@pytest.fixture
def train(cached_cli, dataset_directory, tiny_backbone):
    def train_head(head="csp", settings=None, **options):
        settings = FAST_SETTINGS["csp"] | (settings or {})
        return czsl_cache.train(head, dataset_directory, tiny_backbone, settings=settings, **options)

    return train_head


@pytest.fixture
def create_step(cached_folders, dataset_directory, tiny_backbone):
    """Return a function that gives a deterministic step of CSP, and an epoch's batches."""

    def create_step_and_batches(**settings):
        settings |= {"word_dropout": 0, "precision": "float32"}
        model, dataset = create_test_model("csp", dataset_directory, tiny_backbone, cached_folders, **settings)
        return TrainStep(model), list(BatchSampler(model, dataset).iterate_epoch(np.random.default_rng(0)))

    return create_step_and_batches


def get_first_moments(step):
    return torch.cat([value.flatten() for name, value in step.optimizer.state.items() if name.startswith("mean.")])


@pytest.mark.parametrize("text_interval", [1, 3])
def test_named_terms_are_summed_logged_and_passed_to_the_callbacks(train, capsys, text_interval):
    Path("terms.py").write_text(TERMS_HEAD)
    settings = {"text_interval": text_interval}
    steps = []
    epochs = []
    result = train("terms.py:Terms", settings, seeds=[3], on_step=steps.append, on_epoch=epochs.append)
    line = r"epoch 2: loss [\d.]+ \(most [\d.]+, rest [\d.]+\), val AUC [\d.]+, time [\d.]+ s"
    assert re.search(line, capsys.readouterr().err)

    assert [(step["seed"], step["epoch"], step["step"]) for step in steps] == [(3, 1 + n // 4, n + 1) for n in range(8)]
    assert all(step["loss/most"] == pytest.approx(0.75 * step["loss"]) for step in steps)
    for name in ("loss", "loss/most", "loss/rest"):
        assert epochs[1][name] == pytest.approx(np.mean([step[name] for step in steps[4:]]), rel=1e-5)
    assert epochs[result["epoch"] - 1]["val/auc"] == result["val"]["closed"]["auc"]
    recorded = json.loads(Path(result["run"], "run.json").read_text())["epochs"]
    assert recorded[1]["terms"] == {"most": epochs[1]["loss/most"], "rest": epochs[1]["loss/rest"]}

    unnamed_epochs = []
    train("csp", settings, seeds=[3], on_epoch=unnamed_epochs.append)
    assert [epoch["loss"] for epoch in unnamed_epochs] == pytest.approx([epoch["loss"] for epoch in epochs], rel=1e-3)


def test_a_captured_step_reports_each_term_on_the_accelerator(train, accelerator):
    Path("terms.py").write_text(TERMS_HEAD)
    settings = {
        "min_steps": 24,
        "word_dropout": 0,
        "precision": "float32",
        "grad_clip_norm": 1,
        "accumulation_steps": 2,
    }
    values = []
    for device in ("cpu", accelerator):
        steps = []
        train("terms.py:Terms", settings | {"epochs": 1}, device=device, on_step=steps.append)
        values.append([step["loss/rest"] for step in steps])
    assert values[1] == pytest.approx(values[0], rel=1e-2)


@pytest.mark.parametrize("result", ["{}", '{"a": 1.0}', '{"a": loss.expand(2)}', "[loss]"])
def test_another_type_of_loss_is_refused(train, result):
    Path("terms.py").write_text(TERMS_HEAD.replace('{"most": 0.75 * loss, "rest": 0.25 * loss}', result))
    with pytest.raises(UserError, match="a scalar tensor, or a dictionary"):
        train("terms.py:Terms")


def test_the_learning_rate_rises_over_the_warm_up_across_epochs(train):
    steps = []
    train(settings={"lr": 0.6, "schedule": "constant", "lr_warmup_steps": 6}, on_step=steps.append)
    assert [step["lr"] for step in steps] == pytest.approx([0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.6, 0.6])


@pytest.mark.parametrize("max_norm", [1e-3, 1e6])
def test_clipping_limits_the_norm_of_the_gradient(create_step, max_norm):
    unclipped, batches = create_step(weight_decay=0)
    unclipped(batches[0])
    clipped, _ = create_step(weight_decay=0, grad_clip_norm=max_norm)
    clipped(batches[0])
    gradient = 10 * get_first_moments(unclipped)
    expected = gradient * min(1, max_norm / gradient.norm())
    torch.testing.assert_close(10 * get_first_moments(clipped), expected, rtol=1e-3, atol=1e-9)


def test_accumulated_steps_equal_one_step_on_their_images(create_step):
    accumulated, batches = create_step(accumulation_steps=2)
    accumulated(*batches[:2])
    first, second = copy.deepcopy(batches[:2])
    joined = first._replace(
        features={"pooled": torch.cat([first.features["pooled"], second.features["pooled"]])},
        pair=torch.cat([first.pair, second.pair]),
    )
    single, _ = create_step()
    single(joined)
    assert accumulated.optimizer.state["steps"] == 1
    torch.testing.assert_close(get_first_moments(accumulated), get_first_moments(single), rtol=1e-3, atol=1e-6)


def test_top_k_selects_the_epoch_and_is_named_in_each_table(cached_cli):
    cli = cached_cli
    train = ["train", "--head", "csp", *format_set_options(FAST_SETTINGS["csp"])]
    cli(*train, "--out", "runs/top-1")
    output = cli(*train, "--topk", 2, "--out", "runs/top-2")
    assert "AUC@2" in output.out and "val top-2 AUC" in output.err
    result = cli.run_json(*train, "--topk", 2, "--out", "runs/top-2", "--resume")
    epochs = json.loads(Path("runs/top-2/run.json").read_text())["epochs"]
    assert (result["topk"], result["val"]["closed"]["auc"]) == (2, max(epoch["val"]["auc"] for epoch in epochs))
    for world in ("closed", "open"):
        assert cli.run_json("eval", "runs/top-2", "--world", world).items() >= result["test"][world].items()
    top_1 = cli.run_json("eval", "runs/top-2", "--topk", 1)
    assert top_1["attr"] < result["test"]["closed"]["attr"]

    assert "AUC@3" in cli("eval", "runs/top-1", "--topk", 3).out
    assert "top-2 AUC" in cli("compare", "runs/top-2").out
    assert "topk" in cli("runs", "runs/top-2").out
    assert "world, top 2" in cli("runs", "runs/top-2", "--format", "latex").out
    comparison = cli.run_json("compare", "runs/top-2", "runs/top-1", "--split", "test")
    assert (comparison["topk"], comparison["runs"][0]["auc"]) == (1, pytest.approx(top_1["auc"]))


def test_settings_shows_the_allowed_values_and_marks_scoring_settings(cli):
    lines = {line.split()[0]: " ".join(line.split()) for line in cli("settings", "ulao").out.splitlines()}
    assert lines["score"].startswith('score "log" probability, log, logsum yes The fused')
    assert lines["alpha"].startswith("alpha 0.05 a number > 0 and < 1 The composition")
    assert "none, lora, last, all" in lines["finetune"]


def test_the_fields_metrics_lead_under_a_compositional_split_and_tags_for_a_catalogue(cached_cli, dataset_directory):
    cli = cached_cli
    columns = ["--image-column", "image", "--obj-column", "obj", "--attr-column", "attr"]
    rows = (dataset_directory / "labels.csv").read_text().splitlines()
    Path("table.csv").write_text("\n".join(row.rpartition(",")[0] for row in rows))
    cli("data", "init", "table.csv", "--images", dataset_directory, *columns, "--out", "dataset.toml")
    for data, are_tags_first in ((dataset_directory, False), ("dataset.toml", True)):
        out = f"runs/{are_tags_first}"
        for output in (cli("train", "--head", "zeroshot", "--data", data, "--out", out), cli("eval", out)):
            assert (output.out.index("Tags on") < output.out.index("AUC")) == are_tags_first
        cli("report", out, "--out", f"{are_tags_first}.html")
        page = Path(f"{are_tags_first}.html").read_text()
        assert (page.index("<h3>Tags") < page.index("Accuracy for each pair")) == are_tags_first
