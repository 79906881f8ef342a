"""Writing a head class and its dependency closure to a file that another process can load.

Definitions and imports are copied from the source. Variables are written with their current values, so no other
statement of the user's script or notebook is executed again.
"""

import __future__

import ast
import inspect
import linecache
import logging
import symtable
import sys
from argparse import Namespace
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from importlib.util import resolve_name
from pathlib import Path
from types import FunctionType, SimpleNamespace
from typing import Any

import numpy as np
import torch

from ...errors import UserError
from ..base import Head
from .data_files import check_data_files, find_data_files
from .imports import SourceFile, find_imported_files
from .loading import MODULE_PREFIX, HeadCode, get_state_directory

_Definition = ast.FunctionDef | ast.ClassDef
_Scopes = tuple[_Definition, ...]
"""The definitions that enclose a statement, outermost first."""
_UNKNOWN = object()
_MAX_ARRAY_SIZE = 100_000


class _ExportError(Exception):
    """The class cannot be reproduced from source. The message is the reason."""


def _format_value(value: Any) -> str:
    """Return an expression that evaluates to `value`. Raise `_ExportError` if it is not plain data."""
    kind = type(value)
    if value is None or kind in (bool, int, str, bytes, range, complex):
        return repr(value)
    if kind is float:
        return repr(value) if np.isfinite(value) else f"float('{value}')"
    if kind is dict:
        return "{" + ", ".join(f"{_format_value(key)}: {_format_value(item)}" for key, item in value.items()) + "}"
    if kind in (list, tuple, set, frozenset):
        items = [_format_value(item) for item in value]
        if kind in (set, frozenset):
            items.sort()
        literal = f"[{', '.join(items)}]"
        return literal if kind is list else f"{kind.__name__}({literal})"
    if kind in (Namespace, SimpleNamespace):
        return f"__import__('types').SimpleNamespace(**{_format_value(vars(value))})"
    if isinstance(value, Path):
        return f"__import__('pathlib').Path({str(value.absolute())!r})"
    if kind in (torch.dtype, torch.device):
        return f"__import__('torch').{repr(value).removeprefix('torch.')}"
    if kind is torch.Tensor and value.numel() <= _MAX_ARRAY_SIZE and not value.requires_grad:
        data = _format_value(value.tolist())
        dtype = _format_value(value.dtype)
        device = _format_value(value.device)
        return f"__import__('torch').tensor({data}, dtype={dtype}, device={device})"
    if isinstance(value, np.ndarray | np.generic) and value.size <= _MAX_ARRAY_SIZE:
        return f"__import__('numpy').array({_format_value(value.tolist())}, {value.dtype.str!r})[()]"
    raise _ExportError(f"a {kind.__name__} cannot be written as source")


def _walk_statements(node: ast.AST, scopes: _Scopes = ()) -> Iterator[tuple[ast.stmt, _Scopes]]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.stmt):
            yield child, scopes
        child_scopes = (*scopes, child) if isinstance(child, _Definition) else scopes
        yield from _walk_statements(child, child_scopes)


def _parse_statements(source: str) -> list[tuple[ast.stmt, _Scopes]]:
    with suppress(SyntaxError):  # A notebook's history includes the cells that failed.
        return list(_walk_statements(ast.parse(source)))
    return []


def _iterate_global_names(table: symtable.SymbolTable) -> Iterator[str]:
    for symbol in table.get_symbols():
        if symbol.is_referenced() and (symbol.is_global() or isinstance(table, symtable.Class)):
            yield symbol.get_name()
    for child in table.get_children():
        yield from _iterate_global_names(child)


def _get_imported_name(alias: ast.alias) -> str:
    return alias.asname or alias.name.partition(".")[0]


