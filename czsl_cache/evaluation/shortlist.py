"""A substitute for an open world that is too large to score in training: a sample of images, and its likely pairs."""

import numpy as np
import torch
from torch import Tensor

from .scoring import PairScores

_WORD_COUNT = 3


def score_shortlist(scores: PairScores, rows: np.ndarray) -> PairScores:
    """Return the scores of the same candidates, and of each row's top attributes among them with its top objects."""
    head = scores.scorer.head
    vocabulary = head.vocabulary
    attr_indices, obj_indices = head.words_of(scores.scorer.pairs)
    parts = [scores.scorer.pairs]
    for block in scores.iterate_scores(rows):
        attrs = _find_top_words(block, attr_indices, len(vocabulary.attrs))
        objs = _find_top_words(block, obj_indices, len(vocabulary.objs))
        parts.append(vocabulary.encoding.encode(attrs[:, :, None], objs[:, None]).ravel())
    return scores.scoring_pass.score_candidates(np.unique(np.concatenate(parts)))


def _find_top_words(scores: Tensor, word_indices: Tensor, word_count: int) -> np.ndarray:
    """Rank the words by their highest score among the candidates, whose words are `word_indices`."""
    word_scores = scores.new_full((len(scores), word_count), -torch.inf)
    word_scores.scatter_reduce_(1, word_indices.expand_as(scores), scores, "amax")
    return word_scores.topk(min(_WORD_COUNT, word_count)).indices.numpy(force=True)
