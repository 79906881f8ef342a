"""Allocating, locking and resuming a run's directory."""

import hashlib
import platform
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path

from filelock import Timeout

from ..backbones.timm_models import TUNED_WEIGHTS_FILE
from ..cache.cached_dataset import CachedDataset
from ..errors import UserError, format_parameter
from ..heads.plugins.loading import copy_head_files, identify_head
from ..settings import Settings
from ..storage.atomic import copy_file
from ..storage.documents import compute_short_digest
from ..storage.locks import create_lock
from .recipe import Recipe
from .records import DatasetRecord, RunRecord
from .run import HEAD_FILE, RECIPE_FILE, RECORD_FILE, Run, get_recorded_head_name

_VERSIONED_PACKAGES = ("czsl-cache", "torch", "numpy", "open_clip_torch", "timm")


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
        with create_lock(directory / ".lock", blocking=False):
            yield
    except Timeout as error:
        raise UserError(
            f"Another process is training in {directory}. Wait for it, or choose another {format_parameter('out')}."
        ) from error


def compute_labels_digest(cached: CachedDataset) -> str:
    """Return a digest of the images' contents, labels and splits."""
    dataset = cached.dataset
    content = hashlib.sha256(cached.keys.tobytes() + dataset.pair.tobytes() + dataset.split.tobytes()).hexdigest()
    listed = [pairs.tolist() for pairs in dataset.listed.values()]
    return compute_short_digest([content, dataset.attrs, dataset.objs, listed, *dataset.hash_columns()])


def define_run(recipe: Recipe, settings: Settings, cached: CachedDataset) -> dict[str, object]:
    """Return everything that determines a run's result, except its seed."""
    head = identify_head(recipe.head)
    labels = compute_labels_digest(cached)
    return {"head": head, "settings": settings.model_dump(), "labels": labels, "cache": cached.store.id}


def list_changed_parts(run: Run, definition: Mapping[str, object]) -> list[str]:
    """Return the parts of `definition` of which `run` was started with another value."""
    return [part for part, value in definition.items() if run.record.definition[part] != compute_short_digest(value)]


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
        return run
    if any(not path.name.startswith(".") for path in directory.iterdir()):
        raise UserError(f"{directory} is not empty. Pass a new directory as {out}.")
    dataset = cached.dataset
    roots = list(map(str, cached.dataset.roots))
    record = RunRecord(
        head=get_recorded_head_name(recipe.head),
        seed=seed,
        settings=settings.model_dump(),
        definition={part: compute_short_digest(value) for part, value in definition.items()},
        data=DatasetRecord(
            name=dataset.name, source=dataset.source, roots=roots, attrs=dataset.attrs, objs=dataset.objs
        ),
        cache=cached.store.describe(),
        started=datetime.now(UTC).isoformat(timespec="seconds"),
        versions={"python": platform.python_version()} | {name: version(name) for name in _VERSIONED_PACKAGES},
    )
    run = Run(directory, record)
    run.save()
    return run


def create_resolved_recipe(head: str, settings: Settings, cached: CachedDataset, seeds: list[int]) -> Recipe:
    """Return a recipe that names every setting, the data set and the store."""
    store = None if settings.trains_backbone else cached.store.id
    data = cached.dataset.source
    backbone = cached.backbone_name
    # An optional setting is kept if it was set, because a backbone may replace its default.
    values = settings.model_dump()
    values |= {name: value for name, value in settings if name in settings.model_fields_set - values.keys()}
    return Recipe(head=head, data=data, backbone=backbone, store=store, seeds=seeds, settings=values)


def save_inputs(run: Run, recipe: Recipe, settings: Settings, cached: CachedDataset) -> None:
    """Store what the run needs to be repeated, and to predict on another machine."""
    run.save_labels(cached.dataset, cached.keys)
    copy_head_files(recipe.head, run.directory / HEAD_FILE)
    create_resolved_recipe(recipe.head, settings, cached, [run.record.seed]).write(run.directory / RECIPE_FILE)
    if (cached.store.directory / TUNED_WEIGHTS_FILE).exists():
        copy_file(cached.store.directory / TUNED_WEIGHTS_FILE, run.directory / TUNED_WEIGHTS_FILE)
