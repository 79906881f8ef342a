"""Checks, tables of runs, comparisons and reports. Importing this module does not import torch."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NotRequired, TypedDict

from ..artifacts.run import get_recorded_head_name
from ..data.builtin import get_builtin_name
from ..directories import Folders
from ..display.comparisons import format_comparison
from ..display.rendering import attach_formatter
from ..display.results import format_data_check, tabulate_splits
from ..errors import UserError, format_parameter
from ..experiments import table_formats, tables
from ..experiments.grouping import compute_source_id
from ..metrics.names import SCORED_SPLITS, WORLDS
from ..metrics.protocol import Metrics
from ..metrics.score_file import score_file
from ..storage.outputs import OutputFile, replace_outputs
from . import arguments
from .arguments import PathLike, validate_choice

if TYPE_CHECKING:
    from ..data.check import DatasetCheck
    from ..experiments.compare import Comparison


class ReportResult(TypedDict):
    report: str | None
    figures: NotRequired[list[str]]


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
    split: str | None = None,
    world: str | None = None,
    over: str = "images",
    samples: int = 1000,
) -> "Comparison":
    """Compute AUC with a 95% bootstrap interval for each run, and for its paired difference from the first.

    The runs are compared on the images of `split` that they all have, by content, with the same pair. With a
    score file, images are matched by name, or by their order if it has no names.

    Args:
        first: The directory of a run or of several seeds, or another method's score file.
        second: Another such path.
        others: Any number of further ones.
        split: `val` or `test`. By default, that of a score file, or else `val`.
        world: `closed` or `open`. By default, that of a score file, or else `closed`.
        over: The unit that is resampled: `images` or `pairs`.
        samples: The number of bootstrap samples, from 100 to 100,000.

    Returns:
        The document of `czsl compare --json`: `auc`, `low` and `high` for each of `runs` and, with `second`, for the
        `difference` second − first or, with `others`, the `differences`. `shared` is present if the images differ.
        Where AUC is undefined, `metric` is `accuracy`, and the intervals are those of each `accuracy`. For a
        catalogue, `columns` has the `runs` and the `differences` of each label column's accuracy.

    Raises:
        UserError: An argument is invalid, a run was not scored on `split` in `world`, or the runs share no image.
    """
    from ..experiments.compare import compare_runs

    split = split and validate_choice("split", split, SCORED_SPLITS)
    world = world and validate_choice("world", world, WORLDS)
    over = validate_choice("over", over, arguments.RESAMPLING_UNITS)
    samples = arguments.validate_integer("samples", samples, *arguments.SAMPLES_RANGE)
    paths = [Path(path) for value in (first, second, *others) for path in arguments.convert_names(value)]
    return attach_formatter(compare_runs(paths, split, world, over, samples), format_comparison)


def report(
    runs: PathLike | Sequence[PathLike],
    *,
    out: PathLike | None = None,
    figures: PathLike | None = None,
    split: str | None = None,
    world: str | None = None,
    overwrite: bool = False,
    folders: Folders | None = None,
) -> ReportResult:
    """Write a self-contained HTML page on runs, sweeps and score files, or its plots as files.

    Args:
        runs: The directories of one or several runs or sweeps, and any other methods' score files.
        out: The HTML file. By default, `report.html` or, with `figures`, none.
        figures: A directory for each plot as SVG and PDF, with its points as CSV.
        split: `val` or `test`. By default, that of a score file, or else `test` if every run was scored on it.
        world: `closed` or `open`. By default, that of a score file, or else `closed`.
        overwrite: Replace files that this call cannot reproduce.
        folders: The data, cache and runs directories. By default, `Folders()`.

    Returns:
        The document of `czsl report --json`: the page's path under `report`, and any `figures`' paths.

    Raises:
        UserError: An argument is invalid, a run was not scored on `split` in `world`, or a file has other content.
        RunError: A file cannot be written.
    """
    from ..experiments.report.page import Report

    split = split and validate_choice("split", split, SCORED_SPLITS)
    world = world and validate_choice("world", world, WORLDS)
    paths = list(map(Path, arguments.convert_names(runs)))
    if not paths:
        raise UserError(f"{format_parameter('runs')} must name at least one run or sweep.")
    out = out or (None if figures else "report.html")
    document = Report(paths, split, world)
    source_ids = document.list_source_ids()

    result: ReportResult = {"report": str(out) if out else None}
    contents: list[tuple[OutputFile, bytes]] = []
    if figures:
        for name, content in document.render_figures().items():
            contents.append((OutputFile(Path(figures) / name, "a figure", source_ids, overwrite), content))
        result["figures"] = [str(output.path) for output, _ in contents]
    if out:
        page = document.render_page(folders or Folders())
        contents.append((OutputFile(Path(out), "a report", source_ids, overwrite), page.encode()))
    with replace_outputs([output for output, _ in contents]) as temporary_paths:
        for temporary_path, (_, content) in zip(temporary_paths, contents, strict=True):
            temporary_path.write_bytes(content)
    return result


def score(file: PathLike, *, topk: int = 1) -> Metrics:
    """Compute the field's metrics of any method's scores.

    Args:
        file: A .npz file with the arrays `scores`, `pairs`, `truth`, `seen` and `candidate`.
        topk: Count an image as correct if its pair is among this many highest scores, from 1 to 100.

    Returns:
        The document of `czsl score --json`: `seen`, `unseen`, `hm`, `auc`, `attr` and `obj` in percent.

    Raises:
        UserError: `topk` or the file is invalid.
    """
    return score_file(Path(file), arguments.validate_integer("topk", topk, *arguments.TOPK_RANGE))


def list_runs(
    directories: PathLike | Sequence[PathLike] = (),
    *,
    head: str | None = None,
    data: str | None = None,
    backbone: str | None = None,
    where: str | Sequence[str] = (),
    sort: str | None = None,
    world: str = "closed",
    mean: bool = False,
    columns: str | Sequence[str] = (),
    out: PathLike | None = None,
    format: str | None = None,
    overwrite: bool = False,
    folders: Folders | None = None,
) -> list[tables.Row]:
    """List the runs in or under some directories, and other methods' score files.

    Args:
        directories: Directories and score files. By default, the runs directory.
        head: Only this head's runs.
        data: Only this data set's runs.
        backbone: Only this backbone's runs.
        where: Conditions such as `lr<1e-3` or `val.auc>30`, all of which must hold.
        sort: A column or setting, with a leading `-` for descending order. `given` keeps the order of `directories`.
            By default, `-val.auc` or, for catalogues, `-val.accuracy`.
        world: `closed` or `open`: that of the columns which name none, such as `val.auc`.
        mean: One row for all seeds of a recipe, with standard deviations under `sd`.
        columns: The file's columns after each row's name: metrics such as `test.open.auc`, settings, or `seconds`.
        out: A file to write the table to.
        format: That file's format: `csv`, `markdown` or `latex`. By default, that of its suffix.
        overwrite: Replace an `out` that this call cannot reproduce.
        folders: The data, cache and runs directories. By default, `Folders()`.

    Returns:
        The document of `czsl runs --json`: a row for each run, with its `name`, its `settings`, and metrics
        such as `val.auc` and `val.open.auc`. A catalogue's has `val.accuracy.COLUMN`, and their mean `val.accuracy`.

    Raises:
        UserError: An argument is invalid, or `out` has other content.
        RunError: `out` cannot be written.
    """
    paths = [Path(directory) for directory in arguments.convert_names(directories)]
    for path in paths:
        if not path.exists():
            raise UserError(f"There is no directory or score file {path}.")
    paths = paths or [(folders or Folders()).runs]

    conditions = arguments.convert_names(where)
    if head:
        conditions.append(f"head={get_recorded_head_name(head)}")
    if data:
        conditions.append(f"data={get_builtin_name(data) or data}")
    if backbone:
        conditions.append(f"backbone={backbone}")
    world = validate_choice("world", world, WORLDS)
    column_names = arguments.split_names(columns)
    members = tables.read_members(paths)
    rows = tables.select_rows(members, world, mean, conditions, sort, column_names)

    if out:
        format_name = str(format).lower() if format else table_formats.SUFFIXES.get(Path(out).suffix.lower())
        if format_name is None or format_name not in table_formats.FORMATS:
            raise UserError(
                f"{format_parameter('out')} needs a .csv, .md or .tex file, or a {format_parameter('format')}."
            )
        text = table_formats.format_table(rows, format_name, column_names, world)
        content = text.encode("utf-8-sig" if format_name == "csv" else "utf-8", "replace")
        OutputFile(Path(out), "a table of runs", list(map(compute_source_id, members)), overwrite).write(content)
    return rows
