"""The label schema: the attribute and object names, and the integer that encodes a pair of them."""

import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..errors import UserError
from ..text import normalize_label

UNKNOWN = -1
"""The index of a missing value, and the pair of a row that has no single attribute and object."""
OBJ_COLUMN = 0
ATTR_COLUMN = 1
"""The indices of the two label columns that form the pairs. Runs store the columns in this order."""
EMPTY_ATTRIBUTE = ""
"""The only attribute of a data set without pairs. Each of its objects then stands for a pair."""
OPEN_WORLD_LIMIT = 50_000
"""With more pairs than this, training does not score the open world."""
MAX_WORDS = 10_000
"""Attributes, and likewise objects."""
MAX_PAIRS = 20_000_000
"""Attributes × objects. Heads and the open world hold a few numbers for each pair."""


def format_prompt_label(label: str) -> str:
    """Return a label as it is written in a prompt: `Faux.Fur` is `faux fur`."""
    return " ".join(label.replace(".", " ").replace("_", " ").lower().split()) or label


def index_labels(labels: Sequence[str]) -> tuple[list[str], np.ndarray]:
    """Return the distinct labels, each in its most frequent spelling, and the index of every label among them."""
    counts = Counter(labels)
    spellings: dict[str, str] = {}
    for label in sorted(counts, key=lambda label: (-counts[label], label)):
        spellings.setdefault(normalize_label(label), " ".join(unicodedata.normalize("NFC", label).split()))
    key_indices = {key: index for index, key in enumerate(sorted(spellings))}
    indices = {label: key_indices[normalize_label(label)] for label in counts}
    return [spellings[key] for key in key_indices], np.array([indices[label] for label in labels], np.int64)


@dataclass(frozen=True)
class ColumnSchema:
    """The name and the distinct values of a label column."""

    name: str
    values: list[str]
    is_multi_label: bool


@dataclass(frozen=True)
class PairEncoding:
    """The mapping between (attribute index, object index) and a pair's integer, which runs store."""

    obj_count: int

    def encode(self, attrs: np.ndarray, objs: np.ndarray) -> np.ndarray:
        """Return the pairs of broadcastable attribute and object indices."""
        return np.asarray(attrs * self.obj_count + objs)

    def decode(self, pairs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the attribute and object indices of `pairs`."""
        return np.divmod(pairs, self.obj_count)

    def decode_by_column(self, pairs: np.ndarray) -> dict[int, np.ndarray]:
        """Return the value indices of `pairs` under `OBJ_COLUMN` and `ATTR_COLUMN`."""
        attrs, objs = self.decode(pairs)
        return {OBJ_COLUMN: objs, ATTR_COLUMN: attrs}


@dataclass(frozen=True)
class LabelSchema:
    """The attribute and object names of a data set."""

    attrs: list[str]
    objs: list[str]

    @property
    def encoding(self) -> PairEncoding:
        return PairEncoding(len(self.objs))

    @property
    def has_pairs(self) -> bool:
        return self.attrs != [EMPTY_ATTRIBUTE]

    @property
    def size(self) -> int:
        """The number of pairs in the open world."""
        return len(self.attrs) * len(self.objs)

    def names(self, pair: int) -> tuple[str, str]:
        """Return the attribute and the object of `pair`."""
        attr, obj = self.encoding.decode(np.asarray(pair))
        return self.attrs[attr], self.objs[obj]

    def check_limits(self, source: str) -> None:
        check_word_counts(len(self.attrs), len(self.objs), source)


def check_word_counts(attr_count: int, obj_count: int, source: str) -> None:
    """Raise `UserError`, naming `source`, if there are over `MAX_WORDS` words or `MAX_PAIRS` pairs."""
    if max(attr_count, obj_count) > MAX_WORDS or attr_count * obj_count > MAX_PAIRS:
        raise UserError(
            f"{source} has {attr_count:,} attributes and {obj_count:,} objects. The limits are "
            f"{MAX_WORDS:,} of each and {MAX_PAIRS:,} pairs. Check that neither column holds identifiers."
        )


@dataclass(frozen=True)
class Vocabulary(LabelSchema):
    """A label schema with the pairs that are seen in training."""

    seen: np.ndarray
    """The training pairs, sorted."""
    counts: np.ndarray
    """The number of training images of each seen pair. It is 0 for a pair that is only listed."""
    columns: tuple[ColumnSchema, ...] = ()
    """The object column, the first attribute column, then the further ones."""
    unlabelled_columns: tuple[int, ...] = ()
    """The indices of the columns that have no label in train."""

    @property
    def pair_columns(self) -> tuple[int, ...]:
        """The indices of the columns whose values a pair determines."""
        return (OBJ_COLUMN, ATTR_COLUMN) if self.has_pairs else (OBJ_COLUMN,)

    def candidates(self, pairs: np.ndarray | None = None) -> np.ndarray:
        """Return the sorted union of the seen pairs and `pairs`, or all pairs."""
        return np.arange(self.size) if pairs is None else np.union1d(self.seen, pairs)
