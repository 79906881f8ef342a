"""A fully labelled table with most labels hidden: the labels that `data next` saves, and the precision of `fill`."""

import csv
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from unittest.mock import patch

import click
import numpy as np

import czsl_cache
from czsl_cache import Folders
from czsl_cache.cache.labelled import load_readable_rows
from czsl_cache.cli import options
from czsl_cache.cli.output import print_result
from czsl_cache.data.columns import Column
from czsl_cache.data.dataset import Dataset
from czsl_cache.data.description import Description
from czsl_cache.display.rendering import Table
from czsl_cache.storage.tables import write_csv
from czsl_cache.training import trainer

FRESH_COUNT = 4000
"""About this many images, of whole products, are neither labelled nor chosen. All figures are measured on them."""
INITIAL_COUNT = 100
ROUND_COUNT = 100
CHOSEN_TOTAL = 500
RANDOM_TOTALS = (500, 800, 1200)
LABEL_COUNTS = (300, 600, 1000)
TARGETS = (0.9, 0.95)

Measurement = tuple[tuple[str, ...], str, float]
"""A row's titles, a column's name, and one seed's value."""


@dataclass
class Simulation:
    """One seed's division of a data set into fresh rows, and a pool in random order."""

    dataset: Dataset
    columns: Sequence[Column]
    seed: int
    directory: Path

    def __post_init__(self) -> None:
        rng = np.random.default_rng(self.seed)
        _, products = np.unique(np.asarray(self.dataset.groups), return_inverse=True)
        ranks = rng.permutation(products.max() + 1)[products]
        is_fresh = ranks < np.sort(ranks)[FRESH_COUNT]
        self.fresh_rows = np.flatnonzero(is_fresh)
        self.pool_rows = rng.permutation(np.flatnonzero(~is_fresh))
        self._rows_by_image = {image: row for row, image in enumerate(self.dataset.images)}

    def create_path(self, name: str) -> Path:
        return Path(mkdtemp(dir=self.directory)) / name

    def write_table(self, rows: np.ndarray, label_count: int, has_groups: bool = True) -> Path:
        """Describe `rows`, of which the first `label_count` have labels. The table keeps the data set's order.

        With the labelled rows first, it would be read as one whose products are labelled on their first rows.
        """
        assert self.dataset.groups is not None
        path = self.create_path("table.csv")
        names = [column.name for column in self.columns]
        lines = [["image", "product", *names]]
        for index, row in sorted(enumerate(rows.tolist()), key=lambda item: item[1]):
            labels = [";".join(column.get_labels(row)) if index < label_count else "" for column in self.columns]
            lines.append([self.dataset.images[row], self.dataset.groups[row], *labels])
        write_csv(path, lines)
        description = Description(
            table=path.name,
            images=str(self.dataset.roots[0]),
            image_column="image",
            obj_column=names[0],
            attr_columns=names[1:],
            group_column="product" if has_groups else None,
        )
        path.with_suffix(".toml").write_text(description.format_toml())
        return path.with_suffix(".toml")

    def train_run(self, data: Path, refit: bool) -> str:
        return czsl_cache.train(data=data, seeds=[self.seed], refit=refit, test=False, out=self.create_path("run"))[
            "run"
        ]

    def label_next_rows(self, run: str, data: Path, names: Sequence[str]) -> Path:
        """Return the description of the table with the true labels of the rows that `data next` lists."""
        path = self.create_path("next.csv")
        czsl_cache.list_next_rows(run, data, count=ROUND_COUNT, columns=names, out=path)
        records = _read_records(path)
        for record in records:
            for column in self.columns:
                record[column.name] = ";".join(column.get_labels(self._rows_by_image[record["image"]]))
        write_csv(path, [list(records[0]), *(list(record.values()) for record in records)])
        return Path(czsl_cache.apply_labels(path, data, self.create_path("table.csv"))["files"][-1])

    def score_fresh_rows(
        self, run: str, target: float | None = None, has_groups: bool = True
    ) -> Iterator[tuple[str, float, float]]:
        """Yield each column's name, the percentage of its cells that `fill` fills, and their precision."""
        path = self.create_path("filled.csv")
        czsl_cache.fill(run, self.write_table(self.fresh_rows, 0, has_groups), path, target_precision=target)
        records = _read_records(path)
        for column in self.columns:
            cells = [
                (record[column.name], column.get_labels(self._rows_by_image[record["image"]])) for record in records
            ]
            matches = [set(cell.split(";")) == set(labels) for cell, labels in cells if cell and labels]
            coverage = 100 * len(matches) / sum(bool(labels) for _, labels in cells)
            yield column.name, coverage, 100 * float(np.mean(matches)) if matches else np.nan


