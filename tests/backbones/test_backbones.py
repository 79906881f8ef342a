import numpy as np
import open_clip
import pytest
import timm
import torch
import torch.nn.functional as F
from helpers import create_head_and_batch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from czsl_cache import UserError
from czsl_cache.backbones.base import normalize_pixels
from czsl_cache.backbones.clip import Clip, get_text_tower_kind
from czsl_cache.backbones.registry import canonicalize_name, get_short_names, load_backbone
from czsl_cache.backbones.text import tower as tower_module
from czsl_cache.backbones.text.prompt_tree import PromptTree, pad_prompts
from czsl_cache.backbones.timm_models import Timm
from czsl_cache.data.shapes import draw_image
from czsl_cache.extraction.encoder import PixelEncoder
from czsl_cache.runtime.onednn import ACTIVATIONS, PackedLinear

CPU = torch.device("cpu")
LARGE_BACKBONES = {"clip-vit-l14", "clip-vit-b16", "dinov2-b14"}


@pytest.fixture(scope="module")
def tiny_clip(tiny_backbone):
    return load_backbone(tiny_backbone)


@pytest.fixture(scope="module", params=sorted(get_short_names().keys() - LARGE_BACKBONES))
def pretrained_backbone(request):
    return load_backbone(request.param)


def create_pixels(backbone):
    rng = np.random.default_rng(0)
    images = [draw_image(attr, obj, rng) for attr, obj in [("red", "circle"), ("blue", "star"), ("green", "square")]]
    return torch.from_numpy(np.stack([backbone.preprocess.render_view(image, "crop", "") for image in images]))


def encode_text(network, prompts):
    tokens = torch.zeros(len(prompts), 77, dtype=torch.long)
    for row, prompt in zip(tokens, prompts, strict=True):
        row[: len(prompt) + 2] = torch.tensor([49406, *prompt, 49407])
    return network.encode_text(tokens, normalize=True)


@pytest.mark.slow
def test_pretrained_features_match_the_library_in_float32_and_bfloat16(pretrained_backbone):
    pixels = create_pixels(pretrained_backbone)
    float32_features, bfloat16_features = (
        PixelEncoder(pretrained_backbone, CPU, precision)(pixels, pretrained_backbone.spec.shapes)
        for precision in ("float32", "bfloat16")
    )
    reference = pretrained_backbone.compute_reference(normalize_pixels(pixels, pretrained_backbone.preprocess))
    torch.testing.assert_close(float32_features["pooled"].float(), reference, rtol=2e-3, atol=2e-3)
    for kind, shape in pretrained_backbone.spec.shapes.items():
        assert float32_features[kind].shape == (3, *shape) and float32_features[kind].dtype == torch.float16
        assert (
            F.cosine_similarity(
                float32_features[kind].flatten(1).float(), bfloat16_features[kind].flatten(1).float()
            ).min()
            >= 0.999
        )

    if tower := pretrained_backbone.create_text_tower(CPU, torch.float32):
        prompts = ["a photo of red circle", "a photo of blue star", "a photo of green square", "Crème brûlée's 01"]
        actual = tower.encode_texts(prompts)
        assert (reference @ actual.T).argmax(1).tolist() == [0, 1, 2]
    if pretrained_backbone.spec.text_tower == "causal":
        assert pretrained_backbone.architecture["quick_gelu"]
        expected = pretrained_backbone.network.encode_text(open_clip.tokenize(prompts), normalize=True)
        torch.testing.assert_close(actual, expected, rtol=0, atol=1e-5)


def test_middle_layers_and_the_grid_match_open_clip(tiny_clip):
    pixels = create_pixels(tiny_clip)
    visual = tiny_clip.network.visual
    actual = PixelEncoder(tiny_clip, CPU, "float32")(pixels, tiny_clip.spec.shapes)
    outputs = []
    hook = visual.transformer.resblocks[1].register_forward_hook(lambda *call: outputs.append(call[2]))
    tiny_clip.compute_reference(normalize_pixels(pixels, tiny_clip.preprocess))
    hook.remove()
    last = outputs[0]
    tokens = visual.ln_post(outputs[0])
    layers = torch.stack([last[:, 0], last[:, 1:].mean(1)], dim=1)[:, None]
    expected = {
        "layers": layers,
        "spread": last[:, None, 1:].std(2, correction=0),
        "tokens": tokens,
        "grid": tokens[:, 1:],
    }
    for kind, values in expected.items():
        torch.testing.assert_close(actual[kind].float(), values, rtol=2e-3, atol=2e-3)


@given(prompts=st.lists(st.lists(st.integers(1, 4), max_size=9), min_size=1, max_size=60))
def test_any_tree_of_prompts_equals_encode_text(tiny_clip, prompts):
    actual = tiny_clip.create_text_tower(CPU, torch.float32).encode_tokens(prompts)
    torch.testing.assert_close(actual, encode_text(tiny_clip.network, prompts), rtol=0, atol=1e-5)


def test_recomputed_branches_have_the_same_gradients(tiny_clip, monkeypatch):
    rng = np.random.default_rng(0)
    tower = tiny_clip.create_text_tower(CPU, torch.float32)
    tree = PromptTree(pad_prompts(rng.integers(0, 9, (1500, 6)).tolist()), CPU)
    assert len(tree.branches) > 2
    table = torch.randn(9, tower.width, requires_grad=True)
    weights = torch.randn(1500, tower.dim)
    gradients = []
    for memory_limit in (1e12, 0):
        monkeypatch.setattr(tower_module, "ACTIVATION_BYTES", memory_limit)
        gradients += torch.autograd.grad((tower.encode(table, tree) * weights).sum(), table)
    torch.testing.assert_close(*gradients)


