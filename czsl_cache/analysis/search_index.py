"""What a search with a run reads for every image of a data set."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..artifacts.loading import FinalModel, load_cached_model
from ..artifacts.run import Run
from ..cache.cached_dataset import CachedDataset
from ..cache.memo import Tensors
from ..data.schema import OPEN_WORLD_LIMIT
from ..evaluation.scoring import MAX_BLOCK_SIZE, PairScorer, create_feature_loader, get_block_size
from ..heads import Features
from ..tagging.model import TagModel
from ..tagging.novelty import pool_features
from ..tagging.tagger import Tagger
from .row_memo import compute_in_blocks, load_run_rows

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
            columns = zip(tag_model.columns, logits, strict=False)
            return [values.sigmoid() if column.is_multi_label else values.softmax(1) for column, values in columns]

        return score_columns, MAX_BLOCK_SIZE

    tagger = Tagger(PairScorer(head, candidates), tag_model, model.mask)
    return lambda features: tagger(features).columns, get_block_size(len(candidates))


def _compute_rows(run: Run, cached: CachedDataset, trust_code: bool, rows: np.ndarray) -> Tensors:
    model = load_cached_model(run, cached, trust_code)
    head = model.head
    cached.require_features(head.features(head.settings), rows)
    score_columns, block_size = _create_column_scorer(run, model)
    load_features = create_feature_loader(cached, head)

    def compute_block(block: np.ndarray) -> Tensors:
        features = load_features(block)
        log_probabilities = torch.cat(score_columns(features), 1).clamp(min=MIN_PROBABILITY).log()
        return SearchIndex(log_probabilities, pool_features(head, features))._asdict()

    return compute_in_blocks(compute_block, rows, block_size)


def load_search_index(run: Run, cached: CachedDataset, trust_code: bool) -> SearchIndex:
    """Return the index of the rows of `cached`. The run's head is loaded only if the memo lacks some of them."""
    return SearchIndex(**load_run_rows(run, cached, "search-", partial(_compute_rows, run, cached, trust_code)))
