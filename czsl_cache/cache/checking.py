"""Check a data set's labels, split and images against the cache."""

from pathlib import Path

from ..data.check import DatasetCheck, check_dataset
from ..directories import Folders
from .assignments import make_stable_split
from .labelled import load_indexed_dataset
from .signatures import find_near_duplicates


def check_data(data: str | Path, folders: Folders) -> DatasetCheck:
    """Return the summary and the problems of the data set with the name or path `data`. No split is stored."""
    dataset, image_index = load_indexed_dataset(data, folders)
    dataset = make_stable_split(folders.cache, dataset, image_index.keys, image_index.file_count, save=False)
    clusters = find_near_duplicates(folders.cache, dataset, image_index.keys)
    return check_dataset(dataset, image_index.paths, image_index.keys, image_index.skipped, clusters)
