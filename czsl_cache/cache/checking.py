"""Check a data set's labels, split and images against the cache."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from ..data.check import DatasetCheck, check_dataset
from ..data.dataset import UNSPLIT
from ..data.splits.generation import complete_split
from ..data.splits.leaks import exclude_leaks, find_leaks
from ..directories import Folders
from .labelled import load_indexed_dataset
from .signatures import find_relations


def check_data(data: str | Path, folders: Folders) -> DatasetCheck:
    """Return the summary and the problems of the data set with the name or path `data`."""
    given, image_index = load_indexed_dataset(data, folders)
    relations = find_relations(folders.cache, given, image_index.keys)
    dataset = complete_split(exclude_leaks(given, find_leaks(given, relations)), relations.compute_group_ids())

    # A leaked row is reported in the split that the table gives it.
    dataset = replace(dataset, split=np.where(dataset.split == UNSPLIT, given.split, dataset.split))
    return check_dataset(dataset, image_index.paths, image_index.keys, image_index.skipped, relations)
