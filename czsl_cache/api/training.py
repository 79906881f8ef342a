"""Training runs and sweeps."""

import os
from collections.abc import Sequence
from pathlib import Path

from ..artifacts.recipe import Recipe
from ..artifacts.records import SettingValues, SweepResult, TrainResult
from ..directories import Folders
from ..display.rendering import attach_formatter
from ..display.results import format_sweep, format_training, track_trials
from ..errors import UserError, format_parameter
from ..experiments.reproduce import Reproduction, reproduce_recipes
from ..heads import Head
from ..heads.listing import SettingDescription, describe_settings
from ..heads.registry import find_head, resolve_head_name
from ..runtime.device import select_device
from ..training.loop import Callback
from ..training.resumption import open_earlier_recipe
from ..training.selection import open_cached_dataset
from ..training.trainer import TrainOptions, train_recipe
from .arguments import PathLike, convert_names, convert_path, validate_integer


def _name_inputs(
    head: str | type[Head] | None, data: PathLike | None, backbone: PathLike | None
) -> dict[str, str | None]:
    """Return the recipe entries for these arguments. None leaves the entry to the recipe file."""
    entries = {"head": resolve_head_name(head) if head else head, "data": data, "backbone": backbone}
    return {key: None if value is None else str(value) for key, value in entries.items()}


def train(
    head: str | type[Head] | None = None,
    data: PathLike | None = None,
    backbone: PathLike | None = None,
    *,
    config: PathLike | None = None,
    settings: SettingValues | None = None,
    seeds: Sequence[int] | None = None,
    out: PathLike | None = None,
    name: str | None = None,
    topk: int | None = None,
    resume: bool = False,
    test: bool = True,
    refit: bool = False,
    tensorboard: bool = False,
    on_step: Callback | None = None,
    on_epoch: Callback | None = None,
    device: str | None = None,
    folders: Folders | None = None,
) -> TrainResult:
    """Train a head on the cache, select its epoch on val, and score it.

    Args:
        head: A built-in head's name, `FILE.py:CLASS`, or a subclass of `Head`. By default, `best`.
        data: A data set's name or path. By default, the only cached data set that is compatible with the head.
        backbone: The backbone whose cached features to use. By default, it is selected from the cache.
        config: A recipe in TOML. The other arguments override its entries.
        settings: Values that override the head's defaults and the recipe's settings.
        seeds: The seeds to train. By default, 0.
        out: The run's directory. By default, a new one in the runs directory.
        name: What tables and figures call the run. With `resume`, it renames a finished run.
        topk: Select the epoch and report with this many top pairs counted as correct: the setting `metric_topk`.
        resume: Continue the run that the same arguments started.
        test: Whether to score the test split.
        refit: Afterwards train again on every labelled image, for prediction.
        tensorboard: Log each epoch for TensorBoard.
        on_step: Called after each step with a dict of `seed`, `epoch`, `step`, `lr`, `loss` and each `loss/TERM`.
        on_epoch: Called after each epoch with a dict of `seed`, `epoch`, `seconds`, the mean losses, and each
            `val/METRIC`.
        device: A torch device such as `cpu` or `cuda:1`. By default, the fastest available.
        folders: The data, cache and runs directories. By default, `Folders()`.

    Returns:
        The document of `czsl train --json`: the `run` directory, and the metrics of `val` and `test` by world.
        With several seeds these are means, `sd` has the standard deviations, and `runs` has each seed's document.

    Raises:
        UserError: An argument or setting is invalid, features are not cached, or `out` contains another run.
        RunError: Training diverged, or the run cannot be written.
    """
    folders = folders or Folders()
    for parameter, callback in {"on_step": on_step, "on_epoch": on_epoch}.items():
        if not (callback is None or callable(callback)):
            raise UserError(f"{format_parameter(parameter)} must be a function; got {callback!r}.")
    options = TrainOptions(resume, test, refit, tensorboard, on_step=on_step, on_epoch=on_epoch)
    if topk is not None:
        settings = {**(settings or {}), "metric_topk": topk}
    recipe = Recipe.read(convert_path(config), settings, name=name, seeds=seeds, **_name_inputs(head, data, backbone))
    torch_device = select_device(device)
    out = convert_path(out)
    earlier = open_earlier_recipe(recipe, folders, torch_device, out) if resume else None
    recipe, cached = earlier or (recipe, open_cached_dataset(recipe, folders, torch_device, needs_labels=False))
    return attach_formatter(train_recipe(recipe, cached, folders.runs, out, options), format_training)


