"""Rows of runs as a table, for the terminal, CSV, Markdown and LaTeX."""

import re
import unicodedata
from collections.abc import Sequence
from itertools import groupby
from typing import Any, NamedTuple

from ..display.results import format_metric
from ..metrics.names import WORLDS
from ..metrics.protocol import METRICS
from ..storage.tables import format_csv
from .naming import format_setting_value, get_backbone_title
from .tables import (
    ACCURACY,
    RUN_COLUMNS,
    Row,
    find_differing_settings,
    get_value,
    has_only_catalogues,
    resolve_column_names,
)

Cells = list[list[Any]]
FORMATS = ("csv", "markdown", "latex")
SUFFIXES = {".csv": "csv", ".md": "markdown", ".tex": "latex"}
_LISTED_METRICS = ("val.auc", "test.seen", "test.unseen", "test.hm", "test.auc")
_PAPER_METRICS = ("seen", "unseen", "hm", "auc")
_PAPER_TITLES = {"seen": "Seen", "unseen": "Unseen", "hm": "HM", "auc": "AUC", "attr": "Attr.", "obj": "Obj."}
_GREEK_NAMES = {
    letter: unicodedata.name(letter).split()[-1].lower().replace("lamda", "lambda")
    for letter in "αβγδεζηθικλμνξπρστυφχψω"
}
_GREEK_NAMES |= {letter.upper(): _GREEK_NAMES[letter].capitalize() for letter in "γδθλξπσφψω"}
_LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "±": r"$\pm$"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}", "*": "{*}"}
    | {letter: f"$\\{name}$" for letter, name in _GREEK_NAMES.items()}
)
_LATEX_PREAMBLE = (
    "% The rules are those of the package booktabs if it is loaded.\n"
    r"\ifdefined\toprule\else\let\toprule\hline\let\midrule\hline\let\bottomrule\hline"
    r"\def\cmidrule(#1)#2{\cline{#2}}\fi"
)


class _MetricColumn(NamedTuple):
    split: str
    world: str
    """Empty for the accuracy of a label column."""
    title: str


def _parse_metric_column(name: str, default_world: str = "closed") -> _MetricColumn | None:
    """Return the parts of `SPLIT.WORLD.METRIC`, `SPLIT.METRIC` or `SPLIT.accuracy.COLUMN`; else None."""
    split, *rest = name.split(".", 2)
    if rest[:1] == [ACCURACY]:
        return _MetricColumn(split, "", rest[1] if len(rest) == 2 else "Mean")
    if not rest or rest[-1] not in METRICS:
        return None
    return _MetricColumn(split, rest[0] if len(rest) == 2 else default_world, _PAPER_TITLES[rest[-1]])


def _list_accuracy_columns(rows: Sequence[Row]) -> list[str]:
    """Return the accuracies of the catalogues' label columns on test or, if none was scored on it, on val."""
    names = list(dict.fromkeys(name for row in rows if row.get("is_catalogue") for name in row))
    by_split = ([name for name in names if name.startswith(f"{split}.{ACCURACY}.")] for split in ("test", "val"))
    return next(filter(None, by_split), [])


def _list_default_columns(rows: Sequence[Row]) -> list[str]:
    columns = [*RUN_COLUMNS, *find_differing_settings([row["settings"] for row in rows])]
    if accuracy_columns := _list_accuracy_columns(rows):
        columns += [f"val.{ACCURACY}", *accuracy_columns]
    if not has_only_catalogues(rows):
        columns += _LISTED_METRICS
    if any(row["is_named"] for row in rows):
        columns.insert(1, "name")
    return columns


def _add_topk_column(columns: list[str], rows: Sequence[Row]) -> list[str]:
    has_topk = any(row["topk"] > 1 for row in rows) and "metric_topk" not in columns
    return list(dict.fromkeys([*columns, "topk"])) if has_topk else columns


def format_cells(rows: Sequence[Row], columns: Sequence[str] = (), exact: bool = False) -> Cells:
    """Return the header and the rows. `exact` disables rounding, and puts standard deviations in separate columns."""
    names = (
        list(dict.fromkeys(["name", *resolve_column_names(rows, columns)])) if columns else _list_default_columns(rows)
    )
    names = _add_topk_column(names, rows)
    has_deviations = exact and any("sd" in row for row in rows)
    deviations = list(filter(_parse_metric_column, names)) if has_deviations else []

    def format_cell(row: Row, name: str) -> object:
        if name not in row:
            return "unfinished" if name == "epoch" and not row["finished"] else row["settings"].get(name, "")
        value = row[name]
        if value is None:
            return "undefined"
        if exact or not isinstance(value, float):
            return value
        if name == "epoch":
            return f"{value:.3g}"
        return format_metric(value, row.get("sd", {}).get(name) if _parse_metric_column(name) else None)

    body = []
    for row in rows:
        cells = [format_cell(row, name) for name in names]
        body.append(cells + [row.get("sd", {}).get(name, "") for name in deviations])
    return [[*names, *(f"{name}.sd" for name in deviations)], *body]


