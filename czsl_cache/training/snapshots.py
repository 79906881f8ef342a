"""A trained model's epochs, kept so that they can be validated under other scoring settings."""

import torch

from ..artifacts.records import EpochRecord
from ..data.dataset import VAL, Dataset
from ..evaluation.scoring import FeatureLoader, precompute_outputs
from ..metrics.protocol import Metrics
from ..settings import Settings
from .loop import State, copy_state, find_best_epoch, validate_head
from .sources import Model


class EpochSnapshots:
    """For each epoch, the head's precomputed outputs on val if it has any, and its weights if they are needed."""

    def __init__(self, model: Model, dataset: Dataset, keep_weights: bool) -> None:
        self._head = model.head
        self._load_features = model.source.load_features
        self._dataset = dataset
        self._keep_weights = keep_weights
        self._snapshots: list[tuple[State, FeatureLoader | None]] = []
        self.epochs: list[EpochRecord] = []

    @torch.no_grad()
    def record_epoch(self) -> Metrics:
        """Take a snapshot of the head as it is, and return its metrics on val."""
        head = self._head.eval()
        load_outputs = precompute_outputs(head, self._dataset.get_all_rows(VAL), self._load_features)
        self._snapshots.append((copy_state(head) if self._keep_weights or not load_outputs else {}, load_outputs))
        return validate_head(head, self._dataset, load_outputs or self._load_features)

    def rescore(self, settings: Settings) -> tuple[list[EpochRecord], State]:
        """Return the epoch records and the best weights that training with `settings` would have given."""
        head = self._head.with_settings(settings)
        epochs: list[EpochRecord] = []
        for epoch, (state, load_outputs) in zip(self.epochs, self._snapshots, strict=True):
            if load_outputs is None:
                head.load_state_dict(state)
            epochs.append(epoch | {"val": validate_head(head, self._dataset, load_outputs or self._load_features)})
        return epochs, self._snapshots[find_best_epoch(epochs) - 1][0]
