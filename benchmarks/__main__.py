"""Prints each figure with its baseline from the same run."""

import multiprocessing
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import click

from czsl_cache.artifacts.records import SettingValues
from czsl_cache.runtime.parallel import get_core_count

from . import extraction, measurements, pipeline
from .measurements import HAS_GPU, BaselineSeconds, MatmulRate, StepTiming, measure_command
from .release import RELEASE_COMMIT, ROOT, Checkout
from .synthetic import DATASET_SIZES, LARGE_DATASET, prepare_features

DEFAULT_PARTS = (
    "step",
    "epochs",
    "exact",
    "profiles",
    "runs",
    "release",
    "extraction",
    "pipeline",
    "evaluation",
    "start",
    "iteration",
)
HEADER = ("work", "ours", "baseline", "gain", "precision, peak memory, share of the matmul rate")
PUBLIC_DATASETS = ("UT-Zappos", "MIT-States", "C-GQA")
SMALL_IMAGE = (136, 102)
MEDIUM_IMAGE = (500, 375)
LARGE_IMAGE = (4000, 3000)
IMAGE_FLOPS = {"ViT-B-32": 8.8e9, "ViT-L-14": 162e9}
EXACT_STEP: SettingValues = {"hints": "exact", "batch_size": 64, "text_interval": 1}
EXIT_AT_FIRST_STEP = (
    "from czsl_cache import cli; import gc, os; gc.set_threshold(cli.GC_THRESHOLD); "
    "from czsl_cache.training.step import TrainStep; TrainStep.__call__ = lambda *_: os._exit(0); "
    "cli.main(cli.train.train_head)"
)


class Row(NamedTuple):
    work: str
    measured: str = ""
    baseline: str = ""
    gain: str = ""
    notes: str = ""


def run_in_process[*Arguments, Result](function: Callable[[*Arguments], Result], *arguments: *Arguments) -> Result:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch"])
    with ProcessPoolExecutor(1, context) as executor:
        return executor.submit(function, *arguments).result()


