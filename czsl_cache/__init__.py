"""Compositional zero-shot learning from a cache of frozen features."""

import importlib
from typing import TYPE_CHECKING, Any

from .directories import Folders
from .errors import RunError, UserError

if TYPE_CHECKING:
    from .api.analysis import audit, load_search
    from .api.datasets import init_data
    from .api.features import extract, read_features
    from .api.runs import evaluate
    from .api.serving import export, load_run
    from .api.summaries import check_data, compare, report
    from .api.training import sweep, train

__all__ = [
    "Folders", "RunError", "UserError",
    "audit", "check_data", "compare", "evaluate", "export", "extract", "init_data", "load_run", "load_search",
    "read_features", "report", "sweep", "train",
]  # fmt: skip
_FUNCTIONS_BY_MODULE = {
    "summaries": ("check_data", "compare", "report"),
    "features": ("extract", "read_features"),
    "training": ("train", "sweep"),
    "runs": ("evaluate",),
    "serving": ("export", "load_run"),
    "datasets": ("init_data",),
    "analysis": ("audit", "load_search"),
}


def __getattr__(name: str) -> Any:
    """Import a function's module on first use, because most of them import torch."""
    for module, functions in _FUNCTIONS_BY_MODULE.items():
        if name in functions:
            return getattr(importlib.import_module(f".api.{module}", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
