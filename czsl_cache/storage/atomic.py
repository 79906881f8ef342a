"""Atomic file writes, and the check for free disk space."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..errors import RunError, UserError

PARTIAL_SUFFIX = ".partial"


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path; fsync and atomically rename it to `path`. Raise `RunError` on `OSError`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{uuid.uuid4().hex}{PARTIAL_SUFFIX}")
    try:
        yield temporary
        sync_file(temporary)
        temporary.replace(path)
    except OSError as error:
        raise RunError(f"Could not write {path}: {error.strerror}. Nothing stored earlier was changed.") from error
    finally:
        temporary.unlink(missing_ok=True)


def sync_file(path: Path) -> None:
    with path.open("r+b") as file:
        os.fsync(file.fileno())


def write_file(path: Path, content: bytes | memoryview | str) -> None:
    with write_atomically(path) as temporary:
        temporary.write_bytes(content.encode() if isinstance(content, str) else content)


def copy_file(source: Path, path: Path) -> None:
    with write_atomically(path) as temporary:
        shutil.copyfile(source, temporary)


def require_space(directory: Path, byte_count: int) -> None:
    """Create `directory`, and raise `UserError` if it has fewer than `byte_count` bytes free."""
    directory.mkdir(parents=True, exist_ok=True)
    free_bytes = shutil.disk_usage(directory).free
    if byte_count > free_bytes:
        raise UserError(
            f"This needs {format_size(byte_count)} in {directory}, which has {format_size(free_bytes)} free. "
            "Free some space, or choose a directory on another disk."
        )


def format_size(size: float) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"
