"""The files that a user reviews: the suspects of `audit`, and the rows of `data next`. It needs no torch."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from ..data.readers.formats import read_any_table
from ..data.readers.marks import CHOSEN_MARK, CHOSEN_TITLE
from ..data.readers.table import MissingHeaderError, Table, get_title_key
from ..errors import UserError, format_items
from ..storage.outputs import OutputFile
from ..storage.tables import write_csv, write_xlsx
from ..text import normalize_label

if TYPE_CHECKING:
    from ..analysis.audit import Suspect
    from .sampling import NextRow

LIST_SUFFIXES = (".csv", ".xlsx")
_SUSPECT_TITLES = ("image", "column", "label", "suggestion", "score", "row", "id")
_ROW_TITLES = ("row", "id", "image")
_ACCEPT_TITLE = "accept"
_AFFIRMATIVES = {"yes", "y", "x", "1", "1.0", "true", "ok", "accept", "accepted", "✓", "✔", "ja", "oui", "sí", "si"}
_NEGATIVES = {"", "no", "n", "0", "0.0", "false", "-", "reject", "rejected", "nein", "non"}


class Change(NamedTuple):
    """A label that a list gives a cell of the table."""

    line: int
    """That of the list."""
    image: str
    row: str
    """The number of the table's row when the list was written."""
    column: str
    previous: str
    """The label that the cell had then."""
    label: str
    is_chosen: bool


def _write_rows(output: OutputFile, rows: Sequence[Sequence[object]]) -> None:
    write_table = write_xlsx if output.path.suffix.lower() == ".xlsx" else write_csv
    with output.replace() as temporary_path:
        write_table(temporary_path, rows)


def write_suspects(output: OutputFile, suspects: Sequence["Suspect"]) -> None:
    values: Sequence[Mapping[str, object]] = suspects
    rows = [[*(suspect[title] for title in _SUSPECT_TITLES), ""] for suspect in values]
    _write_rows(output, [[*_SUSPECT_TITLES, _ACCEPT_TITLE], *rows])


def _format_label_title(name: str) -> str:
    return f"{name} label" if get_title_key(name) in (*_ROW_TITLES, _ACCEPT_TITLE) else name


def _format_guess_title(name: str) -> str:
    return f"{name} guess"


def write_next_rows(output: OutputFile, rows: Sequence["NextRow"], names: Sequence[str]) -> None:
    """Each of the label columns `names` has a cell to type in, and the run's guess beside it."""
    header = list(_ROW_TITLES)
    for name in names:
        header += [_format_label_title(name), _format_guess_title(name)]
    lines: list[Sequence[object]] = [[*header, _ACCEPT_TITLE, CHOSEN_TITLE]]
    for row in rows:
        cells: list[object] = [row["row"], row["id"], row["image"]]
        for name in names:
            cells += [row["labels"].get(name, ""), row["guesses"].get(name, "")]
        lines.append([*cells, "", CHOSEN_MARK if row["chosen"] else ""])
    _write_rows(output, lines)


def read_changes(path: Path, names: Sequence[str]) -> list[Change]:
    """Return the accepted or typed labels of either kind of list, for a table with the label columns `names`."""
    try:
        table = read_any_table(path, ("image", _ACCEPT_TITLE))
    except MissingHeaderError as error:
        raise UserError(
            f"{path} is not a list of `czsl audit` or `czsl data next`, which have the columns image and accept."
        ) from error
    if table.has_columns([CHOSEN_TITLE]):
        return list(_iterate_labelled_cells(table, names))
    if table.has_columns(["column", "label", "suggestion"]):
        return list(_iterate_accepted_suspects(table))
    raise UserError(
        f"{path} has neither the columns column, label and suggestion of an audit, nor the column '{CHOSEN_TITLE}' of "
        "`czsl data next`. Restore the columns that were removed."
    )


def _get_cells(table: Table, title: str) -> list[str]:
    return table.get_column(title) if table.has_columns([title]) else [""] * len(table.rows)


def _read_accepted(table: Table) -> list[bool]:
    cells = table.get_column(_ACCEPT_TITLE)
    known_words = _AFFIRMATIVES | _NEGATIVES
    lines = zip(table.lines, cells, strict=True)
    if errors := [f"line {line}: {cell!r}" for line, cell in lines if normalize_label(cell) not in known_words]:
        raise UserError(f"The column '{_ACCEPT_TITLE}' of {table.path} must be yes, no or blank:{format_items(errors)}")
    return [normalize_label(cell) in _AFFIRMATIVES for cell in cells]


def _iterate_accepted_suspects(table: Table) -> Iterator[Change]:
    columns = [_get_cells(table, title) for title in ("image", "row", "column", "label", "suggestion")]
    for index, is_accepted in enumerate(_read_accepted(table)):
        if is_accepted:
            image, row, column, previous, label = (cells[index] for cells in columns)
            yield Change(table.lines[index], image, row, column, previous, label, is_chosen=False)


def _iterate_labelled_cells(table: Table, names: Sequence[str]) -> Iterator[Change]:
    """A cell that had a label is listed with it, so any other label in the table is a later change."""
    listed_names = [title.removesuffix(" guess") for title in table.header if title.endswith(" guess")]
    typed_names = [name for name in names if table.has_columns([_format_label_title(name)])]
    accepted = _read_accepted(table)
    images, rows, marks = (_get_cells(table, title) for title in ("image", "row", CHOSEN_TITLE))
    for name in {get_title_key(name): name for name in [*listed_names, *typed_names]}.values():
        if not table.has_columns([_format_label_title(name)]):  # Its typed labels would be replaced by the guesses.
            raise UserError(f"{table.path} has guesses for '{name}', but no column of that name. Restore its title.")
        labels = table.get_column(_format_label_title(name))
        guesses = _get_cells(table, _format_guess_title(name))
        for index, line in enumerate(table.lines):
            if label := labels[index] or (guesses[index] if accepted[index] else ""):
                yield Change(line, images[index], rows[index], name, "", label, bool(marks[index]))
