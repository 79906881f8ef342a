"""Paired bootstrap intervals for the accuracy of each label column of catalogue runs."""

from collections import Counter
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import NamedTuple, TypedDict

import numpy as np

from ..artifacts.run import Run
from ..data.readers.table import get_title_key
from ..data.schema import UNKNOWN
from ..data.splits.groups import group_rows
from ..metrics.bootstrap import bootstrap_accuracy
from ..metrics.protocol import compute_mean_and_sd
from ..tagging.outcomes import load_cell_outcomes
from ..tagging.precision import SamplingGroups, compute_accuracy_interval
from ..text import normalize_label


class AccuracyEstimate(TypedDict):
    """A percentage with its 95% interval."""

    run: str
    accuracy: float
    low: float
    high: float


class ColumnComparison(TypedDict):
    images: int
    """The number of images that every run scored with the same label in this column."""
    runs: list[AccuracyEstimate]
    differences: list[AccuracyEstimate]
    """Each later run minus the first."""


class _ScoredCells(NamedTuple):
    """The cells of one column that the seeds of a recipe scored."""

    indices: dict[Hashable, int]
    """By the image's content, its labels, and the number of the copy."""
    groups: np.ndarray
    is_correct: np.ndarray
    """[seeds, cells]."""


def _read_scored_cells(seeds: Sequence[Run], split: str) -> dict[str, _ScoredCells]:
    """Return the cells by column name; none if a seed stores no outcome for each image."""
    stored = [seed for run in seeds if (seed := load_cell_outcomes(run, split))]
    if len(stored) < len(seeds):
        return {}
    dataset, keys = seeds[0].labels  # A recipe's seeds share their labels.
    cells = {}
    for column_index, column in enumerate(dataset.columns[: len(stored[0].outcomes)]):
        outcomes = np.stack([seed.outcomes[column_index] for seed in stored])
        is_known = outcomes[0] != UNKNOWN
        rows = stored[0].rows[is_known]
        copy_counts: Counter[Hashable] = Counter()
        indices: dict[Hashable, int] = {}
        for index, row in enumerate(rows.tolist()):
            cell = keys[row], frozenset(map(normalize_label, column.get_labels(row)))
            copy_counts[cell] += 1
            indices[cell, copy_counts[cell]] = index
        groups = np.full(len(rows), "", object) if dataset.groups is None else dataset.groups[rows]
        cells[column.name] = _ScoredCells(indices, groups, outcomes[:, is_known] == 1)
    return cells


def _compare_cells(paths: Sequence[Path], recipes: Sequence[_ScoredCells], samples: int) -> ColumnComparison | None:
    shared = [cell for cell in recipes[0].indices if all(cell in recipe.indices for recipe in recipes)]
    if not shared:
        return None
    indices = [[recipe.indices[cell] for cell in shared] for recipe in recipes]
    outcomes = [recipe.is_correct[:, rows] for recipe, rows in zip(recipes, indices, strict=True)]
    group_ids = group_rows(recipes[0].groups[indices[0]])
    runs = [_estimate_accuracy(path, seeds, group_ids) for path, seeds in zip(paths, outcomes, strict=True)]

    draws = bootstrap_accuracy(outcomes, group_ids, samples)
    lows, highs = np.percentile(draws - draws[:, :1], [2.5, 97.5], axis=0).tolist()
    differences = [
        AccuracyEstimate(run=run["run"], accuracy=run["accuracy"] - runs[0]["accuracy"], low=low, high=high)
        for run, low, high in zip(runs, lows, highs, strict=True)
    ]
    return ColumnComparison(images=len(shared), runs=runs, differences=differences[1:])


def _estimate_accuracy(path: Path, is_correct: np.ndarray, group_ids: np.ndarray) -> AccuracyEstimate:
    """Return the interval that `train` reports. A bootstrap would give none for a column without errors."""
    sampling_groups = SamplingGroups(group_ids, group_ids)
    interval, _ = compute_mean_and_sd(
        [compute_accuracy_interval(seed.astype(int), sampling_groups) for seed in is_correct]
    )
    return AccuracyEstimate(
        run=str(path), accuracy=100 * float(is_correct.mean()), low=interval["low"], high=interval["high"]
    )


def compare_columns(
    paths: Sequence[Path], recipes: Sequence[Sequence[Run]], split: str, samples: int
) -> dict[str, ColumnComparison]:
    """Return the comparison of each column that all `recipes` tag, on the cells that they share."""
    all_cells = [_read_scored_cells(seeds, split) for seeds in recipes]
    cells_by_key = [{get_title_key(name): cells for name, cells in columns.items()} for columns in all_cells]
    comparisons = {}
    for name in all_cells[0]:
        key = get_title_key(name)
        is_shared = all(key in columns for columns in cells_by_key)
        if is_shared and (comparison := _compare_cells(paths, [columns[key] for columns in cells_by_key], samples)):
            comparisons[name] = comparison
    return comparisons
