"""Runs as rows of a table, for the terminal, CSV, Markdown and LaTeX."""

import operator
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from ..artifacts.records import SettingValues
from ..artifacts.run import Run
from ..display.results import format_metric
from ..errors import UserError, create_unknown_name_error, format_parameter
from ..metrics.protocol import METRICS, compute_mean_and_sd
from ..storage.tables import format_csv

Row = dict[str, Any]
"""A row of `czsl runs --json`. It has a key such as `val.auc` for each metric that was scored."""
Cells = list[list[Any]]
_RUN_COLUMNS = ("run", "head", "data", "backbone", "seed", "epoch", "seconds")
_METRIC_COLUMNS = ("val.auc", "test.seen", "test.unseen", "test.hm", "test.auc")
_COMPARISONS: dict[str, Callable[[Any, Any], bool]] = {
    "<=": operator.le,
    ">=": operator.ge,
    "!=": operator.ne,
    "=": operator.eq,
    "<": operator.lt,
    ">": operator.gt,
}


def _build_row(runs: Sequence[Run], world: str) -> Row:
    """Return the row of one run, or the mean of several seeds."""
    record = runs[0].record
    row: Row = {
        "run": str(runs[0].directory),
        "head": record.head,
        "data": record.data["name"],
        "backbone": record.cache["name"],
        "seed": record.seed,
        "finished": runs[0].is_finished,
        "started": record.started,
    }

    seeds = [_get_measurements(run, world) for run in runs]
    shared_names = [name for name in seeds[0] if all(name in seed for seed in seeds)]
    shared_measurements = [{name: seed[name] for name in shared_names} for seed in seeds]
    mean, sd = compute_mean_and_sd(shared_measurements)
    row |= mean
    if len(runs) > 1:
        row["run"] += f" and {len(runs) - 1} more"
        row["seed"] = " ".join(str(run.record.seed) for run in runs)
        row["sd"] = sd
    row["settings"] = record.settings
    return row


def _get_measurements(run: Run, world: str) -> Row:
    if not run.is_finished:
        return {}
    measurements: Row = {"epoch": run.result["epoch"], "seconds": run.result["seconds"]}
    for split in ("val", "test"):
        metrics_by_world = run.result[split] or {}
        for name, value in metrics_by_world.get(world, {}).items():
            measurements[f"{split}.{name}"] = value
    return measurements


def _to_comparable(value: Any) -> float | str:
    with suppress(ValueError):
        return float(str(value))
    return str(value).lower()


def _get_comparable(row: Row, name: str) -> float | str | None:
    """Return the value of the column or setting `name`, or None if `row` has none."""
    value = row.get(name, row["settings"].get(name))
    return None if value is None else _to_comparable(value)


def _get_metrics(run: Run) -> object:
    return run.result["val"], run.result["test"]


def _can_merge(first: Run, second: Run) -> bool:
    """Return whether two finished runs of one recipe differ only in their seed, or are repetitions."""
    for name in ("heads_digest", "precision"):
        values = {getattr(run.record, name) for run in (first, second)}
        if len(values - {""}) > 1:  # An earlier release may not have recorded it.
            return False
    # With one seed, other metrics show a difference that the records lack, such as an undeclared file.
    return first.record.seed != second.record.seed or _get_metrics(first) == _get_metrics(second)


def _group_runs(runs: Sequence[Run], by_recipe: bool) -> list[list[Run]]:
    """Return the runs of each row, by ascending seed."""
    groups_by_key: dict[object, list[dict[int, Run]]] = defaultdict(list)
    for run in runs:
        key = (run.recipe_digests, bool(run.result["test"])) if by_recipe and run.is_finished else run.directory
        groups = groups_by_key[key]
        for group in reversed(groups):  # The seeds of one directory are consecutive.
            if not run.is_finished or all(_can_merge(run, other) for other in group.values()):
                group[run.record.seed] = run
                break
        else:
            groups.append({run.record.seed: run})
    return [[group[seed] for seed in sorted(group)] for groups in groups_by_key.values() for group in groups]


def _parse_condition(condition: str) -> tuple[str, Callable[[Any, Any], bool], float | str]:
    """Return the name, the comparison and the value of a condition such as `lr<1e-3`."""
    match = re.fullmatch(r"\s*([\w.]+)\s*(<=|>=|!=|==?|<|>)\s*(.*?)\s*", condition)
    if not match:
        syntax = f"a name, one of {' '.join(_COMPARISONS)}, and a value"
        raise UserError(f"{format_parameter('where')} takes {syntax}; got '{condition}'.")
    name, symbol, value = match.groups()
    return name, _COMPARISONS[symbol.replace("==", "=")], _to_comparable(value)


def _filter_rows(rows: Sequence[Row], name: str, compare: Callable[[Any, Any], bool], limit: float | str) -> list[Row]:
    selected = []
    for row in rows:
        value = _get_comparable(row, name)
        if isinstance(value, type(limit)) and compare(value, limit):
            selected.append(row)
    return selected


