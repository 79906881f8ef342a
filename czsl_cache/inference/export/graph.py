"""A run's image tower and head as one module that `torch.export` can trace at any batch size and patch grid."""

import copy
from collections.abc import Collection, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...backbones.base import Backbone
from ...backbones.blocks import FrozenLinear
from ...backbones.image_tower import ImageTower
from ...backbones.library_tower import LibraryTower
from ...backbones.timm_models import Timm, compute_features
from ...backbones.token_features import GRID_SIZE, TokenLayout
from ...heads import Input
from ...images.views import MAX_PATCHES
from ...runtime.onednn import ACTIVATIONS, Activation
from ...tagging.tagger import TagScorer
from ..session import list_views


class TagGraph(nn.Module):
    """Maps uint8 pixels [N, height, width, 3] of each view to pair probabilities, column probabilities and novelty."""

    def __init__(self, backbone: Backbone, inputs: Mapping[str, Input], scorer: TagScorer) -> None:
        super().__init__()
        self.head = scorer.head
        self._scorer = scorer
        self._inputs = inputs
        self.tower = _create_tower(backbone, "aspect" in list_views(inputs))
        self._mean, self._std = 255 * torch.tensor([backbone.preprocess.mean, backbone.preprocess.std])

    def forward(self, views: list[Tensor]) -> tuple[Tensor, ...]:
        features: dict[str, Tensor] = {}
        for view, pixels in zip(list_views(self._inputs), views, strict=True):
            kinds = {name: spec.kind for name, spec in self._inputs.items() if spec.view == view}
            encoded = self.tower(((pixels.float() - self._mean) / self._std).permute(0, 3, 1, 2), set(kinds.values()))
            features |= {name: encoded[kind].contiguous() for name, kind in kinds.items()}
        scores = self._scorer(features)
        return scores.pairs, *scores.columns, scores.novelty


def _create_tower(backbone: Backbone, has_variable_grid: bool) -> nn.Module:
    if backbone.layout is None:
        return _ConvolutionalTower(backbone)
    tower = backbone.encoder(torch.device("cpu"), torch.float32)
    assert isinstance(tower, ImageTower | LibraryTower)
    for name, layer in list(tower.named_modules()):
        if isinstance(layer, FrozenLinear):
            tower.set_submodule(name, _PlainLinear(layer))
    if isinstance(tower, LibraryTower):
        tower = _LibraryGraph(tower, has_variable_grid)
    tower.layout = _TraceableLayout(*backbone.layout).prepare(has_variable_grid)
    return tower


class _ConvolutionalTower(nn.Module):
    def __init__(self, backbone: Backbone) -> None:
        super().__init__()
        self._is_timm = isinstance(backbone, Timm)
        self.network = backbone.network if self._is_timm else backbone.network.get_submodule("visual")

    def forward(self, images: Tensor, kinds: Collection[str]) -> dict[str, Tensor]:
        return compute_features(self.network, images) if self._is_timm else {"pooled": self.network(images)}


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

    def prepare(self, has_variable_grid: bool) -> "_TraceableLayout":
        """Tabulate the matrices. That of side n is rows n (n − 1) / 2 to n (n + 1) / 2 of its table."""
        self._has_variable_grid = has_variable_grid
        max_side = max(MAX_PATCHES, *self.grid)
        sides = range(1, max_side + 1)
        self._interpolation_tables = [
            torch.cat([_compute_interpolation_matrix(source_side, side) for side in sides]) for source_side in self.grid
        ]
        self._pooling_table = torch.cat([F.adaptive_avg_pool1d(torch.eye(side), GRID_SIZE) for side in sides])
        return self

    def resample_positions(self, positions: Tensor, grid: tuple[int, int]) -> Tensor:
        if not self._has_variable_grid:
            return positions
        prefix_count = positions.shape[0] - self.grid[0] * self.grid[1]
        by_row, by_column = map(_look_up_matrix, self._interpolation_tables, grid)
        patches = _apply_separable_map(positions[None, prefix_count:].unflatten(1, self.grid), by_row, by_column)
        return torch.cat([positions[:prefix_count], patches[0]])

    def summarize_output(self, tokens: Tensor, grid: tuple[int, int], kinds: Collection[str]) -> dict[str, Tensor]:
        if "grid" not in kinds:
            return {}
        by_row, by_column = (_look_up_matrix(self._pooling_table, side).T for side in grid)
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


class _LibraryGraph(LibraryTower):
    """A `LibraryTower` with one network for all grids, whose positions `layout` computes in each call."""

    def __init__(self, tower: LibraryTower, has_variable_grid: bool) -> None:
        network = tower._get_network(tower.layout.grid)
        vars(self).update(vars(tower))
        self.network = network
        self._has_variable_grid = has_variable_grid
        del self.blocks  # They are part of `network`.
        if has_variable_grid and self._is_timm:
            network.patch_embed.img_size = None  # Disables timm's assertion of the input size.

    def _get_network(self, grid: tuple[int, int]) -> Any:
        network = copy.copy(self.network)
        if self._has_variable_grid and self._is_timm:
            vars(network)["pos_embed"] = self.layout.resample_positions(network.pos_embed[0], grid)[None]
        elif self._has_variable_grid:
            vars(network)["positional_embedding"] = self.layout.resample_positions(network.positional_embedding, grid)
        return network
