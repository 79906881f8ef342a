"""Label columns: the values that each row has in the object column and in each attribute column."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np

from ..text import normalize_label
from .schema import UNKNOWN, ColumnSchema, PairEncoding, index_labels


@dataclass(frozen=True, eq=False)
class Column(ColumnSchema):
    targets: np.ndarray
    """int32 [rows, most values in a cell]: indices into `values`, padded on the right with UNKNOWN."""

    @classmethod
    def from_cells(cls, name: str, cells: Sequence[tuple[str, ...]]) -> "Column":
        """Return the column of `cells`, each the distinct labels of a row. An empty cell is unknown."""
        values, indices = index_labels(list(chain.from_iterable(cells)))
        lengths = np.fromiter(map(len, cells), int, len(cells))
        targets = np.full((len(cells), lengths.max(initial=1)), UNKNOWN, np.int32)
        targets[np.arange(targets.shape[1]) < lengths[:, None]] = indices
        return cls(name, values, targets.shape[1] > 1, _sort_targets(targets))

    @classmethod
    def from_labels(cls, name: str, labels: Sequence[str]) -> "Column":
        """Return the column in which each row has exactly one of `labels`."""
        values, indices = index_labels(labels)
        return cls.from_indices(name, values, indices)

    @classmethod
    def from_indices(cls, name: str, values: list[str], indices: np.ndarray) -> "Column":
        """Return the single-label column whose rows have these `indices` into `values`."""
        return cls(name, values, False, indices.astype(np.int32)[:, None])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Column) and self.schema == other.schema and np.array_equal(self.targets, other.targets)

    @property
    def schema(self) -> ColumnSchema:
        return ColumnSchema(self.name, self.values, self.is_multi_label)

    @property
    def is_known(self) -> np.ndarray:
        """A mask of the rows whose cell is not blank."""
        return np.asarray(self.targets[:, 0] != UNKNOWN)

    @property
    def single_targets(self) -> np.ndarray:
        """The value index of each row that has exactly one value, and UNKNOWN for the others."""
        return np.where((self.targets[:, 1:] == UNKNOWN).all(axis=1), self.targets[:, 0], UNKNOWN)

    def get_labels(self, row: int) -> list[str]:
        return [self.values[index] for index in self.targets[row] if index != UNKNOWN]

    def count_values(self, rows: np.ndarray | slice = slice(None)) -> np.ndarray:
        """Return the number of `rows` that have each value."""
        targets = self.targets[rows]
        return np.bincount(targets[targets != UNKNOWN], minlength=len(self.values))

    def select_rows(self, rows: np.ndarray) -> "Column":
        return replace(self, targets=self.targets[rows])

    def respell_values(self, values: Sequence[str]) -> list[str]:
        """Return `values`, each in the column's own spelling if it has one."""
        spellings = {normalize_label(value): value for value in self.values}
        return [spellings.get(normalize_label(value), value) for value in values]

    def add_values(self, values: Sequence[str]) -> "Column":
        """Return the column with `values` among its own, which keep their spellings."""
        known_keys = set(map(normalize_label, self.values))
        new_values = [value for value in values if normalize_label(value) not in known_keys]
        all_values, _ = index_labels([*self.values, *new_values])
        return self.map_to_schema(replace(self.schema, values=all_values))

    def map_to_schema(self, schema: ColumnSchema) -> "Column":
        """Return the column with the values of `schema`, matched by normalized name. Other values are removed."""
        indices = {normalize_label(value): index for index, value in enumerate(schema.values)}
        mapping = np.array(
            [*(indices.get(normalize_label(value), UNKNOWN) for value in self.values), UNKNOWN], np.int32
        )
        return Column(schema.name, schema.values, schema.is_multi_label, _sort_targets(mapping[self.targets]))


def _sort_targets(targets: np.ndarray) -> np.ndarray:
    """Sort each row with UNKNOWN last, so that the order of the values in a cell has no effect."""
    return np.sort(targets.view(np.uint32), axis=1).view(np.int32)


def encode_row_pairs(obj_column: Column, attr_column: Column) -> np.ndarray:
    """Return each row's pair, or UNKNOWN unless the row has exactly one value in both columns."""
    attrs = attr_column.single_targets.astype(np.int64)
    objs = obj_column.single_targets
    pairs = PairEncoding(len(obj_column.values)).encode(attrs, objs)
    return np.where((attrs == UNKNOWN) | (objs == UNKNOWN), UNKNOWN, pairs)
