"""The stages of a run, from a recipe to its result."""

import time
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..artifacts.loading import build_head, load_pair_features, load_weights, restore_run, save_weights
from ..artifacts.recipe import Recipe
from ..artifacts.records import EpochRecord, TrainResult, WorldMetrics, combine_seeds
from ..artifacts.run import (
    CHECKPOINT_FILE,
    RECORD_FILE,
    REFIT_FILE,
    WEIGHTS_FILE,
    Run,
    find_seed_runs,
    load_finished_runs,
)
from ..artifacts.run_directory import (
    allocate_run_directory,
    check_definition,
    define_run,
    lock_run_directory,
    open_run,
    save_inputs,
)
from ..cache.cached_dataset import CachedDataset
from ..data.dataset import SPLITS, TEST, TRAIN, VAL, Dataset
from ..data.schema import OPEN_WORLD_LIMIT
from ..errors import UserError, format_parameter
from ..evaluation.scoring import compute_head_metrics, create_feature_loader
from ..extraction.reproduction import is_import_reproducible
from ..heads import Head
from ..heads.registry import find_head
from ..metrics.protocol import get_objective
from ..runtime.device import get_device_name, get_dtype_name, retain_freed_memory
from ..runtime.logging import logger
from ..settings import FinetuneSettings, Settings
from ..storage.documents import compute_short_digest
from ..storage.paths import slugify
from ..tagging.assessment import assess_head
from ..tagging.fitting import fit_tag_model
from ..tagging.measurement import assess_tags
from ..tagging.metrics import TagMetrics
from ..tagging.model import NoveltyModel, TagModel
from ..tagging.novelty import fit_novelty_model
from ..tagging.outcomes import save_tag_outcomes
from .finetune import FinetuneSource
from .loop import State, find_best_epoch, fit_model
from .resumption import find_unfinished_run
from .selection import resolve_cached_settings
from .sources import CacheSource, Model


@dataclass(frozen=True)
class TrainOptions:
    resume: bool = False
    test: bool = True
    refit: bool = False
    tensorboard: bool = False
    trained: Mapping[int, tuple[list[EpochRecord], State]] = field(default_factory=dict)
    """By seed, the epochs and best weights of a training that need not be repeated."""


def train_recipe(
    recipe: Recipe, cached: CachedDataset, runs_directory: Path, out: Path | None, options: TrainOptions
) -> TrainResult:
    """Train each seed of `recipe`. Several seeds get `seed-N` subdirectories, and the result is their mean."""
    name = slugify(f"{cached.dataset.name} {recipe.head.rpartition(':')[2]} {cached.store.name}")
    directories = [out] if out else list(runs_directory.glob(f"{name}-*"))
    if options.resume and (unfinished := find_unfinished_run(recipe, cached, directories)):
        recipe, cached, out = unfinished
    settings = resolve_cached_settings(cached, find_head(recipe.head), recipe.settings)
    seeds = recipe.seeds or [0]
    if len(set(seeds)) < len(seeds) or min(seeds) < 0:
        raise UserError(f"{format_parameter('seeds')} must be distinct and not negative; got {seeds}.")
    if options.refit and settings.trains_backbone:
        raise UserError(
            f"{format_parameter('refit')} trains from the cache. Extract with the fine-tuned run as "
            f"{format_parameter('backbone')}, then refit on those features."
        )
    for split in (TRAIN, VAL):
        if not len(cached.dataset.get_rows(split)):
            obj_name, attr_name = (column.name for column in cached.dataset.columns[:2])
            raise UserError(
                f"No {SPLITS[split]} image of {cached.dataset.name} has exactly one value in both '{obj_name}' and "
                f"'{attr_name}'. Label more images, or list another attribute column first."
            )
    definition = define_run(recipe, settings, cached)
    if out is None:
        name += f"-{compute_short_digest([definition, seeds])[:6]}"
        out = allocate_run_directory(runs_directory, name, options.resume)
    if len(seeds) == 1:
        return _train_run(recipe, settings, cached, seeds[0], out, options)
    if (out / RECORD_FILE).exists():
        raise UserError(f"{out} contains a single run. Choose another {format_parameter('out')}.")
    for run in find_seed_runs(out):
        check_definition(run, definition, settings)
    results = [_train_run(recipe, settings, cached, seed, out / f"seed-{seed}", options) for seed in seeds]
    return combine_seeds(results, str(out))


def create_model(
    head_class: type[Head], settings: Settings, cached: CachedDataset, dataset: Dataset, seed: int
) -> Model:
    """Return a seeded head for the splits of `dataset`, with the feature source that `settings` select."""
    retain_freed_memory()
    torch.manual_seed(seed)
    head = build_head(
        head_class,
        settings,
        dataset.vocabulary,
        cached.store,
        cached.get_text_tower,
        cached.device,
        cached.keys[dataset.split == TRAIN],
    )
    if isinstance(settings, FinetuneSettings) and settings.start_from:
        run = load_finished_runs(Path(settings.start_from))[0]
        stored = run.labels[0].vocabulary
        current = dataset.vocabulary
        if (stored.attrs, stored.objs) != (current.attrs, current.objs) or not np.array_equal(
            stored.seen, current.seen
        ):
            raise UserError(f"`start_from`: {settings.start_from} was trained on other pairs.")
        load_weights(head, run.directory / WEIGHTS_FILE)
    return Model(head, (FinetuneSource if settings.trains_backbone else CacheSource)(cached, head))


