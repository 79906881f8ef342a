"""The accuracy of one run on each column of a real catalogue, and the times of the commands on a synthetic one."""

import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import click
import numpy as np

import czsl_cache
from czsl_cache import Folders
from czsl_cache.artifacts.recipe import Recipe
from czsl_cache.artifacts.records import SettingValues
from czsl_cache.cache.cached_dataset import CachedDataset
from czsl_cache.cli import options
from czsl_cache.cli.output import print_result
from czsl_cache.data.columns import Column
from czsl_cache.data.dataset import SPLITS, TEST, TRAIN, VAL
from czsl_cache.display.rendering import Table
from czsl_cache.heads.best import Best
from czsl_cache.runtime.device import select_device
from czsl_cache.tagging.metrics import ColumnCounter, ColumnMetrics
from czsl_cache.training.selection import open_cached_dataset, resolve_cached_settings
from czsl_cache.training.trainer import TrainOptions, train_recipe

from .baselines import load_pooled, predict_logistic, search_penalty
from .iteration import time_command
from .synthetic import CATALOGUE_COLUMNS, cache_random_features, write_catalogue

Result = dict[str, object]
MULTI_LABEL_THRESHOLDS = (0.2, 0.3, 0.4, 0.5)


def _get_score(metrics: ColumnMetrics) -> float:
    return (metrics["accuracy"] if metrics["f1"] is None else metrics["f1"]) or 0.0


def _train_columns(recipe: Recipe, cached: CachedDataset, split: int, directory: Path) -> dict[str, ColumnMetrics]:
    result = train_recipe(recipe, cached, directory, None, TrainOptions(resume=True, test=split == TEST))
    if not (tags := result.get("tags", {}).get(SPLITS[split])):
        raise click.UsageError(f"{cached.dataset.name} is a published benchmark, or has no {SPLITS[split]} split.")
    return tags["columns"]


def _evaluate_logistic(pooled: np.ndarray, column: Column, splits: np.ndarray, split: int) -> ColumnMetrics:
    """Fit on train, with the penalty and a multi-label column's threshold that score best on val."""

    def score_tags(probabilities: np.ndarray, scored_split: int, threshold: float) -> ColumnMetrics:
        tags = (probabilities >= threshold) | (np.arange(len(column.values)) == probabilities.argmax(1)[:, None])
        counter = ColumnCounter(len(column.values), column.is_multi_label)
        mask = splits == scored_split
        counter.add_block(probabilities[mask], column.targets[mask], tags[mask], {})
        return counter.compute_metrics()

    fits: dict[float, tuple[np.ndarray, float]] = {}

    def compute_loss(penalty: float) -> float:
        probabilities = predict_logistic(pooled, column, splits == TRAIN, np.ones(len(splits), bool), penalty)
        thresholds = MULTI_LABEL_THRESHOLDS if column.is_multi_label else (np.inf,)
        score, threshold = max((_get_score(score_tags(probabilities, VAL, t)), t) for t in thresholds)
        fits[penalty] = probabilities, threshold
        return -score

    probabilities, threshold = fits[search_penalty(compute_loss)]
    return score_tags(probabilities, split, threshold)


def compare_accuracy(recipe: Recipe, split: int, directory: Path) -> Iterator[Result]:
    """Yield each column's scores. A run needs a pair, so the object's own run is that of the first attribute."""
    cached = open_cached_dataset(recipe, Folders(), select_device())
    dataset = cached.dataset
    joint = _train_columns(recipe, cached, split, directory)
    separate: dict[str, ColumnMetrics] = {}
    obj = dataset.obj_column
    for column in dataset.columns[1:]:
        reduced = replace(dataset, columns=(obj, column))
        separate = _train_columns(recipe, replace(cached, dataset=reduced), split, directory) | separate
    pooled = load_pooled(cached, Best.features(resolve_cached_settings(cached, Best, recipe.settings)))
    for column in dataset.columns:
        logistic = _evaluate_logistic(pooled, column, dataset.split, split)
        methods = {"one run": joint[column.name], "own run": separate[column.name], "logistic regression": logistic}
        keys = {"accuracy": "accuracy", "F1": "f1"} if column.is_multi_label else {"accuracy": "accuracy"}
        for title, key in keys.items():
            scores = {name: dict(metrics)[key] for name, metrics in methods.items()}
            rounded = {name: round(score, 1) if isinstance(score, float) else None for name, score in scores.items()}
            yield {"column": column.name, "images": logistic["images"], "metric": title, **rounded}


