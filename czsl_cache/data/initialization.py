"""Write a `dataset.toml`, and report how it reads the labels."""

from pathlib import Path
from typing import TypedDict

from ..errors import UserError, format_parameter
from ..storage.outputs import OutputFile
from .catalog import get_description_name
from .check import ColumnSummary, Problem, create_problems, summarize_column
from .description import Description, resolve_path
from .readers.cells import find_unsplit_values
from .readers.described import read_described_data, read_described_table
from .readers.guessing import find_set_column, find_unused_group_column
from .readers.table import Table


class ColumnReport(ColumnSummary):
    separators: list[str]
    unsplit: list[str]
    """The values that contain a possible separator and were kept whole."""


class InitResult(TypedDict):
    dataset: str
    rows: int
    images: int
    sheet: str | None
    encoding: str | None
    group_column: str | None
    set_column: str | None
    columns: list[ColumnReport]
    problems: list[Problem]


def create_description_output(out: Path, description: Description, overwrite: bool) -> OutputFile:
    """Return the checked output of a description. An unedited description of the same labels may be replaced."""
    source = description.table or description.images
    if out.suffix.lower() != ".toml" or out.resolve() == resolve_path(source, out):
        raise UserError(f"{format_parameter('out')} must be a new .toml file; got {out}.")
    (output := OutputFile(out, "a description", [source], overwrite)).check()
    return output


def write_description(description: Description, out: Path, overwrite: bool) -> InitResult:
    """Complete `description` from its labels and write it to `out`, if it gives a usable data set.

    A `group_column` or `set_column` of None is detected, and `none` disables it.
    """
    output = create_description_output(out, description, overwrite)
    table = None
    if not description.pattern:
        disabled = {key: None for key in ("group_column", "set_column") if str(getattr(description, key)) == "none"}
        description = description.model_copy(update=disabled)
        table = read_described_table(description, out, all_columns=True)
        description = description.model_copy(update=_resolve_titles(description, table) | disabled)
    dataset, table, _, separators = read_described_data(description, out, get_description_name(out), table)
    output.write(description.model_copy(update={"separators": separators}).format_toml())
    columns: list[ColumnReport] = [
        {**summarize_column(c), "separators": separators[c.name], "unsplit": find_unsplit_values(c.values)}
        for c in dataset.columns
    ]
    return InitResult(
        dataset=str(out), rows=len(table.rows), images=len(dataset), sheet=table.sheet, encoding=table.encoding,
        group_column=dataset.group_column, set_column=description.set_column, columns=columns,
        problems=create_problems(dataset.findings),
    )  # fmt: skip


def _resolve_titles(description: Description, table: Table) -> dict[str, object]:
    """Return the keys of `description` that name parts of `table`, in the table's own spelling."""
    titles = list(map(table.get_title, description.column_names))
    group, set_ = (name and table.get_title(name) for name in (description.group_column, description.set_column))
    detected_set = find_set_column(table)
    return {
        "sheet": table.sheet,
        "image_column": titles[0],
        "obj_column": titles[1],
        "attr_columns": titles[2 : 2 + len(description.attr_columns)],
        "group_column": group or find_unused_group_column(table, titles),
        "set_column": set_ or (None if detected_set in titles else detected_set),
    }
