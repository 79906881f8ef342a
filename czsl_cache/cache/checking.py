"""Check a data set's labels, split and images against the cache."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from ..data.check import DatasetCheck, check_dataset
from ..data.dataset import UNSPLIT
from ..data.splits.generation import complete_split
from ..data.splits.leaks import exclude_leaks, find_leaks
from ..directories import Folders
from .labelled import adopt_labelled_split, load_indexed_dataset
from .signatures import find_relations


def check_data(data: str | Path, folders: Folders) -> DatasetCheck:
    """Return the summary and the problems of the data set with the name or path `data`."""
    dataset, image_index = load_indexed_dataset(data, folders)
    given = dataset.select_rows(dataset.is_labelled)
    relations = find_relations(folders.cache, given, image_index.keys[dataset.is_labelled])
    labelled = complete_split(exclude_leaks(given, find_leaks(given, relations)), relations.compute_group_ids())

    # A leaked row is reported in the split that the table gives it.
    labelled = replace(labelled, split=np.where(labelled.split == UNSPLIT, given.split, labelled.split))
    if len(given) < len(dataset):
        relations = find_relations(folders.cache, dataset, image_index.keys)
    dataset = adopt_labelled_split(dataset, labelled)
    return check_dataset(dataset, image_index.paths, image_index.keys, image_index.skipped, relations)
