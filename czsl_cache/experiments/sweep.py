"""Sweeps: trials on val or on folds, then the best trial, or every one, as a run."""

import multiprocessing
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import cast

import numpy as np
import optuna
import torch
from optuna.pruners import MedianPruner, NopPruner
from optuna.trial import FrozenTrial, TrialState

from ..artifacts.recipe import Recipe
from ..artifacts.records import (
    EpochRecord,
    KeptRun,
    SettingValues,
    SweepResult,
    TrainResult,
    TrialRecord,
    ensure_seed_summary,
)
from ..artifacts.run import SWEEP_FORMAT, Run
from ..artifacts.run_directory import define_run
from ..cache.cached_dataset import CachedDataset
from ..directories import Folders
from ..errors import RunError, UserError
from ..metrics.protocol import get_objective
from ..runtime.device import get_free_bytes, is_discrete_gpu, select_device
from ..runtime.logging import logger
from ..storage.documents import write_json
from ..storage.locks import create_lock
from ..storage.outputs import OutputFile
from ..tagging.metrics import compute_mean_score
from ..training.sampler import trains_on_columns
from ..training.trainer import TrainOptions, train_recipe
from .plan import SweepPlan
from .resumption import open_plan
from .space import BACKBONE_AXIS, Sweep
from .studies import StudyStorage, get_latest_trials
from .sweep_outputs import create_output_files
from .sweep_runs import select_run_directory
from .trials import TrialEvaluator, get_best_objective

TrialCallback = Callable[[list[TrialRecord]], None]


