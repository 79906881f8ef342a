"""Finding the import that a label file's image names refer to, where the images have no files.

Such a name may be a row number, which every table has. So an import belongs to the labels that it was made for.
"""

from collections.abc import Collection, Iterator
from pathlib import Path

from ..data.dataset import Dataset
from ..text import normalize_label
from .manifest import (
    Manifest,
    get_directory_manifest_path,
    get_import_manifest_path,
    has_labels,
    hash_labels,
    list_manifest_paths,
    read_manifest,
)

MIN_OWN_AGREEMENT = 0.5
"""A label file keeps its own import while more than this fraction of the shared names have their object."""
MIN_OTHER_AGREEMENT = 0.9
"""A copy, a subset or a split of it, and any table of row numbers, needs more than this fraction with their pair."""


def get_row_labels(dataset: Dataset) -> dict[str, tuple[str, str]]:
    """Return the normalized attribute and object of each image name. A row without a pair has empty ones."""
    attrs = [*map(normalize_label, dataset.attrs), ""]
    objs = [*map(normalize_label, dataset.objs), ""]
    attr_indices = dataset.attr_column.single_targets.tolist()
    obj_indices = dataset.obj_column.single_targets.tolist()
    rows = zip(dataset.images.tolist(), attr_indices, obj_indices, strict=True)
    return {name: (attrs[attr], objs[obj]) for name, attr, obj in rows}


def find_own_import(cache: Path, dataset: Dataset) -> Manifest | None:
    """Return the manifest of the import for the label file of `dataset`, unless it now holds another table."""
    path = get_import_manifest_path(cache, dataset)
    if not path.exists():
        # Before label files had manifests, an import was recorded in that of its directory.
        manifest = read_manifest(get_directory_manifest_path(cache, dataset))
        is_listed = any(map(dataset.is_loaded_by, manifest["sets"]))
        return manifest if is_listed and _has_imported_keys(manifest) else None

    manifest = read_manifest(path)
    imported_labels = manifest["labels"]
    row_labels = get_row_labels(dataset)
    if _are_row_numbers(imported_labels):
        return manifest if _count_agreeing_rows(row_labels, manifest) else None
    matches = [obj == imported_obj for (_, obj), (_, imported_obj) in _pair_labels(row_labels, manifest)]
    return manifest if sum(matches) > MIN_OWN_AGREEMENT * len(matches) else None


def find_import(cache: Path, dataset: Dataset) -> Manifest | None:
    """Return the data set's own import, or else the one with which most of its rows agree, if no other ties."""
    if own_manifest := find_own_import(cache, dataset):
        return own_manifest

    row_labels = get_row_labels(dataset)
    labels_digest = hash_labels(dataset)
    best_count = 1
    best_manifests: dict[tuple[str, ...], Manifest] = {}
    for path in list_manifest_paths(cache):
        manifest = read_manifest(path)
        if _has_imported_keys(manifest) and has_labels(path, labels_digest):
            count = len(row_labels)
        else:
            count = _count_agreeing_rows(row_labels, manifest)
        if count > best_count:
            best_count = count
            best_manifests = {}
        if count == best_count:
            keys = tuple(manifest["images"][name][0] for name in row_labels if name in manifest["images"])
            best_manifests[keys] = manifest
    return next(iter(best_manifests.values())) if len(best_manifests) == 1 else None


def _are_row_numbers(names: Collection[str]) -> bool:
    return any(set(names) == set(map(str, range(start, start + len(names)))) for start in (0, 1))


def _has_imported_keys(manifest: Manifest) -> bool:
    return any(key and not fingerprint for key, fingerprint in manifest["images"].values())


def _pair_labels(row_labels: dict[str, tuple[str, str]], manifest: Manifest) -> Iterator[tuple[tuple[str, ...], ...]]:
    """Yield each shared name's current and imported labels. A label that was blank at the import is taken as blank."""
    for name, labels in row_labels.items():
        if imported := manifest["labels"].get(name):
            yield tuple(label if old else "" for label, old in zip(labels, imported, strict=True)), tuple(imported)


def _count_agreeing_rows(row_labels: dict[str, tuple[str, str]], manifest: Manifest) -> int:
    """Return the number of rows that have the labels of the import, or 0 if they are too few of the shared names."""
    imported_labels = manifest["labels"]
    matches = [labels == imported for labels, imported in _pair_labels(row_labels, manifest)]
    may_be_renumbered = len(row_labels) < len(imported_labels) and _are_row_numbers(row_labels)
    if may_be_renumbered and not all(matches):  # Deleting a row would give each later one the embedding of another.
        return 0
    return sum(matches) if sum(matches) > MIN_OTHER_AGREEMENT * len(matches) else 0
