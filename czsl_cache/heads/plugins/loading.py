"""Identifying, copying, trusting and loading a head that a user's file defines."""

import hashlib
import io
import json
import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from ...errors import UserError, format_items, format_parameter
from ...storage.atomic import write_file
from ...storage.documents import compute_short_digest
from ..base import Head
from .data_files import check_data_files, find_data_files
from .imports import SourceFile, execute_module, find_imported_files

MODULE_PREFIX = "czsl_head_"


def get_state_directory() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "czsl"


def parse_head_file(name: str) -> tuple[Path, str] | None:
    """Return the path and the class name of a head named as `FILE.py:CLASS`, or None for any other name."""
    file, colon, class_name = name.rpartition(":")
    return (Path(file), class_name) if colon else None


def get_imports_directory(path: Path) -> Path:
    """Return the directory for copies of the files that `path` uses, whose names may equal that of `path`."""
    return path.with_name(f"{path.stem}_imports")


@dataclass(frozen=True)
class HeadCode:
    """The content of a user's head when it was read. Later edits of its files have no effect on it."""

    file: SourceFile
    class_name: str
    imports: dict[str, SourceFile]
    """The modules that it imports, by relative path."""
    data_files: dict[str, SourceFile]
    """The files that it declares, by relative path."""

    @classmethod
    def read(cls, path: Path, class_name: str) -> "HeadCode":
        """Read the head's files without executing any."""
        if not path.is_file():
            raise UserError(f"There is no file {path} for the head '{class_name}'.")
        file = SourceFile(path, path.read_bytes())
        directories = [get_imports_directory(path), path.parent]
        imports = find_imported_files(file.content, directories)
        return cls(file, class_name, imports, find_data_files([file, *imports.values()], directories))

    @property
    def _dependencies(self) -> dict[str, SourceFile]:
        return self.imports | self.data_files

    @cached_property
    def _dependency_digests(self) -> dict[str, str]:
        return {name: hashlib.sha256(file.content).hexdigest() for name, file in sorted(self._dependencies.items())}

    @property
    def digest(self) -> str:
        """The SHA-256 of all its files, under which they are trusted."""
        digest = hashlib.sha256(self.file.content)
        if self._dependencies:
            digest.update(b"\0" + json.dumps(self._dependency_digests).encode())
        return digest.hexdigest()

    @property
    def identity(self) -> str:
        """What a run's definition records: a digest of all its files and of the class's name."""
        text = io.TextIOWrapper(io.BytesIO(self.file.content), "utf-8").read()
        identity: list[object] = [text, self.class_name]
        if self._dependencies:
            identity.append(self._dependency_digests)
        return compute_short_digest(identity)

    def write_files(self, path: Path) -> None:
        """Write the head's file to `path`, and its other files to the directory in which `read` finds them."""
        for name, file in self._dependencies.items():
            write_file(get_imports_directory(path) / name, file.content)
        write_file(path, self.file.content)

    def load_class(self, trusted: bool = True) -> type[Head]:
        """Execute the code, unless this process has done so, and return the head's class.

        With `trusted`, this content is trusted from then on. Otherwise `UserError` is raised unless this user has
        trusted the same content before.
        """
        self._require_trust(trusted)
        directory = self._write_snapshot() if self.data_files else None
        module = execute_module(MODULE_PREFIX + self.digest, self.file, self.imports, directory)
        head = getattr(module, self.class_name, None)
        if not (isinstance(head, type) and issubclass(head, Head)):
            raise UserError(
                f"{self.file.path} has no class '{self.class_name}' that derives from czsl_cache.heads.Head."
            )

        check_data_files(head, self.data_files, self.file.path)
        if head.data_files:
            head._data_directory = directory
        return head

    def _require_trust(self, trusted: bool) -> None:
        marker_path = get_state_directory() / "trusted" / self.digest
        if marker_path.exists():
            return
        if not trusted:
            paths = [str(file.path) for file in (self.file, *self._dependencies.values())]
            raise UserError(
                f"Loading this run executes untrusted code. Read these files, then pass "
                f"{format_parameter('trust_code', True)}:{format_items(paths, limit=None)}"
            )
        write_file(marker_path, "")

    def _write_snapshot(self) -> Path:
        """Return a directory with all the files, in their relative positions. The code reads its data files there."""
        directory = get_state_directory() / "snapshots" / self.digest[:16]
        files = self._dependencies | {f"{MODULE_PREFIX}{self.digest}.py": self.file}
        for name, file in files.items():
            path = directory / name
            if not path.exists() or path.read_bytes() != file.content:
                write_file(path, file.content)
        return directory
