"""The content key of each row of a data set, from its file or from a manifest. A file always overrides its entry."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from ..data.dataset import Dataset
from ..errors import RunError
from ..images.decoding import compute_content_keys
from ..images.embedded import stat_image
from ..images.files import scan_image_files
from .imported_keys import find_import
from .manifest import (
    UNKNOWN_ENTRY,
    Manifest,
    delete_keys,
    edit_manifest,
    get_directory_manifest_path,
    has_labels,
    hash_labels,
    list_manifest_paths,
    read_manifest,
    register_source,
)
from .shards import KEY_DTYPE


@dataclass
class ImageIndex:
    """The content key, path and file fingerprint of each row of a data set."""

    keys: np.ndarray
    """Empty where the content is unknown."""
    paths: list[str | None]
    fingerprints: list[str]
    """The size and times of each file when it was hashed. It is empty for an imported key."""
    skipped: dict[str, str]
    """The images skipped at extraction, with the error of each."""
    embedding_digests: dict[str, str] = field(default_factory=dict)
    """The digest of each imported embedding that several images without a file share, by image name."""
    unhashed: dict[int, str] = field(default_factory=dict)
    """The current fingerprint of each row whose file is new or modified. Its other fields are still the manifest's."""
    absent_names: list[str] | None = None
    """The names in the directory's manifest that have no file; None unless a description listed the directory."""
    is_manifest_outdated: bool = False
    """Whether the directory's files differ from its manifest."""

    def get_current_keys(self) -> np.ndarray:
        """Return `keys`, with an empty key for each unhashed row."""
        keys = self.keys.copy()
        keys[list(self.unhashed)] = b""
        return keys

    def record_key(self, row: int, name: str, key: str) -> None:
        """Record the content key of the image `name`. What was known about any other content is discarded."""
        if self.keys[row] != key.encode():
            self.skipped.pop(name, None)
        self.keys[row] = key
        self.fingerprints[row] = self.unhashed.pop(row, self.fingerprints[row])

    def hash_files(self, dataset: Dataset, rows: list[int]) -> None:
        for row, key in zip(rows, compute_content_keys([self.paths[row] for row in rows]), strict=True):
            self.record_key(row, dataset.images[row], key)

    def adopt_imported_keys(self, dataset: Dataset, rows: Sequence[int], manifest: Manifest) -> None:
        """Give `rows` the keys of the import that `manifest` records."""
        names = dataset.images[list(rows)].tolist()
        for row, name in zip(rows, names, strict=True):
            self.keys[row] = manifest["images"].get(name, UNKNOWN_ENTRY)[0]
        delete_keys([name for name, key in zip(names, self.keys[list(rows)], strict=True) if key], self.skipped)
        self.embedding_digests = _select_names(manifest["embeddings"], names)


def index_images(cache: Path, dataset: Dataset) -> ImageIndex:
    """Return the content key of each image: from its file if that is present, otherwise from a manifest."""
    index = scan_images(cache, dataset)
    index.hash_files(dataset, list(index.unhashed))
    return index


def scan_images(cache: Path, dataset: Dataset) -> ImageIndex:
    """Return the index of a data set, with its new and modified files `unhashed`.

    They are hashed only if that decides whether the manifest's keys of absent files are valid.
    """
    names = dataset.images.tolist()
    manifest = read_manifest(get_directory_manifest_path(cache, dataset))
    entries = [_get_file_entry(manifest, name) for name in names]
    index = ImageIndex(
        keys=np.array([key for key, _ in entries], KEY_DTYPE),
        paths=list(map(dataset.create_image_reader().find_path, names)),
        fingerprints=[fingerprint for _, fingerprint in entries],
        skipped=_select_names(manifest["skipped"], names),
    )
    absent_rows = []
    for row, path in enumerate(index.paths):
        if path is None:
            absent_rows.append(row)
        elif (fingerprint := _get_fingerprint(names[row], path)) != index.fingerprints[row]:
            index.unhashed[row] = fingerprint

    if dataset.has_description_file and not absent_rows:
        index.absent_names = _list_absent_names(dataset, manifest)
    has_other_files = index.absent_names not in (None, manifest["absent"])
    index.is_manifest_outdated = has_other_files or bool(index.unhashed)
    if absent_rows:
        _resolve_absent_rows(cache, dataset, index, absent_rows, has_manifest=bool(manifest["images"]))
    return index


def _get_file_entry(manifest: Manifest, name: str) -> tuple[str, str]:
    """Return the key and the fingerprint of the file that had this name. An imported key is not a file's."""
    key, fingerprint = manifest["images"].get(name, UNKNOWN_ENTRY)
    return (key, fingerprint) if fingerprint else UNKNOWN_ENTRY


def _get_fingerprint(name: str, path: str) -> str:
    status = stat_image(path)
    # The last number is the version of the content keys. Only a JPEG's has never changed.
    version = "" if name.lower().endswith((".jpg", ".jpeg")) else " 3"
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}{version}"