def _train_run(
    recipe: Recipe, settings: Settings, cached: CachedDataset, seed: int, directory: Path, options: TrainOptions
) -> TrainResult:
    start = time.perf_counter()
    head_class = find_head(recipe.head)
    dataset = cached.dataset
    with lock_run_directory(directory):
        run = open_run(recipe, settings, cached, seed, directory, options.resume)
        is_tested = run.is_finished and run.result["test"] is not None
        test = is_tested or (options.test and len(dataset.get_rows(TEST)) > 0)
        refit = options.refit and not (run.is_finished and (directory / REFIT_FILE).exists())
        if run.is_finished and test == is_tested and not refit:
            return run.result
        if run.is_finished:  # Only test or the refit remains.
            start -= run.result["seconds"]
            cached, head, _ = restore_run(run, cached.cache_directory, cached.device)
            novelty = TagModel.read(run).novelty
        else:
            start -= sum(epoch["seconds"] for epoch in run.record.epochs)
            store_name = cached.store.name + " (imported)" * cached.store.is_imported
            logger.info(f"Training {recipe.head} on {dataset.name} with {store_name}, seed {seed}, in {directory}")
            save_inputs(run, recipe, settings, cached)
            model = create_model(head_class, settings, cached, dataset, seed)
            if seed in options.trained:
                run.record.epochs, state = options.trained[seed]
                model.head.load_state_dict(state)
                start -= sum(epoch["seconds"] for epoch in run.record.epochs)
            else:
                cached = _fit_run(run, model, options.tensorboard)
            head = model.head
            novelty = fit_novelty_model(head, dataset, model.source.load_features)

        metrics, mask = _evaluate_splits(run, head, cached, test)
        tags = _evaluate_tags(run, head, cached, mask, novelty, test)
        epoch = find_best_epoch(run.record.epochs)
        if refit:
            logger.info(f"Refitting on all {len(dataset):,} images, to epoch {epoch}")
            model = create_model(head_class, settings, cached, all_rows := dataset.with_all_in_train(), seed)
            fit_model(model, all_rows, seed, last_epoch=epoch)
            save_weights(model.head, directory / REFIT_FILE, mask)
            head = model.head
        if dataset.size <= OPEN_WORLD_LIMIT:  # Prediction then encodes no prompt.
            load_pair_features(head, directory / (REFIT_FILE if refit else WEIGHTS_FILE))
        run.record.result = TrainResult(
            head=recipe.head,
            data=dataset.name,
            backbone=cached.store.name,
            seed=seed,
            score=head.score_form,
            epoch=epoch,
            seconds=time.perf_counter() - start,
            val=metrics["val"],
            test=metrics.get("test"),
        )
        if not dataset.published:
            run.record.result["tags"] = tags
        run.save()
        (directory / CHECKPOINT_FILE).unlink(missing_ok=True)
    return run.result


def _fit_run(run: Run, model: Model, tensorboard: bool) -> CachedDataset:
    """Train with checkpoints and logs, and return the cached features on which to evaluate the head."""
    with _create_summary_writer(run.directory) if tensorboard else nullcontext() as writer:

        def log_epoch(epochs: list[EpochRecord]) -> None:
            run.record.epochs = epochs
            last = epochs[-1]
            run.save()
            objective = get_objective(last["val"])
            logger.info(f"epoch {last['epoch']}: loss {last['loss']:.3f}, val {objective:.1f}, {last['seconds']:.1f} s")
            for name, value in {"loss": last["loss"], **{f"val/{k}": v for k, v in last["val"].items()}}.items():
                if writer and value is not None:
                    writer.add_scalar(name, value, last["epoch"])

        dataset = model.source.cached.dataset
        checkpoint = run.directory / CHECKPOINT_FILE
        run.record.epochs = fit_model(model, dataset, run.record.seed, checkpoint=checkpoint, on_epoch_end=log_epoch)
    cached = model.source.save(run.directory)
    run.record.cache = cached.store.describe()
    return cached


def _evaluate_splits(
    run: Run, head: Head, cached: CachedDataset, test: bool
) -> tuple[dict[str, WorldMetrics], np.ndarray | None]:
    """Store the head with its assessment. Return the metrics by split, and the feasibility mask."""
    mask, calibration, outcomes = assess_head(head, cached.dataset, create_feature_loader(cached, head), test)
    run.save_outcomes(outcomes)
    save_weights(head, run.directory / WEIGHTS_FILE, mask)
    record = run.record
    metrics: dict[str, WorldMetrics] = {}
    record.score_form = head.score_form
    record.calibration = calibration
    record.device = get_device_name(cached.device)
    record.precision = get_dtype_name(head.context.dtype)
    record.reproducible = cached.store.is_imported and is_import_reproducible(cached)
    for (split, world), outcome in outcomes.items():
        metrics.setdefault(split, {})[world] = compute_head_metrics(head, outcome)
    return metrics, mask


def _evaluate_tags(
    run: Run, head: Head, cached: CachedDataset, mask: np.ndarray | None, novelty: NoveltyModel | None, test: bool
) -> dict[str, TagMetrics | None]:
    """Fit and store the tag model, and return the metrics of its tags by split."""
    dataset = cached.dataset
    load_features = create_feature_loader(cached, head)
    model = fit_tag_model(head, dataset, load_features, mask, run.record.calibration, novelty)
    model.write(run)
    assessments = {
        SPLITS[split]: assess_tags(head, model, mask, dataset.columns, dataset.get_all_rows(split), load_features)
        for split in ((VAL, TEST) if test else (VAL,))
    }
    save_tag_outcomes(run, {split: assessment.counters for split, assessment in assessments.items()})
    return {split: assessments[split].metrics if split in assessments else None for split in ("val", "test")}


def _create_summary_writer(run_directory: Path) -> Any:
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError as error:
        raise UserError(f"{format_parameter('tensorboard')} needs TensorBoard: pip install tensorboard") from error
    return SummaryWriter(run_directory / "tensorboard")
