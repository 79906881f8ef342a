"""Every vision transformer gives every kind of feature, in every view."""

import copy
import json

import numpy as np
import open_clip
import pytest
import torch
import torch.nn.functional as F
from helpers import FAST_SETTINGS, OPEN_CLIP_CHANGES, TIMM_NAMES, create_head_and_batch, create_transformer
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from safetensors.torch import save_file
from timm.layers import resample_abs_pos_embed

import czsl_cache
from czsl_cache import UserError
from czsl_cache.backbones.base import Backbone, normalize_pixels
from czsl_cache.backbones.registry import canonicalize_name, load_backbone
from czsl_cache.backbones.spec import BackboneSpec
from czsl_cache.cache.store import Store
from czsl_cache.extraction.encoder import PixelEncoder
from czsl_cache.images.views import MAX_PATCHES, choose_patch_grid

CPU = torch.device("cpu")
KINDS = ["pooled", "layers", "spread", "grid", "tokens"]
SIGLIP_WORDS = ["<pad>", "<eos>", "<unk>", "a", "photo", "of", "object", "red", "blue", "green", "circle", "square"]
SIGLIP_CONFIG = {
    "embed_dim": 32,
    "init_logit_bias": -10,
    "custom_text": True,
    "vision_cfg": {"image_size": 32, "layers": 2, "width": 32, "head_width": 16, "patch_size": 4, "pool_type": "avg"},
    "text_cfg": open_clip.get_model_config("ViT-B-16-SigLIP2")["text_cfg"]
    | {"context_length": 12, "vocab_size": len(SIGLIP_WORDS), "width": 32, "heads": 2, "layers": 2},
}


def create_images(sizes):
    rng = np.random.default_rng(0)
    return [Image.fromarray(rng.integers(256, size=(height, width, 3), dtype=np.uint8)) for width, height in sizes]


def encode_view(backbone, images, view, kinds=KINDS, precision="float32"):
    pixels = torch.from_numpy(np.stack([backbone.preprocess.render_view(image, view, "") for image in images]))
    return {k: x.float() for k, x in PixelEncoder(backbone, CPU, precision)(pixels, kinds, view).items()}


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=3e-3, atol=3e-3)


@pytest.mark.parametrize("name", [*TIMM_NAMES, *OPEN_CLIP_CHANGES])
def test_every_kind_equals_that_of_the_librarys_forward_pass(name):
    backbone = create_transformer(name)
    images = create_images([(50, 40), (30, 60)])
    outputs = []
    actual, bfloat16_features = (
        encode_view(backbone, images, "crop", precision=precision) for precision in ("float32", "bfloat16")
    )
    network = backbone.create_tower().network
    prefix_count = backbone.layout.prefix_count
    for block in network.blocks if name in TIMM_NAMES else network.transformer.resblocks:
        block.register_forward_hook(lambda _module, _inputs, output: outputs.append(output))
    inputs = torch.stack([Backbone.transform_image(backbone, image) for image in images])
    assert_close(actual["pooled"], backbone.compute_reference(inputs))
    assert {kind: tuple(values.shape[1:]) for kind, values in actual.items()} == {
        k: backbone.spec.shapes[k] for k in KINDS
    }
    patches = torch.stack(outputs[::-2][::-1], dim=1)[:, :, prefix_count:]
    assert_close(actual["layers"][:, :, -1], patches.mean(2))
    assert_close(actual["spread"], patches.std(2, correction=0))
    assert F.cosine_similarity(bfloat16_features["pooled"], actual["pooled"]).min() > 0.999


@pytest.mark.parametrize("name", [*TIMM_NAMES[:-1], *OPEN_CLIP_CHANGES])
def test_the_aspect_view_of_mixed_shapes_equals_the_library_at_each_images_size(name):
    backbone = create_transformer(name)
    images = create_images([(136, 102), (50, 50), (30, 90), (68, 51)])
    weights = backbone.identity["weights"]
    actual = encode_view(backbone, images, "aspect")
    assert all(tuple(values.shape[1:]) == backbone.spec.shapes[kind] for kind, values in actual.items())
    for image, pooled in zip(images, actual["pooled"], strict=True):
        pixels = backbone.preprocess.geometry.resize_to_patches(image)
        network = copy.deepcopy(backbone.create_tower().network)
        if name in TIMM_NAMES:
            network.set_input_size(img_size=pixels.shape[:2])
        else:
            grid = list(choose_patch_grid(*image.size))
            network.positional_embedding.data = resample_abs_pos_embed(network.positional_embedding[None], grid)[0]
        assert_close(pooled, network(normalize_pixels(torch.tensor(pixels[None]), backbone.preprocess))[0])
    del backbone.identity
    assert backbone.identity["weights"] == weights


