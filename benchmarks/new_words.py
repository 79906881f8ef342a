"""Measures the scoring of new words: trains `best` without one word at a time, then lists that word as a candidate."""

import logging
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import click
import numpy as np
import torch

from czsl_cache import Folders
from czsl_cache.artifacts.loading import restore_run
from czsl_cache.artifacts.recipe import Recipe
from czsl_cache.artifacts.run import Run
from czsl_cache.cache.cached_dataset import CachedDataset
from czsl_cache.cli import options
from czsl_cache.cli.output import print_result
from czsl_cache.data.columns import Column
from czsl_cache.data.dataset import TRAIN, VAL
from czsl_cache.display.rendering import Table
from czsl_cache.evaluation.scoring import create_feature_loader, split_rows
from czsl_cache.heads.prompts import TEMPLATE, fill_template
from czsl_cache.inference.candidates import read_candidates
from czsl_cache.inference.new_words import NEW_WORD_BIAS, POOLED_KEY, NewWordTagger
from czsl_cache.runtime.device import select_device
from czsl_cache.runtime.logging import logger
from czsl_cache.tagging.model import TagModel
from czsl_cache.tagging.novelty import pool_features
from czsl_cache.training.selection import open_cached_dataset
from czsl_cache.training.trainer import TrainOptions, train_recipe

BIASES = (-3.0, -2.0, NEW_WORD_BIAS, -1.0, 0.0)
METRICS = ("new word", "other words", "new pair", "other pairs")
"""The accuracy of the held-out column and of the pair, on val images with the held-out word and on the others."""


def train_on_rows(recipe: Recipe, cached: CachedDataset, rows: np.ndarray, run_directory: Path) -> Run:
    """Train on `rows`, with a vocabulary of only their words."""
    subset = cached.dataset.select_rows(rows)
    columns = [
        Column.from_labels(column.name, [column.values[index] for index in column.single_targets])
        for column in (subset.obj_column, subset.attr_column)
    ]
    subset = replace(subset, columns=tuple(columns), listed={}, groups=None, group_column=None, published=False)
    subset_cache = CachedDataset(subset, cached.keys[rows], cached.store, cached.device)
    train_recipe(recipe, subset_cache, run_directory.parent, run_directory, TrainOptions(test=False))
    return Run.read(run_directory)


def predict_pairs(run: Run, cached: CachedDataset) -> Iterator[tuple[str, np.ndarray]]:
    """Yield each method's name and its (attr, obj) for every val image, among val's closed-world pairs."""
    dataset = cached.dataset
    head = restore_run(run, cached.cache_directory, cached.device)[1]
    candidates = read_candidates(
        map(dataset.vocabulary.names, dataset.get_candidates(VAL, "closed")), head.vocabulary, True
    )
    names = np.array(list(map(candidates.names, candidates.pairs)))
    tower = head.context.text_encoder
    blocks = list(map(create_feature_loader(cached, head), split_rows(dataset.get_rows(VAL), 512)))
    blocks = [features | {POOLED_KEY: pool_features(head, features)} for features in blocks]
    assert tower is not None
    texts = tower.encode_texts([fill_template(TEMPLATE, *pair) for pair in names])
    yield "zero-shot", names[torch.cat([(x[POOLED_KEY] @ texts.T).argmax(1) for x in blocks]).cpu().numpy()]
    scorer = NewWordTagger(head, TagModel.read(run), candidates)
    for bias in (-1e4, *BIASES):
        scorer.new_word_bias = bias
        indices = torch.cat([scorer(features).pairs.argmax(1) for features in blocks]).cpu().numpy()
        yield f"bias {bias:g}" if bias in BIASES else "word not listed", names[indices]


@click.command(context_settings={"show_default": True})
@click.option("--data", default="utzappos", help=options.DATA_HELP)
@click.option("--backbone", default="clip-vit-b32", help="A cached backbone with a text tower.")
@click.option("--words", "word_count", default=6, help="Hold out this many of the most frequent words of each column.")
@click.option("--train-rows", "train_row_count", type=int, help="Train on a sample of this size.  [default: all]")
@options.settings(help="A setting of `best`.")
@options.json
def main(
    data: str, backbone: str, word_count: int, train_row_count: int | None, settings: dict[str, object], as_json: bool
) -> None:
    """Print each method's accuracies on val, averaged over the held-out attributes and the held-out objects."""
    logger.setLevel(logging.ERROR)
    recipe = Recipe(head="best", data=data, backbone=backbone, settings=settings)
    cached = open_cached_dataset(recipe, Folders(), select_device())
    dataset = cached.dataset
    val_rows = cached.dataset.get_rows(VAL)
    train_rows = np.random.default_rng(0).permutation(dataset.get_rows(TRAIN))[:train_row_count]
    rows = np.concatenate([train_rows, val_rows])
    accuracies = defaultdict[tuple[str, str], list[list[float]]](list)
    expected = np.array(list(map(dataset.vocabulary.names, dataset.pair[val_rows])))
    for axis, (column, words) in enumerate(zip(("attr", "obj"), dataset.encoding.decode(dataset.pair), strict=True)):
        for word in np.argsort(-np.bincount(words[val_rows]), kind="stable")[:word_count]:
            is_new = words[val_rows] == word
            click.echo(f"Holding out {expected[is_new][0, axis]}", err=True)
            with tempfile.TemporaryDirectory() as directory:
                run = train_on_rows(recipe, cached, rows[words[rows] != word], Path(directory, "run"))
                for method, predicted in predict_pairs(run, cached):
                    outcomes = (predicted == expected)[:, axis], (predicted == expected).all(1)
                    accuracies[column, method].append([100 * x[m].mean() for x in outcomes for m in (is_new, ~is_new)])
    header = ("held out", "method", *METRICS)
    table = Table(header, [[*key, *np.mean(values, axis=0).round(1).tolist()] for key, values in accuracies.items()])
    print_result([dict(zip(header, row, strict=True)) for row in table.rows], as_json, table)


if __name__ == "__main__":
    main()
