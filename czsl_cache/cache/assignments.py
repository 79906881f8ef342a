"""The recorded assignments of a generated split, which later edits of the labels must not change."""

import os
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash

from ..data.dataset import TRAIN, UNSPLIT, Dataset
from ..data.schema import UNKNOWN
from ..data.splits.generation import DEFAULT_SHARE, complete_split, get_missing_splits, is_usable_split
from ..data.splits.groups import get_contained_pairs, hash_pairs, hash_texts
from ..data.splits.splitter import PreviousSplit
from ..errors import DamagedFileError, RunError, UserError
from ..runtime.logging import logger
from ..storage.arrays import read_arrays, write_arrays
from .signatures import find_group_ids
from .store import find_first_indices

DIRECTORY = "splits"


class SplitRecord(NamedTuple):
    """The rows of the latest split come first, followed by rows that have since been removed from the labels."""

    input_digest: np.ndarray
    key_hashes: np.ndarray
    name_hashes: np.ndarray
    split: np.ndarray
    held_out_pair_hashes: np.ndarray
    held_out_pair_sets: np.ndarray


class _RowHashes(NamedTuple):
    """What identifies a data set's rows and pairs in a record."""

    keys: np.ndarray
    names: np.ndarray
    pairs: np.ndarray
    """Of the distinct pairs."""
    pair_indices: np.ndarray
    """[rows, values in a cell]: indices into `pairs`, padded with UNKNOWN."""


def list_split_records(cache_directory: Path, dataset: Dataset | None = None) -> list[Path]:
    """Return the paths of all records, or of those for the label file of `dataset`."""
    return sorted((cache_directory / DIRECTORY).glob(f"{_hash_label_path(dataset) if dataset else '*'}-*.npz"))


def read_split_record(path: Path) -> SplitRecord:
    try:
        arrays = read_arrays(path, SplitRecord._fields)
    except UserError as error:
        raise DamagedFileError(f"{path} is damaged. Restore it, or run `czsl cache verify --repair`.") from error
    return SplitRecord(*(arrays[name] for name in SplitRecord._fields))


def _hash_label_path(dataset: Dataset) -> str:
    return xxhash.xxh3_64_hexdigest(os.fsencode(dataset.label_path or dataset.source))


def _hash_inputs(dataset: Dataset, keys: np.ndarray, file_count: int) -> np.ndarray:
    """Hash all that `complete_split` depends on. `file_count` changes when more signatures can be computed."""
    digest = xxhash.xxh3_128(repr((dataset.attrs, dataset.objs, file_count)).encode())
    for array in (keys, dataset.pair, dataset.split):
        digest.update(array.tobytes())
    if dataset.has_description_file:  # Otherwise the pairs hold all the labels.
        for label_column in dataset.columns:
            digest.update(ascii(label_column.values).encode() + label_column.targets.tobytes())
    for column in (dataset.images, dataset.groups, dataset.embedding_digests):
        digest.update(b"\1" if column is None else "\0".join(column.tolist()).encode(errors="surrogatepass"))
    return np.array(digest.hexdigest())


def _look_up_splits(hashes: np.ndarray, values: np.ndarray, queries: np.ndarray) -> np.ndarray:
    """Return the first of `values` whose hash equals each query, or UNSPLIT."""
    return np.append(values, np.int8(UNSPLIT))[find_first_indices(hashes, queries)]


