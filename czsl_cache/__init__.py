"""Compositional zero-shot learning from a cache of frozen features."""

import importlib
from typing import TYPE_CHECKING, Any

from .directories import Folders
from .errors import RunError, UserError

if TYPE_CHECKING:
    from .api.analysis import audit, load_search, search
    from .api.catalogues import fill, list_next_rows
    from .api.datasets import apply_labels, get_data, init_data, split_data
    from .api.features import extract, import_embeddings, read_features
    from .api.maintenance import list_cache, remove_cache, verify_cache
    from .api.runs import evaluate
    from .api.serving import export, load_run, predict
    from .api.summaries import check_data, compare, list_runs, report, score
    from .api.training import list_settings, reproduce, sweep, train

__all__ = [
    "Folders", "RunError", "UserError",
    "apply_labels", "audit", "check_data", "compare", "evaluate", "export", "extract", "fill", "get_data",
    "import_embeddings", "init_data", "list_cache", "list_next_rows", "list_runs", "list_settings", "load_run",
    "load_search", "predict", "read_features", "remove_cache", "report", "reproduce", "score", "search", "split_data",
    "sweep", "train", "verify_cache",
]  # fmt: skip

_FUNCTIONS_BY_MODULE = {
    "analysis": ("audit", "load_search", "search"),
    "catalogues": ("fill", "list_next_rows"),
    "datasets": ("apply_labels", "get_data", "init_data", "split_data"),
    "features": ("extract", "import_embeddings", "read_features"),
    "maintenance": ("list_cache", "remove_cache", "verify_cache"),
    "runs": ("evaluate",),
    "serving": ("export", "load_run", "predict"),
    "summaries": ("check_data", "compare", "list_runs", "report", "score"),
    "training": ("list_settings", "reproduce", "sweep", "train"),
}


def __getattr__(name: str) -> Any:
    """Import a function's module on first use, because most of them import torch."""
    for module, functions in _FUNCTIONS_BY_MODULE.items():
        if name in functions:
            return getattr(importlib.import_module(f".api.{module}", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
