"""Fitting the bias and the temperature that turn scores into probabilities, on val."""

import numpy as np
import torch

from ..artifacts.records import Calibration
from ..evaluation.scoring import PairScores, sample_rows

_IMAGE_COUNT = 2000
_NEGATIVE_COUNT = 128


def calibrate_scores(scores: PairScores, rows: np.ndarray, allowed: np.ndarray | None, balance: bool) -> Calibration:
    """Fit on an evenly spaced sample of `rows`, against each one's top seen and unseen `allowed` negatives."""
    scorer = scores.scorer
    device = scorer.head.context.device
    row_pairs = scores.scoring_pass.dataset.pair
    if allowed is None:
        allowed = np.ones_like(scorer.seen)
    rows = sample_rows(rows[np.isin(row_pairs[rows], scorer.pairs[allowed])], _IMAGE_COUNT)
    if not len(rows):
        return Calibration()

    strata = [torch.from_numpy(np.flatnonzero(mask & allowed)).to(device) for mask in (scorer.seen, ~scorer.seen)]
    counts = [min(_NEGATIVE_COUNT, len(stratum)) for stratum in strata]
    blocks = []
    for block_rows in scores.split_rows(rows):
        block = scores.load_scores(block_rows)
        targets = torch.from_numpy(np.searchsorted(scorer.pairs, row_pairs[block_rows])[:, None]).to(device)
        negative_scores = block.scatter(1, targets, -torch.inf)
        parts = [block.gather(1, targets)]
        for stratum, count in zip(strata, counts, strict=True):
            parts.append(negative_scores[:, stratum].topk(count).values)
        blocks.append(torch.cat(parts, dim=1).cpu().numpy())

    is_unseen_target = ~scorer.seen[np.searchsorted(scorer.pairs, row_pairs[rows])]
    is_unseen_negative = np.tile(np.repeat([False, True], counts), (len(rows), 1))
    unseen = np.column_stack([is_unseen_target, is_unseen_negative])
    return fit_calibration(np.concatenate(blocks).astype(np.float64), unseen, balance)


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
    if balance:
        weights = len(scores) / np.count_nonzero(counts) / counts[unseen[:, 0].astype(int)]
        has_bias = counts.all()
    else:
        weights = np.ones(len(scores))
        has_bias = counts[0] > 0

    # The logits, relative to the target's, are linear in the two parameters with these coefficients.
    is_finite = np.isfinite(scores)
    score_terms = np.where(is_finite, scores - scores[:, :1], 0)
    bias_terms = unseen.astype(float) - unseen[:, :1] if has_bias else np.zeros_like(scores)
    terms = np.stack([score_terms, bias_terms])
    prior = np.array([1.0, 0.0])

    def compute_loss(theta: np.ndarray) -> tuple[float, np.ndarray]:
        logits = np.where(is_finite, np.tensordot(theta, terms, 1), -np.inf)
        maxima = logits.max(1)
        exponentials = np.exp(logits - maxima[:, None])
        totals = exponentials.sum(1)
        loss = weights @ (maxima + np.log(totals)) + ((theta - prior) ** 2).sum() / 2
        return loss, (terms * exponentials).sum(2) @ (weights / totals) + theta - prior

    theta = minimize(compute_loss, prior, jac=True, bounds=[(1e-3, None), (None, None)], tol=1e-10).x
    return Calibration(float(theta[1] / theta[0]), float(1 / theta[0]))
