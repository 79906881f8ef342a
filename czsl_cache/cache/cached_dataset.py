"""A data set joined to one store, with feature tables and text towers that later runs in the process reuse."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
import torch

from ..backbones.text import SiglipTextTower, TextEncoder
from ..backbones.text.tower import TEXT_TOWER_FILE, TextTower
from ..backbones.timm_models import TUNED_WEIGHTS_FILE
from ..data.dataset import Dataset
from ..directories import Folders
from ..errors import NotCachedError, format_call
from .reader import FeatureTable
from .store import Feature, Store


class _FileCache[Value]:
    """Keeps the `size` most recently used values that were loaded from files, until those files change."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._values: dict[Hashable, Value] = {}

    def get(self, paths: Iterable[Path], parameters: Hashable, load: Callable[[], Value]) -> Value:
        statuses = {path.absolute(): path.stat() for path in paths if path.exists()}
        key = (parameters, *((path, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for path, s in statuses.items()))
        self._values[key] = value = self._values.pop(key) if key in self._values else load()
        if len(self._values) > self._size:
            del self._values[next(iter(self._values))]
        return value


_table_cache = _FileCache[FeatureTable](8)
_tower_cache = _FileCache[TextEncoder](1)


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
    def backbone_name(self) -> str:
        """The name that loads the store's network. A fine-tuned network is kept in its store."""
        return str(self.store.directory) if (self.store.directory / TUNED_WEIGHTS_FILE).exists() else self.store.name

    def get_table(self, feature: Feature) -> FeatureTable:
        if feature not in self._tables:
            self._tables[feature] = _table_cache.get(
                self.store.list_shard_paths(feature),
                (self.keys.tobytes(), self.device),
                lambda: FeatureTable(self.store.open_shards(feature), self.keys, self.device),
            )
        return self._tables[feature]

    def get_text_tower(self, device: torch.device, dtype: torch.dtype) -> TextEncoder | None:
        if not self.store.has_text_encoder:
            return None
        load = partial(
            (TextTower if self.store.has_text else SiglipTextTower).load, self.store.directory, device, dtype
        )
        return _tower_cache.get([self.store.directory / TEXT_TOWER_FILE], (device, dtype), load)

    def require_features(self, features: Iterable[Feature], rows: np.ndarray | slice = slice(None)) -> None:
        """Raise `NotCachedError` unless all `rows` have all `features`."""
        missing = {f: table.is_missing for f in features if (table := self.get_table(f)).is_missing[rows].any()}
        if missing:
            is_missing = np.any(list(missing.values()), axis=0)
            raise NotCachedError(
                f"{is_missing.sum():,} of the {len(is_missing):,} images of {self.dataset.name} (such as "
                f"{self.dataset.images[is_missing.argmax()]}) lack some of the {self.store.name} features "
                f"{', '.join(sorted(map(str, missing)))}. "
                + format_extraction_hint(self.dataset, self.backbone_name, missing, self.cache_directory)
            )


def format_extraction_hint(dataset: Dataset, backbone: str, features: Iterable[Feature], cache_directory: Path) -> str:
    """Return a sentence whose last line is the call that extracts `features`, or without any the default ones."""
    needs = ",".join(sorted(map(str, features))) or None
    folders = Folders(cache=cache_directory) if cache_directory != Folders().cache else None
    call = format_call("extract", data=dataset.source, backbone=backbone, needs=needs, folders=folders)
    return f"Extract them with:\n  {call}"
