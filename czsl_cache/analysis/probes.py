"""Out-of-fold linear scores of each column's values, from ridge regressions that share their Gram matrices."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..data.columns import Column
from .projection import BLOCK_SIZE

MAX_RANK = 128
"""A column with more values gets this many scores, so that memory does not grow with rows × values."""
PENALTIES = (0.3, 1.0, 3.0, 10.0, 30.0, 100.0)
"""Multiples of the features' total variance."""


class ProbeScores(NamedTuple):
    scores: Tensor
    """float16 [rows, rank], each from a regression that saw no row of its fold."""
    basis: Tensor
    """[rank, values]: `scores @ basis` estimates each value's indicator minus its frequency."""


def _load_block(features: Tensor, rows: Tensor) -> Tensor:
    """Return float32 features with a last entry of 1, for the intercept."""
    return F.pad(features[rows].float(), (0, 1), value=1.0)


def _compute_gram(features: Tensor, rows: np.ndarray) -> Tensor:
    gram = torch.zeros(features.shape[1] + 1, features.shape[1] + 1, device=features.device)
    for indices in torch.from_numpy(rows).split(BLOCK_SIZE):
        block = _load_block(features, indices)
        gram.addmm_(block.T, block)
    return gram


def _compute_cross_products(features: Tensor, column: Column, rows: np.ndarray) -> Tensor:
    """Return [values, dimensions + 1]: the sum of the features of those `rows` that have each value."""
    sums = torch.zeros(len(column.values) + 1, features.shape[1] + 1, device=features.device)
    for indices in torch.from_numpy(rows).split(BLOCK_SIZE):
        block = _load_block(features, indices)
        for targets in torch.from_numpy(column.targets[indices.numpy()]).to(sums.device).T:
            sums.index_add_(0, targets + 1, block)
    return sums[1:]  # Row 0 collects UNKNOWN.


def _solve_ridge(gram: Tensor, cross_products: Tensor, penalty: float) -> Tensor:
    """The intercept is not penalised."""
    regularized = gram.clone()
    regularized.diagonal()[:-1].add_(penalty)
    return torch.cholesky_solve(cross_products, torch.linalg.cholesky(regularized))


def _compute_known_grams(
    features: Tensor, is_known: np.ndarray, fold_rows: Sequence[np.ndarray], all_grams: Tensor
) -> Tensor:
    """Return each fold's Gram matrix of its known rows, multiplying the fewer of the known and the blank rows."""
    if is_known.mean() > 0.5:
        return all_grams - torch.stack([_compute_gram(features, rows[~is_known[rows]]) for rows in fold_rows])
    return torch.stack([_compute_gram(features, rows[is_known[rows]]) for rows in fold_rows])


def _compute_basis(fold_products: Tensor) -> Tensor:
    """Return `ProbeScores.basis` for the cross products [folds, values, dimensions + 1]."""
    value_count = fold_products.shape[1]
    if value_count <= MAX_RANK:
        return torch.eye(value_count, device=fold_products.device)
    without_intercept = fold_products.sum(0)[:, :-1]
    left_vectors, _, _ = torch.linalg.svd(without_intercept, full_matrices=False)
    return left_vectors[:, :MAX_RANK].T


def _fit_probe(
    features: Tensor, column: Column, fold_rows: Sequence[np.ndarray], all_grams: Tensor, variance: float
) -> ProbeScores:
    is_known = column.is_known
    grams = _compute_known_grams(features, is_known, fold_rows, all_grams)
    products = torch.stack([_compute_cross_products(features, column, rows[is_known[rows]]) for rows in fold_rows])
    basis = _compute_basis(products)
    products = (basis @ products).mT
    train_grams = grams.sum(0) - grams
    train_products = products.sum(0) - products

    # The first fold's squared error, less a constant, selects the penalty.
    trials = [_solve_ridge(train_grams[0], train_products[0], factor * variance) for factor in PENALTIES]
    errors = [float((weights * (grams[0] @ weights - 2 * products[0])).sum()) for weights in trials]
    penalty = PENALTIES[np.argmin(errors)] * variance

    scores = torch.empty(len(features), len(basis), dtype=torch.float16, device=features.device)
    for rows, gram, product in zip(fold_rows, train_grams, train_products, strict=True):
        weights = _solve_ridge(gram, product, penalty)
        frequencies = product[-1] / gram[-1, -1]  # The intercept's entries are the label counts and the row count.
        weights[-1] -= frequencies
        for indices in torch.from_numpy(rows).split(BLOCK_SIZE):
            scores[indices] = (_load_block(features, indices) @ weights).half()
    return ProbeScores(scores, basis)


def compute_probe_scores(features: Tensor, columns: Sequence[Column], folds: np.ndarray) -> list[ProbeScores]:
    """Return each column's out-of-fold scores. Only rows whose cell is known are fitted.

    Args:
        features: Centred [rows, dimensions].
        columns: Each has known cells in at least two folds.
        folds: The fold index of each row.
    """
    fold_rows = [np.flatnonzero(folds == fold) for fold in range(folds.max() + 1)]
    all_grams = torch.stack([_compute_gram(features, rows) for rows in fold_rows])
    variance = float(all_grams.sum(0).diagonal()[:-1].sum()) / len(features) + 1e-6
    return [_fit_probe(features, column, fold_rows, all_grams, variance) for column in columns]
