"""The manifest maps the image names of a directory to content keys.

It lets training find features without the image files, and avoids hashing unchanged files.
A file that is present always overrides its entry.
"""

import hashlib
import os
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypedDict

import numpy as np

from ..data.dataset import Dataset
from ..data.images import compute_content_key, compute_content_keys
from ..data.locator import Locator
from ..storage.documents import read_json, write_json
from ..storage.locks import create_lock
from .shards import KEY_DTYPE

FORMAT = 1
DIRECTORY = "images"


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

    @property
    def file_count(self) -> int:
        return len(self.paths) - self.paths.count(None)


def list_manifest_paths(cache: Path) -> list[Path]:
    return sorted((cache / DIRECTORY).glob("*.json"))


def read_manifest(path: Path) -> Manifest:
    """Return the manifest at `path`, or an empty manifest if there is no file."""
    # `read_summary` relies on `skipped` following `images`.
    manifest = Manifest(sets={}, images={}, skipped={}, format=FORMAT, embeddings={})
    return manifest | read_json(path, FORMAT, sealed=True) if path.exists() else manifest


def read_summary(path: Path) -> ManifestSummary:
    """Return a manifest without parsing its `images`, which take 0.3 s for 300,000 entries."""

    def remove_images(text: bytes) -> bytes:
        # No name can match these delimiters: its quotes are escaped, and an image's value is never an object.
        start, end = text.find(b', "images": {'), text.rfind(b', "skipped": {')
        return text[:start] + text[end:] if 0 < start < end else text

    return {"embeddings": {}} | read_json(path, FORMAT, sealed=True, abridge=remove_images)


def get_manifest_path(cache: Path, dataset: Dataset) -> Path:
    return _get_root_manifest_path(cache, dataset.roots[0])


def _get_root_manifest_path(cache: Path, root: Path) -> Path:
    return cache / DIRECTORY / f"{hashlib.sha256(os.fsencode(root)).hexdigest()[:16]}.json"


def list_cached_images(cache: Path, root: Path, name: str) -> list[str]:
    """Return the image names extracted from the directory `root` or, if it was moved, for the data set `name`."""
    paths = (
        [path]
        if (path := _get_root_manifest_path(cache, root)).exists()
        else [
            other
            for other in list_manifest_paths(cache)
            if any(entry["name"] == name for entry in read_summary(other)["sets"].values())
        ]
    )
    return sorted({image for path in paths for image in read_manifest(path)["images"]})


def _hash_labels(dataset: Dataset) -> str:
    labels = dataset.images.tolist(), dataset.attrs, dataset.objs, dataset.pair.tolist()
    return compute_content_key(repr(labels).encode())


def _find_moved_manifest(cache: Path, dataset: Dataset, keys: list[str]) -> Manifest | None:
    """Return the manifest of the directory from which a data set was moved without some of its images.

    It must have the same labels, and the same content for every file that is present (non-empty in `keys`).
    """
    labels, names = _hash_labels(dataset), dataset.images.tolist()
    matches = {}
    for path in list_manifest_paths(cache):
        if any(entry["labels"] == labels for entry in read_summary(path)["sets"].values()):
            manifest = read_manifest(path)
            recorded = tuple(manifest["images"].get(name, ("", ""))[0] for name in names)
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
    locator, names = Locator(dataset.roots), dataset.images.tolist()
    paths = [locator.find(name) for name in names]
    manifest = read_manifest(get_manifest_path(cache, dataset))
    keys, fingerprints = map(list, zip(*(manifest["images"].get(name, ("", "")) for name in names), strict=True))
    current = ((row, _get_fingerprint(names[row], path)) for row, path in enumerate(paths) if path)
    stale = {row: fingerprint for row, fingerprint in current if fingerprint != fingerprints[row]}
    changed, replaced_count = set(), 0
    for row, key in zip(stale, compute_content_keys([paths[row] for row in stale]), strict=True):
        if key != keys[row]:
            changed.add(names[row])
            replaced_count += bool(fingerprints[row])
        keys[row], fingerprints[row] = key, stale[row]

    absent_rows = [row for row, path in enumerate(paths) if not path]
    if 2 * replaced_count > len(names):  # The directory now holds another data set.
        for row in absent_rows:
            keys[row], fingerprints[row] = "", ""
    elif absent_rows and not manifest["images"] and (moved := _find_moved_manifest(cache, dataset, keys)):
        manifest, changed = moved, set()
        for row in absent_rows:
            keys[row], fingerprints[row] = moved["images"].get(names[row], ("", ""))

    def select_current(entries: dict[str, str]) -> dict[str, str]:
        return {name: entries[name] for name in names if name in entries and name not in changed} if entries else {}

    skipped, digests = select_current(manifest["skipped"]), select_current(manifest["embeddings"])
    return ImageIndex(np.array(keys, KEY_DTYPE), paths, fingerprints, skipped, digests)


def update_manifest(cache: Path, dataset: Dataset, image_index: ImageIndex) -> None:
    """Add a data set's images to the manifest of its directory, which the label files there share."""
    path, names = get_manifest_path(cache, dataset), dataset.images.tolist()
    with create_lock(path.with_suffix(".lock")):
        manifest = read_manifest(path)
        manifest["sets"][dataset.source] = {"name": dataset.name, "labels": _hash_labels(dataset)}
        entries = zip(image_index.keys.astype(str).tolist(), image_index.fingerprints, strict=True)
        manifest["images"].update(zip(names, entries, strict=True))
        _delete_keys(names, manifest["skipped"], manifest["embeddings"])
        manifest["skipped"] |= image_index.skipped
        manifest["embeddings"] |= image_index.embedding_digests
        write_json(path, manifest, sealed=True)


def remove_entries(path: Path, sources: Collection[str], names: Collection[str]) -> None:
    """Remove label files and image names from the manifest at `path`, and delete it if no image remains."""
    with create_lock(path.with_suffix(".lock")):
        manifest = read_manifest(path)
        _delete_keys(sources, manifest["sets"])
        _delete_keys(names, manifest["images"], manifest["skipped"], manifest["embeddings"])
        if manifest["images"]:
            write_json(path, manifest, sealed=True)
        else:
            path.unlink(missing_ok=True)


def _delete_keys(keys: Collection[str], *sections: dict[str, Any]) -> None:
    for section in sections:
        for key in section.keys() & keys:
            del section[key]
