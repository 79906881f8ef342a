"""The stages of a run, from a recipe to its result."""

import time
from collections.abc import Collection, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..artifacts.loading import load_pair_features, restore_run, save_weights
from ..artifacts.recipe import Recipe
from ..artifacts.records import EpochRecord, TrainResult, WorldMetrics, combine_seeds
from ..artifacts.run import (
    CHECKPOINT_FILE,
    RECORD_FILE,
    REFIT_FILE,
    WEIGHTS_FILE,
    Run,
    find_seed_runs,
)
from ..artifacts.run_directory import (
    allocate_run_directory,
    check_definition,
    define_run,
    discard_unstarted_runs,
    lock_run_directory,
    open_run,
    save_inputs,
)
from ..cache.cached_dataset import CachedDataset
from ..data.dataset import SPLITS, TEST, TRAIN, VAL
from ..data.schema import OPEN_WORLD_LIMIT
from ..errors import UserError, format_parameter
from ..evaluation.scoring import compute_head_metrics, create_feature_loader
from ..extraction.reproduction import is_import_reproducible
from ..heads import Features, Head
from ..heads.state import load_state
from ..metrics.protocol import METRICS
from ..runtime.device import get_device_name, get_dtype_name
from ..runtime.logging import logger
from ..settings import Settings
from ..storage.documents import compute_short_digest
from ..tagging.assessment import Assessment, assess_head
from ..tagging.model import NoveltyModel, TagModel
from ..tagging.novelty import fit_novelty_model
from ..tagging.outcomes import save_tag_outcomes
from .cross_validation import run_folds
from .epoch_log import flatten_epoch, format_epoch, open_tensorboard
from .loop import Callback, State, find_best_epoch, fit_model, refit_model
from .models import create_model
from .resumption import find_earlier_run, format_run_name, list_default_directories
from .selection import resolve_cached_settings
from .sources import Model


@dataclass(frozen=True)
class TrainOptions:
    resume: bool = False
    test: bool = True
    refit: bool = False
    tensorboard: bool = False
    trained: Mapping[int, tuple[list[EpochRecord], State]] = field(default_factory=dict)
    """By seed, the epochs and best weights of a training that need not be repeated."""
    on_step: Callback | None = None
    on_epoch: Callback | None = None
    given_settings: Collection[str] | None = None
    """The settings that the user chose, if the recipe also names others."""


class _TrainedHead(NamedTuple):
    head: Head
    cached: CachedDataset
    """The features on which it is scored. After fine-tuning, they are the tuned network's."""
    novelty: NoveltyModel | None
    earlier_seconds: float
    """The time that earlier commands or trials spent on the run."""


def train_recipe(
    recipe: Recipe, cached: CachedDataset, runs_directory: Path, out: Path | None, options: TrainOptions
) -> TrainResult:
    """Train each seed of `recipe`. Several seeds get `seed-N` subdirectories, and the result is their mean."""
    directories = [out] if out else list_default_directories(recipe, cached, runs_directory)
    earlier = find_earlier_run(recipe, cached, directories) if options.resume else None
    if earlier:
        recipe, cached, out = earlier
    settings = resolve_cached_settings(cached, recipe.load_head(), recipe.settings)
    seeds = recipe.seeds or [0]
    _check_request(cached, settings, seeds, options)
    if table := recipe.load_feasibility(settings):
        table.get_scores(cached.dataset.vocabulary)  # A missing pair is reported before training.

    definition = define_run(recipe, settings, cached)
    if out is None:
        name = f"{format_run_name(recipe, cached)}-{compute_short_digest([definition, seeds])[:6]}"
        out = allocate_run_directory(runs_directory, name, options.resume)
    discard_unstarted_runs(out)
    if len(seeds) == 1:
        return _train_run(recipe, settings, cached, seeds[0], out, options)
    if (out / RECORD_FILE).exists():
        raise UserError(f"{out} contains a single run. Choose another {format_parameter('out')}.")
    for run in find_seed_runs(out):
        check_definition(run, definition, settings)
    results = [_train_run(recipe, settings, cached, seed, out / f"seed-{seed}", options) for seed in seeds]
    return combine_seeds(results, str(out))


