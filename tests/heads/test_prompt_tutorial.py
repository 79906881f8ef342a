"""The code and the commands of docs/prompt-head.md, and the per-token text states."""

import re
import shlex
import shutil
from pathlib import Path

import open_clip
import pytest
import torch
from helpers import ROOT, create_head_and_batch, read_rows

import czsl_cache
from czsl_cache import UserError
from czsl_cache.backbones.registry import load_backbone
from czsl_cache.backbones.text import prompt_tree

TUTORIAL = (ROOT / "docs/prompt-head.md").read_text("utf-8")


@pytest.fixture
def tutorial_files(cached_cli, dataset_directory):
    for name, content in re.findall(r"as `([\w.]+)`.*?```\w+\n(.*?)```", TUTORIAL, re.S):
        Path(name).write_text(content.replace("utzappos", dataset_directory.as_posix()))


def test_the_tutorials_commands_give_a_table_and_a_figure(tutorial_files, cached_cli, dataset_directory):
    commands = re.findall(r"(?m)^\$ czsl ((?:.*\\\n)*.*)", TUTORIAL)
    assert len(commands) == 4
    for command in commands:
        arguments = shlex.split(command.replace("\\\n", "").replace("utzappos", dataset_directory.as_posix()))
        is_training = arguments[0] in ("train", "sweep")
        cached_cli(*arguments, *(["--set", "epochs=1", "--set", "min_steps=4"] if is_training else []))

    names = ["Pair branch", "With descriptions", "With primitives", "With both"]
    lines = Path("table.tex").read_text().splitlines()
    assert [line.partition(" &")[0] for line in lines if line.count(r"$\pm$") == 4] == names
    points = read_rows("figures/seen-unseen.csv")
    assert {(row["name"], row["seed"]) for row in points} == {(n, seed) for n in names for seed in [*"012", "mean"]}
    assert Path("figures/loss-attr.pdf").exists()

    shutil.copy(dataset_directory / "images/000.png", "picture.jpg")
    *_, states_example, inspection_example = re.findall(r"```python\n(.*?)```", TUTORIAL, re.S)
    variables = {}
    exec(inspection_example, variables)
    head = variables["head"]
    assert variables["logits"]["attr"].shape == (1, 4) and not head.training
    variables = {"self": head}
    exec(states_example, variables)
    assert variables["pair_states"].shape == (8, 7, head.tower.width)
    torch.testing.assert_close(variables["pair_features"], head.seen_prompts(head.words)[0], rtol=0, atol=0.02)


@pytest.mark.parametrize("assignment", ["grad_clip_norm=-1", "lr=0", "text_interval=0"])
def test_a_setting_with_a_new_default_keeps_its_range(tutorial_files, cached_cli, assignment):
    head = "three_branch.py:ThreeBranch"
    assert "should be greater than" in cached_cli.get_refusal("train", "--head", head, "--set", assignment)
    assert re.search(r"text_interval +8 +an integer ≥ 1 +Steps", cached_cli("settings", head).out)


def test_rows_name_the_version_of_an_edited_data_file(tutorial_files, cached_cli):
    for index, text in enumerate(["{}", '{"red": "a warm colour"}']):
        Path("descriptions.json").write_text(text)
        cached_cli("train", "--head", "three_branch.py:ThreeBranch", "--set", "epochs=1", "--out", f"runs/{index}")
    names = [row["name"] for row in czsl_cache.list_runs("runs", sort="given")]
    assert names == ["head version 1", "head version 2"]


def test_encoded_images_are_the_heads_cached_inputs(get_trained_run, cached_folders, dataset_directory, tiny_backbone):
    predictor = czsl_cache.load_run(get_trained_run("ulao")["run"])
    features = predictor.encode_images([dataset_directory / f"images/00{index}.png" for index in range(3)])
    assert features.keys() == {"pooled", "layers", "spread"}
    cached = czsl_cache.read_features(dataset_directory, tiny_backbone, "layers", folders=cached_folders)["features"]
    torch.testing.assert_close(features["layers"].float(), torch.tensor(cached[:3]).float(), rtol=0.02, atol=0.02)


@pytest.mark.parametrize("branch_size", [4, 1000])
def test_token_states_equal_those_of_the_librarys_text_tower(tiny_backbone, monkeypatch, branch_size):
    monkeypatch.setattr(prompt_tree, "_CPU_BRANCH_NODES", branch_size)
    backbone = load_backbone(tiny_backbone)
    tower = backbone.create_text_tower(torch.device("cpu"), torch.float32)
    texts = ["a photo of suede boots", "wool", "a photo of a red star", "wool"]
    states, mask = tower.encode_text_states(texts)

    with pytest.raises(UserError, match="a list of texts"):
        tower.encode_texts("wool")

    outputs = []
    backbone.network.ln_final.register_forward_hook(lambda _module, _inputs, output: outputs.append(output))
    tokens = open_clip.tokenize(texts)
    features = backbone.network.encode_text(tokens, normalize=True)
    length = states.shape[1]
    assert torch.equal(mask, tokens[:, :length] != 0)
    torch.testing.assert_close(states, outputs[0][:, :length] * mask[..., None], rtol=1e-4, atol=1e-4)
    end_states = states[torch.arange(len(texts)), mask.sum(1) - 1]
    torch.testing.assert_close(tower.project_states(end_states), features, rtol=1e-4, atol=1e-4)


def test_soft_prompts_states_are_differentiable_and_check_their_tables(
    cached_folders, dataset_directory, tiny_backbone
):
    head, _ = create_head_and_batch("csp", dataset_directory, tiny_backbone, cached_folders, precision="float32")
    prompts = head._seen_prompts
    tables = {"attrs": head.attrs, "objs": head.objs}
    (states,) = prompts.encode_states(tables)
    (gradient,) = torch.autograd.grad(head.tower.project_states(states[:, -1])[:, 0].sum(), head.attrs)
    (expected,) = torch.autograd.grad(prompts(tables)[0][:, 0].sum(), head.attrs)
    torch.testing.assert_close(gradient, expected, rtol=1e-3, atol=1e-4)
    with pytest.raises(UserError, match="the table 'objs', with 3 rows"):
        prompts({"attrs": head.attrs, "objs": head.objs[:2]})
