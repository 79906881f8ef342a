"""A trained model's epochs, kept so that they can be validated under other scoring settings."""

from ..artifacts.records import EpochRecord
from ..data.dataset import VAL, Dataset
from ..evaluation.scoring import ScoringPass
from ..metrics.protocol import Metrics
from ..settings import Settings
from .loop import State, compute_val_metrics, copy_state, find_best_epoch
from .sources import Model


class EpochSnapshots:
    """For each epoch, the head's pass over val, and its weights if they are needed."""

    def __init__(self, model: Model, dataset: Dataset, keep_weights: bool) -> None:
        self._head = model.head
        self._load_features = model.source.load_features
        self._dataset = dataset
        self._keep_weights = keep_weights
        self._snapshots: list[tuple[State, ScoringPass]] = []
        self.epochs: list[EpochRecord] = []

    def record_epoch(self) -> Metrics:
        """Take a snapshot of the head as it is, and return its metrics on val."""
        val = ScoringPass.run(self._head, self._dataset, VAL, self._load_features)
        state = copy_state(self._head) if self._keep_weights or val.needs_weights else {}
        self._snapshots.append((state, val))
        return compute_val_metrics(val.with_head(self._head))  # The copy releases its tables of scores.

    def rescore(self, settings: Settings) -> tuple[list[EpochRecord], State]:
        """Return the epoch records and the best weights that training with `settings` would have given."""
        head = self._head.with_settings(settings)
        epochs: list[EpochRecord] = []
        for epoch, (state, val) in zip(self.epochs, self._snapshots, strict=True):
            if val.needs_weights:
                head.load_state_dict(state)
            epochs.append(epoch | {"val": compute_val_metrics(val.with_head(head))})
        best_state, _ = self._snapshots[find_best_epoch(epochs) - 1]
        return epochs, best_state
