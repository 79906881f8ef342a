"""The open world's feasibility filter (after Mancini et al., 2021), as a mask."""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from ..artifacts.records import FeasibilityResult
from ..data.feasibility import FeasibilityTable
from ..heads import Head
from ..metrics.outcomes import OutcomeCollector
from ..metrics.protocol import get_objective
from .scoring import PairScores, compute_head_metrics

THRESHOLD_COUNT = 10


class FeasibilityFit(NamedTuple):
    mask: np.ndarray
    """The feasible pairs."""
    result: FeasibilityResult


@torch.no_grad()
def compute_feasibility(head: Head) -> np.ndarray:
    """Return each pair's mean of two cosines: its object's to the closest seen with its attribute, and the converse.

    Seen pairs get +∞, so that no threshold removes them.
    """
    attr_features, obj_features = head.eval().word_features()
    attrs = F.normalize(attr_features.float(), dim=1).cpu().numpy()
    objs = F.normalize(obj_features.float(), dim=1).cpu().numpy()
    vocabulary = head.vocabulary
    seen = np.zeros((len(attrs), len(objs)), bool)
    seen[vocabulary.encoding.decode(vocabulary.seen)] = True

    def get_max_cosines(cosines: np.ndarray, masks: np.ndarray) -> np.ndarray:
        return np.stack([cosines[mask].max(0, initial=-1.0) for mask in masks])

    means = (get_max_cosines(objs @ objs.T, seen) + get_max_cosines(attrs @ attrs.T, seen.T).T) / 2
    return np.where(seen, np.inf, means)[vocabulary.encoding.decode(vocabulary.candidates())]


def choose_threshold(open_world: PairScores, table: FeasibilityTable | None) -> FeasibilityFit:
    """Return the threshold that scores best, among those that keep 100%, 90% … 10% of the unseen pairs.

    The pairs' feasibility is that of `table`, or else of `compute_feasibility`. If it has only a few distinct values,
    each is tried.
    """
    scorer = open_world.scorer
    feasibility = table.get_scores(scorer.head.vocabulary) if table else compute_feasibility(scorer.head)
    if scorer.seen.all():
        return FeasibilityFit(scorer.seen, FeasibilityResult(threshold=None, kept=100.0))
    unseen_values = feasibility[~scorer.seen]
    thresholds = np.unique(unseen_values)
    if len(thresholds) > THRESHOLD_COUNT:
        thresholds = np.quantile(unseen_values, np.arange(THRESHOLD_COUNT) / THRESHOLD_COUNT)
    masks = [feasibility >= threshold for threshold in thresholds]

    rows = open_world.scoring_pass.pair_rows
    collectors = [OutcomeCollector(scorer.pairs, scorer.seen, mask, scorer.head.settings.metric_topk) for mask in masks]
    for block in open_world.iterate_scores(rows):
        for collector in collectors:
            collector.add(block)

    truth = open_world.scoring_pass.dataset.pair[rows]
    metrics = [compute_head_metrics(scorer.head, collector.get_outcomes(truth)) for collector in collectors]
    best = int(np.argmax([get_objective(values) for values in metrics]))
    kept = 100 * float(masks[best][~scorer.seen].mean())
    return FeasibilityFit(masks[best], FeasibilityResult(threshold=float(thresholds[best]), kept=kept))
