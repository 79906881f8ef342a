"""The cached perceptual signature of each content key, and the groups of related images."""

from pathlib import Path

import numpy as np

from ..data.dataset import Dataset
from ..data.splits.generation import get_missing_splits
from ..data.splits.leaks import Relations
from ..errors import RunError
from ..images.decoding import ImageReadError, compute_content_key, decode_image, map_images
from ..images.signatures import (
    SIGNATURE_LENGTH,
    SIGNATURE_MIN_SIDE,
    cluster_signatures,
    compute_signatures,
    render_signature_pixels,
)
from ..runtime.logging import logger, track_progress
from .shards import KEY_DTYPE, Shard, list_shard_paths, write_shard
from .store import locate_keys

DIRECTORY = "signatures"
SHARD_ROW_COUNT = 16384
_ATTRIBUTES = {"kind": "ycbcr-dct"}


def list_signature_shards(cache_directory: Path) -> list[Path]:
    return list_shard_paths(cache_directory / DIRECTORY)


def open_signature_shard(path: Path) -> Shard:
    return Shard.open(path, _ATTRIBUTES)


def open_signature_shards(cache_directory: Path) -> list[Shard]:
    return [open_signature_shard(path) for path in list_signature_shards(cache_directory)]


def write_signatures(cache_directory: Path, keys: np.ndarray, signatures: np.ndarray) -> None:
    write_shard(cache_directory / DIRECTORY, keys, signatures, _ATTRIBUTES)


def load_signatures(cache_directory: Path, dataset: Dataset, keys: np.ndarray) -> np.ndarray:
    """Return each row's signature, computing and caching missing signatures from the image files.

    A row is NaN if its signature is not cached and its file is absent or unreadable.
    """
    distinct_keys, inverse = np.unique(keys.astype(KEY_DTYPE), return_inverse=True)
    signatures = np.full((len(distinct_keys), SIGNATURE_LENGTH), np.nan, np.float16)
    shards = open_signature_shards(cache_directory)
    shard_indices, shard_rows = locate_keys(shards, distinct_keys)
    for index in np.unique(shard_indices[shard_indices >= 0]):
        shard = shards[index]
        selected = shard_indices == index
        stored = np.memmap(shard.path, "<f2", "r", shard.offset, shard.shape)
        signatures[selected] = stored[shard_rows[selected]]

    is_missing = (shard_indices[inverse] < 0) & (keys != b"")
    reader = dataset.create_image_reader()
    missing_names = {
        int(inverse[row]): dataset.images[row]
        for row in np.flatnonzero(is_missing)
        if reader.find_path(dataset.images[row])
    }

    def compute_signature(index: int) -> np.ndarray:
        content = reader.read_bytes(missing_names[index])
        if compute_content_key(content) != distinct_keys[index].decode():
            raise ImageReadError("changed since it was hashed")
        return compute_signatures([render_signature_pixels(decode_image(content, SIGNATURE_MIN_SIDE))])[0]

    indices = list(missing_names)
    for start in range(0, len(indices), SHARD_ROW_COUNT):
        batch = indices[start : start + SHARD_ROW_COUNT]
        computed = []
        with track_progress(f"Computing signatures ({len(indices) - start:,} remaining)", len(batch)) as advance:
            for index, signature in zip(batch, map_images(compute_signature, batch), strict=True):
                advance(1)
                if not isinstance(signature, ImageReadError):
                    signatures[index] = signature
                    computed.append(index)
        try:
            if computed:
                write_signatures(cache_directory, distinct_keys[computed], signatures[computed])
        except (OSError, RunError) as error:  # Training may read a cache that it cannot write.
            logger.info(f"The image signatures were not cached: {error}")
    return signatures[inverse]


def find_near_duplicates(cache_directory: Path, dataset: Dataset, keys: np.ndarray) -> np.ndarray:
    """Return a positive cluster index for each row, which near-duplicates share, or 0 without a signature."""
    signatures = load_signatures(cache_directory, dataset, keys)
    has_signature = ~np.isnan(signatures[:, 0])
    clusters = np.zeros(len(dataset), int)
    clusters[has_signature] = 1 + cluster_signatures(signatures[has_signature])
    return clusters


def find_relations(cache_directory: Path, dataset: Dataset, keys: np.ndarray) -> Relations:
    return Relations.create(dataset, keys, find_near_duplicates(cache_directory, dataset, keys))


def find_group_ids(cache_directory: Path, dataset: Dataset, keys: np.ndarray) -> np.ndarray:
    """Return each row's group id, shared by identical images, near-duplicates and equal values of the group column."""
    return find_relations(cache_directory, dataset, keys).compute_group_ids()


def needs_signatures(dataset: Dataset) -> bool:
    """Return whether training on `dataset` looks for near-duplicates, which a complete published split skips."""
    return not dataset.published or bool(get_missing_splits(dataset))
