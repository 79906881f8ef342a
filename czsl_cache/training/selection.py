"""Selecting the data set and the store that a recipe names or leaves open."""

from pathlib import Path

import numpy as np
import torch

from ..artifacts.recipe import Recipe
from ..artifacts.records import SettingValues
from ..artifacts.run_directory import compute_labels_digest
from ..backbones.registry import canonicalize_name, get_short_names, load_backbone
from ..cache.cached_dataset import CachedDataset, format_extraction_hint, list_dataset_stores
from ..cache.labelled import load_labelled_keys
from ..cache.manifest import list_manifest_paths, read_summary
from ..cache.store import Store
from ..data.dataset import SPLITS, TRAIN, VAL, Dataset
from ..directories import Folders
from ..errors import NotCachedError, UserError, format_call, format_items, format_parameter
from ..heads import Head
from ..settings import Settings, TrainSettings
from .requirements import find_incompatibility, resolve_settings


def count_train_images(dataset: Dataset, head_class: type[Head]) -> int:
    rows = dataset.get_all_rows(TRAIN) if head_class.get_spec().trains_all_columns else dataset.get_rows(TRAIN)
    return len(rows)


def resolve_cached_settings(cached: CachedDataset, head_class: type[Head], values: SettingValues) -> Settings:
    """Return the head's settings under `values`. Raise `NotCachedError` unless the store has all that they read."""
    store = cached.store
    settings = resolve_settings(head_class, values, store.spec, count_train_images(cached.dataset, head_class))
    if reason := find_incompatibility(head_class, settings, store.spec):
        origin = "imported for" if store.is_imported else "of"
        raise NotCachedError(f"This head {reason}, which the cache {origin} {store.name} does not provide.")
    settings.check_inherited_ranges()
    head_class.check_settings_active(settings, store.spec.has_text_tower)
    if settings.trains_backbone and store.is_imported:
        raise UserError(f"`finetune` needs the network, and the cache has only imported features of {store.name}.")
    if not settings.trains_backbone:
        cached.require_features(head_class.features(settings))
    return settings


def open_cached_dataset(
    recipe: Recipe, folders: Folders, device: torch.device, needs_labels: bool = True
) -> CachedDataset:
    """Return the recipe's data set joined to its store. Raise `UserError` unless exactly one choice fits.

    Without `needs_labels`, a head that has no training steps also fits a data set without any label.
    """
    head_class = recipe.load_head()
    head_class.Settings.check(recipe.settings)
    manifests = map(read_summary, list_manifest_paths(folders.cache))
    sources = [recipe.data] if recipe.data else sorted({s for m in manifests for s in m["sets"]}, key=len)
    choices: dict[str, CachedDataset] = {}  # One data set may have been extracted under several names, or moved.
    errors = []
    for source in sources:
        try:
            dataset, keys = load_labelled_keys(source, folders)
            _check_labels(head_class, dataset, needs_labels)
            cached = select_store(head_class, recipe, dataset, keys, folders, device)
            choices.setdefault(compute_labels_digest(cached) if len(sources) > 1 else "", cached)
        except UserError as error:
            errors.append(error)
    if not choices:
        call = format_call("extract", data="DATA", backbone=recipe.backbone or head_class.get_spec().backbone)
        message = f"No data set in {folders.cache} has the features for '{recipe.head}'. Extract one with:\n  {call}"
        raise errors[0] if errors else UserError(message)
    if len(choices) > 1:
        options = [format_parameter("data", choice.dataset.source) for choice in choices.values()]
        raise UserError(f"Several cached data sets fit '{recipe.head}'. Choose one:{format_items(options)}")
    (cached,) = choices.values()
    return cached


def _check_labels(head_class: type[Head], dataset: Dataset, needs_labels: bool) -> None:
    """Raise `UserError` if the head cannot be fitted to the labels and the splits of `dataset`."""
    is_labelled = dataset.is_labelled.any()
    if not is_labelled and (needs_labels or issubclass(head_class.Settings, TrainSettings)):
        raise UserError(
            f"{dataset.name} has no label to learn from or to score. Label some rows, or train with "
            f"{format_parameter('head', 'zeroshot')}, which needs only the columns' values."
        )
    for split in (TRAIN, VAL) if is_labelled else ():
        if split not in dataset.split:
            cause = " The rows that `data next` chose do not count for val." if dataset.chosen_mask.any() else ""
            raise UserError(f"{dataset.name} has no {SPLITS[split]} images. Label more, or change their splits.{cause}")
    if not (dataset.has_pairs or head_class.get_spec().trains_all_columns):
        names = " and ".join(f"'{column.name}'" for column in dataset.columns[:2])
        cause = (
            f"too few rows have exactly one value in both {names}" if len(dataset.columns) > 1 else "it has one column"
        )
        raise UserError(
            f"{head_class.__name__} learns pairs, and {dataset.name} has none: {cause}. "
            f"Use {format_parameter('head', 'best')}."
        )


