"""Holds out each value of a column in turn, and counts how many of its images each novelty score flags."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import click
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from czsl_cache import Folders
from czsl_cache.cache.cached_dataset import CachedDataset, list_dataset_stores
from czsl_cache.cache.labelled import load_labelled_keys
from czsl_cache.cache.store import Feature
from czsl_cache.cli import options
from czsl_cache.cli.output import print_result
from czsl_cache.data.dataset import TEST, TRAIN, VAL, Dataset
from czsl_cache.data.loading import build_dataset, read_source_table
from czsl_cache.data.sources import find_source
from czsl_cache.display.rendering import Table
from czsl_cache.evaluation.scoring import sample_rows
from czsl_cache.tagging.model import NoveltyModel, SubspaceNovelty
from czsl_cache.tagging.novelty import FALSE_ALARM_RATE, create_novelty_scorer, fit_neighbours

CPU = torch.device("cpu")
SMALL_SIZE = 800
SMALL_SAMPLE_COUNT = 5


def fit_subspace(dataset: Dataset, load_pooled: Callable[[np.ndarray], Tensor]) -> SubspaceNovelty:
    """Return the baseline: a Mahalanobis distance under probabilistic PCA, scaled on val and out-of-fold distances."""

    def fit_distance(pooled: Tensor) -> SubspaceNovelty:
        component_count = min(64, len(pooled) // 4)
        centred = pooled - pooled.mean(0)
        _, singular_values, directions = torch.linalg.svd(centred, full_matrices=False)
        variances = singular_values[:component_count].square()
        residual = float(centred.square().sum() - variances.sum()) / (pooled.shape[1] - component_count)
        components = directions[:component_count].T * (1 - residual / variances.clamp(min=residual)).sqrt()
        return SubspaceNovelty(pooled.mean(0).numpy(), components.numpy(), np.array(1.0))

    train = load_pooled(sample_rows(dataset.get_all_rows(TRAIN), 4096))
    model = fit_distance(train)
    distances = [create_novelty_scorer(model, CPU)(load_pooled(dataset.get_all_rows(VAL)))]
    if len(distances[0]) < 1000:
        for fold in np.array_split(np.arange(len(train)), 5):
            fold_model = fit_distance(train[np.delete(np.arange(len(train)), fold).tolist()])
            distances.append(create_novelty_scorer(fold_model, CPU)(train[fold.tolist()]))
    return model._replace(scale=np.array(1 / float(torch.cat(distances).quantile(1 - FALSE_ALARM_RATE))))


def read_categories(data: Path, column: str, dataset: Dataset) -> np.ndarray:
    source = find_source(data, Path())
    loaded = build_dataset(source, read_source_table(source, all_columns=True))
    cells = np.array(loaded.source_table.table.get_column(column))[loaded.table_rows]
    by_image = dict(zip(loaded.dataset.images, cells, strict=True))
    return np.array([by_image[image] for image in dataset.images])


def measure_model(model: NoveltyModel, known: Tensor, held_out: Tensor) -> list[float]:
    """Return the flagged percentage of the `held_out` images and of the `known` ones."""
    score_novelty = create_novelty_scorer(model, CPU)
    return [100 * float((score_novelty(pooled) > 1).float().mean()) for pooled in (held_out, known)]


@click.command()
@click.argument("data", type=click.Path(path_type=Path))
@click.option("--column", default="Category", help="A column of the table, which need not be described.")
@click.option("--backbone", default="siglip2-b16")
@options.json
def main(data: Path, column: str, backbone: str, as_json: bool) -> None:
    """Fit on train and val of the description DATA without each value, and flag its test images."""
    dataset, keys = load_labelled_keys(str(data), Folders())
    store = next(store for store in list_dataset_stores(Folders().cache, dataset) if store.name == backbone)
    table = CachedDataset(dataset, keys, store, CPU).get_table(Feature(store.spec.default_view, "pooled"))
    pooled = F.normalize(table.take(np.arange(len(dataset))).float())
    categories = read_categories(data, column, dataset)
    is_test = dataset.split == TEST

    rows = []
    for size in (SMALL_SIZE, None):
        for category in np.unique(categories):
            all_rows = np.flatnonzero((categories != category) & ~is_test)
            samples = [all_rows]
            if size:
                generators = map(np.random.default_rng, range(SMALL_SAMPLE_COUNT))
                samples = [np.sort(generator.choice(all_rows, size, replace=False)) for generator in generators]

            known = pooled[is_test & (categories != category)]
            held_out = pooled[is_test & (categories == category)]
            results = []
            for sample in samples:
                split = np.full_like(dataset.split, TEST)
                split[sample] = dataset.split[sample]
                models = [
                    fit(replace(dataset, split=split), pooled.__getitem__) for fit in (fit_neighbours, fit_subspace)
                ]
                results.append([value for model in models for value in measure_model(model, known, held_out)])
            rows.append([size or "all", str(category), *np.mean(results, axis=0).round(1).tolist()])

    header = ["images", "held out", "neighbours: flagged", "false alarms", "Mahalanobis: flagged", "its false alarms"]
    print_result([dict(zip(header, row, strict=True)) for row in rows], as_json, Table(header, rows))


if __name__ == "__main__":
    main()
