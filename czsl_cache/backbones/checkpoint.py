"""A library's safetensors checkpoint, read one tensor at a time."""

import json
import math
import mmap
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from io import BufferedReader
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor

from ..errors import UserError

_DTYPES = {"F32": "<f4", "F16": "<f2"}
_CHUNK_LENGTH = 1 << 20
_MAX_HEADER_BYTES = 100_000_000


class Checkpoint:
    """Reads floating-point tensors as float32. Raises `ValueError` for a file in another format.

    `safetensors` maps the whole file, so every page that a digest reads would count towards the resident memory.
    """

    def __init__(self, path: Path) -> None:
        self.path = path.resolve()
        with self.path.open("rb") as file:
            self._version = _get_file_version(file)
            if (header_size := int.from_bytes(file.read(8), "little")) > _MAX_HEADER_BYTES:
                raise ValueError(f"{path} is not a safetensors file.")
            self.entries: dict[str, Any] = json.loads(file.read(header_size))
        self.entries.pop("__metadata__", None)
        self._data_offset = 8 + header_size
        if unsupported := {entry["dtype"] for entry in self.entries.values()} - _DTYPES.keys():
            raise ValueError(f"{path} has tensors of the unsupported types {sorted(unsupported)}.")

    @contextmanager
    def _open_tensor(self, name: str) -> Iterator[tuple[BufferedReader, str, int]]:
        """Yield the file positioned at a tensor, with the tensor's dtype and element count."""
        entry = self.entries[name]
        with self.path.open("rb") as file:
            if _get_file_version(file) != self._version:
                raise UserError(f"{self.path} changed after its digest was verified. Load the run again.")
            file.seek(self._data_offset + entry["data_offsets"][0])
            yield file, _DTYPES[entry["dtype"]], math.prod(entry["shape"])

    def read_tensor(self, name: str, memory_map: bool = False) -> Tensor:
        """Return a tensor. With `memory_map`, only the rows that are indexed become resident."""
        with self._open_tensor(name) as (file, dtype, count):
            values: np.ndarray
            if memory_map:
                values = np.memmap(file, dtype, "c", file.tell(), count)
            else:  # An anonymous mapping is returned to the system when freed, where malloc's heap would fragment.
                buffer = mmap.mmap(-1, count * np.dtype(dtype).itemsize, access=mmap.ACCESS_COPY)
                file.readinto(buffer)
                values = np.frombuffer(buffer, dtype)
        return torch.from_numpy(values).float().reshape(self.entries[name]["shape"])

    def compute_digest(self) -> str:
        """Return `compute_tensors_digest` of all tensors, in constant memory."""
        digest = xxhash.xxh3_128()
        for name in sorted(self.entries):
            with self._open_tensor(name) as (file, dtype, count):
                for start in range(0, count, _CHUNK_LENGTH):
                    chunk = np.fromfile(file, dtype, min(_CHUNK_LENGTH, count - start))
                    digest.update(chunk.astype(np.float32, copy=False).data)
        return digest.hexdigest()


def _get_file_version(file: BufferedReader) -> tuple[int, int]:
    status = os.fstat(file.fileno())
    return status.st_size, status.st_mtime_ns


class LazyStateDict(Mapping[str, Tensor]):
    """The tensors whose names start with `prefix`, without the prefix. Each lookup reads the file."""

    def __init__(self, checkpoint: Checkpoint, prefix: str) -> None:
        self._checkpoint = checkpoint
        self._names = {name.removeprefix(prefix): name for name in checkpoint.entries if name.startswith(prefix)}

    def __getitem__(self, name: str) -> Tensor:
        return self._checkpoint.read_tensor(self._names[name], memory_map=name.endswith("token_embedding.weight"))

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)
