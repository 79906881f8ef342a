"""Downloading, describing, splitting and relabelling data sets. Importing this module does not import torch."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

from ..artifacts.run import load_stored_labels
from ..catalogue.applying import AppliedChanges, create_change_edits
from ..catalogue.lists import read_changes
from ..data.check import DatasetSummary, summarize_dataset
from ..data.described_copy import describe_copy, get_description_path, write_described_table
from ..data.description import Description, format_relative_path
from ..data.editing.copies import check_copy_path, write_table_copy
from ..data.initialization import InitResult, write_description
from ..data.readers.formats import list_parquet_files, read_any_table
from ..data.readers.guessing import create_columns_error, guess_columns
from ..data.readers.pattern import CLASS_PATTERN, get_attr_fields, is_class_tree
from ..data.sources import has_labels_file
from ..data.splits.generation import DEFAULT_SHARE, describe_grouping
from ..data.splits.pinning import write_stored_split
from ..data.splits.writer import write_split_table
from ..directories import Folders
from ..display.catalogues import format_applied_labels
from ..display.datasets import format_data_init
from ..display.rendering import attach_formatter
from ..errors import UserError, format_parameter
from ..storage.outputs import require_distinct_output
from .arguments import SHARE_RANGE, SPLIT_POLICIES, PathLike, convert_names, validate_choice, validate_integer


class DownloadResult(DatasetSummary):
    directory: str
    """The directory to which the image names are relative."""


class SplitResult(DatasetSummary):
    files: list[str]
    """The written table and, for a description, the new description."""
    grouping: str
    """Which rows were kept in one split."""


class ApplyResult(AppliedChanges):
    files: list[str]
    """The written table and, unless it is a labels CSV, its description."""


def get_data(
    name: str, *, archives: PathLike | Sequence[PathLike] = (), folders: Folders | None = None
) -> DownloadResult:
    """Download and unpack a benchmark, or generate `shapes`. An existing data set is not modified.

    Args:
        name: `mitstates`, `utzappos`, `cgqa` or `shapes`.
        archives: The paths or URLs of archives to use instead of the default addresses.
        folders: The data, cache and runs directories. By default, `Folders()`.

    Returns:
        The document of `czsl data get --json`: the `directory`, and the counts of `images` and `pairs` by split.

    Raises:
        UserError: The name is unknown, a download fails, or the archives do not hold the benchmark.
    """
    from ..data.downloads.benchmarks import get_dataset

    dataset = get_dataset(name, (folders or Folders()).data, convert_names(archives))
    return {**summarize_dataset(dataset), "directory": str(dataset.roots[0])}


def split_data(
    data: PathLike,
    out: PathLike,
    *,
    group: str | None = None,
    seed: int = 0,
    share: float | None = None,
    overwrite: bool = False,
    folders: Folders | None = None,
) -> SplitResult:
    """Write a copy of a table with a generated split in a column `set`, or the labels and the split of a run.

    Args:
        data: A labels CSV, a dataset.toml, a tree of classes, or the directory of a run, of seeds or of a sweep.
            A test split without a val split is kept, and any other split is replaced.
        out: The CSV file to write or, for a dataset.toml, a file in its table's format. For a dataset.toml or its run,
            a description of it is written beside it.
        group: The column whose equal values stay in one split, or `none`. By default, the data set's own.
        seed: The random seed.
        share: The fraction in val and in test, from 0.01 to 0.3: of the pairs or, under the `random` policy, of the
            rows. By default, 0.12.
        overwrite: Replace an `out` that has another split.
        folders: The data, cache and runs directories. By default, `Folders()`.

    Returns:
        The document of `czsl data split --json`: the written `files`, and the counts of `images` and `pairs` by split.

    Raises:
        UserError: An argument or the table is invalid, it has too few pairs, or `out` has other content.
        RunError: `out` cannot be written.
    """
    from ..cache.labelled import split_dataset

    seed = validate_integer("seed", seed, 0)
    min_share, max_share = SHARE_RANGE
    if share is not None and not min_share <= share <= max_share:
        raise UserError(f"{format_parameter('share')} must be from {min_share} to {max_share}; got {share}.")

    path = Path(data)
    if path.is_dir() and not has_labels_file(path) and not is_class_tree(path):
        if options := [name for name, value in {"group": group, "seed": seed, "share": share}.items() if value]:
            raise UserError(f"{format_parameter(options[0])} is for a table. A run's split is written as it is.")
        dataset = write_stored_split(load_stored_labels(path), Path(out), overwrite)
        grouping = f"Each image has the split that it has in {path}."
    else:
        cache_directory = (folders or Folders()).cache
        assign_splits = partial(split_dataset, cache_directory, seed=seed, share=share or DEFAULT_SHARE)
        dataset = write_split_table(path, Path(out), group, assign_splits, overwrite)
        grouping = describe_grouping(dataset)
    files = [str(out), dataset.source] if dataset.has_description_file else [str(out)]
    return {**summarize_dataset(dataset), "files": files, "grouping": grouping}


def apply_labels(
    file: PathLike, data: PathLike, out: PathLike, *, overwrite: bool = False, folders: Folders | None = None
) -> ApplyResult:
    """Write a copy of a table with the labels of a reviewed list, as `czsl data apply` does.

    Args:
        file: The table of `audit` with `yes` under `accept`, or that of `list_next_rows` with labels typed in.
        data: The dataset.toml, labels CSV or directory that `file` was written from.
        out: The file to write, with the suffix of the table's format. A description of it is written beside it.
        overwrite: Replace an `out` that has other content.
        folders: The data, cache and runs directories. By default, `Folders()`.

    Returns:
        The document of `czsl data apply --json`: the written `files`, the numbers of changed `rows` and `cells`, and
        the `new_values` that no cell had.

    Raises:
        UserError: `file` is invalid or has no label to apply, one of its rows has changed in the table since, or `out`
            has other content.
        RunError: `out` cannot be written.
    """
    from ..cache.labelled import load_sheet

    file = Path(file).expanduser()
    out = Path(out).expanduser()
    sheet = load_sheet(data, folders or Folders())
    if sheet.source.preset == "layout":
        raise UserError(f"{sheet.dataset.name} is in the benchmarks' layout, so it has no table to copy.")
    check_copy_path(sheet.table, out)
    changes = read_changes(file, [column.name for column in sheet.dataset.columns])
    if not changes:
        raise UserError(f"{file} has no label to apply. Type labels in it, or yes in its column `accept`.")
    edits, applied = create_change_edits(sheet, changes, file)

    files = [out]
    description = None
    if sheet.source.preset is None:
        description = describe_copy(sheet, out)
        files.append(get_description_path(out))
    for path in files:
        require_distinct_output(path, [file, sheet.source.path])
    write_table = partial(write_table_copy, sheet.table, edits, suffix=out.suffix)
    write_described_table(write_table, description, out, "these labels", overwrite)
    return attach_formatter(ApplyResult(files=list(map(str, files)), **applied), format_applied_labels)


def init_data(
    source: PathLike,
    *,
    images: PathLike | None = None,
    image_column: str | None = None,
    obj_column: str | None = None,
    attr_columns: str | Sequence[str] | None = None,
    group_column: str | None = None,
    set_column: str | None = None,
    sheet: str | None = None,
    encoding: str | None = None,
    pattern: str | None = None,
    split: str = "random",
    values: Mapping[str, str | Sequence[str]] | None = None,
    out: PathLike = "dataset.toml",
    overwrite: bool = False,
) -> InitResult:
    """Write a `dataset.toml` that describes a table, or a directory tree, as it is. `source` is not modified.

    Args:
        source: A CSV, xlsx or Parquet table; a directory or a pattern with `*` of Parquet files; or a directory of
            images.
        images: The directory that holds the images at any depth. By default, the table's directory.
        image_column: The column with each image's path, file name or stem. By default, it is guessed.
        obj_column: The column with the objects. By default, it is guessed.
        attr_columns: One or several attribute columns. Pairs are formed with the first. By default, they are guessed
            unless `obj_column` or `values` is given.
        group_column: The column whose equal values stay in one split, or `none`. By default, it is detected.
        set_column: The column with `train`, `val` and `test`, or `none`. By default, it is detected.
        sheet: The sheet of a workbook. By default, the one that has the columns.
        encoding: The text encoding of a CSV file. By default, it is detected whenever the file is read.
        pattern: The labels in the directory names, such as `{obj}/{attr}`. A tree with `train/CLASS/` needs none.
        split: How a missing split is made: `random` for tagging, or `compositional` to hold pairs out of train.
        values: By column name, the values of a label column that has no labels yet, or not of all its values. The
            table may lack the column.
        out: The file to write. It is valid wherever a data set is expected.
        overwrite: Replace an `out` that was edited, or describes other labels.

    Returns:
        The document of `czsl data init --json`: the counts of the table's `rows` and of the usable `images`, each
        label column's values, blank cells and separators under `columns`, and what was omitted under `problems`.

    Raises:
        UserError: An argument is invalid, a column does not exist, no row has an image, or `out` has other content.
        RunError: `out` cannot be written.
    """
    source = Path(source).expanduser()
    out = Path(out).expanduser()
    policy = validate_choice("split", split, SPLIT_POLICIES)
    attr_names = convert_names(attr_columns)
    image_directory = Path(images).expanduser() if images else source.parent
    columns = {"image_column": image_column, "obj_column": obj_column, "attr_columns": attr_names}
    options = columns | {"group_column": group_column, "set_column": set_column, "sheet": sheet, "encoding": encoding}
    listed = {name.strip(): _clean_values(name, entry) for name, entry in (values or {}).items()}
    if pattern is not None or (source.is_dir() and not list_parquet_files(source)):
        if unused := [name for name, value in (options | {"images": images}).items() if value]:
            raise UserError(f"{_format_option(unused[0])} is for a table, not for {format_parameter('pattern')}.")
        if pattern is None and is_class_tree(source):
            pattern = CLASS_PATTERN
        if pattern is not None:
            get_attr_fields(pattern)
        elif not listed:
            raise UserError(
                f"{source} is a directory. Pass a table, {format_parameter('pattern', '{obj}/{attr}')} or, if its "
                f"images have no labels, {format_parameter('values')}."
            )
        locations = {"images": format_relative_path(source, out), "pattern": pattern}
    else:
        has_label_columns = bool(obj_column or listed)
        if not (image_column and has_label_columns):
            table = read_any_table(source, (), encoding, sheet)
            guess = guess_columns(
                table, image_directory, image_column, obj_column, attr_names, [group_column, set_column]
            )
            options["image_column"] = guess.image
            image_directory = image_directory if images else guess.image_directory or image_directory
            if not has_label_columns:
                options |= {"obj_column": guess.obj, "attr_columns": guess.attrs}
            if not (has_label_columns or guess.obj):
                message = f"{source} also needs {_format_option('obj_column')}, which could not be guessed. "
                message += f"If it has no labels yet, list a column's values with {format_parameter('values')}."
                raise create_columns_error(source, (), image_directory, encoding, sheet, message)
        locations = {"table": format_relative_path(source, out), "images": format_relative_path(image_directory, out)}
    description = Description.check(options | locations | {"split": policy, "values": listed}, "argument")
    if description.table:
        description = description.with_listed_columns()
    result = write_description(description, out, overwrite, requires_images=bool(images))
    return attach_formatter(result, format_data_init)


def _clean_values(name: str, entry: str | Sequence[str]) -> list[str]:
    """Return the values of the column `name`, given as a list or as one string with commas."""
    values = entry.split(",") if isinstance(entry, str) else list(map(str, entry))
    values = [value.strip() for value in values if value.strip()]
    if not (name.strip() and values):
        raise UserError(f"{format_parameter('values')} needs a column's name and its values; got {name!r}: {entry!r}.")
    return values


def _format_option(name: str) -> str:
    """Return a parameter in the caller's syntax. The command line repeats the option `--attr-column`."""
    return format_parameter(name).replace("--attr-columns", "--attr-column")
