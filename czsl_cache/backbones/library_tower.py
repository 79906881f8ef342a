"""Any vision transformer of timm or open_clip, run through the library's own `forward_intermediates`."""

import copy
from collections.abc import Collection
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..runtime.device import autocast
from .blocks import FrozenLinear
from .token_features import TokenLayout


class WithoutAutocast(nn.Module):
    """Runs `module` with autocast disabled. Its attributes, which the parent module may read, are delegated."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def __getattr__(self, name: str) -> Any:
        return super().__getattr__(name) if name == "module" else getattr(self.module, name)

    def forward(self, x: Tensor) -> Tensor:
        with autocast(x.device, torch.float32):
            return self.module(x)


def keep_stem_in_float32(network: nn.Module) -> None:
    """Exempt the first convolution from autocast: rounding it would cause most of half precision's error."""
    if stem := next((name for name, module in network.named_modules() if isinstance(module, nn.Conv2d)), None):
        network.set_submodule(stem, WithoutAutocast(network.get_submodule(stem)))


def copy_modules[Module: nn.Module](network: Module, device: torch.device | None = None) -> Module:
    """Return a frozen copy of the module tree on `device`. It shares the memory of tensors that are already there."""
    tensors: dict[int, Any] = {id(p): nn.Parameter(p.to(device), requires_grad=False) for p in network.parameters()}
    return copy.deepcopy(network, tensors | {id(buffer): buffer.to(device) for buffer in network.buffers()})


def find_token_layout(network: Any, shape: tuple[int, int]) -> TokenLayout | None:
    """Return the layout of a transformer whose tokens have one shape in all blocks, or None for another network."""
    from timm.models import Beit, Eva, VisionTransformer

    if hasattr(network, "positional_embedding") and hasattr(network, "conv1"):  # open_clip's own class.
        stem = network.conv1
        depth = len(network.transformer.resblocks)
        prefix_count = 1
    elif isinstance(network, VisionTransformer | Eva | Beit):
        stem = network.patch_embed.proj
        depth = len(network.blocks)
        prefix_count = network.num_prefix_tokens
    else:
        return None
    if not (isinstance(stem, nn.Conv2d) and stem.in_channels == 3 and len({*stem.kernel_size, *stem.stride}) == 1):
        return None  # A hybrid, whose patches come from a convolutional network.
    size = stem.stride[0]
    return TokenLayout(depth, stem.out_channels, prefix_count, size, (shape[0] // size, shape[1] // size))


def is_resizable(network: nn.Module) -> bool:
    return hasattr(network, "set_input_size") or hasattr(network, "positional_embedding")


def resize_network(network: Any, layout: TokenLayout, grid: tuple[int, int]) -> None:
    """Interpolate the positions of a resizable `network` to a `grid` of patches."""
    size = grid[0] * layout.patch_size, grid[1] * layout.patch_size
    if hasattr(network, "set_input_size"):
        network.set_input_size(img_size=size)
    else:
        positions = layout.resample_positions(network.positional_embedding, grid)
        network.positional_embedding = nn.Parameter(positions, requires_grad=False)
        network.image_size = size
        network.grid_size = grid


class LibraryTower(nn.Module):
    """A frozen `network` with a `layout`. `head` maps timm's pooled vector to the joint embedding, if there is one."""

    def __init__(
        self,
        network: nn.Module,
        layout: TokenLayout,
        device: torch.device,
        dtype: torch.dtype,
        head: nn.Module | None = None,
    ) -> None:
        super().__init__()
        self.layout = layout
        self._device = device
        self._dtype = dtype
        self._copy_network = partial(copy_modules, network)
        self._resized: dict[tuple[int, int], Any] = {}
        self._is_timm = hasattr(network, "forward_head")
        self._head = copy_modules(head or nn.Identity(), device)
        blocks = copy_modules(network.get_submodule(self._blocks_name))
        for name, layer in list(blocks.named_modules()):
            if type(layer) is nn.Linear:
                blocks.set_submodule(name, FrozenLinear(layer.weight, layer.bias, device, dtype))
        self.blocks = copy_modules(blocks, device)

    @property
    def _blocks_name(self) -> str:
        return "blocks" if self._is_timm else "transformer.resblocks"

    def _get_network(self, grid: tuple[int, int]) -> Any:
        """Return the network for a `grid` of patches. All grids share the blocks."""
        if grid not in self._resized:
            network = self._copy_network()
            if grid != self.layout.grid:
                resize_network(network, self.layout, grid)
            network.set_submodule(self._blocks_name, nn.Identity())
            network = copy_modules(network, self._device)
            keep_stem_in_float32(network)
            network.set_submodule(self._blocks_name, self.blocks)
            self._resized[grid] = network
        return self._resized[grid]

    def forward(self, images: Tensor, kinds: Collection[str] = ()) -> dict[str, Tensor]:
        layout = self.layout
        network = self._get_network(grid := layout.get_grid(images))
        indices = list(layout.summarized_blocks)
        with autocast(self._device, self._dtype):
            if self._is_timm:
                tokens, outputs = network.forward_intermediates(
                    images, indices, return_prefix_tokens=True, output_fmt="NLC"
                )
                outputs = [torch.cat(x[::-1], dim=1) if isinstance(x, tuple) else x for x in outputs]
            else:
                result = network.forward_intermediates(images, indices, output_fmt="NLC", output_extra_tokens=True)
                parts = zip(result["image_intermediates_prefix"], result["image_intermediates"], strict=True)
                outputs = [torch.cat(pair, dim=1) for pair in parts]
        if self._is_timm:
            pooled = self._head(network.forward_head(tokens.float()))
        else:
            pooled = result["image_features"]
            tokens = outputs[-1]
            if network.attn_pool is None:
                tokens = network.ln_post(tokens)
        features = layout.summarize_blocks(zip(indices, outputs, strict=True), kinds)
        return features | layout.summarize_output(tokens, grid, kinds) | {"pooled": pooled}
