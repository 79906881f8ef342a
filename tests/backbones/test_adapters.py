"""The trainable tower: its features, its gradients, and merging what it trained."""

import copy

import pytest
import timm
import torch
from helpers import OPEN_CLIP_CHANGES, TIMM_NAMES, create_transformer

from czsl_cache import UserError
from czsl_cache.backbones.timm_models import Timm
from czsl_cache.backbones.tower import get_blocks
from czsl_cache.backbones.trainable import TrainableTower
from czsl_cache.backbones.tuning import merge_update

CPU = torch.device("cpu")
KINDS = ["pooled", "layers", "spread", "grid", "tokens"]
NAMES = [*TIMM_NAMES, *OPEN_CLIP_CHANGES]
RANK = 4


def create_tower(backbone, mode="lora", block_count=0, dtype=torch.float32, **options):
    return TrainableTower(backbone.create_tower(), mode, block_count, RANK, CPU, dtype, **options)


def create_images(backbone):
    return torch.randn(2, 3, *backbone.preprocess.shape, generator=torch.Generator().manual_seed(0))


@torch.no_grad()
def perturb_parameters(tower):
    for parameter in tower.parameters.values():
        parameter += 0.05 * torch.randn_like(parameter)


@pytest.mark.parametrize("name", NAMES)
def test_untrained_adapters_give_the_frozen_features(name):
    backbone = create_transformer(name)
    images = create_images(backbone)
    expected = backbone.create_inference_tower(CPU, torch.float32)(images, KINDS)
    torch.testing.assert_close(create_tower(backbone)(images, KINDS), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("mode", ["lora", "last", "all"])
@pytest.mark.parametrize("name", NAMES)
def test_merging_an_update_changes_no_feature(name, mode):
    backbone = create_transformer(name)
    images = create_images(backbone)
    frozen = backbone.compute_reference(images)
    tower = create_tower(create_transformer(name), mode)
    perturb_parameters(tower)
    with torch.no_grad():
        expected = tower(images, KINDS)
    assert not torch.allclose(expected["pooled"], frozen, rtol=0, atol=1e-7)

    merge_update(backbone.create_tower().network, tower.parameters)
    torch.testing.assert_close(backbone.compute_reference(images), expected["pooled"], rtol=1e-4, atol=1e-4)
    merged = backbone.create_inference_tower(CPU, torch.float32)(images, KINDS)
    torch.testing.assert_close(merged, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "name, targets",
    [
        ("vit_tiny_patch16_224", {"target_modules": ["qkv", "attn.proj", "fc1", "fc2"]}),
        ("quick-gelu", {"target_modules": ["out_proj", "c_fc", "c_proj"]}),
        ("standard", {"target_modules": [], "target_parameters": ["attn.in_proj_weight"]}),
    ],
)
def test_the_gradients_equal_those_of_peft(name, targets):
    """peft cannot adapt both projections of open_clip's attention in one model, so each has its own case."""
    peft = pytest.importorskip("peft")
    backbone = create_transformer(name)
    images = create_images(backbone)
    config = peft.LoraConfig(r=RANK, lora_alpha=RANK, **targets)
    network = peft.inject_adapter_in_model(config, copy.deepcopy(backbone.create_tower().network)).eval()
    tower = create_tower(backbone)

    weight_name = "in_proj_weight" if "target_parameters" in targets else "weight"
    counterparts = {}
    for key, parameter in network.named_parameters():
        if parameter.requires_grad:
            module_name, _, factor = key.partition(".lora_")
            ours = tower.parameters[f"{module_name}.{weight_name}.{'down' if factor[0] == 'A' else 'up'}"]
            with torch.no_grad():
                ours.copy_(parameter.normal_(std=0.05))
            counterparts[ours] = parameter
    assert len(counterparts) >= 2 * backbone.layout.depth

    output = tower(images)["pooled"]
    weights = torch.randn_like(output)
    (weights * output).sum().backward()
    (weights * network(images)).sum().backward()
    for ours, theirs in counterparts.items():
        assert theirs.grad.any()
        torch.testing.assert_close(ours.grad, theirs.grad, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", ["vit_tiny_patch16_224", "standard"])
def test_bfloat16_gradients_agree_with_float32_and_the_residual_stream_stays_float32(name):
    gradients = []
    for dtype in (torch.float32, torch.bfloat16):
        backbone = create_transformer(name)
        tower = create_tower(backbone, dtype=dtype)
        perturb_parameters(tower)
        outputs = []
        get_blocks(backbone.create_tower().network)[-1].register_forward_hook(lambda *a, o=outputs: o.append(a[2]))
        tower(create_images(backbone))["pooled"][:, 0].float().sum().backward()
        assert outputs[0].dtype == torch.float32
        gradients.append(torch.cat([parameter.grad.flatten() for parameter in tower.parameters.values()]))
    assert torch.cosine_similarity(*gradients, dim=0) > 0.995


@pytest.mark.parametrize("mode", ["lora", "last"])
def test_only_the_last_blocks_are_trained(mode):
    tower = create_tower(create_transformer("vit_tiny_patch16_224"), mode, block_count=2)
    assert {tuple(name.split(".")[:2]) for name in tower.parameters} == {("blocks", "1"), ("blocks", "2")}
    with pytest.raises(UserError, match="3 are known"):
        create_tower(create_transformer("vit_tiny_patch16_224"), mode, block_count=4)


@pytest.mark.parametrize("name", ["vit_base_patch16_siglip_224", "standard"])
def test_another_grid_trains_every_weight_but_the_positions(name):
    backbone = create_transformer(name)
    tower = create_tower(backbone, "all", has_other_grids=True)
    patch_size = backbone.layout.patch_size
    tower(torch.randn(2, 3, 2 * patch_size, 5 * patch_size))["pooled"][:, 0].sum().backward()
    assert not any(
        "pos" in name.removesuffix(".weight").removesuffix(".bias").replace("post", "") for name in tower.parameters
    )
    assert [name for name, parameter in tower.parameters.items() if parameter.grad is None] == []


@pytest.mark.parametrize("mode", ["lora", "last"])
def test_a_hierarchical_transformer_is_trained_by_stage(mode):
    def create_backbone():
        torch.manual_seed(0)
        arguments = {"embed_dim": 8, "depths": (1, 1), "num_heads": (1, 1), "num_classes": 0}
        return Timm("swin", timm.create_model("swin_tiny_patch4_window7_224", **arguments))

    backbone = create_backbone()
    tower = create_tower(create_backbone(), mode, block_count=1)
    assert all(name.startswith("layers.1.") for name in tower.parameters)
    perturb_parameters(tower)
    merge_update(backbone.network, tower.parameters)
    images = create_images(backbone)
    torch.testing.assert_close(tower(images)["pooled"], backbone.compute_reference(images), rtol=1e-4, atol=1e-4)


def test_lora_refuses_a_network_without_linear_layers():
    with pytest.raises(UserError, match="no linear layers"):
        create_tower(Timm("resnet", timm.create_model("test_resnet", num_classes=0)))
