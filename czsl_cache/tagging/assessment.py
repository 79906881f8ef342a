"""Fitting the feasibility mask and the calibration on val, and scoring a trained head's splits."""

from typing import NamedTuple

import numpy as np
import torch

from ..artifacts.records import Calibration
from ..data.dataset import SPLITS, TEST, VAL, Dataset
from ..data.schema import OPEN_WORLD_LIMIT
from ..evaluation.feasibility import choose_mask
from ..evaluation.scoring import FeatureLoader, PairScorer
from ..heads import Head
from ..metrics.outcomes import Outcomes
from .calibration import calibrate_scores, shortlist_open_world


class Assessment(NamedTuple):
    mask: np.ndarray | None
    """The feasible pairs of the open world."""
    calibration: Calibration
    outcomes: dict[tuple[str, str], Outcomes]
    """By (split, world)."""


def assess_head(head: Head, dataset: Dataset, load_features: FeatureLoader, test: bool) -> Assessment:
    """Fit the mask and the calibration on val, then score val and, with `test`, test."""

    def create_pair_scorer(split: int, world: str) -> PairScorer:
        return PairScorer.create(head, dataset, load_features, dataset.get_candidates(split, world))

    closed = {split: create_pair_scorer(split, "closed") for split in ((VAL, TEST) if test else (VAL,))}
    is_small = dataset.size <= OPEN_WORLD_LIMIT
    use_mask = head.settings.feasibility
    if is_small:  # The run stores them.
        with torch.no_grad():
            head.pair_features = head.encode_pairs(dataset.vocabulary.candidates())
    open_world = create_pair_scorer(VAL, "open") if is_small or use_mask else shortlist_open_world(closed[VAL])
    mask = choose_mask(open_world) if use_mask else None
    outcomes = {}
    for split, scorer in closed.items():
        outcomes[SPLITS[split], "closed"] = scorer.compute_outcomes(split)
        if is_small:
            outcomes[SPLITS[split], "open"] = open_world.compute_outcomes(split, mask)
    return Assessment(mask, calibrate_scores(open_world, mask), outcomes)
