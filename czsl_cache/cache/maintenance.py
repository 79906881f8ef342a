"""List, verify and remove the cache's files."""

import shutil
import time
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TypedDict

import numpy as np

from ..data.dataset import Dataset
from ..directories import Folders
from ..errors import DamagedFileError, UserError, create_unknown_name_error, format_items
from ..storage.atomic import PARTIAL_SUFFIX
from .indexing import index_images
from .manifest import (
    Manifest,
    get_directory_manifest_path,
    get_import_manifest_path,
    list_manifest_paths,
    read_manifest,
    read_summary,
    remove_entries,
)
from .shards import Shard, get_row_count
from .signatures import list_signature_shards, open_signature_shard
from .store import DESCRIPTION_FILE, Store, list_stores, read_store

_PARTIAL_FILE_AGE_SECONDS = 600
"""A temporary file that is older belongs to no running writer."""


class StoreSummary(TypedDict):
    name: str
    id: str
    imported: bool
    folder: str
    weights: dict[str, int]
    """The size of each weight file, in bytes."""
    features: dict[str, dict[str, int]]
    """The `rows` and `bytes` of each feature."""


class CachedDatasetSummary(TypedDict):
    name: str
    source: str
    skipped: dict[str, str]


class CacheSummary(TypedDict):
    backbones: list[StoreSummary]
    sets: list[CachedDatasetSummary]


class Verification(TypedDict):
    files: int
    damaged: list[str]
    repaired: bool


def _sum_sizes(paths: Iterable[Path]) -> int:
    return sum(path.stat().st_size for path in paths)


def _summarize_store(store: Store) -> StoreSummary:
    features = {}
    for feature in store.list_features():
        paths = store.list_shard_paths(feature)
        features[str(feature)] = {"rows": sum(map(get_row_count, paths)), "bytes": _sum_sizes(paths)}
    return StoreSummary(
        name=store.name,
        id=store.id,
        imported=store.is_imported,
        folder=str(store.directory),
        weights={path.name: path.stat().st_size for path in store.list_weight_paths()},
        features=features,
    )


def describe_cache(cache: Path) -> CacheSummary:
    """Return the stores and the extracted data sets. No shard is opened."""
    datasets: dict[str, CachedDatasetSummary] = {}
    for manifest in map(read_summary, list_manifest_paths(cache)):
        for source, entry in manifest["sets"].items():
            summary = datasets.setdefault(source, CachedDatasetSummary(name=entry["name"], source=source, skipped={}))
            summary["skipped"] |= manifest["skipped"]
    return {"backbones": list(map(_summarize_store, list_stores(cache))), "sets": list(datasets.values())}


def verify_cache(cache: Path, repair: bool) -> Verification:
    """Check every file against its digest. With `repair`, delete damaged files and abandoned temporary files."""
    from ..storage.tensors import read_tensors

    is_damaged: dict[Path, bool] = {}

    def verify_files(paths: Iterable[Path], read_file: Callable[[Path], object]) -> None:
        for path in paths:
            is_damaged[path] = True
            with suppress(DamagedFileError):
                read_file(path)
                is_damaged[path] = False

    verify_files(list_manifest_paths(cache), read_manifest)
    verify_files(list_signature_shards(cache), open_signature_shard)
    for path in sorted(cache.glob(f"*/{DESCRIPTION_FILE}")):
        verify_files([path], read_store)
        if not is_damaged[path]:
            store = read_store(path)
            verify_files(_list_shards(store), store.open_shard)
            verify_files([*store.list_weight_paths(), *store.list_derived_paths()], read_tensors)

    damaged = [path for path in is_damaged if is_damaged[path]]
    if repair:
        cutoff = time.time() - _PARTIAL_FILE_AGE_SECONDS
        abandoned = [path for path in cache.rglob(f".*{PARTIAL_SUFFIX}") if path.stat().st_mtime < cutoff]
        for path in damaged + abandoned:
            path.unlink()
    return {"files": len(is_damaged), "damaged": list(map(str, damaged)), "repaired": repair}


def _list_shards(store: Store, feature_name: str | None = None) -> list[Path]:
    features = [feature for feature in store.list_features() if feature_name in (None, str(feature))]
    return [path for feature in features for path in store.list_shard_paths(feature)]


def _load_other_datasets(cache: Path, dataset: Dataset, sources: Iterable[str]) -> dict[str, Dataset]:
    """Load the `sources` of the manifest of `dataset` that still exist and are other label files."""
    from ..data.sources import has_labels_file  # Listing the cache does not need the readers.
    from .labelled import load_cached_dataset

    other_datasets = {}
    for source in sources:
        path = Path(source)
        if not path.is_absolute():  # A built-in data set, whose labels are in the manifest's directory or its parent.
            path = dataset.roots[0] if has_labels_file(dataset.roots[0]) else dataset.roots[0].parent
        if source != dataset.source and (path.is_file() or has_labels_file(path)):
            other = load_cached_dataset(path, Folders(path.parent, cache))
            if other.label_path != dataset.label_path:
                other_datasets[source] = other
    return other_datasets


