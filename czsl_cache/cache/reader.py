"""Reading stored features by row."""

import math

import numpy as np
import torch
from torch import Tensor

from ..runtime.device import get_free_bytes, is_discrete_gpu
from ..runtime.transfers import copy_to_device
from .shards import Shard
from .store import locate_keys

MAX_RESIDENT_CPU_BYTES = 64 << 20


class FeatureTable:
    """One feature of a data set's images, in the order of its rows.

    On a GPU the table is resident if it fits in half of the free memory. Otherwise, and on a CPU unless
    it is small, rows are gathered from memory-mapped shards, so that a cache larger than memory streams from disk.
    """

    def __init__(self, shards: list[Shard], keys: np.ndarray, device: torch.device) -> None:
        self._shard_indices, self._shard_rows = locate_keys(shards, keys)
        self.is_missing = self._shard_indices < 0
        self._device = device
        self._shape = shards[0].shape[1:] if shards else ()
        self._arrays = {i: _map_shard(shards[i]) for i in np.unique(self._shard_indices[~self.is_missing])}
        self._resident: Tensor | None = None
        self.byte_count = 2 * len(keys) * math.prod(self._shape)
        limit = get_free_bytes(device) // 2 if is_discrete_gpu(device) else MAX_RESIDENT_CPU_BYTES
        if self.byte_count <= limit and not self.is_missing.any():
            self._resident = torch.empty(len(keys), *self._shape, dtype=torch.float16, device=device)
            for start in range(0, len(keys), 4096):
                self._resident[start : start + 4096] = self._gather_rows(np.arange(len(keys))[start : start + 4096])

    def take(self, rows: np.ndarray) -> Tensor:
        """Return the float16 features of `rows` on the device, without synchronising with it."""
        if self._resident is not None:
            return self._resident.index_select(0, copy_to_device(torch.from_numpy(rows), self._device))
        return copy_to_device(self._gather_rows(rows), self._device)

    def _gather_rows(self, rows: np.ndarray) -> Tensor:
        assert not self.is_missing[rows].any(), "rows without features"
        values = torch.empty(len(rows), *self._shape, dtype=torch.float16)
        shard_indices = self._shard_indices[rows]
        shard_rows = self._shard_rows[rows]
        output = values.numpy()
        for index in np.unique(shard_indices):
            mask = shard_indices == index
            output[mask] = self._arrays[index][shard_rows[mask]]
        return values


def _map_shard(shard: Shard) -> np.ndarray:
    """torch maps the file and closes it, where numpy would keep a descriptor open for each shard."""
    size = shard.offset + 2 * math.prod(shard.shape)
    content = torch.from_file(str(shard.path), shared=False, size=size, dtype=torch.uint8).numpy()
    return content[shard.offset :].view("<f2").reshape(shard.shape)