def _select_names(entries: dict[str, str], names: list[str]) -> dict[str, str]:
    return {name: entries[name] for name in names if name in entries} if entries else {}


def _list_absent_names(dataset: Dataset, manifest: Manifest) -> list[str]:
    other_names = manifest["images"].keys() - dataset.images.tolist()
    return sorted(other_names.difference(scan_image_files(dataset.roots[0]))) if other_names else []


def _resolve_absent_rows(cache: Path, dataset: Dataset, index: ImageIndex, rows: list[int], has_manifest: bool) -> None:
    """Give each of `rows`, which have no file, the key of its former file or of its imported embedding."""
    names = dataset.images.tolist()
    if _holds_another_dataset(dataset, index):
        for row in rows:
            index.keys[row], index.fingerprints[row] = UNKNOWN_ENTRY
    elif not has_manifest and (moved := _find_moved_manifest(cache, dataset, index)):
        for row in rows:
            index.keys[row], index.fingerprints[row] = _get_file_entry(moved, names[row])
        index.skipped = _select_names(moved["skipped"], names)

    unknown_rows = [row for row in rows if not index.fingerprints[row]]
    if unknown_rows and (imported := find_import(cache, dataset)):
        index.adopt_imported_keys(dataset, unknown_rows, imported)


def _holds_another_dataset(dataset: Dataset, index: ImageIndex) -> bool:
    """Return whether over half of the files have been replaced. They are hashed if that many were modified."""
    modified_rows = [row for row in index.unhashed if index.fingerprints[row]]
    if 2 * len(modified_rows) <= len(dataset):
        return False
    recorded_keys = index.keys[modified_rows]
    index.hash_files(dataset, modified_rows)
    replaced_count = int(np.count_nonzero(index.keys[modified_rows] != recorded_keys))
    return 2 * replaced_count > len(dataset)


def _find_moved_manifest(cache: Path, dataset: Dataset, index: ImageIndex) -> Manifest | None:
    """Return the manifest of the directory from which a data set was moved without some of its images.

    It must have the same labels, and the same content for every file that is present. Those files are hashed if any
    manifest has the same labels.
    """
    labels_digest = hash_labels(dataset)
    names = dataset.images.tolist()
    matches = {}
    for path in list_manifest_paths(cache):
        if has_labels(path, labels_digest):
            index.hash_files(dataset, list(index.unhashed))
            keys = index.keys.astype(str).tolist()
            manifest = read_manifest(path)
            recorded = tuple(_get_file_entry(manifest, name)[0] for name in names)
            if any(recorded) and all(key in ("", other) for key, other in zip(keys, recorded, strict=True)):
                matches[recorded] = manifest
    return next(iter(matches.values())) if len(matches) == 1 else None


def update_manifest(
    cache: Path,
    dataset: Dataset,
    index: ImageIndex,
    rows: Sequence[int] | None = None,
    store_ids: Collection[str] = (),
) -> None:
    """Add a data set, with all its images or only `rows`, to the manifest that its directory's label files share."""
    has_files = any(index.paths) or any(index.fingerprints)
    if not has_files:
        return
    with edit_manifest(get_directory_manifest_path(cache, dataset)) as manifest:
        register_source(manifest, dataset, store_ids)
        _record_files(manifest, dataset, index, range(len(dataset)) if rows is None else rows)


def refresh_manifest(cache: Path, dataset: Dataset, index: ImageIndex) -> None:
    """Record the files that were added, modified, renamed or deleted since the last command.

    Otherwise their earlier state would return when the images are removed. A read-only cache is left as it is.
    """
    if not index.is_manifest_outdated:
        return
    with suppress(OSError, RunError), edit_manifest(get_directory_manifest_path(cache, dataset)) as manifest:
        if dataset.source in manifest["sets"]:
            register_source(manifest, dataset)
        _record_files(manifest, dataset, index, range(len(dataset)))


def _record_files(manifest: Manifest, dataset: Dataset, index: ImageIndex, rows: Sequence[int]) -> None:
    """An unhashed row keeps any entry that it has, since another process may have hashed it."""
    names = dataset.images.tolist()
    keys = index.keys.astype(str).tolist()
    updated_names = []
    for row in rows:
        name = names[row]
        if row in index.unhashed:
            manifest["images"].setdefault(name, UNKNOWN_ENTRY)
            continue
        updated_names.append(name)
        if index.fingerprints[row]:
            manifest["images"][name] = keys[row], index.fingerprints[row]
        elif _get_file_entry(manifest, name) != UNKNOWN_ENTRY:  # The directory now holds another data set.
            del manifest["images"][name]

    delete_keys(updated_names, manifest["skipped"])
    manifest["skipped"] |= _select_names(index.skipped, updated_names)
    if index.absent_names is not None:
        manifest["absent"] = index.absent_names
    elif manifest["absent"]:
        present_names = {name for name, path in zip(names, index.paths, strict=True) if path}
        manifest["absent"] = [name for name in manifest["absent"] if name not in present_names]
