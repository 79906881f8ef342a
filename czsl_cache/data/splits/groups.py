"""Groups of rows that must be in the same split, and the hashes by which groups and pairs are selected."""

from collections.abc import Iterable, Sequence

import numpy as np
import xxhash

from ...images.signatures import label_components
from ...text import normalize_label
from ..dataset import Dataset
from ..schema import UNKNOWN


def group_rows(*columns: Sequence[str] | np.ndarray) -> np.ndarray:
    """Return each row's group id. Rows that share a non-empty, non-zero value in any column share a group."""
    edges = []
    for column in columns:
        first_rows: dict[object, int] = {}
        values = column.tolist() if isinstance(column, np.ndarray) else column
        targets = [first_rows.setdefault(value, row) if value else row for row, value in enumerate(values)]
        edges.append(np.stack([np.arange(len(targets)), targets]))
    return label_components(len(columns[0]), np.hstack(edges))


def compute_product_ids(dataset: Dataset) -> np.ndarray:
    """Return an id for each row, shared by equal values of the group column."""
    return np.arange(len(dataset)) if dataset.groups is None else group_rows(dataset.groups)


def hash_texts(texts: Iterable[str], seed: int = 0) -> np.ndarray:
    digests = (xxhash.xxh3_64_intdigest(text.encode(errors="surrogatepass"), seed % 2**64) for text in texts)
    return np.fromiter(digests, np.uint64)


def assign_folds(group_ids: np.ndarray, keys: np.ndarray, fold_count: int) -> np.ndarray:
    """Return each row's fold. A group is in one fold, which the content `keys` determine, and not the rows' order."""
    sizes = np.bincount(group_ids)
    hashes = np.zeros(len(sizes), np.uint64)
    np.add.at(hashes, group_ids, hash_texts(keys.astype(str).tolist()))
    group_ranks = np.lexsort((hashes, -sizes)).argsort()
    return group_ranks[group_ids] % fold_count


def hash_pairs(dataset: Dataset, pairs: np.ndarray, seed: int = 0) -> np.ndarray:
    """Hash the pairs' labels, which unlike their indices do not change with the vocabulary."""
    attrs = np.array([normalize_label(attr) for attr in dataset.attrs], object)
    objs = np.array([normalize_label(obj) for obj in dataset.objs], object)
    attr_indices, obj_indices = dataset.encoding.decode(pairs)
    return hash_texts(attrs[attr_indices] + "\n" + objs[obj_indices], seed)


def get_contained_pairs(dataset: Dataset) -> np.ndarray:
    """Return [rows, values in a cell]: the pair of each row's object with each value of its first attribute cell.

    A row with several values teaches all these pairs, so it leaves train with any of them.
    """
    objs = dataset.obj_column.targets
    attrs = dataset.attr_column.targets.astype(np.int64)
    return np.where((objs == UNKNOWN) | (attrs == UNKNOWN), UNKNOWN, dataset.encoding.encode(attrs, objs))


def compute_group_priorities(dataset: Dataset, group_ids: np.ndarray, seed: int) -> np.ndarray:
    """Return a uniform value in [0, 1) for each group, from its value in the group column or else an image's id."""
    ids = dataset.images if dataset.ids is None else dataset.ids
    names = ids if dataset.groups is None else np.where(dataset.groups != "", dataset.groups, ids)
    smallest = np.full(group_ids.max() + 1, np.iinfo(np.uint64).max, np.uint64)
    np.minimum.at(smallest, group_ids, hash_texts(names.tolist(), seed))
    # The high bits of a minimum are biased towards zero in large groups; the low bits are not.
    return (smallest % 2**32) / 2**32
