"""A data set joined to its images' content keys, with its split completed."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from ..data.dataset import TEST, TRAIN, VAL, Dataset
from ..data.loading import load_dataset
from ..data.splits import generation
from ..data.splits.groups import group_rows
from ..directories import Folders
from ..runtime.logging import logger
from .assignments import make_stable_split
from .manifest import ImageIndex, index_images, list_cached_images
from .signatures import find_group_ids


def load_indexed_dataset(data: str | Path, folders: Folders) -> tuple[Dataset, ImageIndex]:
    """Return a data set as its labels give it, and the index of its images, which may be only in the cache."""
    dataset = load_dataset(data, folders.data, partial(list_cached_images, folders.cache))
    image_index = index_images(folders.cache, dataset)
    return attach_embedding_digests(dataset, image_index), image_index


def load_readable_rows(data: str | Path, folders: Folders) -> tuple[Dataset, np.ndarray, ImageIndex]:
    """Return a data set without its skipped images, its content keys, and the index of all its images."""
    dataset, image_index = load_indexed_dataset(data, folders)
    if counts := [f"{kind} ({len(items):,})" for kind, _, items in dataset.findings]:
        logger.info(f"Parts of {dataset.name} are omitted, which `czsl data check` lists: {', '.join(counts)}.")
    if image_index.skipped:
        logger.info(f"Leaving out {len(image_index.skipped):,} unreadable images, as chosen at extraction.")
    is_readable = np.array([name not in image_index.skipped for name in dataset.images])
    return dataset.select_rows(is_readable), image_index.keys[is_readable], image_index


def load_labelled_keys(data: str, folders: Folders) -> tuple[Dataset, np.ndarray]:
    """Return a data set with its split completed, and its images' content keys.

    Omitted are skipped images, copies that would leak into val or test, and rows that fit no split.
    """
    dataset, keys, image_index = load_readable_rows(data, folders)
    copies = find_leaked_copies(dataset, keys)
    if copies.any():
        val_count = np.sum(dataset.split[copies] == VAL)
        test_count = np.sum(dataset.split[copies] == TEST)
        logger.info(
            f"Leaving {copies.sum():,} images out of the metrics: {val_count:,} in val that are copies of train "
            f"images, and {test_count:,} in test that are copies of train or val images."
        )
        dataset = dataset.select_rows(~copies)
        keys = keys[~copies]
    if len(dataset) and generation.get_missing_splits(dataset):
        dataset = make_stable_split(folders.cache, dataset, keys, image_index.file_count, save=b"" not in keys)
        description = f"{generation.describe_split(dataset)}. {generation.describe_grouping(dataset)}"
        logger.info(f"{dataset.name} has no val split, so a seeded split was made: {description}")
        assigned = generation.find_assigned_rows(dataset)
        dataset = dataset.select_rows(assigned)
        keys = keys[assigned]
    return dataset, keys


def attach_embedding_digests(dataset: Dataset, image_index: ImageIndex) -> Dataset:
    """Return `dataset` with the digests that mark identical imported embeddings, if it has any."""
    if not image_index.embedding_digests:
        return dataset
    digests = [image_index.embedding_digests.get(name, "") for name in dataset.images]
    return replace(dataset, embedding_digests=np.array(digests, object))


def split_dataset(cache_directory: Path, dataset: Dataset, seed: int, share: float) -> Dataset:
    """Return the stable split of a data set whose images are not yet indexed."""
    image_index = index_images(cache_directory, dataset)
    dataset = attach_embedding_digests(dataset, image_index)
    return make_stable_split(cache_directory, dataset, image_index.keys, image_index.file_count, seed, share)


def find_leaked_copies(dataset: Dataset, keys: np.ndarray) -> np.ndarray:
    """Return a mask of the val rows identical to a train row, and the test rows identical to a train or val row."""
    if dataset.published or not (dataset.split > TRAIN).any():
        return np.zeros(len(dataset), bool)
    if dataset.embedding_digests is not None:
        copies = group_rows(keys, dataset.embedding_digests)
    else:
        copies = np.unique(keys, return_inverse=True)[1]
    first_splits = np.full(len(dataset), TEST, dataset.split.dtype)
    np.minimum.at(first_splits, copies, dataset.split)
    return (dataset.split > first_splits[copies]) & (keys != b"")


def make_grouped_folds(dataset: Dataset, keys: np.ndarray, cache_directory: Path, count: int) -> list[Dataset]:
    """Return `count` splits of train and val in which related images are in the same split.

    `dataset` and `keys` are the result of `load_labelled_keys`. Test rows are UNSPLIT in every fold.
    """
    folds = generation.make_folds(dataset, find_group_ids(cache_directory, dataset, keys), count)
    logger.info(f"Made {count} folds. {generation.describe_grouping(dataset)}")
    return folds
