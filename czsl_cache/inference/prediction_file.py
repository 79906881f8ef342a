"""The CSV file of predictions, which is written incrementally."""

import shutil
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from ..artifacts.run import Run
from ..errors import RunError, format_count
from ..images.decoding import compute_content_keys
from ..runtime.logging import logger
from ..storage.outputs import OutputFile, hash_file
from ..storage.tables import format_csv
from .inputs import is_embeddings_file
from .predictions import ImagePrediction
from .tables import PredictionTable


class PredictionFile:
    """An output that replaces a file only if the run and every predicted image of that file are inputs again."""

    def __init__(self, path: Path, run: Run, image_paths: list[str], overwrite: bool) -> None:
        """Raise `UserError` if the file at `path` would be lost."""
        self._image_ids = _identify_files(image_paths)
        self._sources = {run.id, *self._image_ids.values()}
        self._output = OutputFile(path, "predictions", self._sources, overwrite)
        self._output.check()

    @contextmanager
    def open_writer(self, table: PredictionTable) -> Iterator[Callable[[ImagePrediction], None]]:
        """Yield a function that appends a result. The file is replaced only if the block completes.

        Until then the rows are in a new file `NAME.partial.csv`, which an exception or a killed process leaves.
        """
        output = self._output
        partial_file = _PartialFile(output.path)
        predicted_count = 0

        def append_result(result: ImagePrediction) -> None:
            nonlocal predicted_count
            partial_file.append_rows(table.format_rows(result))
            if "error" in result:  # Its row holds no prediction, so the image may be repaired or removed.
                self._sources.discard(self._image_ids[result["image"]])
            else:
                predicted_count += 1

        try:
            partial_file.append_rows([table.header])
            yield append_result
            with output.replace() as temporary_path:
                shutil.copyfile(partial_file.path, temporary_path)
        except BaseException:
            if predicted_count:
                partial_file.close()
                images = format_count(predicted_count, "predicted image")
                logger.warning(f"{output.path} was not written. {partial_file.path} has the rows of {images}.")
            else:
                partial_file.delete()
            raise
        partial_file.delete()


class _PartialFile:
    """A new CSV file beside `output_path`. Once closed, it ends with the last rows that were completely written."""

    def __init__(self, output_path: Path) -> None:
        output_path.parent.mkdir(parents=True, exist_ok=True)
        for number in count(1):
            suffix = "" if number == 1 else f"-{number}"
            self.path = output_path.with_stem(f"{output_path.stem}.partial{suffix}")
            with suppress(FileExistsError):
                self._file = self.path.open("xb", buffering=0)
                break
        self._complete_size = 0

    def append_rows(self, rows: Sequence[Sequence[object]]) -> None:
        content = format_csv(rows).encode("utf-8" if self._complete_size else "utf-8-sig", "replace")
        try:
            written_count = 0
            while written_count < len(content):  # A full disk first shortens a write, and fails only the next.
                written_count += self._file.write(content[written_count:])
        except OSError as error:
            raise RunError(f"Could not write {self.path}: {error.strerror}.") from error
        self._complete_size += len(content)

    def close(self) -> None:
        self._file.truncate(self._complete_size)
        self._file.close()

    def delete(self) -> None:
        self._file.close()
        self.path.unlink()


def _identify_files(paths: list[str]) -> dict[str, str]:
    """Return, by path, a digest of the file's content, with its number among the copies of that content."""
    if any(map(is_embeddings_file, paths)):  # It may exceed the size limit of an image.
        digests = [hash_file(Path(path)) for path in paths]
    else:
        digests = compute_content_keys(list(paths))

    copy_counts: Counter[str] = Counter()
    ids = {}
    for path, digest in dict(zip(paths, digests, strict=True)).items():
        copy_counts[digest] += 1
        ids[path] = f"{digest} {copy_counts[digest]}"
    return ids