def _get_bound_names(node: ast.stmt) -> set[str]:
    if isinstance(node, ast.Import | ast.ImportFrom):
        return {_get_imported_name(alias) for alias in node.names}
    if isinstance(node, _Definition):
        return {node.name}
    children = (child for child in ast.iter_child_nodes(node) if isinstance(child, ast.expr | ast.withitem))
    names = (name for child in children for name in ast.walk(child) if isinstance(name, ast.Name))
    return {name.id for name in names if isinstance(name.ctx, ast.Store)}


def _find_bindings(name: str, statements: Iterable[tuple[ast.stmt, _Scopes]]) -> list[ast.stmt]:
    """Return the `statements` that bind `name` and are not inside a nested definition."""
    return [node for node, scopes in statements if not scopes and name in _get_bound_names(node)]


def _has_parameter(function: ast.FunctionDef, name: str) -> bool:
    return any(isinstance(node, ast.arg) and node.arg == name for node in ast.walk(function.args))


def _contains_line(node: _Definition, line: int) -> bool:
    first_line = min(part.lineno for part in (node, *node.decorator_list))
    return first_line <= line <= (node.end_lineno or 0)


def _is_repeatable_assignment(node: ast.stmt, value: object) -> bool:
    """Return whether `node`, which bound `value`, can run again without repeating a side effect or changing data."""
    if not isinstance(node, ast.Assign | ast.AnnAssign | ast.TypeAlias):
        return False
    is_code = isinstance(value, logging.Logger) or (callable(value) and not isinstance(value, torch.nn.Module))
    return is_code or not any(isinstance(child, ast.Call) for child in ast.walk(node))


def _get_functions(value: Any) -> list[FunctionType]:
    """Return the functions that the definition of the class or function `value` compiled."""
    members: list[Any] = [*vars(value).values()] if isinstance(value, type) else [inspect.unwrap(value)]
    prefix = f"{value.__qualname__}."
    functions = []
    for member in members:
        if isinstance(member, property):
            member = member.fget
        if type(member) in (FunctionType, staticmethod, classmethod):
            function = inspect.unwrap(member)
            if isinstance(function, FunctionType) and f"{function.__code__.co_qualname}.".startswith(prefix):
                functions.append(function)
    return functions


