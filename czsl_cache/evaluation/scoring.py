"""Running a head over images in blocks, so that no table of images × pairs is allocated."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..cache.cached_dataset import CachedDataset
from ..cache.store import Feature
from ..data.dataset import Dataset
from ..errors import UserError
from ..heads import Features, Head, Scorer
from ..metrics.outcomes import OutcomeCollector, Outcomes, collect_outcomes
from ..metrics.protocol import Metrics, compute_metrics

FeatureLoader = Callable[[np.ndarray], Features]
"""Maps row indices to their features for evaluation."""


def create_feature_loader(cached: CachedDataset, head: Head) -> FeatureLoader:
    inputs = head.inputs(head.settings).items()
    tables = {name: cached.get_table(Feature(spec.view, spec.kind)) for name, spec in inputs}
    return lambda rows: {name: table.take(rows) for name, table in tables.items()}


def get_block_size(pair_count: int) -> int:
    """Return the number of images to score at once."""
    return max(1, min(512, (1 << 24) // pair_count))


def split_rows(rows: np.ndarray, size: int) -> Iterator[np.ndarray]:
    """Yield consecutive blocks of at most `size` rows."""
    return (rows[start : start + size] for start in range(0, len(rows), size))


def sample_rows(rows: np.ndarray, max_count: int) -> np.ndarray:
    """Return at most `max_count` evenly spaced rows."""
    return rows[:: max(1, -(-len(rows) // max_count))]


@torch.no_grad()
def precompute_outputs(head: Head, rows: np.ndarray, load_features: FeatureLoader) -> FeatureLoader | None:
    """Return a loader of `Head.precompute` for any of the sorted `rows`, or None if the head does not define it."""
    blocks = map(load_features, split_rows(rows, 512))
    if (first := head.eval().precompute(next(blocks))) is None:
        return None
    parts = [first, *filter(None, map(head.precompute, blocks))]
    table = {name: torch.cat([part[name] for part in parts]) for name in first}
    return lambda block: {name: values[np.searchsorted(rows, block)] for name, values in table.items()}


@torch.no_grad()
def create_scorer(head: Head, pairs: np.ndarray) -> Scorer:
    """Return the head's float32 scorer of `pairs` in evaluation mode. It raises `UserError` on a wrong shape."""
    scorer = head.eval().scorer(pairs)

    @torch.no_grad()
    def score_features(features: Features) -> Tensor:
        scores = scorer(features)
        expected = (next(iter(features.values())).shape[0], len(pairs))
        if (shape := tuple(scores.shape) if isinstance(scores, Tensor) else type(scores).__name__) != expected:
            raise UserError(f"The scorer of {type(head).__name__} returned {shape}, not (images, pairs) = {expected}.")
        return scores.float()

    return score_features


def compute_head_metrics(head: Head, outcomes: Outcomes) -> Metrics:
    """Return the metrics of logarithmic `outcomes` in the head's score form."""
    return compute_metrics(outcomes.to_score_form(head.score_form), head.vocabulary.encoding)


@dataclass(frozen=True)
class PairScorer:
    """A head with its current weights and one list of candidate pairs, on a data set's features."""

    head: Head
    dataset: Dataset
    load_features: FeatureLoader
    pairs: np.ndarray
    seen: np.ndarray
    """A mask over `pairs`."""
    scorer: Scorer

    @classmethod
    def create(cls, head: Head, dataset: Dataset, load_features: FeatureLoader, pairs: np.ndarray) -> "PairScorer":
        return cls(
            head, dataset, load_features, pairs, np.isin(pairs, head.vocabulary.seen), create_scorer(head, pairs)
        )

    def score_blocks(self, rows: np.ndarray) -> Iterator[Tensor]:
        return (self.scorer(self.load_features(block)) for block in split_rows(rows, get_block_size(len(self.pairs))))

    def compute_outcomes(self, split: int, allowed: np.ndarray | None = None, k: int = 1) -> Outcomes:
        """Return the top `k` among the `allowed` pairs for each image of `split`, as logarithmic scores."""
        rows = self.dataset.get_rows(split)
        collector = OutcomeCollector(self.pairs, self.seen, allowed, k)
        return collect_outcomes(self.score_blocks(rows), collector, self.dataset.pair[rows])
