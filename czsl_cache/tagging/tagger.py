"""Calibrated probabilities of the pairs and of each column's values, in tensor operations only."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..artifacts.records import Calibration
from ..artifacts.run import Run
from ..evaluation.scoring import create_scorer
from ..heads import Features, Head
from .model import TagModel
from .novelty import create_novelty_scorer, pool_features

MIN_LOG_MARGINAL = -50.0


class TagScores(NamedTuple):
    pairs: Tensor
    """[images, candidates]."""
    columns: list[Tensor]
    """[images, values] for each column. A single-label column's rows sum to 1."""
    novelty: Tensor
    """[images]; 0 if the run stores no novelty model."""


class TagScorer:
    """Maps a head's features to `TagScores`. A call changes no state, so threads can share an instance."""

    def __init__(
        self, head: Head, model: TagModel, candidates: np.ndarray, mask: np.ndarray | None, bias: float | None = None
    ) -> None:
        """`mask` marks the feasible ones among all pairs. `bias` replaces the fitted biases of the unseen pairs."""
        vocabulary = head.vocabulary
        device = head.context.device
        if 0 < model.seen_count < len(vocabulary.seen):
            # After a refit, the unseen pairs of val are seen, and no labelled image supports favouring the others.
            calibration = model.column_calibration
            model = replace(model, column_calibration=calibration._replace(bias=min(calibration.bias, 0.0)))
        self.head = head
        self.model = model
        self.candidates = candidates
        self.columns = model.columns
        self.seen = np.isin(candidates, vocabulary.seen)
        is_allowed = np.ones_like(self.seen) if mask is None else mask[candidates] | self.seen

        def create_offsets(calibration: Calibration) -> Tensor:
            offsets = np.where(self.seen, 0, calibration.bias if bias is None else bias)
            return torch.tensor(np.where(is_allowed, offsets, -np.inf), dtype=torch.float32, device=device)

        self._pair_offsets = create_offsets(model.pair_calibration)
        self._column_offsets = create_offsets(model.column_calibration)
        self._score_pairs = create_scorer(head, candidates)
        self._words = head.words_of(candidates)[::-1]
        self._is_open_world = np.array_equal(candidates, vocabulary.candidates())
        self._weights = torch.tensor(model.weights, dtype=torch.float32, device=device)
        self._value_offsets = [torch.zeros(len(column.values), device=device) for column in model.columns]
        for index, words in enumerate(vocabulary.encoding.decode(candidates[is_allowed])[::-1]):
            is_excluded = np.bincount(words, minlength=len(model.columns[index].values)) == 0
            self._value_offsets[index].masked_fill_(torch.from_numpy(is_excluded).to(device), -torch.inf)
        self._score_novelty = create_novelty_scorer(model.novelty, device) if model.novelty else None

    @classmethod
    def create(
        cls, head: Head, run: Run, candidates: np.ndarray, mask: np.ndarray | None, bias: float | None = None
    ) -> "TagScorer":
        """Return the scorer with the calibration and the novelty model that `run` stores."""
        return cls(head, TagModel.read(run), candidates, mask, bias)

    @torch.no_grad()
    def __call__(self, features: Features) -> TagScores:
        pairs, terms = self.compute_terms(features)
        if self._score_novelty:
            novelty = self._score_novelty(pool_features(self.head, features))
        else:
            novelty = torch.zeros_like(pairs[:, 0])
        return TagScores(pairs, self.combine_terms(terms, self._weights), novelty)

    @torch.no_grad()
    def compute_terms(self, features: Features) -> tuple[Tensor, list[Tensor]]:
        """Return the pair probabilities, and the two terms [images, values, 2] of each column's logits.

        In a single-label column of the pair, the terms are the log of the pairs' marginal and the head's own logit.
        In any other column, they are the head's logit and 1.
        """
        logits: list[Tensor] = []
        if self.head.trains_all_columns:
            features = features | (self.head.precompute(features) or {})
            logits = self.head.score_columns(features)
        scores = self._score_pairs(features)
        terms = []
        pairs = ((scores + self._pair_offsets) / self.model.pair_calibration.temperature).softmax(1)
        joint = ((scores + self._column_offsets) / self.model.column_calibration.temperature).softmax(1)
        for index, column in enumerate(self.columns):
            if index < 2 and not column.is_multi_label:
                first = self._compute_marginal(joint, index).log().clamp(min=MIN_LOG_MARGINAL)
                second = logits[index] if logits else torch.zeros_like(first)
            else:
                first = logits[index]
                second = torch.ones_like(logits[index])
            terms.append(torch.stack([first, second], 2))
        return pairs, terms

    def combine_terms(self, terms: list[Tensor], weights: Tensor) -> list[Tensor]:
        """Return each column's probabilities. A value that is in no candidate pair has probability 0."""
        columns = []
        for index, column in enumerate(self.columns):
            logits = (terms[index] * weights[index]).sum(2) + self._value_offsets[index]
            columns.append(logits.sigmoid() if column.is_multi_label else logits.softmax(1))
        return columns

    def _compute_marginal(self, joint: Tensor, column_index: int) -> Tensor:
        vocabulary = self.head.vocabulary
        if self._is_open_world:
            return joint.reshape(-1, len(vocabulary.attrs), len(vocabulary.objs)).sum(1 + column_index)
        totals = joint.new_zeros(joint.shape[0], len(self.columns[column_index].values))
        return totals.scatter_add(1, self._words[column_index].expand_as(joint), joint)
