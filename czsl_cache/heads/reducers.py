"""Standardising a backbone's cached vectors with statistics of the train split, and reducing each to a few values."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from .base import Batch, Context


class Standardizer(nn.Module):
    """Gives each channel of each of an input's vectors a mean of 0 and a variance of about 1."""

    mean: Tensor
    scale: Tensor

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        vector_count = math.prod(shape[:-1])
        self.register_buffer("mean", torch.zeros(vector_count, shape[-1]))
        self.register_buffer("scale", torch.ones(vector_count, shape[-1]))

    def forward(self, values: Tensor, dtype: torch.dtype) -> Tensor:
        """Return [images, vectors, width]."""
        return self._centre(values, dtype) * self.scale.to(dtype)

    def _centre(self, values: Tensor, dtype: torch.dtype) -> Tensor:
        centred = values.view(-1, *self.mean.shape) - self.mean.to(values.dtype)
        if centred.is_cpu:  # A direct cast from float16 to bfloat16 is not vectorised.
            centred = centred.float()
        return centred.to(dtype)


class Reducer(Standardizer):
    """Standardises each of an input's vectors, and reduces each with its own linear map."""

    def __init__(self, shape: tuple[int, ...], size: int) -> None:
        super().__init__(shape)
        vector_count, width = self.mean.shape
        self.weight = nn.Parameter(torch.randn(vector_count, width, size) / width**0.5)

    def forward(self, values: Tensor, dtype: torch.dtype) -> Tensor:
        """Return [images, vectors × size]."""
        by_vector = self._centre(values, dtype).transpose(0, 1).contiguous()
        return (by_vector @ (self.weight * self.scale[..., None])).transpose(0, 1).flatten(1)


def fit_standardizers(standardizers: nn.ModuleDict, batches: Iterator[Batch], context: Context) -> None:
    """Set the statistics of `standardizers`, whose keys are the names of their inputs."""
    statistics = context.memoize(["statistics", *standardizers], lambda: _compute_statistics(standardizers, batches))
    for name, values in statistics.items():
        standardizers.get_buffer(name).copy_(values)


def _compute_statistics(standardizers: nn.ModuleDict, batches: Iterator[Batch]) -> dict[str, Tensor]:
    """Return the standardisers' buffers by name."""
    count = 0
    sums = {name: torch.zeros((), dtype=torch.float64) for name in standardizers}
    for batch in batches:
        count += len(batch.pair)
        for name in sums:
            values = batch.features[name].flatten(1).float()
            sums[name] = sums[name] + torch.stack([values.sum(0), values.square_().sum(0)]).cpu()
    buffers = {}
    for name, moments in sums.items():
        mean, mean_square = (moments / count).view(2, *standardizers.get_buffer(f"{name}.mean").shape)
        variance = (mean_square - mean**2).clamp(min=0)
        buffers[f"{name}.mean"] = mean.float()
        buffers[f"{name}.scale"] = (variance + 1e-3 * variance.median() + 1e-12).rsqrt().float()
    return buffers
