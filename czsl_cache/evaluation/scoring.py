"""Running a head over a split once, in blocks. Metrics, calibration and tags all read that pass."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ..cache.cached_dataset import CachedDataset
from ..cache.store import Feature
from ..data.dataset import Dataset
from ..errors import UserError
from ..heads import Features, Head
from ..metrics.outcomes import OutcomeCollector, Outcomes, collect_outcomes
from ..metrics.protocol import Metrics, compute_metrics

FeatureLoader = Callable[[np.ndarray], Features]
"""Maps row indices to tensors with an entry for each."""

MAX_BLOCK_SIZE = 512
MAX_BLOCK_SCORES = 1 << 24
MAX_TABLE_BYTES = 256 << 20
"""A larger table of outputs or of scores is not kept: each reader computes its blocks again."""


def create_feature_loader(cached: CachedDataset, head: Head) -> FeatureLoader:
    inputs = head.inputs(head.settings).items()
    tables = {name: cached.get_table(Feature(spec.view, spec.kind)) for name, spec in inputs}
    return lambda rows: {name: table.take(rows) for name, table in tables.items()}


def get_block_size(pair_count: int) -> int:
    """Return the number of images to score at once."""
    return max(1, min(MAX_BLOCK_SIZE, MAX_BLOCK_SCORES // pair_count))


def split_rows(rows: np.ndarray, size: int) -> Iterator[np.ndarray]:
    """Yield consecutive blocks of at most `size` rows."""
    return (rows[start : start + size] for start in range(0, len(rows), size))


def sample_rows(rows: np.ndarray, max_count: int) -> np.ndarray:
    """Return at most `max_count` evenly spaced rows."""
    step = max(1, math.ceil(len(rows) / max_count))
    return rows[::step]


def compute_head_metrics(head: Head, outcomes: Outcomes) -> Metrics:
    """Return the metrics of logarithmic `outcomes` in the head's score form."""
    return compute_metrics(outcomes.to_score_form(head.score_form), head.vocabulary.encoding)


class PairScorer:
    """The only caller of `Head.scorer`: it scores the candidates `pairs` under the head's current weights."""

    @torch.no_grad()
    def __init__(self, head: Head, pairs: np.ndarray) -> None:
        self.head = head
        self.pairs = pairs
        self.seen = np.isin(pairs, head.vocabulary.seen)
        """A mask over `pairs`."""
        self._score_features = head.eval().scorer(pairs)

    @torch.no_grad()
    def __call__(self, features: Features) -> Tensor:
        """Return float32 [images, pairs]. Raise `UserError` if the head returns another shape."""
        scores = self._score_features(features)
        expected = next(iter(features.values())).shape[0], len(self.pairs)
        actual = tuple(scores.shape) if isinstance(scores, Tensor) else type(scores).__name__
        if actual != expected:
            head_name = type(self.head).__name__
            raise UserError(f"The scorer of {head_name} returned {actual}, not (images, pairs) = {expected}.")
        return scores.float()


