"""The batches of an epoch."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from ..data.dataset import TRAIN, Dataset
from ..data.schema import UNKNOWN
from ..heads import Batch, Features, Head
from ..heads.base import TARGETS_KEY
from ..runtime.transfers import copy_to_device
from .sources import Model

_ORDERED_BATCH_SIZE = 1024


def trains_on_columns(head: Head | type[Head], dataset: Dataset) -> bool:
    """Return whether the head learns more of `dataset` than its pairs."""
    return head.get_spec().trains_all_columns and not dataset.has_only_pairs


class BatchSampler:
    """Yields batches of one size. An epoch is a permutation, continued by another to fill its last step."""

    def __init__(self, model: Model, dataset: Dataset) -> None:
        self._head = model.head
        self._source = model.source
        if trains_on_columns(model.head, dataset):
            self._rows = dataset.get_all_rows(TRAIN)
            self._targets = [column.targets[self._rows] for column in dataset.columns]
        else:
            self._rows = dataset.get_rows(TRAIN)
            self._targets = []

        self._pairs = dataset.pair[self._rows]
        seen_indices = np.searchsorted(model.head.vocabulary.seen, self._pairs)
        seen_indices[self._pairs == UNKNOWN] = UNKNOWN
        attrs = dataset.attr_column.single_targets[self._rows]
        objs = dataset.obj_column.single_targets[self._rows]
        self._labels = np.stack([attrs, objs, seen_indices, self._rows])  # One array needs one copy to the device.

    @property
    def batch_size(self) -> int:
        return int(self._head.settings.get_batch_size(len(self._rows)))

    @property
    def step_count(self) -> int:
        return int(self._head.settings.count_steps(len(self._rows)))

    def iterate_in_order(self) -> Iterator[Batch]:
        """Yield every training image once, with its features for evaluation."""
        batch_count = math.ceil(len(self._rows) / _ORDERED_BATCH_SIZE)
        for indices in np.array_split(np.arange(len(self._rows)), batch_count):
            yield self._create_batch(indices, self._source.load_features(self._rows[indices]))

    def iterate_epoch(self, rng: np.random.Generator) -> Iterator[Batch]:
        """Yield one epoch's batches, with the source's inputs as their features."""
        row_count = len(self._rows)
        sample_count = self.step_count * self.batch_size
        permutations = [rng.permutation(row_count) for _ in range(math.ceil(sample_count / row_count))]
        order = np.concatenate(permutations)[:sample_count]
        extra_rows = self._head.extra_rows(self._pairs, rng)
        for indices in order.reshape(self.step_count, self.batch_size):
            if extra_rows is not None:
                indices = np.concatenate([indices, extra_rows[indices].ravel()])
            view_seeds = rng.integers(1 << 62, size=len(indices))
            yield self._create_batch(indices, self._source.load_inputs(self._rows[indices], view_seeds))

    def _create_batch(self, indices: np.ndarray, features: Features) -> Batch:
        attr, obj, pair, rows = self._upload_indices(self._labels[:, indices])
        targets = tuple(self._upload_indices(values[indices]) for values in self._targets)
        keyed_targets = {TARGETS_KEY.format(index): values for index, values in enumerate(targets)}
        return Batch(features | keyed_targets, attr, obj, pair, targets, rows)

    def _upload_indices(self, indices: np.ndarray) -> Tensor:
        return copy_to_device(torch.from_numpy(indices).long(), self._head.context.device)