@given(st.integers(1, 20_000), st.integers(1, 20_000))
def test_a_patch_grid_is_near_the_target_and_keeps_the_aspect_ratio(width, height):
    rows, columns = choose_patch_grid(width, height)
    assert 48 <= rows * columns <= MAX_PATCHES
    if 1 / 4 <= width / height <= 4:
        assert rows * columns >= 90 and 0.8 < columns / rows / (width / height) < 1.25


def test_common_shapes_have_the_expected_patch_grids():
    sizes = [(136, 102), (102, 136), (500, 500), (1920, 1080)]
    assert [choose_patch_grid(*size) for size in sizes] == [(9, 12), (12, 9), (10, 10), (8, 14)]


def test_a_name_sets_the_input_size(tiny_backbone, tiny_resnet):
    original = load_backbone(tiny_backbone)
    size = 2 * original.preprocess.size
    resized = load_backbone(f"{tiny_backbone}@{size}")
    assert resized.preprocess.shape == (size, size) and resized.identity != original.identity
    assert resized.spec.shapes["tokens"][0] - 1 == 4 * (original.spec.shapes["tokens"][0] - 1)
    PixelEncoder(resized, CPU).verify_precision(create_images([(90, 70)]))
    assert canonicalize_name("timm:vit_base_patch14_dinov2.lvd142m@224") == "dinov2-b14@224"
    for name, message in [(f"{tiny_backbone}@{size + 1}", "multiple of"), (f"{tiny_resnet}@128", "fixed input size")]:
        with pytest.raises(UserError, match=message):
            load_backbone(name)


def test_a_store_under_a_full_name_also_has_the_short_name(tmp_path):
    store = Store.create(tmp_path, "open_clip:ViT-B-16-SigLIP2/webli", {"weights": "0"}, BackboneSpec({"pooled": (8,)}))
    assert store.has_name("siglip2-b16")
    assert Store.create(tmp_path, "siglip2-b16", store.identity, store.spec).directory == store.directory


def test_a_convolutional_network_refuses_the_aspect_view(cli, dataset_directory, tiny_resnet):
    arguments = "--data", dataset_directory, "--backbone", tiny_resnet, "--for", "aspect/pooled"
    assert "needs the view 'aspect'" in cli.get_refusal("extract", *arguments)


@pytest.fixture
def tiny_siglip(tmp_path, monkeypatch):
    """The name of a small model with SigLIP's text tower, whose tokenizer is read from its directory."""
    (directory := tmp_path / "siglip").mkdir()
    torch.manual_seed(0)
    model = open_clip.CustomTextCLIP(**{key: value for key, value in SIGLIP_CONFIG.items() if key != "custom_text"})
    save_file(model.state_dict(), directory / "open_clip_model.safetensors")
    (directory / "open_clip_config.json").write_text(json.dumps({"model_cfg": SIGLIP_CONFIG, "preprocess_cfg": {}}))
    sequence = [{"Sequence": {"id": "A", "type_id": 0}}, {"SpecialToken": {"id": "<eos>", "type_id": 0}}]
    special_tokens = {"<eos>": {"id": "<eos>", "ids": [1], "tokens": ["<eos>"]}}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [],
        "model": {"type": "WordLevel", "vocab": {w: i for i, w in enumerate(SIGLIP_WORDS)}, "unk_token": "<unk>"},
        "pre_tokenizer": {"type": "Whitespace"},
        "post_processor": {
            "type": "TemplateProcessing", "single": sequence, "special_tokens": special_tokens,
            "pair": [*sequence, {"Sequence": {"id": "B", "type_id": 0}}],
        },
    }  # fmt: skip
    (directory / "tokenizer.json").write_text(json.dumps(tokenizer))
    (directory / "tokenizer_config.json").write_text(json.dumps({"pad_token": "<pad>"}))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "empty"))
    return f"open_clip:local-dir:{directory}"


