"""Names that contain or become paths."""

import os
import re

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
