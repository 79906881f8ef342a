"""Import embeddings that another program computed."""

from collections import Counter
from pathlib import Path
from typing import TypedDict

import numpy as np
import xxhash

from ..backbones.registry import canonicalize_name, get_short_names, load_backbone
from ..backbones.spec import BackboneSpec
from ..data.dataset import Dataset
from ..errors import UserError, format_items
from ..images.decoding import compute_content_key
from ..images.names import normalize_image_name
from ..runtime.logging import logger
from ..storage.atomic import require_space
from .embeddings import read_embeddings, require_finite_rows
from .imported_keys import find_own_import, get_row_labels
from .indexing import ImageIndex, index_images, update_manifest
from .manifest import edit_manifest, get_import_manifest_path, register_source
from .signatures import load_signatures, needs_signatures
from .store import IMPORTED_FEATURE, Store

_SHARD_ROW_COUNT = 16384


class ImportResult(TypedDict):
    backbone: str
    folder: str
    images: int


def import_embeddings(path: Path, dataset: Dataset, backbone_name: str, cache: Path) -> ImportResult:
    """Store the embeddings of the `.npz` file at `path` for the images of `dataset`.

    Each import gets a separate store: its preprocessing is unknown, so its rows must not be mixed with others.
    """
    pooled = _align_embeddings(dataset, path)
    name = canonicalize_name(backbone_name)
    identity = {}
    backbone = None
    if name in get_short_names() or ":" in name:
        backbone = load_backbone(name)
        identity = {"weights": backbone.identity["weights"]}
        shape = backbone.spec.shapes["pooled"]
        if pooled.shape[1:] != shape:
            raise UserError(f"{path} has embeddings of size {pooled.shape[1]}, but {name} gives {shape[0]}.")
    else:
        logger.info(f"'{name}' is not a known backbone, so heads get no text tower and predict only from embeddings.")
    if zero_count := np.sum(~pooled.any(axis=1)):
        logger.info(f"{zero_count:,} embeddings in {path} are all zero. Import a corrected file to replace them.")
    require_space(cache, pooled.nbytes)

    image_index = index_images(cache, dataset)
    fileless_rows = [row for row, fingerprint in enumerate(image_index.fingerprints) if not fingerprint]
    if find_own_import(cache, dataset) is None:  # Another table's keys would join its stores to this one.
        image_index.keys[fileless_rows] = b""
    _assign_keys(dataset, image_index, pooled)
    image_index.skipped = {}
    keys, rows = np.unique(image_index.keys, return_index=True)
    identity["imported"] = compute_content_key(keys.tobytes() + pooled[rows].tobytes())
    spec = BackboneSpec({"pooled": pooled.shape[1:]}, backbone.spec.text_tower if backbone else "none")
    store = Store.create(cache, name, identity, spec)
    if backbone:
        backbone.save_companions(store.directory)
    for start in range(0, len(rows), _SHARD_ROW_COUNT):
        batch = slice(start, start + _SHARD_ROW_COUNT)
        store.add_rows(IMPORTED_FEATURE, keys[batch], pooled[rows[batch]], "imported", "unknown")
    update_manifest(cache, dataset, image_index, store_ids=[store.id])
    _record_imported_keys(cache, dataset, image_index, fileless_rows, store)
    if needs_signatures(dataset):
        load_signatures(cache, dataset, image_index.keys)
    return {"backbone": name, "folder": str(store.directory), "images": len(dataset)}


def _record_imported_keys(cache: Path, dataset: Dataset, index: ImageIndex, rows: list[int], store: Store) -> None:
    """Replace the keys and the labels in the label file's manifest with those of `rows`, which have no file."""
    names = dataset.images[rows].tolist()
    keys = index.keys[rows].astype(str).tolist()
    row_labels = get_row_labels(dataset.select_rows(np.array(rows, int)))
    with edit_manifest(get_import_manifest_path(cache, dataset)) as manifest:
        register_source(manifest, dataset, [store.id])
        manifest["images"] = {name: (key, "") for name, key in zip(names, keys, strict=True)}
        manifest["labels"] = row_labels
        manifest["embeddings"] = {
            name: digest for name, digest in index.embedding_digests.items() if name in row_labels
        }


def _assign_keys(dataset: Dataset, image_index: ImageIndex, pooled: np.ndarray) -> None:
    """Give each image without a file hash a distinct key, and record which embeddings are identical.

    A key is kept across the imports of one label file, so that the stores of other backbones stay valid. If images
    that share such a key get different embeddings, each gets a new key. A zero embedding marks a failed export, not a
    copy.
    """
    names = dataset.images.tolist()
    keys = image_index.keys.tolist()
    digests = [xxhash.xxh3_128_hexdigest(row.tobytes()) for row in pooled]
    variant_counts = Counter(key for key, _ in set(zip(keys, digests, strict=True)))
    for row, (name, key, digest) in enumerate(zip(names, keys, digests, strict=True)):
        if not key or (variant_counts[key] > 1 and not image_index.fingerprints[row]):
            image_index.keys[row] = compute_content_key(f"{digest}{name}".encode(errors="surrogatepass"))
    name_counts = Counter(digest for digest, _ in set(zip(digests, names, strict=True)))
    image_index.embedding_digests = {
        name: digest
        for name, digest, is_nonzero in zip(names, digests, pooled.any(axis=1), strict=True)
        if is_nonzero and name_counts[digest] > 1
    }


def _align_embeddings(dataset: Dataset, path: Path) -> np.ndarray:
    """Return the embeddings as float16, in the row order of `dataset`."""
    names, pooled = read_embeddings(path)
    rows: dict[str, int] = {}
    for row, name in enumerate(names):
        first_row = rows.setdefault(normalize_image_name(name), row)
        if first_row != row and (pooled[first_row] != pooled[row]).any():
            raise UserError(f"{path} has two different embeddings for {name}. Keep one.")
    ids = dataset.images if dataset.ids is None else dataset.ids
    indices = [
        rows.get(name, rows.get(normalize_image_name(id_), -1)) for name, id_ in zip(dataset.images, ids, strict=True)
    ]
    if missing := [id_ for id_, index in zip(ids, indices, strict=True) if index < 0]:
        raise UserError(
            f"{path} has no embedding for these images. It needs one for every row, named as in the labels:"
            + format_items(missing)
        )
    pooled = pooled[indices]
    require_finite_rows(path, dataset.images.tolist(), pooled)
    return pooled
