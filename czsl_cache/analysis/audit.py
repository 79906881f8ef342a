"""Ranking the cells of a data set by the probability that their label is wrong."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypedDict

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..cache.cached_dataset import CachedDataset
from ..cache.store import Feature
from ..data.columns import Column
from ..data.schema import UNKNOWN
from ..data.sheet import DEFAULT_SEPARATOR, Sheet
from ..data.splits.groups import assign_folds
from ..errors import UserError
from ..runtime.logging import logger, track_progress
from .label_model import MAX_NOISE_RATE, LabelModel
from .probes import compute_probe_scores
from .projection import project_features

FOLD_COUNT = 5
_LOGIT_SCALES = np.geomspace(0.5, 4, 13).tolist()
_NOISE_RATES = np.geomspace(0.002, MAX_NOISE_RATE, 18).tolist()
_MAX_CALIBRATION_LOGITS = 1 << 18
_REMOVAL = 1
_ADDITION = 2
"""Indices into the edits of a multi-label cell: replacement, removal, addition."""


class Suspect(TypedDict):
    """A cell whose label is less probable than `suggestion`. Several values are joined by `DEFAULT_SEPARATOR`."""

    image: str
    column: str
    label: str
    suggestion: str
    score: float
    """The estimated probability that `label` is wrong."""
    row: int | None
    """The number, in a spreadsheet, of the table's row that holds the label; None without a table."""
    id: str
    """The image as the table names it."""


class CellScores(NamedTuple):
    """For each cell, the log-odds that it is wrong, and the single edit that makes it most probable."""

    log_odds: Tensor
    gain: Tensor
    """The log-probability of the edited cell minus that of the cell."""
    removed: Tensor
    """A value index, or UNKNOWN if the edit removes no value. Likewise `added`."""
    added: Tensor


@dataclass(frozen=True)
class ColumnAudit:
    """A column's suspects, by descending `log_odds`. The arrays are those of `CellScores`."""

    column: Column
    rows: np.ndarray
    log_odds: np.ndarray
    removed: np.ndarray
    added: np.ndarray

    def describe_suspect(self, index: int, sheet: Sheet, sheet_rows: np.ndarray) -> Suspect:
        """`sheet_rows` has the index in the sheet's data set of each audited row."""
        row = self.rows[index]
        sheet_row = int(sheet_rows[row])
        column_index = [column.name for column in sheet.dataset.columns].index(self.column.name)
        values = self.column.values
        edited = {*self.column.targets[row].tolist(), int(self.added[index])} - {int(self.removed[index]), UNKNOWN}
        probability = float(_compute_sigmoid(self.log_odds[index]))
        return Suspect(
            image=sheet.dataset.images[sheet_row],
            column=self.column.name,
            label=DEFAULT_SEPARATOR.join(self.column.get_labels(row)),
            suggestion=DEFAULT_SEPARATOR.join(values[value] for value in sorted(edited)),
            score=round(probability, 6),
            row=sheet.get_row_number(sheet.find_label_line(sheet_row, column_index)),
            id=sheet.get_id(sheet_row),
        )


def _compute_sigmoid(log_odds: np.ndarray) -> np.ndarray:
    return (1 + np.tanh(log_odds.astype(np.float64) / 2)) / 2  # It cannot overflow.


def score_cells(logits: Tensor, is_label: Tensor, is_multi_label: bool, noise_rate: float) -> CellScores:
    """Apply Bayes' rule to the logits [cells, values] of the true values.

    A cell is wrong with the prior probability `noise_rate`: one value was replaced by a uniformly random one or, in a
    multi-label column, added or omitted.
    """
    log_share = -math.log(logits.shape[1] - 1)
    log_counts = is_label.sum(1).log()
    removals = (-logits).masked_fill(~is_label, -torch.inf)
    additions = logits.masked_fill(is_label, -torch.inf)
    removal_gain, removed = removals.max(1)
    addition_gain, added = additions.max(1)

    spurious = removals.logsumexp(1) + log_share
    missing = additions.logsumexp(1)
    log_ratio = spurious + missing - log_counts
    gain = removal_gain + addition_gain
    if is_multi_label:
        cannot_remove = torch.where(log_counts > 0, 0.0, -torch.inf)  # A cell without a value would be unknown.
        causes = [log_ratio, spurious + cannot_remove, missing - F.softplus(log_counts)]
        log_ratio = torch.stack(causes).logsumexp(0) - math.log(len(causes))
        gain, edit = torch.stack([gain, removal_gain + cannot_remove, addition_gain]).max(0)
        removed = removed.masked_fill(edit == _ADDITION, UNKNOWN)
        added = added.masked_fill(edit == _REMOVAL, UNKNOWN)
    return CellScores(log_ratio + math.log(noise_rate / (1 - noise_rate)), gain, removed, added)


