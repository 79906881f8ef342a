"""Filling a table's blank cells, and listing the rows to label next."""

from collections.abc import Sequence
from pathlib import Path
from typing import TypedDict

from ..artifacts.run import load_finished_runs
from ..catalogue.filling import ColumnFill, fill_columns
from ..catalogue.lists import LIST_SUFFIXES, write_next_rows
from ..catalogue.sampling import NextRow, choose_rows
from ..catalogue.scores import load_sheet_for_run, score_sheet
from ..data.editing.copies import check_copy_path, write_table_copy
from ..directories import Folders
from ..display.catalogues import format_fill
from ..display.rendering import attach_formatter
from ..errors import UserError, format_parameter
from ..runtime.device import select_device
from ..storage.outputs import OutputFile
from ..tagging.model import TagModel
from ..tagging.selection import TagSelector
from .arguments import DEFAULT_NEXT_COUNT, PathLike, select_column_names, validate_integer


class FillResult(TypedDict):
    file: str
    rows: int
    novel: int
    """The number of images that are unlike the training set."""
    target_precision: float | None
    calibrated: bool
    columns: list[ColumnFill]


def fill(
    run: PathLike,
    data: PathLike,
    out: PathLike,
    *,
    target_precision: float | None = None,
    overwrite: bool = False,
    trust_code: bool = False,
    device: str | None = None,
    folders: Folders | None = None,
) -> FillResult:
    """Write a copy of a table in its own format, with its blank label cells filled from the cached features.

    Each label column is followed by `NAME confidence`, which is empty where the label was the user's.

    Args:
        run: The directory of a finished run. Of several seeds, the first is loaded.
        data: A dataset.toml or a directory of images. Its label columns are matched to the run's by name.
        out: The file to write, with the suffix of the table's format. For a directory, a .csv file.
        target_precision: Fill only the cells that are correct with at least this frequency, such as 0.9.
        overwrite: Replace an `out` that was edited, or written from another run or data set.
        trust_code: Execute code in the run that this user has not trusted before.
        device: A torch device such as `cpu` or `cuda:1`. By default, the fastest available.
        folders: The data, cache and runs directories. By default, `Folders()`.

    Returns:
        The document of `czsl fill --json`: the `file`, its number of `rows`, and under `columns` the numbers of
        `labelled`, `filled` and `doubtful` cells. `calibrated` is false if a column had no labels to fit on.

    Raises:
        UserError: An argument is invalid, features are not cached, or `out` has other content.
        RunError: `out` cannot be written.
    """
    folders = folders or Folders()
    out = Path(out).expanduser()
    finished_run = load_finished_runs(Path(run))[0]
    model = TagModel.read(finished_run)
    TagSelector.from_model(model, target_precision)  # It validates the target.
    if target_precision is not None and len(model.list_uncalibrated_names()) == len(model.columns):
        raise UserError(
            f"{format_parameter('target_precision')} needs labels, and {run} had none. Omit it, or label some rows "
            "(see `czsl data next`) and train again."
        )

    sheet = load_sheet_for_run(data, model, folders)
    check_copy_path(sheet.table, out)
    output = OutputFile(out, "a filled table", [finished_run.id, *sheet.list_source_ids()], overwrite)
    output.check()
    scores = score_sheet(finished_run, model, sheet, folders.cache, select_device(device), trust_code)
    edits, columns = fill_columns(scores, target_precision)
    with output.replace() as temporary_path:
        write_table_copy(sheet.table, edits, temporary_path, out.suffix)

    result = FillResult(
        file=str(out),
        rows=len(sheet.table.rows),
        novel=int(scores.is_novel.sum()),
        target_precision=target_precision,
        calibrated=all(column["calibrated"] for column in columns),
        columns=columns,
    )
    return attach_formatter(result, format_fill)


def list_next_rows(
    run: PathLike,
    data: PathLike,
    *,
    count: int = DEFAULT_NEXT_COUNT,
    columns: str | Sequence[str] | None = None,
    out: PathLike | None = None,
    overwrite: bool = False,
    trust_code: bool = False,
    device: str | None = None,
    folders: Folders | None = None,
) -> list[NextRow]:
    """List the rows that are most worth labelling, with the run's guesses, as `czsl data next` does.

    Args:
        run: The directory of a finished run. Of several seeds, the first is loaded.
        data: A dataset.toml or a directory of images.
        count: The maximum number of rows. Each is of another product.
        columns: The label columns whose doubt counts. By default, all.
        out: A .csv or .xlsx file to write, in which to type the labels for `apply_labels`.
        overwrite: Replace an `out` that was edited, or written from another run or data set.
        trust_code: Execute code in the run that this user has not trusted before.
        device: A torch device such as `cpu` or `cuda:1`. By default, the fastest available.
        folders: The data, cache and runs directories. By default, `Folders()`.

    Returns:
        The document of `czsl data next --json`: each row's `image`, `id`, `row` number, `labels` and `guesses`, and
        whether it was `chosen` for its doubt or is one of the random rows that val and test need.

    Raises:
        UserError: An argument is invalid, features are not cached, or `out` has other content.
        RunError: `out` cannot be written.
    """
    folders = folders or Folders()
    count = validate_integer("count", count, 1)
    if out and Path(out).suffix.lower() not in LIST_SUFFIXES:
        raise UserError(f"{format_parameter('out')} must end in {' or '.join(LIST_SUFFIXES)}; got {out}.")
    finished_run = load_finished_runs(Path(run))[0]
    model = TagModel.read(finished_run)
    sheet = load_sheet_for_run(data, model, folders)
    output = None
    if out:
        sheet.require_other_path(Path(out))
        output = OutputFile(Path(out), "rows to label", [finished_run.id, sheet.dataset.source], overwrite)
        output.check()

    scores = score_sheet(finished_run, model, sheet, folders.cache, select_device(device), trust_code)
    all_names = [column.labels.name for column in scores.columns]
    names = select_column_names(columns, all_names) or all_names
    rows = choose_rows(scores, finished_run, [c for c in scores.columns if c.labels.name in names], count)
    if output:
        write_next_rows(output, rows, all_names)
    return rows
