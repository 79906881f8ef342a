"""The recorded assignments of a generated split, which later edits of the labels must not change."""

import os
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash

from ..data import splits
from ..data.dataset import TRAIN, UNSPLIT, Dataset
from ..data.schema import UNKNOWN
from ..errors import DamagedFileError, RunError, UserError
from ..runtime.logging import logger
from ..storage.arrays import read_arrays, write_arrays
from .signatures import find_units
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
    for label_column in dataset.named_columns:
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
    share: float = splits.DEFAULT_SHARE,
    save: bool = True,
) -> Dataset:
    """Complete the split of `dataset`, keeping the assignments recorded for it.

    Args:
        keys: The content key of each row.
        file_count: The number of image files that are present.
        seed, share: As for `complete_split`. Each combination has a separate record.
        save: Whether to record the result. A split that is not usable is never recorded.
    """
    if not (targets := splits.get_missing_splits(dataset)):
        return dataset
    # Assignments made under another group column would put most groups in several splits.
    variant = xxhash.xxh3_64_hexdigest(ascii((targets, seed, share, (dataset.group_column or "").casefold())).encode())
    path = cache_directory / DIRECTORY / f"{_hash_label_path(dataset)}-{variant}.npz"
    record = read_split_record(path) if path.exists() else None
    input_digest = _hash_inputs(dataset, keys, file_count)
    if record and record.input_digest == input_digest:
        return dataset.with_split(record.split[: len(dataset)])

    names = dataset.images.tolist()
    row_pairs = splits.get_contained_pairs(dataset)
    pairs = np.setdiff1d(row_pairs, [UNKNOWN])
    key_hashes = splits.hash_texts(key or name for key, name in zip(keys.astype(str).tolist(), names, strict=True))
    name_hashes = splits.hash_texts(names)
    pair_hashes = splits.hash_pairs(dataset, pairs)
    previous = None
    if record := record or _find_related_record(path.parent, variant, key_hashes):
        by_key = _look_up_splits(record.key_hashes, record.split, key_hashes)
        row_splits = np.where(by_key == UNSPLIT, _look_up_splits(record.name_hashes, record.split, name_hashes), by_key)
        row_splits[~np.isin(row_splits, (TRAIN, *targets))] = UNSPLIT
        recorded = _look_up_splits(record.held_out_pair_hashes, record.held_out_pair_sets, pair_hashes)
        if 2 * (row_splits != UNSPLIT).sum() >= min(len(row_splits), len(record.split)):
            row_pair_splits = np.where(row_pairs == UNKNOWN, UNSPLIT, recorded[np.searchsorted(pairs, row_pairs)])
            previous = splits.PreviousSplit(row_splits, row_pair_splits.max(axis=1))
    result = splits.complete_split(dataset, find_units(cache_directory, dataset, keys), seed, share, previous)
    if save and splits.is_usable_split(result, targets):
        pair_splits = np.full(len(pairs), UNSPLIT, np.int8)
        for split in sorted((TRAIN, *targets), reverse=True):
            pair_splits[np.isin(pairs, row_pairs[result.split == split])] = split
        if previous:  # A pair that groups spread over val and test keeps its recorded split.
            pair_splits = np.where((pair_splits != TRAIN) & (recorded != UNSPLIT), recorded, pair_splits)
        mask = pair_splits > TRAIN
        latest = SplitRecord(input_digest, key_hashes, name_hashes, result.split, pair_hashes[mask], pair_splits[mask])
        latest = _merge_records(latest, record, pair_hashes) if record and previous else latest
        try:
            write_arrays(path, latest._asdict(), compress=False)
        except (OSError, RunError) as error:  # Training may read a cache that it cannot write.
            logger.info(f"The split was not recorded, so editing the labels may move images between splits: {error}")
    return result


def _merge_records(latest: SplitRecord, earlier: SplitRecord, pair_hashes: np.ndarray) -> SplitRecord:
    """Append the rows and held-out pairs that are no longer in the labels, in case they are added again."""
    rows = ~np.isin(earlier.key_hashes, latest.key_hashes)
    pairs = ~np.isin(earlier.held_out_pair_hashes, pair_hashes)
    columns = zip(latest[1:], earlier[1:], (rows, rows, rows, pairs, pairs), strict=True)
    return SplitRecord(latest.input_digest, *(np.concatenate([new, old[mask]]) for new, old, mask in columns))
