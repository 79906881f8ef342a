"""Collecting encoded batches into shards, in a background thread."""

import time
from collections import defaultdict, deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from ..cache.store import Feature, Store
from .encoder import PendingFeatures

SHARD_ROWS = 1024
SHARD_BYTES = 256 << 20
FLUSH_SECONDS = 45.0
"""With the batch in progress, this bounds the work that a killed extraction loses to about a minute."""
MAX_PENDING_BATCHES = 8
"""This also bounds the work that is queued on a GPU."""


class ShardWriter:
    """Writes to `stores`. Closing it stores every batch that was submitted, unless a write has failed."""

    def __init__(self, stores: Sequence[Store], device_name: str) -> None:
        self._stores, self._device_name = stores, device_name
        self._executor = ThreadPoolExecutor(1, "shard-writer")
        self._pending: deque[Future[None]] = deque()
        self._buffers: dict[tuple[int, Feature, str], list[tuple[np.ndarray, np.ndarray]]] = defaultdict(list)
        self._flush_time = time.monotonic()
        self._has_failed = False

    def submit_batch(
        self, store_index: int, view: str, keys: np.ndarray, features: PendingFeatures, precision: str
    ) -> None:
        """Queue a batch, blocking while the queue is full. Raise the error of any earlier batch."""
        self._pending.append(self._executor.submit(self._append_batch, store_index, view, keys, features, precision))
        self._wait_for_queue(MAX_PENDING_BATCHES)

    def close(self) -> None:
        try:
            if not self._has_failed:
                self._wait_for_queue(0)
                self._executor.submit(self._flush_buffers).result()
        finally:
            self._executor.shutdown(cancel_futures=True)

    def _wait_for_queue(self, max_length: int) -> None:
        while self._pending and (len(self._pending) > max_length or self._pending[0].done()):
            if error := self._pending.popleft().exception():
                self._has_failed = True
                raise error

    def _append_batch(
        self, store_index: int, view: str, keys: np.ndarray, features: PendingFeatures, precision: str
    ) -> None:
        for kind, values in features.wait_for_tensors().items():
            destination = store_index, Feature(view, kind), precision
            (parts := self._buffers[destination]).append((keys, values.numpy()))
            if sum(len(k) for k, _ in parts) >= SHARD_ROWS or sum(v.nbytes for _, v in parts) >= SHARD_BYTES:
                self._write_shard(*destination)
        if time.monotonic() - self._flush_time > FLUSH_SECONDS:
            self._flush_buffers()

    def _write_shard(self, store_index: int, feature: Feature, precision: str) -> None:
        keys, values = map(np.concatenate, zip(*self._buffers.pop((store_index, feature, precision)), strict=True))
        self._stores[store_index].add_rows(feature, keys, values, self._device_name, precision)

    def _flush_buffers(self) -> None:
        self._flush_time = time.monotonic()
        for destination in list(self._buffers):
            self._write_shard(*destination)
