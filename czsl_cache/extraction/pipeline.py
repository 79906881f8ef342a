"""Filling the cache: the planner, the loader, the encoders and the writer, run concurrently."""

import time
from collections.abc import Collection, Iterable, Sequence
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import TypedDict

import numpy as np
import torch

from ..backbones.base import Backbone
from ..cache.manifest import ImageIndex, index_images, update_manifest
from ..cache.signatures import load_signatures
from ..cache.store import Feature, Store
from ..data.dataset import Dataset
from ..data.images import ImageReadError, catch_read_error, read_image_bytes
from ..data.splits import get_missing_splits
from ..errors import UserError, format_items, format_parameter
from ..runtime.device import get_device_name, get_dtype_name, is_discrete_gpu, retain_freed_memory
from ..runtime.logging import logger, track_progress
from ..storage.atomic import format_size, require_space
from .encoder import PixelEncoder
from .loader import BatchLoader, PixelBatch
from .planner import Job, compute_feature_bytes, find_own_rows, get_world_size, plan_jobs, select_jobs
from .writer import ShardWriter


class ExtractionResult(TypedDict):
    """What an extraction did for one backbone."""

    backbone: str
    folder: str
    features: list[str]
    images: int
    encoded: int
    skipped: dict[str, str]
    bytes: int
    seconds: float
    """The duration of the whole call, which all its backbones share."""


def extract_features(
    dataset: Dataset,
    requests: Sequence[tuple[Backbone, Collection[Feature]]],
    cache_directory: Path,
    device: torch.device,
    precision: str = "auto",
    skip_unreadable: bool = False,
    record: bool = True,
) -> list[ExtractionResult]:
    """Store the missing features of each request, and return a result for each request that has features.

    Under torchrun, only this rank's images are encoded. `record=False` leaves the manifest as it is, for a subset
    of a data set. Raise `UserError` if disk space is insufficient or, without `skip_unreadable`, if an image is
    unreadable. Raise `RunError` if a read or a write fails.
    """
    start_time = time.perf_counter()
    if not (requests := [request for request in requests if request[1]]):
        return []
    retain_freed_memory()
    index = index_images(cache_directory, dataset)
    backbones, feature_sets = zip(*requests, strict=True)
    stores = [Store.create_for_backbone(cache_directory, backbone) for backbone in backbones]
    jobs = plan_jobs(dataset, index, list(zip(stores, feature_sets, strict=True)))
    request_jobs = [select_jobs(jobs, number) for number in range(len(requests))]
    request_rows = [[row for job in selected for row in job.rows.tolist()] for selected in request_jobs]
    sizes = list(map(compute_feature_bytes, request_jobs, stores))
    for store, rows, size in zip(stores, request_rows, sizes, strict=True):
        logger.info(
            f"{dataset.name}, {store.name}: {len(rows):,} of {len(dataset):,} images to encode, "
            f"{format_size(size)} in {store.directory}"
        )
    require_space(cache_directory, sum(sizes) * get_world_size())
    if record:
        update_manifest(cache_directory, dataset, index)

    errors: dict[int, str] = {}
    if jobs:
        loader = BatchLoader(index, jobs, [b.preprocess.geometry for b in backbones], is_discrete_gpu(device))
        with loader.start_workers() as decode:  # Subprocesses start while the encoders are being created.
            encoders = {
                number: _create_encoder(backbones[number], device, precision, (index.paths[row] for row in rows))
                for number, rows in enumerate(request_rows)
                if rows
            }
            batch_size = max((encoder.batch_size for encoder in encoders.values()), default=1)
            with (
                closing(ShardWriter(stores, get_device_name(device))) as writer,
                closing(loader.iterate_batches(decode, batch_size)) as batches,
                track_progress("Encoding", loader.row_count) as advance,
            ):
                for batch in batches:
                    _encode_batch(batch, index.keys[batch.rows], encoders, writer)
                    errors |= batch.errors
                    advance(len(batch.rows) + len(batch.errors))
    _report_unreadable(cache_directory, dataset, index, jobs, errors, skip_unreadable)
    if record and get_missing_splits(dataset):
        own_rows = find_own_rows(index.keys)
        load_signatures(cache_directory, dataset.select_rows(own_rows), index.keys[own_rows])
    return [
        ExtractionResult(
            backbone=store.name,
            folder=str(store.directory),
            features=sorted(map(str, features)),
            images=len(dataset),
            encoded=sum(row not in errors for row in rows),
            skipped=index.skipped,
            bytes=size,
            seconds=time.perf_counter() - start_time,
        )
        for store, features, rows, size in zip(stores, feature_sets, request_rows, sizes, strict=True)
    ]


def _create_encoder(
    backbone: Backbone, device: torch.device, precision: str, paths: Iterable[str | None]
) -> PixelEncoder:
    """Return an encoder that is verified on the first two readable files of `paths`."""
    encoder = PixelEncoder(backbone, device, precision)
    images = (catch_read_error(lambda path: backbone.preprocess.open(read_image_bytes(path)), path) for path in paths)
    if samples := list(islice((image for image in images if not isinstance(image, ImageReadError)), 2)):
        encoder.verify(samples)
    return encoder


def _encode_batch(batch: PixelBatch, keys: np.ndarray, encoders: dict[int, PixelEncoder], writer: ShardWriter) -> None:
    for (request_index, view, kinds), pixels in batch.pixels.items():
        encoder = encoders[request_index]
        for start in range(0, len(keys), encoder.batch_size):
            span = slice(start, start + encoder.batch_size)
            features = encoder.submit_batch(pixels[span], kinds, view)
            writer.submit_batch(request_index, view, keys[span], features, get_dtype_name(encoder.dtype))


def _report_unreadable(
    cache_directory: Path,
    dataset: Dataset,
    index: ImageIndex,
    jobs: Sequence[Job],
    errors: dict[int, str],
    skip_unreadable: bool,
) -> None:
    """Update the recorded skipped images, and report every newly unreadable one, copies included."""
    errors_by_key = {index.keys[row]: reason for row, reason in errors.items() if index.keys[row]}
    unreadable = {
        name: reason
        for row, (name, key) in enumerate(zip(dataset.images, index.keys, strict=True))
        if (reason := errors.get(row) or errors_by_key.get(key))
    }
    lines = [f"{name}: {reason}" for name, reason in unreadable.items() if name not in index.skipped]
    if len(lines) == len(dataset):
        raise UserError(
            f"None of the images can be read. Names are relative to {dataset.roots[0]}:{format_items(lines, 5)}"
        )
    decoded_keys = {index.keys[row] for job in jobs for row in job.rows.tolist() if row not in errors}
    recovered = {
        name
        for name, key in zip(dataset.images, index.keys, strict=True)
        if name in index.skipped and key in decoded_keys
    }
    if recovered or (skip_unreadable and lines):
        # The manifest is read again because other ranks also update it.
        skipped = index_images(cache_directory, dataset).skipped | (unreadable if skip_unreadable else {})
        index.skipped = {name: reason for name, reason in skipped.items() if name not in recovered}
        update_manifest(cache_directory, dataset, index)
    if recovered:
        logger.info(f"{len(recovered):,} images that were skipped can now be read, and are no longer excluded.")
    if lines and not skip_unreadable:
        raise UserError(
            f"{len(lines):,} of the images cannot be read. The others are cached. Repair these and extract again, "
            f"or pass {format_parameter('skip_unreadable', True)} to exclude them:{format_items(lines, None)}"
        )
    if lines:
        logger.info(f"Skipped, and recorded in the cache:{format_items(lines, None)}")