def _select_stores(cache: Path, backbone: str | None) -> list[Store]:
    """Return the stores whose name or ID is `backbone`, or all of them if it is None."""
    stores = list_stores(cache)
    if backbone is None:
        return stores
    selected = [store for store in stores if backbone.lower() in (store.name.lower(), store.id)]
    if backbone and not selected:
        raise create_unknown_name_error("cached backbone", backbone, {store.name for store in stores})
    return selected


def _select_shards(stores: list[Store], feature: str | None) -> dict[Path, Store]:
    """Return the store of each shard of `feature`, or of every shard if it is None."""
    shards = {path: store for store in stores for path in _list_shards(store, feature)}
    if feature and not shards:
        choices = {str(stored) for store in stores for stored in store.list_features()}
        raise create_unknown_name_error("cached feature", feature, choices)
    return shards


def _find_exclusive_keys(cache: Path, dataset: Dataset, manifest: Manifest, shared_names: set[str]) -> set[bytes]:
    """Return the content keys of `dataset` that neither `shared_names` nor another manifest refers to."""
    keys = set(index_images(cache, dataset).keys.tolist())
    keys -= {key.encode() for name, (key, _) in manifest["images"].items() if name in shared_names}
    own_paths = {get_directory_manifest_path(cache, dataset), get_import_manifest_path(cache, dataset)}
    for path in set(list_manifest_paths(cache)) - own_paths:
        other = read_manifest(path)
        if other["sets"]:  # Otherwise its directory was only read, and not extracted.
            keys -= {key.encode() for key, _ in other["images"].values()}
    return keys


def _find_removed_names(
    dataset: Dataset, manifest: Manifest, shared_names: set[str], removed_keys: set[bytes]
) -> set[str]:
    """Return the image names to remove from `manifest`: those of `dataset`, and the former names of renamed files."""
    names_of_removed_keys = {name for name, (key, _) in manifest["images"].items() if key.encode() in removed_keys}
    exclusive_names = (manifest["images"].keys() & dataset.images.tolist()) - shared_names
    return names_of_removed_keys | exclusive_names


class DeletionPlan:
    """A planned deletion from the cache, whose `byte_count` is available before `delete_features` runs."""

    def __init__(self, cache: Path, backbone: str | None, feature: str | None, dataset: Dataset | None) -> None:
        self.stores = _select_stores(cache, backbone)
        self.byte_count = 0
        self._steps: list[Callable[[], None]] = []

        shards = _select_shards(self.stores, feature)
        if dataset is not None:
            self._plan_dataset_removal(cache, dataset, shards, include_records=not (backbone or feature))
        else:
            self._plan_shard_removal(shards)
            if not feature:
                self._plan_store_removal()

    def _plan_shard_removal(self, paths: Collection[Path]) -> None:
        self.byte_count += _sum_sizes(paths)
        self._steps += [path.unlink for path in paths]

    def _plan_store_removal(self) -> None:
        for store in self.stores:
            self.byte_count += _sum_sizes(store.list_weight_paths())
            self._steps.append(partial(shutil.rmtree, store.directory))

    def _plan_dataset_removal(
        self, cache: Path, dataset: Dataset, shards: dict[Path, Store], include_records: bool
    ) -> None:
        """Plan to remove the rows of `shards` that only `dataset` uses.

        With `include_records`, its signatures and manifest entries are also removed.
        """
        manifest_path = get_directory_manifest_path(cache, dataset)
        manifest = read_manifest(manifest_path)
        other_datasets = _load_other_datasets(cache, dataset, manifest["sets"])
        shared_names = {name for other in other_datasets.values() for name in other.images}
        removed_keys = _find_exclusive_keys(cache, dataset, manifest, shared_names)

        for path, store in shards.items():
            self._plan_row_removal(store.open_shard(path), removed_keys)

        if include_records:
            for path in list_signature_shards(cache):
                self._plan_row_removal(open_signature_shard(path), removed_keys)
            if (import_path := get_import_manifest_path(cache, dataset)).exists():
                self._steps.append(import_path.unlink)
            names = _find_removed_names(dataset, manifest, shared_names, removed_keys)
            sources = manifest["sets"].keys() - other_datasets.keys()
            if names or sources:
                self._steps.append(partial(remove_entries, manifest_path, sources, names))

        if not self._steps:
            message = f"{cache} holds no such features that belong to {dataset.name} alone."
            if other_datasets:
                message += f" Other label files in its directory:{format_items(list(other_datasets))}"
            raise UserError(message)
        self._steps += [path.unlink for store in self.stores for path in store.list_derived_paths()]

    def _plan_row_removal(self, shard: Shard, removed_keys: set[bytes]) -> None:
        kept_rows = np.flatnonzero([key not in removed_keys for key in shard.keys.tolist()])
        if len(kept_rows) < len(shard.keys):
            self.byte_count += round(shard.path.stat().st_size * (1 - len(kept_rows) / len(shard.keys)))
            self._steps.append(partial(shard.retain_rows, kept_rows))

    def delete_features(self) -> None:
        for step in self._steps:
            step()
