"""Everything that follows training: fitting on val, and measuring each split, from one pass over it."""

from typing import NamedTuple

import numpy as np
import torch

from ..artifacts.records import Calibration, FeasibilityResult
from ..data.dataset import SPLITS, VAL, Dataset
from ..data.feasibility import FeasibilityTable
from ..data.schema import OPEN_WORLD_LIMIT
from ..evaluation.feasibility import choose_threshold
from ..evaluation.scoring import FeatureLoader, PairScores, ScoringPass, sample_rows
from ..evaluation.shortlist import score_shortlist
from ..heads import Head
from ..metrics.outcomes import Outcomes
from .calibration import calibrate_scores
from .fitting import fit_tag_model
from .measurement import TagMeasurement, measure_tags
from .model import NoveltyModel, TagModel

_SHORTLIST_IMAGE_COUNT = 400


class PairFit(NamedTuple):
    mask: np.ndarray | None
    """The feasible pairs of the open world."""
    calibration: Calibration
    feasibility: FeasibilityResult | None


class Assessment(NamedTuple):
    mask: np.ndarray | None
    feasibility: FeasibilityResult | None
    tag_model: TagModel
    outcomes: dict[tuple[str, str], Outcomes]
    """By (split, world)."""
    tags: dict[str, TagMeasurement]
    """By split."""


def assess_head(
    head: Head,
    dataset: Dataset,
    splits: list[int],
    load_features: FeatureLoader,
    novelty: NoveltyModel | None,
    table: FeasibilityTable | None = None,
    out_of_fold: ScoringPass | None = None,
) -> Assessment:
    """Fit the mask on val and the tag model on `out_of_fold` or else val. Measure `splits`, which include val."""
    encode_open_world(head)
    if VAL not in dataset.split:
        return Assessment(None, None, TagModel.create_uncalibrated(head.vocabulary.columns), {}, {})
    closed_worlds = {
        split: ScoringPass.run(head, dataset, split, load_features).score_closed_world() for split in splits
    }
    mask, calibration, feasibility = fit_pairs(closed_worlds[VAL], table)
    fitted_pass = out_of_fold or closed_worlds[VAL].scoring_pass
    tag_model = fit_tag_model(fitted_pass, mask, calibration, novelty, is_small=out_of_fold is not None)

    k = head.settings.metric_topk
    outcomes = {}
    tags = {}
    for split, closed_world in closed_worlds.items():
        scoring_pass = closed_world.scoring_pass
        has_pair_rows = dataset.has_pairs and len(scoring_pass.pair_rows) > 0
        if has_pair_rows:
            outcomes[SPLITS[split], "closed"] = closed_world.compute_outcomes(k=k)
        if has_pair_rows and dataset.pair_count <= OPEN_WORLD_LIMIT:
            outcomes[SPLITS[split], "open"] = scoring_pass.score_open_world().compute_outcomes(mask, k)
        tags[SPLITS[split]] = measure_tags(scoring_pass, scoring_pass.rows, dataset.columns, tag_model, mask)
    return Assessment(mask, feasibility, tag_model, outcomes, tags)


@torch.no_grad()
def encode_open_world(head: Head) -> None:
    """Give a head whose weights are final the text features of all pairs, unless they are too many."""
    if head.vocabulary.size <= OPEN_WORLD_LIMIT:
        head.pair_features = head.eval().encode_pairs(head.vocabulary.candidates())


def fit_pairs(closed_world: PairScores, table: FeasibilityTable | None) -> PairFit:
    """Fit the feasibility mask, if the head's settings ask for it, and the pairs' calibration in the open world."""
    val = closed_world.scoring_pass
    uses_mask = val.head.settings.feasibility and val.dataset.has_pairs
    rows = val.pair_rows
    if uses_mask or val.head.vocabulary.size <= OPEN_WORLD_LIMIT:
        open_world = val.score_open_world()
    else:
        rows = sample_rows(rows, _SHORTLIST_IMAGE_COUNT)
        open_world = score_shortlist(closed_world, rows)
    mask, feasibility = choose_threshold(open_world, table) if uses_mask else (None, None)
    return PairFit(mask, calibrate_scores(open_world, rows, mask, balance=True), feasibility)