class _DependencyClosure:
    """The statements that define a class and every name that it uses, in dependency order."""

    def __init__(self, head: type[Head]) -> None:
        self._module = head.__module__
        functions = _get_functions(head)
        if functions:
            self._globals = functions[0].__globals__
            filename = functions[0].__code__.co_filename
        else:
            self._globals = vars(sys.modules[self._module])
            filename = self._globals.get("__file__", "")
        sources = [*self._globals.get("_ih", ()), self._read_source(filename)]  # `_ih` is IPython's history.
        self._nodes = [statement for source in sources for statement in _parse_statements(source)]

        self._locals: dict[str, object] = {}
        for frame, *_ in reversed(inspect.stack(0)):
            if frame.f_globals is self._globals and head.__qualname__.startswith(f"{frame.f_code.co_qualname}.<"):
                self._locals |= frame.f_locals

        self.statements: list[str] = []
        self.values: dict[str, object] = {}
        if self._globals.get("annotations") is __future__.annotations:
            self.statements.append("from __future__ import annotations")
        self._add_value(head.__name__, head, ())

    def _read_source(self, filename: str) -> str:
        return "".join(linecache.getlines(filename, self._globals))

    def _add_statement(self, node: ast.stmt, scopes: _Scopes) -> None:
        source = ast.unparse(node)
        symbols = symtable.symtable(source, "<head>", "exec")
        for name in sorted(set(_iterate_global_names(symbols))):
            self._add_name(name, scopes)
        self.statements.append(source)

    def _add_name(self, name: str, scopes: _Scopes) -> None:
        """Add the binding of `name` that a statement inside `scopes` refers to."""
        for depth, function in reversed(list(enumerate(scopes, 1))):
            if isinstance(function, ast.FunctionDef):
                bindings = _find_bindings(name, _walk_statements(function))
                if bindings or _has_parameter(function, name):
                    self._add_value(name, self._locals.get(name, _UNKNOWN), scopes[:depth], bindings)
                    return
        if name in self._globals and name != "__name__":
            self._add_value(name, self._globals[name], (), _find_bindings(name, self._nodes))

    def _add_value(self, name: str, value: Any, scopes: _Scopes, bindings: Sequence[ast.stmt] = ()) -> None:
        if name in self.values:
            previous = self.values[name]
            if value is not previous and value is not _UNKNOWN and previous is not _UNKNOWN:
                raise _ExportError(f"it uses two different objects named `{name}`")
            return
        self.values[name] = value

        with suppress(_ExportError):
            self.statements.append(f"{name} = {_format_value(value)}")
            return
        module = getattr(value, "__module__", None)
        if module == self._module and hasattr(value, "__qualname__") and self._add_definition(name, value):
            return
        if self._add_last_binding(name, value, scopes, bindings):
            return
        if module != self._module and getattr(sys.modules.get(module or ""), name, None) is value:
            self.statements.append(f"from {module} import {name}")
            return

        if isinstance(value, type | FunctionType):
            raise _ExportError(f"the source of `{name}` is not available")
        raise _ExportError(f"the value of `{name}` cannot be written as source; create it inside the class")

    def _add_last_binding(self, name: str, value: Any, scopes: _Scopes, bindings: Sequence[ast.stmt]) -> bool:
        """Add the statement that bound `name` to `value`, if it can be executed again. Return whether it can."""
        if value is not _UNKNOWN:
            # The value is not a constant, so an assignment such as `except ImportError: name = None` did not bind it.
            bindings = [node for node in bindings if not isinstance(getattr(node, "value", None), ast.Constant)]
        if not bindings:
            return False

        last = bindings[-1]
        if isinstance(last, ast.Import | ast.ImportFrom):
            self._add_imports(name, bindings)
            return True
        if _is_repeatable_assignment(last, value) or (isinstance(last, _Definition) and value is _UNKNOWN):
            self._add_statement(last, scopes)
            return True
        return False

    def _add_imports(self, name: str, bindings: Sequence[ast.stmt]) -> None:
        """Add the last import of `name` that succeeded, or all imports of the form `import name.submodule`."""
        statements: list[str] = []
        for node in bindings:
            if not isinstance(node, ast.Import | ast.ImportFrom):
                continue
            for alias in node.names:
                module = alias.name
                statement = f"import {ast.unparse(alias)}"
                if isinstance(node, ast.ImportFrom):
                    module = resolve_name("." * node.level + (node.module or ""), self._globals.get("__package__"))
                    statement = f"from {module} {statement}"
                if _get_imported_name(alias) != name or module not in sys.modules:
                    continue
                if statement == f"import {module}":
                    statements.append(statement)
                else:
                    statements = [statement]
        self.statements += dict.fromkeys(statements)

    def _add_definition(self, name: str, value: Any) -> bool:
        """Add the `def` or `class` statement that created `value`. Return whether it was found."""
        definition = self._find_definition(value)
        if definition is None:
            return False

        node, scopes = definition
        if name == node.name:
            self._recover_locals(value)
            self._add_statement(node, scopes)
        else:
            self._add_value(node.name, value, scopes)
            self.statements.append(f"{name} = {node.name}")
        return True

    def _find_definition(self, value: Any) -> tuple[_Definition, _Scopes] | None:
        nodes = self._nodes
        line = getattr(value, "__firstlineno__", None)
        functions = _get_functions(value)
        if functions:
            code = functions[0].__code__
            nodes = _parse_statements(self._read_source(code.co_filename))
            line = code.co_firstlineno

        path = value.__qualname__.replace(".<locals>", "").split(".")
        for node, scopes in reversed(nodes):
            if not isinstance(node, _Definition) or [scope.name for scope in (*scopes, node)] != path:
                continue
            if line is None or _contains_line(node, line):
                return node, scopes
        return None

    def _recover_locals(self, value: Any) -> None:
        """After a function has returned, its variables remain only in closures, base classes and class attributes."""
        if isinstance(value, type):
            members = [*value.__bases__, *vars(value).values()]
            classes = {member.__name__: member for member in members if isinstance(member, type)}
            self._locals = classes | self._locals
        for function in _get_functions(value):
            for variable, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
                with suppress(ValueError):
                    self._locals[variable] = cell.cell_contents


