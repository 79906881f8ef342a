"""Finding the image files under a directory."""

import os
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

from ..errors import UserError, format_items
from ..runtime.logging import logger
from .decoding import IMAGE_SUFFIXES


def has_image_suffix(name: str) -> bool:
    return name[name.rfind(".") :].lower() in IMAGE_SUFFIXES


def walk_files(root: Path, is_exhaustive: bool) -> Iterator[str]:
    """Yield the POSIX paths, relative to `root`, of its files at any depth. Links are followed, but no cycle of them.

    Unless `is_exhaustive`, the walk skips hidden entries, directories that it cannot list, and directories that it
    has already reached through another link.
    """

    def walk_directory(directory: str, prefix: str, visited: set[object]) -> Iterator[str]:
        try:
            status = os.stat(directory)
            identity = status.st_dev, status.st_ino or directory
            if identity in visited:
                return
            entries = sorted(os.scandir(directory), key=lambda entry: entry.name)
        except OSError:
            if is_exhaustive:
                raise
            return

        visited.add(identity)
        for entry in entries:
            if entry.name.startswith(".") and not is_exhaustive:
                continue
            is_directory = os.path.isdir(entry.path) if entry.is_symlink() else entry.is_dir()
            if is_directory:
                yield from walk_directory(entry.path, f"{prefix}{entry.name}/", visited)
            else:
                yield prefix + entry.name
        if is_exhaustive:
            visited.remove(identity)

    return walk_directory(str(root), "", set())


def scan_image_files(root: Path, max_file_count: int | None = None) -> list[str]:
    """Return the sorted relative paths with an image suffix among the first `max_file_count` files under `root`."""
    names = islice(walk_files(root, is_exhaustive=False), max_file_count)
    return sorted(filter(has_image_suffix, names))


def find_image_paths(inputs: Iterable[str | Path]) -> list[str]:
    """Return files as given, and the images under directories in order. Every other file is logged as skipped."""
    paths = []
    skipped = []
    for root in map(Path, inputs):
        if not root.exists():
            raise UserError(f"There is no file or directory {root}.")
        if not root.is_dir():
            if root.suffix.lower() == ".parquet":
                raise UserError(f"{root} is a table. Pass image files or, in Python, the bytes of its cells.")
            paths.append(str(root))
            continue
        previous_count = len(paths)
        for name in walk_files(root, is_exhaustive=True):
            is_hidden = "/." in f"/{name}"
            if has_image_suffix(name) and not is_hidden:
                paths.append(str(root / name))
            else:
                skipped.append(str(root / name))
        if len(paths) == previous_count:
            raise UserError(f"There are no images under {root}.")
    if skipped:
        items = format_items(skipped, 5)
        logger.info(f"Skipped {len(skipped):,} files that are hidden or have no image suffix:{items}")
    return paths
