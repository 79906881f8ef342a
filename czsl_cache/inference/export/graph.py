"""A run's image tower and head as one module that `torch.export` can trace at any batch size and patch grid."""

import copy
from collections.abc import Collection, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...backbones.base import Backbone
from ...backbones.blocks import FrozenLinear
from ...backbones.token_features import GRID_SIZE, TokenLayout
from ...backbones.tower import ImageTower, is_timm_network
from ...heads import Input
from ...images.views import MAX_PATCHES
from ...runtime.onednn import ACTIVATIONS, Activation
from ...tagging.tagger import Tagger
from ..session import list_views


class TagGraph(nn.Module):
    """Maps uint8 pixels [N, height, width, 3] of each view to pair probabilities, column probabilities and novelty."""

    def __init__(self, backbone: Backbone, inputs: Mapping[str, Input], tagger: Tagger) -> None:
        super().__init__()
        self.head = tagger.head
        self.tower = _create_traceable_tower(backbone, has_variable_grid="aspect" in list_views(inputs))
        self._tagger = tagger
        self._inputs = inputs
        self._mean = 255 * torch.tensor(backbone.preprocess.mean)
        self._std = 255 * torch.tensor(backbone.preprocess.std)

    def forward(self, views: list[Tensor]) -> tuple[Tensor, ...]:
        features: dict[str, Tensor] = {}
        for view, pixels in zip(list_views(self._inputs), views, strict=True):
            kinds = {name: spec.kind for name, spec in self._inputs.items() if spec.view == view}
            images = ((pixels.float() - self._mean) / self._std).permute(0, 3, 1, 2)
            encoded = self.tower(images, set(kinds.values()))
            features |= {name: encoded[kind].contiguous() for name, kind in kinds.items()}
        scores = self._tagger(features)
        return scores.pairs, *scores.columns, scores.novelty


def _create_traceable_tower(backbone: Backbone, has_variable_grid: bool) -> ImageTower:
    if backbone.layout is None:
        return backbone.create_tower()
    tower = backbone.create_inference_tower(torch.device("cpu"), torch.float32)
    for name, layer in list(tower.named_modules()):
        if isinstance(layer, FrozenLinear):
            tower.set_submodule(name, _PlainLinear(layer))
    layout = _TraceableLayout(*backbone.layout)
    layout.tabulate_matrices()
    if has_variable_grid and is_timm_network(tower.network):
        tower.network.patch_embed.img_size = None  # Disables timm's assertion of the input size.
    return _TraceableTower(tower, layout, has_variable_grid)


class _TraceableTower(ImageTower):
    """Has one network for all grids, whose positions are computed in each call."""

    layout: TokenLayout

    def __init__(self, tower: ImageTower, layout: TokenLayout, has_variable_grid: bool) -> None:
        super().__init__(tower.network, layout, tower.head)
        self._has_variable_grid = has_variable_grid

    def get_network(self, grid: tuple[int, int]) -> Any:
        if not self._has_variable_grid:
            return self.network
        network = copy.copy(self.network)
        if is_timm_network(network):
            vars(network)["pos_embed"] = self.layout.resample_positions(network.pos_embed[0], grid)[None]
        else:
            vars(network)["positional_embedding"] = self.layout.resample_positions(network.positional_embedding, grid)
        return network


class _PlainLinear(nn.Module):
    """A `FrozenLinear` without oneDNN's operators, which ONNX lacks."""

    def __init__(self, layer: FrozenLinear) -> None:
        super().__init__()
        self.weight = nn.Parameter(layer.weight, requires_grad=False)
        self.bias = None if layer.bias is None else nn.Parameter(layer.bias, requires_grad=False)

    def forward(self, x: Tensor, activation: Activation = "none") -> Tensor:
        return ACTIVATIONS[activation](F.linear(x, self.weight, self.bias))


class _TraceableLayout(TokenLayout):
    """Computes interpolation and pooling as products of matrices, which are looked up by the grid's sides.

    ONNX has no adaptive pooling, and its antialiased resize differs from torch's. Both are separable linear maps.
    """

    def tabulate_matrices(self) -> None:
        """The matrix of side n is rows n (n − 1) / 2 to n (n + 1) / 2 of its table."""
        max_side = max(MAX_PATCHES, *self.grid)
        sides = range(1, max_side + 1)
        self._interpolation_tables = [
            torch.cat([_compute_interpolation_matrix(source_side, side) for side in sides]) for source_side in self.grid
        ]
        self._pooling_table = torch.cat([F.adaptive_avg_pool1d(torch.eye(side), GRID_SIZE) for side in sides])

    def resample_positions(self, positions: Tensor, grid: tuple[int, int]) -> Tensor:
        prefix_count = positions.shape[0] - self.grid[0] * self.grid[1]
        by_row, by_column = map(_look_up_matrix, self._interpolation_tables, grid)
        patches = _apply_separable_map(positions[None, prefix_count:].unflatten(1, self.grid), by_row, by_column)
        return torch.cat([positions[:prefix_count], patches[0]])

    def summarize_output(self, tokens: Tensor, grid: tuple[int, int], kinds: Collection[str]) -> dict[str, Tensor]:
        if "grid" not in kinds:
            return {}
        row_count, column_count = grid
        by_row = _look_up_matrix(self._pooling_table, row_count).T
        by_column = _look_up_matrix(self._pooling_table, column_count).T
        return {"grid": _apply_separable_map(tokens[:, self.prefix_count :].unflatten(1, grid), by_row, by_column)}


def _compute_interpolation_matrix(source_side: int, side: int) -> Tensor:
    """Return the matrix [`side`, `source_side`] of torch's antialiased bicubic interpolation along one axis."""
    basis = torch.eye(source_side)[None, None]
    return F.interpolate(basis, (side, source_side), mode="bicubic", antialias=True)[0, 0]


def _look_up_matrix(table: Tensor, side: int) -> Tensor:
    return table.index_select(0, torch.arange(side) + side * (side - 1) // 2)


def _apply_separable_map(patches: Tensor, by_row: Tensor, by_column: Tensor) -> Tensor:
    """Map `patches` [N, rows, columns, width] to [N, new rows × new columns, width]."""
    patches = by_column @ patches
    return (by_row @ patches.flatten(2)).reshape(patches.shape[0], -1, patches.shape[3])
