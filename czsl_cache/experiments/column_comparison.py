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
from ..tagging.outcomes import load_cell_outcomes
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
    draws = bootstrap_accuracy(outcomes, group_rows(recipes[0].groups[indices[0]]), samples)
    accuracies = np.array([100 * is_correct.mean() for is_correct in outcomes])

    def list_estimates(means: np.ndarray, samples_by_run: np.ndarray) -> list[AccuracyEstimate]:
        lows, highs = np.percentile(samples_by_run, [2.5, 97.5], axis=0).tolist()
        rows = zip(paths, means.tolist(), lows, highs, strict=True)
        return [AccuracyEstimate(run=str(path), accuracy=mean, low=low, high=high) for path, mean, low, high in rows]

    differences = list_estimates(accuracies - accuracies[0], draws - draws[:, :1])[1:]
    return ColumnComparison(images=len(shared), runs=list_estimates(accuracies, draws), differences=differences)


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
