"""The CSV file of predictions, which is written incrementally."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from ..artifacts.run import Run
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

        After an exception, the predictions so far are kept in a new file `NAME.partial.csv`, whose path is logged.
        """
        output = self._output
        predicted_count = 0
        with output.replace() as temporary_path:
            try:
                with temporary_path.open("w", encoding="utf-8-sig", errors="replace", newline="") as file:

                    def append_result(result: ImagePrediction) -> None:
                        nonlocal predicted_count
                        file.write(format_csv(table.format_rows(result)))
                        if "error" in result:  # Its row holds no prediction, so the file may be repaired or removed.
                            self._sources.discard(self._image_ids[result["image"]])
                        else:
                            predicted_count += 1

                    file.write(format_csv([table.header]))
                    yield append_result
                output.check()  # The file may have been created or edited during a long job.
            except BaseException:
                if predicted_count:
                    path = temporary_path.rename(_allocate_partial_path(output.path))
                    logger.warning(
                        f"{output.path} was not written. The {predicted_count:,} predicted images are in {path}."
                    )
                raise


def _identify_files(paths: list[str]) -> dict[str, str]:
    """Return, by path, the file's name with a digest of its content."""
    if any(map(is_embeddings_file, paths)):  # It may exceed the size limit of an image.
        digests = [hash_file(Path(path)) for path in paths]
    else:
        digests = compute_content_keys(list(paths))
    return {path: f"{Path(path).name} {digest}" for path, digest in zip(paths, digests, strict=True)}


def _allocate_partial_path(path: Path) -> Path:
    candidate = path.with_stem(f"{path.stem}.partial")
    number = 1
    while candidate.exists():
        number += 1
        candidate = path.with_stem(f"{path.stem}.partial-{number}")
    return candidate
