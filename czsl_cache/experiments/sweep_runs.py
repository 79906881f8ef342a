"""The directories of a sweep's runs."""

from collections.abc import Mapping
from pathlib import Path

from ..artifacts.recipe import Recipe
from ..artifacts.run import RECORD_FILE, Run, find_runs
from ..artifacts.run_directory import list_changed_parts
from ..storage.documents import compute_short_digest


def select_run_directory(directory: Path, job_index: int, recipe: Recipe, definition: Mapping[str, object]) -> Path:
    """Return the directory in which a trial's run is trained or resumed.

    A finished run of the same recipe is reused, so that extending a grid trains only its new points. A run of an
    earlier study with other labels, features, code or seeds is kept.
    """
    seeds = recipe.seeds or [0]
    settings_digest = compute_short_digest(recipe.settings)[:6]

    def is_compatible(path: Path, runs: list[Run]) -> bool:
        has_same_layout = not runs or (path / RECORD_FILE).exists() == (len(seeds) == 1)
        return has_same_layout and all(
            run.record.seed in seeds and not list_changed_parts(run, definition) for run in runs
        )

    for path in sorted(directory.glob(f"trial-*-{settings_digest}*")):
        runs = find_runs([path])
        if sum(run.is_finished for run in runs) == len(seeds) and is_compatible(path, runs):
            return path
    path = directory / f"trial-{job_index}-{settings_digest}"
    if is_compatible(path, find_runs([path])):
        return path
    return path.with_name(f"{path.name}-{compute_short_digest([definition, seeds])[:6]}")
