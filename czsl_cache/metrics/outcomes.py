"""The reduction of a score matrix to each image's top seen and top unseen candidates."""

import math
import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..errors import UserError

SEEN = 0
UNSEEN = 1
_CHUNK_SIZE = 1 << 17
_SCORES_PER_THREAD = 1 << 22
_MAX_THREAD_COUNT = 4


@dataclass(frozen=True)
class Outcomes:
    scores: np.ndarray
    """[images, seen or unseen, k], in descending order; −∞ if there are fewer than k candidates."""
    pairs: np.ndarray
    """The pairs with those scores; −1 if there are fewer than k candidates."""
    truth: np.ndarray
    unseen: np.ndarray
    """Whether each image's true pair is unseen."""

    def to_score_form(self, score_form: str) -> "Outcomes":
        """Return the outcomes with exponentiated scores if `score_form` is `probability`."""
        if score_form != "probability":
            return self
        return replace(self, scores=np.where(self.pairs < 0, -np.inf, np.exp(self.scores)))

    @property
    def topk(self) -> int:
        return int(self.scores.shape[2])

    def keep_top(self, k: int) -> "Outcomes":
        return replace(self, scores=self.scores[..., :k], pairs=self.pairs[..., :k])

    def predict_pairs(self, bias: float) -> np.ndarray:
        """Return the top pairs [images, k] with `bias` added to unseen scores. In a tie, the seen pair is first."""
        scores = (self.scores + np.array([[0], [bias]])).reshape(len(self.truth), -1)
        order = np.argsort(-scores, axis=1, kind="stable")[:, : self.scores.shape[2]]
        return np.take_along_axis(self.pairs.reshape(scores.shape), order, axis=1)


class OutcomeCollector:
    """Incrementally reduces blocks of scores, which are NumPy arrays or torch tensors, to `Outcomes`."""

    def __init__(self, pairs: np.ndarray, seen: np.ndarray, allowed: np.ndarray | None = None, k: int = 1) -> None:
        """`seen` and `allowed` are masks over the columns, whose encoded pairs are `pairs`."""
        allowed = np.ones_like(seen) if allowed is None else allowed
        self._pairs = pairs
        self._seen = seen
        self._k = min(k, len(pairs))
        self._masks: Any = np.where([seen & allowed, ~seen & allowed], np.float32(0), np.float32(-np.inf))
        self._scores: list[np.ndarray] = []
        self._columns: list[np.ndarray] = []

    def add(self, block: Any) -> None:
        if not isinstance(block, np.ndarray) and block.device.type != "cpu":
            self._add_device_block(block)
            return
        block = np.asarray(block)
        part_count = min(len(block), math.ceil(block.size / _SCORES_PER_THREAD))
        parts = np.array_split(block, part_count)
        if part_count == 1:
            results = [self._find_top_scores(parts[0])]
        else:
            with ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_THREAD_COUNT)) as pool:
                results = list(pool.map(self._find_top_scores, parts))

        for scores, columns in results:
            self._scores.append(scores)
            self._columns.append(columns)

    def _add_device_block(self, block: Any) -> None:
        """`max` returns the lowest column in a tie, as on the host. `topk` may return any."""
        if isinstance(self._masks, np.ndarray):
            self._masks = block.new_tensor(self._masks)
        masked = block[:, None] + self._masks
        scores = np.empty((len(block), 2, self._k))
        columns = np.empty(scores.shape, np.int64)
        for rank in range(self._k):
            top_scores, top_columns = masked.max(2)
            masked.scatter_(2, top_columns[..., None], -np.inf)
            scores[..., rank] = top_scores.cpu().numpy()
            columns[..., rank] = top_columns.cpu().numpy()
        self._scores.append(scores)
        self._columns.append(columns)

    def _find_top_scores(self, block: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the top scores and their columns, the lowest column in a tie. Chunks fit in the CPU cache."""
        step = max(1, _CHUNK_SIZE // block.shape[1])
        scores = np.empty((2 * len(block), self._k))
        columns = np.empty(scores.shape, np.int64)
        buffer = np.empty((min(step, len(block)), *self._masks.shape), np.result_type(block, self._masks))
        for start in range(0, len(block), step):
            chunk = block[start : start + step, None]
            with np.errstate(invalid="ignore"):
                masked = np.add(chunk, self._masks, out=buffer[: len(chunk)]).reshape(-1, block.shape[1])
            rows = np.arange(len(masked))
            output_rows = slice(2 * start, 2 * start + len(masked))
            for rank in range(self._k):
                top_columns = masked.argmax(1)
                columns[output_rows, rank] = top_columns
                scores[output_rows, rank] = masked[rows, top_columns]
                masked[rows, top_columns] = -np.inf
        return scores.reshape(-1, 2, self._k), columns.reshape(-1, 2, self._k)

    def get_outcomes(self, truth: np.ndarray) -> Outcomes:
        scores = np.concatenate(self._scores).astype(np.float64)
        is_invalid = ~(scores < np.inf).all((1, 2))
        if is_invalid.any():
            raise UserError(f"The scores of image {is_invalid.argmax()} (counted from 0) contain NaN or +∞.")
        pairs = np.where(scores == -np.inf, -1, self._pairs[np.concatenate(self._columns)])
        unseen = ~np.isin(truth, self._pairs[self._seen])
        return Outcomes(scores, pairs, truth, unseen)


def collect_outcomes(blocks: Iterable[Any], collector: OutcomeCollector, truth: np.ndarray) -> Outcomes:
    for block in blocks:
        collector.add(block)
    return collector.get_outcomes(truth)
