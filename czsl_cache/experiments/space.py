"""A sweep as a user writes it: a recipe, a space of settings and a budget."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, Self

import numpy as np
import optuna
from pydantic import Field

from ..artifacts.recipe import Recipe
from ..artifacts.records import SettingValues
from ..errors import UserError
from ..settings import ValidatedModel

DEFAULT_TRIALS = 20
BACKBONE_AXIS = "backbone"
"""The one axis that is not a setting of the head."""


class Range(ValidatedModel):
    low: int | float
    high: int | float
    log: bool = False


class Sweep(Recipe):
    space: dict[str, list[Any] | SettingValues] = {}
    mode: Literal["search", "grid"] = "search"
    trials: int | None = Field(None, ge=1)
    minutes: float | None = Field(None, gt=0)
    folds: int = Field(0, ge=0)
    prune: bool | None = None
    """By default a search prunes, and a grid does not."""
    storage: str | None = None
    heartbeat: int = Field(10, ge=1)
    backbones: list[str] = []
    """Adds the backbone axis to `space` or, without one, to the head's default space."""

    def with_backbones(self, names: Sequence[str]) -> Self:
        """Return the sweep on the backbones `names`, which replace its own. Without any, it is unchanged."""
        if not (names := list(dict.fromkeys(names))):
            return self
        update: dict[str, object] = {"backbone": names[0], "backbones": names if len(names) > 1 else []}
        if BACKBONE_AXIS in self.space:
            update |= {"space": self.space | {BACKBONE_AXIS: names}, "backbones": []}
        return self.model_copy(update=update | {"store": self.store if names == [self.backbone] else None})

    def list_backbones(self) -> list[str]:
        """Return the choices of the backbone axis; empty if the sweep has no such axis."""
        if (names := self.space.get(BACKBONE_AXIS)) is None:
            return self.backbones
        if self.backbones:
            raise UserError(f"Set either `backbones` or '{BACKBONE_AXIS}' in [space], not both.")
        if not (names and isinstance(names, list) and all(name and isinstance(name, str) for name in names)):
            raise UserError(f"'{BACKBONE_AXIS}' in [space] must be a list of backbone names; got {names!r}.")
        return names


class Space:
    """The settings that vary: for each, a list of choices or a range."""

    def __init__(
        self,
        sweep: Sweep,
        default: Mapping[str, Any],
        find_inactive: Callable[[SettingValues], dict[str, str]],
        backbones: Sequence[str] = (),
    ) -> None:
        """`find_inactive` maps changes of the recipe to the settings that then have no effect, with the reasons.

        `backbones` are the resolved choices of the backbone axis, if the sweep has one.
        """
        self.definition = sweep.space or {name: axis for name, axis in default.items() if name not in sweep.settings}
        if backbones:
            self.definition = (
                {BACKBONE_AXIS: []} | self.definition | {BACKBONE_AXIS: list(backbones)}
            )  # The first axis.
        self.baselines: list[SettingValues] = [{BACKBONE_AXIS: name} for name in backbones] or [{}]
        """The changes that select the unmodified recipe on each backbone."""
        self.is_grid = sweep.mode == "grid"
        self.axes = {
            k: v if isinstance(v, list) else Range.check(v, f"part of {k}") for k, v in self.definition.items()
        }
        for name, axis in self.axes.items():
            if isinstance(axis, Range) and self.is_grid:
                raise UserError(f"A grid needs a list of values for '{name}', not a range.")
            if not axis or (isinstance(axis, Range) and (axis.low > axis.high or (axis.log and axis.low <= 0))):
                raise UserError(f"'{name}' has no values to try: it needs choices, or low ≤ high (above 0 for log).")
        # An axis is kept if some value of another axis gives it an effect.
        inactive = [find_inactive(change) for change in self.list_extremes() or self.baselines]
        for name in [name for name in self.axes if all(name in reasons for reasons in inactive)]:
            if sweep.space:
                raise UserError(f"Remove '{name}' from [space], since it has no effect: {inactive[0][name]}")
            del self.axes[name]
        self._choices = {name: axis for name, axis in self.axes.items() if isinstance(axis, list)}
        self._shape = [len(axis) for axis in self._choices.values()]
        self.trial_count = sweep.trials or (10**9 if sweep.minutes or self.is_grid else DEFAULT_TRIALS)
        # A search over fewer combinations than trials would repeat them.
        if len(self._choices) == len(self.axes) and (self.is_grid or math.prod(self._shape) <= self.trial_count):
            self.is_grid = True
            self.trial_count = min(self.trial_count, math.prod(self._shape))

    def list_extremes(self) -> list[SettingValues]:
        """Return every choice and bound, one setting at a time, on each backbone."""
        return [
            baseline | {name: value}
            for baseline in self.baselines
            for name, axis in self.axes.items()
            if name != BACKBONE_AXIS
            for value in (axis if isinstance(axis, list) else (axis.low, axis.high))
        ]

    def list_variants(self, job_index: int, names: frozenset[str]) -> list[SettingValues] | None:
        """Return a grid's later points that differ from a job's only in `names`, or None if no trial can.

        For a search over only `names` and the backbone the list is empty, because its points are not yet known.
        """
        if not self.is_grid:
            return [] if self.axes.keys() <= names | {BACKBONE_AXIS} else None
        indices = np.arange(math.prod(self._shape)).reshape(self._shape)
        position = zip(self._choices, np.unravel_index(job_index, self._shape) if self._shape else (), strict=True)
        indices = indices[tuple(slice(None) if name in names else index for name, index in position)].ravel()
        return [
            self._get_grid_point(index) for index in indices.tolist() if job_index < index < self.trial_count
        ] or None

    def choose_values(self, trial: optuna.Trial, job_index: int, integer_names: set[str]) -> SettingValues:
        """Return the settings of a job. A search begins with the recipe itself, on each backbone."""
        if self.is_grid:
            return self._get_grid_point(job_index)
        if job_index < len(self.baselines):
            return self.baselines[job_index]
        trial.study.sampler = optuna.samplers.TPESampler(seed=job_index, n_startup_trials=8)
        values = {}
        for name, axis in self.axes.items():
            if isinstance(axis, list):
                values[name] = axis[trial.suggest_categorical(name, range(len(axis)))]
            elif name in integer_names:
                values[name] = trial.suggest_int(name, int(axis.low), int(axis.high), log=axis.log)
            else:  # Three significant digits keep the recipe readable.
                value = float(f"{trial.suggest_float(name, axis.low, axis.high, log=axis.log):.3g}")
                values[name] = min(max(value, axis.low), axis.high)
        return values

    def _get_grid_point(self, job_index: int) -> SettingValues:
        position = np.unravel_index(job_index, self._shape) if self._shape else ()
        return {name: axis[index] for (name, axis), index in zip(self._choices.items(), position, strict=True)}
