"""Sweeps: trials on val or on folds, then the best trial as a run."""

import multiprocessing
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import optuna
import torch
from optuna.pruners import MedianPruner, NopPruner
from optuna.trial import FrozenTrial, TrialState

from ..artifacts.recipe import Recipe
from ..artifacts.records import EpochRecord, SettingValues, SweepResult, TrialRecord
from ..artifacts.run import SWEEP_FORMAT, find_runs
from ..artifacts.run_directory import compute_labels_digest, create_resolved_recipe, define_run, list_changed_parts
from ..cache.cached_dataset import CachedDataset
from ..cache.labelled import make_grouped_folds
from ..directories import Folders
from ..errors import RunError, UserError, format_parameter
from ..heads.registry import find_head
from ..runtime.device import get_free_bytes, is_discrete_gpu, select_device
from ..settings import Settings
from ..storage.documents import compute_short_digest, write_json
from ..storage.locks import create_lock
from ..storage.outputs import OutputFile
from ..storage.paths import slugify
from ..training.requirements import resolve_settings
from ..training.sampler import trains_on_columns
from ..training.selection import count_train_images, open_cached_dataset, resolve_cached_settings
from ..training.trainer import TrainOptions, train_recipe
from .space import BACKBONE_AXIS, Space, Sweep
from .studies import DATABASE_FILE, StudyStorage, get_latest_trials
from .sweep_outputs import create_output_files
from .trials import TrialEvaluator, get_best_objective

TrialCallback = Callable[[list[TrialRecord]], None]


class _TrialChange(NamedTuple):
    """A trial's values, separated into its backbone's store name and its settings."""

    backbone: str
    settings: SettingValues


def _open_backbones(sweep: Sweep, folders: Folders, device: torch.device) -> dict[str, CachedDataset]:
    """Return the data set joined to each backbone's store, by store name. Rows and splits depend on no store."""
    names = sweep.list_backbones()
    if not names:
        cached = open_cached_dataset(sweep, folders, device)
        return {cached.store.name: cached}
    datasets = {}
    data = sweep.data
    for name in names:
        update = {"data": data, "backbone": name, "store": sweep.store if name == sweep.backbone else None}
        cached = open_cached_dataset(sweep.model_copy(update=update), folders, device)
        datasets[cached.store.name] = cached
        data = cached.dataset.source
    return datasets


