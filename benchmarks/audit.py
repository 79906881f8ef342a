"""How many planted label errors the audit ranks first, against cleanlab on a logistic regression."""

import time
from collections.abc import Iterator
from dataclasses import replace

import click
import numpy as np
from cleanlab.multilabel_classification.rank import get_label_quality_scores as get_multi_label_quality_scores
from cleanlab.rank import get_label_quality_scores

from czsl_cache import Folders
from czsl_cache.analysis.audit import FOLD_COUNT, audit_columns
from czsl_cache.api.analysis import open_probe_features
from czsl_cache.cache.labelled import load_readable_rows
from czsl_cache.cache.signatures import find_group_ids
from czsl_cache.cli.output import print_result
from czsl_cache.data.columns import Column
from czsl_cache.data.schema import UNKNOWN
from czsl_cache.data.splits.groups import assign_folds
from czsl_cache.display.rendering import Table
from czsl_cache.runtime.device import select_device
from czsl_cache.tagging.metrics import encode_multi_hot

from .baselines import load_pooled, predict_logistic, search_penalty

CLEANLAB_METHODS = ("self_confidence", "normalized_margin", "confidence_weighted_entropy")


def plant_errors(column: Column, share: float, noise: str, rng: np.random.Generator) -> tuple[Column, np.ndarray]:
    """Replace one value by another in `share` of the known cells. Return the column and the changed rows."""
    counts = column.count_values()
    targets = column.targets.copy()
    candidates = np.flatnonzero(column.is_known & ((targets != UNKNOWN).sum(1) < np.count_nonzero(counts)))
    rows = rng.choice(candidates, max(1, round(share * column.is_known.sum())), replace=False)
    for row in rows:
        cell = targets[row][targets[row] != UNKNOWN]
        weights = (counts > 0 if noise == "uniform" else counts) * 1.0
        weights[cell] = 0
        targets[row, rng.integers(len(cell))] = rng.choice(len(weights), p=weights / weights.sum())
    return replace(column, targets=targets), rows


def rank_with_cleanlab(pooled: np.ndarray, column: Column, folds: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the known rows, worst first, by each of cleanlab's scores. Fold 0's log loss selects the penalty."""
    labels = encode_multi_hot(column.targets, len(column.values))
    rows = np.flatnonzero(column.is_known)

    def compute_log_loss(penalty: float) -> float:
        is_scored = (folds == 0) & column.is_known
        predicted = predict_logistic(pooled, column, folds != 0, is_scored, penalty)
        likelihoods = np.where(labels[is_scored], predicted, 1 - predicted if column.is_multi_label else 1)
        return float(-np.log(likelihoods.clip(1e-9)).sum())

    penalty = search_penalty(compute_log_loss)
    probabilities = np.zeros(labels.shape)
    for fold in np.unique(folds):
        probabilities[folds == fold] = predict_logistic(pooled, column, folds != fold, folds == fold, penalty)
    for method in CLEANLAB_METHODS:
        if column.is_multi_label:
            cells = [np.flatnonzero(mask).tolist() for mask in labels[rows]]
            quality = get_multi_label_quality_scores(cells, probabilities[rows], method=method)
        else:
            quality = get_label_quality_scores(column.targets[rows, 0], probabilities[rows], method=method)
        yield rows[np.argsort(quality, kind="stable")]


@click.command()
@click.argument("data")
@click.option("--backbone", help="By default, it is selected as for `czsl audit`.")
@click.option("--column", "names", multiple=True, help="Measure only this column. Repeatable.")
@click.option("--share", default=0.03, help="The fraction of each column's known cells to change.")
@click.option(
    "--noise", type=click.Choice(["uniform", "frequency"]), default="uniform", help="How a wrong value is drawn."
)
@click.option("--seed", default=0)
@click.option("--json", "as_json", is_flag=True)
def main(
    data: str, backbone: str | None, names: tuple[str, ...], share: float, noise: str, seed: int, as_json: bool
) -> None:
    """Plant errors in all measured columns of the cached DATA at once, and print their share of the top suspects."""
    folders = Folders()
    rng = np.random.default_rng(seed)
    cached, features = open_probe_features(*load_readable_rows(data, folders), backbone, folders, select_device())
    if unknown_names := set(names) - {column.name for column in cached.dataset.columns}:
        raise click.BadParameter(f"{data} has no column {min(unknown_names)!r}", param_hint="--column")
    columns = list(cached.dataset.columns)
    planted = {}
    for index, column in enumerate(columns):
        if not names or column.name in names:
            columns[index], planted[column.name] = plant_errors(column, share, noise, rng)
    cached = replace(cached, dataset=replace(cached.dataset, columns=tuple(columns)))
    group_ids = find_group_ids(folders.cache, cached.dataset, cached.keys)
    start = time.perf_counter()
    audits = audit_columns(cached, features, group_ids, names, min_score=0)
    seconds = time.perf_counter() - start
    start = time.perf_counter()
    pooled = load_pooled(cached, features)
    folds = assign_folds(group_ids, cached.keys, FOLD_COUNT)
    results = []
    for audit in audits:
        rows = planted[audit.column.name]
        rankings = [audit.rows, *rank_with_cleanlab(pooled, audit.column, folds)]
        precisions = [100 * np.isin(ranking[: len(rows)], rows).sum() / len(rows) for ranking in rankings]
        own, *peers = np.round(precisions, 1)
        results.append(
            {"column": audit.column.name, "multi-label": audit.column.is_multi_label, "planted": len(rows)}
            | {"audit": own, "cleanlab's default score": peers[0], "cleanlab's best score": max(peers)}
        )
    peer_seconds = time.perf_counter() - start
    print_result(
        {"columns": results, "seconds": seconds, "peer_seconds": peer_seconds},
        as_json,
        Table(list(results[0]), [list(result.values()) for result in results]),
        f"{len(group_ids):,} images, {cached.store.name}: audit {seconds:.1f} s, peer {peer_seconds:.1f} s",
    )


if __name__ == "__main__":
    main()
