"""How many rows change their split when a table grows: python -m benchmarks.splits DATA"""

from dataclasses import replace

import click
import numpy as np

from czsl_cache import Folders
from czsl_cache.data.dataset import UNSPLIT, Dataset
from czsl_cache.data.loading import load_dataset
from czsl_cache.data.splits.generation import complete_split

ROW_COUNT = 3000
ADDED_COUNT = 210


def split_rows(dataset: Dataset, rows: np.ndarray) -> np.ndarray:
    """Return the splits of the first `ROW_COUNT` of `rows`. Each row is its own group."""
    table = dataset.select_rows(rows).with_split(np.full(len(rows), UNSPLIT, np.int8))
    return complete_split(replace(table, groups=None), np.arange(len(rows))).split[:ROW_COUNT]


@click.command()
@click.argument("data")
@click.option("--samples", "sample_count", default=200)
def measure_stability(data: str, sample_count: int) -> None:
    """Split 3,000 random rows of DATA, add 7% more, and split again."""
    dataset = load_dataset(data, Folders().data)
    for policy in ("random", "compositional"):
        moved_shares = []
        for seed in range(sample_count):
            rows = np.random.default_rng(seed).choice(len(dataset), ROW_COUNT + ADDED_COUNT, replace=False)
            # Other names give other hashes, so that the samples do not all hold out the same pairs.
            attr_column = replace(dataset.attr_column, values=[f"{seed} {attr}" for attr in dataset.attrs])
            renamed = replace(dataset, columns=(dataset.obj_column, attr_column), split_policy=policy)
            moved_shares.append(100 * np.mean(split_rows(renamed, rows[:ROW_COUNT]) != split_rows(renamed, rows)))
        click.echo(
            f"{policy}: median {np.median(moved_shares):.2f}% of the rows moved, at most {max(moved_shares):.1f}%; "
            f"over 1% in {np.mean(np.array(moved_shares) > 1):.1%} of the samples"
        )


if __name__ == "__main__":
    measure_stability()
