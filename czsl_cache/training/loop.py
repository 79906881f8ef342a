"""The training loop, with its checkpoints."""

import math
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from ..artifacts.records import EpochRecord
from ..data.dataset import VAL, Dataset
from ..errors import RunError
from ..evaluation.scoring import FeatureLoader, PairScorer, compute_head_metrics, precompute_outputs
from ..heads import Head
from ..metrics.protocol import Metrics, get_objective
from ..settings import TrainSettings
from ..storage.tensors import read_tensors, write_tensors
from ..tagging.fitting import compute_tag_objective
from .sampler import BatchSampler
from .sources import Model
from .step import TrainStep

CHECKPOINT_SECONDS = 10.0
"""The minimum interval between checkpoints, since writing one can take longer than an epoch."""
State = dict[str, Tensor]
_SCHEDULES: dict[str, Callable[[float], float]] = {
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
    "constant": lambda progress: 1.0,
    "step": lambda progress: 0.5 ** int(4 * progress),
}


def find_best_epoch(epochs: Sequence[EpochRecord]) -> int:
    """Return the number of the first epoch with the highest objective on val, or 0 if there is none."""
    return max(epochs, key=lambda epoch: get_objective(epoch["val"]))["epoch"] if epochs else 0


def copy_state(module: nn.Module) -> State:
    return {name: tensor.clone() for name, tensor in module.state_dict().items()}


def validate_head(head: Head, dataset: Dataset, load_features: FeatureLoader) -> Metrics:
    """Return the closed-world metrics on val and, if the head trains on more than pairs, its score under `tags`."""
    tags: Metrics = {}
    if head.trains_all_columns and not dataset.has_only_pairs:
        load_features = precompute_outputs(head, dataset.get_all_rows(VAL), load_features) or load_features
        tags["tags"] = compute_tag_objective(head, dataset, load_features)
    scorer = PairScorer.create(head, dataset, load_features, dataset.get_candidates(VAL, "closed"))
    return compute_head_metrics(head, scorer.compute_outcomes(VAL)) | tags


def fit_model(
    model: Model,
    dataset: Dataset,
    seed: int,
    *,
    checkpoint: Path | None = None,
    on_epoch_end: Callable[[list[EpochRecord]], None] = lambda epochs: None,
    validate: Callable[[], Metrics] | None = None,
    last_epoch: int | None = None,
) -> list[EpochRecord]:
    """Train `model`, leave it with the weights of its best epoch on val, and return each epoch's record.

    An epoch's randomness depends only on `seed` and its number, so a run resumed from `checkpoint` ends as an
    uninterrupted one does. With `last_epoch`, val is not used and training stops after that epoch.
    `validate` replaces the computation of each epoch's val metrics.
    """
    settings = model.head.settings
    epochs: list[EpochRecord] = []
    best_state = State()
    if not isinstance(settings, TrainSettings):
        return epochs
    sampler = BatchSampler(model, dataset)
    step = TrainStep(model)
    checkpoint_time = -math.inf
    if checkpoint and checkpoint.exists():
        epochs, best_state = _load_checkpoint(checkpoint, step)
    else:
        with torch.no_grad():
            model.head.prepare(sampler.iterate_in_order())

    for epoch in range(len(epochs) + 1, (last_epoch or settings.epochs) + 1):
        if settings.patience and len(epochs) - find_best_epoch(epochs) >= settings.patience:
            break
        start = time.perf_counter()
        loss = _train_epoch(step, sampler, epoch, seed)
        if last_epoch:
            continue
        step.optimizer.swap_average()
        val = validate() if validate else validate_head(model.head, dataset, model.source.load_features)
        epochs.append(EpochRecord(epoch=epoch, loss=loss, val=val, seconds=time.perf_counter() - start))
        if find_best_epoch(epochs) == epoch:
            best_state = copy_state(model.module)
        step.optimizer.swap_average()
        if checkpoint and time.monotonic() - checkpoint_time >= CHECKPOINT_SECONDS:
            _save_checkpoint(checkpoint, step, epochs, best_state)
            checkpoint_time = time.monotonic()
        on_epoch_end(epochs)
    if best_state:
        model.module.load_state_dict(best_state)
    else:
        step.optimizer.swap_average()
    return epochs


def _train_epoch(step: TrainStep, sampler: BatchSampler, epoch: int, seed: int) -> float:
    """Return the mean loss. On a GPU it is read only at the end of the epoch, so that no step synchronises."""
    settings = step.model.head.train().settings
    rng = np.random.default_rng([seed, epoch])
    torch.manual_seed(rng.integers(1 << 62))
    step.loss_sum.zero_()
    for index, batch in enumerate(sampler.iterate_epoch(rng)):
        progress = (epoch - 1 + index / sampler.step_count) / settings.epochs
        step.optimizer.scale_learning_rates(_SCHEDULES[settings.schedule](progress))
        step(batch)
        if (step.loss_sum.is_cpu or index == sampler.step_count - 1) and not step.loss_sum.isfinite():
            raise RunError(
                f"The loss became {step.loss_sum.item()} by step {index + 1} of epoch {epoch}, so training stopped. "
                "Lower the learning rates, or set `precision` to float32."
            )
    return step.loss_sum.item() / sampler.step_count


def _save_checkpoint(path: Path, step: TrainStep, epochs: list[EpochRecord], best_state: State) -> None:
    parts = {"head": step.model.module.state_dict(), "best": best_state, "adam": step.optimizer.state}
    write_tensors(path, {f"{part}/{name}": x for part, state in parts.items() for name, x in state.items()}, epochs)


def _load_checkpoint(path: Path, step: TrainStep) -> tuple[list[EpochRecord], State]:
    tensors, epochs = read_tensors(path)
    state, best_state, optimizer_state = (
        {name.removeprefix(prefix): tensor.clone() for name, tensor in tensors.items() if name.startswith(prefix)}
        for prefix in ("head/", "best/", "adam/")
    )
    step.model.module.load_state_dict(state)
    step.optimizer.load_state(optimizer_state)
    return epochs, best_state
