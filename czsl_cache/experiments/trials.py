"""Computing a trial's objective, with one training for all trials that differ only in scoring settings."""

from collections.abc import Callable, Sequence
from functools import partial

from ..artifacts.records import EpochRecord
from ..cache.cached_dataset import CachedDataset
from ..data.dataset import Dataset
from ..heads import Head
from ..metrics.protocol import get_objective
from ..settings import Settings, TrainSettings
from ..training.loop import State, fit_model, validate_head
from ..training.models import create_model
from ..training.snapshots import EpochSnapshots


def get_best_objective(epochs: Sequence[EpochRecord]) -> float:
    return max(get_objective(epoch["val"]) for epoch in epochs)


class TrialEvaluator:
    """Trains on each seed and fold. It keeps the epochs of the latest training whose variants may follow."""

    def __init__(self, head_class: type[Head], cached: CachedDataset, folds: list[Dataset], seeds: list[int]) -> None:
        self._head_class = head_class
        self._cached = cached
        self._seeds = seeds
        self._jobs = [(seed, fold) for seed in seeds for fold in folds]
        self._keep_weights = folds[0] is cached.dataset  # Only then can they serve as the final run's.
        self._training_key = ""
        self._snapshots: list[EpochSnapshots] = []
        self._objectives: dict[str, list[float]] = {}

    def evaluate(
        self,
        settings: Settings,
        variants: Sequence[Settings] | None,
        objectives: list[float],
        on_epoch_end: Callable[[list[EpochRecord]], None],
    ) -> None:
        """Append to `objectives` the best epoch's objective for each seed and fold.

        `variants` differ from `settings` only in scoring settings, and are evaluated now for later trials. With
        None, no such trial is expected and no epoch is kept.
        """
        if settings.model_dump_json() in self._objectives or self._get_training_key(settings) == self._training_key:
            objectives += self._rescore(settings)
            return
        self._training_key = ""
        self._snapshots = []
        snapshots = []
        for seed, fold in self._jobs:
            model = create_model(self._head_class, settings, self._cached, fold, seed)
            if not isinstance(settings, TrainSettings):
                fit_model(model, fold, seed)
                objectives.append(get_objective(validate_head(model.head, fold, model.source.load_features)))
                continue
            fit = partial(fit_model, model, fold, seed, on_epoch_end=on_epoch_end)
            if variants is None or not self.can_rescore(settings):
                objectives.append(get_best_objective(fit()))
                continue
            snapshot = EpochSnapshots(model, fold, self._keep_weights)
            snapshots.append(snapshot)
            snapshot.epochs = fit(validate=snapshot.record_epoch)
            objectives.append(get_best_objective(snapshot.epochs))
        if snapshots:
            self._training_key = self._get_training_key(settings)
            self._snapshots = snapshots
            for variant in variants or ():
                self._rescore(variant)

    def can_rescore(self, settings: Settings) -> bool:
        """Early stopping lets scoring settings affect training, and a snapshot lacks the image tower's weights."""
        return isinstance(settings, TrainSettings) and not settings.patience and not settings.trains_backbone

    def get_trained_weights(self, settings: Settings) -> dict[int, tuple[list[EpochRecord], State]]:
        """Return, by seed, the epochs and best weights of a run with `settings`; empty if they were not kept."""
        if not self._keep_weights or self._get_training_key(settings) != self._training_key:
            return {}
        return {seed: snapshot.rescore(settings) for seed, snapshot in zip(self._seeds, self._snapshots, strict=True)}

    def _get_training_key(self, settings: Settings) -> str:
        return settings.model_dump_json(exclude=set(self._head_class.get_spec().scoring_settings))

    def _rescore(self, settings: Settings) -> list[float]:
        key = settings.model_dump_json()
        if key not in self._objectives:
            self._objectives[key] = [get_best_objective(snapshot.rescore(settings)[0]) for snapshot in self._snapshots]
        return self._objectives[key]
