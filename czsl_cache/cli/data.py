"""`czsl data get`, `init`, `check` and `split`."""

import csv
from pathlib import Path
from typing import Any

import click

import czsl_cache

from ..api.arguments import SHARE_RANGE, SPLIT_POLICIES
from ..directories import Folders
from ..display.datasets import format_data_init, tabulate_columns
from ..display.results import format_data_check
from . import options
from .output import print_result

data_group = click.Group("data", help="Download, describe, check, split and label data sets.")


def _parse_values(context: click.Context, parameter: click.Parameter, assignments: tuple[str, ...]) -> object:
    """The values are a row of CSV, so one with a comma can be quoted."""
    values: dict[str, list[str]] = {}
    for assignment in assignments:
        name, equals, text = assignment.partition("=")
        if not equals:
            raise click.BadParameter(f"expected COLUMN=A,B,…; got '{assignment}'")
        rows = csv.reader(text.splitlines(), skipinitialspace=True)
        values.setdefault(name, []).extend(value for row in rows for value in row)
    return values


@data_group.command("get")
@click.argument("name")
@click.option("--archive", "archives", multiple=True, help="An archive's path or URL, instead of the default URL.")
@options.add_common_options
def download_data(name: str, archives: tuple[str, ...], as_json: bool, folders: Folders) -> None:
    """Download and unpack mitstates, utzappos or cgqa, or generate shapes. An existing data set is not modified."""
    result = czsl_cache.get_data(name, archives=archives, folders=folders)
    print_result(result, as_json, f"{result['name']} is in {result['directory']}: {result['split']}")


@data_group.command("init")
@click.argument("source", type=click.Path(path_type=Path), metavar="TABLE_OR_DIRECTORY")
@click.option("--images", type=options.DIRECTORY, help="The images, at any depth.  [default: the table's directory]")
@click.option("--image-column", metavar="COLUMN", help="Each image's path, file name or stem.  [default: guessed]")
@click.option("--obj-column", metavar="COLUMN", help="The objects.  [default: guessed]")
@click.option(
    "--attr-column",
    "attr_columns",
    multiple=True,
    metavar="COLUMN",
    help="Repeatable. The first forms pairs.  [default: guessed, unless --obj-column or --values is given]",
)
@click.option(
    "--group-column", metavar="COLUMN", help="Equal values stay in one split; or `none`.  [default: detected]"
)
@click.option("--set-column", metavar="COLUMN", help="Holds train, val and test; or `none`.  [default: detected]")
@click.option("--sheet", help="The sheet of a workbook.  [default: the one with the columns]")
@click.option("--encoding", help="The text encoding of a CSV file.  [default: detected]")
@click.option("--pattern", help="Take the labels from directory names, as in '{obj}/{attr}'.")
@click.option(
    "--split",
    type=click.Choice(SPLIT_POLICIES, case_sensitive=False),
    default="random",
    help="How a missing split is made. `compositional` holds pairs out of train.",
)
@click.option(
    "--values",
    multiple=True,
    callback=_parse_values,
    metavar="COLUMN=A,B",
    help="The values of a label column that has no labels yet. Repeatable.",
)
@click.option("--out", type=options.FILE, default="dataset.toml", help="The .toml file.")
@options.overwrite
@options.add_common_options
def init_data(as_json: bool, folders: Folders, **arguments: Any) -> None:
    """Write a dataset.toml that describes a CSV, xlsx or Parquet table, or a directory tree, as it is."""
    result = czsl_cache.init_data(**arguments)
    print_result(result, as_json, *format_data_init(result))


@data_group.command("check")
@click.argument("data")
@options.add_common_options
def check_data(data: str, as_json: bool, folders: Folders) -> None:
    """Describe a data set and list its problems. The exit status is 2 if a problem would stop training."""
    result = czsl_cache.check_data(data, folders=folders)
    print_result(result, as_json, tabulate_columns(result["columns"]), "", *format_data_check(result))
    if any(problem["stops_training"] for problem in result["problems"]):
        click.get_current_context().exit(2)


@data_group.command("split")
@click.argument("data", type=click.Path(path_type=Path), metavar="CSV_TOML_OR_RUN")
@click.option("--out", type=options.FILE, required=True, help="A copy of the table with the split in a column `set`.")
@click.option(
    "--group",
    metavar="COLUMN",
    help="The column whose equal values stay in one split, or `none`.  "
    "[default: a column named like product, sku, item, style or group]",
)
@click.option("--seed", type=click.IntRange(0), default=0, help="The random seed.")
@click.option(
    "--share",
    type=click.FloatRange(*SHARE_RANGE),
    help="The fraction in val and in test: of the pairs, or of the rows under the `random` policy.  [default: 0.12]",
)
@options.overwrite
@options.add_common_options
def split_data(as_json: bool, **arguments: Any) -> None:
    """Write the split that training would generate for a table, or the one that a run was trained on."""
    result = czsl_cache.split_data(**arguments)
    print_result(result, as_json, f"Wrote {' and '.join(result['files'])}: {result['split']}. {result['grouping']}")
