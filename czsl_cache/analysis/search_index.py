"""A run's outputs for every image of a data set, kept in the cache and extended when images are added."""

from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import torch
import xxhash
from torch import Tensor

from ..artifacts.loading import FinalModel, load_pair_features
from ..artifacts.run import RECORD_FILE, REFIT_FILE, WEIGHTS_FILE, Run
from ..cache.cached_dataset import CachedDataset
from ..cache.shards import KEY_DTYPE
from ..cache.store import DERIVED_DIRECTORY, find_first_indices
from ..errors import DamagedFileError, RunError, UserError
from ..evaluation.scoring import create_feature_loader, get_block_size
from ..runtime.logging import logger, track_progress
from ..storage.documents import compute_short_digest
from ..storage.tensors import read_tensors, write_tensors
from ..tagging.novelty import pool_features
from ..tagging.tagger import TagScorer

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
    load_pair_features(head, model.weights_path)
    scorer = TagScorer.create(head, run, candidates, model.mask)
    load_features = create_feature_loader(cached, head)
    widths = sum(len(column.values) for column in scorer.columns), pool_features(head, load_features(rows[:1])).shape[1]
    index = SearchIndex(*(torch.empty(len(rows), width, dtype=torch.float16) for width in widths))
    block_size = get_block_size(len(candidates))
    with track_progress("Indexing images", len(rows)) as advance:
        for start in range(0, len(rows), block_size):
            features = load_features(rows[block := slice(start, start + block_size)])
            index.log_probabilities[block] = torch.cat(scorer(features).columns, 1).clamp(min=MIN_PROBABILITY).log()
            index.embeddings[block] = pool_features(head, features)
            advance(len(rows[block]))
    return index


def load_search_index(run: Run, cached: CachedDataset, load_model: Callable[[], FinalModel]) -> SearchIndex:
    """Return the index of the rows of `cached`. `load_model` is called only if the stored index lacks some.

    The file only saves time: a damaged one is replaced, and a cache that cannot be written is no error.
    """
    paths = (run.directory / name for name in (RECORD_FILE, WEIGHTS_FILE, REFIT_FILE))
    digests = [xxhash.xxh3_128_hexdigest(path.read_bytes()) for path in paths if path.exists()]
    name = f"search-{compute_short_digest([digests, cached.dataset.source])}.safetensors"
    path = cached.store.directory / DERIVED_DIRECTORY / name
    keys = cached.keys.astype(KEY_DTYPE)
    parts: list[SearchIndex] = []
    stored_keys = keys[:0]
    with suppress(DamagedFileError):
        tensors = read_tensors(path)[0]
        stored_keys = tensors.pop("keys").numpy().view(KEY_DTYPE)
        parts.append(SearchIndex(**tensors))
        if np.array_equal(stored_keys, keys):
            return parts[0]
    positions = find_first_indices(stored_keys, keys)
    if len(missing := np.flatnonzero(positions < 0)):
        parts.append(_compute_rows(run, load_model(), cached, missing))
        positions[missing] = len(stored_keys) + np.arange(len(missing))
    index = parts[0]
    if len(stored_keys):
        index = SearchIndex(*(torch.cat(tensors)[torch.from_numpy(positions)] for tensors in zip(*parts, strict=True)))
    try:
        write_tensors(path, index._asdict() | {"keys": torch.from_numpy(keys.view(np.uint8))})
    except (OSError, RunError, UserError) as error:
        logger.info(f"The search index was not cached, so the next search computes it again: {error}")
    return index
