"""Calibrated probabilities of the pairs and of each column's values, in tensor operations only."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..artifacts.records import Calibration
from ..data.schema import OBJ_COLUMN
from ..evaluation.scoring import PairScorer
from ..heads import Features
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


class Tagger:
    """Maps the scores of a `PairScorer` to `TagScores`. A call changes no state, so threads can share an instance."""

    def __init__(self, scorer: PairScorer, model: TagModel, mask: np.ndarray | None, bias: float | None = None) -> None:
        """`mask` marks the feasible ones among all pairs. `bias` replaces the fitted biases of the unseen pairs."""
        vocabulary = scorer.head.vocabulary
        device = scorer.head.context.device
        if 0 < model.seen_count < len(vocabulary.seen):
            # After a refit, the unseen pairs of val are seen, and no labelled image supports favouring the others.
            calibration = model.column_calibration
            model = replace(model, column_calibration=calibration._replace(bias=min(calibration.bias, 0.0)))
        self.head = scorer.head
        self.seen = scorer.seen
        self.columns = model.columns
        self._scorer = scorer
        self._model = model
        self._trains_all_columns = scorer.head.get_spec().trains_all_columns
        self._weights = torch.tensor(model.weights, dtype=torch.float32, device=device)
        self._score_novelty = create_novelty_scorer(model.novelty, device) if model.novelty else None

        is_allowed = np.ones_like(scorer.seen) if mask is None else mask[scorer.pairs] | scorer.seen

        def create_offsets(calibration: Calibration) -> Tensor:
            offsets = np.where(scorer.seen, 0, calibration.bias if bias is None else bias)
            return torch.tensor(np.where(is_allowed, offsets, -np.inf), dtype=torch.float32, device=device)

        self._pair_offsets = create_offsets(model.pair_calibration)
        self._column_offsets = create_offsets(model.column_calibration)

        self._is_open_world = np.array_equal(scorer.pairs, vocabulary.candidates())
        self._candidate_values: dict[int, Tensor] = {}
        """For each column that the pairs' scores tag, each candidate's value."""
        self._value_offsets = [torch.zeros(len(column.values), device=device) for column in model.columns]
        values_by_column = vocabulary.encoding.decode_by_column(scorer.pairs)
        for index in vocabulary.pair_columns:
            if index in vocabulary.unlabelled_columns and self._trains_all_columns:
                continue
            values = values_by_column[index]
            self._candidate_values[index] = torch.from_numpy(values).to(device)
            is_excluded = np.bincount(values[is_allowed], minlength=len(model.columns[index].values)) == 0
            self._value_offsets[index].masked_fill_(torch.from_numpy(is_excluded).to(device), -torch.inf)

    @torch.no_grad()
    def __call__(self, features: Features) -> TagScores:
        """Pass `features` through the head, and tag the result."""
        outputs = features
        column_logits: list[Tensor] = []
        if self._trains_all_columns:
            outputs = features | (self.head.precompute(features) or {})
            column_logits = self.head.score_columns(outputs)
        return self.tag_scores(self._scorer(outputs), column_logits, features)

    @torch.no_grad()
    def tag_scores(self, pair_scores: Tensor, column_logits: list[Tensor], features: Features) -> TagScores:
        """Only a model of novelty reads `features`."""
        pairs = self.compute_pair_probabilities(pair_scores)
        columns = self.combine_terms(self.compute_terms(pair_scores, column_logits), self._weights)
        if self._score_novelty is None:
            return TagScores(pairs, columns, torch.zeros_like(pairs[:, 0]))
        return TagScores(pairs, columns, self._score_novelty(pool_features(self.head, features)))

    def compute_pair_probabilities(self, pair_scores: Tensor) -> Tensor:
        return ((pair_scores + self._pair_offsets) / self._model.pair_calibration.temperature).softmax(1)

    def compute_terms(self, pair_scores: Tensor, column_logits: list[Tensor]) -> list[Tensor]:
        """Return the two terms [images, values, 2] of each column's logits.

        In a single-label column of the pair, the terms are the log of the pairs' marginal and the head's own logit.
        In any other column, they are the head's logit and 1.
        """
        joint = ((pair_scores + self._column_offsets) / self._model.column_calibration.temperature).softmax(1)
        terms = []
        for index, column in enumerate(self.columns):
            if index in self._candidate_values and not column.is_multi_label:
                first = self._compute_marginal(joint, index).log().clamp(min=MIN_LOG_MARGINAL)
                second = column_logits[index] if column_logits else torch.zeros_like(first)
            else:
                first = column_logits[index]
                second = torch.ones_like(first)
            terms.append(torch.stack([first, second], 2))
        return terms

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
            by_attr_and_obj = joint.reshape(-1, len(vocabulary.attrs), len(vocabulary.objs))
            return by_attr_and_obj.sum(1 if column_index == OBJ_COLUMN else 2)
        totals = joint.new_zeros(joint.shape[0], len(self.columns[column_index].values))
        return totals.scatter_add(1, self._candidate_values[column_index].expand_as(joint), joint)