class SweepRunner:
    """One process's share of a sweep. Each backbone's features are loaded once, for all its trials."""

    def __init__(self, sweep: Sweep, folders: Folders, device: str | None, out: Path | None, overwrite: bool) -> None:
        self.sweep = sweep
        self.head_class = find_head(sweep.head)
        self.seeds = sweep.seeds or [0]
        self.datasets = _open_backbones(sweep, folders, select_device(device))
        cached = next(iter(self.datasets.values()))
        self.cached = cached
        backbones = list(self.datasets) if sweep.list_backbones() else []
        self.space = Space(sweep, self.head_class.get_spec().search_space, self._find_inactive_settings, backbones)
        self.bases = {
            name: resolve_cached_settings(dataset, self.head_class, sweep.settings)
            for name, dataset in self.datasets.items()
        }
        changes = [*self.space.baselines, *self.space.list_extremes()]
        if any(self._resolve_settings(change).trains_backbone for change in changes):
            raise UserError("A sweep trains from the cache. Fine-tune once, then sweep on that run's features.")
        if sweep.folds == 1:
            raise UserError(f"{format_parameter('folds')} must be 2 or more.")
        # The name omits the budget, so that a larger one continues the same study.
        definition = [
            *(define_run(sweep, self.bases[name], dataset) for name, dataset in self.datasets.items()),
            self.space.definition,
            self.space.is_grid,
            self.seeds,
            sweep.folds,
        ]
        folds = []
        if sweep.folds:
            folds = make_grouped_folds(cached.dataset, cached.keys, folders.cache, sweep.folds)
            # Trials are comparable only on the same folds, and the labels alone do not determine the groups.
            definition += [
                compute_labels_digest(replace(cached, dataset=f, keys=np.array(f.images.tolist()))) for f in folds
            ]
        self._evaluators = {
            name: TrialEvaluator(self.head_class, dataset, folds or [dataset.dataset], self.seeds)
            for name, dataset in self.datasets.items()
        }
        title = slugify(f"sweep {cached.dataset.name} {sweep.head.rpartition(':')[2]}")
        self.name = f"{title}-{compute_short_digest(definition)[:8]}"
        self.directory = out or folders.runs / self.name
        self._overwrite = overwrite
        has_storage = sweep.storage or (self.directory / DATABASE_FILE).exists()
        studies = StudyStorage(self.directory, sweep.storage, sweep.heartbeat) if has_storage else None
        for output in self._create_output_files(studies):
            output.check()
        self._studies = studies or StudyStorage(self.directory, sweep.storage, sweep.heartbeat)
        prune = not self.space.is_grid if sweep.prune is None else sweep.prune
        pruner = MedianPruner(n_startup_trials=4, n_warmup_steps=2) if prune else NopPruner()
        self._study = self._studies.open_study(self.name, pruner)

    def run_trials(self, on_update: TrialCallback = lambda trials: None) -> None:
        deadline = time.monotonic() + 60 * (self.sweep.minutes or float("inf"))
        self._notify = lambda: on_update(self.list_trials())
        self._studies.run_pending_trials(self._study, self.space.trial_count, self._run_trial, deadline, self._notify)

    def list_trials(self) -> list[TrialRecord]:
        return list(map(self._describe_trial, get_latest_trials(self._study)))

    def train_best_trial(self, test: bool) -> SweepResult:
        """Write the best trial's recipe. One of the workers makes it a run, and scores test."""
        trials = self.list_trials()
        complete = [trial for trial in trials if trial["state"] == "complete"]
        if not complete:
            raise RunError(f"No trial finished. The first failure: {trials[0]['error'] if trials else 'none started'}")
        best = max(complete, key=lambda trial: trial["value"] or 0)
        backbone = self._split_change(best["settings"]).backbone
        settings = self._resolve_settings(best["settings"])
        recipe = self._create_recipe(backbone, settings)
        recipe_file, record_file = self._create_output_files(self._studies)
        output_lock = create_lock(self.directory / ".output.lock")  # Workers can share the directory.
        with output_lock, recipe_file.replace() as temporary_path:
            recipe.write(temporary_path)

        def train_run(trial: optuna.Trial, job_index: int) -> float:
            out = self.directory / f"trial-{best['trial']}-{compute_short_digest(recipe.settings)[:6]}"
            definition = define_run(recipe, settings, self.datasets[backbone])
            if any(list_changed_parts(run, definition) for run in find_runs([out])):
                # An earlier study in this directory had other labels, features or code. Its run is kept.
                out = out.with_name(f"{out.name}-{compute_short_digest(definition)[:6]}")
            trained = self._evaluators[backbone].get_trained_weights(settings)
            options = TrainOptions(resume=True, test=test, trained=trained)
            trial.set_user_attr("result", train_recipe(recipe, self.datasets[backbone], self.directory, out, options))
            return 0.0

        study = self._studies.open_study(f"{self.name}/winner-{best['trial']}" + ("" if test else "-without-test"))
        failure_count = sum(trial.state == TrialState.FAIL for trial in get_latest_trials(study))  # Retried once more.
        self._studies.run_pending_trials(study, failure_count + 1, train_run)
        attributes = get_latest_trials(study)[-1].user_attrs
        if "result" not in attributes:
            raise RunError(f"The best trial could not be trained: {attributes.get('error', 'its worker died')}")
        metric = "tag accuracy" if trains_on_columns(self.head_class, self.cached.dataset) else "AUC"
        result = SweepResult(
            sweep=str(self.directory),
            study=self.name,
            head=self.sweep.head,
            objective=f"mean {metric} over {self.sweep.folds} folds" if self.sweep.folds else f"val {metric}",
            recipe=str(recipe_file.path),
            baseline=None if self.space.is_grid else trials[0]["value"],
            best=best,
            winner=attributes["result"],
            trials=trials,
        )
        with output_lock, record_file.replace() as temporary_path:
            write_json(temporary_path, {"format": SWEEP_FORMAT, **result})
        return result

    def _split_change(self, change: SettingValues) -> _TrialChange:
        values = dict(change)
        return _TrialChange(values.pop(BACKBONE_AXIS, self.cached.store.name), values)

    def _create_recipe(self, backbone: str, settings: Settings) -> Recipe:
        return create_resolved_recipe(self.sweep.head, settings, self.datasets[backbone], self.seeds)

    def _find_inactive_settings(self, change: SettingValues) -> dict[str, str]:
        backbone, values = self._split_change(change)
        store = self.datasets[backbone].store
        settings = resolve_settings(self.head_class, self.sweep.settings | values, store.spec)
        return self.head_class.find_inactive_settings(settings, store.spec.has_text_tower)

    def _resolve_settings(self, change: SettingValues) -> Settings:
        """Return the recipe's settings with `change` applied. Those that then have no effect take their defaults."""
        backbone, values = self._split_change(change)
        inactive = self._find_inactive_settings(change)
        cached = self.datasets[backbone]
        values = self._get_size_defaults(cached) | self.sweep.settings | values
        return resolve_cached_settings(cached, self.head_class, {k: values[k] for k in values if k not in inactive})

    def _get_size_defaults(self, cached: CachedDataset) -> SettingValues:
        """Return the defaults that the data set's size selects. They hold in every trial, even if it varies one."""
        values = self.sweep.settings
        train_count = count_train_images(cached.dataset, self.head_class)
        defaults = self.head_class.get_defaults(values, cached.store.spec, train_count)
        general_defaults = self.head_class.get_defaults(values, cached.store.spec, None)
        return {name: value for name, value in defaults.items() if (name, value) not in general_defaults.items()}

    def _create_output_files(self, studies: StudyStorage | None) -> tuple[OutputFile, OutputFile]:
        recipes = {name: self._create_recipe(name, base) for name, base in self.bases.items()}
        trials = studies.read_trials(self.name) if studies else []
        return create_output_files(self.directory, self.name, recipes, trials, self._overwrite)

    def _run_trial(self, trial: optuna.Trial, job_index: int) -> float:
        """Return the mean, over seeds and folds, of the best epoch's objective."""
        integers = {name for name, field in self.head_class.Settings.model_fields.items() if field.annotation is int}
        change = trial.user_attrs.get("settings") or self.space.choose_values(trial, job_index, integers)
        trial.set_user_attr("settings", change)
        changes = self.space.list_variants(job_index, self.head_class.get_spec().scoring_settings)
        variants = None if changes is None else list(map(self._resolve_settings, changes))
        evaluator = self._evaluators[self._split_change(change).backbone]
        objectives: list[float] = []
        training_seconds = 0.0

        def report_epoch(epochs: list[EpochRecord]) -> None:
            nonlocal training_seconds
            training_seconds += epochs[-1]["seconds"]
            trial.report(
                float(np.mean([*objectives, get_best_objective(epochs)])), 100_000 * len(objectives) + len(epochs)
            )
            self._notify()
            if trial.should_prune():
                raise optuna.TrialPruned

        try:
            evaluator.evaluate(self._resolve_settings(change), variants, objectives, report_epoch)
        finally:
            trial.set_user_attr("progress", {"values": objectives, "training_seconds": training_seconds})
            if is_discrete_gpu(self.cached.device):
                torch.accelerator.empty_cache()
        return float(np.mean(objectives))

    def _describe_trial(self, trial: FrozenTrial) -> TrialRecord:
        attributes = trial.user_attrs
        start = trial.datetime_start
        end = trial.datetime_complete
        last_value = None if trial.last_step is None else trial.intermediate_values[trial.last_step]
        backbone, values = self._split_change(attributes.get("settings", {}))
        values[BACKBONE_AXIS] = backbone
        record = TrialRecord(
            trial=attributes["job"],
            state="failed" if trial.state == TrialState.FAIL else trial.state.name.lower(),
            value=last_value if trial.value is None else trial.value,
            settings={
                name: values[name] if name in values else getattr(self.bases[backbone], name)
                for name in self.space.axes
            },
            seconds=(end - start).total_seconds() if start and end else None,
            error=attributes.get("error", "its worker died") if trial.state == TrialState.FAIL else None,
        )
        record.update(attributes.get("progress", {}))
        return record


