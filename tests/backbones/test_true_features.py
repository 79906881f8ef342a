"""Every backbone's `crop` view and pooled features equal its library's transform and forward pass."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import open_clip
import pytest
import timm
import torch
import torch.nn.functional as F
from helpers import FAST_SETTINGS, TINY_CONFIG, format_set_options, save_timm
from open_clip.pretrained import download_pretrained, get_pretrained_cfg
from PIL import Image
from safetensors.torch import save_file

import czsl_cache
from czsl_cache import RunError, UserError
from czsl_cache.backbones import clip
from czsl_cache.backbones.registry import load_backbone
from czsl_cache.backbones.timm_models import Timm
from czsl_cache.extraction.encoder import PixelEncoder

CPU = torch.device("cpu")
IMAGE_SIZES = [(136, 102), (101, 257), (64, 64), (20, 33)]


def create_image(size):
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (9, 9, 3), np.uint8)).resize(size)


def save_clip(directory, image_size=32, **preprocess):
    config = TINY_CONFIG | {"vision_cfg": TINY_CONFIG["vision_cfg"] | {"image_size": image_size}}
    directory.mkdir(exist_ok=True)
    torch.manual_seed(0)
    save_file(open_clip.CLIP(**config).state_dict(), directory / "open_clip_model.safetensors")
    (directory / "open_clip_config.json").write_text(json.dumps({"model_cfg": config, "preprocess_cfg": preprocess}))
    return f"open_clip:local-dir:{directory}"


def assert_same_as_library(backbone, transform, forward):
    for image in map(create_image, IMAGE_SIZES):
        pixels = backbone.preprocess.render_view(image, "crop", "")
        inputs = transform(image)
        expected_pixels = (inputs.permute(1, 2, 0).numpy() * backbone.preprocess.std + backbone.preprocess.mean) * 255
        assert np.abs(pixels - expected_pixels).max() < 2.5
        features = PixelEncoder(backbone, CPU, "float32")(torch.tensor(pixels[None]), backbone.spec.shapes)
        assert F.cosine_similarity(features["pooled"].float(), forward(inputs[None])).item() >= 0.9995
        assert {kind: values.shape[1:] for kind, values in features.items()} == backbone.spec.shapes
        assert {backbone.preprocess.render_view(image, view, "").shape for view in ("pad", "aug0")} == {pixels.shape}


@pytest.mark.parametrize("image_size", [32, [24, 40]])
@pytest.mark.parametrize("mode", ["shortest", "squash", "longest"])
def test_open_clip_resize_modes(tmp_path, mode, image_size):
    name = save_clip(tmp_path, image_size, resize_mode=mode, interpolation="bilinear", fill_color=90)
    network, transform = open_clip.create_model_from_pretrained(name.removeprefix("open_clip:"))
    assert_same_as_library(load_backbone(name), transform, network.eval().encode_image)


@pytest.mark.parametrize("input_size, crop_pct", [((3, 64, 64), 0.875), ((3, 64, 64), 1.15), ((3, 48, 80), 0.9)])
@pytest.mark.parametrize("mode", ["center", "squash", "border"])
def test_timm_crop_modes(tmp_path, mode, input_size, crop_pct):
    backbone = load_backbone(save_timm(tmp_path / "model", crop_mode=mode, input_size=input_size, crop_pct=crop_pct))
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(backbone.network))
    assert_same_as_library(backbone, transform, backbone.network)


@pytest.mark.parametrize("architecture", ["coat_tiny", "crossvit_tiny_240"])
def test_networks_with_several_scales(architecture):
    network = timm.create_model(architecture, num_classes=0)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    assert_same_as_library(Timm(architecture, network), transform, network)


def test_a_network_that_does_not_take_rgb_images_is_refused(tmp_path, monkeypatch):
    name = save_timm(tmp_path / "model")
    network = timm.create_model("test_resnet", in_chans=1)
    monkeypatch.setattr(timm, "create_model", lambda *_, **__: network)
    with pytest.raises(UserError, match="is not supported"):
        load_backbone(name)


@pytest.fixture
def ignore_resize_mode(monkeypatch):
    """Make open_clip backbones crop regardless of their `resize_mode`, as stores of format 1 did."""
    create = clip.Preprocess
    monkeypatch.setattr(clip, "Preprocess", lambda **fields: replace(create(**fields), resize_mode="shortest"))
    return lambda: monkeypatch.setattr(clip, "Preprocess", create)


def test_extraction_detects_wrong_preprocessing(folders, dataset_copy, tmp_path, ignore_resize_mode):
    for path in (dataset_copy / "images").iterdir():
        Image.open(path).resize((90, 40)).save(path)
    with pytest.raises(RunError, match="cosine similarity"):
        czsl_cache.extract(dataset_copy, save_clip(tmp_path / "model", resize_mode="squash"))
    assert not list(folders.cache.rglob("*.h5"))


def test_a_store_with_other_preprocessing_keeps_its_predictions(
    cli, dataset_directory, tmp_path, ignore_resize_mode, monkeypatch
):
    monkeypatch.setattr(PixelEncoder, "verify_precision", lambda *_, **__: None)
    extract = ["extract", "--data", dataset_directory, "--backbone", save_clip(tmp_path / "m", resize_mode="squash")]
    old_store = cli.run_json(*extract)[0]["folder"]
    old_run = cli.run_json("train", "--head", "zeroshot")
    predictions = cli.run_json("predict", old_run["run"], dataset_directory)
    ignore_resize_mode()
    extraction = cli.run_json(*extract)[0]
    assert extraction["encoded"] == 96 and extraction["folder"] != old_store
    assert cli.run_json("predict", old_run["run"], dataset_directory) == predictions
    assert cli.run_json("eval", old_run["run"])["auc"] == old_run["test"]["closed"]["auc"]
    assert cli.run_json("predict", cli.run_json("train", "--head", "zeroshot")["run"], dataset_directory) != predictions


def test_a_relative_local_directory_predicts_from_another_directory(cli, dataset_directory, tiny_backbone, monkeypatch):
    shutil.copytree(tiny_backbone.partition("local-dir:")[2], "model")
    cli("extract", "--data", dataset_directory, "--backbone", "open_clip:local-dir:model", "--for", "zeroshot")
    run = cli.run_json("train", "--head", "zeroshot", "--backbone", "open_clip:local-dir:./model")["run"]
    expected = cli.run_json("predict", run, dataset_directory)
    monkeypatch.chdir(dataset_directory)
    assert cli.run_json("predict", run, dataset_directory) == expected


@pytest.mark.parametrize("source", ["local-dir", pytest.param("hf-hub", marks=pytest.mark.slow)])
def test_a_fine_tuned_network_loads_from_any_source(cli, dataset_directory, tmp_path, source):
    name = save_timm(tmp_path / "model") if source == "local-dir" else "timm:hf-hub:timm/resnet18.tv_in1k"
    settings = FAST_SETTINGS["scd"] | {"epochs": 1, "max_steps": 1, "batch_size": 4, "finetune": "last"}
    result = cli.run_json(
        "train", "--head", "scd", "--data", dataset_directory, "--backbone", name, *format_set_options(settings)
    )
    assert cli.run_json("eval", result["run"])["auc"] == result["test"]["closed"]["auc"]
    assert len(cli.run_json("predict", result["run"], dataset_directory / "images/000.png")[0]["predictions"]) == 3


@pytest.mark.slow
def test_openai_weights_named_by_path_keep_quick_gelu(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("weights.safetensors").symlink_to(download_pretrained(get_pretrained_cfg("ViT-B-32", "openai")))
    backbone = load_backbone("open_clip:ViT-B-32/weights.safetensors")
    assert backbone.name == f"open_clip:ViT-B-32/{tmp_path}/weights.safetensors"
    assert backbone.identity == load_backbone("clip-vit-b32").identity
