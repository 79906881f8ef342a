"""Creating the model that a run or a trial trains."""

from pathlib import Path

import numpy as np
import torch

from ..artifacts.loading import build_head, compute_train_digest, load_weights
from ..artifacts.run import WEIGHTS_FILE, load_finished_runs
from ..cache.cached_dataset import CachedDataset
from ..data.dataset import Dataset
from ..errors import UserError
from ..heads import Head
from ..runtime.device import retain_freed_memory
from ..settings import Settings, TrainSettings
from .finetune import FinetuneSource
from .sources import CacheSource, Model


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
        compute_train_digest(dataset, cached.keys),
    )
    if isinstance(settings, TrainSettings) and settings.start_from:
        _load_initial_weights(head, settings.start_from)
    if settings.trains_backbone:
        return Model(head, FinetuneSource(cached, head))
    return Model(head, CacheSource(cached, head))


def _load_initial_weights(head: Head, run_directory: str) -> None:
    run = load_finished_runs(Path(run_directory))[0]
    stored = run.labels.dataset.vocabulary
    current = head.vocabulary
    has_same_words = stored.attrs == current.attrs and stored.objs == current.objs
    if not (has_same_words and np.array_equal(stored.seen, current.seen)):
        raise UserError(f"`start_from`: {run_directory} was trained on other pairs.")
    load_weights(head, run.directory / WEIGHTS_FILE)
