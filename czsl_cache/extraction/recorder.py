"""Recording what reading the files has shown: their content keys, and which of them are unreadable."""

import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ..cache.indexing import ImageIndex, update_manifest
from ..data.dataset import Dataset
from ..errors import UserError, format_items, format_parameter
from ..images.decoding import contains_keys
from ..runtime.logging import logger
from .decoder import DecodedFile
from .writer import FLUSH_SECONDS


class FileRecorder:
    """Updates `index` and, unless `cache_directory` is None, the manifest.

    Other ranks update the manifest too, so after its first save it writes only the rows that it has changed.
    """

    def __init__(self, dataset: Dataset, index: ImageIndex, cache_directory: Path | None, store_ids: list[str]) -> None:
        self._dataset = dataset
        self._index = index
        self._cache_directory = cache_directory
        self._errors: dict[int, str] = {}
        self._readable_keys: set[bytes] = set()
        self._unsaved_rows: list[int] = []
        self._save_time = time.monotonic()
        if cache_directory:
            update_manifest(cache_directory, dataset, index, store_ids=store_ids)

    def record_files(self, rows: Sequence[int], files: Sequence[DecodedFile]) -> None:
        """Record the result of reading each row's file. The manifest is saved as often as shards are."""
        index = self._index
        for row, file in zip(rows, files, strict=True):
            if row in index.unhashed or not index.keys[row]:
                index.record_key(row, self._dataset.images[row], file.key)
                self._unsaved_rows.append(row)
            if file.error:
                self._errors[row] = file.error
            elif index.keys[row] != file.key.encode():
                self._errors[row] = "changed during the extraction"
            else:
                self._readable_keys.add(index.keys[row])
        if time.monotonic() - self._save_time > FLUSH_SECONDS:
            self.save_manifest()

    def is_readable(self, row: int) -> bool:
        return row not in self._errors

    def save_manifest(self) -> None:
        if self._cache_directory and self._unsaved_rows:
            update_manifest(self._cache_directory, self._dataset, self._index, self._unsaved_rows)
        self._unsaved_rows = []
        self._save_time = time.monotonic()

    def report_unreadable(self, is_own: np.ndarray, encoded_keys: np.ndarray, skip_unreadable: bool) -> None:
        """Update the skipped images among the rows in the mask `is_own`, and report every newly unreadable one.

        An image with one of the sorted `encoded_keys` has all its features, and needs no file.
        """
        index = self._index
        names = self._dataset.images
        keys = index.get_current_keys()
        unencoded_rows = np.flatnonzero(is_own & ~contains_keys(encoded_keys, keys))
        errors = self._collect_errors(unencoded_rows.tolist(), keys.tolist())
        new_errors = {row: reason for row, reason in errors.items() if names[row] not in index.skipped}
        lines = [f"{names[row]}: {reason}" for row, reason in new_errors.items()]
        if len(lines) == len(names):
            raise UserError(
                f"None of the images can be read. Names are relative to {self._dataset.roots[0]}:"
                + format_items(lines, 5)
            )

        skipped_rows = [row for row in np.flatnonzero(is_own).tolist() if names[row] in index.skipped]
        recovered_rows = [row for row in skipped_rows if keys[row] in self._readable_keys]
        for row in recovered_rows:
            index.skipped.pop(names[row], None)
        self._unsaved_rows += recovered_rows
        if skip_unreadable:
            index.skipped |= {names[row]: reason for row, reason in new_errors.items()}
            self._unsaved_rows += new_errors
        self.save_manifest()

        if recovered_rows:
            logger.info(
                f"{len(recovered_rows):,} images that were skipped can now be read, and are no longer excluded."
            )
        if still_skipped := [f"{names[row]}: {reason}" for row, reason in errors.items() if row not in new_errors]:
            logger.info(f"Still unreadable, and skipped as before:{format_items(still_skipped)}")
        if lines and not skip_unreadable:
            raise UserError(
                f"{len(lines):,} of the images cannot be read. The others are cached. Repair these and extract again, "
                f"or pass {format_parameter('skip_unreadable', True)} to exclude them:{format_items(lines, None)}"
            )
        if lines:
            logger.info(f"Skipped, and recorded in the cache:{format_items(lines, None)}")

    def _collect_errors(self, rows: list[int], keys: list[bytes]) -> dict[int, str]:
        """Return the error of each unreadable one of `rows`. Copies share their error, and need only one file."""
        paths = self._index.paths
        errors_by_key = {keys[row]: reason for row, reason in self._errors.items() if keys[row]}
        present_keys = {key for key, path in zip(keys, paths, strict=True) if key and path}
        errors = {}
        for row in rows:
            if reason := self._errors.get(row) or errors_by_key.get(keys[row]):
                errors[row] = reason
            elif paths[row] is None and keys[row] not in present_keys:
                errors[row] = "no such file"
        return errors