def _run_worker(sweep: Sweep, folders: Folders, device: str, out: Path, thread_count: int) -> None:
    torch.set_num_threads(thread_count)
    SweepRunner(sweep, folders, device, out, overwrite=True).run_trials()  # It writes no output file.


def _get_default_worker_count(runner: SweepRunner) -> int:
    """A small label space leaves a GPU idle between kernels, so up to four trials share one."""
    cached = runner.cached
    head_class = runner.head_class
    if (
        not is_discrete_gpu(cached.device)
        or cached.dataset.pair_count > 2000
        or runner.space.axes.keys() <= head_class.get_spec().scoring_settings
    ):
        return 1
    worker_bytes = (8 << 30) + sum(
        runner.datasets[name].get_table(feature).byte_count
        for name, base in runner.bases.items()
        for feature in head_class.features(base)
    )
    return int(np.clip(get_free_bytes(cached.device) // worker_bytes, 1, 4))


def run_sweep(
    sweep: Sweep,
    folders: Folders,
    device: str | None = None,
    out: Path | None = None,
    workers: int | None = None,
    test: bool = True,
    show: TrialCallback = lambda trials: None,
    overwrite: bool = False,
) -> SweepResult:
    """Start, join or resume a sweep, with `workers` processes on `device`. `show` receives the trials as they change.

    Without `overwrite`, a best.toml or sweep.json in `out` that the study cannot reproduce raises `UserError`.
    """
    runner = SweepRunner(sweep, folders, device, out, overwrite)
    total_threads = torch.get_num_threads()
    worker_count = min(workers or _get_default_worker_count(runner), runner.space.trial_count)
    thread_count = max(1, total_threads // worker_count)
    context = multiprocessing.get_context("spawn")
    arguments = (sweep, folders, str(runner.cached.device), runner.directory, thread_count)
    processes = [context.Process(target=_run_worker, args=arguments, daemon=True) for _ in range(worker_count - 1)]
    for process in processes:
        process.start()
    torch.set_num_threads(thread_count)
    try:
        runner.run_trials(show)
    finally:
        torch.set_num_threads(total_threads)
    for process in processes:
        process.join()
    return runner.train_best_trial(test)