def test_siglips_text_features_equal_open_clips(tiny_siglip):
    backbone = load_backbone(tiny_siglip)
    tower = backbone.create_text_tower(CPU, torch.float32)
    tokens = torch.tensor([[3, 4, 5, 7, 10, 1, 0, 0, 0, 0, 0, 0], [8, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0]])
    expected = backbone.network.encode_text(tokens, normalize=True)
    torch.testing.assert_close(tower.encode_texts(["A photo of red_circle!", "blue"]), expected)
    with pytest.raises(UserError, match="token limit"):
        tower.encode_texts(["red " * 12])


def test_a_local_siglip_without_a_tokenizer_names_the_files(tiny_siglip, dataset_directory, cli, tmp_path):
    (tmp_path / "siglip/tokenizer.json").unlink()
    message = cli.get_refusal("extract", "--data", dataset_directory, "--backbone", tiny_siglip)
    assert f"{tmp_path / 'siglip'} needs the files tokenizer.json" in message


def test_siglip_supports_zeroshot_and_best_with_one_view(tiny_siglip, dataset_directory, folders):
    (extracted,) = czsl_cache.extract(dataset_directory, [tiny_siglip])
    assert extracted["features"] == ["aspect/grid", "aspect/layers", "aspect/pooled", "aspect/spread"]
    assert czsl_cache.read_features(dataset_directory, tiny_siglip)["features"].shape[1:] == (32,)
    assert czsl_cache.train("zeroshot", dataset_directory, tiny_siglip)["val"]["closed"]["auc"] is not None
    run = czsl_cache.train("best", dataset_directory, tiny_siglip, settings=FAST_SETTINGS["best"])["run"]
    biases = [czsl_cache.evaluate(run, settings={"zero_shot": weight})["fitted"]["bias"] for weight in (0, 5)]
    assert biases[0] != biases[1]
    (result,) = czsl_cache.load_run(run).predict(next(dataset_directory.rglob("*.png")))
    assert 0 < result["attrs"][0]["probability"] <= 1
    (result,) = czsl_cache.load_run(run).predict(
        next(dataset_directory.rglob("*.png")), pairs=[("blue", "object")], tag_novel=True
    )
    assert result["predictions"][0]["attr"] == "blue"
    with pytest.raises(UserError, match="causal"):
        czsl_cache.train("ulao", dataset_directory, tiny_siglip)


def test_reproduce_extracts_the_backbones_default_view(tiny_siglip, dataset_directory, cli, tmp_path):
    (tmp_path / "best.toml").write_text('head = "best"')
    options = "--data", dataset_directory, "--backbone", tiny_siglip, "--seeds", "0", "--set", "epochs=1"
    (result,) = cli.run_json("reproduce", "best.toml", *options)
    assert result["backbone"] == tiny_siglip
    assert {path.parent.name for path in tmp_path.glob("cache/*/*/pooled")} == {"aspect"}


def test_a_runs_recipe_keeps_a_view_that_is_not_the_backbones_default(tiny_siglip, dataset_directory, folders):
    czsl_cache.extract(dataset_directory, tiny_siglip, needs=["crop/pooled"])
    first = czsl_cache.train("zeroshot", dataset_directory, tiny_siglip, settings={"view": "crop"})
    assert czsl_cache.train(config=f"{first['run']}/recipe.toml")["val"] == first["val"]


def test_best_patch_adds_each_values_highest_score_among_the_cells(dataset_directory, tiny_backbone, cached_folders):
    settings = {"views": ["crop"], "best_patch": True}
    head, batch = create_head_and_batch("best", dataset_directory, tiny_backbone, cached_folders, **settings)
    torch.nn.init.zeros_(head.patch.weight)
    before = torch.cat(head.eval()._compute_logits(batch.features)[:4], 2)
    torch.nn.init.normal_(head.patch.weight)
    cells = F.layer_norm(batch.features["crop_grid"].float(), head.patch.weight.shape[1:])
    expected = before + (cells @ head.patch.weight.T).amax(1, keepdim=True)
    torch.testing.assert_close(torch.cat(head._compute_logits(batch.features)[:4], 2), expected, rtol=0.02, atol=0.2)
