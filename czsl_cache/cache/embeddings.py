"""Reading the .npz files of embeddings that `cache import` and `predict` accept."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ..errors import UserError, format_items
from ..storage.arrays import read_arrays


def read_embeddings(path: Path, size: int | None = None) -> tuple[list[str], np.ndarray]:
    """Return the names in the array `image` and the float16 rows of the array `pooled` [N, `size`].

    A value outside float16's range becomes infinite. Pass the rows that are used to `require_finite_rows`.
    """
    arrays = read_arrays(path, ("image", "pooled"))
    names = arrays["image"]
    pooled = arrays["pooled"]
    has_valid_types = names.dtype.kind in "USiu" and pooled.dtype.kind == "f"
    has_row_per_name = pooled.ndim == 2 and names.shape == (len(pooled),)
    if not (has_valid_types and has_row_per_name and size in (None, pooled.shape[1])):
        raise UserError(
            f"{path} needs `image` as N strings and `pooled` as floats [N, {size or 'D'}], not "
            f"{names.dtype} {names.shape} and {pooled.dtype} {pooled.shape}."
        )
    names = np.char.decode(names, errors="replace") if names.dtype.kind == "S" else names.astype(str)
    with np.errstate(over="ignore"):
        return names.tolist(), pooled.astype(np.float16, copy=False)


def require_finite_rows(path: Path, names: Sequence[str], pooled: np.ndarray) -> None:
    """Raise `UserError` with the `names` of the rows of `pooled` that have NaN or infinity."""
    invalid_rows = np.flatnonzero(~np.isfinite(pooled).all(1))
    if len(invalid_rows):
        invalid_names = [names[row] for row in invalid_rows.tolist()]
        raise UserError(f"{path} has NaN, or values past float16's 65,504, for:{format_items(invalid_names)}")
