"""The kinds of feature that every vision transformer provides, as functions of its tokens."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

GRID_SIZE = 4


class TokenLayout(NamedTuple):
    """The tokens of a vision transformer: `prefix_count` class and register tokens, then the patches by row."""

    depth: int
    width: int
    prefix_count: int
    patch_size: int
    grid: tuple[int, int]
    """(rows, columns) of patches at the backbone's input size."""

    @property
    def summarized_blocks(self) -> range:
        """The indices of the blocks that `layers` and `spread` cover: every second one, counted from the last."""
        return range((self.depth - 1) % 2, self.depth, 2)

    def get_shapes(self) -> dict[str, tuple[int, ...]]:
        count = len(self.summarized_blocks)
        return {
            "grid": (GRID_SIZE**2, self.width),
            "layers": (count, 2 if self.prefix_count else 1, self.width),
            "spread": (count, self.width),
            "tokens": (self.prefix_count + self.grid[0] * self.grid[1], self.width),
        }

    def get_grid(self, images: Tensor) -> tuple[int, int]:
        return images.shape[2] // self.patch_size, images.shape[3] // self.patch_size

    def select_blocks(self, kinds: Collection[str]) -> list[int]:
        """Return the indices of the blocks whose outputs `kinds` need. The last block is always among them."""
        return list(self.summarized_blocks) if "layers" in kinds or "spread" in kinds else [self.depth - 1]

    def summarize_blocks(self, block_outputs: Sequence[Tensor], kinds: Collection[str]) -> dict[str, Tensor]:
        """Return `layers` and `spread`, if in `kinds`, of the tokens after each of `summarized_blocks`.

        `layers` has the class token, if there is one, and the patches' mean; `spread` has their standard deviation.
        """
        if "layers" not in kinds and "spread" not in kinds:
            return {}
        layers = []
        spread = []
        for tokens in block_outputs:
            patches = tokens[:, self.prefix_count :].float()
            mean = patches.mean(1, keepdim=True)
            layers.append(torch.cat([tokens[:, :1], mean], dim=1) if self.prefix_count else mean)
            if "spread" in kinds:
                spread.append((patches - mean).square().mean(1).sqrt())
        features = {"layers": torch.stack(layers, dim=1)}
        if spread:
            features["spread"] = torch.stack(spread, dim=1)
        return features

    def summarize_output(self, tokens: Tensor, grid: tuple[int, int], kinds: Collection[str]) -> dict[str, Tensor]:
        """Return `grid` and `tokens`, if in `kinds`, of the final normalised tokens of a `grid` of patches.

        `tokens` has one shape for all views, so another grid than the backbone's own is resampled.
        """
        features = {}
        patches = tokens[:, self.prefix_count :].float().unflatten(1, grid).permute(0, 3, 1, 2)
        if "grid" in kinds:
            features["grid"] = F.adaptive_avg_pool2d(patches, GRID_SIZE).flatten(2).mT
        if "tokens" in kinds:
            if grid != self.grid:
                resampled = F.interpolate(patches, self.grid, mode="bilinear", antialias=True).flatten(2).mT
                tokens = torch.cat([tokens[:, : self.prefix_count], resampled], dim=1)
            features["tokens"] = tokens
        return features

    def resample_positions(self, positions: Tensor, grid: tuple[int, int]) -> Tensor:
        """Return position embeddings [tokens, width] interpolated to `grid`, as timm interpolates them."""
        if grid == self.grid:
            return positions
        patches = positions[self.prefix_count :].unflatten(0, self.grid).permute(2, 0, 1)
        resampled = F.interpolate(patches[None], grid, mode="bicubic", antialias=True)[0].flatten(1).T
        return torch.cat([positions[: self.prefix_count], resampled])
