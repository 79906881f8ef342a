"""Steps that share one pass through the text tower."""

import copy
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import FEW_STEPS, create_test_model, format_set_options, get_deterministic_settings

from czsl_cache.backbones.text.tower import TextTower
from czsl_cache.heads.state import prepare_head
from czsl_cache.training import loop
from czsl_cache.training.sampler import BatchSampler
from czsl_cache.training.step import TrainStep

INTERVAL = 3
PROMPT_HEAD = """\
import numpy as np
import torch.nn.functional as F
from torch import nn

from czsl_cache.heads import Head
from czsl_cache.heads.prompts import SoftPrompts, compute_clip_logits
from czsl_cache.settings import PromptSettings


class PromptHead(Head):
    Settings = PromptSettings
    text_use = "required"

    def __init__(self, settings, context):
        super().__init__(settings, context)
        self.attrs = nn.Parameter(self.tower.word_vectors(self.attr_words))
        self.objs = nn.Parameter(self.tower.word_vectors(self.obj_words))
        self.project = nn.Linear(self.tower.dim, 2 * self.tower.dim)
        # Two groups of prompts: "a photo of [attr]" and "a photo of [obj]".
        self.prompts = SoftPrompts(self.tower, {"attrs": len(self.attrs), "objs": len(self.objs)})
        self.prompts.add(("attrs", np.arange(len(self.attrs))))
        self.prompts.add(("objs", np.arange(len(self.objs))))

    def encode_prompts(self):
        attrs, objs = self.prompts({"attrs": self.attrs, "objs": self.objs})
        return {"attrs": attrs, "objs": objs}

    def compute_logits(self, features, texts):
        attr, obj = self.project(features["pooled"].float()).chunk(2, dim=1)
        return compute_clip_logits(self, attr, texts["attrs"]), compute_clip_logits(self, obj, texts["objs"])

    def loss(self, batch):
        attr, obj = self.compute_logits(batch.features, self.get_prompt_features())
        return F.cross_entropy(attr, batch.attr) + F.cross_entropy(obj, batch.obj)

    def scorer(self, pairs):
        attrs, objs = self.words_of(pairs)
        texts = self.encode_prompts()

        def score(features):
            attr, obj = self.compute_logits(features, texts)
            return attr.log_softmax(1)[:, attrs] + obj.log_softmax(1)[:, objs]

        return score
"""


@pytest.fixture
def create_model(dataset_directory, tiny_backbone, cached_folders):
    return lambda name, **settings: create_test_model(
        name, dataset_directory, tiny_backbone, cached_folders, **{"text_interval": INTERVAL} | settings
    )


def prepare_cycles(model, dataset):
    """Return two full cycles and a shorter one."""
    sampler = BatchSampler(model, dataset)
    prepare_head(model.head, sampler.iterate_in_order())
    batches = sampler.iterate_epoch(np.random.default_rng(0))
    return [list(islice(batches, length)) for length in (INTERVAL, INTERVAL, 2)]


def train_reference(head, cycles, is_word):
    """Encode the prompts at every step, and update the words once in a cycle with torch's optimiser."""
    words = {name: parameter for name, parameter in head.named_parameters() if is_word(name)}
    others = {name: parameter for name, parameter in head.named_parameters() if not is_word(name)}

    def create_optimizer(parameters):
        groups = [{"params": [parameter], "lr": head.learning_rate(name)} for name, parameter in parameters.items()]
        return torch.optim.Adam(groups or [{"params": []}], weight_decay=head.settings.weight_decay)

    word_optimizer = create_optimizer(words)
    other_optimizer = create_optimizer(others)
    loss_sum = 0
    for batches in cycles:
        for batch in batches:
            loss = head.loss(batch)
            loss.backward()
            loss_sum += loss.item()
            other_optimizer.step()
            other_optimizer.zero_grad()
        for parameter in words.values():
            parameter.grad /= len(batches)
        word_optimizer.step()
        word_optimizer.zero_grad()
    return loss_sum


@pytest.mark.parametrize(
    "name, settings",
    [
        ("csp", {}),
        ("ulao", {"bottleneck": 4}),
        *(("ulao", {"hints": form}) for form in ("exact", "objects", "shortlist")),
    ],
)
def test_cycles_equal_gradient_accumulation_for_the_words(name, settings, create_model):
    settings = get_deterministic_settings(name) | settings | {"weight_decay": 0.01, "text_interval": INTERVAL}
    model, dataset = create_model(name, **settings)
    reference_model, _ = create_model(name, **settings)
    cycles = prepare_cycles(model, dataset)
    initial_state = copy.deepcopy(model.head.state_dict())
    reference_model.head.load_state_dict(initial_state)

    train_step = TrainStep(model)
    for batches in cycles:
        train_step(*batches)
    expected_loss = train_reference(reference_model.head, cycles, lambda key: name == "csp" or key.startswith("words."))
    assert train_step.loss_sum.item() == pytest.approx(expected_loss, rel=1e-4)
    for key, expected in reference_model.head.named_parameters():
        update_norm = (expected - initial_state[key]).norm()
        assert update_norm > 0, key
        assert (model.head.get_parameter(key) - expected).norm() <= 0.02 * update_norm, key


