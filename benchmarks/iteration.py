"""The time from an idea to a number: sweeps of scoring settings, repeated and small runs, and prediction."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from safetensors.torch import save_file

import czsl_cache
from czsl_cache.data.shapes import draw_image
from czsl_cache.heads.best import Best, BestSettings
from czsl_cache.storage.tables import write_csv

from .synthetic import create_random_clip, create_schema, prepare_features

GRID = "mode = 'grid'\n[space]\nprior = [0.4, 0.8, 1.2]\ntwin = [0.0, 0.5, 1.0]\nzero_shot = [0.1, 0.25, 0.5]"


def time_command(directory: Path, *arguments: object, thread_count: int | None = None) -> float:
    """Return the seconds of `czsl` in a new process, with `directory` as its working directory."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("CZSL_")}
    environment |= {"OMP_NUM_THREADS": str(thread_count)} if thread_count else {}
    command = [sys.executable, "-m", "czsl_cache", *map(str, arguments)]
    start = time.perf_counter()
    subprocess.run(command, cwd=directory, env=environment, check=True, capture_output=True)
    return time.perf_counter() - start


def _write_labels(path: Path, attr_count: int, obj_count: int) -> Path:
    """Label the 300 images with pairs that cover every word, and put every fifth one in val or test."""
    schema = create_schema(attr_count, obj_count)
    rows = [("image", "attr", "obj", "set")]
    for index in range(300):
        split = {0: "val", 5: "test"}.get(index % 10, "train")
        offset = index % 20 < 10 and split != "train"
        rows.append(
            (f"{index}.jpg", schema.attrs[index // 2 % attr_count], schema.objs[(index + offset) % obj_count], split)
        )
    rows += [(f"{i}.jpg", schema.attrs[i], schema.objs[0], "train") for i in range(150, attr_count) if i % 5]
    rows += [(f"{i + 1}.jpg", schema.attrs[i], schema.objs[0], "train") for i in range(150, attr_count, 5)]
    write_csv(path, rows)
    return path


def _prepare_small_dataset(directory: Path) -> Path:
    """Draw 300 images and extract them with a random ViT-B/32. Return the labels, which have 16 × 12 words."""
    clip = create_random_clip("ViT-B-32")
    rng = np.random.default_rng(0)
    (directory / "model").mkdir(parents=True)
    save_file(clip.network.state_dict(), directory / "model/open_clip_model.safetensors")
    (directory / "model/open_clip_config.json").write_text(json.dumps({"model_cfg": clip.config}))
    for index in range(300):
        draw_image("striped", "star", rng).save(directory / f"{index}.jpg")
    labels = _write_labels(directory / "small.csv", 16, 12)
    backbone = f"open_clip:local-dir:{directory}/model"
    time_command(directory, "extract", "--data", labels, "--backbone", backbone, "--for", "best")
    return labels


def measure_iteration(directory: Path) -> Iterator[tuple[str, float, float, str]]:
    """Yield (work, seconds, the baseline's seconds, the baseline's name)."""
    prepare_features(directory, "UT-Zappos", "best")
    (directory / "grid.toml").write_text(GRID)
    options = ["--data", "UT-Zappos", "--set", "max_steps=30"]
    time_command(directory, "train", *options, "--set", "epochs=1")  # Stores the prompts and the statistics.
    seconds = time_command(directory, "sweep", "grid.toml", *options)
    yield (
        "a 27-point grid of `best`'s scoring settings",
        seconds,
        time_command(directory, "train", *options),
        "one run",
    )

    directory = directory / "small"
    labels = _prepare_small_dataset(directory)
    large_defaults = [f"--set={name}={BestSettings.model_fields[name].default}" for name in Best.small_data_defaults]
    seconds = time_command(directory, "train", "--data", labels, thread_count=1)
    baseline = time_command(directory, "train", "--data", labels, *large_defaults, thread_count=1)
    yield "`czsl train`, `best` on 300 images, one core", seconds, baseline, "the defaults for large data sets"

    folders = czsl_cache.Folders(cache=directory / "cache", runs=directory / "runs")
    second = [czsl_cache.train("best", labels, folders=folders)["seconds"] for _ in range(2)][1]
    yield (
        "a second `train` of that in one process",
        second,
        time_command(directory, "train", "--data", labels),
        "`czsl train`",
    )

    time_command(directory, "train", "--data", _write_labels(directory / "large.csv", 160, 120), "--out", "run")
    seconds = time_command(directory, "predict", "run", "0.jpg")
    (directory / "run/weights-pairs.safetensors").unlink()
    baseline = time_command(directory, "predict", "run", "0.jpg")
    yield "`czsl predict`, one image, 160 × 120 words", seconds, baseline, "encoding the pairs' prompts"
