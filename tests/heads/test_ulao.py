"""ULAO against a direct implementation of its equations, without batching."""

from pathlib import Path

import numpy as np
import open_clip
import pytest
import torch
import torch.nn.functional as F
from helpers import (
    FEW_STEPS,
    assert_same_loss_and_gradients,
    create_head_and_batch,
    create_test_model,
    format_set_options,
)

import czsl_cache
from czsl_cache.artifacts.run import Run
from czsl_cache.backbones.registry import load_backbone
from czsl_cache.backbones.text import tower
from czsl_cache.heads.prompts import compute_clip_logits
from czsl_cache.heads.state import prepare_head
from czsl_cache.heads.ulao import Ulao
from czsl_cache.training.requirements import resolve_settings
from czsl_cache.training.sampler import BatchSampler

DETERMINISTIC_SETTINGS = {
    "precision": "float32",
    "word_dropout": 0,
    "dropout": 0,
    "hints": "exact",
    "k": 2,
    "r_k": 0.5,
    "batch_size": 6,
    "text_interval": 1,
}


@pytest.fixture(scope="module")
def clip(tiny_backbone):
    return load_backbone(tiny_backbone).network


@pytest.fixture
def build_head(dataset_directory, tiny_backbone, cached_folders):
    return lambda **settings: create_head_and_batch(
        "ulao", dataset_directory, tiny_backbone, cached_folders, **DETERMINISTIC_SETTINGS | settings
    )


def compute_attention(module, pooled, tokens):
    split = lambda x: x.unflatten(-1, (module.heads, -1)).transpose(0, 1)  # noqa: E731
    position_logits = None if module.positions is None else 3 * module.positions[:, None]
    mixed = F.scaled_dot_product_attention(
        split(module.query(pooled[None])), split(module.key(tokens)), split(module.value(tokens)), position_logits
    )
    return pooled + module.out(mixed.flatten())


def get_tokens(head, batch, kind):
    """Return [images, tokens, width]."""
    values = batch.features[kind]
    tokens = values.view(len(values), -1, values.shape[-1])
    if kind not in head.standardizers:
        return tokens.float()
    return (tokens - head.standardizers[kind].mean.half()).float() * head.standardizers[kind].scale


def compute_reference(head, batch, clip, candidates=None):
    """Return the loss, the similarity margins of each kind of negative, and the fused probabilities."""
    settings = head.settings
    words = head.words
    start, *prefix, generic, end = clip.token_embedding(open_clip.tokenize("a photo of object")[0, :6])
    seen = list(
        zip(*head.vocabulary.encoding.decode(head.vocabulary.seen if candidates is None else candidates), strict=True)
    )

    def compute_logits(image, prompts):
        x = torch.stack([torch.stack([start, *prompt, end]) for prompt in prompts])
        length = x.shape[1]
        x = clip.transformer(x + clip.positional_embedding[:length], attn_mask=clip.attn_mask[:length, :length])
        texts = clip.ln_final(x[:, -1]) @ clip.text_projection
        return F.cosine_similarity(image[None], texts) * clip.logit_scale.exp()

    losses = []
    margins = ([], [])
    fused = []
    for row, (a, o) in enumerate(zip(batch.attr.tolist(), batch.obj.tolist(), strict=True)):
        v_c = batch.features["pooled"][row].float()
        tokens = torch.cat([get_tokens(head, batch, kind)[row] for kind in settings.token_kinds])
        v_a = compute_attention(head.attend_attr, v_c, tokens)
        v_o = compute_attention(head.attend_obj, v_c, tokens)  # (1)
        p_o = compute_logits(v_o, [[*prefix, w] for w in words["objs"]]).softmax(0)  # (2)
        w_fo = sum(p_o[i] * words["objs"][i] for i in p_o.argsort(descending=True)[: settings.k]).detach()
        hint = (1 - settings.r_k) * generic + settings.r_k * w_fo  # (3)
        p_a = compute_logits(v_a, [[*prefix, w, hint] for w in words["attrs"]]).softmax(0)  # (4)
        loss = -(p_a[a].log() + p_o[o].log() + settings.r_ao * (p_a[a] * p_o[o]).log())  # (5)
        mixed = v_c + settings.r_m * head.mixer(torch.cat([v_a, v_o]))
        sim = compute_logits(
            mixed, [[*words["pair_prefix"], words["pair_attrs"][i], words["pair_objs"][j]] for i, j in seen]
        )
        p_c = sim.softmax(0)
        target = seen.index((a, o))  # (6)
        attr_negatives = [(p_a[i], n) for n, (i, j) in enumerate(seen) if j == o and i != a]  # (7)
        obj_negatives = [(p_o[j], n) for n, (i, j) in enumerate(seen) if i == a and j != o]  # (8)
        for kind, negatives in enumerate((attr_negatives, obj_negatives)):
            if negatives:
                negative = max(negatives, key=lambda x: x[0] if settings.negatives == "uao" else sim[x[1]])[1]
                loss = loss + settings.r_c * F.relu(
                    sim[negative] - sim[target] + head.thresholds[kind].item()
                )  # (9), (12)
                margins[kind].append((sim[target] - sim[negative]).item())
        fused.append(settings.alpha * p_c + (1 - settings.alpha) * torch.stack([p_a[i] * p_o[j] for i, j in seen]))
        losses.append(loss - p_c[target].log() - fused[-1][target].log())  # (12) to (14)
    return torch.stack(losses).mean(), margins, torch.stack(fused)


