"""Names that contain or become paths, and the versions of files."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

_MAX_SLUG_LENGTH = 60


def make_paths_absolute(backbone_name: str) -> str:
    """Return the name with its `local-dir:` directory or weights file made absolute."""
    if match := re.fullmatch(r"(\w+:local-dir:)(.+)", backbone_name):
        prefix, directory = match.groups()
        return prefix + os.path.abspath(os.path.expanduser(directory))
    if match := re.fullmatch(r"(open_clip:[^:/]+/)(.+\.\w+)", backbone_name):
        prefix, weights = match.groups()
        weights_path = os.path.expanduser(weights)
        if os.path.isfile(weights_path):
            return prefix + os.path.abspath(weights_path)
    return backbone_name


def slugify(name: str) -> str:
    """Return `name` in a form that is valid as part of a file name."""
    return re.sub(r"[^\w.]+", "-", name).strip("-.").lower()[:_MAX_SLUG_LENGTH]


FileVersions = tuple[tuple[Path, int, int, int], ...]


def read_file_versions(paths: Iterable[Path]) -> FileVersions:
    """Return a value that changes when any of the files at `paths` is created, modified, replaced or deleted."""
    statuses = {path.absolute(): path.stat() for path in paths if path.exists()}
    return tuple((path, status.st_size, status.st_mtime_ns, status.st_ctime_ns) for path, status in statuses.items())
