"""A shard is an HDF5 file of `keys` and `features`, named by its row count and the digest of its bytes."""

import io
import mmap
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import h5py
import numpy as np
import xxhash

from ..errors import DamagedFileError
from ..storage.atomic import write_file
from ..storage.documents import check_format

FORMAT = 1
KEY_DTYPE = np.dtype("S32")
_HASH_WINDOW_BYTES = 1 << 26


class DamagedShardError(DamagedFileError):
    def __init__(self, path: Path) -> None:
        super().__init__(
            f"{path} is damaged: it is not the file that was written under this name. Remove damaged files "
            "with `czsl cache verify --repair`, then extract again; only their images are encoded."
        )


def write_shard(directory: Path, keys: np.ndarray, features: np.ndarray, attributes: Mapping[str, object]) -> Path:
    """Write a shard and return its path. It is built in memory, so that HDF5 needs no lock and gets no I/O error."""
    buffer = io.BytesIO()
    with h5py.File(buffer, "w", alignment_threshold=1, alignment_interval=64) as file:
        file.attrs.update(attributes, format=FORMAT)
        file["keys"] = keys.astype(KEY_DTYPE)
        file["features"] = features.astype("<f2", copy=False)
    content = buffer.getvalue()  # It makes no copy. A `getbuffer` view in a traceback crashes Python 3.12.1.
    path = directory / f"{len(keys)}-{xxhash.xxh3_128_hexdigest(content)}.h5"
    write_file(path, content)
    return path


def list_shard_paths(directory: Path) -> list[Path]:
    return sorted(directory.glob("[0-9]*-*.h5"))


def get_row_count(path: Path) -> int:
    return int(path.stem.partition("-")[0])


def check_digest(path: Path) -> None:
    digest = xxhash.xxh3_128()
    with path.open("rb") as file:
        size = file.seek(0, io.SEEK_END)
        for start in range(0, size, _HASH_WINDOW_BYTES):
            length = min(_HASH_WINDOW_BYTES, size - start)
            with mmap.mmap(file.fileno(), length, access=mmap.ACCESS_READ, offset=start) as part:
                digest.update(part)
    if digest.hexdigest() != path.stem.partition("-")[2]:
        raise DamagedShardError(path)


@dataclass(frozen=True)
class Shard:
    path: Path
    keys: np.ndarray
    shape: tuple[int, ...]
    offset: int
    """The byte offset of the contiguous features in the file."""
    attributes: Mapping[str, object]

    @classmethod
    def open(cls, path: Path, expected_attributes: dict[str, str]) -> "Shard":
        """Read the keys and layout. Raise `DamagedShardError` unless the digest and `expected_attributes` match."""
        check_digest(path)
        with h5py.File(path, "r", locking=False) as file:
            check_format(path, file.attrs["format"], FORMAT)
            if any(file.attrs[name] != value for name, value in expected_attributes.items()):
                raise DamagedShardError(path)
            features = file["features"]
            return cls(path, file["keys"][:], features.shape, features.id.get_offset(), dict(file.attrs))

    def retain_rows(self, rows: np.ndarray) -> None:
        """Write a shard with only `rows`, then delete this shard.

        The modification time is preserved: it gives a corrected import precedence over an earlier import.
        """
        if len(rows):
            with h5py.File(self.path, "r", locking=False) as file:
                features = file["features"][:][rows]
                path = write_shard(self.path.parent, self.keys[rows], features, self.attributes)
            status = self.path.stat()
            os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
        self.path.unlink()


def collect_keys(shards: Sequence[Shard]) -> np.ndarray:
    """Return the distinct keys of `shards`, sorted."""
    return np.unique(np.concatenate([np.zeros(0, KEY_DTYPE), *(shard.keys for shard in shards)]))