@pytest.mark.parametrize(
    "settings", [{}, {"tokens": "grid"}, {"tokens": "pooled", "negatives": "composition"}, {"r_k": 0, "alpha": 0.2}]
)
def test_loss_and_gradients(build_head, clip, settings):
    head, batch = build_head(**settings)
    head.thresholds.copy_(torch.tensor([0.7, 0.2]))
    expected = compute_reference(head, batch, clip)[0]
    assert_same_loss_and_gradients(head, head.loss(batch), expected)


@pytest.mark.parametrize("group_size, group_count", [(0, 6), (2, 3), (4, 2)])
def test_a_batch_too_large_for_the_tower_has_the_same_loss_in_groups(
    build_head, clip, monkeypatch, group_size, group_count
):
    head, batch = build_head()
    tokens = 2.5 * group_size * len(head.attr_words)
    monkeypatch.setattr(tower, "ACTIVATION_BYTES", tower.ACTIVATION_BYTES * tokens / head.tower.capacity)
    assert head._count_groups(6) == group_count
    expected = compute_reference(head, batch, clip)[0]
    assert_same_loss_and_gradients(head, head.loss(batch), expected)


@pytest.mark.parametrize("rule, capped", [("mean", True), ("max", False), ("max", True), ("fixed", True)])
def test_thresholds_increase_and_are_capped(build_head, clip, rule, capped):
    head, batch = build_head(threshold=rule, capped=capped, cap=0.01)
    if rule != "fixed":
        head.thresholds.fill_(-99)
    margins = compute_reference(head, batch, clip)[1]
    expected = [{"mean": np.mean(values), "max": max(values), "fixed": 0.01}[rule] for values in margins]  # (10)
    head.loss(batch)
    assert head.state_dict()["thresholds"].tolist() == pytest.approx(
        np.minimum(expected, 0.01 if capped else 99), abs=1e-4
    )
    head.thresholds.fill_(50)
    head.loss(batch)
    assert head.thresholds.tolist() == pytest.approx([0.01 if capped and rule != "fixed" else 50] * 2)


