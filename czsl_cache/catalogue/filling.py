"""Choosing the values and the confidences of a table's blank cells."""

from typing import NamedTuple, TypedDict

import numpy as np

from ..data.editing.edits import ColumnEdit
from ..data.readers.marks import UNCALIBRATED_TITLE, format_confidence_title
from ..data.schema import UNKNOWN
from ..data.sheet import create_column_edit
from ..data.splits.groups import compute_product_ids, group_rows
from ..tagging.precision import find_threshold
from ..tagging.selection import compute_cell_confidences
from .products import average_by_id, find_product_labels
from .scores import ColumnScores, SheetScores

_DECIMALS = 3
_NOVEL_WEIGHT = 1e-6
"""A photo that is unlike the training images decides only if its product has no other."""


class ColumnFill(TypedDict):
    """The numbers of a label column's cells."""

    name: str
    labelled: int
    """Not blank in the table."""
    filled: int
    from_product: int
    """Of the filled ones, those that have the label of another photo of their product."""
    doubtful: int
    """Left blank by the target precision."""
    without_image: int
    """Left blank because the row has no readable image."""
    calibrated: bool
    threshold: float | None
    """The lowest confidence that meets the target precision. It is None without a target, or if none does."""


class _Photos(NamedTuple):
    """Each readable image that a line names. A line may have several, and an image may be on several lines."""

    lines: np.ndarray
    rows: np.ndarray
    """Among the scored rows."""


class _Answers(NamedTuple):
    """An entry for each of some `_Photos`."""

    cells: list[str]
    confidences: np.ndarray
    is_kept: np.ndarray
    is_from_product: np.ndarray


def _list_photos(scores: SheetScores) -> _Photos:
    lines, sheet_rows = scores.sheet.list_line_rows()
    rows = np.full(len(scores.sheet.dataset), UNKNOWN)
    rows[scores.rows] = np.arange(len(scores.rows))
    is_scored = rows[sheet_rows] != UNKNOWN
    return _Photos(lines[is_scored], rows[sheet_rows[is_scored]])


def _find_blank_photos(scores: SheetScores, column: ColumnScores, photos: _Photos) -> dict[int, int]:
    """Return, for each line whose cell is to be filled, the index of one of its `photos`."""
    sheet = scores.sheet
    is_blank = sheet.create_blank_test(column.labels.name)
    indices: dict[int, int] = {}
    for index, line in enumerate(photos.lines.tolist()):
        line = sheet.get_product_line(line) if sheet.is_shopify_export else line
        if is_blank(line):
            indices.setdefault(line, index)
    return indices


class _ColumnFiller:
    def __init__(self, scores: SheetScores, column: ColumnScores, target_precision: float | None) -> None:
        self._scores = scores
        self._column = column
        self._target_precision = target_precision
        bounds = scores.model.get_cell_bounds(column.model_index)
        self.threshold = 0.0 if target_precision is None else find_threshold(bounds, target_precision)

    def compute_answers(self, photos: _Photos, indices: np.ndarray, product_ids: np.ndarray) -> _Answers:
        """Return the answers of the `photos` with these `indices`, from the mean probabilities of their products."""
        scores = self._scores
        column = self._column
        products = find_product_labels(column.labels, product_ids)
        shared_ids = np.where(products.shares_answer, product_ids + 1, 0)
        _, unit_ids = np.unique(group_rows(photos.lines, shared_ids[photos.rows]), return_inverse=True)

        is_novel = scores.is_novel[photos.rows]
        means = average_by_id(column.probabilities[photos.rows], unit_ids, np.where(is_novel, _NOVEL_WEIGHT, 1.0))
        probabilities = means[unit_ids[indices]]
        tags = scores.select_tags(column, probabilities)
        cells = scores.format_tags(column, tags)
        is_multi_label = scores.model.columns[column.model_index].is_multi_label
        confidences = compute_cell_confidences(probabilities, tags, is_multi_label)
        is_familiar = np.bincount(unit_ids, ~is_novel)[unit_ids[indices]] > 0
        confidences[~is_familiar] = 0
        is_kept = confidences >= self.threshold
        if self._target_precision is not None:
            is_kept &= is_familiar

        rows = photos.rows[indices]
        source_rows = np.where(column.labels.is_known[rows], rows, products.source_rows[rows])
        is_from_product = source_rows != UNKNOWN
        is_product_precise = products.min_agreement >= (self._target_precision or 0)
        separator = scores.sheet.get_separators(column.index)[0]
        for index in np.flatnonzero(is_from_product).tolist():
            labels = column.labels.get_labels(source_rows[index])
            is_confirmed = cells[index] == separator.join(labels)
            cells[index] = separator.join(labels)
            confidences[index] = max(products.agreement, confidences[index] if is_confirmed else 0)
            is_kept[index] = is_product_precise or (is_confirmed and is_kept[index])
        return _Answers(cells, confidences, is_kept, is_from_product)


def fill_columns(scores: SheetScores, target_precision: float | None) -> tuple[list[ColumnEdit], list[ColumnFill]]:
    """Return the edits that fill the blank cells, and their numbers for each column."""
    sheet = scores.sheet
    table = sheet.table
    photos = _list_photos(scores)
    product_ids = compute_product_ids(scores.cached.dataset)
    uncalibrated_names = scores.model.list_uncalibrated_names()

    edits = []
    summaries = []
    notes: dict[int, list[str]] = {}
    # A column that the table lacks is appended after the confidence of the table's last one.
    for column in sorted(scores.columns, key=lambda column: not table.has_columns([column.labels.name])):
        name = column.labels.name
        blank_photos = _find_blank_photos(scores, column, photos)
        filler = _ColumnFiller(scores, column, target_precision)
        answers = filler.compute_answers(photos, np.array(list(blank_photos.values()), int), product_ids)
        kept_lines = {line: index for index, line in enumerate(blank_photos) if answers.is_kept[index]}

        cells = {line: answers.cells[index] for line, index in kept_lines.items()}
        rounded = answers.confidences.round(_DECIMALS).tolist()
        confidences = {line: rounded[index] for line, index in kept_lines.items()}
        edits.append(create_column_edit(table, name, cells, separator=sheet.get_separators(column.index)[0]))
        edits.append(create_column_edit(table, format_confidence_title(name), confidences, after=name))

        is_calibrated = scores.model.columns[column.model_index].name not in uncalibrated_names
        for line in () if is_calibrated else kept_lines:
            notes.setdefault(line, []).append(name)
        blank_lines = set(filter(sheet.create_blank_test(name), table.lines))
        summaries.append(
            ColumnFill(
                name=name,
                labelled=len(table.lines) - len(blank_lines),
                filled=len(cells),
                from_product=int(np.sum(answers.is_kept & answers.is_from_product)),
                doubtful=len(blank_photos) - len(cells),
                without_image=len(blank_lines.difference(blank_photos, photos.lines.tolist())),
                calibrated=is_calibrated,
                threshold=filler.threshold if target_precision and filler.threshold <= 1 else None,
            )
        )
    if notes:
        edits.append(create_column_edit(table, UNCALIBRATED_TITLE, {line: ", ".join(notes[line]) for line in notes}))
    return edits, summaries