def _concatenate_blocks(blocks: list[Tensor]) -> np.ndarray:
    return torch.cat(blocks).cpu().numpy()


def _fit_calibration(model: LabelModel) -> tuple[float, float]:
    """Return the factor of the out-of-fold logits and the noise rate under which a sample of the cells is likeliest.

    Weight decay shrinks the logits of a small table, and the rate that is fitted with them is then too low.
    """
    is_multi_label = model.column.is_multi_label
    max_row_count = _MAX_CALIBRATION_LOGITS // len(model.column.values)
    stride = math.ceil(model.column.is_known.sum() / max_row_count)
    blocks = [(logits[::stride].clone(), is_label[::stride].clone()) for _, logits, is_label in model.iterate_logits()]
    logits, is_label = (torch.cat(parts) for parts in zip(*blocks, strict=True))
    rates = logits.new_tensor(_NOISE_RATES)[:, None]

    log_likelihoods = []
    for scale in _LOGIT_SCALES:
        scaled = scale * logits
        if is_multi_label:
            log_correct = F.logsigmoid(torch.where(is_label, scaled, -scaled)).sum(1)
        else:
            log_correct = scaled.log_softmax(1)[is_label]
        log_ratios = score_cells(scaled, is_label, is_multi_label, noise_rate=0.5).log_odds
        log_likelihoods.append((log_correct + (1 - rates).log() + F.softplus(log_ratios + rates.logit())).sum(1))
    scale_index, rate_index = divmod(int(torch.stack(log_likelihoods).argmax()), len(_NOISE_RATES))
    return _LOGIT_SCALES[scale_index], _NOISE_RATES[rate_index]


def _find_suspects(model: LabelModel, min_score: float) -> ColumnAudit:
    row_blocks = []
    score_blocks = []
    scale, noise_rate = _fit_calibration(model)
    for block_rows, logits, is_label in model.iterate_logits():
        row_blocks.append(block_rows)
        score_blocks.append(score_cells(scale * logits, is_label, model.column.is_multi_label, noise_rate))

    rows = _concatenate_blocks(row_blocks)
    log_odds = _concatenate_blocks([scores.log_odds for scores in score_blocks])
    gain = _concatenate_blocks([scores.gain for scores in score_blocks])
    removed = _concatenate_blocks([scores.removed for scores in score_blocks])
    added = _concatenate_blocks([scores.added for scores in score_blocks])

    order = np.argsort(-log_odds, kind="stable")
    order = order[(gain[order] > 0) & (_compute_sigmoid(log_odds[order]) >= min_score)]
    return ColumnAudit(model.column, rows[order], log_odds[order], removed[order], added[order])


def audit_columns(
    cached: CachedDataset, features: Iterable[Feature], group_ids: np.ndarray, names: Sequence[str], min_score: float
) -> list[ColumnAudit]:
    """Return the suspects of the columns `names`, or of all. Rows with equal `group_ids` are held out together."""
    if not group_ids.any():
        raise UserError("An audit needs at least two images that are neither duplicates nor in the same group.")
    folds = assign_folds(group_ids, cached.keys, FOLD_COUNT)
    all_columns = cached.dataset.columns
    columns = []
    for column in all_columns:
        if names and column.name not in names:
            continue
        if np.count_nonzero(column.count_values()) > 1 and len(np.unique(folds[column.is_known])) > 1:
            columns.append(column)
        else:
            logger.info(f"Skipping the column '{column.name}': it needs two values, and labels in two folds.")

    if not columns:
        return []
    projected = project_features([cached.get_table(feature) for feature in sorted(features)], cached.keys)
    audits = []
    with track_progress("Auditing columns", len(columns)) as advance:
        for column, probe in zip(columns, compute_probe_scores(projected, columns, folds), strict=True):
            others = [other for other in all_columns if other is not column]
            model = LabelModel(column, others, probe, group_ids, folds)
            model.fit_labels()
            audits.append(_find_suspects(model, min_score))
            advance(1)
    return audits


def rank_suspects(
    audits: Sequence[ColumnAudit], sheet: Sheet, sheet_rows: np.ndarray, top: int | None
) -> list[tuple[int, Suspect]]:
    """Return the row and the description of the `top` suspects of all columns, by descending score."""
    cells = [(audit, index) for audit in audits for index in range(len(audit.rows))]
    log_odds = np.concatenate([np.zeros(0), *(audit.log_odds for audit in audits)])
    order = np.argsort(-log_odds, kind="stable")[:top]
    ranked = (cells[index] for index in order.tolist())
    return [(int(audit.rows[index]), audit.describe_suspect(index, sheet, sheet_rows)) for audit, index in ranked]