def select_store(
    head_class: type[Head], recipe: Recipe, dataset: Dataset, keys: np.ndarray, folders: Folders, device: torch.device
) -> CachedDataset:
    """Return `dataset` joined to the store that has the recipe's features. Raise `UserError` if none or several do."""
    name = canonicalize_name(recipe.backbone or head_class.get_spec().backbone)
    settings = head_class.Settings.check(recipe.settings)
    stores = list_dataset_stores(folders.cache, dataset)
    if settings.trains_backbone:
        if recipe.backbone is None:
            candidates = [CachedDataset(dataset, keys, store, device) for store in stores if not store.is_imported]
            pretrained = [cached for cached in candidates if not cached.is_tuned]
            name = _select_backbone(head_class, recipe.settings, pretrained) or name
        store = Store.create_for_backbone(folders.cache, load_backbone(recipe.backbone or name))
        return CachedDataset(dataset, keys, store, device)

    stores = [store for store in stores if recipe.store in (None, store.id)]
    if recipe.store and not stores:
        raise NotCachedError(
            f"{folders.cache} lacks the store {recipe.store} of {name}, which the recipe names. Extract or import "
            "the same features again, or remove `store` from the recipe to train on other ones."
        )
    candidates = [CachedDataset(dataset, keys, store, device) for store in stores]
    errors = []
    if recipe.backbone is None:
        name = canonicalize_name(_select_backbone(head_class, recipe.settings, candidates) or name)
    for cached in (candidate for candidate in candidates if candidate.store.has_name(name)):
        try:
            resolve_cached_settings(cached, head_class, recipe.settings)
        except NotCachedError as error:
            errors.append(error)
        else:
            return cached
    if errors:
        raise errors[0]
    if name not in get_short_names() and ":" not in name and not Path(recipe.backbone or "").is_dir():
        load_backbone(name)  # Raises the error that lists the names.
    if (keys == b"").all():
        raise NotCachedError(
            f"No image of {dataset.name}, such as {dataset.images[0]}, has a file under {dataset.roots[0]} or is in "
            f"{folders.cache}. Restore the files and run `czsl extract`, or import embeddings with `czsl cache import`."
        )
    features = head_class.features(settings)
    is_default = features == head_class.features(head_class.Settings.check({})) and ":" not in recipe.head
    hint = format_extraction_hint(dataset, recipe.backbone or name, () if is_default else features, folders.cache)
    raise NotCachedError(f"{folders.cache} has no {name} features. {hint}")


def _select_backbone(head_class: type[Head], values: SettingValues, candidates: list[CachedDataset]) -> str | None:
    """Among the compatible backbones with features of the data set, return the head's default or the only one.

    ViT-L/14 is every head's second choice. Then a backbone that has all the head's kinds takes precedence over one
    that has only the pooled vector.
    """
    usable_stores = []
    for cached in candidates:
        settings = resolve_settings(head_class, values, cached.store.spec)
        if find_incompatibility(head_class, settings, cached.store.spec):
            continue
        # A fine-tuned run stores the features of val and test alone, which do not make its backbone a choice.
        is_absent = np.any if cached.is_tuned else np.all
        if any(not is_absent(cached.get_table(feature).is_missing) for feature in head_class.features(settings)):
            usable_stores.append(cached.store)

    for name in (head_class.get_spec().backbone, Head.get_spec().backbone):
        if any(store.name == name for store in usable_stores):
            return name
    complete_stores = [store for store in usable_stores if head_class.has_all_kinds(values, store.spec)]
    names = list(dict.fromkeys(store.name for store in complete_stores or usable_stores))
    if len(names) > 1:
        options = [format_parameter("backbone", name) for name in names]
        raise UserError(f"Several cached backbones fit. Choose one:{format_items(options)}")
    return names[0] if names else None
