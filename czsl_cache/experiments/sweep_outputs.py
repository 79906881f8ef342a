"""A sweep's two output files, which are replaced only if its study can reproduce them."""

import json
import tomllib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import tomli_w
from optuna.trial import FrozenTrial

from ..artifacts.recipe import Recipe
from ..artifacts.records import SettingValues
from ..artifacts.run import RECIPE_FILE, SWEEP_FILE, get_recorded_head_name
from ..storage.outputs import OutputFile
from .space import BACKBONE_AXIS

BEST_RECIPE_FILE = "best.toml"


def create_output_files(
    directory: Path, study_name: str, bases: Mapping[str, Recipe], trials: list[FrozenTrial], overwrite: bool
) -> tuple[OutputFile, OutputFile]:
    """Return the best trial's recipe file and the sweep's record. `trials` modify the recipes `bases`, by backbone."""

    def is_trial_recipe(path: Path) -> bool:
        return any(is_modified_base(path, backbone, base) for backbone, base in bases.items())

    def is_modified_base(path: Path, backbone: str, base: Recipe) -> bool:
        store = {"store": base.store}  # Optional in the file.
        values = store | _read_unedited(path, tomllib.loads, tomli_w.dumps)
        # The data set may have moved: the final runs have the paths of their time.
        recipes = [base, *map(Recipe.read, directory.glob(f"trial-*/**/{RECIPE_FILE}"))]
        headers = [recipe.model_dump(include={"data", "backbone"}) | store for recipe in recipes]
        has_head = get_recorded_head_name(str(values.pop("head", ""))) == get_recorded_head_name(base.head)
        has_code = values.pop("head_digest", base.head_identity) == base.head_identity
        settings = values.pop("settings", None)
        seeds = values.pop("seeds", None)
        values.pop("name", None)
        is_tried = settings in _list_tried_settings(trials, backbone, base)
        return has_head and has_code and is_tried and seeds == base.seeds and values in headers

    def is_study_record(path: Path) -> bool:
        record = _read_unedited(path, json.loads, lambda values: json.dumps(values, indent=1) + "\n")
        return record.get("study") == study_name and len(record.get("trials", ())) <= len(trials)

    # The start time distinguishes two studies with the same definition in different storages.
    sources = [study_name]
    if trials:
        sources.append(str(trials[0].datetime_start))
    return (
        OutputFile(directory / BEST_RECIPE_FILE, "a sweep's recipe", sources, overwrite, is_trial_recipe),
        OutputFile(directory / SWEEP_FILE, "a sweep's record", sources, overwrite, is_study_record),
    )


def _list_tried_settings(trials: list[FrozenTrial], backbone: str, base: Recipe) -> list[SettingValues]:
    """Return the settings of `base` as each trial on `backbone` modified them."""
    tried = []
    for trial in trials:
        changes = dict(trial.user_attrs.get("settings", {}))
        trial_backbone = changes.pop(BACKBONE_AXIS, backbone)
        if trial_backbone == backbone:
            tried.append(base.settings | changes)
    return tried


def _read_unedited(path: Path, parse: Callable[[str], Any], serialize: Callable[[Any], str]) -> Any:
    """Return a file's values, or none if serializing them gives other text, as after adding a comment."""
    try:
        text = path.read_text("utf-8")
        values = parse(text)
    except ValueError:
        return {}
    return values if isinstance(values, dict) and serialize(values) == text else {}
