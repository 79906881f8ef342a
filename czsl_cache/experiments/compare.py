"""Bootstrap intervals for AUC, and for the differences between runs on the images that they share."""

from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NotRequired, TypedDict

import numpy as np

from ..artifacts.run import Run, load_finished_runs
from ..data.dataset import SPLITS
from ..data.splits.groups import hash_pairs
from ..errors import UserError, format_parameter
from ..metrics.bootstrap import Interval, MetricName, bootstrap_metric, compute_interval, compute_metric
from ..metrics.protocol import Margins

_ImageId = tuple[bytes, int, int]
"""The content key, the hash of the pair's names, and the number of the copy."""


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
    metric: MetricName
    runs: list[RunInterval]
    difference: NotRequired[Interval]
    """For two runs, the second minus the first."""
    differences: NotRequired[list[RunInterval]]
    """For more runs, each later one minus the first."""
    shared: NotRequired[SharedImages]
    """Present unless the runs have the same images, pairs and seen pairs."""


def _index_labelled_images(run: Run, split: str) -> dict[_ImageId, int]:
    """Return each image's index in the run's outcomes."""
    dataset, keys = run.labels
    rows = dataset.get_rows(SPLITS.index(split))
    pair_hashes = hash_pairs(dataset, dataset.pair[rows])
    copy_counts: Counter[tuple[bytes, int]] = Counter()
    indices = {}
    for index, (key, pair_hash) in enumerate(zip(keys[rows].tolist(), pair_hashes.tolist(), strict=True)):
        copy_counts[key, pair_hash] += 1
        copy_number = copy_counts[key, pair_hash]
        indices[key, pair_hash, copy_number] = index
    return indices


def _list_shared_images(indices: Sequence[dict[_ImageId, int]]) -> list[_ImageId]:
    return [image for image in indices[0] if all(image in other for other in indices)]


def _collect_keys(images: Iterable[_ImageId]) -> set[bytes]:
    return {key for key, _, _ in images}


def _describe_shared_images(
    images: Sequence[_ImageId], indices: Sequence[dict[_ImageId, int]], margins: Sequence[Sequence[Margins]]
) -> SharedImages | None:
    """Return None if every run scored exactly `images`, with the same seen pairs."""
    unseen_masks = [seeds[0].unseen for seeds in margins]
    is_partly_seen = np.any([mask != unseen_masks[0] for mask in unseen_masks], axis=0)
    scored_counts = [len(run_indices) for run_indices in indices]
    if not is_partly_seen.any() and max(scored_counts) == len(images):
        return None

    shared_keys = set.intersection(*map(_collect_keys, indices))
    return SharedImages(
        images=len(images),
        scored=scored_counts,
        relabelled=len(shared_keys - _collect_keys(images)),
        partly_seen=int(is_partly_seen.sum()),
    )


def compare_runs(directories: Sequence[Path], split: str, world: str, over: str, samples: int) -> Comparison:
    """Return the interval of each directory's mean AUC over its seeds, and of its difference from the first's.

    Only the images that every run scored with the same pair count. Where AUC is undefined, as under the `random`
    split policy, the accuracy of the top pair replaces it.
    """
    groups = [load_finished_runs(directory) for directory in directories]
    outcomes = [[run.load_outcomes(split, world) for run in runs] for runs in groups]
    indices = [_index_labelled_images(runs[0], split) for runs in groups]  # The seeds of a recipe share their labels.
    images = _list_shared_images(indices)
    if not images:
        raise UserError(
            f"{', '.join(map(str, directories))} cannot be paired: they share no {split} image with the same pair. "
            f"Evaluate each on the same new images instead, with {format_parameter('data')}."
        )

    margins = []
    for seeds, run_indices in zip(outcomes, indices, strict=True):
        rows = np.array([run_indices[image] for image in images])
        margins.append([Margins.from_outcomes(seed)[rows] for seed in seeds])

    if over == "pairs":
        first_rows = [indices[0][image] for image in images]
        pairs = outcomes[0][0].truth[first_rows]
        _, group_ids = np.unique(pairs, return_inverse=True)
    else:
        group_ids = np.arange(len(images))
    has_auc = not any(np.isnan(seeds[0].compute_auc()) for seeds in margins)
    metric: MetricName = "auc" if has_auc else "accuracy"
    draws = bootstrap_metric(margins, group_ids, samples, metric)
    estimates = [float(np.mean([compute_metric(seed, metric) for seed in seeds])) for seeds in margins]

    def create_interval(index: int, estimate: float, run_draws: np.ndarray) -> RunInterval:
        interval = compute_interval(estimate, run_draws, metric)
        return {"run": str(directories[index]), "seeds": len(groups[index]), **interval}

    intervals = [create_interval(index, estimate, draws[:, index]) for index, estimate in enumerate(estimates)]
    result = Comparison(split=split, world=world, over=over, samples=samples, metric=metric, runs=intervals)
    if len(groups) == 2:
        result["difference"] = compute_interval(estimates[1] - estimates[0], draws[:, 1] - draws[:, 0], metric)
    elif len(groups) > 2:
        result["differences"] = [
            create_interval(index, estimates[index] - estimates[0], draws[:, index] - draws[:, 0])
            for index in range(1, len(groups))
        ]
    if shared := _describe_shared_images(images, indices, margins):
        result["shared"] = shared
    return result
