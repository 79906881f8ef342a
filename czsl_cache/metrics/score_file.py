"""The metrics of any method's score matrix."""

from pathlib import Path

import numpy as np

from ..data.schema import PairEncoding
from ..errors import UserError
from ..storage.arrays import read_arrays
from .outcomes import OutcomeCollector, collect_outcomes
from .protocol import Metrics, compute_metrics

ARRAYS = ("scores", "pairs", "truth", "seen", "candidate")


def score_arrays(
    scores: np.ndarray, pairs: np.ndarray, truth: np.ndarray, seen: np.ndarray, candidate: np.ndarray, topk: int = 1
) -> Metrics:
    """Return the metrics of `scores` [images, columns]. Raise `UserError` if an array is invalid.

    `pairs` has each column's attribute and object index, `truth` has each image's column, and `seen` and `candidate`
    are masks over the columns.
    """
    if scores.ndim != 2 or not scores.size or scores.dtype.kind not in "fiu":
        raise UserError(f"'scores' must be numbers of shape [images, pairs], not {scores.dtype} {scores.shape}.")
    image_count, column_count = scores.shape
    _check_integer_array("pairs", pairs, (column_count, 2), limit=2**31)
    _check_integer_array("truth", truth, (image_count,), limit=column_count)
    _check_integer_array("seen", seen, (column_count,), limit=2)
    _check_integer_array("candidate", candidate, (column_count,), limit=2)

    attrs, objs = pairs.astype(np.int64).T
    encoding = PairEncoding(int(objs.max()) + 1)
    encoded_pairs = encoding.encode(attrs, objs)
    if len(np.unique(encoded_pairs)) < column_count:
        raise UserError("'pairs' lists a pair twice.")

    collector = OutcomeCollector(encoded_pairs, seen.astype(bool), candidate.astype(bool), topk)
    outcomes = collect_outcomes([scores], collector, encoded_pairs[truth])
    return compute_metrics(outcomes, encoding)


def _check_integer_array(name: str, array: np.ndarray, shape: tuple[int, ...], limit: int) -> None:
    if array.shape != shape or array.dtype.kind not in "biu" or array.min() < 0 or array.max() >= limit:
        raise UserError(f"'{name}' must have the shape {shape} and contain integers from 0 to {limit - 1}.")


def score_file(path: Path, topk: int = 1) -> Metrics:
    arrays = read_arrays(path, ARRAYS)
    try:
        return score_arrays(**{name: arrays[name] for name in ARRAYS}, topk=topk)
    except UserError as error:
        raise UserError(f"{path}: {error}") from error
