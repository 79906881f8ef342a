"""A data set joined to its images' content keys, with its split completed."""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..data.dataset import UNSPLIT, Dataset
from ..data.loading import LoadedData, SourceTable, build_dataset, read_source_table
from ..data.readers.image_column import NoImagesError
from ..data.sheet import Sheet
from ..data.sources import DataSource, create_unlabelled_directory_error, find_source
from ..data.splits import generation
from ..data.splits.leaks import describe_leaks, exclude_leaks, find_leaks
from ..directories import Folders
from ..errors import UserError, format_count
from ..runtime.logging import logger
from . import manifest
from .imported_keys import find_import, find_own_import
from .indexing import ImageIndex, index_images, refresh_manifest
from .signatures import find_group_ids, find_relations, needs_signatures


class ReadSource(NamedTuple):
    source_table: SourceTable
    loaded: LoadedData


def load_cached_dataset(data: str | Path, folders: Folders, is_importing: bool = False) -> Dataset:
    """Return a data set as its labels give it."""
    return read_cached_source(find_source(data, folders.data), folders.cache, is_importing).loaded.dataset


def read_cached_source(
    source: DataSource, cache_directory: Path, is_importing: bool = False, all_columns: bool = False
) -> ReadSource:
    """Return the table of `source` and its data set. `all_columns` is that of `read_source_table`.

    If a description's directory has no images, the cache provides their names. Failing that, its ids are the names,
    provided that embeddings were imported for them or, with `is_importing`, are about to be.
    """
    try:
        return _read_source(source, manifest.get_manifest_path(cache_directory, source.roots[0]), all_columns)
    except NoImagesError as error:
        if not source.description.table:  # It has no labels by which a moved data set could be recognised.
            raise
        source_table = read_source_table(source, all_columns, uses_files=False)
        by_id = ReadSource(source_table, build_dataset(source, source_table))
        if is_importing or find_own_import(cache_directory, by_id.loaded.dataset):
            return by_id
        if moved := _find_moved_source(source, cache_directory, all_columns):
            return moved
        if find_import(cache_directory, by_id.loaded.dataset):
            return by_id
        raise NoImagesError(f"{error}\nTo use embeddings instead of images, run `czsl cache import`.") from error


def _find_moved_source(source: DataSource, cache_directory: Path, all_columns: bool) -> ReadSource | None:
    """Return the data set with the image names of a manifest in which its labels are recorded."""
    for path in manifest.list_manifest_paths(cache_directory):
        with suppress(UserError):
            result = _read_source(source, path, all_columns)
            if manifest.has_labels(path, manifest.hash_labels(result.loaded.dataset)):
                return result
    return None


def _read_source(source: DataSource, manifest_path: Path, all_columns: bool) -> ReadSource:
    source_table = read_source_table(source, all_columns, partial(manifest.list_present_images, manifest_path))
    return ReadSource(source_table, build_dataset(source, source_table))


def load_sheet(data: str | Path, folders: Folders, all_columns: bool = True) -> Sheet:
    """Return a data set with the table that it is read from. Only one with `all_columns` can be copied."""
    source = find_source(data, folders.data)
    return Sheet(source, *read_cached_source(source, folders.cache, all_columns=all_columns))


def load_indexed_dataset(data: str | Path, folders: Folders) -> tuple[Dataset, ImageIndex]:
    """Return a data set as its labels give it, and the index of its images, which may be only in the cache."""
    return _index_dataset(load_cached_dataset(data, folders), folders.cache)


def _index_dataset(dataset: Dataset, cache_directory: Path) -> tuple[Dataset, ImageIndex]:
    image_index = index_images(cache_directory, dataset)
    refresh_manifest(cache_directory, dataset, image_index)
    return attach_embedding_digests(dataset, image_index), image_index


def _find_readable_rows(dataset: Dataset, image_index: ImageIndex) -> np.ndarray:
    """Return a mask of the rows whose image was not skipped at extraction, and report all that is omitted."""
    if counts := [f"{kind} ({len(items):,})" for kind, _, items in dataset.findings]:
        logger.info(f"Parts of {dataset.name} are omitted, which `czsl data check` lists: {', '.join(counts)}.")
    if image_index.skipped:
        logger.info(f"Leaving out {len(image_index.skipped):,} unreadable images, as chosen at extraction.")
    return np.array([name not in image_index.skipped for name in dataset.images])


def load_readable_rows(data: str | Path, folders: Folders) -> tuple[Dataset, np.ndarray]:
    """Return a data set without its skipped images, and its content keys. Its split is not completed."""
    dataset, keys, _ = select_readable_rows(load_cached_dataset(data, folders), folders.cache)
    return dataset, keys


