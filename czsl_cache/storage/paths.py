"""Names that contain or become paths."""

import os
import re


def make_paths_absolute(backbone_name: str) -> str:
    """Return the name with its `local-dir:` directory or weights file made absolute."""
    directory = re.fullmatch(r"(\w+:local-dir:)(.+)", backbone_name)
    weights = re.fullmatch(r"(open_clip:[^:/]+/)(.+\.\w+)", backbone_name)
    match = directory or (weights if weights and os.path.isfile(os.path.expanduser(weights[2])) else None)
    return match[1] + os.path.abspath(os.path.expanduser(match[2])) if match else backbone_name


def slugify(name: str) -> str:
    """Return `name` in a form that is valid as part of a file name."""
    return re.sub(r"[^\w.]+", "-", name).strip("-.").lower()[:60]
