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
_UNLIMITED_TRIALS = 10**9
BACKBONE_AXIS = "backbone"
"""The one axis that is not a setting of the head."""


class Range(ValidatedModel):
    low: int | float
    high: int | float
    log: bool = False


class Sweep(Recipe):
    space: dict[str, list[Any] | SettingValues] = {}
    mode: Literal["search", "grid"] = "search"
    keep: Literal["best", "all"] = "best"
    """The trials that become tested runs. `all` implies a grid."""
    names: dict[str, SettingValues] = {}
    """With `keep = "all"`, what tables call the points that have these values."""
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
        names = list(dict.fromkeys(names))
        if not names:
            return self
        update: dict[str, object] = {"backbone": names[0], "backbones": []}
        if BACKBONE_AXIS in self.space:
            update["space"] = self.space | {BACKBONE_AXIS: names}
        elif len(names) > 1:
            update["backbones"] = names
        update["store"] = self.store if names == [self.backbone] else None
        return self.model_copy(update=update)

    def with_required_finetuning(self) -> Self:
        """If every choice of the `finetune` axis trains the backbone, so does the recipe, which then needs no cache."""
        choices = self.space.get("finetune")
        if isinstance(choices, list) and choices and "none" not in choices and "finetune" not in self.settings:
            return self.with_settings({"finetune": choices[0]})
        return self

    def get_point_name(self, point: SettingValues) -> str | None:
        """Return the name of a trial's run. An empty one removes the name that an earlier command gave a point."""
        if self.keep != "all":
            return self.name
        matches = (name for name, values in self.names.items() if all(point.get(k) == v for k, v in values.items()))
        return next(matches, self.name or "")

    def get_space(self, default: Mapping[str, Any]) -> dict[str, Any]:
        """Return `space` or, without one, the axes of the head's `default` space that `settings` leave open."""
        return self.space or {name: axis for name, axis in default.items() if name not in self.settings}

    def list_backbones(self) -> list[str]:
        """Return the choices of the backbone axis; empty if the sweep has no such axis."""
        names = self.space.get(BACKBONE_AXIS)
        if names is None:
            return self.backbones
        if self.backbones:
            raise UserError(f"Set either `backbones` or '{BACKBONE_AXIS}' in [space], not both.")
        if not (names and isinstance(names, list) and all(name and isinstance(name, str) for name in names)):
            raise UserError(f"'{BACKBONE_AXIS}' in [space] must be a list of backbone names; got {names!r}.")
        return names


def _parse_axes(definition: Mapping[str, Any], is_grid: bool) -> dict[str, list[Any] | Range]:
    """Raise `UserError` for an axis without values and, if `is_grid`, for a range."""
    axes = {
        name: axis if isinstance(axis, list) else Range.check(axis, f"part of {name}")
        for name, axis in definition.items()
    }
    for name, axis in axes.items():
        if isinstance(axis, Range):
            if is_grid:
                raise UserError(f"A grid needs a list of values for '{name}', not a range.")
            is_empty = axis.low > axis.high or (axis.log and axis.low <= 0)
        else:
            is_empty = not axis
        if is_empty:
            raise UserError(f"'{name}' has no values to try: it needs choices, or low ≤ high (above 0 for log).")
    return axes


def _check_names(sweep: Sweep, axes: Mapping[str, list[Any] | Range]) -> None:
    if sweep.names and sweep.keep != "all":
        raise UserError('[names] needs `keep = "all"`.')
    for name, values in sweep.names.items():
        for setting, value in values.items():
            choices = axes.get(setting)
            if not isinstance(choices, list) or value not in choices:
                raise UserError(f"'{name}' in [names] has {setting} = {value!r}, which [space] does not list.")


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
        self.definition = sweep.get_space(default)
        self.baselines: list[SettingValues] = [{}]
        """The changes that select the unmodified recipe on each backbone."""
        if backbones:
            other_axes = {name: axis for name, axis in self.definition.items() if name != BACKBONE_AXIS}
            self.definition = {BACKBONE_AXIS: list(backbones)} | other_axes
            self.baselines = [{BACKBONE_AXIS: name} for name in backbones]
        self.is_grid = sweep.mode == "grid" or sweep.keep == "all"
        is_search = "mode" in sweep.model_fields_set and sweep.mode == "search"
        if sweep.keep == "all" and (is_search or sweep.prune):
            raise UserError('`keep = "all"` scores every point on test, so it needs a grid without `prune`.')
        self.axes = _parse_axes(self.definition, self.is_grid)

        _check_names(sweep, self.axes)

        # An axis is kept if some value of another axis gives it an effect.
        inactive = [find_inactive(change) for change in self.list_extremes() or self.baselines]
        for name in list(self.axes):
            if any(name not in reasons for reasons in inactive):
                continue
            if sweep.space:
                raise UserError(f"Remove '{name}' from [space], since it has no effect: {inactive[0][name]}")
            del self.axes[name]

        self._choices = {name: axis for name, axis in self.axes.items() if isinstance(axis, list)}
        self._shape = [len(axis) for axis in self._choices.values()]
        default_trial_count = _UNLIMITED_TRIALS if sweep.minutes or self.is_grid else DEFAULT_TRIALS
        self.trial_count = sweep.trials or default_trial_count
        # A search over fewer combinations than trials would repeat them.
        combination_count = math.prod(self._shape)
        if len(self._choices) == len(self.axes) and (self.is_grid or combination_count <= self.trial_count):
            self.is_grid = True
            self.trial_count = min(self.trial_count, combination_count)

    def list_extremes(self) -> list[SettingValues]:
        """Return every choice and bound, one setting at a time, on each backbone."""
        extremes = []
        for baseline in self.baselines:
            for name, axis in self.axes.items():
                if name != BACKBONE_AXIS:
                    values = axis if isinstance(axis, list) else [axis.low, axis.high]
                    extremes += [baseline | {name: value} for value in values]
        return extremes

    def list_variants(self, job_index: int, names: frozenset[str]) -> list[SettingValues] | None:
        """Return a grid's later points that differ from a job's only in `names`, or None if no trial can.

        For a search over only `names` and the backbone the list is empty, because its points are not yet known.
        """
        if not self.is_grid:
            return [] if self.axes.keys() <= names | {BACKBONE_AXIS} else None

        job_indices = np.arange(math.prod(self._shape)).reshape(self._shape)
        coordinates = self._get_coordinates(job_index)
        selection = tuple(slice(None) if name in names else index for name, index in coordinates.items())
        variant_indices = job_indices[selection].ravel().tolist()
        variants = [self._get_grid_point(index) for index in variant_indices if job_index < index < self.trial_count]
        return variants or None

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
                value = trial.suggest_float(name, axis.low, axis.high, log=axis.log)
                rounded = float(f"{value:.3g}")
                values[name] = min(max(rounded, axis.low), axis.high)
        return values

    def _get_coordinates(self, job_index: int) -> dict[str, np.intp]:
        """Return the index of a job's choice on each axis of the grid."""
        if not self._shape:
            return {}
        return dict(zip(self._choices, np.unravel_index(job_index, self._shape), strict=True))

    def _get_grid_point(self, job_index: int) -> SettingValues:
        return {name: self._choices[name][index] for name, index in self._get_coordinates(job_index).items()}
