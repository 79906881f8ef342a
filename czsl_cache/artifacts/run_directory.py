"""Allocating, locking and resuming a run's directory."""

import hashlib
import platform
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path

from filelock import Timeout

from ..backbones.tuning import TUNED_WEIGHTS_FILE
from ..cache.cached_dataset import CachedDataset
from ..errors import UserError, format_parameter
from ..heads.plugins.loading import get_imports_directory
from ..heads.registry import compute_heads_digest
from ..settings import Settings, TrainSettings
from ..storage.atomic import copy_file
from ..storage.documents import compute_short_digest
from ..storage.locks import create_lock
from .recipe import Recipe
from .records import DatasetRecord, RunRecord
from .run import (
    CHECKPOINT_FILE,
    FEASIBILITY_FILE,
    HEAD_FILE,
    LABELS_FILE,
    OUTCOMES_FILE,
    RECIPE_FILE,
    RECORD_FILE,
    REFIT_FILE,
    TAG_MODEL_FILE,
    TAG_OUTCOMES_FILE,
    TENSORBOARD_DIRECTORY,
    WEIGHTS_FILE,
    Run,
    find_seed_runs,
    get_recorded_head_name,
    load_finished_runs,
)

_VERSIONED_PACKAGES = ("czsl-cache", "torch", "numpy", "open_clip_torch", "timm")
_LOCK_FILE = ".lock"
_RUN_FILES = (LABELS_FILE, RECIPE_FILE, HEAD_FILE, FEASIBILITY_FILE, OUTCOMES_FILE, TAG_MODEL_FILE, TAG_OUTCOMES_FILE)
_WEIGHT_PATTERNS = (TUNED_WEIGHTS_FILE, WEIGHTS_FILE, REFIT_FILE, "*-pairs.safetensors")


def allocate_run_directory(runs_directory: Path, name: str, resume: bool) -> Path:
    """Create a directory `name`, numbered if it exists. With `resume`, return the latest such directory."""
    number = 1
    directory = runs_directory / name
    runs_directory.mkdir(parents=True, exist_ok=True)
    while True:
        next_directory = runs_directory / f"{name}-{number + 1}"
        if resume and not next_directory.exists():
            return directory
        try:
            directory.mkdir()
        except FileExistsError:
            number = number + 1
            directory = next_directory
        else:
            return directory


@contextmanager
def lock_run_directory(directory: Path) -> Iterator[None]:
    """Hold the directory's lock. Raise `UserError` if another process holds it."""
    try:
        with create_lock(directory / _LOCK_FILE, blocking=False):
            yield
    except Timeout as error:
        raise UserError(
            f"Another process is training in {directory}. Wait for it, or choose another {format_parameter('out')}."
        ) from error


def discard_unstarted_runs(directory: Path) -> None:
    """Delete the run in `directory`, and those of its seeds, if it ended before its first checkpoint.

    Such a run has nothing to resume, and would only block its directory. Files that it did not write are kept.
    """
    for run_directory in (directory, *directory.glob("seed-*")):
        if not (run_directory / RECORD_FILE).exists():
            continue
        with suppress(Timeout), create_lock(run_directory / _LOCK_FILE, blocking=False):
            if Run.read(run_directory).is_finished or (run_directory / CHECKPOINT_FILE).exists():
                continue
            _delete_run_files(run_directory)
            if run_directory != directory and [path.name for path in run_directory.iterdir()] == [_LOCK_FILE]:
                shutil.rmtree(run_directory, ignore_errors=True)


def _delete_run_files(directory: Path) -> None:
    for path in (get_imports_directory(directory / HEAD_FILE), directory / TENSORBOARD_DIRECTORY):
        if path.exists():
            shutil.rmtree(path)
    for pattern in (*_RUN_FILES, *_WEIGHT_PATTERNS, RECORD_FILE):  # Without the record, the others would stay.
        for path in directory.glob(pattern):
            path.unlink()


def compute_labels_digest(cached: CachedDataset) -> str:
    """Return a digest of the images' contents, labels and splits."""
    dataset = cached.dataset
    content = hashlib.sha256(cached.keys.tobytes() + dataset.pair.tobytes() + dataset.split.tobytes()).hexdigest()
    listed = [pairs.tolist() for pairs in dataset.listed.values()]
    return compute_short_digest([content, dataset.attrs, dataset.objs, listed, *dataset.hash_columns()])


def define_run(recipe: Recipe, settings: Settings, cached: CachedDataset) -> dict[str, object]:
    """Return everything that determines a run's result, except its seed."""
    definition: dict[str, object] = {
        "head": recipe.head_identity,
        "settings": settings.model_dump(),
        "labels": compute_labels_digest(cached),
        "cache": cached.store.id,
    }
    if table := recipe.load_feasibility(settings):  # Its content counts, and its path does not.
        definition["settings"] = settings.model_dump() | {"feasibility": "file"}
        definition["feasibility"] = table.digest
    if isinstance(settings, TrainSettings) and settings.start_from:  # The setting is only a path.
        definition["start_from"] = load_finished_runs(Path(settings.start_from))[0].id
    return definition


