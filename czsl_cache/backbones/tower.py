"""The forward pass of a library's image network, which gives every kind of feature."""

import copy
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn

from ..runtime.device import autocast
from .blocks import FrozenLinear
from .token_features import TokenLayout


class ImageTower(nn.Module):
    """Runs a `network` of timm or open_clip, for extraction, prediction, fine-tuning and export.

    Args:
        network: The library's module, or a conversion of it.
        layout: The tokens of a vision transformer, or None for another network.
        head: Maps timm's pooled vector to the joint embedding, where open_clip wraps a timm network.
        dtype: The dtype of the matrix products.
    """

    def __init__(
        self,
        network: nn.Module,
        layout: TokenLayout | None = None,
        head: nn.Module | None = None,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        super().__init__()
        self.network: Any = network
        self.head = head or nn.Identity()
        self.layout = layout
        self.dtype = dtype
        self._resized_networks: dict[tuple[int, int], nn.Module] = {}

    def forward(self, images: Tensor, kinds: Collection[str] = ()) -> dict[str, Tensor]:
        """Return `pooled`, and at least the `kinds`, of normalised `images` [N, 3, height, width]."""
        if self.layout is None:
            with autocast(images.device, self.dtype):
                return _run_convolutional_network(self.network, images)

        grid = self.layout.get_grid(images)
        network = self.get_network(grid)
        indices = self.layout.select_blocks(kinds)
        if is_timm_network(network):
            pooled, tokens, block_outputs = self._run_timm_transformer(network, images, indices)
        else:
            pooled, tokens, block_outputs = self._run_open_clip_transformer(network, images, indices)
        features = self.layout.summarize_blocks(block_outputs, kinds)
        return features | self.layout.summarize_output(tokens, grid, kinds) | {"pooled": pooled}

    def get_network(self, grid: tuple[int, int]) -> Any:
        """Return the transformer for a `grid` of patches. All grids share every weight but the positions."""
        assert self.layout is not None
        if grid == self.layout.grid:
            return self.network
        if grid not in self._resized_networks:
            shared = [*self.network.parameters(), *self.network.buffers(), get_blocks(self.network)]
            network = _copy_except(self.network, {id(part): part for part in shared})
            resize_network(network, self.layout, grid)
            self._resized_networks[grid] = network
        return self._resized_networks[grid]

    def _run_timm_transformer(
        self, network: Any, images: Tensor, indices: list[int]
    ) -> tuple[Tensor, Tensor, list[Tensor]]:
        """Return the pooled vector, the final normalised tokens, and the tokens after the blocks `indices`."""
        with autocast(images.device, self.dtype):
            tokens, outputs = network.forward_intermediates(
                images, indices, return_prefix_tokens=True, output_fmt="NLC"
            )
        block_outputs = []
        for output in outputs:
            if isinstance(output, tuple):
                patches, prefix = output
                output = torch.cat([prefix, patches], dim=1)
            block_outputs.append(output)
        return self.head(network.forward_head(tokens.float())), tokens, block_outputs

    def _run_open_clip_transformer(
        self, network: Any, images: Tensor, indices: list[int]
    ) -> tuple[Tensor, Tensor, list[Tensor]]:
        with autocast(images.device, self.dtype):
            result = network.forward_intermediates(images, indices, output_fmt="NLC", output_extra_tokens=True)
        parts = zip(result["image_intermediates_prefix"], result["image_intermediates"], strict=True)
        block_outputs = [torch.cat([prefix, patches], dim=1) for prefix, patches in parts]
        tokens = block_outputs[-1]
        if network.attn_pool is None:
            tokens = network.ln_post(tokens)
        return result["image_features"], tokens, block_outputs


def _run_convolutional_network(network: Any, images: Tensor) -> dict[str, Tensor]:
    """Return the pooled vector and, for most of timm's networks, the last map as [height, width, channels]."""
    if not is_timm_network(network):
        output = network(images)
        return {"pooled": output[0] if isinstance(output, tuple) else output}
    output = network.forward_features(images)
    if not isinstance(output, Tensor):  # CoaT and CrossViT return a tensor for each scale.
        return {"pooled": network.forward_head(output, pre_logits=True)}
    features = {"pooled": network.forward_head(output.float(), pre_logits=True)}
    if output.ndim == 4 and output.shape[1] == network.num_features:
        features["map"] = output.permute(0, 2, 3, 1)
    return features


def is_timm_network(network: nn.Module) -> bool:
    return hasattr(network, "forward_head")


def get_blocks(transformer: nn.Module) -> nn.Module:
    return transformer.get_submodule("blocks" if is_timm_network(transformer) else "transformer.resblocks")


def copy_modules[Module: nn.Module](network: Module, device: torch.device | None = None) -> Module:
    """Return a frozen copy of the module tree, on `device` if given. It shares each tensor that does not move."""
    copies: dict[int, Any] = {id(buffer): buffer.to(device) for buffer in network.buffers()}
    for parameter in network.parameters():
        copies[id(parameter)] = nn.Parameter(parameter.to(device), requires_grad=False)
    return _copy_except(network, copies)


def _copy_except[Module: nn.Module](network: Module, substitutes: dict[int, Any]) -> Module:
    """Return a deep copy with `substitutes`, by `id`. It shares each `FrozenLinear`, which cannot be copied."""
    layers = {id(layer): layer for layer in network.modules() if isinstance(layer, FrozenLinear)}
    return copy.deepcopy(network, substitutes | layers)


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
