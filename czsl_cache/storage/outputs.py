"""Output files at paths that the user chooses, protected from being replaced by mistake."""

import hashlib
import json
import os
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from ..errors import UserError, format_parameter
from .atomic import write_atomically, write_file


@dataclass(frozen=True)
class OutputFile:
    """A file that a command replaces only if it can reproduce it, or with `overwrite`.

    A hidden record beside the file holds digests of its content and of its `sources`. The file is reproducible
    if it is unedited and the command has all the recorded sources.

    Attributes:
        path: The file.
        description: What the file holds, such as "predictions". Outputs with different descriptions never match.
        sources: The inputs that determine the content. A `Path` stands for its resolved location.
        overwrite: Whether to replace any file.
        is_reproducible: Decides from the content when the file has no record.
    """

    path: Path
    description: str
    sources: Collection[str | Path]
    overwrite: bool = False
    is_reproducible: Callable[[Path], bool] = lambda path: False

    @property
    def _record_path(self) -> Path:
        return self.path.with_name(f".{self.path.name}.czsl")

    def check(self) -> None:
        """Raise `UserError` if writing would lose the existing file. Call it before any long computation."""
        if self.overwrite or not self.path.exists():
            return
        if reason := self._find_conflict():
            raise UserError(
                f"{self.path} exists and does not hold {self.description} that this command can reproduce: {reason}. "
                f"Choose another output path, or pass {format_parameter('overwrite', True)} to replace it."
            )

    def _find_conflict(self) -> str | None:
        """Return the reason why the existing file is not reproducible, or None if it is."""
        if not self.path.is_file():
            return "it is not a regular file"
        if self.path.stat().st_size == 0:
            return None

        record = self._read_record()
        if not record:
            return None if self.is_reproducible(self.path) else "there is no record that this command wrote it"
        sources = record.get(_hash_file(self.path))
        if sources is None:
            return "it was edited after it was written"
        if not self._hash_sources().issuperset(sources):
            return "it was written from other inputs"
        return None

    @contextmanager
    def replace(self) -> Iterator[Path]:
        """Yield a temporary path for the new content, then `check` and atomically rename it to `path`."""
        with write_atomically(self.path) as temporary_path:
            yield temporary_path
            digest = _hash_file(temporary_path)
            previous_digest = _hash_file(self.path) if self.path.is_file() else None
            if digest != previous_digest:
                self.check()
            # The previous content stays in the record, in case the process is killed before the rename.
            record = {key: sources for key, sources in self._read_record().items() if key == previous_digest}
            record[digest] = sorted(self._hash_sources())
            write_file(self._record_path, json.dumps(record))

    def write(self, content: str | bytes) -> None:
        with self.replace() as temporary_path:
            temporary_path.write_bytes(content.encode() if isinstance(content, str) else content)

    def _hash_sources(self) -> set[str]:
        names = (source.resolve() if isinstance(source, Path) else source for source in self.sources)
        return {hashlib.sha256(os.fsencode(name)).hexdigest()[:16] for name in (self.description, *names)}

    def _read_record(self) -> dict[str, list[str]]:
        """Return the source digests by content digest; empty if the record is absent or damaged."""
        try:
            return {digest: list(sources) for digest, sources in json.loads(self._record_path.read_bytes()).items()}
        except (OSError, ValueError, TypeError, AttributeError):
            return {}


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