class SweepRunner:
    """One process's share of a sweep. Each backbone's features are loaded once, for all its trials."""

    def __init__(self, plan: SweepPlan, directory: Path, overwrite: bool, test: bool = True) -> None:
        sweep = plan.sweep
        self.plan = plan
        self.directory = directory
        self._evaluators = {
            name: TrialEvaluator(plan.head_class, cached, plan.folds or [cached.dataset], plan.seeds)
            for name, cached in plan.datasets.items()
        }

        self._overwrite = overwrite
        self._test = test
        studies = StudyStorage.open_existing(self.directory, sweep.storage, sweep.heartbeat)
        study_names = studies.list_names() if studies else []
        self.name = next(filter(plan.is_study, study_names), f"{plan.title}-{plan.digest}")
        try:
            for output in self._create_output_files(studies):
                output.check()
        except UserError as error:
            if not study_names or self.name in study_names:
                raise
            raise UserError(
                f"{error}\nThe sweep's file, the head's code or data files, the labels or the features differ from "
                "those of the earlier sweep there. Its runs are kept, and are reused where they still apply."
            ) from error
        self._studies = studies or StudyStorage(self.directory, sweep.storage, sweep.heartbeat)
        prune = not plan.space.is_grid if sweep.prune is None else sweep.prune
        pruner = MedianPruner(n_startup_trials=4, n_warmup_steps=2) if prune else NopPruner()
        self._study = self._studies.open_study(self.name, pruner)

    def retry_failed_trials(self) -> None:
        self._studies.retry_failed_jobs(self._study, is_each_required=self.plan.sweep.keep == "all")

    def run_trials(self, on_update: TrialCallback = lambda trials: None) -> None:
        deadline = time.monotonic() + 60 * (self.plan.sweep.minutes or float("inf"))
        self._notify = lambda: on_update(self.list_trials())
        self._studies.run_pending_trials(
            self._study, self.plan.space.trial_count, self._run_trial, deadline, self._notify
        )

    def list_trials(self) -> list[TrialRecord]:
        return list(map(self._describe_trial, get_latest_trials(self._study)))

    def finish_sweep(self) -> SweepResult:
        """Write the best trial's recipe and the record. One of the workers makes each kept trial a run."""
        trials = self.list_trials()
        complete = [trial for trial in trials if trial["state"] == "complete"]
        if not complete:
            raise RunError(f"No trial finished. The first failure: {trials[0]['error'] if trials else 'none started'}")
        best = max(complete, key=lambda trial: trial["value"] or 0)
        recipe = self._create_recipe(best["settings"])
        recipe_file, record_file = self._create_output_files(self._studies)
        output_lock = create_lock(self.directory / ".output.lock")  # Workers can share the directory.
        with output_lock, recipe_file.replace() as temporary_path:
            recipe.write(temporary_path, self.directory / f"head-{recipe.head_identity}.py")

        kept_trials = complete if self.plan.sweep.keep == "all" else [best]
        results = {trial["trial"]: self._get_run_result(trial) for trial in kept_trials}
        metric = "tag accuracy" if trains_on_columns(self.plan.head_class, self.plan.cached.dataset) else "AUC"
        if metric == "AUC" and "topk" in results[best["trial"]]:
            metric = f"top-{results[best['trial']]['topk']} AUC"
        result = SweepResult(
            sweep=str(self.directory),
            study=self.name,
            head=self.plan.sweep.head,
            objective=f"mean {metric} over {self.plan.sweep.folds} folds" if self.plan.sweep.folds else f"val {metric}",
            recipe=str(recipe_file.path),
            baseline=None if self.plan.space.is_grid else trials[0]["value"],
            best=best,
            winner=results[best["trial"]],
            trials=trials,
        )
        if self.plan.sweep.keep == "all":
            if failed := [str(trial["trial"]) for trial in trials if trial["state"] == "failed"]:
                logger.warning(
                    f"These trials failed and have no run. The same command retries them: {', '.join(failed)}."
                )
            result["runs"] = [
                cast(KeptRun, {"trial": trial["trial"], "settings": trial["settings"], **results[trial["trial"]]})
                for trial in kept_trials
            ]
        with output_lock, record_file.replace() as temporary_path:
            write_json(temporary_path, {"format": SWEEP_FORMAT, **result})
        return result

    def _create_recipe(self, change: SettingValues) -> Recipe:
        return self.plan.create_recipe(self.plan.split_change(change).backbone, self.plan.resolve_settings(change))

    def _get_run_result(self, trial: TrialRecord) -> TrainResult:
        """Return the result of a trial's run, which one of the workers trains if it does not exist."""

        def train_run(attempt: optuna.Trial, job_index: int) -> float:
            attempt.set_user_attr("result", self._train_run(trial["trial"], trial["settings"]))
            return 0.0

        attempts = {attempt.user_attrs["job"]: attempt for attempt in get_latest_trials(self._study)}
        attributes = attempts[trial["trial"]].user_attrs
        if "result" not in attributes or (self._test and not attributes["result"]["test"]):
            suffix = "" if self._test else "-without-test"
            study = self._studies.open_study(f"{self.name}/winner-{trial['trial']}{suffix}")
            failure_count = sum(attempt.state == TrialState.FAIL for attempt in get_latest_trials(study))
            self._studies.run_pending_trials(study, failure_count + 1, train_run)  # A failure is retried once more.
            attributes = get_latest_trials(study)[-1].user_attrs
        if "result" not in attributes:
            reason = attributes.get("error", "its worker died")
            raise RunError(f"The run of trial {trial['trial']} could not be trained: {reason}")
        if self.plan.sweep.storage or self.plan.sweep.keep != "all":  # The run may be on another machine.
            return cast(TrainResult, attributes["result"])
        with create_lock(self.directory / ".runs.lock"):  # It renames the run, or trains it again if it was deleted.
            return self._train_run(trial["trial"], trial["settings"])

    def _train_run(self, job_index: int, change: SettingValues) -> TrainResult:
        """Train or resume a trial's run, with the weights of its evaluation if those were kept."""
        backbone = self.plan.split_change(change).backbone
        cached = self.plan.datasets[backbone]
        settings = self.plan.resolve_settings(change)
        name = self.plan.sweep.get_point_name(change)
        recipe = self.plan.create_recipe(backbone, settings).model_copy(update={"name": name})
        out = select_run_directory(self.directory, job_index, recipe, define_run(recipe, settings, cached))
        options = TrainOptions(
            resume=True,
            test=self._test,
            trained=self._evaluators[backbone].get_trained_weights(settings),
            given_settings=self.plan.sweep.settings.keys() | self.plan.split_change(change).settings.keys(),
        )
        return train_recipe(recipe, cached, self.directory, out, options)

    def _create_output_files(self, studies: StudyStorage | None) -> tuple[OutputFile, OutputFile]:
        recipes = {name: self.plan.create_recipe(name, base) for name, base in self.plan.bases.items()}
        trials = studies.read_trials(self.name) if studies else []
        return create_output_files(self.directory, self.name, recipes, trials, self._overwrite)

    def _run_trial(self, trial: optuna.Trial, job_index: int) -> float:
        """Return the mean, over seeds and folds, of the best epoch's objective."""
        integers = {
            name for name, field in self.plan.head_class.Settings.model_fields.items() if field.annotation is int
        }
        change = trial.user_attrs.get("settings") or self.plan.space.choose_values(trial, job_index, integers)
        trial.set_user_attr("settings", change)
        changes = self.plan.space.list_variants(job_index, self.plan.head_class.get_spec().scoring_settings)
        variants = None if changes is None else list(map(self.plan.resolve_settings, changes))
        evaluator = self._evaluators[self.plan.split_change(change).backbone]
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

        settings = self.plan.resolve_settings(change)
        is_kept = self.plan.sweep.keep == "all"
        try:
            # A kept trial is trained as its run, unless folds or later trials need the evaluator.
            if not is_kept or self.plan.folds or (variants and evaluator.can_rescore(settings)):
                evaluator.evaluate(settings, variants, objectives, report_epoch)
            if is_kept:
                result = self._train_run(job_index, change)
                trial.set_user_attr("result", result)
                objectives[:] = objectives or _list_objectives(result)
        finally:
            trial.set_user_attr("progress", {"values": objectives, "training_seconds": training_seconds})
            if is_discrete_gpu(self.plan.cached.device):
                torch.accelerator.empty_cache()
        return float(np.mean(objectives))

    def _describe_trial(self, trial: FrozenTrial) -> TrialRecord:
        attributes = trial.user_attrs
        start = trial.datetime_start
        end = trial.datetime_complete
        last_value = None if trial.last_step is None else trial.intermediate_values[trial.last_step]
        backbone, values = self.plan.split_change(attributes.get("settings", {}))
        values[BACKBONE_AXIS] = backbone
        record = TrialRecord(
            trial=attributes["job"],
            state="failed" if trial.state == TrialState.FAIL else trial.state.name.lower(),
            value=last_value if trial.value is None else trial.value,
            settings={
                name: values[name] if name in values else getattr(self.plan.bases[backbone], name)
                for name in self.plan.space.axes
            },
            seconds=(end - start).total_seconds() if start and end else None,
            error=attributes.get("error", "its worker died") if trial.state == TrialState.FAIL else None,
        )
        record.update(attributes.get("progress", {}))
        return record