def _describe_value(value: Any, expand_class: bool = True) -> object:
    """Return a summary that is equal for `value` and for its copy in another module."""
    if type(value) in (dict, list, tuple):
        items = value.items() if isinstance(value, dict) else value
        return [_describe_value(item, expand_class=False) for item in items]
    if expand_class and isinstance(value, type):
        members = {name: member for base in reversed(value.__mro__) for name, member in vars(base).items()}
        members |= {name: field.default for name, field in getattr(value, "model_fields", {}).items()}
        public_members = {
            name: _describe_value(member, expand_class=name == "Settings")
            for name, member in members.items()
            if not name.startswith("_")
        }
        return value.__name__, public_members
    with suppress(_ExportError):
        return _format_value(value)
    # The name of a user's module has the prefix of a private package in the copy.
    return str(getattr(value, "__name__", type(value).__name__)).rpartition(".")[2]


def _write_head(head: type[Head], statements: list[str], values: dict[str, object]) -> str:
    """Write `statements` under the state directory, check that they reproduce `values`, and return the head's name."""
    source = "\n\n".join(statements).encode() + b"\n"
    imports = find_imported_files(source, list(map(Path, sys.path)))
    # A notebook has no file, so its data files are relative to the working directory.
    file = SourceFile(Path(getattr(sys.modules.get(head.__module__), "__file__", None) or "head.py"), source)
    data_files = find_data_files([file, *imports.values()], [file.path.parent])
    check_data_files(head, data_files, file.path)

    code = HeadCode(file, head.__name__, imports, data_files)
    digest = code.digest
    path = get_state_directory() / "heads" / digest[:16] / "head.py"
    code.write_files(path)

    try:
        HeadCode.read(path, head.__name__).load_class()
    except Exception as error:
        raise _ExportError(f"its copy {path} raises {type(error).__name__}: {error}") from error
    copies = vars(sys.modules[MODULE_PREFIX + digest])
    for name, value in reversed(values.items()):
        if value is not _UNKNOWN and _describe_value(copies.get(name, _UNKNOWN)) != _describe_value(value):
            raise _ExportError(f"`{name}` differs from its last definition in the source")
    return f"{path}:{head.__name__}"


def export_head_class(head: type[Head]) -> str:
    """Write the source of `head` and of its dependencies to a file, and return `FILE.py:CLASS`.

    Raises:
        UserError: The source is not available, or the class depends on an object that source cannot reproduce.
    """
    namespace = vars(sys.modules[head.__module__]) if head.__module__ in sys.modules else {}
    is_top_level = namespace.get(head.__name__) is head
    if is_top_level and head.__module__.startswith(MODULE_PREFIX) and "." not in head.__module__:
        return f"{namespace['__file__']}:{head.__name__}"

    try:
        try:
            closure = _DependencyClosure(head)
            return _write_head(head, closure.statements, closure.values)
        except _ExportError:
            # Importing the defining module is equivalent, unless its top level makes this call.
            is_executing = any(info.frame.f_locals is namespace for info in inspect.stack(0))
            if not is_top_level or is_executing or head.__module__ == "__main__":
                raise
            return _write_head(head, [f"from {head.__module__} import {head.__name__}"], {head.__name__: head})
    except (_ExportError, SyntaxError) as error:
        raise UserError(
            f"A run stores its head's source, but {head.__name__} cannot be exported: {error}. "
            f"Alternatively, define it in a file and pass 'FILE.py:{head.__name__}'."
        ) from error
