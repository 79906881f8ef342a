"""A manifest maps image names to content keys.

That of a directory lets training find features without the image files, and avoids hashing unchanged files. That of a
label file has the keys of imported embeddings whose images have no file, since such names mean nothing outside it.
"""

import hashlib
import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NotRequired, TypedDict

from ..data.dataset import Dataset
from ..images.decoding import compute_content_key
from ..storage.documents import read_json, write_json
from ..storage.locks import create_lock

FORMAT = 1
DIRECTORY = "images"
UNKNOWN_ENTRY = ("", "")


class SourceEntry(TypedDict):
    name: str
    labels: str
    """The result of `hash_labels`."""
    stores: NotRequired[list[str]]
    """The stores that were filled for it, by ID, the latest first."""


class ManifestSummary(TypedDict):
    format: int
    sets: dict[str, SourceEntry]
    """The label files, by source."""
    skipped: dict[str, str]
    embeddings: dict[str, str]


class Manifest(ManifestSummary):
    images: dict[str, tuple[str, str]]
    """The content key and the file fingerprint, by image name. An imported key has no fingerprint."""
    absent: list[str]
    """The names of `images` that had no file when the directory was last listed."""
    labels: dict[str, tuple[str, str]]
    """In a label file's manifest, each image's normalized attribute and object at the import."""


def list_manifest_paths(cache: Path) -> list[Path]:
    return sorted((cache / DIRECTORY).glob("*.json"))


def get_manifest_path(cache: Path, owner: Path) -> Path:
    """Return the path of the manifest of an image directory or a label file."""
    return cache / DIRECTORY / f"{hashlib.sha256(os.fsencode(owner)).hexdigest()[:16]}.json"


def get_directory_manifest_path(cache: Path, dataset: Dataset) -> Path:
    return get_manifest_path(cache, dataset.roots[0])


def get_import_manifest_path(cache: Path, dataset: Dataset) -> Path:
    # The suffix distinguishes a directory in the field's layout from the same directory as a root of images.
    return get_manifest_path(cache, Path(dataset.label_path or dataset.source, ".import"))


def read_manifest(path: Path) -> Manifest:
    """Return the manifest at `path`, or an empty manifest if there is no file."""
    # `read_summary` relies on the order of the keys.
    manifest = Manifest(sets={}, images={}, absent=[], labels={}, skipped={}, format=FORMAT, embeddings={})
    return manifest | read_json(path, FORMAT, with_checksum=True) if path.exists() else manifest


def read_summary(path: Path) -> ManifestSummary:
    """Return a manifest without parsing the sections that list every image, which take 0.3 s for 300,000 entries."""

    def remove_images(text: bytes) -> bytes:
        # No name can match these delimiters: its quotes are escaped, and an image's value is never an object.
        start = text.find(b', "images": {')
        end = text.rfind(b', "skipped": {')
        return text[:start] + text[end:] if 0 < start < end else text

    return {"embeddings": {}} | read_json(path, FORMAT, with_checksum=True, filter_bytes=remove_images)


@contextmanager
def edit_manifest(path: Path) -> Iterator[Manifest]:
    """Yield the manifest at `path` under its lock, then write it, or delete it if it has no image."""
    with create_lock(path.with_suffix(".lock")):
        manifest = read_manifest(path)
        yield manifest
        if manifest["images"]:
            write_json(path, manifest, with_checksum=True)
        else:
            path.unlink(missing_ok=True)


def list_present_images(path: Path) -> list[str]:
    """Return the images of the manifest at `path` that had a file when their directory was last listed."""
    manifest = read_manifest(path)
    return sorted(manifest["images"].keys() - manifest["absent"] - manifest["labels"].keys())


def hash_labels(dataset: Dataset) -> str:
    labels = dataset.images.tolist(), dataset.attrs, dataset.objs, dataset.pair.tolist()
    return compute_content_key(repr(labels).encode())


def has_labels(path: Path, labels_digest: str) -> bool:
    """Return whether a label file of the manifest at `path` has this result of `hash_labels`."""
    return any(entry["labels"] == labels_digest for entry in read_summary(path)["sets"].values())


def register_source(manifest: Manifest, dataset: Dataset, store_ids: Collection[str] = ()) -> None:
    """Record the current labels of `dataset`, and the stores that are being filled for it."""
    previous = manifest["sets"].pop(dataset.source, None)  # The latest source comes last.
    previous_ids = previous.get("stores", []) if previous else []
    stores = list(dict.fromkeys([*store_ids, *previous_ids]))
    manifest["sets"][dataset.source] = SourceEntry(name=dataset.name, labels=hash_labels(dataset), stores=stores)


def list_store_ids(cache: Path, dataset: Dataset) -> list[str]:
    """Return the stores that were filled for the label file of `dataset`, the latest first."""
    store_ids = []
    for path in (get_import_manifest_path(cache, dataset), get_directory_manifest_path(cache, dataset)):
        entries = read_summary(path)["sets"] if path.exists() else {}
        for source, entry in reversed(entries.items()):
            if dataset.is_loaded_by(source):
                store_ids += entry.get("stores", [])
    return store_ids


def remove_entries(path: Path, sources: Collection[str], names: Collection[str]) -> None:
    """Remove label files and image names from the manifest at `path`."""
    with edit_manifest(path) as manifest:
        delete_keys(sources, manifest["sets"])
        delete_keys(names, manifest["images"], manifest["labels"], manifest["skipped"], manifest["embeddings"])
        manifest["absent"] = [name for name in manifest["absent"] if name in manifest["images"]]


def delete_keys(keys: Collection[str], *sections: dict[str, Any]) -> None:
    for section in sections:
        for key in section.keys() & keys:
            del section[key]