def _check_request(cached: CachedDataset, settings: Settings, seeds: list[int], options: TrainOptions) -> None:
    if len(set(seeds)) < len(seeds) or min(seeds) < 0:
        raise UserError(f"{format_parameter('seeds')} must be distinct and not negative; got {seeds}.")
    if options.refit and settings.trains_backbone:
        raise UserError(
            f"{format_parameter('refit')} trains from the cache. Extract with the fine-tuned run as "
            f"{format_parameter('backbone')}, then refit on those features."
        )
    dataset = cached.dataset
    unlabelled_names = [dataset.columns[index].name for index in dataset.vocabulary.unlabelled_columns]
    if unlabelled_names and not cached.store.spec.has_text_tower:
        raise UserError(
            f"The column '{unlabelled_names[0]}' has no label in train, so it needs a text tower, which "
            f"{cached.store.name} lacks. Use a CLIP or SigLIP backbone, label the column, or remove it."
        )


def _train_run(
    recipe: Recipe, settings: Settings, cached: CachedDataset, seed: int, directory: Path, options: TrainOptions
) -> TrainResult:
    """Do what remains of one seed's run: training, scoring val and test, and refitting."""
    start_time = time.perf_counter()
    dataset = cached.dataset
    with lock_run_directory(directory):
        run = open_run(recipe, settings, cached, seed, directory, options.resume)
        is_tested = run.is_finished and run.result["test"] is not None
        is_refitted = run.is_finished and run.is_refitted
        needs_test = options.test and TEST in dataset.split and not is_tested
        needs_refit = options.refit and not is_refitted and TRAIN in dataset.split
        if run.is_finished and not needs_test and not needs_refit:
            return run.result

        if run.is_finished:
            restored, head, _ = restore_run(run, cached.cache_directory, cached.device)
            trained = _TrainedHead(
                head, replace(restored, dataset=dataset), TagModel.read(run).novelty, run.result["seconds"]
            )
        else:
            trained = _train_head(run, recipe, settings, cached, options)
        head = trained.head
        cached = trained.cached
        splits = [VAL, TEST] if is_tested or needs_test else [VAL]
        load_features = create_feature_loader(cached, head)
        table = recipe.load_feasibility(settings)
        epoch = find_best_epoch(run.record.epochs)
        out_of_fold = run_folds(head, cached, seed, epoch)
        assessment = assess_head(head, cached.dataset, splits, load_features, trained.novelty, table, out_of_fold)
        _save_assessment(run, head, cached, assessment)

        weights_path = directory / WEIGHTS_FILE
        if needs_refit:
            logger.info(f"Refitting on all {len(dataset):,} images, to epoch {epoch}")
            all_in_train = dataset.with_all_in_train()
            model = create_model(type(head), settings, cached, all_in_train, seed)
            refit_model(model, all_in_train, seed, epoch)
            head = model.head
            weights_path = directory / REFIT_FILE
            save_weights(head, weights_path, assessment.mask)
        if dataset.pair_count <= OPEN_WORLD_LIMIT:  # Prediction then encodes no prompt.
            load_pair_features(head, weights_path)

        metrics = _compute_metrics(head, assessment, splits)
        run.record.result = TrainResult(
            head=recipe.head,
            data=dataset.name,
            backbone=cached.store.name,
            seed=seed,
            score=head.score_form,
            epoch=epoch,
            seconds=trained.earlier_seconds + time.perf_counter() - start_time,
            val=metrics["val"],
            test=metrics.get("test"),
        )
        if settings.metric_topk > 1:
            run.record.result["topk"] = settings.metric_topk
        if assessment.feasibility:
            run.record.result["feasibility"] = assessment.feasibility
        if dataset.split_origin:
            run.record.result["split_policy"] = dataset.split_origin
        if dataset.leak_counts:
            run.record.result["leaked_images"] = dataset.leak_counts
        if not dataset.published:
            tags = {split: measurement.metrics for split, measurement in assessment.tags.items()}
            run.record.result["tags"] = {"val": tags.get("val"), "test": tags.get("test")}
        run.save()
        (directory / CHECKPOINT_FILE).unlink(missing_ok=True)
    return run.result


