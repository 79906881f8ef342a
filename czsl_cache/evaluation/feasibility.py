"""The open world's feasibility filter (after Mancini et al., 2021), as a mask."""

import numpy as np
import torch
import torch.nn.functional as F

from ..heads import Head
from ..metrics.outcomes import OutcomeCollector
from ..metrics.protocol import get_objective
from .scoring import PairScores, compute_head_metrics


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


def choose_mask(open_world: PairScores) -> np.ndarray:
    """Return the mask over all pairs that scores best, among those that keep 100%, 90% … 10% of the unseen."""
    scorer = open_world.scorer
    feasibility = compute_feasibility(scorer.head)
    if scorer.seen.all():
        return scorer.seen
    masks = [feasibility >= threshold for threshold in np.quantile(feasibility[~scorer.seen], np.arange(10) / 10)]

    rows = open_world.scoring_pass.pair_rows
    collectors = [OutcomeCollector(scorer.pairs, scorer.seen, mask) for mask in masks]
    for block in open_world.iterate_scores(rows):
        for collector in collectors:
            collector.add(block)

    truth = open_world.scoring_pass.dataset.pair[rows]
    metrics = [compute_head_metrics(scorer.head, collector.get_outcomes(truth)) for collector in collectors]
    return masks[int(np.argmax([get_objective(values) for values in metrics]))]
