"""Writing a copy of a table, with the description under which it is the same data set."""

from collections.abc import Callable
from pathlib import Path

from ..storage.outputs import OutputFile, hash_file, replace_outputs
from .description import Description, format_relative_path
from .initialization import create_description_output
from .sheet import Sheet


def get_description_path(out: Path) -> Path:
    """Return the path of the description of the table `out`: `a.toml` for `a.xlsx`, and for `a.csv.gz`."""
    return (out.with_suffix("") if out.suffix.lower() == ".gz" else out).with_suffix(".toml")


def describe_copy(sheet: Sheet, out: Path) -> Description:
    images = format_relative_path(sheet.dataset.roots[0], get_description_path(out))
    return sheet.description.with_values(table=out.name, images=images, pattern=None)


def write_described_table(
    write_table: Callable[[Path], None], description: Description | None, out: Path, kind: str, overwrite: bool
) -> None:
    """Write a table to `out` through `write_table`, which gets a temporary path, and any description beside it.

    Without `overwrite`, only a file with the same content is replaced. `kind` says what it holds, in that error.
    """
    sources: list[str] = []
    outputs = [OutputFile(out, kind, sources, overwrite)]
    if description:
        outputs.append(create_description_output(get_description_path(out), description, overwrite))
    with replace_outputs(outputs) as temporary_paths:
        write_table(temporary_paths[0])
        sources.append(hash_file(temporary_paths[0]))
        if description:
            temporary_paths[1].write_bytes(description.format_toml().encode())
