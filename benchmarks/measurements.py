"""Measurements of training and evaluation. Each runs in a separate process, to isolate its peak memory."""

import math
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from czsl_cache import Folders
from czsl_cache.artifacts.recipe import Recipe
from czsl_cache.artifacts.records import SettingValues
from czsl_cache.artifacts.run import Run
from czsl_cache.backbones.blocks import FrozenLinear
from czsl_cache.data.dataset import TEST, VAL, Dataset
from czsl_cache.evaluation.scoring import MAX_BLOCK_SIZE, ScoringPass
from czsl_cache.heads import Head
from czsl_cache.heads.registry import find_head
from czsl_cache.heads.ulao import Ulao
from czsl_cache.metrics.score_file import score_arrays
from czsl_cache.runtime.device import get_device_name, get_dtype_name, select_device, select_dtype
from czsl_cache.training.models import create_model
from czsl_cache.training.sampler import BatchSampler
from czsl_cache.training.selection import open_cached_dataset, resolve_cached_settings
from czsl_cache.training.sources import Model
from czsl_cache.training.step import TrainStep

from .synthetic import create_random_clip, create_random_resnet, create_schema

HAS_GPU = torch.accelerator.device_count() > 0


class MatmulRate(NamedTuple):
    flops: float
    precision: str
    device: str


class StepTiming(NamedTuple):
    seconds: float
    step_count: int
    batch_size: int
    flops: int
    peak_bytes: int


class BaselineSeconds(NamedTuple):
    """Seconds for one prompt of length 8 with its gradient, and for one image in each image tower."""

    prompt: float
    clip: float
    resnet: float


def measure_seconds(
    function: Callable[[], object], min_seconds: float = 0.5 if HAS_GPU else 3.0, warmup_count: int = 1
) -> float:
    """Return the median duration of calls that take `min_seconds` in total, after `warmup_count` untimed calls."""
    durations: list[float] = []
    while sum(durations[warmup_count:]) <= min_seconds:
        start = time.perf_counter()
        function()
        if HAS_GPU:
            torch.accelerator.synchronize()
        durations.append(time.perf_counter() - start)
    return float(np.median(durations[warmup_count:]))


def get_peak_bytes() -> int:
    """Return the peak allocation on the GPU, or without one the peak resident size, including mapped files."""
    if HAS_GPU:
        return torch.accelerator.max_memory_allocated()
    return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])


def _select_device_and_dtype() -> tuple[torch.device, torch.dtype]:
    device = select_device()
    return device, select_dtype(device, gradients=True)


def measure_matmul_rate() -> MatmulRate:
    """Return the higher rate of `F.linear` and `FrozenLinear` on a large matrix."""
    device, dtype = _select_device_and_dtype()
    side, repeats = (3072, 1) if device.type == "cpu" else (8192, 10)
    x, weight = torch.randn(2, side, side, device=device).to(dtype)
    packed = FrozenLinear(weight, None, device, dtype)
    fastest = min(
        measure_seconds(lambda: [packed(x) for _ in range(repeats)]),
        measure_seconds(lambda: [F.linear(x, weight) for _ in range(repeats)]),
    )
    return MatmulRate(2 * repeats * side**3 / fastest, get_dtype_name(dtype), get_device_name(device))


def _create_model(directory: Path, data: str, name: str, settings: SettingValues) -> tuple[Model, Dataset]:
    recipe = Recipe(head=name, data=str(directory / data), settings=settings)
    head_class = find_head(name)
    cached = open_cached_dataset(recipe, Folders(cache=directory / "cache"), select_device())
    resolved = resolve_cached_settings(cached, head_class, settings)
    return create_model(head_class, resolved, cached, cached.dataset, 0), cached.dataset


def _create_step(
    directory: Path, data: str, name: str, settings: SettingValues, capture: bool = True
) -> tuple[Head, BatchSampler, Callable[[], None]]:
    """Return the head, the sampler and a function that runs one cycle of steps, with the loading of its batches."""
    model, dataset = _create_model(directory, data, name, settings)
    sampler = BatchSampler(model, dataset)
    train_step = TrainStep(model, capture)
    cycle_length = model.head.settings.cycle_length
    batches = (batch for seed in range(10**6) for batch in sampler.iterate_epoch(np.random.default_rng(seed)))
    return model.head.train(), sampler, lambda: train_step(*islice(batches, cycle_length))


def _count_tower_flops(head: Ulao, batch_size: int) -> int:
    """Count the forward and input-gradient products of a cycle, excluding padding and recomputation."""
    attrs = len(head.attr_words)
    objs = len(head.obj_words)
    seen = len(head.vocabulary.seen)
    hinted = {
        "exact": attrs * batch_size * head.settings.text_interval,
        "objects": attrs * objs,
        "shortlist": attrs + head.shortlist * batch_size,
    }[head.hints]
    prompts = seen + objs + hinted
    tokens = 2 * prompts + 2 * attrs
    if head.hints == "shortlist":
        tokens += head.shortlist * batch_size
    # Eleven blocks have 12 width² weights each. The last has 3 for every token, and 9 for the end tokens only.
    return 4 * 768**2 * ((11 * 12 + 3) * tokens + 9 * prompts)


