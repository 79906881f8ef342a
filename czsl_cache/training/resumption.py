"""Finding a run of an earlier release, to resume it on its own split and defaults, which a new run might not get.

No migration can serve such a run, since another split or other settings would change its result.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from ..artifacts.recipe import Recipe
from ..artifacts.run import LABELS_FILE, Run, find_runs
from ..artifacts.run_directory import define_run, list_changed_parts
from ..cache.cached_dataset import CachedDataset
from ..cache.labelled import load_cached_dataset
from ..data.dataset import TRAIN, UNSPLIT, VAL, Dataset
from ..directories import Folders
from ..errors import UserError
from ..storage.paths import slugify
from .earlier_defaults import has_earlier_defaults, iterate_earlier_recipes
from .requirements import resolve_settings
from .selection import count_train_images, open_cached_dataset


def open_earlier_recipe(
    recipe: Recipe, folders: Folders, device: torch.device, out: Path | None
) -> tuple[Recipe, CachedDataset] | None:
    """Return `recipe` under the defaults of 0.2.0 with its data, if it then resumes a run and no later run exists."""
    for earlier in iterate_earlier_recipes(recipe):
        directories = [out] if out else folders.runs.glob(f"*-{recipe.head_identity}-*")
        if not any(map(has_earlier_defaults, find_runs(directories))):
            return None
        try:
            cached = open_cached_dataset(earlier, folders, device)
        except UserError:
            continue
        directories = [out] if out else list_default_directories(recipe, cached, folders.runs)
        if all(map(has_earlier_defaults, find_runs(directories))) and find_earlier_run(earlier, cached, directories):
            return earlier, cached
    return None


def format_run_name(recipe: Recipe, cached: CachedDataset) -> str:
    """Return the start of the default name of a run's directory."""
    return slugify(f"{cached.dataset.name} {recipe.head.rpartition(':')[2]} {cached.store.name}")


def list_default_directories(recipe: Recipe, cached: CachedDataset, runs_directory: Path) -> list[Path]:
    """Return the directories with default names that have runs of this head, data set and backbone."""
    return list(runs_directory.glob(f"{format_run_name(recipe, cached)}-*"))


def find_earlier_run(
    recipe: Recipe, cached: CachedDataset, directories: Sequence[Path]
) -> tuple[Recipe, CachedDataset, Path] | None:
    """Return the recipe, data and directory that resume the latest such run in `directories`.

    It must have the recipe's head, seeds, store and settings, with or without the small-data defaults, and the
    images and labels that the label file has now.
    """
    head_class = recipe.load_head()
    seeds = recipe.seeds or [0]
    for run in sorted(find_runs(directories), key=lambda run: run.record.started, reverse=True):
        is_one_of_several = run.directory.name == f"seed-{run.record.seed}" and run.directory not in directories
        if not is_from_earlier_release(run) or run.record.seed not in seeds or is_one_of_several != (len(seeds) > 1):
            continue

        stored = with_stored_labels(cached, run)
        for train_count in (count_train_images(stored.dataset, head_class), None):
            settings = resolve_settings(head_class, recipe.settings, cached.store.spec, train_count)
            if not list_changed_parts(run, define_run(recipe, settings, stored)) and has_current_labels(run, cached):
                directory = run.directory.parent if is_one_of_several else run.directory
                return recipe.with_settings(settings.model_dump()), stored, directory
    return None


def is_from_earlier_release(run: Run) -> bool:
    return "split_policy" not in run.record.data and (run.directory / LABELS_FILE).exists()


def with_stored_labels(cached: CachedDataset, run: Run) -> CachedDataset:
    """Return `cached` with the rows and the split of `run`."""
    stored, keys = run.labels
    current = cached.dataset
    dataset = replace(stored, source=current.source, roots=current.roots, split_policy=current.split_policy)
    return replace(cached, dataset=dataset, keys=keys, _tables={})


def has_current_labels(run: Run, cached: CachedDataset) -> bool:
    """Return whether `run` has the images and the labels that the label file of `cached` has now."""
    label_path = cached.dataset.label_path
    if label_path is None:
        return False
    table = load_cached_dataset(label_path, Folders(cache=cached.cache_directory))
    stored, keys = run.labels
    is_stored = np.isin(table.images.astype(str), stored.images.astype(str))  # False for skipped images.
    return bool(np.isin(cached.keys, keys).all() and _is_completion(stored, table.select_rows(is_stored)))


def _is_completion(stored: Dataset, table: Dataset) -> bool:
    """Return whether `stored` is `table`, with at most its missing splits generated."""
    if not (np.array_equal(stored.images, table.images) and stored.columns == table.columns):
        return False
    is_generated = table.split == UNSPLIT
    if VAL not in table.split:
        is_generated |= (table.split == TRAIN) & (stored.split == VAL)
    return bool((is_generated | (stored.split == table.split)).all())
