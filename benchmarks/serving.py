"""Measures a run's peak memory and one-image latency, in torch and as an ONNX export, and the two's agreement."""

import json
import multiprocessing
import resource
import runpy
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import click

import czsl_cache

LATENCY_IMAGE_COUNT = 20


def measure_runtime(runtime: str, directory: Path, paths: list[str]) -> tuple[dict[str, float], list[Any]]:
    """Return the measurements and the results of one runtime. Run it in a new process, for the peak memory."""
    start = time.perf_counter()
    predict_image: Callable[[str], Any]
    if runtime == "torch":
        predictor = czsl_cache.load_run(directory, device="cpu")

        def predict_image(path: str) -> Any:
            return predictor.predict(path, top=1, tag_novel=True)[0]
    else:
        model = runpy.run_path(str(directory / "predict.py"))["Model"](directory)

        def predict_image(path: str) -> Any:
            return model.predict(path, tag_novel=True)

    predict_image(paths[0])
    measurements = {"start_seconds": time.perf_counter() - start}
    durations = []
    for path in paths[:LATENCY_IMAGE_COUNT]:
        start = time.perf_counter()
        predict_image(path)
        durations.append(time.perf_counter() - start)
    measurements |= {"one_image_ms": 1000 * statistics.median(durations), "one_image_peak_gb": get_peak_memory() / 1e9}
    start = time.perf_counter()
    results = predictor.predict(paths, top=1, tag_novel=True) if runtime == "torch" else list(map(predict_image, paths))
    measurements["images_per_second"] = len(paths) / (time.perf_counter() - start)
    return measurements | {"peak_gb": get_peak_memory() / 1e9}, results


def get_peak_memory() -> int:
    """Return this process's peak resident bytes. On Linux, `ru_maxrss` would include the parent's."""
    if sys.platform == "linux":
        return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def call_in_process[Result](function: Callable[..., Result], *arguments: object) -> Result:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        return executor.submit(function, *arguments).result()


def list_image_paths(run_directory: Path, split: str, max_count: int | None) -> list[str]:
    """Return evenly spaced files of the run's `split`. The imports are local, to keep them out of the measurements."""
    from czsl_cache.artifacts.run import load_finished_runs
    from czsl_cache.data.dataset import SPLITS

    dataset = load_finished_runs(run_directory)[0].labels.dataset
    names = dataset.images[dataset.get_all_rows(SPLITS.index(split))]
    reader = dataset.create_image_reader()
    step = max(1, len(names) // (max_count or len(names) or 1))
    return [path for name in names[::step][:max_count] if (path := reader.find_path(name))]


def get_labels(result: Any) -> dict[str, object]:
    """Return the top pair, the top tag of each column, all tags, and the novelty flag of a result."""
    labels = [[tag["label"] for tag in tags] for tags in result["columns"].values()]
    return {
        "top_pair": (result["predictions"][0]["attr"], result["predictions"][0]["obj"]),
        "top_tags": [column[:1] for column in labels],
        "all_tags": list(map(sorted, labels)),
        "novel": result["novel"],
    }


@click.command(context_settings={"show_default": True})
@click.argument("run", type=click.Path(path_type=Path, file_okay=False))
@click.option("--split", type=click.Choice(["val", "test"]), default="test", help="The images. No label is read.")
@click.option("--images", "max_count", type=click.IntRange(1), help="Use a sample of this size.  [default: all]")
def main(run: Path, split: str, max_count: int | None) -> None:
    """Print the measurements of the `best` run RUN on the CPU as JSON. Agreements are percentages of images."""
    if not (paths := list_image_paths(run, split, max_count)):
        raise click.UsageError(f"No image file of the {split} split of {run} was found.")
    with tempfile.TemporaryDirectory() as directory:
        exported = call_in_process(czsl_cache.export, run, directory)
        torch_measurements, expected = call_in_process(measure_runtime, "torch", run, paths)
        onnx_measurements, actual = call_in_process(measure_runtime, "onnx", Path(directory), paths)
    labels = list(zip(map(get_labels, expected), map(get_labels, actual), strict=True))
    agreement = {key: 100 * statistics.fmean(x[key] == y[key] for x, y in labels) for key in labels[0][0]}
    document = {"images": len(paths), "agreement": agreement, "torch": torch_measurements, "onnx": onnx_measurements}
    click.echo(json.dumps(document | {"model_bytes": exported["bytes"]}, indent=1))


if __name__ == "__main__":
    main()
