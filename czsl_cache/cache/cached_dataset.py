"""A data set joined to one store, with feature tables and text towers that later runs in the process reuse."""

import shlex
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch

from ..backbones.text import SiglipTextTower, TextEncoder
from ..backbones.text.tower import TEXT_TOWER_FILE, TextTower
from ..backbones.tuning import TUNED_WEIGHTS_FILE
from ..data.dataset import Dataset
from ..directories import Folders
from ..errors import NotCachedError, format_call
from ..storage.paths import FileVersions, read_file_versions
from .manifest import list_store_ids
from .reader import FeatureTable
from .shards import KEY_DTYPE
from .store import Feature, Store, list_stores


@lru_cache(maxsize=8)
def _load_table(
    store: Store, feature: Feature, keys: bytes, device: torch.device, file_versions: FileVersions
) -> FeatureTable:
    """`file_versions` only completes the key, so that a table is loaded again after its shards change."""
    return FeatureTable(store.open_shards(feature), np.frombuffer(keys, KEY_DTYPE), device)


@lru_cache(maxsize=1)
def _load_text_tower(
    store: Store, device: torch.device, dtype: torch.dtype, file_versions: FileVersions
) -> TextEncoder:
    if store.spec.text_tower == "causal":
        return TextTower.load(store.directory, device, dtype)
    return SiglipTextTower.load(store.directory, device, dtype)


@dataclass
class CachedDataset:
    dataset: Dataset
    keys: np.ndarray
    """The content key of each row."""
    store: Store
    device: torch.device
    _tables: dict[Feature, FeatureTable] = field(default_factory=dict)

    @property
    def cache_directory(self) -> Path:
        return self.store.directory.parent

    @property
    def is_tuned(self) -> bool:
        return (self.store.directory / TUNED_WEIGHTS_FILE).exists()

    @property
    def backbone_name(self) -> str:
        """The name that loads the store's network. A fine-tuned network is kept in its store."""
        return str(self.store.directory) if self.is_tuned else self.store.name

    def get_table(self, feature: Feature) -> FeatureTable:
        if feature not in self._tables:
            keys = self.keys.astype(KEY_DTYPE, copy=False).tobytes()
            file_versions = read_file_versions(self.store.list_shard_paths(feature))
            self._tables[feature] = _load_table(self.store, feature, keys, self.device, file_versions)
        return self._tables[feature]

    def get_text_tower(self, device: torch.device, dtype: torch.dtype) -> TextEncoder | None:
        if not self.store.spec.has_text_tower:
            return None
        file_versions = read_file_versions([self.store.directory / TEXT_TOWER_FILE])
        return _load_text_tower(self.store, device, dtype, file_versions)

    def require_features(self, features: Iterable[Feature], rows: np.ndarray | slice = slice(None)) -> None:
        """Raise `NotCachedError` unless all `rows` have all `features`."""
        missing = [feature for feature in features if self.get_table(feature).is_missing[rows].any()]
        if missing:
            is_missing = np.any([self.get_table(feature).is_missing for feature in missing], axis=0)
            hint = format_extraction_hint(self.dataset, self.backbone_name, missing, self.cache_directory)
            if self.store.is_imported:
                arguments = shlex.join(["--data", self.dataset.source, "--backbone", self.store.name])
                hint = f"Import the embeddings of all its images with:\n  czsl cache import FILE.npz {arguments}"
            raise NotCachedError(
                f"{is_missing.sum():,} of the {len(is_missing):,} images of {self.dataset.name} (such as "
                f"{self.dataset.images[is_missing.argmax()]}) lack some of the {self.store.name} features "
                f"{', '.join(sorted(map(str, missing)))}. " + hint
            )


def list_dataset_stores(cache_directory: Path, dataset: Dataset) -> list[Store]:
    """Return all stores. Those that were filled for `dataset` come first, so that other data sets do not affect it."""
    own_ids = list_store_ids(cache_directory, dataset)
    stores = list_stores(cache_directory)
    return sorted(stores, key=lambda store: own_ids.index(store.id) if store.id in own_ids else len(own_ids))


def format_extraction_hint(dataset: Dataset, backbone: str, features: Iterable[Feature], cache_directory: Path) -> str:
    """Return a sentence whose last line is the call that extracts `features`, or without any the default ones."""
    needs = ",".join(sorted(map(str, features))) or None
    folders = Folders(cache=cache_directory) if cache_directory != Folders().cache else None
    call = format_call("extract", data=dataset.source, backbone=backbone, needs=needs, folders=folders)
    return f"Extract them with:\n  {call}"
