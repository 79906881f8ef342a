"""Rescoring without training, and results that are computed once."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import FAST_SETTINGS, format_set_options

import czsl_cache
from czsl_cache.backbones.text.tower import TextTower
from czsl_cache.cache.store import Store
from czsl_cache.heads import reducers
from czsl_cache.heads.registry import find_head
from czsl_cache.tagging.assessment import assess_head
from czsl_cache.training import trainer


@pytest.fixture
def count_calls(monkeypatch):
    def patch(owner, name):
        calls = []
        function = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, **kwargs: calls.append(name) or function(*args, **kwargs))
        return calls

    return patch


@pytest.mark.parametrize(
    "head, settings",
    [
        ("best", {"prior": 3.0, "twin": 1.0, "zero_shot": 2.0, "template": "{obj} in {attr}"}),
        ("best", {"feasibility": True}),
        ("ulao", {"score": "logsum"}),
        ("scd", {"score": "probability"}),
        ("zeroshot", {"template": "{attr} {obj}"}),
    ],
)
def test_rescoring_equals_training_with_the_settings(cached_cli, head, settings, tiny_backbone, tiny_resnet):
    train = ["train", "--head", head, "--backbone", tiny_resnet if head == "scd" else tiny_backbone]
    train += format_set_options(FAST_SETTINGS[head] | ({} if head == "zeroshot" else {"epochs": 1}))
    options = format_set_options(settings)
    default, changed = (cached_cli.run_json(*train, *extra)["run"] for extra in ([], options))
    record = Path(default, "run.json").read_bytes()
    rescored = cached_cli.run_json("eval", default, "--world", "open", "--scores", "rescored.npz", *options)
    expected = cached_cli.run_json("eval", changed, "--world", "open", "--scores", "expected.npz")
    assert rescored == expected | {"run": default, "settings": settings}
    assert np.array_equal(np.load("rescored.npz")["scores"], np.load("expected.npz")["scores"])
    assert Path(default, "run.json").read_bytes() == record


def test_rescoring_refuses_a_training_setting(cached_cli, get_trained_run):
    run = get_trained_run("best")["run"]
    assert "`lr` affects training" in cached_cli.get_refusal("eval", run, "--set", "lr=0.1")
    assert "Did you mean 'prior'" in cached_cli.get_refusal("eval", run, "--set", "priors=1")


@pytest.mark.parametrize(
    "head, method", [("best", "_compute_logits"), ("ulao", "_embed_images"), ("scd", "_compute_embeddings")]
)
def test_val_and_test_pass_through_a_trained_head_once(
    cached_cli, dataset_directory, tiny_backbone, tiny_resnet, monkeypatch, head, method
):
    batch_sizes = []
    forward = getattr(find_head(head), method)

    def record_batch_size(self, inputs):
        tensor = next(iter(inputs.values())) if isinstance(inputs, dict) else inputs
        batch_sizes.append(len(tensor))
        return forward(self, inputs)

    def assess_and_record(*arguments):
        monkeypatch.setattr(find_head(head), method, record_batch_size)
        return assess_head(*arguments)

    monkeypatch.setattr(trainer, "assess_head", assess_and_record)
    backbone = tiny_resnet if head == "scd" else tiny_backbone
    result = czsl_cache.train(head, dataset_directory, backbone, settings=FAST_SETTINGS[head] | {"feasibility": True})
    assert result["tags"]["test"] and result["test"]["open"]
    assert batch_sizes == [24, 24]


def test_a_second_run_reuses_tables_towers_prompts_and_statistics(
    folders, dataset_directory, tiny_backbone, count_calls
):
    czsl_cache.extract(dataset_directory, tiny_backbone, needs="best")
    first = czsl_cache.train("best", dataset_directory, settings=FAST_SETTINGS["best"])
    functions = (
        (Store, "open_shard"),
        (TextTower, "load"),
        (TextTower, "encode_tokens"),
        (reducers, "_compute_statistics"),
    )
    calls = [count_calls(*function) for function in functions]
    assert czsl_cache.train("best", dataset_directory, settings=FAST_SETTINGS["best"])["test"] == first["test"]
    assert not any(calls)

    for path in folders.cache.glob("*/derived/*"):
        path.write_bytes(path.read_bytes()[:-1] + b"\x7f")
    assert czsl_cache.train("best", dataset_directory, settings=FAST_SETTINGS["best"])["test"] == first["test"]
    assert list(map(len, calls)) == [0, 0, 1, 1]


@pytest.mark.parametrize("head", ["best", "zeroshot", "csp", "ulao"])
def test_prediction_encodes_no_pair_prompt(cached_cli, dataset_directory, tiny_backbone, head, count_calls):
    train = ["train", "--head", head, "--backbone", tiny_backbone, "--refit", *format_set_options(FAST_SETTINGS[head])]
    image = dataset_directory / "images/000.png"
    cached_cli(*train, "--out", "without")
    expected = cached_cli.run_json("predict", "without", image, "--top", 12)[0]["predictions"]
    Path("without/refit-pairs.safetensors").unlink()
    cached_cli(*train, "--out", "stored")
    shutil.copytree("stored", "moved")
    calls = count_calls(find_head(head), "encode_pairs")
    for run, call_count in (("moved", 0), ("without", 1), ("without", 1)):
        predictions = cached_cli.run_json("predict", run, image, "--top", 12)[0]["predictions"]
        assert [p["probability"] for p in predictions] == pytest.approx([p["probability"] for p in expected], abs=5e-3)
        assert len(calls) == call_count
