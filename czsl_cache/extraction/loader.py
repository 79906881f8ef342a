"""Batches of pixels, decoded concurrently with the encoder. Each file is decoded once for all views and backbones."""

import math
import os
from collections.abc import Generator, Iterator, Sequence
from contextlib import AbstractContextManager, closing
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..images.views import Geometry
from ..runtime.parallel import get_core_count, map_in_threads
from .decoder import Chunk, DecodedFile, Decoder, View, start_decoder_processes
from .planner import Job

MAX_WORKERS = 32
MAX_CHUNK_ROWS = 16
MIN_ROWS_FOR_PROCESSES = 1024
"""With fewer rows, threads finish before subprocesses have amortised their start-up."""


class PixelBatch(NamedTuple):
    rows: np.ndarray
    files: list[DecodedFile]
    pixels: dict[tuple[int, str], Tensor]
    """uint8 [rows, height, width, 3] by request index and view, undefined for a file that was not rendered.
    Requests with the same geometry share a tensor."""


class _ChunkTask(NamedTuple):
    batch: PixelBatch
    chunk: Chunk
    buffers: list[np.ndarray]


class BatchLoader:
    """Decodes the rows of `jobs` into batches. `paths` has one entry for each row, `geometries` for each request."""

    def __init__(
        self, paths: Sequence[str | None], jobs: Sequence[Job], geometries: Sequence[Geometry], pin_memory: bool
    ) -> None:
        self._paths = paths
        self._jobs = jobs
        self._geometries = geometries
        self._pin_memory = pin_memory
        self.row_count = sum(len(job.rows) for job in jobs)
        local_rank_count = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        self._worker_count = min(math.ceil(get_core_count() / local_rank_count), MAX_WORKERS)
        self._chunk_size = min(math.ceil(self.row_count / (4 * self._worker_count)), MAX_CHUNK_ROWS)

    def start_workers(self, complete_keys: np.ndarray) -> AbstractContextManager[Decoder]:
        """Return a context manager that yields the decoder for `iterate_batches`."""
        process_count = self._worker_count if self.row_count >= MIN_ROWS_FOR_PROCESSES else 0
        max_row_bytes = max(
            sum(math.prod(view.shape) for view in set(self._get_views(job).values())) for job in self._jobs
        )
        return start_decoder_processes(process_count, complete_keys, self._chunk_size * max_row_bytes)

    def _get_views(self, job: Job) -> dict[tuple[int, str], View]:
        return {(p.request_index, p.view): View(self._geometries[p.request_index], p.view) for p in job.passes}

    def _iterate_tasks(self, job: Job, rows: np.ndarray) -> Iterator[_ChunkTask]:
        """Allocate the batch of a job's `rows`, and yield the tasks that fill it."""
        views = self._get_views(job)
        tensors = {
            view: torch.empty(len(rows), *view.shape, dtype=torch.uint8, pin_memory=self._pin_memory)
            for view in dict.fromkeys(views.values())
        }
        batch = PixelBatch(rows, [], {key: tensors[view] for key, view in views.items()})
        for start in range(0, len(rows), self._chunk_size):
            span = slice(start, start + self._chunk_size)
            chunk = Chunk([self._paths[row] for row in rows[span]], list(tensors), job.needs_signature)
            yield _ChunkTask(batch, chunk, [tensor.numpy()[span] for tensor in tensors.values()])

    def iterate_batches(self, decode: Decoder, batch_size: int) -> Generator[PixelBatch]:
        """Yield batches in order. At most four batches, or eight chunks for each worker, are decoded in advance."""

        def run_task(task: _ChunkTask) -> tuple[PixelBatch, list[DecodedFile]]:
            return task.batch, decode(task.chunk, task.buffers)

        tasks = (
            task
            for job in self._jobs
            for start in range(0, len(job.rows), batch_size)
            for task in self._iterate_tasks(job, job.rows[start : start + batch_size])
        )
        max_pending = max(4 * math.ceil(batch_size / self._chunk_size), 8 * self._worker_count)
        with closing(map_in_threads(run_task, tasks, max_pending, self._worker_count)) as results:
            for batch, files in results:
                batch.files.extend(files)
                if len(batch.files) == len(batch.rows):
                    yield batch
