"""Fitting the calibration and the thresholds of a head's tags on val."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ..artifacts.records import Calibration
from ..data.columns import Column
from ..data.schema import UNKNOWN, ColumnSchema
from ..evaluation.scoring import PairScores, ScoringPass, sample_rows
from ..heads.losses import compute_column_loss
from .calibration import calibrate_scores
from .measurement import compare_pairs, measure_tags, score_tag_candidates
from .metrics import compute_mean_score, encode_multi_hot
from .model import NoveltyModel, TagModel, get_pair_schemas
from .precision import UNREACHABLE, SamplingGroups, compute_precision_bounds
from .selection import TagSelector, compute_cell_confidences
from .tagger import MIN_LOG_MARGINAL, Tagger

_MAX_IMAGE_COUNT = 10_000
_MAX_VALUE_SCORES = 1 << 23
_THRESHOLD_GRID = np.arange(0.2, 0.71, 0.05)


def fit_tag_model(
    val: ScoringPass,
    mask: np.ndarray | None,
    calibration: Calibration,
    novelty: NoveltyModel | None = None,
    is_small: bool = False,
) -> TagModel:
    """Fit on a sample of val in the open world.

    `calibration` is the run's, `novelty` is passed through, and `is_small` is that of `fit_thresholds`.
    """
    vocabulary = val.head.vocabulary
    schemas = vocabulary.columns if val.head.get_spec().trains_all_columns else get_pair_schemas(vocabulary.columns)
    rows, scores = score_tag_candidates(val, _sample_rows(val))
    columns = [column.select_rows(rows) for column in val.dataset.columns[: len(schemas)]]
    sampling_groups = SamplingGroups.create(val.dataset, rows, vocabulary.seen)

    allowed = None if mask is None else mask[scores.scorer.pairs]
    model = replace(
        TagModel.create_unfitted(schemas, calibration),
        column_calibration=calibrate_scores(scores, rows, allowed, balance=False),
        seen_count=len(vocabulary.seen),
        novelty=novelty,
    )
    tagger = Tagger(scores.scorer, model, mask)
    top_probabilities, top_indices, terms = _compute_terms(tagger, scores, rows)

    weights = np.stack(
        [
            _fit_weights(column_terms.cpu(), column.targets, schema.is_multi_label)
            for column_terms, column, schema in zip(terms, columns, schemas, strict=True)
        ]
    )
    probabilities = [values.numpy(force=True) for values in tagger.combine_terms(terms, terms[0].new_tensor(weights))]
    thresholds = [
        _fit_column_thresholds(schema, column, values, sampling_groups, is_small)
        for schema, column, values in zip(schemas, columns, probabilities, strict=True)
    ]
    model = replace(model, weights=weights, thresholds=thresholds)

    matches = compare_pairs(scores.scorer, top_indices, columns)
    known = np.flatnonzero(matches != UNKNOWN)
    pair_bounds = compute_precision_bounds(
        top_probabilities[known], matches[known] == 1, sampling_groups.select_rows(known)
    )
    tag_masks = TagSelector.from_model(model).select_tags(probabilities)
    bounds = []
    cell_bounds = []
    for schema, column, values, tags in zip(schemas, columns, probabilities, tag_masks, strict=True):
        bounds.append(_compute_tag_bounds(column, values, tags, sampling_groups))
        is_multi_label = schema.is_multi_label or column.is_multi_label
        cell_bounds.append(
            _compute_cell_bounds(column, values, tags, sampling_groups) if is_multi_label else bounds[-1]
        )
    return replace(model, bounds=[*bounds, pair_bounds], cell_bounds=cell_bounds)


def compute_tag_objective(val: ScoringPass) -> float:
    """Return the mean column score on val of the tags that the head's current weights would deliver."""
    model = fit_tag_model(val, None, Calibration())
    return compute_mean_score(measure_tags(val, _sample_rows(val), val.dataset.columns, model, None).metrics)


