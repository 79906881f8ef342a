"""Fitting the calibration and the thresholds of a head's tags on val."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ..artifacts.records import Calibration
from ..data.dataset import VAL, Dataset
from ..data.schema import UNKNOWN
from ..evaluation.scoring import FeatureLoader, PairScorer, get_block_size, precompute_outputs, sample_rows, split_rows
from ..heads import Head
from ..heads.best import compute_column_loss
from .calibration import calibrate_scores
from .measurement import assess_tags, compare_pairs, select_candidates
from .metrics import compute_mean_score, encode_multi_hot
from .model import NoveltyModel, TagModel
from .precision import UNREACHABLE, SamplingUnits, compute_precision_bounds
from .selection import TagSelector
from .tagger import MIN_LOG_MARGINAL, TagScorer

_MAX_IMAGE_COUNT = 10_000
_MAX_VALUE_SCORES = 1 << 23
_THRESHOLD_GRID = np.arange(0.2, 0.71, 0.05)


def _sample_val(dataset: Dataset) -> np.ndarray:
    value_count = sum(len(column.values) for column in dataset.columns)
    return sample_rows(dataset.get_all_rows(VAL), min(_MAX_IMAGE_COUNT, _MAX_VALUE_SCORES // value_count))


def fit_tag_model(
    head: Head,
    dataset: Dataset,
    load_features: FeatureLoader,
    mask: np.ndarray | None,
    calibration: Calibration,
    novelty: NoveltyModel | None = None,
) -> TagModel:
    """Fit on a sample of val in the open world. `calibration` is the run's, and `novelty` is passed through."""
    rows = _sample_val(dataset)
    if head.trains_all_columns:
        schemas = head.vocabulary.columns
        load_features = precompute_outputs(head, rows, load_features) or load_features
    else:
        schemas = tuple(replace(schema, is_multi_label=False) for schema in head.vocabulary.columns[:2])
    rows, candidates = select_candidates(head, rows, load_features)
    pair_scorer = PairScorer.create(head, dataset, load_features, candidates)
    column_calibration = calibrate_scores(pair_scorer, None if mask is None else mask[candidates], rows, balance=False)
    model = replace(TagModel.create_unfitted(schemas, calibration), column_calibration=column_calibration)

    scorer = TagScorer(head, model, candidates, mask)
    blocks = []
    for block in split_rows(rows, get_block_size(len(candidates))):
        pairs, block_terms = scorer.compute_terms(load_features(block))
        blocks.append([*pairs.max(1), *block_terms])
    top_probabilities, top_indices, *terms = map(torch.cat, zip(*blocks, strict=True))
    columns = [column.select_rows(rows) for column in dataset.columns]
    units = _get_sampling_units(dataset, rows)
    weights = np.stack(
        [_fit_weights(terms[i].cpu(), columns[i].targets, s.is_multi_label) for i, s in enumerate(schemas)]
    )
    probabilities = [x.numpy(force=True) for x in scorer.combine_terms(terms, terms[0].new_tensor(weights))]

    truths = [encode_multi_hot(column.targets, len(column.values)) for column in columns]
    thresholds = []
    for schema, values, truth in zip(schemas, probabilities, truths, strict=False):
        if schema.is_multi_label:
            is_known = truth.any(1)
            thresholds.append(fit_thresholds(values[is_known], truth[is_known], units.clusters[is_known]))
        else:
            thresholds.append(np.full(len(schema.values), UNREACHABLE))
    model = replace(
        model, weights=weights, thresholds=thresholds, seen_count=len(head.vocabulary.seen), novelty=novelty
    )

    bounds = []
    for index, tags in enumerate(TagSelector.from_model(model).select_tags(probabilities)):
        cells = np.nonzero(tags & columns[index].is_known[:, None])
        bounds.append(
            compute_precision_bounds(probabilities[index][cells], truths[index][cells], units.select_rows(cells[0]))
        )
    matches = compare_pairs(scorer, top_indices.numpy(force=True), columns)
    known = np.flatnonzero(matches != UNKNOWN)
    pair_bounds = compute_precision_bounds(
        top_probabilities.numpy(force=True)[known], matches[known] == 1, units.select_rows(known)
    )
    return replace(model, bounds=[*bounds, pair_bounds])


def compute_tag_objective(head: Head, dataset: Dataset, load_features: FeatureLoader) -> float:
    """Return the mean column score on val of the tags that the head's current weights would deliver."""
    model = fit_tag_model(head, dataset, load_features, None, Calibration())
    return compute_mean_score(
        assess_tags(head, model, None, dataset.columns, _sample_val(dataset), load_features).metrics
    )


def _get_sampling_units(dataset: Dataset, rows: np.ndarray) -> SamplingUnits:
    groups = np.arange(len(rows))
    pairs = dataset.pair[rows]
    if dataset.groups is not None:
        names = dataset.groups[rows]
        groups = np.where(names == "", groups, len(rows) + np.unique(names, return_inverse=True)[1])
    is_unseen = (pairs != UNKNOWN) & ~np.isin(pairs, dataset.vocabulary.seen)
    return SamplingUnits(groups, np.unique(np.where(is_unseen, -1 - pairs, groups), return_inverse=True)[1])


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


def fit_thresholds(probabilities: np.ndarray, truth: np.ndarray, clusters: np.ndarray) -> np.ndarray:
    """Return each value's threshold in a multi-label column.

    A common threshold maximises F1 plus exact-set accuracy. Each value's is shifted from it by one Newton step on
    that value's intercept, shrunk by the step's variance over `clusters`, so that a rare value is not overfitted.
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
    return np.asarray(max(options, key=compute_score) if len(truth) else options[0])
