"""The batches of an epoch."""

from collections.abc import Iterator

import numpy as np
import torch

from ..data.dataset import TRAIN, Dataset
from ..data.schema import UNKNOWN
from ..heads import Batch, Features
from ..heads.base import TARGETS_KEY
from ..runtime.transfers import copy_to_device
from .sources import Model


class BatchSampler:
    """Yields batches of one size. An epoch is a permutation, continued by another to fill its last step."""

    def __init__(self, model: Model, dataset: Dataset) -> None:
        self._head = model.head
        self._source = model.source
        use_columns = model.head.trains_all_columns and not dataset.has_only_pairs
        self._rows = dataset.get_all_rows(TRAIN) if use_columns else dataset.get_rows(TRAIN)
        self._targets = [column.targets[self._rows] for column in dataset.columns if use_columns]
        self._pairs = dataset.pair[self._rows]
        settings = model.head.settings
        seen_indices = np.where(
            self._pairs == UNKNOWN, UNKNOWN, np.searchsorted(model.head.vocabulary.seen, self._pairs)
        )
        objs, attrs = (column.single_targets[self._rows] for column in dataset.columns[:2])
        self._labels = np.stack([attrs, objs, seen_indices])
        self.batch_size = max(2, min(settings.batch_size, len(self._rows)))
        self.step_count = max(settings.min_steps, -(-len(self._rows) // self.batch_size))
        self.step_count = min(self.step_count, settings.max_steps or self.step_count)

    def _create_batch(self, indices: np.ndarray, features: Features) -> Batch:
        device = self._head.context.device
        targets = {
            TARGETS_KEY.format(index): copy_to_device(torch.from_numpy(values[indices]).long(), device)
            for index, values in enumerate(self._targets)
        }
        return Batch(features | targets, *copy_to_device(torch.from_numpy(self._labels[:, indices]), device))

    def iterate_in_order(self) -> Iterator[Batch]:
        """Yield every training image once, with its features for evaluation."""
        for indices in np.array_split(np.arange(len(self._rows)), -(-len(self._rows) // 1024)):
            yield self._create_batch(indices, self._source.load_features(self._rows[indices]))

    def iterate_epoch(self, rng: np.random.Generator) -> Iterator[Batch]:
        """Yield one epoch's batches, with the source's inputs as their features."""
        row_count = len(self._rows)
        sample_count = self.step_count * self.batch_size
        order = np.concatenate([rng.permutation(row_count) for _ in range(-(-sample_count // row_count))])
        extra_rows = self._head.extra_rows(self._pairs, rng)
        for indices in order[:sample_count].reshape(self.step_count, self.batch_size):
            if extra_rows is not None:
                indices = np.concatenate([indices, extra_rows[indices].ravel()])
            inputs = self._source.load_inputs(self._rows[indices], rng.integers(1 << 62, size=len(indices)))
            yield self._create_batch(indices, inputs)