@dataclass(frozen=True)
class ScoringPass:
    """What a head with its current weights computes for the images of one split, before any candidate is chosen."""

    head: Head
    dataset: Dataset
    split: int
    load_features: FeatureLoader
    load_outputs: FeatureLoader
    """Gives the inputs of the head's scorer."""
    needs_weights: bool
    """False if the outputs are kept, and the scorer reads no trained weight."""

    @classmethod
    @torch.no_grad()
    def run(
        cls, head: Head, dataset: Dataset, split: int, load_features: FeatureLoader, keep_outputs: bool = True
    ) -> "ScoringPass":
        """Pass the images through `head`. For a single reader, `keep_outputs=False` defers that to each block."""
        embedder = head.eval().create_embedder()

        @torch.no_grad()
        def embed_features(features: Features) -> Features:
            return (embedder or head.precompute)(features) or {}

        def compute_outputs(rows: np.ndarray) -> Features:
            features = load_features(rows)
            return features | embed_features(features)

        load_kept = None
        if keep_outputs:
            rows = dataset.get_all_rows(split)
            load_kept = _tabulate(lambda block: embed_features(load_features(block)), rows, MAX_BLOCK_SIZE)
        if load_kept is None:
            return cls(head, dataset, split, load_features, compute_outputs, needs_weights=True)
        if embedder is None:
            return cls(head, dataset, split, load_features, load_kept, needs_weights=False)
        return cls(
            head, dataset, split, load_features, lambda rows: load_features(rows) | load_kept(rows), needs_weights=True
        )

    def with_head(self, head: Head) -> "ScoringPass":
        """Return the pass of a head that differs only in its scoring settings."""
        return replace(self, head=head)

    @property
    def rows(self) -> np.ndarray:
        return self.dataset.get_all_rows(self.split)

    @property
    def pair_rows(self) -> np.ndarray:
        """The rows whose pair is known."""
        return self.dataset.get_rows(self.split)

    def score_candidates(self, pairs: np.ndarray) -> "PairScores":
        """Return scores that are computed whenever they are read."""
        scorer = PairScorer(self.head, pairs)
        return PairScores(self, scorer, lambda rows: scorer(self.load_outputs(rows)))

    def score_closed_world(self) -> "PairScores":
        return self.score_candidates(self.head.vocabulary.candidates(self.dataset.get_pairs(self.split)))

    def score_open_world(self) -> "PairScores":
        """Return the scores of all pairs. They have several readers, so they are kept if they are few."""
        return PairScores(self, *self._open_world)

    def load_column_logits(self, rows: np.ndarray) -> list[Tensor]:
        """Return the result of `Head.score_columns`, or no tensor if the head does not define it."""
        return list(self._load_column_logits(rows).values()) if self.head.get_spec().trains_all_columns else []

    @cached_property
    def _open_world(self) -> tuple[PairScorer, Callable[[np.ndarray], Tensor]]:
        scorer = PairScorer(self.head, self.head.vocabulary.candidates())
        load_outputs = self.load_outputs

        def compute_scores(rows: np.ndarray) -> Features:
            return {"scores": scorer(load_outputs(rows))}

        load_scores: FeatureLoader = compute_scores
        if 4 * len(self.rows) * len(scorer.pairs) <= MAX_TABLE_BYTES:
            load_scores = _tabulate(compute_scores, self.rows, get_block_size(len(scorer.pairs))) or compute_scores
        return scorer, lambda rows: load_scores(rows)["scores"]

    @cached_property
    def _load_column_logits(self) -> FeatureLoader:
        head = self.head
        load_outputs = self.load_outputs

        @torch.no_grad()
        def compute_logits(rows: np.ndarray) -> Features:
            return {str(index): logits for index, logits in enumerate(head.score_columns(load_outputs(rows)))}

        return _tabulate(compute_logits, self.rows, MAX_BLOCK_SIZE) or compute_logits


@dataclass(frozen=True)
class PairScores:
    """The scores of one list of candidates, for the images of a pass."""

    scoring_pass: ScoringPass
    scorer: PairScorer
    load_scores: Callable[[np.ndarray], Tensor]
    """Maps a block of rows to [rows, candidates]."""

    def split_rows(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        return split_rows(rows, get_block_size(len(self.scorer.pairs)))

    def iterate_scores(self, rows: np.ndarray) -> Iterator[Tensor]:
        return map(self.load_scores, self.split_rows(rows))

    def compute_outcomes(self, allowed: np.ndarray | None = None, k: int = 1) -> Outcomes:
        """Return the top `k` among the `allowed` candidates for each image with a pair, as logarithmic scores."""
        rows = self.scoring_pass.pair_rows
        collector = OutcomeCollector(self.scorer.pairs, self.scorer.seen, allowed, k)
        return collect_outcomes(self.iterate_scores(rows), collector, self.scoring_pass.dataset.pair[rows])


def _tabulate(compute: FeatureLoader, rows: np.ndarray, block_size: int) -> FeatureLoader | None:
    """Compute the sorted `rows` once, and return their loader; None if the result is empty or over the limit."""
    table: Features = {}
    for start in range(0, len(rows), block_size):
        block = rows[start : start + block_size]
        tensors = compute(block)
        if not table:
            byte_count = sum(values.nbytes for values in tensors.values()) * len(rows) / len(block)
            if not tensors or byte_count > MAX_TABLE_BYTES:
                return None
            table = {name: values.new_empty(len(rows), *values.shape[1:]) for name, values in tensors.items()}
        for name, values in tensors.items():
            table[name][start : start + block_size] = values
    return lambda block: {name: values[np.searchsorted(rows, block)] for name, values in table.items()}
