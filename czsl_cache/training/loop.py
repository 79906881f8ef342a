"""The training loop, with its checkpoints."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import batched
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from ..artifacts.records import EpochRecord
from ..data.dataset import VAL, Dataset
from ..errors import RunError
from ..evaluation.scoring import FeatureLoader, ScoringPass, compute_head_metrics
from ..heads import Head
from ..heads.state import load_state, prepare_head
from ..metrics.protocol import Metrics, get_objective
from ..settings import TrainSettings
from ..storage.tensors import read_tensors, write_tensors
from ..tagging.fitting import compute_tag_objective
from .sampler import BatchSampler, trains_on_columns
from .small_catalogues import is_small_catalogue
from .sources import TOTAL_LOSS, Model
from .step import TrainStep

CHECKPOINT_SECONDS = 10.0
"""The minimum interval between checkpoints, since writing one can take longer than an epoch."""
State = dict[str, Tensor]
Callback = Callable[[dict[str, float]], object]
"""Receives the numbers of a step or of an epoch, by name."""
_SCHEDULES: dict[str, Callable[[float], float]] = {
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
    "constant": lambda progress: 1.0,
    "step": lambda progress: 0.5 ** int(4 * progress),
}


def find_best_epoch(epochs: Sequence[EpochRecord]) -> int:
    """Return the number of the first epoch with the highest objective on val, or 0 if there is none.

    If that epoch has a tolerance, return the last one that val cannot distinguish from it.
    """
    if not epochs:
        return 0
    best = max(epochs, key=lambda epoch: get_objective(epoch["val"]))
    if "tolerance" not in best:
        return best["epoch"]
    min_objective = get_objective(best["val"]) - best["tolerance"]
    return max(epoch["epoch"] for epoch in epochs if get_objective(epoch["val"]) >= min_objective)


def copy_state(module: nn.Module) -> State:
    return {name: tensor.clone() for name, tensor in module.state_dict().items()}


def validate_head(head: Head, dataset: Dataset, load_features: FeatureLoader) -> Metrics:
    """Return `compute_val_metrics` of the head's current weights."""
    has_several_readers = trains_on_columns(head, dataset)
    return compute_val_metrics(ScoringPass.run(head, dataset, VAL, load_features, keep_outputs=has_several_readers))


def compute_val_metrics(val: ScoringPass) -> Metrics:
    """Return any closed-world metrics and, if the head trains on more than pairs, its score under `tags`."""
    metrics: Metrics = {}
    if val.dataset.has_pairs:
        outcomes = val.score_closed_world().compute_outcomes(k=val.head.settings.metric_topk)
        metrics = compute_head_metrics(val.head, outcomes)
    if trains_on_columns(val.head, val.dataset):
        metrics["tags"] = compute_tag_objective(val)
    return metrics


def fit_model(
    model: Model,
    dataset: Dataset,
    seed: int,
    *,
    checkpoint: Path | None = None,
    on_epoch_end: Callable[[list[EpochRecord]], None] = lambda epochs: None,
    on_step: Callback | None = None,
    validate: Callable[[], Metrics] | None = None,
) -> list[EpochRecord]:
    """Train `model`, leave it with the weights of its best epoch on val, and return each epoch's record.

    An epoch's randomness depends only on `seed` and its number, so a run resumed from `checkpoint` ends as an
    uninterrupted one does. `validate` replaces the computation of each epoch's val metrics.
    """
    settings = model.head.settings
    sampler = BatchSampler(model, dataset)
    if not isinstance(settings, TrainSettings):
        prepare_head(model.head, sampler.iterate_in_order())
        return []

    step = TrainStep(model)

    epochs: list[EpochRecord] = []
    best_state: State = {}
    if checkpoint and checkpoint.exists():
        epochs, best_state = _load_checkpoint(checkpoint, step)
    else:
        prepare_head(model.head, sampler.iterate_in_order())

    checkpoint_time = -math.inf
    for epoch in range(len(epochs) + 1, settings.epochs + 1):
        epochs_since_best = len(epochs) - find_best_epoch(epochs)
        if settings.patience and epochs_since_best >= settings.patience:
            break
        start_time = time.perf_counter()
        losses = _train_epoch(step, sampler, epoch, seed, on_step)

        step.optimizer.swap_average()
        val = validate() if validate else validate_head(model.head, dataset, model.source.load_features)
        seconds = time.perf_counter() - start_time
        epochs.append(EpochRecord(epoch=epoch, loss=losses.pop(TOTAL_LOSS), val=val, seconds=seconds))
        if is_small_catalogue(model.head, dataset) and not settings.patience:
            epochs[-1]["tolerance"] = 50 / math.sqrt(len(dataset.get_all_rows(VAL)))
        if losses:
            epochs[-1]["terms"] = {name.removeprefix(f"{TOTAL_LOSS}/"): value for name, value in losses.items()}
        if find_best_epoch(epochs) == epoch:
            best_state = copy_state(model.module)
        step.optimizer.swap_average()

        if checkpoint and time.monotonic() - checkpoint_time >= CHECKPOINT_SECONDS:
            _save_checkpoint(checkpoint, step, epochs, best_state)
            checkpoint_time = time.monotonic()
        on_epoch_end(epochs)

    model.module.load_state_dict(best_state)
    return epochs