def measure_step(directory: Path, data: str, name: str, settings: SettingValues) -> StepTiming:
    """Return the mean of a cycle's steps."""
    head, sampler, run_cycle = _create_step(directory, data, name, settings)
    cycle_count = math.ceil(sampler.step_count / head.settings.cycle_length)
    # An epoch's last cycle may be shorter, but counts in full: its pass through the text tower is most of its time.
    seconds = measure_seconds(run_cycle, warmup_count=5 if HAS_GPU else 1) * cycle_count / sampler.step_count
    flops = _count_tower_flops(head, sampler.batch_size) if isinstance(head, Ulao) else 0
    flops = flops * cycle_count // sampler.step_count
    return StepTiming(seconds, sampler.step_count, sampler.batch_size, flops, get_peak_bytes())


@torch.no_grad()
def measure_validation(directory: Path, data: str) -> float:
    """Return the seconds of ULAO's pass over val: its shared prompts, and its images extrapolated from one block."""
    model, dataset = _create_model(directory, data, "ulao", {})
    head = model.head.eval()
    rows = dataset.get_rows(VAL)
    pairs = head.vocabulary.candidates(dataset.get_pairs(VAL))
    embed_features = head.create_embedder()
    assert embed_features is not None
    shared_seconds = measure_seconds(lambda: (head.create_embedder(), head.encode_pairs(pairs)), warmup_count=0)
    block_seconds = measure_seconds(lambda: embed_features(model.source.load_features(rows[:MAX_BLOCK_SIZE])))
    return shared_seconds + block_seconds * len(rows) / MAX_BLOCK_SIZE


def profile_step(directory: Path, data: str, name: str, settings: SettingValues) -> dict[str, float]:
    """Return each operation's share of the device time in the second step, without graph capture."""
    run_step = _create_step(directory, data, name, settings, capture=False)[2]
    run_step()
    with torch.profiler.profile() as profiler:
        run_step()
    events = [event for event in profiler.key_averages() if event.device_type == torch.autograd.DeviceType.CPU]
    times = {event.key: event.self_device_time_total if HAS_GPU else event.self_cpu_time_total for event in events}
    return {key: times[key] / sum(times.values()) for key in sorted(times, key=times.__getitem__, reverse=True)}


def measure_run(directory: Path, data: str, name: str, epoch_count: int) -> tuple[float, list[float]]:
    """Return the seconds of `czsl train` in a new process, and those of each epoch with its evaluation."""
    with tempfile.TemporaryDirectory(dir=directory) as run_directory:
        arguments = ["train", "--head", name, "--data", str(directory / data), "--cache-dir", str(directory / "cache")]
        arguments += ["--out", run_directory, "--set", f"epochs={epoch_count}"]
        seconds = measure_command("-m", "czsl_cache", *arguments, min_seconds=0, warmup_count=0)
        return seconds, [epoch["seconds"] for epoch in Run.read(Path(run_directory)).record.epochs]


def measure_baselines(prompt_count: int, image_count: int) -> BaselineSeconds:
    """Measure the libraries' modules, frozen and cast to the precision of our steps."""
    device, dtype = _select_device_and_dtype()
    clip: Any = create_random_clip("ViT-L-14").network.to(device, dtype)
    resnet: Any = create_random_resnet().network
    resnet.to(device, dtype, memory_format=torch.channels_last)
    embeddings = torch.randn(prompt_count, 8, 768, device=device, requires_grad=True)
    pixels = (
        torch.randn(image_count, 3, 224, 224, device=device).to(dtype).contiguous(memory_format=torch.channels_last)
    )

    def encode_prompts() -> None:
        x = clip.transformer(embeddings.to(dtype) + clip.positional_embedding[:8], attn_mask=clip.attn_mask[:8, :8])
        F.normalize((clip.ln_final(x[:, 5]) @ clip.text_projection).float())[:, 0].sum().backward()

    return BaselineSeconds(
        measure_seconds(encode_prompts) / prompt_count,
        measure_seconds(lambda: clip.encode_image(pixels)) / image_count,
        measure_seconds(lambda: resnet.forward_features(pixels)) / image_count,
    )


def measure_open_world(directory: Path) -> tuple[int, int]:
    """Return the peak bytes before and after ULAO's open-world evaluation on C-GQA.

    The text tower is truncated to one block, which needs as much activation memory as twelve.
    """
    model, dataset = _create_model(directory, "C-GQA", "ulao", {})
    del model.head.tower._blocks[:-1]
    model_bytes = get_peak_bytes()
    test = ScoringPass.run(model.head, dataset, TEST, model.source.load_features, keep_outputs=False)
    test.score_open_world().compute_outcomes()
    return model_bytes, get_peak_bytes()


def measure_metrics() -> tuple[float, dict[str, float]]:
    """Return the seconds for all metrics of a score matrix, and for one row-wise maximum in each library."""
    rng = np.random.default_rng(0)
    column_count = 1962
    scores = rng.standard_normal((12_995, column_count), np.float32)
    targets = rng.integers(column_count, size=12_995)
    scores[np.arange(len(targets)), targets] += 3
    pairs = np.stack(create_schema(115, 245).encoding.decode(np.arange(column_count)), axis=1)
    order = rng.permutation(column_count)
    return measure_seconds(lambda: score_arrays(scores, pairs, targets, order < 1262, order < 1662), 1), {
        "torch": measure_seconds(lambda: torch.from_numpy(scores).max(1), 1),
        "numpy": measure_seconds(lambda: scores.max(1), 1),
    }


def measure_command(*arguments: str, min_seconds: float = 3.0, warmup_count: int = 1) -> float:
    """Return the seconds that a Python interpreter takes with `arguments`."""
    command = [sys.executable, *arguments]
    return measure_seconds(lambda: subprocess.run(command, check=True, capture_output=True), min_seconds, warmup_count)
