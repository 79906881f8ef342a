"""Choosing the rows that are most worth labelling: those with the smallest margins."""

from collections.abc import Sequence
from typing import TypedDict

import numpy as np

from ..artifacts.run import Run
from ..data.dataset import TEST, VAL
from ..data.schema import UNKNOWN
from ..data.splits.groups import compute_product_ids, group_rows, hash_texts
from ..tagging.selection import compute_cell_confidences
from .products import find_product_labels
from .scores import ColumnScores, SheetScores

MIN_RANDOM_COUNT = 100
"""Until a table has this many labelled rows that no model chose, a list also has random rows, for val and test."""
_HASH_SEED = 28
"""It differs from the splits' seed, whose hashes would put all these rows in the same split."""


class NextRow(TypedDict):
    image: str
    id: str
    """The image as the table names it."""
    row: int | None
    """The row's number in a spreadsheet, or None without a table."""
    labels: dict[str, str]
    """The cells that have a label, by column."""
    guesses: dict[str, str]
    """The run's answer for each blank cell."""
    chosen: bool
    """True if the run's doubt selected the row, and False if it is a random one."""


def _compute_margins(scores: SheetScores, column: ColumnScores) -> np.ndarray:
    """Return the probability of each row's answer minus that of the next most probable one."""
    probabilities = column.probabilities
    if scores.model.columns[column.model_index].is_multi_label:
        tags = scores.select_tags(column, probabilities)
        return np.abs(2 * compute_cell_confidences(probabilities, tags, is_multi_label=True) - 1)
    if probabilities.shape[1] < 2:
        return np.ones(len(probabilities))
    top_two = np.partition(probabilities, -2, axis=1)[:, -2:]
    return np.asarray(top_two[:, 1] - top_two[:, 0])


def _find_scored_rows(scores: SheetScores, run: Run, unit_ids: np.ndarray) -> np.ndarray:
    """Return a mask of the rows that are related to one of val or test. Choosing one would take it out of there."""
    trained, trained_keys = run.labels
    is_scored = np.isin(scores.cached.keys, trained_keys[np.isin(trained.split, (VAL, TEST))])
    is_scored |= np.isin(scores.cached.dataset.split, (VAL, TEST))
    return np.isin(unit_ids, unit_ids[is_scored])


def _take_distinct(order: np.ndarray, unit_ids: np.ndarray, count: int) -> np.ndarray:
    """Return the first `count` rows of `order` whose unit has no earlier row."""
    _, first_indices = np.unique(unit_ids[order], return_index=True)
    return order[np.sort(first_indices)[:count]]


def _count_random_rows(scores: SheetScores, columns: Sequence[ColumnScores], count: int) -> int:
    """A list is at most half random, unless none of `columns` has a label."""
    is_random = ~scores.cached.dataset.chosen_mask
    label_counts = [int(np.sum(column.labels.is_known & is_random)) for column in columns]
    if not any(label_counts):
        return count
    return min(max(MIN_RANDOM_COUNT - min(label_counts), 0), count // 2)


def choose_rows(scores: SheetScores, run: Run, columns: Sequence[ColumnScores], count: int) -> list[NextRow]:
    """Return at most `count` rows, one of each product: in turn, the blank cell with the least margin of each column.

    A sum over the columns would prefer odd photos, which are doubtful in all of them and teach little.
    """
    dataset = scores.cached.dataset
    keys = scores.cached.keys
    product_ids = compute_product_ids(dataset)
    unit_ids = group_rows(product_ids + 1, keys)

    shuffled = np.argsort(hash_texts(keys.astype(str).tolist(), _HASH_SEED), kind="stable")
    ranks = np.full(len(dataset), np.inf)
    for column in columns:
        is_open = ~column.labels.is_known & (find_product_labels(column.labels, product_ids).source_rows == UNKNOWN)
        rows = shuffled[is_open[shuffled]]
        rows = rows[np.argsort(_compute_margins(scores, column)[rows], kind="stable")]
        ranks[rows] = np.minimum(ranks[rows], np.arange(len(rows)))

    shuffled = shuffled[np.isfinite(ranks[shuffled])]
    is_unchosen = ~np.isin(unit_ids, unit_ids[dataset.chosen_mask])
    random_rows = _take_distinct(shuffled[is_unchosen[shuffled]], unit_ids, _count_random_rows(scores, columns, count))

    is_excluded = _find_scored_rows(scores, run, unit_ids) | np.isin(unit_ids, unit_ids[random_rows])
    remaining = shuffled[~is_excluded[shuffled]]
    by_rank = remaining[np.argsort(ranks[remaining], kind="stable")]
    chosen_rows = _take_distinct(by_rank, unit_ids, count - len(random_rows))
    return _describe_rows(scores, random_rows, is_chosen=False) + _describe_rows(scores, chosen_rows, is_chosen=True)


def _describe_rows(scores: SheetScores, rows: np.ndarray, is_chosen: bool) -> list[NextRow]:
    sheet = scores.sheet
    descriptions = [
        NextRow(
            image=sheet.dataset.images[row],
            id=sheet.get_id(row),
            row=sheet.get_row_number(sheet.lines[row]),
            labels={},
            guesses={},
            chosen=is_chosen,
        )
        for row in scores.rows[rows].tolist()
    ]
    for column in scores.columns:
        name = column.labels.name
        separator = sheet.get_separators(column.index)[0]
        guesses = scores.format_tags(column, scores.select_tags(column, column.probabilities[rows]))
        for description, row, guess in zip(descriptions, rows.tolist(), guesses, strict=True):
            if labels := column.labels.get_labels(row):
                description["labels"][name] = separator.join(labels)
            else:
                description["guesses"][name] = guess
    return descriptions
