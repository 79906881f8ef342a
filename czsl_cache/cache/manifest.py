"""The manifest maps the image names of a directory to content keys.

It lets training find features without the image files, and avoids hashing unchanged files.
A file that is present always overrides its entry.
"""

import hashlib
import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypedDict

import numpy as np

from ..data.dataset import Dataset
from ..images.decoding import compute_content_key, compute_content_keys
from ..storage.documents import read_json, write_json
from ..storage.locks import create_lock
from .shards import KEY_DTYPE

FORMAT = 1
DIRECTORY = "images"
_UNKNOWN_ENTRY = ("", "")


class ManifestSummary(TypedDict):
    format: int
    sets: dict[str, dict[str, str]]
    """The `name` and the `labels` digest of each label file, by source."""
    skipped: dict[str, str]
    embeddings: dict[str, str]


class Manifest(ManifestSummary):
    images: dict[str, tuple[str, str]]
    """The content key and the file fingerprint, by image name."""


@dataclass
class ImageIndex:
    """The content key, path and file fingerprint of each row of a data set."""

    keys: np.ndarray
    """Empty where the content is unknown."""
    paths: list[str | None]
    fingerprints: list[str]
    """The size and times of each file when it was hashed."""
    skipped: dict[str, str]
    """The images skipped at extraction, with the error of each."""
    embedding_digests: dict[str, str] = field(default_factory=dict)
    """The digest of each imported embedding that several images share, by image name."""
    unhashed: dict[int, str] = field(default_factory=dict)
    """The current fingerprint of each row whose file is new or modified. Its other fields are still the manifest's."""

    @property
    def file_count(self) -> int:
        return len(self.paths) - self.paths.count(None)

    def get_current_keys(self) -> np.ndarray:
        """Return `keys`, with an empty key for each unhashed row."""
        keys = self.keys.copy()
        keys[list(self.unhashed)] = b""
        return keys

    def record_key(self, row: int, name: str, key: str) -> None:
        """Record the content key of the image `name`. What was known about any other content is discarded."""
        if self.keys[row] != key.encode():
            self.skipped.pop(name, None)
            self.embedding_digests.pop(name, None)
        self.keys[row] = key
        self.fingerprints[row] = self.unhashed.pop(row, self.fingerprints[row])

    def hash_files(self, dataset: Dataset, rows: list[int]) -> None:
        for row, key in zip(rows, compute_content_keys([self.paths[row] for row in rows]), strict=True):
            self.record_key(row, dataset.images[row], key)


def list_manifest_paths(cache: Path) -> list[Path]:
    return sorted((cache / DIRECTORY).glob("*.json"))


def read_manifest(path: Path) -> Manifest:
    """Return the manifest at `path`, or an empty manifest if there is no file."""
    # `read_summary` relies on `skipped` following `images`.
    manifest = Manifest(sets={}, images={}, skipped={}, format=FORMAT, embeddings={})
    return manifest | read_json(path, FORMAT, with_checksum=True) if path.exists() else manifest


def read_summary(path: Path) -> ManifestSummary:
    """Return a manifest without parsing its `images`, which take 0.3 s for 300,000 entries."""

    def remove_images(text: bytes) -> bytes:
        # No name can match these delimiters: its quotes are escaped, and an image's value is never an object.
        start = text.find(b', "images": {')
        end = text.rfind(b', "skipped": {')
        return text[:start] + text[end:] if 0 < start < end else text

    return {"embeddings": {}} | read_json(path, FORMAT, with_checksum=True, filter_bytes=remove_images)


def get_manifest_path(cache: Path, dataset: Dataset) -> Path:
    return _get_root_manifest_path(cache, dataset.roots[0])


def _get_root_manifest_path(cache: Path, root: Path) -> Path:
    return cache / DIRECTORY / f"{hashlib.sha256(os.fsencode(root)).hexdigest()[:16]}.json"


def list_cached_images(cache: Path, root: Path, name: str) -> list[str]:
    """Return the image names extracted from the directory `root` or, if it was moved, for the data set `name`."""
    paths = [_get_root_manifest_path(cache, root)]
    if not paths[0].exists():
        paths = [
            path
            for path in list_manifest_paths(cache)
            if any(entry["name"] == name for entry in read_summary(path)["sets"].values())
        ]
    return sorted({image for path in paths for image in read_manifest(path)["images"]})


def _hash_labels(dataset: Dataset) -> str:
    labels = dataset.images.tolist(), dataset.attrs, dataset.objs, dataset.pair.tolist()
    return compute_content_key(repr(labels).encode())


def _find_moved_manifest(cache: Path, dataset: Dataset, index: ImageIndex) -> Manifest | None:
    """Return the manifest of the directory from which a data set was moved without some of its images.

    It must have the same labels, and the same content for every file that is present. Those files are hashed if any
    manifest has the same labels.
    """
    labels = _hash_labels(dataset)
    names = dataset.images.tolist()
    matches = {}
    for path in list_manifest_paths(cache):
        if any(entry["labels"] == labels for entry in read_summary(path)["sets"].values()):
            index.hash_files(dataset, list(index.unhashed))
            keys = index.keys.astype(str).tolist()
            manifest = read_manifest(path)
            recorded = tuple(manifest["images"].get(name, _UNKNOWN_ENTRY)[0] for name in names)
            if any(recorded) and all(key in ("", other) for key, other in zip(keys, recorded, strict=True)):
                matches[recorded] = manifest
    return next(iter(matches.values())) if len(matches) == 1 else None