def test_scores_are_the_fused_probabilities_over_the_candidates(build_head, clip):
    head, batch = build_head()
    pairs = head.vocabulary.candidates()
    actual = head.eval().scorer(pairs)(batch.features).exp()
    torch.testing.assert_close(actual, compute_reference(head, batch, clip, pairs)[2], rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("hints", ["objects", "shortlist"])
def test_approximate_hints_are_exact_in_their_limits(build_head, hints):
    """A shortlist of every attribute is exact, and so is mixing after the tower when the object is certain."""
    logits = []
    for form in (hints, "exact"):
        head, batch = build_head(hints=form)
        log_obj = F.one_hot(batch.obj, 3).float().log()
        images = head._embed_images(batch.features)[0]
        logits.append(head._compute_attr_logits(images, log_obj, head.encode_prompts()))
    torch.testing.assert_close(*logits, rtol=1e-4, atol=1e-4)


def test_a_cycle_gives_hints_to_one_batch_of_images_and_scoring_to_all(build_head):
    head, batch = build_head(hints="shortlist", shortlist=2, text_interval=3)
    prompts = head.encode_prompts()
    images = head._embed_images(batch.features)[0]
    log_obj = F.one_hot(batch.obj, 3).float().log()
    unhinted = compute_clip_logits(head, images, prompts["attrs"])
    is_hinted = head._compute_attr_logits(images, log_obj, prompts, batch.attr) != unhinted
    assert is_hinted.sum(1).tolist() == [2, 2, 0, 0, 0, 0]
    assert is_hinted[[0, 1], batch.attr[:2]].all()
    assert (head._compute_attr_logits(images, log_obj, prompts) != unhinted).sum(1).tolist() == [2] * 6


def test_the_layers_tokens_are_standardised_on_train(dataset_directory, tiny_backbone, cached_folders):
    model, dataset = create_test_model("ulao", dataset_directory, tiny_backbone, cached_folders)
    sampler = BatchSampler(model, dataset)
    prepare_head(model.head, sampler.iterate_in_order())
    (batch,) = sampler.iterate_in_order()
    assert list(model.head.standardizers) == ["layers", "spread"]
    for kind, standardizer in model.head.standardizers.items():
        tokens = standardizer(batch.features[kind], torch.float32)
        assert tokens.mean(0).abs().max() < 0.05
        assert tokens.std(0, correction=0).median().item() == pytest.approx(1, abs=0.01)


def test_the_default_interval_depends_on_the_tokens(cached_cli, dataset_directory, tiny_backbone):
    def get_recorded_interval(**settings):
        options = format_set_options(FEW_STEPS | {"epochs": 1} | settings)
        inputs = ["--head", "ulao", "--data", dataset_directory, "--backbone", tiny_backbone]
        run = Run.read(Path(cached_cli.run_json("train", *inputs, *options)["run"]))
        repeated = Run.read(Path(cached_cli.run_json("train", "--config", run.directory / "recipe.toml")["run"]))
        assert repeated.record.settings == run.record.settings
        return run.record.settings.get("text_interval", 1)

    assert get_recorded_interval(min_steps=20) == 4
    assert get_recorded_interval(tokens="grid") == get_recorded_interval(text_interval=1) == 1


@pytest.mark.parametrize(
    "train_count, values, expected",
    [(None, {}, 32), (400, {}, 4), (4000, {}, 7), (4000, {"batch_size": 32}, 25), (30_000, {}, 32)],
)
def test_the_default_interval_leaves_about_five_word_updates_in_an_epoch(train_count, values, expected, tiny_backbone):
    spec = load_backbone(tiny_backbone).spec
    assert resolve_settings(Ulao, values, spec, train_count).text_interval == expected
    assert czsl_cache.list_settings("ulao")[list(Ulao.Settings.model_fields).index("text_interval")]["default"] == 32


def test_shifted_views_are_extracted_and_change_training(cli, dataset_directory, tiny_backbone):
    Path("recipe.toml").write_text('head = "ulao"\nshifts = 2\n')
    inputs = ["--data", dataset_directory, "--backbone", tiny_backbone]
    train = ["train", "--config", "recipe.toml", *inputs, *format_set_options(FEW_STEPS)]
    cli("extract", *inputs, "--for", "ulao")
    assert "shift2/layers" in cli.get_refusal(*train)
    cli("extract", *inputs, "--for", "recipe.toml")
    runs = [Run.read(Path(cli.run_json(*train, "--set", f"shifts={count}")["run"])) for count in (0, 2)]
    assert runs[0].record.epochs[0]["loss"] != runs[1].record.epochs[0]["loss"]


def test_each_negative_pair_has_its_own_threshold(build_head):
    head, batch = build_head(threshold="pair", capped=False)
    words = np.stack(head.vocabulary.encoding.decode(head.vocabulary.seen), axis=1)
    similarity = torch.randn(len(batch.pair), len(words), generator=torch.Generator().manual_seed(0))
    similarity += 2 * F.one_hot(batch.pair, len(words))
    thresholds = head.thresholds.copy_(torch.linspace(0, 2, len(words))).tolist()
    margins = [[] for _ in words]
    for scores, target in zip(similarity.tolist(), batch.pair.tolist(), strict=True):
        for shared in (0, 1):
            neighbours = [i for i, pair in enumerate(words) if i != target and pair[shared] == words[target, shared]]
            if neighbours:
                negative = max(neighbours, key=scores.__getitem__)
                margins[negative].append(scores[target] - scores[negative])
    by_pair = list(zip(thresholds, margins, strict=True))
    expected_loss = sum(max(0, threshold - margin) for threshold, values in by_pair for margin in values)  # (9)
    expected = [max(threshold, np.mean(values or 0)) for threshold, values in by_pair]  # (10)
    loss = head._compute_contrastive_loss(similarity, batch, None)
    assert loss.item() == pytest.approx(expected_loss / len(similarity), abs=1e-5)
    assert expected != thresholds and head.thresholds.tolist() == pytest.approx(expected, abs=1e-5)


def test_a_pair_with_no_seen_neighbour_has_no_contrastive_term(build_head):
    head, batch = build_head()
    head.seen_indices.fill_(-1)
    assert head._compute_contrastive_loss(torch.randn(6, 8), batch, None) == 0
    assert head.thresholds.tolist() == [0, 0]


@pytest.mark.parametrize("score", ["probability", "logsum"])
def test_the_scoring_setting_does_not_affect_the_loss(build_head, score):
    head, batch = build_head()
    other_head, _ = build_head(score=score)
    assert head.scoring_settings == {"score"}
    torch.testing.assert_close(other_head.loss(batch), head.loss(batch))
