"""Identifying, copying, trusting and loading a head that a user's file defines."""

import hashlib
import json
import os
from pathlib import Path

from ...errors import UserError, format_items, format_parameter
from ...storage.atomic import copy_file, write_file
from ...storage.documents import compute_short_digest
from ..base import Head
from .imports import SourceFile, execute_module, find_imported_files

MODULE_PREFIX = "czsl_head_"


def get_state_directory() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "czsl"


def parse_head_file(name: str) -> tuple[Path, str] | None:
    """Return the path and the class name of a head named as `FILE.py:CLASS`, or None for any other name."""
    file, colon, class_name = name.rpartition(":")
    return (Path(file), class_name) if colon else None


def _get_imports_directory(path: Path) -> Path:
    """Return the directory for copies of the files that `path` imports, whose names may equal that of `path`."""
    return path.with_name(f"{path.stem}_imports")


def _read_head_files(path: Path) -> tuple[bytes, dict[str, SourceFile]]:
    source = path.read_bytes()
    return source, find_imported_files(source, [_get_imports_directory(path), path.parent])


def _compute_digests(imports: dict[str, SourceFile]) -> dict[str, str]:
    return {name: hashlib.sha256(file.content).hexdigest() for name, file in sorted(imports.items())}


def compute_code_digest(source: bytes, imports: dict[str, SourceFile]) -> str:
    """Return the SHA-256 of a head's source and, if there are any, of the files that it imports."""
    digest = hashlib.sha256(source)
    if imports:
        digest.update(b"\0" + json.dumps(_compute_digests(imports)).encode())
    return digest.hexdigest()


def identify_head(name: str) -> str:
    """Return a built-in head's name, or a digest of a user's head and of the files that it imports."""
    head_file = parse_head_file(name)
    if head_file is None:
        return name.lower()

    path, class_name = head_file
    _, imports = _read_head_files(path)
    identity: list[object] = [path.read_text("utf-8"), class_name]
    if imports:
        identity.append(_compute_digests(imports))
    return compute_short_digest(identity)


def write_imported_files(path: Path, imports: dict[str, SourceFile]) -> None:
    """Write `imports` to the directory in which the head's file at `path` finds them."""
    for name, file in imports.items():
        write_file(_get_imports_directory(path) / name, file.content)


def copy_head_files(name: str, target: Path) -> None:
    """Copy the file of a user's head to `target`, with the files that it imports. A built-in head has none."""
    if head_file := parse_head_file(name):
        path, _ = head_file
        _, imports = _read_head_files(path)
        write_imported_files(target, imports)
        copy_file(path, target)


def load_plugin_head(path: Path, class_name: str, trusted: bool) -> type[Head]:
    """Execute the file at `path` and return its head class.

    With `trusted`, the content of the file and of those that it imports is trusted from then on. Otherwise
    `UserError` is raised unless this user has trusted the same content before.
    """
    if not path.is_file():
        raise UserError(f"There is no file {path} for the head '{class_name}'.")
    source, imports = _read_head_files(path)
    digest = compute_code_digest(source, imports)

    marker_path = get_state_directory() / "trusted" / digest
    if not marker_path.exists():
        if not trusted:
            paths = [str(path), *(str(file.path) for file in imports.values())]
            raise UserError(
                f"Loading this run executes untrusted code. Read these files, then pass "
                f"{format_parameter('trust_code', True)}:{format_items(paths, limit=None)}"
            )
        write_file(marker_path, "")

    module = execute_module(MODULE_PREFIX + digest, SourceFile(path, source), imports)
    head = getattr(module, class_name, None)
    if not (isinstance(head, type) and issubclass(head, Head)):
        raise UserError(f"{path} has no class '{class_name}' that derives from czsl_cache.heads.Head.")
    return head
