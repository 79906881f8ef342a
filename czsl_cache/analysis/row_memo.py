"""A run's outputs for every image of a data set, kept in the cache and extended when images are added."""

import math
from collections.abc import Callable

import numpy as np
import torch
import xxhash

from ..artifacts.run import RECORD_FILE, REFIT_FILE, WEIGHTS_FILE, Run
from ..cache.cached_dataset import CachedDataset
from ..cache.memo import Memo, Tensors
from ..cache.shards import KEY_DTYPE
from ..cache.store import DERIVED_DIRECTORY, find_first_indices
from ..runtime.logging import track_progress

RowComputer = Callable[[np.ndarray], Tensors]
"""Maps row indices to tensors with an entry for each."""


def compute_in_blocks(compute_block: RowComputer, rows: np.ndarray, block_size: int) -> Tensors:
    """Return the results of `compute_block` for all `rows`, in float16 on the CPU."""
    tensors: Tensors = {}
    with track_progress("Scoring images", len(rows)) as advance:
        for start in range(0, len(rows), block_size):
            block = slice(start, start + block_size)
            for name, values in compute_block(rows[block]).items():
                if name not in tensors:
                    tensors[name] = torch.empty(len(rows), *values.shape[1:], dtype=torch.float16)
                tensors[name][block] = values
            advance(len(rows[block]))
    return tensors


def load_run_rows(run: Run, cached: CachedDataset, prefix: str, compute_rows: RowComputer) -> Tensors:
    """Return the tensors of all rows of `cached`. `compute_rows` gets only those that the memo `prefix` lacks."""
    paths = [run.directory / name for name in (RECORD_FILE, WEIGHTS_FILE, REFIT_FILE)]
    digests = [xxhash.xxh3_128_hexdigest(path.read_bytes()) for path in paths if path.exists()]
    memo = Memo.create(cached.store.directory / DERIVED_DIRECTORY, [digests, cached.dataset.source], prefix, math.inf)
    keys = cached.keys.astype(KEY_DTYPE)
    tensors, is_stored = _extend_rows(memo, keys, compute_rows)
    if not is_stored:
        memo.write_tensors(tensors | {"keys": torch.from_numpy(keys.view(np.uint8))})
    return tensors


def _extend_rows(memo: Memo, keys: np.ndarray, compute_rows: RowComputer) -> tuple[Tensors, bool]:
    """Return the tensors of `keys`, and whether they are the memo's.

    Any others are copies, so that the memo's file is no longer mapped. Windows cannot replace a mapped file.
    """
    tensors = memo.read_tensors()
    if tensors is None:
        return compute_rows(np.arange(len(keys))), False
    stored_keys = tensors.pop("keys").numpy().view(KEY_DTYPE)
    if np.array_equal(stored_keys, keys):
        return tensors, True

    indices = find_first_indices(stored_keys, keys)
    missing = np.flatnonzero(indices < 0)
    if len(missing):
        tensors = {name: torch.cat([tensors[name], values]) for name, values in compute_rows(missing).items()}
        indices[missing] = len(stored_keys) + np.arange(len(missing))
    return {name: values[torch.from_numpy(indices)] for name, values in tensors.items()}, False