def _list_objectives(result: TrainResult) -> list[float]:
    """Return the objective on val of each seed of a run."""
    runs = [Run.read(Path(seed_result["run"])) for seed_result in ensure_seed_summary(result)["runs"]]
    return list(map(_get_run_objective, runs))


def _get_run_objective(run: Run) -> float:
    if run.record.epochs:
        return get_best_objective(run.record.epochs)
    tags = run.result.get("tags", {}).get("val")
    if tags and not run.labels.dataset.has_only_pairs:
        return compute_mean_score(tags)
    return get_objective(run.result["val"]["closed"])


def _run_worker(
    sweep: Sweep, datasets: dict[str, CachedDataset], directory: Path, test: bool, thread_count: int
) -> None:
    torch.set_num_threads(thread_count)
    runner = SweepRunner(SweepPlan(sweep, datasets), directory, overwrite=True, test=test)  # It writes no output file.
    runner.run_trials()


def _get_default_worker_count(plan: SweepPlan) -> int:
    """A small label space leaves a GPU idle between kernels, so up to four trials share one."""
    cached = plan.cached
    head_class = plan.head_class
    if (
        not is_discrete_gpu(cached.device)
        or cached.dataset.pair_count > 2000
        or "finetune" in plan.space.axes
        or any(base.trains_backbone for base in plan.bases.values())
        or plan.space.axes.keys() <= head_class.get_spec().scoring_settings
    ):
        return 1
    worker_bytes = (8 << 30) + sum(
        plan.datasets[name].get_table(feature).byte_count
        for name, base in plan.bases.items()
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
    sweep.load_head()  # From here on, every copy of `sweep` has the same code.
    plan = open_plan(sweep.with_required_finetuning(), folders, select_device(device), out)
    if out is None:
        existing_directories = sorted(folders.runs.glob(f"sweep-*-{plan.digest}"))
        out = existing_directories[0] if existing_directories else folders.runs / f"{plan.title}-{plan.digest}"
    runner = SweepRunner(plan, out, overwrite, test)
    runner.retry_failed_trials()
    total_threads = torch.get_num_threads()
    worker_count = min(workers or _get_default_worker_count(plan), plan.space.trial_count)
    thread_count = max(1, total_threads // worker_count)
    context = multiprocessing.get_context("spawn")
    # The workers get the labels that this process read, and load their own feature tables.
    datasets = {name: replace(cached, _tables={}) for name, cached in plan.datasets.items()}
    arguments = (plan.sweep, datasets, out, test, thread_count)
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
    return runner.finish_sweep()
