"""Memos: files of tensors that only save computing them again.

A damaged or outdated memo is replaced, and a directory that cannot be written is no error.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import xxhash
from torch import Tensor

from ..errors import DamagedFileError, RunError, UserError
from ..runtime.logging import logger
from ..storage.documents import compute_short_digest
from ..storage.tensors import read_tensors, write_tensors

MAX_BYTES = 200 << 20

Tensors = dict[str, Tensor]


@dataclass(frozen=True)
class Memo:
    path: Path | None
    """None for a memo that keeps nothing."""
    code_digest: str | None = None
    """The code that computes the tensors. It is stored inside the file, so that other code replaces the file and
    leaves no orphan. It is None for a run's own file, whose content must not change with the code."""
    max_bytes: float = math.inf
    """A larger result is computed each time."""

    @classmethod
    def create(cls, directory: Path | None, key: object, prefix: str = "", max_bytes: float = MAX_BYTES) -> "Memo":
        """Return the memo of the JSON value `key`, which has every input of the result except this package's code."""
        if directory is None:
            return cls(None)
        path = directory / f"{prefix}{compute_short_digest(key)}.safetensors"
        return cls(path, compute_package_digest(), max_bytes)

    def read_tensors(self) -> Tensors | None:
        if self.path is not None:
            with suppress(DamagedFileError):
                tensors, code_digest = read_tensors(self.path)
                if code_digest == self.code_digest:
                    return tensors
        return None

    def write_tensors(self, tensors: Tensors) -> None:
        if self.path is None or sum(tensor.nbytes for tensor in tensors.values()) > self.max_bytes:
            return
        try:
            write_tensors(self.path, tensors, self.code_digest)
        except (OSError, RunError, UserError) as error:
            logger.info(f"A result was not cached, so the next command computes it again: {error}")

    def load_or_compute(self, compute: Callable[[], Tensors]) -> Tensors:
        tensors = self.read_tensors()
        if tensors is None:
            tensors = compute()
            self.write_tensors(tensors)
        return tensors


@cache
def compute_package_digest() -> str:
    digest = xxhash.xxh3_128()
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()
