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
from ..data.schema import OPEN_WORLD_LIMIT
from ..evaluation.scoring import MAX_BLOCK_SIZE, PairScorer, create_feature_loader, get_block_size
from ..heads import Features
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


def _create_column_scorer(run: Run, model: FinalModel) -> tuple[Callable[[Features], list[Tensor]], int]:
    """Return a function from features to each column's probabilities, and the number of images to pass at once.

    Over `OPEN_WORLD_LIMIT`, scoring every pair would take far longer than training. The head's own column logits
    are then used or, if it has none, the seen pairs.
    """
    head = model.head
    tag_model = TagModel.read(run)
    candidates = head.vocabulary.seen
    if head.vocabulary.size <= OPEN_WORLD_LIMIT:
        candidates = head.vocabulary.candidates()
        model.load_pair_features()
    elif head.get_spec().trains_all_columns:

        @torch.no_grad()
        def score_columns(features: Features) -> list[Tensor]:
            logits = head.score_columns(features | (head.precompute(features) or {}))
            columns = zip(tag_model.columns, logits, strict=True)
            return [values.sigmoid() if column.is_multi_label else values.softmax(1) for column, values in columns]

        return score_columns, MAX_BLOCK_SIZE

    tagger = Tagger(PairScorer(head, candidates), tag_model, model.mask)
    return lambda features: tagger(features).columns, get_block_size(len(candidates))


def _compute_rows(run: Run, model: FinalModel, cached: CachedDataset, rows: np.ndarray) -> SearchIndex:
    head = model.head
    cached.require_features(head.features(head.settings), rows)
    score_columns, block_size = _create_column_scorer(run, model)
    load_features = create_feature_loader(cached, head)
    value_count = sum(values.shape[1] for values in score_columns(load_features(rows[:1])))
    dimension_count = pool_features(head, load_features(rows[:1])).shape[1]
    index = SearchIndex(
        log_probabilities=torch.empty(len(rows), value_count, dtype=torch.float16),
        embeddings=torch.empty(len(rows), dimension_count, dtype=torch.float16),
    )
    with track_progress("Indexing images", len(rows)) as advance:
        for start in range(0, len(rows), block_size):
            block = slice(start, start + block_size)
            features = load_features(rows[block])
            index.log_probabilities[block] = torch.cat(score_columns(features), 1).clamp(min=MIN_PROBABILITY).log()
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

    def compute_rows(rows: np.ndarray) -> SearchIndex:
        return _compute_rows(run, load_model(), cached, rows)

    index, is_stored = _extend_index(memo, keys, compute_rows)
    if not is_stored:
        memo.write_tensors(index._asdict() | {"keys": torch.from_numpy(keys.view(np.uint8))})
    return index


def _extend_index(
    memo: Memo, keys: np.ndarray, compute_rows: Callable[[np.ndarray], SearchIndex]
) -> tuple[SearchIndex, bool]:
    """Return the index of `keys`, and whether it is the memo's.

    Any other is a copy, so that the memo's file is no longer mapped. Windows cannot replace a mapped file.
    """
    stored = memo.read_tensors()
    if stored is None:
        return compute_rows(np.arange(len(keys))), False
    stored_keys = stored.pop("keys").numpy().view(KEY_DTYPE)
    index = SearchIndex(**stored)
    if np.array_equal(stored_keys, keys):
        return index, True

    indices = find_first_indices(stored_keys, keys)
    missing = np.flatnonzero(indices < 0)
    if len(missing):
        index = SearchIndex(*(torch.cat(parts) for parts in zip(index, compute_rows(missing), strict=True)))
        indices[missing] = len(stored_keys) + np.arange(len(missing))
    return SearchIndex(*(values[torch.from_numpy(indices)] for values in index)), False