def _find_related_record(directory: Path, variant: str, key_hashes: np.ndarray) -> SplitRecord | None:
    """Return the record of a moved or copied label file that shares the most images, if over half of them."""
    best = None
    best_count = len(key_hashes) // 2
    for path in sorted(directory.glob(f"*-{variant}.npz"), key=lambda path: -path.stat().st_mtime_ns):
        record = read_split_record(path)
        count = int(np.isin(key_hashes, record.key_hashes).sum())
        if count > max(best_count, len(record.key_hashes) // 2):
            best = record
            best_count = count
    return best


def make_stable_split(
    cache_directory: Path,
    dataset: Dataset,
    keys: np.ndarray,
    file_count: int,
    seed: int = 0,
    share: float = DEFAULT_SHARE,
    save: bool = True,
) -> Dataset:
    """Complete the split of `dataset`, keeping the assignments recorded for it.

    Args:
        keys: The content key of each row.
        file_count: The number of image files that are present.
        seed, share: As for `complete_split`. Each combination has a separate record.
        save: Whether to record the result. A split that is not usable is never recorded.
    """
    targets = get_missing_splits(dataset)
    if not targets:
        return dataset
    variant = _hash_variant(dataset, seed, share)
    path = cache_directory / DIRECTORY / f"{_hash_label_path(dataset)}-{variant}.npz"
    record = read_split_record(path) if path.exists() else None
    input_digest = _hash_inputs(dataset, keys, file_count)
    if record and record.input_digest == input_digest:
        return dataset.with_split(record.split[: len(dataset)])

    hashes = _hash_rows(dataset, keys)
    record = record or _find_related_record(path.parent, variant, hashes.keys)
    previous = _read_previous_split(record, hashes, targets) if record else None
    result = complete_split(dataset, find_group_ids(cache_directory, dataset, keys), seed, share, previous)
    if save and is_usable_split(result, targets):
        latest = _create_record(input_digest, hashes, result.split, targets, record if previous else None)
        try:
            write_arrays(path, latest._asdict(), compress=False)
        except (OSError, RunError) as error:  # Training may read a cache that it cannot write.
            logger.info(f"The split was not recorded, so editing the labels may move images between splits: {error}")
    return result


def _hash_variant(dataset: Dataset, seed: int, share: float) -> str:
    """Hash the options of a split. Assignments under another group column would put most groups in several splits."""
    options = [get_missing_splits(dataset), seed, share, (dataset.group_column or "").casefold()]
    if dataset.has_description_file and dataset.split_policy != "random":  # A key is omitted at its default.
        options.append(dataset.split_policy)
    return xxhash.xxh3_64_hexdigest(ascii(tuple(options)).encode())


def _hash_rows(dataset: Dataset, keys: np.ndarray) -> _RowHashes:
    names = dataset.images.tolist()
    row_pairs = get_contained_pairs(dataset)
    pairs = np.setdiff1d(row_pairs, [UNKNOWN])
    return _RowHashes(
        keys=hash_texts(key or name for key, name in zip(keys.astype(str).tolist(), names, strict=True)),
        names=hash_texts(names),
        pairs=hash_pairs(dataset, pairs),
        pair_indices=np.where(row_pairs == UNKNOWN, UNKNOWN, np.searchsorted(pairs, row_pairs)),
    )


def _read_previous_split(record: SplitRecord, hashes: _RowHashes, targets: tuple[int, ...]) -> PreviousSplit | None:
    """Return the recorded assignments of the rows, or None if fewer than half of them have one."""
    by_key = _look_up_splits(record.key_hashes, record.split, hashes.keys)
    by_name = _look_up_splits(record.name_hashes, record.split, hashes.names)
    row_splits = np.where(by_key == UNSPLIT, by_name, by_key)
    row_splits[~np.isin(row_splits, (TRAIN, *targets))] = UNSPLIT
    if 2 * (row_splits != UNSPLIT).sum() < min(len(row_splits), len(record.split)):
        return None
    pair_splits = _look_up_splits(record.held_out_pair_hashes, record.held_out_pair_sets, hashes.pairs)
    row_pair_splits = np.where(hashes.pair_indices == UNKNOWN, UNSPLIT, pair_splits[hashes.pair_indices])
    return PreviousSplit(row_splits, row_pair_splits.max(axis=1))


def _create_record(
    input_digest: np.ndarray,
    hashes: _RowHashes,
    split: np.ndarray,
    targets: tuple[int, ...],
    earlier: SplitRecord | None,
) -> SplitRecord:
    """Return the record of `split`, which kept the assignments of `earlier`."""
    pair_splits = np.full(len(hashes.pairs), UNSPLIT, np.int8)
    for target in sorted((TRAIN, *targets), reverse=True):
        indices = hashes.pair_indices[split == target]
        pair_splits[indices[indices != UNKNOWN]] = target
    if earlier:  # A pair that groups spread over val and test keeps its recorded split.
        recorded = _look_up_splits(earlier.held_out_pair_hashes, earlier.held_out_pair_sets, hashes.pairs)
        pair_splits = np.where((pair_splits != TRAIN) & (recorded != UNSPLIT), recorded, pair_splits)
    is_held_out = pair_splits > TRAIN
    held_out = hashes.pairs[is_held_out], pair_splits[is_held_out]
    latest = SplitRecord(input_digest, hashes.keys, hashes.names, split, *held_out)
    return _merge_records(latest, earlier, hashes.pairs) if earlier else latest


def _merge_records(latest: SplitRecord, earlier: SplitRecord, pair_hashes: np.ndarray) -> SplitRecord:
    """Append the rows and held-out pairs that are no longer in the labels, in case they are added again."""
    rows = ~np.isin(earlier.key_hashes, latest.key_hashes)
    pairs = ~np.isin(earlier.held_out_pair_hashes, pair_hashes)
    return SplitRecord(
        latest.input_digest,
        np.concatenate([latest.key_hashes, earlier.key_hashes[rows]]),
        np.concatenate([latest.name_hashes, earlier.name_hashes[rows]]),
        np.concatenate([latest.split, earlier.split[rows]]),
        np.concatenate([latest.held_out_pair_hashes, earlier.held_out_pair_hashes[pairs]]),
        np.concatenate([latest.held_out_pair_sets, earlier.held_out_pair_sets[pairs]]),
    )
