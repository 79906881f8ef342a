"""The command-line syntax of the parameters and calls that the library's messages name."""

import shlex

from ..directories import Folders
from ..errors import CallSyntax

_OPTIONS = {"needs": "for", "settings": "set"}


class CommandSyntax(CallSyntax):
    def format_parameter(self, name: str, value: object) -> str:
        if isinstance(value, Folders):
            name = "cache_dir"
            value = value.cache
        prefix = "--no-" if value is False else "--"
        option = prefix + _OPTIONS.get(name, name).replace("_", "-")
        return option if value is None or isinstance(value, bool) else f"{option} {shlex.quote(str(value))}"

    def format_call(self, function: str, arguments: dict[str, object]) -> str:
        return " ".join(["czsl", function, *(self.format_parameter(*item) for item in arguments.items())])
