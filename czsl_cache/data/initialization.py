"""Write a `dataset.toml`, and report how it reads the labels."""

from pathlib import Path
from typing import TypedDict

from ..errors import UserError, format_parameter
from ..storage.outputs import OutputFile
from .check import ColumnSummary, Problem, create_problems, find_empty_columns, summarize_column
from .columns import Column
from .dataset import Finding, SplitPolicyName
from .description import Description, resolve_path
from .loading import add_missing_columns, build_dataset, read_source_table
from .readers.cells import find_unsplit_values
from .readers.guessing import find_set_column, find_unused_group_column
from .readers.image_column import NoImagesError
from .readers.table import Table
from .sources import DataSource


class ColumnReport(ColumnSummary):
    separators: list[str]
    unsplit: list[str]
    """The values that contain a possible separator and were kept whole."""


class InitResult(TypedDict):
    dataset: str
    rows: int
    images: int
    image_column: str | None
    sheet: str | None
    encoding: str | None
    group_column: str | None
    set_column: str | None
    split_policy: SplitPolicyName
    columns: list[ColumnReport]
    problems: list[Problem]


def create_description_output(out: Path, description: Description, overwrite: bool) -> OutputFile:
    """Return the checked output of a description. An unedited description of the same labels may be replaced."""
    source = description.table or description.images
    if out.suffix.lower() != ".toml" or out.resolve() == resolve_path(source, out):
        raise UserError(f"{format_parameter('out')} must be a new .toml file; got {out}.")
    output = OutputFile(out, "a description", [source], overwrite)
    output.check()
    return output


def write_description(description: Description, out: Path, overwrite: bool, requires_images: bool) -> InitResult:
    """Complete `description` from its labels and write it to `out`, if it gives a usable data set.

    A `group_column` or `set_column` of None is detected, and `none` disables it. Without `requires_images`, a table
    may have no image files, as one for imported embeddings does.
    """
    output = create_description_output(out, description, overwrite)
    disabled = {key: None for key in ("group_column", "set_column") if getattr(description, key) == "none"}
    description = description.with_values(**disabled)
    source = DataSource.from_description(description, out)
    try:
        source_table = read_source_table(source, all_columns=True)
    except NoImagesError:
        if not description.table or requires_images:
            raise
        source_table = read_source_table(source, all_columns=True, uses_files=False)
    table = source_table.table
    if description.table:
        description = _resolve_titles(description, add_missing_columns(table, description)).with_values(**disabled)
        source_table = source_table._replace(description=description)

    loaded = build_dataset(source, source_table)
    dataset = loaded.dataset
    output.write(description.format_toml())

    findings = list(dataset.findings)
    if description.table:
        new_names = [name for name in description.label_names if not table.has_columns([name])]
        findings.append(Finding("new_columns", "The table lacks these columns, which `fill` will append.", new_names))
    findings.append(find_empty_columns(dataset))
    if source_table.files is None and not dataset.create_image_reader().find_path(dataset.images[0]):
        message = (
            "This directory has no images. Set `images`, or import embeddings for the ids with `czsl cache import`."
        )
        findings.append(Finding("no_images", message, [str(dataset.roots[0])]))
    return InitResult(
        dataset=str(out),
        rows=len(table.rows),
        images=len(dataset),
        image_column=description.image_column,
        sheet=table.sheet,
        encoding=table.encoding,
        group_column=dataset.group_column,
        set_column=description.set_column,
        split_policy=description.split,
        columns=[_report_column(column, loaded.separators[column.name]) for column in dataset.columns],
        problems=create_problems(findings),
    )


def _report_column(column: Column, separators: list[str]) -> ColumnReport:
    return {**summarize_column(column), "separators": separators, "unsplit": find_unsplit_values(column.values)}


def _resolve_titles(description: Description, table: Table) -> Description:
    """Return `description` in the table's own spelling, with the group and set columns detected if it has none."""
    used_titles = [table.get_title(name) for name in description.column_names]
    obj_title, *attr_titles = map(table.get_title, description.label_names)
    if description.group_column:
        group_title: str | None = table.get_title(description.group_column)
    else:
        group_title = find_unused_group_column(table, used_titles)
    if description.set_column:
        set_title: str | None = table.get_title(description.set_column)
    else:
        detected_title = find_set_column(table)
        set_title = None if detected_title in used_titles else detected_title
    return description.with_values(
        sheet=table.sheet,
        image_column=used_titles[0],
        obj_column=obj_title,
        attr_columns=attr_titles,
        group_column=group_title,
        set_column=set_title,
    )
