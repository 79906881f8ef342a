"""A user's table of the pairs' feasibility, as word vectors or a language model give it."""

import math
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Self

import numpy as np

from ..errors import UserError, format_items
from ..storage.documents import compute_short_digest
from ..storage.tables import write_csv
from ..text import normalize_label
from .readers.formats import read_any_table
from .schema import Vocabulary, format_prompt_label

COLUMNS = ("attr", "obj", "score")


@dataclass(frozen=True)
class FeasibilityTable:
    path: Path
    scores: dict[tuple[str, str], float]
    """By the normalised attribute and object. A higher score is more feasible."""

    @classmethod
    def read(cls, path: Path) -> Self:
        """Raise `UserError` for a score that is no number, or for a pair with two scores."""
        if not path.exists():
            raise UserError(f"`feasibility` must be true, false or a table of scores, and there is no file {path}.")
        table = read_any_table(path, COLUMNS)
        get_key = cache(_get_word_key)
        scores: dict[tuple[str, str], float] = {}
        for line, attr, obj, cell in zip(table.lines, *map(table.get_column, COLUMNS), strict=True):
            if not cell.strip():
                continue
            score = _parse_score(cell)
            if not math.isfinite(score):
                raise UserError(f"{path}, line {line}: the score '{cell}' is not a finite number.")
            if scores.setdefault((get_key(attr), get_key(obj)), score) != score:
                raise UserError(f"{path}, line {line}: '{attr} {obj}' already has another score. Keep one.")
        return cls(path, scores)

    def write(self, path: Path) -> None:
        write_csv(path, [COLUMNS, *((*pair, score) for pair, score in self.scores.items())])

    @cached_property
    def digest(self) -> str:
        return compute_short_digest(sorted(self.scores.items()), 32)

    def get_scores(self, vocabulary: Vocabulary) -> np.ndarray:
        """Return every pair's score, with +∞ for the seen pairs. Raise `UserError` if an unseen pair has none."""
        objs = list(map(_get_word_key, vocabulary.objs))
        attrs = map(_get_word_key, vocabulary.attrs)
        by_word = np.array([[self.scores.get((attr, obj), np.nan) for obj in objs] for attr in attrs])
        scores: np.ndarray = by_word[vocabulary.encoding.decode(vocabulary.candidates())]
        scores[vocabulary.seen] = np.inf
        missing = [" ".join(vocabulary.names(pair)) for pair in np.flatnonzero(np.isnan(scores)).tolist()]
        if missing:
            raise UserError(f"{self.path} needs a score for each unseen pair, and lacks these:{format_items(missing)}")
        return scores


def _get_word_key(word: str) -> str:
    """`Faux.Fur` equals `faux fur`."""
    return normalize_label(format_prompt_label(word))


def _parse_score(cell: str) -> float:
    with suppress(ValueError):
        return float(cell.replace(",", "."))
    return math.nan