def _train_head(
    run: Run, recipe: Recipe, settings: Settings, cached: CachedDataset, options: TrainOptions
) -> _TrainedHead:
    dataset = cached.dataset
    seed = run.record.seed
    store_name = f"{cached.store.name} (imported)" if cached.store.is_imported else cached.store.name
    logger.info(f"Training {recipe.head} on {dataset.name} with {store_name}, seed {seed}, in {run.directory}")
    save_inputs(run, recipe, settings, cached)
    if options.given_settings is not None:
        run.record.given_settings = sorted(options.given_settings)
    model = create_model(recipe.load_head(), settings, cached, dataset, seed)

    if seed in options.trained:
        run.record.epochs, state = options.trained[seed]
        load_state(model.head, state, cached.device)
    earlier_seconds = sum(epoch["seconds"] for epoch in run.record.epochs)
    if seed not in options.trained:
        _fit_run(run, model, options)
        cached = model.source.save(run.directory)
        run.record.cache = cached.store.describe()
    load_cached_features = create_feature_loader(cached, model.head)

    def load_features(rows: np.ndarray) -> Features:
        """After fine-tuning, the cache has only val and test."""
        has_train_rows = TRAIN in dataset.split[rows]
        return model.source.load_features(rows) if has_train_rows else load_cached_features(rows)

    novelty = fit_novelty_model(model.head, dataset, load_features) if VAL in dataset.split else None
    return _TrainedHead(model.head, cached, novelty, earlier_seconds)


def _fit_run(run: Run, model: Model, options: TrainOptions) -> None:
    """Train with checkpoints and logs."""
    seed = run.record.seed
    callbacks = [options.on_epoch] if options.on_epoch else []

    def log_epoch(epochs: list[EpochRecord]) -> None:
        run.record.epochs = epochs
        run.save()
        logger.info(format_epoch(epochs[-1], run.topk))
        for callback in callbacks:
            callback(flatten_epoch(epochs[-1], seed))

    with ExitStack() as stack:
        if options.tensorboard:
            callbacks.append(stack.enter_context(open_tensorboard(run.directory)))
        dataset = model.source.cached.dataset
        checkpoint = run.directory / CHECKPOINT_FILE
        run.record.epochs = fit_model(
            model, dataset, seed, checkpoint=checkpoint, on_epoch_end=log_epoch, on_step=options.on_step
        )


def _save_assessment(run: Run, head: Head, cached: CachedDataset, assessment: Assessment) -> None:
    """Store the weights with what was fitted and measured, and update the record, which the caller saves."""
    save_weights(head, run.directory / WEIGHTS_FILE, assessment.mask)
    run.save_outcomes(assessment.outcomes)
    assessment.tag_model.write(run)
    save_tag_outcomes(run, assessment.tags)
    run.record.score_form = head.score_form
    run.record.calibration = assessment.tag_model.pair_calibration
    run.record.device = get_device_name(cached.device)
    run.record.precision = get_dtype_name(head.context.dtype)
    run.record.reproducible = cached.store.is_imported and is_import_reproducible(cached)


def _compute_metrics(head: Head, assessment: Assessment, splits: list[int]) -> dict[str, WorldMetrics]:
    """A split without pairs has every metric of the closed world undefined."""
    metrics: dict[str, WorldMetrics] = {SPLITS[split]: {"closed": dict.fromkeys(METRICS)} for split in splits}
    for (split, world), outcomes in assessment.outcomes.items():
        metrics[split][world] = compute_head_metrics(head, outcomes)
    return metrics