def _get_fingerprint(name: str, path: str) -> str:
    status = os.stat(path)
    # The suffix is the version of the content key of TIFF files.
    suffix = " 2" if name.lower().endswith((".tif", ".tiff")) else ""
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}{suffix}"


def index_images(cache: Path, dataset: Dataset) -> ImageIndex:
    """Return the content key of each image: from its file if that is present, otherwise from the manifest."""
    index = scan_images(cache, dataset)
    index.hash_files(dataset, list(index.unhashed))
    return index


def scan_images(cache: Path, dataset: Dataset) -> ImageIndex:
    """Return the index of a data set, with its new and modified files `unhashed`.

    They are hashed only if that decides whether the manifest's keys of absent files are valid.
    """
    names = dataset.images.tolist()
    manifest = read_manifest(get_manifest_path(cache, dataset))
    entries = [manifest["images"].get(name, _UNKNOWN_ENTRY) for name in names]
    index = ImageIndex(
        keys=np.array([key for key, _ in entries], KEY_DTYPE),
        paths=list(map(dataset.create_image_reader().find_path, names)),
        fingerprints=[fingerprint for _, fingerprint in entries],
        skipped=_select_names(manifest["skipped"], names),
        embedding_digests=_select_names(manifest["embeddings"], names),
    )
    absent_rows = []
    for row, path in enumerate(index.paths):
        if path is None:
            absent_rows.append(row)
        elif (fingerprint := _get_fingerprint(names[row], path)) != index.fingerprints[row]:
            index.unhashed[row] = fingerprint

    if absent_rows and _holds_another_dataset(dataset, index):
        for row in absent_rows:
            index.keys[row], index.fingerprints[row] = _UNKNOWN_ENTRY
    elif absent_rows and not manifest["images"] and (moved := _find_moved_manifest(cache, dataset, index)):
        for row in absent_rows:
            index.keys[row], index.fingerprints[row] = moved["images"].get(names[row], _UNKNOWN_ENTRY)
        index.skipped = _select_names(moved["skipped"], names)
        index.embedding_digests = _select_names(moved["embeddings"], names)
    return index


def _select_names(entries: dict[str, str], names: list[str]) -> dict[str, str]:
    return {name: entries[name] for name in names if name in entries} if entries else {}


def _holds_another_dataset(dataset: Dataset, index: ImageIndex) -> bool:
    """Return whether over half of the files have been replaced. They are hashed if that many were modified."""
    modified_rows = [row for row in index.unhashed if index.fingerprints[row]]
    if 2 * len(modified_rows) <= len(dataset):
        return False
    recorded_keys = index.keys[modified_rows]
    index.hash_files(dataset, modified_rows)
    replaced_count = int(np.count_nonzero(index.keys[modified_rows] != recorded_keys))
    return 2 * replaced_count > len(dataset)


def update_manifest(cache: Path, dataset: Dataset, image_index: ImageIndex, rows: Sequence[int] | None = None) -> None:
    """Add a data set's images, or only `rows`, to the manifest of its directory, which the label files there share.

    An unhashed row keeps any entry that it has, since another process may have hashed it.
    """
    path = get_manifest_path(cache, dataset)
    names = dataset.images.tolist()
    keys = image_index.keys.astype(str).tolist()
    with create_lock(path.with_suffix(".lock")):
        manifest = read_manifest(path)
        manifest["sets"][dataset.source] = {"name": dataset.name, "labels": _hash_labels(dataset)}
        updated_names = []
        for row in range(len(names)) if rows is None else rows:
            if row in image_index.unhashed:
                manifest["images"].setdefault(names[row], _UNKNOWN_ENTRY)
            else:
                manifest["images"][names[row]] = keys[row], image_index.fingerprints[row]
                updated_names.append(names[row])
        _delete_keys(updated_names, manifest["skipped"], manifest["embeddings"])
        manifest["skipped"] |= _select_names(image_index.skipped, updated_names)
        manifest["embeddings"] |= _select_names(image_index.embedding_digests, updated_names)
        write_json(path, manifest, with_checksum=True)


def remove_entries(path: Path, sources: Collection[str], names: Collection[str]) -> None:
    """Remove label files and image names from the manifest at `path`, and delete it if no image remains."""
    with create_lock(path.with_suffix(".lock")):
        manifest = read_manifest(path)
        _delete_keys(sources, manifest["sets"])
        _delete_keys(names, manifest["images"], manifest["skipped"], manifest["embeddings"])
        if manifest["images"]:
            write_json(path, manifest, with_checksum=True)
        else:
            path.unlink(missing_ok=True)


def _delete_keys(keys: Collection[str], *sections: dict[str, Any]) -> None:
    for section in sections:
        for key in section.keys() & keys:
            del section[key]
