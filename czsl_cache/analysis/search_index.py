"""A run's outputs for every image of a data set, kept in the cache and extended when images are added."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
import xxhash
from torch import Tensor

from ..artifacts.loading import FinalModel
from ..artifacts.run import RECORD_FILE, REFIT_FILE, WEIGHTS_FILE, Run
from ..cache.cached_dataset import CachedDataset
from ..cache.memo import Memo
from ..cache.shards import KEY_DTYPE
from ..cache.store import DERIVED_DIRECTORY, find_first_indices
from ..evaluation.scoring import PairScorer, create_feature_loader, get_block_size
from ..runtime.logging import track_progress
from ..tagging.model import TagModel
from ..tagging.novelty import pool_features
from ..tagging.tagger import Tagger

MIN_PROBABILITY = 1e-30


class SearchIndex(NamedTuple):
    """float16 tensors on the CPU, with a row for each image."""

    log_probabilities: Tensor
    """[images, the values of all the run's columns]."""
    embeddings: Tensor
    """[images, dimensions], of unit length."""


def _compute_rows(run: Run, model: FinalModel, cached: CachedDataset, rows: np.ndarray) -> SearchIndex:
    head = model.head
    candidates = model.head.vocabulary.candidates()
    cached.require_features(head.features(head.settings), rows)
    model.load_pair_features()
    tagger = Tagger(PairScorer(head, candidates), TagModel.read(run), model.mask)
    load_features = create_feature_loader(cached, head)
    value_count = sum(len(column.values) for column in tagger.columns)
    dimension_count = pool_features(head, load_features(rows[:1])).shape[1]
    index = SearchIndex(
        log_probabilities=torch.empty(len(rows), value_count, dtype=torch.float16),
        embeddings=torch.empty(len(rows), dimension_count, dtype=torch.float16),
    )
    block_size = get_block_size(len(candidates))
    with track_progress("Indexing images", len(rows)) as advance:
        for start in range(0, len(rows), block_size):
            block = slice(start, start + block_size)
            features = load_features(rows[block])
            index.log_probabilities[block] = torch.cat(tagger(features).columns, 1).clamp(min=MIN_PROBABILITY).log()
            index.embeddings[block] = pool_features(head, features)
            advance(len(rows[block]))
    return index


def load_search_index(run: Run, cached: CachedDataset, load_model: Callable[[], FinalModel]) -> SearchIndex:
    """Return the index of the rows of `cached`. `load_model` is called only if the memo lacks some of them."""
    paths = [run.directory / name for name in (RECORD_FILE, WEIGHTS_FILE, REFIT_FILE)]
    digests = [xxhash.xxh3_128_hexdigest(path.read_bytes()) for path in paths if path.exists()]
    memo = Memo.create(
        cached.store.directory / DERIVED_DIRECTORY, [digests, cached.dataset.source], "search-", math.inf
    )
    keys = cached.keys.astype(KEY_DTYPE)
    stored = memo.read_tensors()
    if stored is None:
        index = _compute_rows(run, load_model(), cached, np.arange(len(keys)))
    else:
        stored_keys = stored.pop("keys").numpy().view(KEY_DTYPE)
        index = SearchIndex(**stored)
        if np.array_equal(stored_keys, keys):
            return index
        indices = find_first_indices(stored_keys, keys)
        missing = np.flatnonzero(indices < 0)
        if len(missing):
            added = _compute_rows(run, load_model(), cached, missing)
            index = SearchIndex(*(torch.cat(parts) for parts in zip(index, added, strict=True)))
            indices[missing] = len(stored_keys) + np.arange(len(missing))
        index = SearchIndex(*(values[torch.from_numpy(indices)] for values in index))
    memo.write_tensors(index._asdict() | {"keys": torch.from_numpy(keys.view(np.uint8))})
    return index
