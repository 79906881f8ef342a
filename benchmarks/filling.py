"""The time of `czsl fill` on a synthetic table, as it grows."""

import csv
from collections.abc import Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import click

import czsl_cache
from czsl_cache import Folders
from czsl_cache.cli import options
from czsl_cache.cli.output import print_result
from czsl_cache.display.rendering import Table
from czsl_cache.heads.best import Best
from czsl_cache.storage.tables import write_csv, write_xlsx

from .iteration import time_command
from .synthetic import CATALOGUE_COLUMNS, cache_random_features, write_catalogue

LABEL_COUNT = 999
"""The leading rows, which are whole products, keep their labels."""


def _describe_rows(rows: Sequence[Sequence[str]], path: Path) -> Path:
    write_table = write_xlsx if path.suffix == ".xlsx" else write_csv
    write_table(path, rows)
    obj_column, *attr_columns = CATALOGUE_COLUMNS
    description = path.with_name(f"{path.name}.toml")
    czsl_cache.init_data(
        path,
        images=path.parent / "images",
        image_column="Photo",
        obj_column=obj_column,
        attr_columns=attr_columns,
        out=description,
    )
    return description


def measure_fill(row_counts: Sequence[int], directory: Path) -> Iterator[dict[str, object]]:
    """Yield the seconds of a new process that scores every row, and of one that finds those scores in the cache."""
    write_catalogue(directory, max(row_counts))
    with (directory / "catalogue.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.reader(file))
    for row in rows[LABEL_COUNT + 1 :]:
        row[2:] = [""] * len(CATALOGUE_COLUMNS)
    folders = Folders(directory / "data", directory / "cache", directory / "runs")
    cache_random_features(_describe_rows(rows, directory / "all.csv"), Best.backbone, folders)
    czsl_cache.train(data=directory / "all.csv.toml", out=directory / "run", folders=folders)

    for row_count in row_counts:
        for suffix in (".csv", ".xlsx"):
            data = _describe_rows(rows[: row_count + 1], directory / f"{row_count}{suffix}")
            arguments = ["fill", "run", f"--data={data}", f"--out=filled-{row_count}{suffix}"]
            first_seconds = time_command(directory, *arguments)
            second_seconds = time_command(directory, *arguments)
            yield {
                "rows": row_count,
                "format": suffix,
                "first": round(first_seconds, 1),
                "again": round(second_seconds, 1),
            }


@click.command(context_settings={"show_default": True})
@click.option("--rows", "row_counts", type=click.IntRange(2000), multiple=True, default=[30_000, 100_000, 300_000])
@options.json
def main(row_counts: tuple[int, ...], as_json: bool) -> None:
    """Fill four columns from random features, which take 45 kB a row in the temporary directory."""
    with TemporaryDirectory() as directory:
        results = list(measure_fill(row_counts, Path(directory)))
    print_result(results, as_json, Table(list(results[0]), [list(result.values()) for result in results]))


if __name__ == "__main__":
    main()
