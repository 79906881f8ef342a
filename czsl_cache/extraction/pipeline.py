"""Filling the cache: the planner, the loader, the encoders and the writer, run concurrently."""

import time
from collections.abc import Collection, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TypedDict

import numpy as np
import torch

from ..backbones.base import Backbone
from ..cache.indexing import ImageIndex, scan_images
from ..cache.shards import KEY_DTYPE
from ..cache.signatures import needs_signatures, open_signature_shards
from ..cache.store import Feature, Store
from ..data.dataset import Dataset
from ..errors import UserError
from ..images.signatures import compute_signatures
from ..runtime.device import get_device_name, get_dtype_name, is_discrete_gpu, retain_freed_memory
from ..runtime.logging import logger, track_progress
from ..storage.atomic import format_size, require_space
from .encoder import PixelEncoder, create_verified_encoder
from .loader import BatchLoader, PixelBatch
from .planner import SINGLE_PROCESS, Inventory, Job, Rank, compute_feature_bytes, count_rows, plan_jobs
from .recorder import FileRecorder
from .writer import ShardWriter

_DEFAULT_BATCH_SIZE = 64
"""Where only signatures are missing, so that no encoder gives one."""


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
    rank: Rank = SINGLE_PROCESS,
) -> list[ExtractionResult]:
    """Store the missing features of each request, and return a result for each request that has features.

    Only the images of `rank` are encoded. `record=False` leaves the manifest as it is, for a subset
    of a data set. Raise `UserError` if disk space is insufficient or, without `skip_unreadable`, if an image is
    unreadable. Raise `RunError` if a read or a write fails.
    """
    start_time = time.perf_counter()
    requests = [(backbone, features) for backbone, features in requests if features]
    if not requests:
        return []
    retain_freed_memory()
    is_own = rank.find_own_rows(dataset)
    index = scan_images(cache_directory, dataset)
    backbones, feature_sets = zip(*requests, strict=True)
    stores = [Store.create_for_backbone(cache_directory, backbone) for backbone in backbones]
    signature_shards = open_signature_shards(cache_directory) if record and needs_signatures(dataset) else None
    inventory = Inventory(list(zip(stores, feature_sets, strict=True)), signature_shards)
    jobs = _plan_within_free_space(dataset, index, inventory, is_own, stores, rank)
    recorder = FileRecorder(dataset, index, cache_directory if record else None, [store.id for store in stores])

    finished_jobs = []
    if jobs:
        geometries = [backbone.preprocess.geometry for backbone in backbones]
        loader = BatchLoader(index.paths, jobs, geometries, pin_memory=is_discrete_gpu(device))
        with ExitStack() as stack:
            stack.callback(recorder.save_manifest)
            # Subprocesses start while the encoders are being created.
            decode = stack.enter_context(loader.start_workers(inventory.complete_keys))
            encoders = {
                request_index: create_verified_encoder(backbone, device, precision)
                for request_index, backbone in enumerate(backbones)
                if count_rows(jobs, request_index)
            }
            batch_size = max((encoder.batch_size for encoder in encoders.values()), default=_DEFAULT_BATCH_SIZE)
            writer = stack.enter_context(closing(ShardWriter(cache_directory, stores, get_device_name(device))))
            batches = stack.enter_context(closing(loader.iterate_batches(decode, batch_size)))
            advance_progress = stack.enter_context(track_progress("Encoding", loader.row_count))
            for batch in batches:
                finished_jobs += _process_batch(batch, inventory, recorder, encoders, writer)
                advance_progress(len(batch.rows))
    recorder.report_unreadable(is_own, inventory.encoded_keys, skip_unreadable)
    return [
        ExtractionResult(
            backbone=store.name,
            folder=str(store.directory),
            features=sorted(map(str, feature_sets[request_index])),
            images=len(dataset),
            encoded=count_rows(finished_jobs, request_index),
            skipped=index.skipped,
            bytes=compute_feature_bytes(finished_jobs, request_index, store),
            seconds=time.perf_counter() - start_time,
        )
        for request_index, store in enumerate(stores)
    ]


def _plan_within_free_space(
    dataset: Dataset, index: ImageIndex, inventory: Inventory, is_own: np.ndarray, stores: Sequence[Store], rank: Rank
) -> list[Job]:
    """Return the jobs and log their size. Raise `UserError` if their features do not fit on the disk."""
    jobs = plan_jobs(dataset, index, inventory, is_own)
    sizes = [compute_feature_bytes(jobs, request_index, store) for request_index, store in enumerate(stores)]
    unhashed_rows = [row for row in index.unhashed if is_own[row]]
    try:
        require_space(stores[0].directory.parent, sum(sizes) * rank.world_size)
    except UserError:
        if not unhashed_rows:
            raise
        # The sizes are upper bounds: these files may be renamed, or copies.
        index.hash_files(dataset, unhashed_rows)
        return _plan_within_free_space(dataset, index, inventory, is_own, stores, rank)
    if rank.world_size > 1:
        logger.info(
            f"Rank {rank.number} of {rank.world_size} ranks has {is_own.sum():,} of the images. The counts are its own."
        )
    bound = "up to " if unhashed_rows else ""
    for request_index, store in enumerate(stores):
        logger.info(
            f"{dataset.name}, {store.name}: {bound}{count_rows(jobs, request_index):,} of {len(dataset):,} images "
            f"to encode, {format_size(sizes[request_index])} in {store.directory}"
        )
    return jobs


def _process_batch(
    batch: PixelBatch,
    inventory: Inventory,
    recorder: FileRecorder,
    encoders: dict[int, PixelEncoder],
    writer: ShardWriter,
) -> list[Job]:
    """Encode and queue what the cache lacks of a batch. Return those jobs, whose rows are indices in the batch."""
    rows = batch.rows.tolist()
    recorder.record_files(rows, batch.files)
    keys = np.array([file.key for file in batch.files], KEY_DTYPE)
    rendered = [i for i, file in enumerate(batch.files) if file.is_rendered and recorder.is_readable(rows[i])]
    jobs = inventory.claim_rows(rendered, keys)
    for job in jobs:
        job_keys = keys[job.rows]
        for request_index, view, kinds in job.passes:
            encoder = encoders[request_index]
            pixels = batch.pixels[request_index, view]
            if len(job.rows) < len(pixels):
                pixels = pixels[job.rows]
            for start in range(0, len(pixels), encoder.batch_size):
                span = slice(start, start + encoder.batch_size)
                features = encoder.submit_batch(pixels[span], kinds, view)
                writer.submit_batch(request_index, view, job_keys[span], features, get_dtype_name(encoder.dtype))
        if job.needs_signature:
            signatures = compute_signatures([batch.files[i].signature_pixels for i in job.rows])
            writer.submit_signatures(job_keys, signatures)
    return jobs
