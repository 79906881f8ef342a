"""The runs and score files that a comparison or a report names, in one form."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..artifacts.run import Run, load_finished_runs
from ..data.dataset import SPLITS
from ..data.schema import LabelSchema
from ..display.results import has_compositional_split, has_pair_metrics
from ..errors import UserError, format_parameter
from ..metrics.names import SCORED_SPLITS
from ..metrics.outcomes import Outcomes
from ..metrics.score_file import ScoreFile
from ..runtime.logging import logger
from .grouping import Member


@dataclass(frozen=True)
class ScoredSplit:
    """What one seed of a run, or one score file, predicted for the images of a split."""

    path: Path
    pair_outcomes: Outcomes | None
    """None if no image of the split has a pair."""
    schema: LabelSchema
    images: Sequence[str] | None
    member: Member

    @property
    def outcomes(self) -> Outcomes:
        if self.pair_outcomes is None:
            raise UserError(
                f"{self.path} has no pairs, so it compares only with runs that scored some of the same images, with "
                "the same labels, in a column of the same name."
            )
        return self.pair_outcomes

    @property
    def run(self) -> Run | None:
        return self.member if isinstance(self.member, Run) else None

    @property
    def file(self) -> ScoreFile | None:
        return self.member if isinstance(self.member, ScoreFile) else None


class ScoredSources(NamedTuple):
    split: str
    world: str
    topk: int
    seeds: list[list[ScoredSplit]]
    """For each path that was named."""


class FileLocation(NamedTuple):
    split: str
    data: str
    """The name of the data set, or an empty string."""


def is_catalogue_run(run: Run) -> bool:
    """Return whether the accuracies of a finished run's columns lead its results, and not the field's metrics."""
    result = run.result
    tags = result.get("tags", {}).get("val")
    return bool(tags) and not has_compositional_split(result.get("split_policy"), result["val"]["closed"]["auc"], tags)


def locate_score_file(file: ScoreFile, runs: Sequence[Run], default_split: str = "test") -> FileLocation:
    """Return the file's own split, or else that of `runs` which has as many images of each pair.

    A file whose images match no run's is reported, since its metrics are then not comparable with theirs.
    """
    counts = _count_pair_images(file.outcomes.truth)
    for run in {run.record.definition["labels"]: run for run in runs if run.is_finished}.values():
        dataset = run.labels.dataset
        for split in [file.split] if file.split else dict.fromkeys([default_split, *SCORED_SPLITS]):
            if np.array_equal(counts, _count_pair_images(dataset.pair[dataset.get_rows(SPLITS.index(split))])):
                return FileLocation(split, dataset.name)
    if runs:
        logger.warning(
            f"The {len(file.outcomes.truth):,} images of {file.path} are not those of any run here, judged by the "
            "number of each pair. It may be of another data set, or lack some images."
        )
    return FileLocation(file.split or default_split, "")


def _count_pair_images(truth: np.ndarray) -> np.ndarray:
    return np.sort(np.unique(truth, return_counts=True)[1])


def load_sources(paths: Sequence[Path], split: str | None, world: str | None, prefers_test: bool) -> ScoredSources:
    """Return the outcomes of runs and score files, at the smallest top k among the runs.

    By default, the split and the world are those of the first score file. Without one, the world is closed, and the
    split is val unless `prefers_test` is set and every run was scored on test.
    """
    runs_by_path = {path: load_finished_runs(path) for path in paths if not path.is_file()}
    runs = [run for seeds in runs_by_path.values() for run in seeds]
    topk = min((run.topk for run in runs), default=1)
    files = {path: ScoreFile.read(path, topk) for path in paths if path.is_file()}

    for file in files.values():
        file_split = locate_score_file(file, runs, split or "test").split
        split = split or file_split
        world = world or file.worlds[0]
        if file_split != split or world not in file.worlds:
            raise UserError(
                f"{file.path} has the scores of {file_split} in the {file.worlds[0]} world, not of {split} in the "
                f"{world} world. Choose another {format_parameter('split')} or {format_parameter('world')}, or "
                "name them in the file's arrays `split` and `world`."
            )
    world = world or "closed"
    split = split or ("test" if prefers_test and all(run.result["test"] for run in runs) else "val")

    seeds = []
    for path in paths:
        if path in files:
            file = files[path]
            seeds.append([ScoredSplit(path, file.outcomes, file.schema, file.images, file)])
        else:
            seeds.append([_load_run_split(run, split, world, topk) for run in runs_by_path[path]])
    return ScoredSources(split, world, topk, seeds)


def _load_run_split(run: Run, split: str, world: str, topk: int) -> ScoredSplit:
    dataset = run.labels.dataset
    metrics = run.result["val"] if split == "val" else run.result["test"]
    if not run.has_labels:
        raise UserError(f"{run.directory} had no labels, so it has no metrics. Score it with `czsl eval RUN --data`.")
    lacks_pairs = metrics is not None and not has_pair_metrics(metrics["closed"])
    outcomes = None if lacks_pairs else run.load_outcomes(split, world).keep_top(topk)
    images = dataset.images[dataset.get_rows(SPLITS.index(split))].tolist()
    return ScoredSplit(run.directory, outcomes, LabelSchema(dataset.attrs, dataset.objs), images, run)
