"""A labelled data set, independent of its file format: rows of images, and label columns."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import xxhash

from ..images.reader import ImageReader
from .columns import Column, encode_row_pairs
from .schema import ATTR_COLUMN, EMPTY_ATTRIBUTE, OBJ_COLUMN, UNKNOWN, LabelSchema, PairEncoding, Vocabulary

SPLITS = ("train", "val", "test")
TRAIN = 0
VAL = 1
TEST = 2
UNSPLIT = -1

LABELS_FILE = "labels.csv"
DESCRIPTION_FILE = "dataset.toml"
IMPLIED_GROUP_COLUMN = "file name up to its first dot"
"""The `group_column` of UT-Zappos, whose tables have none."""

SplitPolicyName = Literal["compositional", "random"]
SplitOrigin = SplitPolicyName | Literal["given", "published"]


class Finding(NamedTuple):
    """A problem of a data set, and the rows, files or values that have it."""

    kind: str
    message: str
    items: list[str]


@dataclass(frozen=True)
class Dataset:
    """Each array has an entry for each row. The pairs are a view of the first two `columns`."""

    name: str
    source: str
    """The name or path that loads this data set."""
    roots: tuple[Path, ...]
    """The directories to which image names are relative, in the order in which they are tried."""
    images: np.ndarray
    columns: tuple[Column, ...]
    """The object column, the first attribute column, then the further attribute columns."""
    split: np.ndarray
    split_policy: SplitPolicyName = "compositional"
    """How any missing split is made."""
    split_origin: SplitOrigin | None = "given"
    """The policy that generated a part of `split`, if any did. It is None for a run that did not record it."""
    leak_counts: dict[str, int] = field(default_factory=dict)
    """By cause, the number of val and test rows that are excluded from the metrics."""
    ids: np.ndarray | None = None
    """Each row's image as the table names it, where that may differ from `images`."""
    listed: dict[int, np.ndarray] = field(default_factory=dict)
    """The pairs that the field's lists give for each split. They count even where they have no image."""
    groups: np.ndarray | None = None
    """Each row's value in the group column, or an empty string. Equal values belong in the same split."""
    group_column: str | None = None
    embedding_digests: np.ndarray | None = None
    """Equal and non-empty for rows whose imported embeddings are identical."""
    published: bool = False
    """Whether it is in the field's layout, whose split is used as it is."""
    label_path: Path | None = None
    """The resolved path of the table, of the description, or of the directory in the field's layout."""
    has_description_file: bool = False
    """Whether it is read under no preset: from a `dataset.toml`, which the user can edit, or a directory of images."""
    text_encoding: str | None = None
    """The text encoding of the table."""
    findings: tuple[Finding, ...] = ()
    """What was omitted when the labels were read."""
    has_pairs: bool = True
    """False with one column, or if too few rows have one value in both of the first two to learn their pairs."""
    is_chosen: np.ndarray | None = None
    """A mask of the rows that a model chose for labelling. They are no random sample, so they are only trained on."""

    def __len__(self) -> int:
        return len(self.images)

    @property
    def obj_column(self) -> Column:
        return self.columns[OBJ_COLUMN]

    @property
    def attr_column(self) -> Column:
        """The attribute column that forms pairs with the objects. Without pairs, every row has `EMPTY_ATTRIBUTE`."""
        if self.has_pairs:
            return self.columns[ATTR_COLUMN]
        return Column.from_indices("", [EMPTY_ATTRIBUTE], np.zeros(len(self)))

    @property
    def objs(self) -> list[str]:
        return self.obj_column.values

    @property
    def attrs(self) -> list[str]:
        return self.attr_column.values if self.has_pairs else [EMPTY_ATTRIBUTE]

    @property
    def encoding(self) -> PairEncoding:
        return LabelSchema(self.attrs, self.objs).encoding

    @property
    def pair_count(self) -> int:
        """The number of pairs in the open world."""
        return len(self.attrs) * len(self.objs)

    @cached_property
    def pair(self) -> np.ndarray:
        """Each row's pair: UNKNOWN unless it has an object and exactly one value in `attr_column`."""
        return encode_row_pairs(self.obj_column, self.attr_column)

    @property
    def is_labelled(self) -> np.ndarray:
        """A mask of the rows that have a label in any column."""
        return np.asarray(np.any([column.is_known for column in self.columns], axis=0))

    @property
    def has_only_pairs(self) -> bool:
        """Whether `pair` holds all the labels."""
        is_single_label = self.has_pairs and len(self.columns) == 2 and not self.attr_column.is_multi_label
        return is_single_label and UNKNOWN not in self.pair

    @property
    def chosen_mask(self) -> np.ndarray:
        return np.zeros(len(self), bool) if self.is_chosen is None else self.is_chosen

    @property
    def has_implied_groups(self) -> bool:
        return self.group_column == IMPLIED_GROUP_COLUMN

    def is_loaded_by(self, source: str) -> bool:
        """Return whether the name or path `source` stands for the label file of this data set."""
        if source == self.source or self.label_path is None:
            return source == self.source
        path = Path(source).resolve()
        if path.is_dir():
            path = next((path / name for name in (DESCRIPTION_FILE, LABELS_FILE) if (path / name).exists()), path)
        return Path(source).is_absolute() and path == self.label_path

    def create_image_reader(self) -> ImageReader:
        return ImageReader(self.roots)

    def hash_columns(self) -> list[str]:
        """Return a digest of each column's labels, unless `pair` holds them all, and one of any chosen rows."""
        columns = () if self.has_only_pairs else self.columns
        contents = [ascii((c.values, c.is_multi_label)).encode() + c.targets.tobytes() for c in columns]
        if self.chosen_mask.any():
            contents.append(self.chosen_mask.tobytes())
        return list(map(xxhash.xxh3_128_hexdigest, contents))

    def get_rows(self, split: int) -> np.ndarray:
        """Return the rows of `split` whose pair is known."""
        return np.flatnonzero((self.split == split) & (self.pair != UNKNOWN))

    def get_all_rows(self, split: int) -> np.ndarray:
        return np.flatnonzero(self.split == split)

    def get_pairs(self, split: int) -> np.ndarray:
        """Return the sorted pairs of `split`. Without pairs, no object counts as unseen, so they are all objects."""
        if not self.has_pairs:
            return np.arange(self.pair_count)
        pairs = self.pair[self.get_rows(split)]
        return np.union1d(pairs, self.listed.get(split, pairs))

    def get_candidates(self, split: int, world: str) -> np.ndarray:
        """Return the pairs that may be predicted for `split` in the closed or the open world."""
        return self.vocabulary.candidates(self.get_pairs(split) if world == "closed" else None)

    @cached_property
    def vocabulary(self) -> Vocabulary:
        seen = self.get_pairs(TRAIN)
        counts = np.bincount(np.searchsorted(seen, self.pair[self.get_rows(TRAIN)]), minlength=len(seen))
        schemas = tuple(column.schema for column in self.columns)
        is_train = self.split == TRAIN
        unlabelled = tuple(index for index, column in enumerate(self.columns) if not column.is_known[is_train].any())
        return Vocabulary(self.attrs, self.objs, seen, counts, schemas, unlabelled)

    def select_rows(self, rows: np.ndarray) -> "Dataset":
        return replace(
            self,
            images=self.images[rows],
            ids=None if self.ids is None else self.ids[rows],
            columns=tuple(column.select_rows(rows) for column in self.columns),
            split=self.split[rows],
            groups=None if self.groups is None else self.groups[rows],
            embedding_digests=None if self.embedding_digests is None else self.embedding_digests[rows],
            is_chosen=None if self.is_chosen is None else self.is_chosen[rows],
        )

    def with_split(self, split: np.ndarray) -> "Dataset":
        return replace(self, split=split, listed={})

    def with_all_in_train(self) -> "Dataset":
        return self.with_split(np.full_like(self.split, TRAIN))