def refit_model(model: Model, dataset: Dataset, seed: int, epoch_count: int) -> None:
    """Train the first `epoch_count` epochs of the schedule, without val, and leave `model` with the last weights."""
    sampler = BatchSampler(model, dataset)
    prepare_head(model.head, sampler.iterate_in_order())
    if not isinstance(model.head.settings, TrainSettings):
        return
    step = TrainStep(model)
    for epoch in range(1, epoch_count + 1):
        _train_epoch(step, sampler, epoch, seed)
    step.optimizer.swap_average()


def _compute_rate_factor(settings: TrainSettings, epoch: int, step_index: int, cycle_length: int, count: int) -> float:
    """Return the factor of the learning rates for the cycle from `step_index` of an epoch of `count` steps."""
    factor = _SCHEDULES[settings.schedule]((epoch - 1 + step_index / count) / settings.epochs)
    last_step = (epoch - 1) * count + step_index + cycle_length
    return factor * last_step / settings.lr_warmup_steps if last_step < settings.lr_warmup_steps else factor


def _train_epoch(
    step: TrainStep, sampler: BatchSampler, epoch: int, seed: int, on_step: Callback | None = None
) -> dict[str, float]:
    """Return the mean of each loss. Without `on_step` they are read only at the end, so that no step synchronises."""
    step.model.head.train()
    settings = step.model.head.settings
    rng = np.random.default_rng([seed, epoch])
    torch.manual_seed(rng.integers(1 << 62))
    step.loss_sum.zero_()
    term_sums: dict[str, Tensor] = {}
    step_count = 0
    for batches in batched(sampler.iterate_epoch(rng), settings.cycle_length):
        factor = _compute_rate_factor(settings, epoch, step_count, len(batches), sampler.step_count)
        step.optimizer.scale_learning_rates(factor)
        step(*batches)
        for name, values in step.cycle_losses.items():
            if name != TOTAL_LOSS:
                term_sums[name] = values.sum() + term_sums.get(name, 0)
        if on_step:
            losses = {name: values.tolist() for name, values in step.cycle_losses.items()}
            for index in range(len(batches)):
                number = (epoch - 1) * sampler.step_count + step_count + index + 1
                position = {"seed": seed, "epoch": epoch, "step": number, "lr": factor * settings.lr}
                on_step(position | {name: values[index] for name, values in losses.items()})
        step_count += len(batches)
        if (step.loss_sum.is_cpu or step_count == sampler.step_count) and not step.loss_sum.isfinite():
            raise RunError(
                f"The loss became {step.loss_sum.item()} by step {step_count} of epoch {epoch}, so training stopped. "
                "Lower the learning rates, or set `precision` to float32."
            )
    sums = {TOTAL_LOSS: step.loss_sum} | term_sums
    return {name: value.item() / sampler.step_count for name, value in sums.items()}


def _save_checkpoint(path: Path, step: TrainStep, epochs: list[EpochRecord], best_state: State) -> None:
    parts = {"head": step.model.module.state_dict(), "best": best_state, "adam": step.optimizer.state}
    tensors: State = {}
    for part, state in parts.items():
        tensors |= {f"{part}/{name}": tensor for name, tensor in state.items()}
    write_tensors(path, tensors, epochs)


def _load_checkpoint(path: Path, step: TrainStep) -> tuple[list[EpochRecord], State]:
    """Restore the model and the optimiser. Return the finished epochs and the best weights among them."""
    tensors, epochs = read_tensors(path)
    trained_names = step.model.module.state_dict().keys()
    parts: dict[str, State] = defaultdict(dict)
    for key, tensor in tensors.items():
        part, _, name = key.partition("/")
        # A checkpoint of format 1 or 2 also has the frozen weights of a fine-tuned network.
        is_frozen = (
            step.model.head.settings.trains_backbone and name.startswith("network.") and name not in trained_names
        )
        if not is_frozen:
            parts[part][name] = tensor.clone()
    load_state(step.model.module, parts["head"], step.model.head.context.device)
    step.optimizer.load_state(parts["adam"])
    return epochs, parts["best"]
