"""The exceptions that are reported as one message without a traceback, and helpers for their messages."""

from collections.abc import Iterable, Sequence
from contextvars import ContextVar
from difflib import get_close_matches


class UserError(Exception):
    """An invalid call or invalid input. The message names the cause and the remedy. Exit status 2."""


class DamagedFileError(UserError):
    """A stored file differs from what was written."""


class NotCachedError(UserError):
    """The cache lacks features that extraction would provide."""


class RunError(Exception):
    """A valid call could not be completed. Exit status 1."""


class CallSyntax:
    """How a message writes a parameter or a call of the Python interface. The command line overrides both."""

    def format_parameter(self, name: str, value: object) -> str:
        return f"`{name}`" if value is None else f"{name}={value!r}"

    def format_call(self, function: str, arguments: dict[str, object]) -> str:
        parameters = ", ".join(self.format_parameter(name, value) for name, value in arguments.items())
        return f"czsl_cache.{function}({parameters})"


call_syntax = ContextVar("call_syntax", default=CallSyntax())  # noqa: B039


def format_parameter(name: str, value: object = None) -> str:
    """Return a parameter, with its value if given, in the caller's syntax: `resume=True` or `--resume`."""
    return call_syntax.get().format_parameter(name, value)


def format_call(function: str, **arguments: object) -> str:
    """Return a call of a public function in the caller's syntax. Arguments that are None are omitted."""
    given_arguments = {name: value for name, value in arguments.items() if value is not None}
    return call_syntax.get().format_call(function, given_arguments)


def format_count(count: int, noun: str) -> str:
    """Return `1 image` or `1,200 images`, for a `noun` with a regular plural."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def format_items(lines: Sequence[str], limit: int | None = 20) -> str:
    """Return indented lines to append to a message, truncated after `limit`."""
    shown = list(lines[:limit])
    if len(shown) < len(lines):
        shown.append(f"… and {len(lines) - len(shown):,} more")
    return "".join(f"\n  {line}" for line in shown)


def create_unknown_name_error(kind: str, name: str, choices: Iterable[str]) -> UserError:
    """Return the error for a `name` that is not among `choices`, with the closest match."""
    names = sorted(choices)
    matches = get_close_matches(name.lower(), names, n=1, cutoff=0.4)
    hint = f" Did you mean '{matches[0]}'?" if matches else ""
    return UserError(f"Unknown {kind} '{name}'.{hint} The choices are: {', '.join(names)}.")
