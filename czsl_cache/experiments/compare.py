"""Bootstrap intervals for AUC, and for the differences between runs on the images that they share."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NotRequired, TypedDict

import numpy as np

from ..artifacts.run import Run, load_finished_runs
from ..data.dataset import SPLITS
from ..data.splits import hash_pairs
from ..errors import UserError, format_parameter
from ..metrics.bootstrap import Interval, bootstrap_auc, compute_interval
from ..metrics.protocol import Margins


class RunInterval(Interval):
    run: str
    seeds: int


class SharedImages(TypedDict):
    images: int
    """The number of compared images."""
    scored: list[int]
    """The number of images that each run scored."""
    relabelled: int
    """The number of images that all runs scored, but not with the same pair."""
    partly_seen: int
    """The number of compared images whose pair is seen by only some runs."""


class Comparison(TypedDict):
    split: str
    world: str
    over: str
    samples: int
    runs: list[RunInterval]
    difference: NotRequired[Interval]
    """For two runs, the second minus the first."""
    differences: NotRequired[list[RunInterval]]
    """For more runs, each later one minus the first."""
    shared: NotRequired[SharedImages]
    """Present unless the runs have the same images, pairs and seen pairs."""


def _index_labelled_images(run: Run, split: str) -> dict[tuple[bytes, int, int], int]:
    """Return the index in the run's outcomes by content key, hash of the pair's names, and number of the copy."""
    dataset, keys = run.labels
    rows = dataset.get_rows(SPLITS.index(split))
    copy_counts = Counter[tuple[bytes, int]]()
    indices = {}
    for index, image in enumerate(
        zip(keys[rows].tolist(), hash_pairs(dataset, dataset.pair[rows]).tolist(), strict=True)
    ):
        copy_counts[image] += 1
        indices[*image, copy_counts[image]] = index
    return indices


def compare_runs(directories: Sequence[Path], split: str, world: str, over: str, samples: int) -> Comparison:
    """Return the interval of each directory's mean AUC over its seeds, and of its difference from the first's.

    Only the images that every run scored with the same pair count.
    """
    groups = [load_finished_runs(directory) for directory in directories]
    outcomes = [[run.load_outcomes(split, world) for run in runs] for runs in groups]
    indices = [_index_labelled_images(runs[0], split) for runs in groups]  # The seeds of a recipe share their labels.
    if not (images := [image for image in indices[0] if all(image in other for other in indices)]):
        raise UserError(
            f"{', '.join(map(str, directories))} cannot be paired: they share no {split} image with the same pair. "
            f"Evaluate each on the same new images instead, with {format_parameter('data')}."
        )
    rows = [np.array([run_indices[image] for image in images]) for run_indices in indices]
    margins = [
        [Margins.from_outcomes(seed)[run_rows] for seed in seeds]
        for seeds, run_rows in zip(outcomes, rows, strict=True)
    ]
    units = outcomes[0][0].truth[rows[0]] if over == "pairs" else np.arange(len(images))
    draws = bootstrap_auc(margins, np.unique(units, return_inverse=True)[1], samples)
    estimates = [float(np.mean([seed.compute_auc() for seed in seeds])) for seeds in margins]

    def create_interval(index: int, estimate: float, run_draws: np.ndarray) -> RunInterval:
        return {"run": str(directories[index]), "seeds": len(groups[index]), **compute_interval(estimate, run_draws)}

    intervals = [create_interval(index, estimate, draws[:, index]) for index, estimate in enumerate(estimates)]
    result = Comparison(split=split, world=world, over=over, samples=samples, runs=intervals)
    if len(groups) == 2:
        result["difference"] = compute_interval(estimates[1] - estimates[0], draws[:, 1] - draws[:, 0])
    elif len(groups) > 2:
        result["differences"] = [
            create_interval(index, estimates[index] - estimates[0], draws[:, index] - draws[:, 0])
            for index in range(1, len(groups))
        ]
    partly_seen_count = int(np.any([seeds[0].unseen != margins[0][0].unseen for seeds in margins], axis=0).sum())
    if partly_seen_count or any(len(run_indices) > len(images) for run_indices in indices):
        shared_keys = set.intersection(*({image[0] for image in run_indices} for run_indices in indices))
        result["shared"] = SharedImages(
            images=len(images),
            scored=list(map(len, indices)),
            relabelled=len(shared_keys - {image[0] for image in images}),
            partly_seen=partly_seen_count,
        )
    return result