def _sample_rows(val: ScoringPass) -> np.ndarray:
    value_count = sum(len(column.values) for column in val.dataset.columns)
    return sample_rows(val.rows, min(_MAX_IMAGE_COUNT, _MAX_VALUE_SCORES // value_count))


def _compute_terms(tagger: Tagger, scores: PairScores, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, list[Tensor]]:
    """Return the probability and the index of each row's top pair, and each column's `Tagger.compute_terms`."""
    top_pairs = []
    block_terms = []
    for block in scores.split_rows(rows):
        pair_scores = scores.load_scores(block)
        top_pairs.append(tagger.compute_pair_probabilities(pair_scores).max(1))
        block_terms.append(tagger.compute_terms(pair_scores, scores.scoring_pass.load_column_logits(block)))
    top_probabilities = torch.cat([top.values for top in top_pairs]).numpy(force=True)
    top_indices = torch.cat([top.indices for top in top_pairs]).numpy(force=True)
    return top_probabilities, top_indices, [torch.cat(parts) for parts in zip(*block_terms, strict=True)]


def _fit_column_thresholds(
    schema: ColumnSchema, column: Column, probabilities: np.ndarray, sampling_groups: SamplingGroups, is_small: bool
) -> np.ndarray:
    if not schema.is_multi_label:
        return np.full(len(schema.values), UNREACHABLE)
    is_known = column.is_known
    truth = encode_multi_hot(column.targets[is_known], len(column.values))
    return fit_thresholds(probabilities[is_known], truth, sampling_groups.clusters[is_known], is_small)


def _compute_tag_bounds(
    column: Column, probabilities: np.ndarray, tags: np.ndarray, sampling_groups: SamplingGroups
) -> np.ndarray:
    truth = encode_multi_hot(column.targets, len(column.values))
    rows, indices = np.nonzero(tags & column.is_known[:, None])
    return compute_precision_bounds(
        probabilities[rows, indices], truth[rows, indices], sampling_groups.select_rows(rows)
    )


def _compute_cell_bounds(
    column: Column, probabilities: np.ndarray, tags: np.ndarray, sampling_groups: SamplingGroups
) -> np.ndarray:
    rows = np.flatnonzero(column.is_known)
    is_correct = (tags == encode_multi_hot(column.targets, len(column.values))).all(1)
    confidences = compute_cell_confidences(probabilities, tags, is_multi_label=True)
    return compute_precision_bounds(confidences[rows], is_correct[rows], sampling_groups.select_rows(rows))


@torch.enable_grad()
def _fit_weights(terms: Tensor, targets: np.ndarray, is_multi_label: bool) -> np.ndarray:
    """Minimise the log loss of `terms` @ weights, which is convex, with a unit Gaussian prior around (1, 0)."""
    from scipy.optimize import minimize

    labels = torch.from_numpy(targets).long()
    prior = np.array([1.0, 0.0])
    # No weights can explain a label that is in no candidate pair.
    is_usable = (labels[:, 0] != UNKNOWN) & (terms[..., 0].gather(1, labels.clamp(min=0))[:, 0] > MIN_LOG_MARGINAL)
    if not is_usable.any():
        return prior
    terms = terms[is_usable].double()
    labels = labels[is_usable]

    def compute_loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
        tensor = torch.tensor(weights, requires_grad=True)
        loss = len(labels) * compute_column_loss((terms @ tensor)[:, None], labels, is_multi_label)
        gradient = torch.autograd.grad(loss, tensor)[0].numpy()
        return loss.item() + np.square(weights - prior).sum() / 2, gradient + weights - prior

    bounds = [(0.05, None), (None if is_multi_label else 0, None)]
    return np.asarray(minimize(compute_loss, prior, jac=True, bounds=bounds, tol=1e-7).x)


def fit_thresholds(
    probabilities: np.ndarray, truth: np.ndarray, clusters: np.ndarray, is_small: bool = False
) -> np.ndarray:
    """Return each value's threshold in a multi-label column.

    A common threshold maximises F1 plus exact-set accuracy. Each value's is shifted from it by one Newton step on
    that value's intercept, shrunk by the step's variance over `clusters`, so that a rare value is not overfitted.
    If the sample `is_small`, the common threshold is the highest that it cannot distinguish from the best.
    """
    from scipy.special import expit, logit

    residuals = np.zeros((clusters.max(initial=0) + 1, truth.shape[1]))
    np.add.at(residuals, clusters, truth - probabilities)
    gradients = residuals.sum(0)
    variances = np.square(residuals).sum(0)
    shrinkage = np.maximum(0, 1 - variances / np.maximum(np.square(gradients), 1e-12))
    offsets = (shrinkage * gradients / ((probabilities * (1 - probabilities)).sum(0) + 4)).clip(-2, 2)
    is_top = probabilities.argmax(1)[:, None] == np.arange(truth.shape[1])

    def compute_score(thresholds: np.ndarray) -> float:
        tags = is_top | (probabilities >= thresholds)
        return float(2 * (tags & truth).sum() / (tags.sum() + truth.sum()) + (tags == truth).all(1).mean())

    grid = sorted(_THRESHOLD_GRID, key=lambda threshold: abs(threshold - 0.5))  # The first one wins a tie.
    options = [expit(logit(threshold) - offsets) for threshold in grid]
    if not len(truth):
        return np.asarray(options[0])
    best = max(options, key=compute_score)

    def is_indistinguishable(thresholds: np.ndarray) -> bool:
        """Each of the score's two terms has a standard error of about √(changed cells) / cells."""
        is_changed = ~is_top & ((probabilities >= thresholds) != (probabilities >= best))
        standard_error = 2 * np.sqrt(is_changed.any(1).sum()) / len(truth)
        return bool(compute_score(thresholds) >= compute_score(best) - standard_error)

    return np.asarray(max(filter(is_indistinguishable, options), key=np.sum) if is_small else best)
