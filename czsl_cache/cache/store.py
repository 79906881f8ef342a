"""A store is the directory of a backbone's features."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, NotRequired, TypedDict

import numpy as np

from ..backbones.spec import BackboneSpec, Shapes, TextTowerKind
from ..storage.documents import compute_short_digest, read_json, write_json
from ..storage.paths import slugify
from .shards import KEY_DTYPE, Shard, list_shard_paths, write_shard

if TYPE_CHECKING:
    from ..backbones.base import Backbone

FORMAT = 1
DERIVED_DIRECTORY = "derived"
DESCRIPTION_FILE = "backbone.json"

Identity = dict[str, Any]
"""The values that determine a backbone's features, such as its weights and preprocessing."""


class StoreDescription(TypedDict):
    """A store as `backbone.json` and `run.json` record it."""

    name: str
    id: str
    identity: Identity
    shapes: Shapes
    text: bool
    fixed_text: NotRequired[bool]
    aspect_view: NotRequired[bool]


class Feature(NamedTuple):
    """An array that is stored for each image."""

    view: str
    kind: str

    def __str__(self) -> str:
        return f"{self.view}/{self.kind}"


IMPORTED_FEATURE = Feature("crop", "pooled")
"""The only feature of an import."""


@dataclass(frozen=True)
class Store:
    directory: Path
    name: str
    id: str
    """A digest of `identity`."""
    identity: Identity = field(compare=False)
    spec: BackboneSpec = field(hash=False)

    @classmethod
    def create(cls, cache: Path, name: str, identity: Identity, spec: BackboneSpec) -> "Store":
        """Return the store with this `name` and `identity`, creating it if necessary."""
        digest = compute_short_digest(identity, 16)
        stores = map(read_store, cache.glob(f"*-{digest}/{DESCRIPTION_FILE}"))
        directory = next((s.directory for s in stores if s.has_name(name)), cache / f"{slugify(name)}-{digest}")
        store = cls(directory, name, digest, identity, spec)
        write_json(store.directory / DESCRIPTION_FILE, {"format": FORMAT, **store.describe()}, with_checksum=True)
        return store

    @classmethod
    def create_for_backbone(cls, cache: Path, backbone: "Backbone") -> "Store":
        """Return the store of the features that `backbone` computes, and save the weights that training needs in it."""
        store = cls.create(cache, backbone.name, backbone.identity, backbone.spec)
        backbone.save_companions(store.directory)
        if backbone.tuning:
            backbone.tuning.write_once(store.directory)
        return store

    @classmethod
    def from_description(cls, directory: Path, stored: StoreDescription) -> "Store":
        text_tower: TextTowerKind = "none"
        if stored["text"]:
            text_tower = "causal"
        elif stored.get("fixed_text"):
            text_tower = "fixed"
        shapes = {kind: tuple(shape) for kind, shape in stored["shapes"].items()}
        spec = BackboneSpec(shapes, text_tower, stored.get("aspect_view", False))
        return cls(directory, stored["name"], stored["id"], stored["identity"], spec)

    def describe(self) -> StoreDescription:
        description: StoreDescription = {
            "name": self.name,
            "id": self.id,
            "identity": self.identity,
            "shapes": self.spec.shapes,
            "text": self.spec.text_tower == "causal",
        }
        if self.spec.text_tower == "fixed":
            description["fixed_text"] = True
        if self.spec.has_aspect_view:
            description["aspect_view"] = True
        return description

    def has_name(self, canonical_name: str) -> bool:
        """A store that was created under a backbone's full name also has its short name."""
        from ..backbones.registry import canonicalize_name  # It imports torch, which listing the cache does not need.

        return canonicalize_name(self.name) == canonical_name

    @property
    def is_imported(self) -> bool:
        return "imported" in self.identity

    def list_features(self) -> list[Feature]:
        """Return the features that have at least one shard."""
        return sorted({Feature(*path.parts[-3:-1]) for path in self.directory.glob("*/*/*.h5")})

    def list_shard_paths(self, feature: Feature) -> list[Path]:
        return list_shard_paths(self.directory / str(feature))

    def list_derived_paths(self) -> list[Path]:
        return sorted(self.directory.glob(f"{DERIVED_DIRECTORY}/*.safetensors"))

    def list_weight_paths(self) -> list[Path]:
        """Return the weight files: a text tower, or a fine-tuned network."""
        return sorted(self.directory.glob("*.safetensors"))

    def open_shard(self, path: Path) -> Shard:
        return Shard.open(path, {"identity": self.id, "view": path.parts[-3], "kind": path.parts[-2]})

    def open_shards(self, feature: Feature) -> list[Shard]:
        return [self.open_shard(path) for path in self.list_shard_paths(feature)]

    def add_rows(self, feature: Feature, keys: np.ndarray, values: np.ndarray, device: str, precision: str) -> None:
        attributes = {"identity": self.id, **feature._asdict(), "device": device, "precision": precision}
        write_shard(self.directory / str(feature), keys, values, attributes)


def find_first_indices(values: np.ndarray, queries: np.ndarray) -> np.ndarray:
    """Return the index of the first occurrence in `values` of each query, or -1."""
    if not len(values):
        return np.full(len(queries), -1)
    distinct, first_indices = np.unique(values, return_index=True)
    indices = np.searchsorted(distinct, queries).clip(max=len(distinct) - 1)
    return np.where(distinct[indices] == queries, first_indices[indices], -1)


def locate_keys(shards: list[Shard], keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the index of the first shard that has each key, or -1, and the key's row in that shard."""
    stored_keys = np.concatenate([np.zeros(0, KEY_DTYPE), *(shard.keys for shard in shards)])
    indices = find_first_indices(stored_keys, keys.astype(KEY_DTYPE, copy=False))
    starts = np.cumsum([0, *(len(shard.keys) for shard in shards)])
    shard_indices = np.searchsorted(starts, indices, side="right") - 1
    return shard_indices, indices - starts[shard_indices]


def read_store(path: Path) -> Store:
    return Store.from_description(path.parent, read_json(path, FORMAT, with_checksum=True))


def list_stores(cache: Path) -> list[Store]:
    """Return all stores, ordered by their latest shard, newest first."""
    stores = map(read_store, sorted(cache.glob(f"*/{DESCRIPTION_FILE}")))
    return sorted(stores, key=_get_latest_shard_time, reverse=True)


def _get_latest_shard_time(store: Store) -> int:
    return max((path.stat().st_mtime_ns for path in store.directory.glob("*/*/*.h5")), default=0)


def find_store(cache: Path, store_id: str) -> Store | None:
    return next((store for store in list_stores(cache) if store.id == store_id), None)