def format_seconds(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds < 100 else f"{seconds:,.0f} s"


def format_duration_row(work: str, seconds: float, baseline: float, baseline_name: str, notes: str = "") -> Row:
    return Row(
        work,
        format_seconds(seconds),
        f"{format_seconds(baseline)}, {baseline_name}",
        f"{baseline / seconds:.2f}x",
        notes,
    )


def format_rate_row(work: str, rate: float, baseline: float, baseline_name: str, notes: str = "") -> Row:
    return Row(
        work, f"{rate:,.1f} images/s", f"{baseline:,.1f} images/s, {baseline_name}", f"{rate / baseline:.2f}x", notes
    )


class Suite:
    """`measure_PART` yields the rows of a part, and writes the synthetic data that they need to `directory`."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory

    @cached_property
    def matmul_rate(self) -> MatmulRate:
        return run_in_process(measurements.measure_matmul_rate)

    @cached_property
    def baselines(self) -> BaselineSeconds:
        """Measured on the 1,119 prompts of a UT-Zappos step at batch 64, and on 16 images."""
        scale = 8 if HAS_GPU else 1
        return run_in_process(measurements.measure_baselines, 1119 * scale, 16 * scale)

    def _prepare_features(self, data: str, head: str = "ulao") -> None:
        run_in_process(prepare_features, self.directory, data, head)

    def _time_step(self, data: str, head: str = "ulao", **settings: object) -> tuple[StepTiming, str]:
        self._prepare_features(data, head)
        timing = run_in_process(measurements.measure_step, self.directory, data, head, settings)
        share = f", {timing.flops / timing.seconds / self.matmul_rate.flops:.0%}" if timing.flops else ""
        return timing, f"{self.matmul_rate.precision}, {timing.peak_bytes / 1e9:.1f} GB{share}"

    def _estimate_prompt_seconds(self, data: str, batch_size: int) -> float:
        size = DATASET_SIZES[data]
        return (batch_size * size.attr_count + size.obj_count + size.seen_count) * self.baselines.prompt

    def measure_step(self) -> Iterator[Row]:
        timing, notes = self._time_step("UT-Zappos", "ulao", **EXACT_STEP)
        work = "ULAO step, exact hints, UT-Zappos, batch 64"
        baseline = self._estimate_prompt_seconds("UT-Zappos", 64)
        yield format_duration_row(work, timing.seconds, baseline, "each prompt alone", notes)
        baseline += 64 * self.baselines.clip
        yield format_duration_row(work, timing.seconds, baseline, "image tower and each prompt alone †", notes)

    def measure_epochs(self) -> Iterator[Row]:
        for data in DATASET_SIZES:
            timing, notes = self._time_step(data, tokens="pooled") if data == LARGE_DATASET else self._time_step(data)
            seconds, step_count, batch_size, *_ = timing
            baseline = self._estimate_prompt_seconds(data, batch_size)
            name = "each prompt alone †"
            if data.startswith("UT-Zappos"):
                baseline = baseline + batch_size * self.baselines.clip
                name = f"image tower and {name}"
            work = f"ULAO epoch, {data}, batch {batch_size} †"
            yield format_duration_row(work, step_count * seconds, step_count * baseline, name, notes)
        (seconds, step_count, batch_size, *_), notes = self._time_step("UT-Zappos", "scd")
        work = f"SCD epoch, UT-Zappos, batch {batch_size} †"
        baseline = seconds + batch_size * self.baselines.resnet
        yield format_duration_row(work, step_count * seconds, step_count * baseline, "ResNet18 at every step †", notes)
        (seconds, step_count, batch_size, *_), notes = self._time_step("C-GQA", "best")
        yield Row(f"`best` epoch, C-GQA, batch {batch_size} †", f"{step_count * seconds:.3g} s", notes=notes)

    def measure_exact(self) -> Iterator[Row]:
        for data in PUBLIC_DATASETS[1:]:
            timing, notes = self._time_step(data, "ulao", **EXACT_STEP)
            work = f"ULAO step, exact hints, {data}, batch 64"
            baseline = self._estimate_prompt_seconds(data, 64)
            yield format_duration_row(work, timing.seconds, baseline, "each prompt alone †", notes)

    def measure_runs(self, extrapolate: bool = False) -> Iterator[Row]:
        """Complete runs, on a GPU only. With `extrapolate`, the two larger data sets train for two epochs."""
        runs = [*((data, "ulao", 10) for data in PUBLIC_DATASETS), ("UT-Zappos", "scd", 50)]
        for data, head, epoch_count in runs if HAS_GPU else ():
            self._prepare_features(data, head)
            timed_count = 2 if extrapolate and data != "UT-Zappos" else epoch_count
            seconds, epoch_seconds = measurements.measure_run(self.directory, data, head, timed_count)
            extra_seconds = (epoch_count - timed_count) * epoch_seconds[-1]
            work = f"`czsl train --head {head}`, {data}, {epoch_count} epochs"
            if timed_count < epoch_count:
                work += " †"
            notes = (
                f"{self.matmul_rate.precision}; epochs and evaluations take {sum(epoch_seconds) + extra_seconds:.1f} s"
            )
            yield Row(work, f"{seconds + extra_seconds:.1f} s", notes=notes)

    def measure_release(self) -> Iterator[Row]:
        """ULAO's defaults beside those of the last release, which is read from the git history."""
        checkouts = Checkout(ROOT, self.directory / "current"), Checkout.unpack_release(self.directory / "release")

        def compare_checkouts(work: str, measure: Callable[[Checkout], float]) -> Row:
            seconds, baseline = map(measure, checkouts)
            return format_duration_row(work, seconds, baseline, RELEASE_COMMIT)

        def compare_epochs(data: str) -> Row:
            """Validation encodes the same prompts in both checkouts, so it is measured once."""
            directory = checkouts[0].prepare_features("ViT-L-14", data)
            val_seconds = run_in_process(measurements.measure_validation, directory, data)
            work = f"ULAO epoch, {data}, ViT-L/14, with {format_seconds(val_seconds)} of validation †"
            return compare_checkouts(
                work, lambda checkout: checkout.measure_epoch_steps("ViT-L-14", data) + val_seconds
            )

        work = "`czsl train --head ulao`, UT-Zappos, ViT-B/32"
        yield compare_checkouts(work, lambda checkout: checkout.measure_run("ViT-B-32", "UT-Zappos"))
        yield compare_checkouts("`make demo`, after the install", Checkout.measure_demo)
        yield from map(compare_epochs, PUBLIC_DATASETS[1:])

    def measure_profiles(self) -> Iterator[Row]:
        for data in PUBLIC_DATASETS:
            self._prepare_features(data)
            shares = run_in_process(measurements.profile_step, self.directory, data, "ulao", EXACT_STEP)
            notes = ", ".join(f"{name.rpartition(':')[2]} {share:.0%}" for name, share in list(shares.items())[:8])
            yield Row(f"profile of the ULAO step, exact hints, {data}", notes=notes)

    def measure_extraction(self) -> Iterator[Row]:
        kinds = ["pooled"] if HAS_GPU else ["pooled", "grid", "layers", "spread"]
        cpu_cases = [("ViT-B-32", MEDIUM_IMAGE, 1024), ("ViT-L-14", MEDIUM_IMAGE, 96)]
        gpu_cases = [
            ("ViT-B-32", SMALL_IMAGE, 30_000),
            ("ViT-B-32", LARGE_IMAGE, 1024),
            ("ViT-L-14", SMALL_IMAGE, 30_000),
        ]
        for model, size, count in gpu_cases if HAS_GPU else cpu_cases:
            rates = run_in_process(extraction.measure_extraction, self.directory, model, size, count, kinds)
            share = rates.total * IMAGE_FLOPS[model] / self.matmul_rate.flops
            work = f"extraction, {model}, {count:,} JPEGs of {size[0]} × {size[1]}"
            notes = f"{rates.precision}, {rates.peak_bytes / 1e9:.1f} GB, {share:.0%}; stores {', '.join(kinds)}"
            yield format_rate_row(work, rates.total, rates.peer, "open_clip with a DataLoader", notes)
            if size != LARGE_IMAGE:  # A batch is too large a part of that case.
                yield format_rate_row(f"{work}, after start-up", rates.after_start, rates.encoder, "encoder alone")

    def measure_pipeline(self) -> Iterator[Row]:
        """Each data set takes about a minute to decode on up to 8 cores."""
        core_count = min(get_core_count(), 8)
        for size, count in ((SMALL_IMAGE, 50_000 * core_count), (LARGE_IMAGE, 1024 * core_count)):
            rates = run_in_process(pipeline.measure_pipeline, self.directory, size, count)
            work = f"`czsl extract`, {count:,} JPEGs of {size[0]} × {size[1]}"
            notes = f"{rates.after_imports:,.1f} images/s after the imports; target"
            yield format_rate_row(work, rates.command, rates.decoding, "decoding alone", f"{notes} 0.85x")
            yield format_rate_row(work, rates.command, rates.peer, "the peer's DataLoader", "target 2x")

    def measure_evaluation(self) -> Iterator[Row]:
        self._prepare_features("C-GQA")
        model_bytes, peak_bytes = run_in_process(measurements.measure_open_world, self.directory)
        measured = f"{(peak_bytes - model_bytes) / 1e9:.2f} GB beyond the model"
        notes = f"{self.matmul_rate.precision}, {peak_bytes / 1e9:.1f} GB"
        yield Row("open world of C-GQA, 5,098 × 278,362", measured, notes=notes)
        seconds, baselines = run_in_process(measurements.measure_metrics)
        for library, baseline in baselines.items():
            yield format_duration_row(
                "metrics of 12,995 × 1,962 scores", seconds, baseline, f"one {library} max", "float32"
            )

    def measure_start(self) -> Iterator[Row]:
        for data in ("UT-Zappos", LARGE_DATASET):
            self._prepare_features(data)
        baseline = measure_command("-c", "import torch")
        cache_option = ["--cache-dir", str(self.directory / "cache")]
        for command, options in (("--help", []), ("runs", cache_option), ("cache list", cache_option)):
            seconds = measure_command("-m", "czsl_cache", *command.split(), *options)
            yield format_duration_row(f"`czsl {command}`", seconds, baseline, "import torch")
        for data, tokens in (("UT-Zappos", "layers"), (LARGE_DATASET, "pooled")):
            options = [
                "--head",
                "ulao",
                "--data",
                str(self.directory / data),
                "--set",
                f"tokens={tokens}",
                *cache_option,
            ]
            seconds = measure_command("-c", EXIT_AT_FIRST_STEP, *options, "--runs-dir", str(self.directory / "runs"))
            yield format_duration_row(f"`czsl-train` to its first step, {data}", seconds, baseline, "import torch")

    def measure_iteration(self) -> Iterator[Row]:
        from .iteration import measure_iteration

        directory = self.directory / "iteration"
        directory.mkdir(exist_ok=True)
        return (format_duration_row(*result) for result in measure_iteration(directory))

    def measure_gpu(self) -> Iterator[Row]:
        yield from self.measure_extraction()
        yield from self.measure_runs(extrapolate=True)


@click.command()
@click.argument("parts", nargs=-1, type=click.Choice([*DEFAULT_PARTS, "gpu"]))
def main(parts: tuple[str, ...]) -> None:
    """Run the named parts, or all except `gpu`. It needs Linux, 12 GB of memory and 13 GB of temporary disk.

    `gpu` runs the accelerator tests, the extraction rows and the training runs. A failed test gives status 1.
    """
    if "gpu" in parts and not HAS_GPU:
        raise click.UsageError("The part `gpu` needs a GPU, and torch finds none.")
    test_command = [sys.executable, "-m", "pytest", "-q", "-k", "accelerator"]
    test_status = "gpu" in parts and subprocess.run(test_command, cwd=ROOT).returncode
    with tempfile.TemporaryDirectory() as directory:
        suite = Suite(Path(directory))
        click.echo(f"| {' | '.join(HEADER)} |\n|{' --- |' * len(HEADER)}")
        for part in parts or DEFAULT_PARTS:
            for row in getattr(suite, f"measure_{part}")():
                click.echo(f"| {' | '.join(row)} |")
    click.echo("\n† Extrapolated from timed steps, epochs, prompts or images.")
    if rate := vars(suite).get("matmul_rate"):
        click.echo(f"Matrix products on {rate.device}: {rate.flops / 1e9:,.0f} GFLOP/s in {rate.precision}.")
    if test_status:
        raise click.ClickException(f"The accelerator tests failed: pytest exited with status {test_status}.")


if __name__ == "__main__":
    main()
