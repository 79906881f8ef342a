"""A sweep resolved against its data: each trial's settings, the folds, and the digest that identifies its study."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from ..artifacts.recipe import Recipe
from ..artifacts.records import SettingValues
from ..artifacts.run_directory import compute_labels_digest, create_resolved_recipe, define_run
from ..cache.cached_dataset import CachedDataset
from ..cache.labelled import make_grouped_folds
from ..directories import Folders
from ..errors import UserError, format_parameter
from ..settings import Settings
from ..storage.documents import compute_short_digest
from ..storage.paths import slugify
from ..training.requirements import resolve_settings
from ..training.selection import count_train_images, open_cached_dataset, resolve_cached_settings, select_store
from .space import BACKBONE_AXIS, Space, Sweep


class TrialChange(NamedTuple):
    """A trial's values, separated into its backbone's store name and its settings."""

    backbone: str
    settings: SettingValues


def open_backbones(sweep: Sweep, folders: Folders, device: torch.device) -> dict[str, CachedDataset]:
    """Return the data set joined to each backbone's store, by store name. Rows and splits depend on no store."""
    names = sweep.list_backbones()
    if not names:
        cached = open_cached_dataset(sweep, folders, device)
        return {cached.store.name: cached}

    def select_backbone(name: str) -> Sweep:
        return sweep.model_copy(update={"backbone": name, "store": sweep.store if name == sweep.backbone else None})

    first = open_cached_dataset(select_backbone(names[0]), folders, device)
    datasets = {first.store.name: first}
    for name in names[1:]:
        cached = select_store(sweep.load_head(), select_backbone(name), first.dataset, first.keys, folders, device)
        datasets[cached.store.name] = cached
    return datasets


class SweepPlan:
    def __init__(self, sweep: Sweep, datasets: dict[str, CachedDataset]) -> None:
        self.sweep = sweep
        self.head_class = sweep.load_head()
        self.seeds = sweep.seeds or [0]
        self.datasets = datasets
        cached = next(iter(datasets.values()))
        self.cached = cached

        backbones = list(datasets) if sweep.list_backbones() else []
        self.space = Space(sweep, self.head_class.get_spec().search_space, self._find_inactive_settings, backbones)
        self.bases = {
            name: resolve_cached_settings(dataset, self.head_class, sweep.settings)
            for name, dataset in datasets.items()
        }
        changes = [*self.space.baselines, *self.space.list_extremes()]
        for settings in map(self.resolve_settings, changes):  # Every fault is reported before the first trial.
            if table := sweep.load_feasibility(settings):
                table.get_scores(cached.dataset.vocabulary)
        if sweep.folds == 1:
            raise UserError(f"{format_parameter('folds')} must be 2 or more.")

        self.folds = []
        if sweep.folds:
            self.folds = make_grouped_folds(cached.dataset, cached.keys, cached.cache_directory, sweep.folds)
        self.title = slugify(f"sweep {cached.dataset.name} {sweep.head.rpartition(':')[2]}")
        self.digest = self._compute_digest()
        """It alone identifies the study. The title is only for display."""

    def _compute_digest(self) -> str:
        """The digest omits the budget, so that a larger one continues the same study."""
        definition = [
            *(define_run(self.sweep, self.bases[name], dataset) for name, dataset in self.datasets.items()),
            self.space.definition,
            self.space.is_grid,
            self.seeds,
            self.sweep.folds,
        ]
        for fold in self.folds:  # Trials are comparable only on the same folds, which also depend on the groups.
            names = np.array(fold.images.tolist())
            definition.append(compute_labels_digest(replace(self.cached, dataset=fold, keys=names)))
        return compute_short_digest(definition)[:8]

    def is_study(self, name: str) -> bool:
        return name.endswith(f"-{self.digest}")

    def split_change(self, change: SettingValues) -> TrialChange:
        values = dict(change)
        return TrialChange(values.pop(BACKBONE_AXIS, self.cached.store.name), values)

    def create_recipe(self, backbone: str, settings: Settings) -> Recipe:
        return create_resolved_recipe(self.sweep, settings, self.datasets[backbone], self.seeds)

    def resolve_settings(self, change: SettingValues) -> Settings:
        """Return the recipe's settings with `change` applied. Those that then have no effect take their defaults."""
        backbone, values = self.split_change(change)
        inactive = self._find_inactive_settings(change)
        cached = self.datasets[backbone]
        values = self._get_size_defaults(cached) | self.sweep.settings | values
        return resolve_cached_settings(cached, self.head_class, {k: values[k] for k in values if k not in inactive})

    def _find_inactive_settings(self, change: SettingValues) -> dict[str, str]:
        backbone, values = self.split_change(change)
        store = self.datasets[backbone].store
        settings = resolve_settings(self.head_class, self.sweep.settings | values, store.spec)
        return self.head_class.collect_inactive_settings(settings, store.spec.has_text_tower)

    def _get_size_defaults(self, cached: CachedDataset) -> SettingValues:
        """Return the defaults that the data set's size selects. They hold in every trial, even if it varies one."""
        values = self.sweep.settings
        train_count = count_train_images(cached.dataset, self.head_class)
        defaults = self.head_class.get_defaults(values, cached.store.spec, train_count)
        general_defaults = self.head_class.get_defaults(values, cached.store.spec, None)
        return {name: value for name, value in defaults.items() if (name, value) not in general_defaults.items()}
