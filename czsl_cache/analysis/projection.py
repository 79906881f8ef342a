"""Reducing all cached vectors of an image to one short vector, without labels."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..cache.reader import FeatureTable
from ..runtime.logging import track_progress

BLOCK_SIZE = 2048
SAMPLE_SIZE = 4096
"""The number of rows on which the principal components are estimated."""
VECTOR_RANK = 128
TOTAL_RANK = 1024


def _load_vectors(tables: Sequence[FeatureTable], rows: np.ndarray) -> list[Tensor]:
    """Return [rows, width] for the pooled vector, and for each vector of each summarized block."""
    vectors: list[Tensor] = []
    for table in tables:
        features = table.take(rows)
        vectors += features.view(len(rows), -1, features.shape[-1]).unbind(1)
    return vectors


def _compute_components(sample: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """Return the variances and the directions [width, rank] of the principal components of a centred `sample`."""
    if len(sample) < sample.shape[1]:
        _, singular_values, directions = torch.linalg.svd(sample, full_matrices=False)
        return singular_values[:rank].square() / len(sample), directions[:rank].T
    variances, directions = torch.linalg.eigh(sample.T @ sample / len(sample))
    return variances[-rank:].clamp(min=0), directions[:, -rank:]


def _fit_projection(sample: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """Return the mean, and the map that standardises a vector and partly whitens its principal components."""
    variance, mean = torch.var_mean(sample.float(), 0, correction=0)
    scale = (variance + 1e-3 * variance.median() + 1e-12).rsqrt()
    variances, directions = _compute_components((sample - mean) * scale, rank)
    # Full whitening would give noise the same weight as the leading components.
    return mean, scale[:, None] * directions * (variances + 1e-3).pow(-0.25)


def project_features(tables: Sequence[FeatureTable], keys: np.ndarray) -> Tensor:
    """Return centred float16 [rows, at most `TOTAL_RANK`]. The content `keys` select the sample."""
    sample_rows = np.sort(np.argsort(keys, kind="stable")[:SAMPLE_SIZE])
    sample = _load_vectors(tables, sample_rows)
    rank = max(VECTOR_RANK, TOTAL_RANK // len(sample))
    projections = [_fit_projection(vector, rank) for vector in sample]

    def project_vectors(vectors: list[Tensor]) -> Tensor:
        parts = zip(vectors, projections, strict=True)
        return torch.cat([(vector - mean) @ weights for vector, (mean, weights) in parts], 1)

    # Adjacent blocks are correlated, so their components are reduced again.
    _, directions = _compute_components(project_vectors(sample), TOTAL_RANK)

    projected = directions.new_empty(len(keys), directions.shape[1], dtype=torch.float16)
    with track_progress("Reading features", len(keys)) as advance:
        for start in range(0, len(keys), BLOCK_SIZE):
            rows = np.arange(start, min(start + BLOCK_SIZE, len(keys)))
            projected[start : start + BLOCK_SIZE] = project_vectors(_load_vectors(tables, rows)) @ directions
            advance(len(rows))
    return projected
