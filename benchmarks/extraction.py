"""Measurements of extraction. All rates are in images per second.

The peer is open_clip behind a `DataLoader` with a worker process for each core, as clip-retrieval runs it.
"""

import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple
from unittest.mock import patch

import open_clip
import torch
from PIL import Image
from torch import Tensor

from czsl_cache.cache.store import Feature, Store
from czsl_cache.data.dataset import Dataset
from czsl_cache.extraction import pipeline
from czsl_cache.extraction.encoder import PendingFeatures, PixelEncoder
from czsl_cache.runtime.device import get_dtype_name, is_discrete_gpu, retain_freed_memory, select_device
from czsl_cache.runtime.parallel import get_core_count

from .measurements import get_peak_bytes, measure_seconds
from .synthetic import create_jpeg_dataset, create_random_clip


class ExtractionRates(NamedTuple):
    total: float
    """From listing the files to the last shard."""
    after_start: float
    """From the first batch to the last shard."""
    encoder: float
    peer: float
    precision: str
    peak_bytes: int


class _PeerDataset(torch.utils.data.Dataset[Tensor]):
    def __init__(self, paths: list[Path]) -> None:
        self.paths = paths
        self.transform = open_clip.image_transform(224, is_train=False)

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> Tensor:
        return self.transform(Image.open(self.paths[index]))


def create_peer_loader(dataset: Dataset, pin_memory: bool = False) -> torch.utils.data.DataLoader[Tensor]:
    """A worker loads complete batches, so their size is reduced until each worker has at least two."""
    files = _PeerDataset([dataset.roots[0] / name for name in dataset.images])
    worker_count = get_core_count()
    batch_size = max(1, min(256 if pin_memory else 64, len(files) // (2 * worker_count)))
    return torch.utils.data.DataLoader(
        files, batch_size, num_workers=worker_count, pin_memory=pin_memory, multiprocessing_context="fork"
    )


@contextmanager
def create_temporary_dataset(directory: Path, size: tuple[int, int], count: int) -> Iterator[tuple[Dataset, Path]]:
    """Yield a data set of JPEG files and a cache directory."""
    with TemporaryDirectory(dir=directory) as name:
        yield create_jpeg_dataset(Path(name), size, count), Path(name, "cache")


def measure_extraction(
    directory: Path, model: str, size: tuple[int, int], count: int, kinds: Collection[str]
) -> ExtractionRates:
    """Measure our extraction of `kinds`, our encoder alone, and the peer, which keeps pooled vectors in memory."""
    device = select_device()
    clip = create_random_clip(model)
    retain_freed_memory()
    encoder = PixelEncoder(clip, device)
    batch_times = []
    submit_batch = PixelEncoder.submit_batch
    pixels = torch.randint(256, (encoder.batch_size, *clip.preprocess.shape, 3), dtype=torch.uint8, device=device)
    encoder_rate = len(pixels) / measure_seconds(partial(encoder.submit_batch, pixels, kinds), 1)
    dtype = encoder.dtype
    del encoder

    def record_batch_time(*arguments: Any) -> PendingFeatures:
        batch_times.append(time.perf_counter())
        return submit_batch(*arguments)

    with create_temporary_dataset(directory, size, count) as (dataset, cache_directory):
        Store.create_for_backbone(cache_directory, clip)
        requests = [(clip, [Feature("crop", kind) for kind in kinds])]
        with patch.object(PixelEncoder, "submit_batch", record_batch_time):
            seconds = pipeline.extract_features(dataset, requests, cache_directory, device, record=False)[0]["seconds"]
        rates = (count / seconds, count / (time.perf_counter() - batch_times[0]))
        peak_bytes = get_peak_bytes()

        loader = create_peer_loader(dataset, is_discrete_gpu(device))
        network = clip.network.to(device, dtype)

        def encode_with_peer(batch: Tensor) -> Tensor:
            return network.encode_image(batch.to(device, non_blocking=True).to(dtype)).cpu()

        encode_with_peer(torch.zeros(loader.batch_size or 1, 3, *clip.preprocess.shape))
        peer_rate = count / measure_seconds(lambda: list(map(encode_with_peer, loader)), 0, 0)
    return ExtractionRates(*rates, encoder_rate, peer_rate, get_dtype_name(dtype), peak_bytes)
