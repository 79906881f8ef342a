"""Finding the user's files that a head's file imports, and executing them in a private package."""

import ast
import builtins
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

_RESERVED_MODULES = sys.stdlib_module_names | {"czsl_cache"}


class SourceFile(NamedTuple):
    path: Path
    content: bytes


def _iterate_imports(source: bytes, package: Sequence[str]) -> Iterator[list[str]]:
    """Yield the components of each dotted name that an import statement in `source` may load."""
    with suppress(SyntaxError):  # It is reported when the file is executed.
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import):
                yield from (alias.name.split(".") for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                parent = package[: len(package) + 1 - node.level] if node.level else ()
                module = node.module.split(".") if node.module else []
                yield from ([*parent, *module, alias.name] for alias in node.names)


def find_imported_files(source: bytes, directories: Sequence[Path]) -> dict[str, SourceFile]:
    """Return the files in `directories` that `source` imports, transitively, by relative path. None is executed."""
    directories = [path for path in directories if path.resolve().name not in ("site-packages", "dist-packages")]
    files: dict[str, SourceFile] = {}
    pending = list(_iterate_imports(source, ()))
    while pending:
        parts = pending.pop()
        if not parts or parts[0] in _RESERVED_MODULES:
            continue
        pending.append(parts[:-1])  # Importing a module also imports its package.

        location = _find_module_file(parts, directories)
        if location is None:
            continue
        name, path = location
        if name not in files:
            files[name] = SourceFile(path, path.read_bytes())
            package = name.split("/")[:-1]
            pending += _iterate_imports(files[name].content, package)
    return files


def _find_module_file(parts: Sequence[str], directories: Sequence[Path]) -> tuple[str, Path] | None:
    """Return the relative and the full path of the first file that defines the module named by `parts`."""
    stem = "/".join(parts)
    for directory in directories:
        for name in (f"{stem}/__init__.py", f"{stem}.py"):
            if (directory / name).is_file():
                return name, directory / name
    return None


class _PrivatePackage(MetaPathFinder, Loader):
    """Imports `files` from memory as submodules of `name`, so only the content that was hashed is executed."""

    def __init__(self, name: str, files: dict[str, SourceFile], directory: Path | None) -> None:
        self.name = name
        self._directory = directory
        self._files = files
        self._top_level_names = {path.partition("/")[0].removesuffix(".py") for path in files}

    def find_spec(self, fullname: str, path: object = None, target: object = None) -> ModuleSpec | None:
        package, *parts = fullname.split(".")
        if package != self.name:
            return None
        if (name := "/".join(parts) + ".py") in self._files:
            return ModuleSpec(fullname, self, loader_state=name)
        prefix = "".join(f"{part}/" for part in parts)
        if any(name.startswith(prefix) for name in self._files):
            return ModuleSpec(fullname, self, loader_state=f"{prefix}__init__.py", is_package=True)
        return None

    def exec_module(self, module: ModuleType) -> None:
        if module.__spec__ and (name := module.__spec__.loader_state) in self._files:
            self.execute_file(name, self._files[name], module)

    def execute_file(self, name: str, file: SourceFile, module: ModuleType) -> None:
        module.__file__ = str(self._directory / name if self._directory else file.path)
        if self._files:
            vars(module)["__builtins__"] = vars(builtins) | {"__import__": self._import_module}
        exec(compile(file.content, file.path, "exec"), vars(module))

    def _import_module(
        self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> ModuleType:
        if level == 0 and name.partition(".")[0] in self._top_level_names:
            globals = {"__package__": self.name}
            level = 1
        return builtins.__import__(name, globals, locals, fromlist, level)


def execute_module(name: str, file: SourceFile, imports: dict[str, SourceFile], directory: Path | None) -> ModuleType:
    """Return the module `name`, executing `file` on the first call. Only this module can import `imports`.

    With `directory`, each `__file__` is in it, while a traceback still names the user's file.
    """
    if name not in sys.modules:
        package = _PrivatePackage(f"{name}_imports", imports, directory)
        module = ModuleType(name)
        if imports:
            sys.meta_path.append(package)
            module.__package__ = package.name
        sys.modules[name] = module
        try:
            package.execute_file(f"{name}.py", file, module)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
