"""Bootstrap intervals for AUC, and for the differences between runs on the images that they share."""

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NotRequired, TypedDict

import numpy as np

from ..data.dataset import SPLITS
from ..errors import UserError, format_parameter
from ..metrics.bootstrap import Interval, MetricName, bootstrap_metric, compute_interval, compute_metric
from ..metrics.protocol import Margins
from ..runtime.logging import logger
from ..text import normalize_label
from .column_comparison import ColumnComparison, compare_columns
from .sources import ScoredSources, ScoredSplit, is_catalogue_run, load_sources

_ImageId = tuple[Hashable, Hashable, int]
"""What identifies the image, what identifies its pair, and the number of the copy."""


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
    topk: int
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
    columns: NotRequired[dict[str, ColumnComparison]]
    """For catalogue runs, by label column. Without pairs, `runs` is then empty."""


def _identify_images(sources: Sequence[ScoredSplit], split: str) -> list[Sequence[Hashable]] | None:
    """Return each source's content keys or, with a score file, its names; None if a score file has none."""
    identities: list[Sequence[Hashable]] = []
    are_all_runs = all(scored.run for scored in sources)
    for scored in sources:
        if scored.run and are_all_runs:
            dataset, keys = scored.run.labels
            identities.append(keys[dataset.get_rows(SPLITS.index(split))].tolist())
        elif scored.images is None:
            return None
        else:
            identities.append(scored.images)
    return identities


def _identify_pairs(scored: ScoredSplit, has_words: bool) -> list[Hashable]:
    """Return each image's attribute and object, by name or else by index."""
    attrs, objs = (indices.tolist() for indices in scored.schema.encoding.decode(scored.outcomes.truth))
    if has_words:
        attr_keys = list(map(normalize_label, scored.schema.attrs))
        obj_keys = list(map(normalize_label, scored.schema.objs))
        return [(attr_keys[attr], obj_keys[obj]) for attr, obj in zip(attrs, objs, strict=True)]
    return list(zip(attrs, objs, strict=True))


def _index_labelled_images(sources: Sequence[ScoredSplit], split: str) -> list[dict[_ImageId, int]]:
    """Return each image's index in each source's outcomes. Unnamed images are paired by their order in each pair."""
    has_words = all(scored.file.has_words for scored in sources if scored.file)
    identities = _identify_images(sources, split)
    all_indices = []
    for source_index, scored in enumerate(sources):
        pairs = _identify_pairs(scored, has_words)
        images = identities[source_index] if identities else [None] * len(pairs)
        copy_counts: Counter[Hashable] = Counter()
        indices: dict[_ImageId, int] = {}
        for index, (image, pair) in enumerate(zip(images, pairs, strict=True)):
            copy_counts[image, pair] += 1
            indices[image, pair, copy_counts[image, pair]] = index
        all_indices.append(indices)
    if identities is not None or len(sources) == 1:
        return all_indices
    if any(indices.keys() != all_indices[0].keys() for indices in all_indices):
        raise UserError(
            f"{', '.join(str(scored.path) for scored in sources)} cannot be paired: their {split} images have other "
            "pairs. Name the images and the words in each score file's arrays `images`, `attrs` and `objs`."
        )
    logger.warning(
        "A score file has no array `images`, so images are paired by their order. If the orders differ, the intervals "
        "of the differences are too wide."
    )
    return all_indices


def _list_shared_images(indices: Sequence[dict[_ImageId, int]]) -> list[_ImageId]:
    return [image for image in indices[0] if all(image in other for other in indices)]


def _collect_keys(images: Iterable[_ImageId]) -> set[Hashable]:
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


def compare_runs(paths: Sequence[Path], split: str | None, world: str | None, over: str, samples: int) -> Comparison:
    """Return the intervals of the pairs' metric and, for catalogue runs, those of each column's accuracy."""
    sources = load_sources(paths, split, world, prefers_test=False)
    recipes = [[scored.run for scored in seeds if scored.run] for seeds in sources.seeds]
    is_catalogue = all(recipes) and any(is_catalogue_run(seeds[0]) for seeds in recipes)
    columns = compare_columns(paths, recipes, sources.split, samples) if is_catalogue else {}
    if not columns:
        return _compare_pairs(paths, sources, over, samples)

    with suppress(UserError):  # The runs may share labelled cells, but no image with the same pair.
        return _compare_pairs(paths, sources, over, samples) | {"columns": columns}
    split, world, topk, _ = sources
    return Comparison(
        split=split, world=world, topk=topk, over=over, samples=samples, metric="accuracy", runs=[], columns=columns
    )


def _compare_pairs(paths: Sequence[Path], sources: ScoredSources, over: str, samples: int) -> Comparison:
    """Return the interval of each path's mean AUC over its seeds, and of its difference from the first's.

    Only the images that every run scored with the same pair count. Where AUC is undefined, as under the `random`
    split policy, the accuracy of the top pair replaces it.
    """
    split, world, topk, groups = sources
    outcomes = [[scored.outcomes for scored in seeds] for seeds in groups]
    indices = _index_labelled_images([seeds[0] for seeds in groups], split)  # A recipe's seeds share their labels.
    images = _list_shared_images(indices)
    if not images:
        raise UserError(
            f"{', '.join(map(str, paths))} cannot be paired: they share no {split} image with the same pair. "
            + (
                "A score file's `images` must have the names that the data set's labels use."
                if any(seeds[0].file for seeds in groups)
                else f"Evaluate each on the same new images instead, with {format_parameter('data')}."
            )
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
        return {"run": str(paths[index]), "seeds": len(groups[index]), **interval}

    intervals = [create_interval(index, estimate, draws[:, index]) for index, estimate in enumerate(estimates)]
    result = Comparison(split=split, world=world, topk=topk, over=over, samples=samples, metric=metric, runs=intervals)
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
