"""Finding a sweep of an earlier release, to continue its study on its own split and defaults."""

from collections.abc import Iterable
from pathlib import Path

import torch

from ..artifacts.run import SWEEP_FILE, SWEEP_FORMAT, find_runs
from ..directories import Folders
from ..errors import UserError
from ..storage.documents import read_json
from ..training.earlier_defaults import iterate_earlier_recipes
from ..training.resumption import has_current_labels, is_from_earlier_release, with_stored_labels
from .plan import SweepPlan, open_backbones
from .space import Sweep
from .studies import StudyStorage


def open_plan(sweep: Sweep, folders: Folders, device: torch.device, out: Path | None) -> SweepPlan:
    """Return the plan of `sweep`: under the defaults of 0.2.0 if it then continues a study, or else under today's."""
    for earlier in iterate_earlier_recipes(sweep):
        directories = [out] if out else sorted(folders.runs.glob(f"sweep-*-{sweep.head_identity}-*"))
        study_names = [name for directory in directories for name in _list_study_names(sweep, directory)]
        if not study_names:
            break
        space = sweep.get_space(sweep.load_head().get_spec().search_space)  # Unaffected by the added settings.
        try:
            plan = _create_plan(earlier.model_copy(update={"space": space}), folders, device, out)
        except UserError:
            continue
        if any(map(plan.is_study, study_names)):
            return plan
    return _create_plan(sweep, folders, device, out)


def _list_study_names(sweep: Sweep, directory: Path) -> list[str]:
    studies = StudyStorage.open_existing(directory, sweep.storage, sweep.heartbeat)
    return studies.list_names() if studies else []


def _create_plan(sweep: Sweep, folders: Folders, device: torch.device, out: Path | None) -> SweepPlan:
    plan = SweepPlan(sweep, open_backbones(sweep, folders, device))
    return _find_plan_on_stored_split(plan, [out] if out else sorted(folders.runs.glob(f"{plan.title}-*"))) or plan


def _find_plan_on_stored_split(plan: SweepPlan, directories: Iterable[Path]) -> SweepPlan | None:
    """Return `plan` on the split of a sweep of an earlier release in `directories`, if it then continues its study."""
    for directory in directories:
        if not (directory / SWEEP_FILE).exists():
            continue
        run = next(filter(is_from_earlier_release, find_runs([directory])), None)
        if run is None or not has_current_labels(run, plan.cached):
            continue
        datasets = {name: with_stored_labels(cached, run) for name, cached in plan.datasets.items()}
        earlier = SweepPlan(plan.sweep, datasets)
        if earlier.is_study(read_json(directory / SWEEP_FILE, SWEEP_FORMAT)["study"]):
            return earlier
    return None
