"""Building heads, and loading them from runs."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import xxhash

from ..backbones.base import Backbone
from ..backbones.restoring import restore_backbone
from ..backbones.text import TextEncoder
from ..backbones.tuning import TUNED_WEIGHTS_FILE
from ..cache.cached_dataset import CachedDataset, format_extraction_hint, list_dataset_stores
from ..cache.memo import Memo, Tensors
from ..cache.store import DERIVED_DIRECTORY, IMPORTED_FEATURE, Store, find_store
from ..data.dataset import TRAIN, Dataset
from ..data.schema import Vocabulary
from ..errors import NotCachedError, UserError
from ..heads import Context, Head
from ..heads.plugins.loading import parse_head_file
from ..heads.registry import find_head, get_builtin_heads
from ..heads.state import load_state
from ..runtime.device import select_dtype
from ..settings import Settings
from ..storage.documents import compute_short_digest
from ..storage.paths import FileVersions, read_file_versions
from ..storage.tensors import read_tensors, write_tensors
from .run import HEAD_FILE, REFIT_FILE, WEIGHTS_FILE, Run

_MASK_KEY = "feasible"
MIN_FLOAT16_PAIRS = 500
"""The text features of fewer pairs than this are stored in float32."""


def build_head(
    head_class: type[Head],
    settings: Settings,
    vocabulary: Vocabulary,
    store: Store,
    load_text_tower: Callable[[torch.device, torch.dtype], TextEncoder | None] | None,
    device: torch.device,
    train_digest: str | None = None,
) -> Head:
    """Return an untrained head on `device`. The text tower is loaded only for a head that can use it.

    With `train_digest`, from `compute_train_digest`, the head may keep derived tensors in `store`.
    """
    dtype = select_dtype(device, settings.precision, gradients=True)
    tower = load_text_tower(device, dtype) if load_text_tower and head_class.get_spec().text_use != "none" else None
    context = Context(vocabulary, store.spec.shapes, tower, device, dtype)
    if train_digest:
        context = replace(
            context,
            derived_directory=store.directory / DERIVED_DIRECTORY,
            train_digest=train_digest,
            head_id=_compute_head_id(head_class, settings),
        )
    return head_class(settings, context).to(device)


def compute_train_digest(dataset: Dataset, keys: np.ndarray) -> str:
    """Return a digest of the contents and the labels of the training images."""
    train = dataset.select_rows(dataset.split == TRAIN)
    digest = xxhash.xxh3_128(keys[dataset.split == TRAIN].tobytes())
    for column in train.columns:
        digest.update(ascii(column.schema).encode() + column.targets.tobytes())
    return digest.hexdigest()


def _compute_head_id(head_class: type[Head], settings: Settings) -> str:
    """A built-in head's memos depend on no setting but its inputs, so the trials of a sweep share them."""
    # The name of a user's module contains the digest of its files.
    parts = [head_class.__module__, head_class.__qualname__, head_class.inputs(settings), settings.trains_backbone]
    if settings.trains_backbone:  # The features are then computed in this precision.
        parts.append(settings.precision)
    if head_class not in get_builtin_heads().values():
        parts.append(settings.model_dump_json())
    return compute_short_digest(parts, 32)


def save_weights(head: Head, path: Path, mask: np.ndarray | None) -> None:
    write_tensors(path, head.state_dict() | ({} if mask is None else {_MASK_KEY: torch.from_numpy(mask)}))


def load_weights(head: Head, path: Path) -> np.ndarray | None:
    """Load weights into `head`, and return the stored mask of feasible pairs if there is one."""
    state = read_tensors(path)[0]
    mask = state.pop(_MASK_KEY, None)
    try:
        load_state(head, state, head.context.device)
    except RuntimeError as error:
        reason = " ".join(str(error).split("\n")[1:]).strip()
        raise UserError(f"{path} does not fit {type(head).__name__} with these settings: {reason}") from error
    return None if mask is None else mask.numpy()


@torch.no_grad()
def load_pair_features(head: Head, weights_path: Path | None) -> None:
    """Give `head` the text features of all pairs from a file beside any `weights_path`, which is created if absent."""

    def encode_pairs() -> Tensors:
        features = head.eval().get_pair_features(head.vocabulary.candidates())
        if features is None:
            return {}
        return {"features": features.half() if len(features) >= MIN_FLOAT16_PAIRS else features}

    tensors = Memo(weights_path and weights_path.with_stem(f"{weights_path.stem}-pairs")).load_or_compute(encode_pairs)
    head.pair_features = tensors["features"].to(head.context.device) if tensors else None


def load_head_class(run: Run, trust_code: bool) -> tuple[type[Head], Settings]:
    """Return the run's head class and its recorded settings."""
    head_file = parse_head_file(run.record.head)
    head_class = find_head(f"{run.directory / HEAD_FILE}:{head_file[1]}" if head_file else run.record.head, trust_code)
    return head_class, head_class.Settings.check(run.record.settings)