def test_only_causal_towers_pooled_at_the_end_token_use_the_tree():
    supported = ["ViT-B-32", "ViT-L-14-quickgelu", "ViT-H-14", "RN50"]
    unsupported = ["ViT-B-16-SigLIP", "ViT-L-14-CLIPA", "MobileCLIP-S1", "coca_ViT-B-32", "roberta-ViT-B-32"]
    assert [
        name for name in supported + unsupported if get_text_tower_kind(open_clip.get_model_config(name)) == "causal"
    ] == supported


def test_another_architecture_returns_its_pooled_vector(tiny_clip):
    config = tiny_clip.config | {
        "vision_cfg": {"image_size": 32, "layers": [1, 1, 1, 1], "width": 8, "patch_size": None}
    }
    network = open_clip.CLIP(**config)
    network.visual.preprocess_cfg = tiny_clip.network.visual.preprocess_cfg
    backbone = Clip("convolutional", network, config)
    pixels = create_pixels(backbone)
    actual = PixelEncoder(backbone, CPU, "float32")(pixels, backbone.spec.shapes)
    torch.testing.assert_close(
        actual["pooled"].float(),
        backbone.compute_reference(normalize_pixels(pixels, tiny_clip.preprocess)),
        rtol=2e-3,
        atol=2e-3,
    )


def test_features_that_overflow_float16_are_refused(tiny_backbone):
    backbone = load_backbone(tiny_backbone)
    backbone.network.visual.proj *= 1e6
    with pytest.raises(UserError, match="float16"):
        PixelEncoder(backbone, CPU)(create_pixels(backbone), ["pooled"])


def test_names_are_canonicalized_and_unknown_names_are_refused():
    assert (
        canonicalize_name("open_clip:ViT-L-14-quickgelu/openai") == canonicalize_name("CLIP-ViT-L14") == "clip-vit-l14"
    )
    with pytest.raises(UserError, match="Did you mean 'clip-vit-b32'"):
        load_backbone("clip-vit-b-32")
    with pytest.raises(UserError, match="Could not load"):
        load_backbone("open_clip:ViT-B-32/no-such-weights")


def test_automatic_precision_falls_back_to_float32(tiny_clip, monkeypatch):
    monkeypatch.setattr("czsl_cache.extraction.encoder.select_dtype", lambda *_: torch.bfloat16)
    pixels = create_pixels(tiny_clip)
    reference = tiny_clip.compute_reference
    for kind, offset, expected in (("pooled", 0, "bfloat16"), ("tokens", 0, "float32"), ("pooled", 0.2, "float32")):
        monkeypatch.setattr(tiny_clip, "compute_reference", lambda images, offset=offset: reference(images) + offset)
        encoder = PixelEncoder(tiny_clip, CPU)
        encoder.verify_precision([Image.fromarray(pixels[0].numpy())], library_transform=False)
        encoder(pixels, [kind])
        assert encoder.dtype == getattr(torch, expected)


def test_a_head_does_not_register_its_text_tower(dataset_directory, tiny_backbone, cached_folders):
    head, _ = create_head_and_batch("csp", dataset_directory, tiny_backbone, cached_folders)
    assert set(head.state_dict()) == {"attrs", "objs"} and not list(head.children())


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("failure", [None, "missing", "_reorder_linear_weight", "_linear_pointwise"])
def test_packed_linear_maps_equal_f_linear_when_operators_work_fail_or_are_missing(monkeypatch, activation, failure):
    def raise_error(*_):
        raise RuntimeError("could not create a primitive descriptor")

    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX512")
    if failure == "missing":
        monkeypatch.setattr(torch.ops, "mkldnn", object())
    elif failure:
        monkeypatch.setattr(torch.ops.mkldnn, failure, raise_error, raising=False)
    weight = torch.randn(5, 8)
    bias = torch.randn(5)
    x = torch.randn(2, 3, 8, requires_grad=True)
    linear = PackedLinear(weight, bias)
    initially_used_onednn = linear.uses_onednn
    actual = linear(x, activation).add_(1)
    expected = ACTIVATIONS[activation](F.linear(x, weight, bias)) + 1
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(y.square().sum(), x) for y in (actual, expected)), rtol=1e-4, atol=1e-4
    )
    torch.testing.assert_close(linear(x.detach(), activation) + 1, expected)
    assert linear.uses_onednn == (initially_used_onednn and not failure)


def test_the_first_convolution_of_a_timm_network_runs_in_float32(monkeypatch):
    backbone = Timm("test", timm.create_model("test_resnet", num_classes=0))
    dtypes = []
    convolve = F.conv2d

    def record_dtype(*arguments):
        dtypes.append((output := convolve(*arguments)).dtype)
        return output

    monkeypatch.setattr(F, "conv2d", record_dtype)
    backbone.create_inference_tower(CPU, torch.bfloat16)(torch.randn(1, 3, 32, 32), ["pooled"])
    assert dtypes[0] == torch.float32 and set(dtypes[1:]) == {torch.bfloat16}
