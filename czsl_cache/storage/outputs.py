"""Output files at paths that the user chooses, protected from being replaced by mistake."""

import hashlib
import json
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from ..errors import UserError, format_parameter
from .atomic import sync_file, write_atomically, write_file


@dataclass(frozen=True)
class OutputFile:
    """A file that a command replaces only if it can reproduce it, or with `overwrite`.

    A hidden record beside the file holds digests of its content and of its `sources`. The file is reproducible
    if it is unedited and the command has all the recorded sources.

    Attributes:
        path: The file.
        description: What the file holds, such as "predictions". Outputs with different descriptions never match.
        sources: Identifiers of the inputs that determine the content.
        overwrite: Whether to replace any file.
        is_reproducible: Decides from the content when the file has no record.
    """

    path: Path
    description: str
    sources: Collection[str]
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
        sources = record.get(hash_file(self.path))
        if sources is None:
            return "it was edited after it was written"
        if missing := set(sources) - self._hash_sources():
            return f"it was written from other inputs, such as runs or images, of which this one lacks {len(missing):,}"
        return None

    @contextmanager
    def replace(self) -> Iterator[Path]:
        """Yield a temporary path for the new content, then `check` and atomically rename it to `path`."""
        with replace_outputs([self]) as (temporary_path,):
            yield temporary_path

    def record_content(self, temporary_path: Path) -> None:
        """`check`, unless the file at `temporary_path` is identical, then record it as the next content."""
        digest = hash_file(temporary_path)
        previous_digest = hash_file(self.path) if self.path.is_file() else None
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
        return {hashlib.sha256(os.fsencode(name)).hexdigest()[:16] for name in (self.description, *self.sources)}

    def _read_record(self) -> dict[str, list[str]]:
        """Return the source digests by content digest; empty if the record is absent or damaged."""
        try:
            return {digest: list(sources) for digest, sources in json.loads(self._record_path.read_bytes()).items()}
        except (OSError, ValueError, TypeError, AttributeError):
            return {}


@contextmanager
def replace_outputs(outputs: Sequence[OutputFile]) -> Iterator[list[Path]]:
    """Yield a temporary path for each of `outputs`, which are useless without the last one, then rename them.

    The last is deleted before any is renamed, and is renamed last. So an interruption never mixes old and new files.
    """
    with ExitStack() as stack:
        temporary_paths = [stack.enter_context(write_atomically(output.path)) for output in reversed(outputs)]
        temporary_paths.reverse()
        yield temporary_paths
        for output, temporary_path in zip(outputs, temporary_paths, strict=True):
            output.record_content(temporary_path)
        if len(outputs) > 1:
            for temporary_path in temporary_paths:  # It is slow, and a full disk may fail it.
                sync_file(temporary_path)
            outputs[-1].path.unlink(missing_ok=True)


def require_distinct_output(out: Path, inputs: Iterable[Path]) -> None:
    """Raise `UserError` if `out` is one of a command's `inputs`, which even `overwrite` does not replace."""
    for path in inputs:
        if out.exists() and path.exists() and out.samefile(path):
            raise UserError(f"{format_parameter('out')} would overwrite {path}. Choose another name.")


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