def get_backbone_name(run: Run) -> str:
    """Return the name that loads the run's network."""
    return str(run.directory) if (run.directory / TUNED_WEIGHTS_FILE).exists() else run.record.cache["name"]


def open_run_store(run: Run, dataset: Dataset, cache_directory: Path, trust_code: bool = False) -> Store:
    """Return the store that the run was trained on. If it is absent, the error says how to extract `dataset`."""
    expected = run.record.cache
    store = find_store(cache_directory, expected["id"])
    if store is None:
        head_class, settings = load_head_class(run, trust_code)
        hint = format_extraction_hint(dataset, get_backbone_name(run), head_class.features(settings), cache_directory)
        raise NotCachedError(
            f"{cache_directory} lacks the {expected['name']} features ({expected['id']}) of {run.directory}. "
            + ("Import the same embeddings again." if "imported" in expected["identity"] else hint)
        )
    # The run's own description applies, because a later extraction may add a text tower to the store.
    return Store.from_description(store.directory, expected)


def join_run_features(dataset: Dataset, keys: np.ndarray, store: Store, device: torch.device) -> CachedDataset:
    """Return another data set joined to the run's `store`.

    Each import is a separate store, so for a run on one it is joined to its own import under the same backbone name.
    """
    stores = [store]
    if store.is_imported:
        for other in list_dataset_stores(store.directory.parent, dataset):
            is_same_model = other.name == store.name and other.spec.shapes == store.spec.shapes
            if other.is_imported and is_same_model and other.identity.get("weights") == store.identity.get("weights"):
                stores.append(other)
    candidates = [CachedDataset(dataset, keys, candidate, device) for candidate in stores]
    if len(candidates) == 1:
        return candidates[0]
    return next((c for c in candidates if not c.get_table(IMPORTED_FEATURE).is_missing.any()), candidates[0])


def restore_run(
    run: Run, cache_directory: Path, device: torch.device, trust_code: bool = False
) -> tuple[CachedDataset, Head, np.ndarray | None]:
    """Return the run's labels joined to the store that it was trained on, its head, and its feasibility mask."""
    head_class, settings = load_head_class(run, trust_code)
    dataset, keys = run.labels
    store = open_run_store(run, dataset, cache_directory, trust_code)
    cached = CachedDataset(dataset, keys, store, device)
    train_digest = compute_train_digest(dataset, keys)
    head = build_head(head_class, settings, dataset.vocabulary, store, cached.get_text_tower, device, train_digest)
    return cached, head, load_weights(head, run.directory / WEIGHTS_FILE)


class FinalModel(NamedTuple):
    """What inference needs of a finished run. It is independent of the cache."""

    head: Head
    mask: np.ndarray | None
    """The feasible pairs."""
    weights_path: Path
    weights_version: FileVersions
    store: Store
    backbone: Backbone | None

    def load_pair_features(self) -> None:
        """The run's file is used only while the directory holds the loaded weights, and not a later run's."""
        is_current = read_file_versions([self.weights_path]) == self.weights_version
        load_pair_features(self.head, self.weights_path if is_current else None)


def load_final_model(
    run: Run, device: torch.device, trust_code: bool = False, precision: str | None = None
) -> FinalModel:
    """Return the run's head, with its refitted weights if it has any, and its backbone.

    `precision` replaces the head's setting. Raise `UserError` unless the backbone has the weights of the run.
    """
    head_class, settings = load_head_class(run, trust_code)
    settings = settings.model_copy(update={"precision": precision or settings.precision})
    store = Store.from_description(run.directory, run.record.cache)
    backbone = restore_backbone(get_backbone_name(run), store.identity) if "weights" in store.identity else None
    if backbone and backbone.identity["weights"] != store.identity["weights"]:
        raise UserError(f"{backbone.name} now has other weights than {run.directory} was trained on.")
    load_text_tower = backbone.create_text_tower if backbone and store.spec.has_text_tower else None
    head = build_head(head_class, settings, _get_final_vocabulary(run), store, load_text_tower, device)
    return _load_final_weights(run, head, store, backbone)


def load_cached_model(run: Run, cached: CachedDataset, trust_code: bool = False) -> FinalModel:
    """Return the model of `load_final_model` without a backbone, for the features and the text tower of `cached`."""
    head_class, settings = load_head_class(run, trust_code)
    store = Store.from_description(run.directory, run.record.cache)
    load_text_tower = cached.get_text_tower if store.spec.has_text_tower else None
    head = build_head(head_class, settings, _get_final_vocabulary(run), store, load_text_tower, cached.device)
    return _load_final_weights(run, head, store, None)


def _get_final_vocabulary(run: Run) -> Vocabulary:
    dataset = run.labels.dataset
    return (dataset.with_all_in_train() if run.is_refitted else dataset).vocabulary


def _load_final_weights(run: Run, head: Head, store: Store, backbone: Backbone | None) -> FinalModel:
    weights_path = run.directory / (REFIT_FILE if run.is_refitted else WEIGHTS_FILE)
    version = read_file_versions([weights_path])
    return FinalModel(head.eval(), load_weights(head, weights_path), weights_path, version, store, backbone)
