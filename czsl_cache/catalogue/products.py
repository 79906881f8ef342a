"""One answer for all the photos of a product, in the columns whose labels show that its photos agree."""

from typing import NamedTuple

import numpy as np

from ..data.columns import Column
from ..data.schema import UNKNOWN
from ..tagging.precision import compute_lower_bound

MIN_AGREEMENT = 0.75
"""In a column whose labels agree less often within a product, as colours may, each photo gets its own answer."""
_PRIOR_COUNT = 3
"""The number of agreeing products that is assumed, so that one disagreement does not decide."""


class ProductLabels(NamedTuple):
    """What the labelled photos of each product say about its other photos, in one column."""

    shares_answer: np.ndarray
    """For each row, whether its product has one answer."""
    source_rows: np.ndarray
    """For each row, a labelled row that gives that answer, or UNKNOWN."""
    agreement: float
    """The estimated probability that two photos of a product have the same label."""
    min_agreement: float
    """Its lower confidence bound."""


def find_product_labels(column: Column, product_ids: np.ndarray) -> ProductLabels:
    product_count = product_ids.max() + 1
    rows = np.flatnonzero(column.is_known)
    cells, counts = np.unique(np.column_stack([product_ids[rows], column.targets[rows]]), axis=0, return_counts=True)
    sizes = np.bincount(product_ids[rows], minlength=product_count)
    pair_counts = sizes * (sizes - 1)
    equal_counts = np.bincount(cells[:, 0], counts * (counts - 1), minlength=product_count)

    agreements = equal_counts[sizes > 1] / pair_counts[sizes > 1]
    is_product_column = (agreements.sum() + _PRIOR_COUNT) / (len(agreements) + _PRIOR_COUNT) >= MIN_AGREEMENT
    shares_answer = is_product_column & (equal_counts == pair_counts)

    source_rows = np.full(product_count, UNKNOWN)
    source_rows[product_ids[rows]] = rows
    source_rows[~shares_answer] = UNKNOWN
    agreement, min_agreement = _estimate_agreement(agreements, sizes[sizes > 1])
    return ProductLabels(shares_answer[product_ids], source_rows[product_ids], agreement, min_agreement)


def _estimate_agreement(agreements: np.ndarray, sizes: np.ndarray) -> tuple[float, float]:
    """Return the mean over photos, since products with many have the most blank cells, and its lower bound."""
    if not len(sizes):
        return 0.5, 0.0
    share = float(np.average(agreements, weights=sizes))
    effective_count = float(sizes.sum() ** 2 / np.square(sizes).sum())
    return (share * effective_count + 1) / (effective_count + 2), compute_lower_bound(share, effective_count)


def average_by_id(probabilities: np.ndarray, ids: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return [largest id + 1, values]: the weighted mean of the rows of each id, all of which occur."""
    from scipy.sparse import csr_array

    shares = weights / np.bincount(ids, weights)[ids]
    return np.asarray(csr_array((shares, (ids, np.arange(len(ids))))) @ probabilities)
