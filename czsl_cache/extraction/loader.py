"""Batches of pixels, decoded concurrently with the encoder. Each file is decoded once for all views and backbones."""

import math
import os
from collections.abc import Generator, Iterator, Sequence
from contextlib import AbstractContextManager, closing
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..cache.manifest import ImageIndex
from ..data.views import Geometry
from ..runtime.parallel import get_core_count, map_in_threads
from .decoder import Chunk, Decoder, View, start_decoder_processes
from .planner import ForwardPass, Job

MAX_WORKERS = 32
MAX_CHUNK_ROWS = 16
MIN_ROWS_FOR_PROCESSES = 1024
"""With fewer rows, threads finish before subprocesses have amortised their start-up."""


class PixelBatch(NamedTuple):
    rows: np.ndarray
    pixels: dict[ForwardPass, Tensor]
    """uint8 [rows, height, width, 3]. Passes with the same geometry and view share a tensor."""
    errors: dict[int, str]
    """The read error of each row that was removed from `rows`."""


class BatchLoader:
    """Decodes the rows of `jobs` into batches. `geometries` has one entry for each request."""

    def __init__(
        self, index: ImageIndex, jobs: Sequence[Job], geometries: Sequence[Geometry], pin_memory: bool
    ) -> None:
        self._index, self._jobs, self._geometries, self._pin_memory = index, jobs, geometries, pin_memory
        self.row_count = sum(len(job.rows) for job in jobs)
        self._worker_count = min(math.ceil(get_core_count() / int(os.environ.get("LOCAL_WORLD_SIZE", 1))), MAX_WORKERS)
        self._chunk_size = min(math.ceil(self.row_count / (4 * self._worker_count)), MAX_CHUNK_ROWS)

    def start_workers(self) -> AbstractContextManager[Decoder]:
        """Return a context manager that yields the decoder for `iterate_batches`."""
        return start_decoder_processes(self._worker_count if self.row_count >= MIN_ROWS_FOR_PROCESSES else 0)

    def _allocate_batches(self, batch_size: int) -> Iterator[tuple[PixelBatch, dict[View, np.ndarray]]]:
        for job in self._jobs:
            views = {p: View(self._geometries[p.request_index], p.view) for p in job.passes}
            for rows in np.split(job.rows, range(batch_size, len(job.rows), batch_size)):
                tensors = {
                    view: torch.empty(len(rows), *view.shape, dtype=torch.uint8, pin_memory=self._pin_memory)
                    for view in dict.fromkeys(views.values())
                }
                batch = PixelBatch(rows, {p: tensors[view] for p, view in views.items()}, {})
                yield batch, {view: tensor.numpy() for view, tensor in tensors.items()}

    def iterate_batches(self, decode: Decoder, batch_size: int) -> Generator[PixelBatch]:
        """Yield batches in order. At most four batches, or eight chunks for each worker, are decoded in advance."""
        index, chunk_size = self._index, self._chunk_size

        def fill_chunk(task: tuple[PixelBatch, dict[View, np.ndarray], slice]) -> PixelBatch | None:
            """Return the batch if this is its last chunk."""
            batch, buffers, span = task
            rows = batch.rows[span].tolist()
            chunk = Chunk([(index.paths[row], index.keys[row].decode()) for row in rows], list(buffers))
            errors = decode(chunk, [buffer[span] for buffer in buffers.values()])
            batch.errors.update({row: error for row, error in zip(rows, errors, strict=True) if error is not None})
            return batch if span.stop >= len(batch.rows) else None

        tasks = (
            (batch, buffers, slice(start, start + chunk_size))
            for batch, buffers in self._allocate_batches(batch_size)
            for start in range(0, len(batch.rows), chunk_size)
        )
        max_pending = max(4 * math.ceil(batch_size / chunk_size), 8 * self._worker_count)
        with closing(map_in_threads(fill_chunk, tasks, max_pending, self._worker_count)) as results:
            for batch in filter(None, results):
                if batch.errors:
                    kept = np.flatnonzero(~np.isin(batch.rows, list(batch.errors))).tolist()
                    batch = PixelBatch(batch.rows[kept], {p: x[kept] for p, x in batch.pixels.items()}, batch.errors)
                yield batch
