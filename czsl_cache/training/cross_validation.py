"""Out-of-fold outputs of train and val, on which a small catalogue's calibration and thresholds are fitted."""

from dataclasses import replace

import numpy as np
import torch

from ..cache.cached_dataset import CachedDataset
from ..cache.signatures import find_group_ids
from ..data.dataset import TRAIN, UNSPLIT, VAL, Dataset
from ..data.splits.groups import assign_folds
from ..evaluation.scoring import MAX_BLOCK_SIZE, ScoringPass, create_feature_loader, split_rows
from ..heads import Features, Head
from ..runtime.logging import logger
from .loop import refit_model
from .models import create_model
from .small_catalogues import is_small_catalogue

FOLD_COUNT = 3


def _create_folds(cached: CachedDataset) -> list[Dataset]:
    """Return splits of train and val whose val splits together have each row once, except the chosen rows' groups."""
    dataset = cached.dataset
    rows = np.flatnonzero(np.isin(dataset.split, (TRAIN, VAL)))
    group_ids = find_group_ids(cached.cache_directory, dataset.select_rows(rows), cached.keys[rows])
    is_random = ~np.isin(group_ids, group_ids[dataset.chosen_mask[rows]])
    _, random_ids = np.unique(group_ids[is_random], return_inverse=True)
    random_rows = rows[is_random]
    fold_indices = assign_folds(random_ids, cached.keys[random_rows], FOLD_COUNT)

    folds = []
    for index in np.unique(fold_indices):
        split = np.full_like(dataset.split, UNSPLIT)
        split[rows] = TRAIN
        split[random_rows[fold_indices == index]] = VAL
        folds.append(dataset.with_split(split))
    return folds


def run_folds(head: Head, cached: CachedDataset, seed: int, epoch_count: int) -> ScoringPass | None:
    """Return a pass of `head` in which each row has the outputs of a head that was trained without its group.

    Return None if val suffices, or if the head's scorer needs more than the outputs of `precompute`.
    """
    dataset = cached.dataset
    if not is_small_catalogue(head, dataset):
        return None
    load_features = create_feature_loader(cached, head)
    val = ScoringPass.run(head, dataset, VAL, load_features)
    folds = _create_folds(cached)
    vocabulary = dataset.vocabulary
    can_train = all(len(fold.vocabulary.seen) for fold in folds)
    has_all_columns = all(fold.vocabulary.unlabelled_columns == vocabulary.unlabelled_columns for fold in folds)
    if val.needs_weights or len(folds) < FOLD_COUNT or not (can_train and has_all_columns):
        return None

    split = np.full_like(dataset.split, UNSPLIT)
    for fold in folds:
        split[fold.split == VAL] = VAL
    logger.info(f"Val is small, so the thresholds are fitted on {np.sum(split == VAL):,} images in {FOLD_COUNT} folds")

    row_blocks = []
    output_blocks: list[Features] = []
    for fold in folds:
        model = create_model(type(head), head.settings, cached, fold, seed)
        refit_model(model, fold, seed, epoch_count)
        for rows in split_rows(fold.get_all_rows(VAL), MAX_BLOCK_SIZE):
            row_blocks.append(rows)
            with torch.no_grad():
                output_blocks.append(model.head.eval().precompute(load_features(rows)) or {})

    indices = np.zeros(len(dataset), int)
    indices[np.concatenate(row_blocks)] = np.arange(sum(map(len, row_blocks)))
    outputs = {name: torch.cat([block[name] for block in output_blocks]) for name in output_blocks[0]}
    return replace(
        val,
        dataset=dataset.with_split(split),
        load_outputs=lambda rows: {name: values[indices[rows]] for name, values in outputs.items()},
    )
