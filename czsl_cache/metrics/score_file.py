"""Any method's score matrix: its metrics, and what tables, comparisons and reports need of it."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from ..data.schema import LabelSchema, PairEncoding, check_word_counts
from ..errors import UserError
from ..storage.arrays import read_arrays
from .names import SCORED_SPLITS, WORLDS
from .outcomes import OutcomeCollector, Outcomes, collect_outcomes
from .protocol import Metrics, compute_metrics

ARRAYS = ("scores", "pairs", "truth", "seen", "candidate")


def score_arrays(
    scores: np.ndarray, pairs: np.ndarray, truth: np.ndarray, seen: np.ndarray, candidate: np.ndarray, topk: int = 1
) -> Metrics:
    """Return the metrics of `scores` [images, columns]. Raise `UserError` if an array is invalid.

    `pairs` has each column's attribute and object index, `truth` has each image's column, and `seen` and `candidate`
    are masks over the columns.
    """
    return compute_metrics(*_reduce_scores(scores, pairs, truth, seen, candidate, topk))


def _reduce_scores(
    scores: np.ndarray, pairs: np.ndarray, truth: np.ndarray, seen: np.ndarray, candidate: np.ndarray, topk: int
) -> tuple[Outcomes, PairEncoding]:
    if scores.ndim != 2 or not scores.size or scores.dtype.kind not in "fiu":
        raise UserError(f"'scores' must be numbers of shape [images, pairs], not {scores.dtype} {scores.shape}.")
    image_count, column_count = scores.shape
    if scores.shape[::-1] == (truth.size, seen.size) != scores.shape:
        raise UserError(f"'scores' must have the shape [images, pairs], and {scores.shape} is its transpose.")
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
    return collect_outcomes([scores], collector, encoded_pairs[truth.astype(np.int64)]), encoding


def _check_integer_array(name: str, array: np.ndarray, shape: tuple[int, ...], limit: int) -> None:
    if array.shape != shape or array.dtype.kind not in "biu" or array.min() < 0 or array.max() >= limit:
        raise UserError(f"'{name}' must have the shape {shape} and contain integers from 0 to {limit - 1}.")


@contextmanager
def _name_file_in_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"{path}: {error}") from error


def score_file(path: Path, topk: int = 1) -> Metrics:
    arrays = read_arrays(path, ARRAYS)
    with _name_file_in_errors(path):
        return score_arrays(**{name: arrays[name] for name in ARRAYS}, topk=topk)


@dataclass(frozen=True)
class ScoreFile:
    """The outcomes of a score file, with its optional arrays."""

    path: Path
    outcomes: Outcomes
    schema: LabelSchema
    """Without the arrays `attrs` and `objs`, the words' names are their indices."""
    has_words: bool
    images: list[str] | None
    name: str | None
    split: str | None
    worlds: tuple[str, ...]
    """Both, if the closed world has every pair."""

    @classmethod
    def read(cls, path: Path, topk: int = 1) -> Self:
        arrays = read_arrays(path, ARRAYS)
        with _name_file_in_errors(path):
            outcomes, _ = _reduce_scores(**{name: arrays[name] for name in ARRAYS}, topk=topk)
            attr_count, obj_count = (arrays["pairs"].astype(np.int64).max(0) + 1).tolist()
            check_word_counts(attr_count, obj_count, "'pairs'")
            attrs = _read_texts(arrays, "attrs", attr_count)
            objs = _read_texts(arrays, "objs", obj_count)
            images = _read_texts(arrays, "images", len(outcomes.truth))
            if images and len(arrays["images"]) != len(images):
                raise UserError(f"'images' must have {len(images)} names: one for each row of 'scores'.")
            world = _read_choice(arrays, "world", WORLDS)
            return cls(
                path,
                outcomes,
                LabelSchema(attrs or list(map(str, range(attr_count))), objs or list(map(str, range(obj_count)))),
                has_words=bool(attrs and objs),
                images=images,
                name=_read_choice(arrays, "name"),
                split=_read_choice(arrays, "split", SCORED_SPLITS),
                worlds=(world,) if world else _infer_worlds(arrays, attr_count * obj_count),
            )


def _read_texts(arrays: Mapping[str, np.ndarray], name: str, count: int) -> list[str] | None:
    """Return the first `count` entries of an optional array."""
    if name not in arrays:
        return None
    if arrays[name].dtype.kind != "U" or arrays[name].ndim != 1 or len(arrays[name]) < count:
        raise UserError(f"'{name}' must be a list of at least {count} texts.")
    return list(arrays[name][:count].tolist())


def _read_choice(arrays: Mapping[str, np.ndarray], name: str, choices: Sequence[str] = ()) -> str | None:
    """Return the text of an optional array, which must be among any `choices`."""
    if name not in arrays:
        return None
    if arrays[name].dtype.kind != "U" or arrays[name].size != 1:
        raise UserError(f"'{name}' must be one text.")
    text = str(arrays[name].item()).strip()
    if choices and text.lower() not in choices:
        raise UserError(f"'{name}' must be {' or '.join(choices)}; got '{text}'.")
    return text.lower() if choices else text


def _infer_worlds(arrays: Mapping[str, np.ndarray], pair_count: int) -> tuple[str, ...]:
    """The open world has a column for every pair. In the closed world, every unseen candidate has images."""
    candidate = arrays["candidate"].astype(bool)
    if len(candidate) < pair_count:
        return ("closed",)
    is_listed = arrays["seen"].astype(bool)
    is_listed[arrays["truth"].astype(np.int64)] = True
    if (candidate & ~is_listed).any():
        return ("open",)
    return WORLDS if candidate.all() else ("closed",)
