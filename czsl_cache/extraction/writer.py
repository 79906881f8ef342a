"""Collecting encoded batches and signatures into shards, in a background thread."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

from ..cache import signatures
from ..cache.store import Feature, Store
from .encoder import PendingFeatures

SHARD_ROWS = 1024
SHARD_BYTES = 256 << 20
FLUSH_SECONDS = 45.0
"""With the batch in progress, this bounds the work that a killed extraction loses to about a minute."""
MAX_PENDING_BATCHES = 8
"""This also bounds the work that is queued on a GPU."""


class _ShardBuffer:
    """The rows of the next shard, which `write_rows` stores given their keys and values."""

    def __init__(self, write_rows: Callable[[np.ndarray, np.ndarray], None], max_row_count: int) -> None:
        self._write_rows = write_rows
        self._max_row_count = max_row_count
        self._keys: list[np.ndarray] = []
        self._values: list[np.ndarray] = []

    def append_rows(self, keys: np.ndarray, values: np.ndarray) -> None:
        self._keys.append(keys)
        self._values.append(values)
        row_count = sum(map(len, self._keys))
        if row_count >= self._max_row_count or row_count * values[0].nbytes >= SHARD_BYTES:
            self.flush_rows()

    def flush_rows(self) -> None:
        if self._keys:
            keys = np.concatenate(self._keys)
            values = np.concatenate(self._values)
            self._keys.clear()
            self._values.clear()
            self._write_rows(keys, values)


class ShardWriter:
    """Writes to `stores`. Closing it stores every batch that was submitted, unless a write has failed."""

    def __init__(self, cache_directory: Path, stores: Sequence[Store], device_name: str) -> None:
        self._stores = stores
        self._device_name = device_name
        self._executor = ThreadPoolExecutor(1, "shard-writer")
        self._pending: deque[Future[None]] = deque()
        self._feature_buffers: dict[tuple[int, Feature, str], _ShardBuffer] = {}
        write_signatures = partial(signatures.write_signatures, cache_directory)
        self._signature_buffer = _ShardBuffer(write_signatures, signatures.SHARD_ROW_COUNT)
        self._flush_time = time.monotonic()
        self._has_failed = False

    def submit_batch(
        self, store_index: int, view: str, keys: np.ndarray, features: PendingFeatures, precision: str
    ) -> None:
        """Queue a batch, blocking while the queue is full. Raise the error of any earlier batch."""
        self._submit_task(partial(self._append_features, store_index, view, keys, features, precision))

    def submit_signatures(self, keys: np.ndarray, values: np.ndarray) -> None:
        self._submit_task(partial(self._signature_buffer.append_rows, keys, values))

    def close(self) -> None:
        try:
            if not self._has_failed:
                self._wait_for_queue(0)
                self._executor.submit(self._flush_buffers).result()
        finally:
            self._executor.shutdown(cancel_futures=True)

    def _submit_task(self, task: Callable[[], None]) -> None:
        self._pending.append(self._executor.submit(self._run_task, task))
        self._wait_for_queue(MAX_PENDING_BATCHES)

    def _wait_for_queue(self, max_length: int) -> None:
        while self._pending and (len(self._pending) > max_length or self._pending[0].done()):
            if error := self._pending.popleft().exception():
                self._has_failed = True
                raise error

    def _run_task(self, task: Callable[[], None]) -> None:
        task()
        if time.monotonic() - self._flush_time > FLUSH_SECONDS:
            self._flush_buffers()

    def _append_features(
        self, store_index: int, view: str, keys: np.ndarray, features: PendingFeatures, precision: str
    ) -> None:
        for kind, values in features.wait_for_tensors().items():
            feature = Feature(view, kind)
            destination = store_index, feature, precision
            if destination not in self._feature_buffers:
                store = self._stores[store_index]
                write_rows = partial(store.add_rows, feature, device=self._device_name, precision=precision)
                self._feature_buffers[destination] = _ShardBuffer(write_rows, SHARD_ROWS)
            self._feature_buffers[destination].append_rows(keys, values.numpy())

    def _flush_buffers(self) -> None:
        self._flush_time = time.monotonic()
        for buffer in (*self._feature_buffers.values(), self._signature_buffer):
            buffer.flush_rows()