def _read_records(path: Path) -> list[dict[str, str]]:
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def measure_sampling(simulation: Simulation) -> Iterator[Measurement]:
    """Yield the accuracy on single fresh photos after random labels, and after rounds of `data next`."""

    def score_run(title: str, run: str, names: Sequence[str]) -> Iterator[Measurement]:
        scores = simulation.score_fresh_rows(run, has_groups=False)
        return (((title,), name, accuracy) for name, _, accuracy in scores if name in names)

    all_names = [column.name for column in simulation.columns]
    for count in RANDOM_TOTALS:
        run = simulation.train_run(simulation.write_table(simulation.pool_rows[:count], count), refit=True)
        yield from score_run(f"{count} random", run, all_names)

    initial_data = simulation.write_table(simulation.pool_rows, INITIAL_COUNT)
    initial_run = simulation.train_run(initial_data, refit=True)
    for names in [all_names, *([name] for name in all_names)]:
        data = initial_data
        run = initial_run
        for _ in range((CHOSEN_TOTAL - INITIAL_COUNT) // ROUND_COUNT):
            data = simulation.label_next_rows(run, data, names)
            run = simulation.train_run(data, refit=True)
        scope = "all columns at once" if names is all_names else "that column"
        yield from score_run(f"{CHOSEN_TOTAL}, chosen for {scope}", run, names)


def measure_precision(simulation: Simulation) -> Iterator[Measurement]:
    """Yield what `fill` reaches on fresh rows: at each target, and for single photos against whole products."""
    for count in LABEL_COUNTS:
        data = simulation.write_table(simulation.pool_rows[:count], count)
        run = simulation.train_run(data, refit=False)
        with patch.object(trainer, "run_folds", return_value=None):
            val_run = simulation.train_run(data, refit=False)
        for title, has_groups in {"accuracy of a photo": False, "accuracy of a product": True}.items():
            for name, _, accuracy in simulation.score_fresh_rows(run, None, has_groups):
                yield (f"{count} labels", "", title), name, accuracy
        for target in TARGETS:
            for name, coverage, _ in simulation.score_fresh_rows(val_run, target):
                yield (f"{count} labels", str(target), "filled, by val alone"), name, coverage
            for name, coverage, precision in simulation.score_fresh_rows(run, target):
                yield (f"{count} labels", str(target), "filled"), name, coverage
                yield (f"{count} labels", str(target), "precision"), name, precision


def _format_values(values: Sequence[float]) -> str:
    """Return the mean and the range over the seeds that have a value."""
    defined = [value for value in values if not np.isnan(value)]
    return f"{np.mean(defined):.1f} ({min(defined):.1f} to {max(defined):.1f})" if defined else ""


@click.command()
@click.argument("experiment", type=click.Choice(["sampling", "precision"]))
@click.argument("data")
@click.option("--column", "names", multiple=True, help="A label column, the objects first.  [default: all]")
@options.seeds(default="0,1,2", help="Each draws other fresh and labelled rows.")
@options.json
def main(experiment: str, data: str, names: tuple[str, ...], seeds: list[int], as_json: bool) -> None:
    """Simulate a user who labels part of the cached, fully labelled catalogue DATA, which has a group column."""
    dataset, _ = load_readable_rows(data, Folders())
    columns_by_name = {column.name: column for column in dataset.columns}
    if dataset.groups is None or not columns_by_name.keys() >= set(names):
        raise click.UsageError(f"{data} needs a group column, and each of the columns {', '.join(names)}.")
    columns = [columns_by_name[name] for name in names or columns_by_name]
    measure = measure_sampling if experiment == "sampling" else measure_precision

    values: dict[tuple[str, ...], dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for seed in seeds:
        with TemporaryDirectory() as directory:
            for titles, name, value in measure(Simulation(dataset, columns, seed, Path(directory))):
                values[titles][name].append(value)
    results = [
        {"measure": ", ".join(filter(None, titles))} | {c.name: _format_values(row[c.name]) for c in columns}
        for titles, row in values.items()
    ]
    print_result(results, as_json, Table(list(results[0]), [list(result.values()) for result in results]))


if __name__ == "__main__":
    main()
