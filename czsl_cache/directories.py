"""The directories of data sets, the cache and runs."""

import os
from dataclasses import dataclass, field
from pathlib import Path


def _get_default_path(variable: str, default: str) -> Path:
    return Path(os.environ.get(variable) or default).expanduser()


@dataclass(frozen=True)
class Folders:
    """The three working directories.

    Attributes:
        data: Holds the built-in data sets. Defaults to `$CZSL_DATA`, then `./data`.
        cache: Holds the cached features. Defaults to `$CZSL_CACHE`, then `./cache`.
        runs: Holds the run directories. Defaults to `$CZSL_RUNS`, then `./runs`.
    """

    data: Path = field(default_factory=lambda: _get_default_path("CZSL_DATA", "data"))
    cache: Path = field(default_factory=lambda: _get_default_path("CZSL_CACHE", "cache"))
    runs: Path = field(default_factory=lambda: _get_default_path("CZSL_RUNS", "runs"))

    def __post_init__(self) -> None:
        for name in ("data", "cache", "runs"):
            object.__setattr__(self, name, Path(getattr(self, name)))