def sweep(
    head: str | type[Head] | None = None,
    data: PathLike | None = None,
    backbone: PathLike | Sequence[PathLike] | None = None,
    *,
    config: PathLike | None = None,
    settings: SettingValues | None = None,
    space: SettingValues | None = None,
    keep: str | None = None,
    trials: int | None = None,
    minutes: float | None = None,
    seeds: Sequence[int] | None = None,
    folds: int | None = None,
    storage: str | None = None,
    workers: int | None = None,
    out: PathLike | None = None,
    overwrite: bool = False,
    test: bool = True,
    device: str | None = None,
    folders: Folders | None = None,
) -> SweepResult:
    """Search a head's settings, then train the best trial as a run. The same call resumes or joins a sweep.

    Args:
        head: A built-in head's name, `FILE.py:CLASS`, or a subclass of `Head`. By default, `best`.
        data: A data set's name or path. By default, the only cached data set that is compatible with the head.
        backbone: The backbone whose cached features to use, or several to compare. By default, it is selected from the
            cache.
        config: A sweep in TOML, the FILE of `czsl sweep`. The other arguments override its entries.
        settings: Values that are fixed in every trial.
        space: For each varied setting, a list of values or a dict of `low`, `high` and `log`. By default, the head's.
        keep: `all` makes every point of a grid a tested run. By default, `best`.
        trials: The study's total number of trials. By default, 20, or every point of a grid.
        minutes: Start no trial after this duration. It removes the default limit on `trials`.
        seeds: The seeds of each trial. By default, 0.
        folds: Compare trials by cross-validation on this many folds of held-out pairs, instead of on val.
        storage: An Optuna storage URL that workers share. By default, `$CZSL_STORAGE` or a file in `out`.
        workers: The number of processes. By default, 1, or up to 4 on a GPU. They are spawned, so a script that
            uses several needs an `if __name__ == "__main__":` guard.
        out: The sweep's directory. By default, one in the runs directory that is named after the study.
        overwrite: Replace a best.toml or sweep.json that the study cannot reproduce.
        test: Whether to score the best trial's run on the test split.
        device: A torch device such as `cpu` or `cuda:1`. By default, the fastest available.
        folders: The data, cache and runs directories. By default, `Folders()`.

    Returns:
        The document of `czsl sweep --json`: all `trials`, the `best` trial, the path of its `recipe`, and its
        training result under `winner`. With `keep="all"`, `runs` has every point's result.

    Raises:
        UserError: An argument or the space is invalid, features are not cached, or `out` has conflicting files.
        RunError: No trial completed, or the best trial could not be trained.
    """
    from ..experiments.space import Sweep  # Optuna is slow to import.
    from ..experiments.sweep import run_sweep

    workers = None if workers is None else validate_integer("workers", workers, 1)
    storage = storage or os.environ.get("CZSL_STORAGE") or None
    entries = {"space": space, "trials": trials, "minutes": minutes, "seeds": seeds, "folds": folds, "storage": storage}
    plan = Sweep.read(convert_path(config), settings, keep=keep, **entries, **_name_inputs(head, data, None))
    plan = plan.with_backbones(convert_names(backbone))
    with track_trials() as show_trials:
        result = run_sweep(plan, folders or Folders(), device, convert_path(out), workers, test, show_trials, overwrite)
    return attach_formatter(result, format_sweep)


def reproduce(
    recipes: PathLike | Sequence[PathLike],
    data: PathLike,
    *,
    backbone: str | None = None,
    seeds: Sequence[int] = (0, 1, 2),
    settings: SettingValues | None = None,
    device: str | None = None,
    folders: Folders | None = None,
) -> list[Reproduction]:
    """Train each recipe that names this data set or none, after extracting its features. The same call resumes.

    Args:
        recipes: Recipe files, or directories of them.
        data: The benchmark.
        backbone: Overrides the backbone of the CLIP heads' recipes.
        seeds: The seeds of each recipe.
        settings: Values that override those of the heads that have them.
        device: A torch device such as `cpu` or `cuda:1`. By default, the fastest available.
        folders: The data, cache and runs directories. By default, `Folders()`.

    Returns:
        The document of `czsl reproduce --json`: for each `recipe`, its training result and the `paper`'s test AUC.

    Raises:
        UserError: An argument is invalid, or no recipe is for this data set.
        RunError: Training diverged, or a run cannot be written.
    """
    paths = [Path(recipe) for recipe in convert_names(recipes)]
    for path in paths:
        if not path.exists():
            raise UserError(f"There is no file or directory {path}.")
    return reproduce_recipes(
        paths, str(data), backbone, list(seeds), dict(settings or {}), device, folders or Folders()
    )


def list_settings(head: str | type[Head]) -> list[SettingDescription]:
    """List a head's settings.

    Args:
        head: A built-in head's name, `FILE.py:CLASS`, or a subclass of `Head`.

    Returns:
        Each setting's `name`, `default`, allowed `values` and `description`, and whether it is a `scoring` setting.
        `czsl settings --json` prints the defaults by name.

    Raises:
        UserError: The head is unknown.
    """
    return describe_settings(find_head(head) if isinstance(head, str) else head)