def list_changed_parts(run: Run, definition: Mapping[str, object]) -> list[str]:
    """Return the parts of `definition` of which `run` was started with another value."""
    recorded = run.record.definition
    return [
        part for part in definition if part in recorded and recorded[part] != compute_short_digest(definition[part])
    ]


def check_definition(run: Run, definition: Mapping[str, object], settings: Settings) -> None:
    """Raise `UserError` if `run` was started with another value of any part of `definition`."""
    changed = list_changed_parts(run, definition)
    if changed:
        differences = "".join(
            f" `{name}` is {value!r}, but {RECORD_FILE} records {run.record.settings.get(name)!r}."
            for name, value in settings.model_dump().items()
            if run.record.settings.get(name) != value
        )
        raise UserError(
            f"{run.directory} contains a run that differs in its {' and '.join(changed)}.{differences} "
            f"Choose another {format_parameter('out')}."
        )


def open_run(
    recipe: Recipe, settings: Settings, cached: CachedDataset, seed: int, directory: Path, resume: bool
) -> Run:
    """Create a run in the empty `directory` or, with `resume`, return the run that it contains."""
    definition = define_run(recipe, settings, cached) | {"seed": seed}
    out = format_parameter("out")
    if (directory / RECORD_FILE).exists():
        run = Run.read(directory)
        check_definition(run, definition, settings)
        if not resume:
            raise UserError(f"{directory} contains a run. Pass {format_parameter('resume', True)}, or another {out}.")
        if recipe.name not in (None, run.record.name or ""):
            run.record.name = recipe.name or None
            run.save()
        return run
    if seeds := [str(run.record.seed) for run in find_seed_runs(directory)]:
        option = format_parameter("seeds")
        raise UserError(f"{directory} contains the seeds {','.join(seeds)}. Pass them as {option}, or another {out}.")
    if any(not path.name.startswith(".") for path in directory.iterdir()):
        raise UserError(f"{directory} is not empty. Pass a new directory as {out}.")
    dataset = cached.dataset
    roots = list(map(str, cached.dataset.roots))
    recorded_settings = settings.model_dump()
    record = RunRecord(
        head=get_recorded_head_name(recipe.head),
        seed=seed,
        settings=recorded_settings,
        definition={part: compute_short_digest(value) for part, value in definition.items()},
        data=DatasetRecord(
            name=dataset.name, source=dataset.source, roots=roots, attrs=dataset.attrs, objs=dataset.objs
        ),
        cache=cached.store.describe(),
        started=datetime.now(UTC).isoformat(timespec="seconds"),
        versions={"python": platform.python_version()} | {name: version(name) for name in _VERSIONED_PACKAGES},
        heads_digest=compute_heads_digest(),
        name=recipe.name or None,
        given_settings=sorted(recipe.settings),
        omitted_settings={name: value for name, value in settings if name not in recorded_settings},
        base_backbone=cached.store.name if settings.trains_backbone else None,
    )
    if dataset.split_origin:
        record.data["split_policy"] = dataset.split_origin
    run = Run(directory, record)
    run.save()
    return run


def create_resolved_recipe(recipe: Recipe, settings: Settings, cached: CachedDataset, seeds: list[int]) -> Recipe:
    """Return a copy of `recipe` that names every setting, the data set and the store."""
    store = None if settings.trains_backbone else cached.store.id
    data = cached.dataset.source
    backbone = cached.backbone_name
    # An optional setting is kept if it was set, because a backbone may replace its default.
    values = settings.model_dump()
    values |= {name: value for name, value in settings if name in settings.model_fields_set - values.keys()}
    return recipe.model_copy(
        update={"data": data, "backbone": backbone, "store": store, "seeds": seeds, "settings": values}
    )


def save_inputs(run: Run, recipe: Recipe, settings: Settings, cached: CachedDataset) -> None:
    """Store what the run needs to be repeated, and to predict on another machine."""
    run.save_labels(cached.dataset, cached.keys)
    resolved = create_resolved_recipe(recipe, settings, cached, [run.record.seed])
    if table := recipe.load_feasibility(settings):
        table_path = run.directory.absolute() / FEASIBILITY_FILE
        table.write(table_path)
        resolved = resolved.with_settings({"feasibility": str(table_path)})
    resolved.write(run.directory / RECIPE_FILE, run.directory / HEAD_FILE)
    if cached.is_tuned:
        copy_file(cached.store.directory / TUNED_WEIGHTS_FILE, run.directory / TUNED_WEIGHTS_FILE)
