"""The precision of search for pair queries, on a run's val images."""

from pathlib import Path

import click
import numpy as np

import czsl_cache
from czsl_cache.analysis.query import QueryParser
from czsl_cache.analysis.search import RunSearch
from czsl_cache.artifacts.run import load_finished_runs
from czsl_cache.cli.output import print_result
from czsl_cache.data.dataset import VAL
from czsl_cache.data.schema import format_prompt_label
from czsl_cache.display.rendering import Table


@click.command()
@click.argument("run_directory", type=click.Path(path_type=Path))
@click.option("--top", default=10, help="The cut-off, and the minimum number of val images of a queried pair.")
@click.option("--json", "as_json", is_flag=True)
def main(run_directory: Path, top: int, as_json: bool) -> None:
    """Query each "attribute object" pair of val, and print the mean share of the top val images that have it."""
    dataset = load_finished_runs(run_directory)[0].labels[0]
    rows = dataset.get_rows(VAL)
    columns = dataset.columns[:2]
    val_pairs = dict(zip(dataset.images[rows].tolist(), dataset.pair[rows].tolist(), strict=True))
    pairs, counts = np.unique(dataset.pair[rows], return_counts=True)
    if not len(pairs := pairs[counts >= top]):
        raise click.BadParameter(f"no pair has {top} val images", param_hint="--top")
    search = czsl_cache.load_search(run_directory, dataset.source, preload=False)
    assert isinstance(search, RunSearch)
    is_seen = np.isin(pairs, dataset.vocabulary.seen)
    parsers = {
        "head": search.parser,
        "head for the object, text tower for the rest": QueryParser(columns, [range(len(dataset.objs)), []]),
        "text tower": QueryParser(columns, [[], []]),
    }
    results = []
    for name, search.parser in parsers.items():
        precisions = np.zeros(len(pairs))
        for index, pair in enumerate(pairs.tolist()):
            ranking = search.search(" ".join(map(format_prompt_label, dataset.vocabulary.names(pair))), len(dataset))
            found = [val_pairs[result["image"]] for result in ranking if result["image"] in val_pairs][:top]
            precisions[index] = 100 * found.count(pair) / top
        subsets = {"all": precisions, "seen": precisions[is_seen], "unseen": precisions[~is_seen]}
        results.append({"ranking": name} | {k: round(v.mean(), 1) if len(v) else None for k, v in subsets.items()})
    summary = f"Precision at {top} for {len(pairs)} pairs ({np.sum(~is_seen)} unseen) among {len(rows):,} val images"
    print_result(results, as_json, Table(list(results[0]), [list(result.values()) for result in results]), summary)


if __name__ == "__main__":
    main()
