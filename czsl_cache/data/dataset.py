"""A labelled data set, independent of its file format."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash

from .columns import Column, encode_row_pairs
from .schema import UNKNOWN, LabelSchema, Vocabulary, index_labels

SPLITS = ("train", "val", "test")
TRAIN = 0
VAL = 1
TEST = 2
UNSPLIT = -1


class Row(NamedTuple):
    image: str
    attr: str
    obj: str
    split: int = UNSPLIT


class Finding(NamedTuple):
    """A problem of a data set, and the rows, files or values that have it."""

    kind: str
    message: str
    items: list[str]


@dataclass(frozen=True)
class Dataset(LabelSchema):
    name: str
    source: str
    """The name or path that loads this data set."""
    roots: tuple[Path, ...]
    """The directories to which image names are relative, in the order in which they are tried."""
    images: np.ndarray
    pair: np.ndarray
    """UNKNOWN unless the row has an object and exactly one value in the first attribute column."""
    split: np.ndarray
    listed: dict[int, np.ndarray] = field(default_factory=dict)
    """The pairs that the field's lists give for each split. They count even where they have no image."""
    groups: np.ndarray | None = None
    """Each row's value in the group column, or an empty string. Equal values belong in the same split."""
    group_column: str | None = None
    embedding_digests: np.ndarray | None = None
    """Equal and non-empty for rows whose imported embeddings are identical."""
    published: bool = False
    """Whether this is a benchmark, whose split is used as it is."""
    label_path: Path | None = None
    """The resolved path of the table, of the description, or of the directory in the field's layout."""
    text_encoding: str | None = None
    """The text encoding of the table."""
    named_columns: tuple[Column, ...] = ()
    """The columns of a data set that a `dataset.toml` describes. Read them through `columns`."""
    findings: tuple[Finding, ...] = ()
    """What was omitted when the labels were read."""

    @classmethod
    def from_columns(
        cls,
        name: str,
        source: str,
        roots: tuple[Path, ...],
        images: Sequence[str],
        columns: Sequence[Column],
        split: np.ndarray,
    ) -> "Dataset":
        """Return a data set whose `columns` are the object column and then the attribute columns."""
        for column in columns[1:]:
            LabelSchema(column.values, columns[0].values).check_limits(f"{name}, with the column '{column.name}',")
        attrs = columns[1].values
        objs = columns[0].values
        pair = encode_row_pairs(columns[0], columns[1])
        return cls(attrs, objs, name, source, roots, np.array(images, object), pair, split, named_columns=(*columns,))

    @classmethod
    def from_rows(
        cls, name: str, source: str, roots: tuple[Path, ...], rows: Sequence[Row], listed: Sequence[Row] = ()
    ) -> "Dataset":
        images, attr_labels, obj_labels, splits = zip(*rows, *listed, strict=True)
        attrs, attr = index_labels(attr_labels)
        objs, obj = index_labels(obj_labels)
        (schema := LabelSchema(attrs, objs)).check_limits(name)
        pair = schema.encoding.encode(attr, obj)
        split = np.array(splits, np.int8)
        count = len(rows)
        lists = {s: np.unique(pair[count:][split[count:] == s]) for s in (TRAIN, VAL, TEST) if listed}
        names = np.array(images[:count], object)
        return cls(attrs, objs, name, source, roots, names, pair[:count], split[:count], lists)

    def __len__(self) -> int:
        return len(self.images)

    @cached_property
    def columns(self) -> tuple[Column, ...]:
        """The object column, the first attribute column, then the further attribute columns."""
        if self.named_columns:
            return self.named_columns
        indices = np.where(self.pair == UNKNOWN, UNKNOWN, self.encoding.decode(self.pair)[::-1]).astype(np.int32)
        return tuple(
            Column(schema.name, schema.values, False, targets[:, None])
            for schema, targets in zip(self.pair_columns, indices, strict=True)
        )

    @property
    def has_only_pairs(self) -> bool:
        """Whether `pair` holds all the labels, as it does in format 1."""
        is_single_label = len(self.columns) == 2 and not self.columns[1].is_multi_label
        return is_single_label and UNKNOWN not in self.pair

    def hash_columns(self) -> list[str]:
        """Return a digest of each column's labels, or no digest if `pair` holds them all."""
        return [
            xxhash.xxh3_128_hexdigest(ascii((column.values, column.is_multi_label)).encode() + column.targets.tobytes())
            for column in (() if self.has_only_pairs else self.columns)
        ]

    def get_rows(self, split: int) -> np.ndarray:
        """Return the rows of `split` whose pair is known."""
        return np.flatnonzero((self.split == split) & (self.pair != UNKNOWN))

    def get_all_rows(self, split: int) -> np.ndarray:
        return np.flatnonzero(self.split == split)

    def get_pairs(self, split: int) -> np.ndarray:
        pairs = self.pair[self.get_rows(split)]
        return np.union1d(pairs, self.listed.get(split, pairs))

    def get_candidates(self, split: int, world: str) -> np.ndarray:
        """Return the pairs that may be predicted for `split` in the closed or the open world."""
        return self.vocabulary.candidates(self.get_pairs(split) if world == "closed" else None)

    @cached_property
    def vocabulary(self) -> Vocabulary:
        seen = self.get_pairs(TRAIN)
        counts = np.bincount(np.searchsorted(seen, self.pair[self.get_rows(TRAIN)]), minlength=len(seen))
        return Vocabulary(self.attrs, self.objs, seen, counts, tuple(column.schema for column in self.columns))

    def select_rows(self, rows: np.ndarray) -> "Dataset":
        arrays = {name: getattr(self, name) for name in ("images", "pair", "split", "groups", "embedding_digests")}
        arrays = {name: array[rows] for name, array in arrays.items() if array is not None}
        return replace(self, named_columns=tuple(column.select_rows(rows) for column in self.named_columns), **arrays)

    def with_split(self, split: np.ndarray) -> "Dataset":
        return replace(self, split=split, listed={})

    def with_all_in_train(self) -> "Dataset":
        return self.with_split(np.full_like(self.split, TRAIN))
