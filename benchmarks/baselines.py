"""The peer of the catalogue benchmarks: scikit-learn's logistic regression on the pooled features."""

import warnings
from collections.abc import Callable

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression

from czsl_cache.cache.cached_dataset import CachedDataset
from czsl_cache.cache.store import Feature
from czsl_cache.data.columns import Column
from czsl_cache.tagging.metrics import encode_multi_hot

PENALTIES = (3000.0, 1000.0, 300.0, 100.0, 30.0, 10.0, 3.0, 1.0)
"""scikit-learn's `alpha` (1/C), for standardised features."""


def load_pooled(cached: CachedDataset, features: set[Feature]) -> np.ndarray:
    """Return the standardised unit pooled vectors among `features`, with the views side by side."""
    rows = np.arange(len(cached.dataset))
    views = [cached.get_table(f).take(rows).float().cpu().numpy() for f in sorted(features) if f.kind == "pooled"]
    pooled = np.hstack([view / np.linalg.norm(view, axis=1, keepdims=True) for view in views])
    return (pooled - pooled.mean(0)) / (pooled.std(0) + 1e-8)


def predict_logistic(
    pooled: np.ndarray, column: Column, is_train: np.ndarray, is_scored: np.ndarray, penalty: float
) -> np.ndarray:
    """Return the probabilities [scored rows, values]: multinomial, or one-vs-rest for a multi-label column."""
    is_train = is_train & column.is_known
    train = pooled[is_train]
    scored = pooled[is_scored]
    labels = encode_multi_hot(column.targets[is_train], len(column.values))

    def predict_classes(targets: np.ndarray, class_count: int) -> np.ndarray:
        probabilities = np.zeros((len(scored), class_count))
        classes = np.unique(targets)
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            model = LogisticRegression(alpha=penalty, max_iter=300)
            probabilities[:, classes] = model.fit(train, targets).predict_proba(scored) if len(classes) > 1 else 1
        return probabilities

    if column.is_multi_label:
        return np.stack([predict_classes(targets.astype(int), 2)[:, 1] for targets in labels.T], 1)
    return predict_classes(labels.argmax(1), len(column.values))


def search_penalty(compute_loss: Callable[[float], float]) -> float:
    """Return the best of `PENALTIES`, weakening the penalty until the loss has not improved twice."""
    losses: list[float] = []
    for penalty in PENALTIES:
        losses.append(compute_loss(penalty))
        if np.argmin(losses) < len(losses) - 2 and losses[-1] > min(losses):
            break
    return PENALTIES[np.argmin(losses)]
