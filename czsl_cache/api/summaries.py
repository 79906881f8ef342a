"""Checks, comparisons and reports. Importing this module does not import torch."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, TypedDict

from ..directories import Folders
from ..display.comparisons import format_comparison
from ..display.rendering import attach_formatter
from ..display.results import format_data_check, tabulate_splits
from ..errors import UserError, format_parameter
from ..experiments.compare import Comparison, compare_runs
from ..storage.outputs import OutputFile
from . import arguments
from .arguments import SCORED_SPLITS, WORLDS, PathLike, validate_choice

if TYPE_CHECKING:
    from ..data.check import DatasetCheck


class ReportResult(TypedDict):
    report: str


def check_data(data: PathLike, *, folders: Folders | None = None) -> "DatasetCheck":
    """Describe a data set and list its problems.

    Args:
        data: A benchmark's name, `shapes`, a data set's directory, a `dataset.toml` or a labels CSV.
        folders: The data, cache and runs directories. By default, `Folders()`.

    Returns:
        The document of `czsl data check --json`: the counts of `attrs` and `objs`, of `images` and `pairs` by split,
        and `problems`. A problem that prevents training has `stops_training`, and raises no error.

    Raises:
        UserError: The labels cannot be found or parsed.
    """
    from ..cache import checking

    result = checking.check_data(data, folders or Folders())
    return attach_formatter(result, lambda check: [tabulate_splits(check), *format_data_check(check)])


def compare(
    first: PathLike,
    second: PathLike | None = None,
    *others: PathLike,
    split: str = "val",
    world: str = "closed",
    over: str = "images",
    samples: int = 1000,
) -> Comparison:
    """Compute AUC with a 95% bootstrap interval for each run, and for its paired difference from the first.

    The runs are compared on the images of `split` that they all have, by content, with the same pair.

    Args:
        first: The directory of a run, or of several seeds.
        second: Another such directory.
        others: Any number of further ones.
        split: `val` or `test`.
        world: `closed` or `open`.
        over: The unit that is resampled: `images` or `pairs`.
        samples: The number of bootstrap samples, from 100 to 100,000.

    Returns:
        The document of `czsl compare --json`: `auc`, `low` and `high` for each of `runs` and, with `second`, for the
        `difference` second − first or, with `others`, the `differences`. `shared` is present if the images differ.

    Raises:
        UserError: An argument is invalid, a run was not scored on `split` in `world`, or the runs share no image.
    """
    split = validate_choice("split", split, SCORED_SPLITS)
    world = validate_choice("world", world, WORLDS)
    over = validate_choice("over", over, arguments.RESAMPLING_UNITS)
    samples = arguments.validate_integer("samples", samples, *arguments.SAMPLES_RANGE)
    directories = [Path(directory) for directory in (first, second, *others) if directory is not None]
    return attach_formatter(compare_runs(directories, split, world, over, samples), format_comparison)


def report(
    runs: PathLike | Sequence[PathLike],
    *,
    out: PathLike = "report.html",
    split: str | None = None,
    world: str = "closed",
    overwrite: bool = False,
    folders: Folders | None = None,
) -> ReportResult:
    """Write a self-contained HTML page on runs and sweeps.

    Args:
        runs: The directories of one or several runs or sweeps.
        out: The HTML file.
        split: `val` or `test`. By default, `test` if every run was scored on it.
        world: `closed` or `open`.
        overwrite: Replace an `out` that this call cannot reproduce.
        folders: The data, cache and runs directories. By default, `Folders()`.

    Returns:
        The document of `czsl report --json`: the file's path under `report`.

    Raises:
        UserError: An argument is invalid, a run was not scored on `split` in `world`, or `out` has other content.
        RunError: `out` cannot be written.
    """
    from ..experiments.report.page import render_report

    split = split and validate_choice("split", split, SCORED_SPLITS)
    world = validate_choice("world", world, WORLDS)
    if not (directories := list(map(Path, arguments.convert_names(runs)))):
        raise UserError(f"{format_parameter('runs')} must name at least one run or sweep.")
    page = render_report(directories, split, world, folders or Folders())
    OutputFile(Path(out), "a report", directories, overwrite).write(page)
    return {"report": str(out)}
