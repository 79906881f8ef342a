"""Finding the data files that a head declares, before its code is executed."""

import ast
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path, PureWindowsPath

from ...errors import UserError
from ..base import Head
from .imports import SourceFile

_ATTRIBUTE = "data_files"


def find_data_files(sources: Iterable[SourceFile], directories: Sequence[Path]) -> dict[str, SourceFile]:
    """Return the files that any class in `sources` declares, each from the first of `directories` that has it."""
    files = {}
    for source in sources:
        for name in filter(_is_contained, _iterate_declared_names(source.content)):
            paths = [directory / name for directory in directories]
            if path := next(filter(Path.is_file, paths), None):
                files[name] = SourceFile(path, path.read_bytes())
    return files


def check_data_files(head: type[Head], found_names: Collection[str], path: Path) -> None:
    """Raise `UserError` unless every file that `head`, from the file `path`, declares is among `found_names`."""
    if isinstance(head.data_files, str):
        raise UserError(f"`{_ATTRIBUTE}` of {head.__name__} must be a list, such as [{head.data_files!r}].")
    for name in head.data_files:
        if name in found_names:
            continue
        if not _is_contained(str(name)):
            reason = "is outside the head's directory. Copy or link it there, and give its relative path"
        elif (path.parent / name).is_file():
            reason = f"is not written in the class as a literal, as in {_ATTRIBUTE} = [{str(name)!r}]"
        else:
            reason = f"is no file in {path.parent.absolute()}"
        raise UserError(f"{str(name)!r}, in `{_ATTRIBUTE}` of {head.__name__}, {reason}.")


def _is_contained(name: str) -> bool:
    path = PureWindowsPath(name)  # It recognises the separators and the roots of both systems.
    return not path.anchor and ".." not in path.parts


def _iterate_declared_names(source: bytes) -> Iterator[str]:
    with suppress(SyntaxError):  # It is reported when the file is executed.
        classes = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.ClassDef)]
        for statement in (statement for node in classes for statement in node.body):
            if _is_declaration(statement):
                constants = (node.value for node in ast.walk(statement) if isinstance(node, ast.Constant))
                yield from (value for value in constants if isinstance(value, str))


def _is_declaration(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.Assign):
        return _ATTRIBUTE in map(ast.unparse, statement.targets)
    return isinstance(statement, ast.AnnAssign) and ast.unparse(statement.target) == _ATTRIBUTE
