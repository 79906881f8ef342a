"""The whole of `czsl extract` from an empty cache, with an encoder that is not the limit. Rates are in images/s."""

import json
import multiprocessing
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

from czsl_cache.data.dataset import Dataset
from czsl_cache.images.decoding import read_image_bytes
from czsl_cache.runtime.device import retain_freed_memory
from czsl_cache.runtime.parallel import get_core_count

from .delay import DelayBackbone
from .extraction import create_peer_loader, create_temporary_dataset


class PipelineRates(NamedTuple):
    command: float
    """From the start of the interpreter to its exit."""
    after_imports: float
    decoding: float
    peer: float


def _decode_file(path: str) -> None:
    preprocess = DelayBackbone.preprocess
    preprocess.render_view(preprocess.decode_image(read_image_bytes(path)), "crop", "")


def _measure_decoding(dataset: Dataset) -> float:
    """Return the rate at which a process on each core reads, decodes and resizes the files, and discards them."""
    paths = [str(dataset.roots[0] / name) for name in dataset.images]
    retain_freed_memory()
    with multiprocessing.get_context("fork").Pool(get_core_count()) as pool:
        start_time = time.perf_counter()
        pool.map(_decode_file, paths, chunksize=max(1, len(paths) // (64 * get_core_count())))
        return len(paths) / (time.perf_counter() - start_time)


def _measure_peer(dataset: Dataset) -> float:
    start_time = time.perf_counter()
    image_count = sum(map(len, create_peer_loader(dataset)))
    return image_count / (time.perf_counter() - start_time)


def measure_pipeline(directory: Path, size: tuple[int, int], count: int) -> PipelineRates:
    """The labels have no split, so the command also computes signatures. The encoder is twice as fast as decoding."""
    with create_temporary_dataset(directory, size, count) as (dataset, cache_directory):
        os.sync()  # Otherwise the first measurement competes with the writing of the files.
        decoding_rate = _measure_decoding(dataset)
        command = [sys.executable, "-m", "benchmarks.delayed_command", str(2 * decoding_rate), "extract", "--json"]
        command += ["--data", dataset.source, "--backbone", "delay", "--for", "crop/pooled"]
        command += ["--device", "cpu", "--cache-dir", str(cache_directory)]
        start_time = time.perf_counter()
        output = subprocess.run(command, cwd=Path(__file__).parents[1], check=True, capture_output=True).stdout
        seconds = time.perf_counter() - start_time
        [result] = json.loads(output)
        assert result["encoded"] == count, result
        decoding_rate = (decoding_rate + _measure_decoding(dataset)) / 2  # The machine's speed may drift.
        return PipelineRates(count / seconds, count / result["seconds"], decoding_rate, _measure_peer(dataset))
