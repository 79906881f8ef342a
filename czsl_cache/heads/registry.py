"""Converting between a head's name and its class."""

import importlib
import pkgutil
from functools import cache
from pathlib import Path

from ..errors import UserError, create_unknown_name_error, format_parameter
from ..storage.documents import compute_short_digest
from .base import Head
from .best import Best
from .plugins.export import export_head_class
from .plugins.loading import HeadCode, parse_head_file

DEFAULT_HEAD = "best"


def get_builtin_heads() -> dict[str, type[Head]]:
    """Return the `HEAD` of every module in this package that defines it, by module name."""
    names = (module.name for module in pkgutil.iter_modules([str(Path(__file__).parent)]))
    modules = {name: importlib.import_module(f".{name}", __package__) for name in names}
    return {name: module.HEAD for name, module in modules.items() if hasattr(module, "HEAD")}


def find_head(name: str, trusted: bool = True) -> type[Head]:
    """Return a built-in head, or the class in a user's file named as `FILE.py:CLASS`."""
    if head_file := parse_head_file(name):
        return HeadCode.read(*head_file).load_class(trusted)
    heads = get_builtin_heads()
    if name.lower() not in heads:
        raise create_unknown_name_error("head", name, [*heads, "FILE.py:CLASS"])
    return heads[name.lower()]


@cache
def compute_heads_digest() -> str:
    """Return a digest of the source of the built-in heads."""
    paths = sorted(Path(__file__).parent.glob("*.py"))
    return compute_short_digest([path.read_text("utf-8") for path in paths])


def list_probe_settings() -> list[dict[str, object]]:
    """Return settings under which the inputs of `DEFAULT_HEAD` suit a linear probe, the most informative first."""
    variants: list[dict[str, object]] = [
        {},
        {"views": ["crop"]},
        {**Best.pooled_only, "views": ["crop"]},
        {**Best.pooled_only, "views": ["aspect"]},
    ]
    return [{"best_patch": False, **variant} for variant in variants]


def resolve_head_name(head: str | type[Head]) -> str:
    """Return a name from which `find_head` loads `head` in any process. A string is returned unchanged.

    A built-in class resolves to its name. A user's class is exported with its dependencies to a file under the state
    directory, and resolves to `FILE.py:CLASS`.

    Raises:
        UserError: `head` is not a subclass of `Head`, or its source cannot be exported.
    """
    if isinstance(head, str):
        return head
    if not (isinstance(head, type) and issubclass(head, Head)):
        actual = f"the class {head.__name__}" if isinstance(head, type) else f"an instance of {type(head).__name__}"
        raise UserError(f"{format_parameter('head')} must be a name or a subclass of Head, not {actual}.")
    names = {head_class: name for name, head_class in get_builtin_heads().items()}
    return names.get(head) or export_head_class(head)
