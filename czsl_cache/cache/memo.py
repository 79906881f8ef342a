"""Tensors that are computed from a store's contents, and kept beside its features."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from torch import Tensor

from ..errors import DamagedFileError, RunError, UserError
from ..storage.tensors import read_tensors, write_tensors

MAX_BYTES = 200 << 20
"""Of one result. A larger one is computed each time."""
Tensors = dict[str, Tensor]


def load_or_compute(path: Path | None, compute: Callable[[], Tensors], max_bytes: float = MAX_BYTES) -> Tensors:
    """Return the tensors stored at `path`, or compute and store them.

    The file only saves time: a damaged one is replaced, and a directory that cannot be written is no error.
    """
    if path:
        with suppress(DamagedFileError):
            return read_tensors(path)[0]
    tensors = compute()
    if path and sum(tensor.nbytes for tensor in tensors.values()) <= max_bytes:
        with suppress(OSError, RunError, UserError):
            write_tensors(path, tensors)
    return tensors
