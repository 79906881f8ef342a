"""Converting an image tower for inference."""

import copy
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from ..runtime.device import autocast
from .blocks import FrozenLinear
from .tower import ImageTower, copy_modules, get_blocks


class _WithoutAutocast(nn.Module):
    """Runs `module` with autocast disabled. Its attributes, which the parent module may read, are delegated."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def __getattr__(self, name: str) -> Any:
        return super().__getattr__(name) if name == "module" else getattr(self.module, name)

    def forward(self, x: Tensor) -> Tensor:
        with autocast(x.device, torch.float32):
            return self.module(x)


def optimize_for_inference(tower: ImageTower, device: torch.device, dtype: torch.dtype) -> ImageTower:
    """Return a frozen copy of `tower` on `device`, whose large products are in `dtype`."""
    if tower.layout is None:
        network = copy.deepcopy(tower.network)
        _fold_batch_norms(network)
        network.to(device, memory_format=torch.channels_last)
    else:
        network = copy_modules(tower.network)
        _freeze_linear_layers(get_blocks(network), device, dtype)
        network = copy_modules(network, device)
    keep_stem_in_float32(network)
    return ImageTower(network, tower.layout, copy_modules(tower.head, device), dtype)


def _freeze_linear_layers(blocks: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
    for name, layer in list(blocks.named_modules()):
        if type(layer) is nn.Linear:
            blocks.set_submodule(name, FrozenLinear(layer.weight, layer.bias, device, dtype))


def keep_stem_in_float32(network: nn.Module) -> None:
    """Exempt the first convolution from autocast: rounding it would cause most of half precision's error."""
    for name, module in network.named_modules():
        if isinstance(module, nn.Conv2d):
            network.set_submodule(name, _WithoutAutocast(module))
            return


def _fold_batch_norms(network: nn.Module) -> None:
    """In a ResNet, merge each batch norm into the convolution before it."""
    from timm.models.resnet import ResNet

    if not isinstance(network, ResNet):
        return
    for module in list(network.modules()):
        for (conv_name, conv), (norm_name, norm) in pairwise(list(module.named_children())):
            if type(conv) is nn.Conv2d and type(norm) is nn.BatchNorm2d:
                setattr(module, conv_name, nn.utils.fuse_conv_bn_eval(conv, norm))
                setattr(module, norm_name, nn.Identity())