def _sort_rows(rows: Sequence[Row], name: str, descending: bool) -> list[Row]:
    """Numbers are less than text. Rows without a value come last in either order."""

    def get_sort_key(row: Row) -> tuple[bool, float | str | None]:
        value = _get_comparable(row, name)
        return isinstance(value, str), value

    with_value = [row for row in rows if _get_comparable(row, name) is not None]
    without_value = [row for row in rows if _get_comparable(row, name) is None]
    return sorted(with_value, key=get_sort_key, reverse=descending) + without_value


def select_rows(runs: Sequence[Run], world: str, mean: bool, conditions: Sequence[str], sort: str) -> list[Row]:
    """Return the rows that meet every condition, sorted. With `mean`, a repeated run counts once."""
    rows = [_build_row(group, world) for group in _group_runs(runs, by_recipe=mean)]
    names = {*_RUN_COLUMNS, "finished", "started"}
    names |= {name for row in rows for name in row["settings"]}
    names |= {f"{split}.{name}" for split in ("val", "test") for name in METRICS}

    for condition in conditions:
        name, compare, limit = _parse_condition(condition)
        if rows and name not in names:
            raise create_unknown_name_error("column", name, names)
        rows = _filter_rows(rows, name, compare, limit)

    sort_name = sort.removeprefix("-")
    if rows and sort_name not in names:
        raise create_unknown_name_error("column", sort_name, names)
    return _sort_rows(rows, sort_name, descending=sort.startswith("-"))


def find_differing_settings(settings: Sequence[SettingValues]) -> list[str]:
    """Return the names that have several distinct values in `settings`."""
    names = dict.fromkeys(name for values in settings for name in values)
    differing = []
    for name in names:
        distinct_values = {repr(values[name]) for values in settings if name in values}
        if len(distinct_values) > 1:
            differing.append(name)
    return differing


def format_cells(rows: Sequence[Row], exact: bool) -> Cells:
    """Return the header and the rows. `exact` disables rounding, and puts standard deviations in separate columns."""
    settings = find_differing_settings([row["settings"] for row in rows])
    deviations = _METRIC_COLUMNS if exact and any("sd" in row for row in rows) else ()

    def format_cell(row: Row, name: str) -> object:
        value = row.get(name, "unfinished" if name == "epoch" else "")
        if value is None:
            return "undefined"
        if exact or not isinstance(value, float):
            return value
        if name == "epoch":
            return f"{value:.3g}"
        sd = row.get("sd", {}).get(name) if name in _METRIC_COLUMNS else None
        return format_metric(value, sd)

    body = [
        [format_cell(row, name) for name in _RUN_COLUMNS]
        + [row["settings"].get(name, "") for name in settings]
        + [format_cell(row, name) for name in _METRIC_COLUMNS]
        + [row.get("sd", {}).get(name, "") for name in deviations]
        for row in rows
    ]
    header = [*_RUN_COLUMNS, *settings, *_METRIC_COLUMNS, *(f"{name}.sd" for name in deviations)]
    return [header, *body]


def _render_table(table: Cells, table_format: str, escape: Callable[[str], str]) -> str:
    """Return `table` in a format of tabulate that escapes nothing itself. Cells are neither parsed nor aligned."""
    from tabulate import tabulate

    escaped_rows = []
    for row in table:
        escaped_rows.append([escape(str(cell)) for cell in row])
    header, *body = escaped_rows
    return tabulate(body, header, table_format, disable_numparse=True, stralign=None) + "\n"


def _escape_markdown(text: str) -> str:
    line = " ".join(text.split())
    return re.sub(r"([\\`*_\[\]<>|&~$])", r"\\\1", line)


def _format_markdown(table: Cells) -> str:
    return _render_table(table, "github", _escape_markdown)


_LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "±": r"$\pm$"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}", "\n": " "}
)


def _escape_latex(text: str) -> str:
    """The escapes of tabulate's own `latex` format omit `|`, `[`, `]`, `±` and line breaks."""
    return text.translate(_LATEX_ESCAPES)


def _format_latex(table: Cells) -> str:
    header, *body = table
    if not body:  # Without a row, tabulate declares no columns, which LaTeX rejects.
        body = [[""] * len(header)]
    return _render_table([header, *body], "latex_raw", _escape_latex)


FORMATS: dict[str, Callable[[Cells], str]] = {"csv": format_csv, "markdown": _format_markdown, "latex": _format_latex}
SUFFIXES = {".csv": "csv", ".md": "markdown", ".tex": "latex"}


def format_table(rows: Sequence[Row], format_name: str) -> str:
    """Return the text of `rows` in one of `FORMATS`. Only CSV keeps every digit."""
    return FORMATS[format_name](format_cells(rows, exact=format_name == "csv"))