def select_readable_rows(dataset: Dataset, cache_directory: Path) -> tuple[Dataset, np.ndarray, np.ndarray]:
    """Return `dataset` without its skipped images, with the content keys and the indices of the remaining rows."""
    dataset, image_index = _index_dataset(dataset, cache_directory)
    rows = np.flatnonzero(_find_readable_rows(dataset, image_index))
    return dataset.select_rows(rows), image_index.keys[rows], rows


def load_labelled_keys(data: str, folders: Folders) -> tuple[Dataset, np.ndarray]:
    """Return a data set with its split completed, and its images' content keys.

    Unlabelled and skipped images, and copies that would leak into val or test, are omitted. Other rows that would leak
    are UNSPLIT. A data set without any label keeps its rows, all UNSPLIT.
    """
    all_rows, image_index = load_indexed_dataset(data, folders)
    _require_values(all_rows)
    is_labelled = all_rows.is_labelled
    if not is_labelled.any():
        is_kept = _find_readable_rows(all_rows, image_index)
        unsplit = replace(all_rows, split_origin=None).with_split(np.full_like(all_rows.split, UNSPLIT))
        return unsplit.select_rows(is_kept), image_index.keys[is_kept]
    if unlabelled_count := np.sum(~is_labelled):
        logger.info(f"Leaving out {format_count(unlabelled_count, 'image')} without any label.")
    given = all_rows.select_rows(is_labelled)
    keys = image_index.keys[is_labelled]
    is_kept = _find_readable_rows(given, image_index)
    if not needs_signatures(given):
        return given.select_rows(is_kept), keys[is_kept]

    relations = find_relations(folders.cache, given, keys)
    leaks = find_leaks(given, relations)
    dataset = exclude_leaks(given, leaks)
    if any(dataset.leak_counts.values()):
        logger.info(describe_leaks(dataset, given.split))
    is_generated = bool(generation.get_missing_splits(dataset))
    dataset = generation.complete_split(dataset, relations.compute_group_ids())
    if is_generated:
        description = f"{generation.describe_split(dataset)}. {generation.describe_grouping(dataset)}"
        logger.info(f"{dataset.name} gets a {description}")
    is_kept &= ~leaks["copies"]
    return dataset.select_rows(is_kept), keys[is_kept]


def _require_values(dataset: Dataset) -> None:
    if not (names := [column.name for column in dataset.columns if not column.values]):
        return
    if dataset.label_path and dataset.label_path.is_dir():
        raise create_unlabelled_directory_error(dataset.label_path)
    raise UserError(
        f"The column '{names[0]}' of {dataset.name} has no label in any row that has an image. List its values with "
        f"`--values '{names[0]}=A,B,C'` of `czsl data init`, or remove it from {dataset.source}."
    )


def attach_embedding_digests(dataset: Dataset, image_index: ImageIndex) -> Dataset:
    """Return `dataset` with the digests that mark identical imported embeddings, if it has any."""
    if not image_index.embedding_digests:
        return dataset
    digests = [image_index.embedding_digests.get(name, "") for name in dataset.images]
    return replace(dataset, embedding_digests=np.array(digests, object))


def split_dataset(cache_directory: Path, dataset: Dataset, seed: int, share: float) -> Dataset:
    """Return the generated split of a data set whose images are not yet indexed. Unlabelled rows stay UNSPLIT."""
    image_index = index_images(cache_directory, dataset)
    labelled = attach_embedding_digests(dataset, image_index).select_rows(dataset.is_labelled)
    group_ids = find_group_ids(cache_directory, labelled, image_index.keys[dataset.is_labelled])
    return adopt_labelled_split(dataset, generation.complete_split(labelled, group_ids, seed, share))


def adopt_labelled_split(dataset: Dataset, labelled: Dataset) -> Dataset:
    """Return `dataset` with the split of `labelled`, which has its labelled rows. The others are UNSPLIT."""
    split = np.full_like(dataset.split, UNSPLIT)
    split[dataset.is_labelled] = labelled.split
    return replace(
        dataset,
        split=split,
        split_origin=labelled.split_origin,
        leak_counts=labelled.leak_counts,
        has_pairs=labelled.has_pairs,
    )


def make_grouped_folds(dataset: Dataset, keys: np.ndarray, cache_directory: Path, count: int) -> list[Dataset]:
    """Return `count` splits of train and val in which related images are in the same split.

    `dataset` and `keys` are the result of `load_labelled_keys`. Test rows are UNSPLIT in every fold.
    """
    folds = generation.make_folds(dataset, find_group_ids(cache_directory, dataset, keys), count)
    logger.info(f"Made {count} folds. {generation.describe_grouping(dataset)}")
    return folds
