"""Recognising a catalogue whose val is too small to select an epoch or a threshold alone."""

from ..data.dataset import TRAIN, VAL, Dataset
from ..data.splits.generation import has_unseen_pairs
from ..heads import Head
from ..settings import TrainSettings

MAX_VAL_COUNT = 500
MAX_TRAIN_COUNT = 3000
"""A larger val supports the thresholds alone, and a larger train makes folds slow."""


def is_small_catalogue(head: Head, dataset: Dataset) -> bool:
    """Return whether `dataset` is small and split at random, and `head` learns all its columns from the cache."""
    settings = head.settings
    has_own_weights = isinstance(settings, TrainSettings) and (settings.trains_backbone or bool(settings.start_from))
    if has_own_weights or not head.get_spec().trains_all_columns or dataset.split_policy != "random":
        return False
    is_small = (
        0 < len(dataset.get_all_rows(VAL)) <= MAX_VAL_COUNT and len(dataset.get_all_rows(TRAIN)) <= MAX_TRAIN_COUNT
    )
    # Folds hold out no pair, so they do not resemble a val that does.
    holds_out_pairs = dataset.split_origin != "random" and has_unseen_pairs(dataset, [VAL])
    return is_small and not holds_out_pairs
