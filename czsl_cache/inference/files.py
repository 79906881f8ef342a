"""Finding the image files under directories."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from ..errors import UserError, format_items
from ..images.decoding import IMAGE_SUFFIXES
from ..runtime.logging import logger


def find_image_paths(inputs: Iterable[str | Path]) -> list[str]:
    """Return files as given, and the images under directories in order. Every other file is logged as skipped."""
    paths: list[str] = []
    skipped: list[str] = []
    for root in map(Path, inputs):
        if not root.exists():
            raise UserError(f"There is no file or directory {root}.")
        previous_count = len(paths)
        for path in _walk_files(root, frozenset()) if root.is_dir() else [root]:
            is_hidden = any(part.startswith(".") for part in path.relative_to(root).parts)
            is_image = path == root or (path.suffix.lower() in IMAGE_SUFFIXES and not is_hidden)
            (paths if is_image else skipped).append(str(path))
        if len(paths) == previous_count:
            raise UserError(f"There are no images under {root}.")
    if skipped:
        logger.info(
            f"Skipped {len(skipped):,} files that are hidden or have no image suffix:{format_items(skipped, 5)}"
        )
    return paths


def _walk_files(directory: Path, ancestors: frozenset[Path]) -> Iterator[Path]:
    """Yield the files under `directory` in order, following links but no cycle of them."""
    if (resolved := directory.resolve()) not in ancestors:
        for path in sorted(directory.iterdir()):
            yield from _walk_files(path, ancestors | {resolved}) if path.is_dir() else [path]
