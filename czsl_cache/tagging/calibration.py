"""Fitting the bias and the temperature that turn scores into probabilities, on val."""

import numpy as np
import torch

from ..artifacts.records import Calibration
from ..data.dataset import UNSPLIT, VAL
from ..evaluation.scoring import FeatureLoader, PairScorer, create_scorer, get_block_size, sample_rows, split_rows
from ..heads import Head

_IMAGE_COUNT = 2000
_NEGATIVE_COUNT = 128
_SHORTLIST_IMAGE_COUNT = 400
_SHORTLIST_WORD_COUNT = 3


def shortlist_pairs(head: Head, pairs: np.ndarray, rows: np.ndarray, load_features: FeatureLoader) -> np.ndarray:
    """Return `pairs`, and each row's top attributes among them combined with its top objects."""
    vocabulary = head.vocabulary
    scorer = create_scorer(head, pairs)
    indices = head.words_of(pairs)
    parts = [pairs]
    for block in split_rows(rows, get_block_size(len(pairs))):
        scores = scorer(load_features(block))
        attrs, objs = (
            scores.new_full((len(block), len(names)), -torch.inf)
            .scatter_reduce_(1, words.expand_as(scores), scores, "amax")
            .topk(min(_SHORTLIST_WORD_COUNT, len(names)))
            .indices.numpy(force=True)
            for names, words in zip((vocabulary.attrs, vocabulary.objs), indices, strict=True)
        )
        parts.append(vocabulary.encoding.encode(attrs[:, :, None], objs[:, None]).ravel())
    return np.unique(np.concatenate(parts))


def shortlist_open_world(closed: PairScorer) -> PairScorer:
    """Return a substitute for an open world that is too large to calibrate on: a sample of val, and its shortlist."""
    head = closed.head
    dataset = closed.dataset
    rows = sample_rows(closed.dataset.get_rows(VAL), _SHORTLIST_IMAGE_COUNT)
    pairs = shortlist_pairs(head, closed.pairs, rows, closed.load_features)
    sample = dataset.with_split(np.where(np.isin(np.arange(len(dataset)), rows), VAL, UNSPLIT))
    return PairScorer.create(head, sample, closed.load_features, pairs)


def calibrate_scores(
    scorer: PairScorer, allowed: np.ndarray | None, rows: np.ndarray | None = None, balance: bool = True
) -> Calibration:
    """Fit on an evenly spaced sample of `rows`, by default val, against each one's top seen and unseen negatives."""
    dataset = scorer.dataset
    device = scorer.head.context.device
    allowed = np.ones_like(scorer.seen) if allowed is None else allowed
    rows = dataset.get_rows(VAL) if rows is None else rows
    rows = sample_rows(rows[np.isin(dataset.pair[rows], scorer.pairs[allowed])], _IMAGE_COUNT)
    if not len(rows):
        return Calibration()
    targets = np.searchsorted(scorer.pairs, dataset.pair[rows])
    groups = [torch.from_numpy(np.flatnonzero(mask & allowed)).to(device) for mask in (scorer.seen, ~scorer.seen)]
    counts = [min(_NEGATIVE_COUNT, len(group)) for group in groups]
    parts = []
    start = 0
    for block in scorer.score_blocks(rows):
        column = torch.from_numpy(targets[start : start + len(block), None]).to(device)
        negative_scores = block.scatter(1, column, -torch.inf)
        tops = (negative_scores[:, group].topk(count).values for group, count in zip(groups, counts, strict=True))
        parts.append(torch.cat([block.gather(1, column), *tops], dim=1).cpu().numpy())
        start += len(block)
    unseen = np.column_stack([~scorer.seen[targets], np.tile(np.repeat([False, True], counts), (len(rows), 1))])
    return fit_calibration(np.concatenate(parts).astype(np.float64), unseen, balance)


def fit_calibration(scores: np.ndarray, unseen: np.ndarray, balance: bool = True) -> Calibration:
    """Minimise the log loss of column 0, with seen and unseen images given equal totals of weight if `balance`.

    The loss is convex in (1 / temperature, bias / temperature). A prior worth one image keeps both finite
    where val is tiny or perfect. The bias stays 0 without seen images and, if `balance`, without unseen ones.
    """
    from scipy.optimize import minimize

    has_target = np.isfinite(scores[:, 0])
    scores = scores[has_target]
    unseen = unseen[has_target]
    counts = np.bincount(unseen[:, 0], minlength=2)
    weights = len(scores) / np.count_nonzero(counts) / counts[unseen[:, 0].astype(int)]
    weights, has_bias = (weights, counts.all()) if balance else (np.ones_like(weights), counts[0] > 0)
    is_finite = np.isfinite(scores)
    prior = np.array([1.0, 0.0])
    terms = np.stack([np.where(is_finite, scores - scores[:, :1], 0), (1.0 * unseen - unseen[:, :1]) * has_bias])

    def compute_loss(theta: np.ndarray) -> tuple[float, np.ndarray]:
        logits = np.where(is_finite, np.tensordot(theta, terms, 1), -np.inf)
        maxima = logits.max(1)
        exponentials = np.exp(logits - maxima[:, None])
        totals = exponentials.sum(1)
        loss = weights @ (maxima + np.log(totals)) + ((theta - prior) ** 2).sum() / 2
        return loss, (terms * exponentials).sum(2) @ (weights / totals) + theta - prior

    theta = minimize(compute_loss, prior, jac=True, bounds=[(1e-3, None), (None, None)], tol=1e-10).x
    return Calibration(float(theta[1] / theta[0]), float(1 / theta[0]))
