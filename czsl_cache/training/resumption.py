"""Finding an unfinished run to resume on its own split and defaults, which a new run might not get.

That applies to a run of format 1, and to one whose recorded split has left the cache. No migration can serve them,
since another split or other settings would change the result.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from ..artifacts.recipe import Recipe
from ..artifacts.run import LABELS_FILE, Run, find_runs
from ..cache.cached_dataset import CachedDataset
from ..cache.manifest import list_cached_images
from ..data.dataset import TRAIN, UNSPLIT, VAL, Dataset
from ..data.loading import load_dataset
from ..heads.plugins.loading import identify_head
from ..heads.registry import find_head
from ..storage.documents import compute_short_digest
from .requirements import resolve_settings


def find_unfinished_run(
    recipe: Recipe, cached: CachedDataset, directories: Sequence[Path]
) -> tuple[Recipe, CachedDataset, Path] | None:
    """Return the recipe, data and directory that resume the latest matching unfinished run in `directories`.

    A run matches if it has the recipe's head, seeds, store and settings without the small-data defaults, and the
    images and labels that the label file has now. It keeps the split that was generated when it started.
    """
    settings = resolve_settings(find_head(recipe.head), recipe.settings, cached.store.spec).model_dump()
    definition = {"head": identify_head(recipe.head), "settings": settings, "cache": cached.store.id}
    digests = {part: compute_short_digest(value) for part, value in definition.items()}
    seeds = recipe.seeds or [0]
    for run in sorted(find_runs(directories), key=lambda run: run.record.started, reverse=True):
        is_one_of_several = run.directory.name == f"seed-{run.record.seed}" and run.directory not in directories
        if (
            not run.is_finished
            and digests.items() <= run.record.definition.items()
            and run.record.seed in seeds
            and is_one_of_several == (len(seeds) > 1)
            and _has_current_labels(run, cached)
        ):
            stored = replace(cached, dataset=run.labels.dataset, keys=run.labels.keys, _tables={})
            return recipe.with_settings(settings), stored, run.directory.parent if is_one_of_several else run.directory
    return None


def _has_current_labels(run: Run, cached: CachedDataset) -> bool:
    label_path = cached.dataset.label_path
    if label_path is None or not (run.directory / LABELS_FILE).exists():
        return False
    table = load_dataset(label_path, label_path.parent, partial(list_cached_images, cached.cache_directory))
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