def measure_times(
    row_count: int, backbone: str, settings: SettingValues, directory: Path
) -> Iterator[tuple[str, float]]:
    """Yield the seconds of each command in a new process, and of `load_search` and its queries in this one."""
    write_catalogue(directory, row_count)
    obj_column, *attr_columns = CATALOGUE_COLUMNS
    columns = ["--image-column=Photo", "--group-column=Product", f"--obj-column={obj_column}"]
    columns += [f"--attr-column={name}" for name in attr_columns]
    data = directory / "dataset.toml"
    image = directory / "images/0/p0.png"
    yield (
        "czsl data init",
        time_command(directory, "data", "init", "catalogue.csv", "--images=images", *columns, "--out", data),
    )
    folders = Folders(directory / "data", directory / "cache", directory / "runs")
    cache_random_features(data, backbone, folders)
    Recipe(settings=settings).write(directory / "recipe.toml", directory / "head.py")
    for name, arguments in {
        "czsl train, with the first split": ["train", "--config=recipe.toml", "--out=run"],
        "czsl audit": ["audit", "--out=audit.csv"],
        "czsl search, with indexing": ["search", "run", "suede boots"],
        "czsl search, known words": ["search", "run", "suede boots"],
        "czsl search, other words": ["search", "run", "red suede boots"],
        "czsl search, an image": ["search", "run", str(image)],
    }.items():
        yield name, time_command(directory, *arguments, "--data", data)
    start = time.perf_counter()
    search = czsl_cache.load_search(directory / "run", data, folders=folders)
    yield "load_search", time.perf_counter() - start
    for query in ("suede boots", "a red umbrella", "red suede boots", str(image)):
        start = time.perf_counter()
        method = search.search(query)[0]["method"]
        yield f"a query by {method}", time.perf_counter() - start


@click.command()
@click.argument("data", required=False)
@click.option("--rows", "row_count", type=click.IntRange(300), help="Time a synthetic catalogue of this size.")
@click.option("--backbone", help="By default, selected as for `czsl train`; with --rows, the default of `best`.")
@options.settings(help="A setting of every run. Repeatable.")
@options.seeds(help="The seeds over which each run on DATA is averaged.")
@click.option("--no-test", is_flag=True, help="Compare on val, and leave test unscored.")
@click.option("--out", type=options.DIRECTORY, help="Keep the runs on DATA here, and reuse the finished ones.")
@options.json
def main(
    data: str | None,
    row_count: int | None,
    backbone: str | None,
    settings: SettingValues,
    seeds: list[int] | None,
    no_test: bool,
    out: Path | None,
    as_json: bool,
) -> None:
    """Compare accuracies on the cached catalogue DATA or, with --rows, time the commands in a temporary directory."""
    if (data is None) == (row_count is None):
        raise click.UsageError("Pass either DATA or --rows.")
    with TemporaryDirectory() as directory:
        if row_count:
            times = measure_times(row_count, backbone or Best.backbone, settings, Path(directory))
            results: list[Result] = [{"work": name, "seconds": round(seconds, 3)} for name, seconds in times]
        else:
            recipe = Recipe(data=data, backbone=backbone, settings=settings, seeds=seeds)
            results = list(compare_accuracy(recipe, VAL if no_test else TEST, out or Path(directory)))
    print_result(results, as_json, Table(list(results[0]), [list(result.values()) for result in results]))


if __name__ == "__main__":
    main()