@pytest.mark.parametrize("name, settings", [("csp", {}), ("ulao", {"hints": "objects"})])
def test_a_cycle_runs_the_text_tower_once(name, settings, create_model, monkeypatch):
    model, dataset = create_model(name, min_steps=8, **settings)
    cycles = prepare_cycles(model, dataset)
    trees = []
    encode = TextTower.encode
    monkeypatch.setattr(TextTower, "encode", lambda self, table, tree: trees.append(tree) or encode(self, table, tree))
    train_step = TrainStep(model)
    for batches in cycles:
        train_step(*batches)
    assert len(trees) == len(cycles)
    assert model.head.held_prompts is None


@pytest.mark.parametrize("settings", [{}, {"hints": "shortlist", "shortlist": 2, "average": True}])
def test_a_resumed_run_has_the_weights_of_an_uninterrupted_one(settings, create_model, tmp_path):
    def stop_training(epochs):
        raise KeyboardInterrupt

    def fit_and_list_states(**arguments):
        model, dataset = create_model("ulao", epochs=3, min_steps=7, **settings)
        states = []
        arguments.setdefault("on_epoch_end", lambda epochs: states.append(loop.copy_state(model.head)))
        loop.fit_model(model, dataset, 0, **arguments)
        return states

    expected = fit_and_list_states()
    with pytest.raises(KeyboardInterrupt):
        fit_and_list_states(checkpoint=tmp_path / "checkpoint", on_epoch_end=stop_training)
    torch.testing.assert_close(fit_and_list_states(checkpoint=tmp_path / "checkpoint"), expected[1:], rtol=0, atol=0)


@pytest.fixture
def train_own_head(cached_cli, dataset_directory, tiny_backbone):
    """Return the arguments that train a user's prompt head, which is saved in the working directory."""
    Path("prompt_head.py").write_text(PROMPT_HEAD)
    inputs = ["--head", "prompt_head.py:PromptHead", "--data", dataset_directory, "--backbone", tiny_backbone]
    return ["train", *inputs, *format_set_options(FEW_STEPS | {"text_interval": INTERVAL})]


def test_a_users_prompt_head_trains_and_evaluates(train_own_head, cached_cli):
    result = cached_cli.run_json(*train_own_head)
    assert cached_cli.run_json("eval", result["run"]).items() >= result["test"]["closed"].items()


def test_a_parameter_that_prompts_and_images_share_waits_for_the_end_of_the_cycle(train_own_head, cached_cli):
    """An earlier update would modify a weight that the held graph has saved for its backward pass."""
    path = Path("prompt_head.py")
    shared_projection = 'return {"attrs": self.project(attrs)[:, : self.tower.dim], "objs": objs}'
    path.write_text(path.read_text().replace('return {"attrs": attrs, "objs": objs}', shared_projection))
    assert shared_projection in path.read_text()
    assert cached_cli.run_json(*train_own_head)["epoch"] >= 1


def test_an_interval_without_encode_prompts_is_refused(train_own_head, cached_cli):
    path = Path("prompt_head.py")
    path.write_text(path.read_text().replace("encode_prompts", "encode_words"))
    assert "PromptHead has no `encode_prompts`" in cached_cli.get_refusal(*train_own_head)


@pytest.mark.parametrize("result", ["attrs, objs", '{"attrs": attrs, "objs": objs, "scale": 1.0}'])
def test_prompt_features_of_another_type_are_refused(result, train_own_head, cached_cli):
    path = Path("prompt_head.py")
    path.write_text(path.read_text().replace('{"attrs": attrs, "objs": objs}', result))
    assert "dictionary of tensors" in cached_cli.get_refusal(*train_own_head)


def test_a_loss_that_encodes_its_prompts_at_every_step_is_reported_once(train_own_head, cached_cli):
    path = Path("prompt_head.py")
    path.write_text(path.read_text().replace("self.get_prompt_features()", "self.encode_prompts()"))
    assert cached_cli(*train_own_head).err.count("does not call `get_prompt_features`") == 1