def _format_markdown(table: Cells) -> str:
    from tabulate import tabulate

    header, *body = ([_escape_markdown(str(cell)) for cell in row] for row in table)
    return tabulate(body, header, "github", disable_numparse=True, stralign=None) + "\n"


def _escape_markdown(text: str) -> str:
    line = " ".join(text.split())
    return re.sub(r"([\\`*_\[\]<>|&~$])", r"\\\1", line)


def _escape_latex(text: str) -> str:
    return " ".join(text.split()).translate(_LATEX_ESCAPES)


def _list_paper_columns(rows: Sequence[Row]) -> list[str]:
    """Return the field's metrics on test, or else on val, in each world that was scored; or a catalogue's."""
    if has_only_catalogues(rows):
        return _list_accuracy_columns(rows)
    scored = {name for row in rows for name, value in row.items() if value is not None}
    split = "test" if any(name.startswith("test.") for name in scored) else "val"
    names = [f"{split}.{world}.{metric}" for world in WORLDS for metric in _PAPER_METRICS]
    return [name for name in names if name in scored] or names[: len(_PAPER_METRICS)]


def _format_latex_column(rows: Sequence[Row], name: str) -> list[str]:
    """Return each row's cell. A metric is bold if, as printed, it is the highest on its data set and at its top k."""
    values = [get_value(row, name) for row in rows]
    if not _parse_metric_column(name):
        return ["--" if value in (None, "") else _escape_latex(_format_plain_value(name, value)) for value in values]

    # A score file that matches no run competes only with the files that have as many images.
    keys = [(row["data"] or row.get("images"), row["topk"]) for row in rows]
    cells = []
    for row, key, value in zip(rows, keys, values, strict=True):
        if value is None:
            cells.append("--")
            continue
        rivals = [
            other for other, other_key in zip(values, keys, strict=True) if other_key == key and other is not None
        ]
        cell = format_metric(value)
        if len(rivals) > 1 and cell == format_metric(max(rivals)):
            cell = rf"\textbf{{{cell}}}"
        sd = row.get("sd", {}).get(name)
        cells.append(cell if sd is None else rf"{cell} $\pm$ {format_metric(sd)}")
    return cells


def _format_plain_value(name: str, value: Any) -> str:
    if name in ("epoch", "seconds"):
        return format_metric(value).removesuffix(".0")
    if name == "head":
        return str(value).rpartition(":")[2]
    return get_backbone_title(value) if name == "backbone" else format_setting_value(value)


def _format_latex_header(columns: Sequence[str], world: str, topk: int) -> list[str]:
    """Return the lines of the header. Adjacent metrics of one split and world share a title above theirs."""
    metric_columns = [_parse_metric_column(name, world) for name in columns]
    group_titles = [""]
    rules = []
    start = 2
    for key, group in groupby(metric_columns, key=lambda column: (column.split, column.world) if column else None):
        count = len(list(group))
        if key:
            split, scored_world = key
            subject = f"{scored_world} world" + (f", top {topk}" if topk > 1 else "") if scored_world else ACCURACY
            title = f"{split.capitalize()}, {subject}"
            group_titles.append(rf"\multicolumn{{{count}}}{{c}}{{{title}}}")
            rules.append(rf"\cmidrule(lr){{{start}-{start + count - 1}}}")
        else:
            group_titles += [""] * count
        start += count

    titles = ["Method"]
    for name, column in zip(columns, metric_columns, strict=True):
        titles.append(_escape_latex(column.title if column else name))
    group_lines = [_join_latex_cells(group_titles), " ".join(rules)] if rules else []
    return [*group_lines, _join_latex_cells(titles)]


def _join_latex_cells(cells: Sequence[str]) -> str:
    return " & ".join(cells) + r" \\"


def _format_latex(rows: Sequence[Row], columns: Sequence[str], world: str) -> str:
    columns = [name for name in resolve_column_names(rows, columns) or _list_paper_columns(rows) if name != "name"]
    topks = {row["topk"] for row in rows}
    if len(topks) > 1:
        columns = _add_topk_column(columns, rows)
    names = [_escape_latex(row["name"]) for row in rows]
    cells_by_column = [_format_latex_column(rows, name) for name in columns]
    lines = [
        _LATEX_PREAMBLE,
        rf"\begin{{tabular}}{{l{'c' * len(columns)}}}",
        r"\toprule",
        *_format_latex_header(columns, world, topks.pop() if len(topks) == 1 else 1),
        r"\midrule",
        *map(_join_latex_cells, zip(names, *cells_by_column, strict=True)),
        r"\bottomrule",
        r"\end{tabular}",
    ]
    return "\n".join(lines) + "\n"


def format_table(rows: Sequence[Row], format_name: str, columns: Sequence[str] = (), world: str = "closed") -> str:
    """Return the text of `rows` in one of `FORMATS`. Only CSV keeps every digit."""
    if format_name == "latex":
        return _format_latex(rows, columns, world)
    if format_name == "csv":
        return format_csv(format_cells(rows, columns, exact=True))
    return _format_markdown(format_cells(rows, columns))
