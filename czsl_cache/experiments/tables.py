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
    seeds = [_get_measurements(run, world) for run in runs]
    shared_names = [name for name in seeds[0] if all(name in seed for seed in seeds)]
    mean, sd = compute_mean_and_sd([{name: seed[name] for name in shared_names} for seed in seeds])
    return {
        "run": str(runs[0].directory) if len(runs) == 1 else f"{runs[0].directory} and {len(runs) - 1} more",
        "head": record.head,
        "data": record.data["name"],
        "backbone": record.cache["name"],
        "seed": record.seed if len(runs) == 1 else " ".join(str(run.record.seed) for run in runs),
        "finished": runs[0].is_finished,
        "started": record.started,
        **mean,
        **({"sd": sd} if len(runs) > 1 else {}),
        "settings": record.settings,
    }


def _get_measurements(run: Run, world: str) -> Row:
    if not run.is_finished:
        return {}
    scored = {split: (run.result[split] or {}).get(world, {}) for split in ("val", "test")}
    flat = {f"{split}.{name}": value for split, values in scored.items() for name, value in values.items()}
    return {"epoch": run.result["epoch"], "seconds": run.result["seconds"], **flat}


def _to_comparable(value: Any) -> float | str:
    with suppress(ValueError):
        return float(str(value))
    return str(value).lower()


def select_rows(runs: Sequence[Run], world: str, mean: bool, conditions: Sequence[str], sort: str) -> list[Row]:
    """Return the rows that meet every condition, sorted. With `mean`, a seed that was run twice counts once."""
    groups: dict[object, dict[int, Run]] = defaultdict(dict)
    for run in runs:
        key = (run.recipe_digests, bool(run.result["test"])) if mean and run.is_finished else run.directory
        groups[key][run.record.seed] = run
    rows = [_build_row([group[seed] for seed in sorted(group)], world) for group in groups.values()]
    names = {*_RUN_COLUMNS, "finished", "started", *(name for row in rows for name in row["settings"])}
    names |= {f"{split}.{name}" for split in ("val", "test") for name in METRICS}

    def create_getter(name: str) -> Callable[[Row], float | str | None]:
        if rows and name not in names:
            raise create_unknown_name_error("column", name, names)
        return lambda row: (
            None if (value := row.get(name, row["settings"].get(name))) is None else _to_comparable(value)
        )

    for condition in conditions:
        if not (parts := re.fullmatch(r"\s*([\w.]+)\s*(<=|>=|!=|==?|<|>)\s*(.*?)\s*", condition)):
            syntax = f"a name, one of {' '.join(_COMPARISONS)}, and a value"
            raise UserError(f"{format_parameter('where')} takes {syntax}; got '{condition}'.")
        get_value = create_getter(parts[1])
        limit = _to_comparable(parts[3])
        compare = _COMPARISONS[parts[2].replace("==", "=")]
        rows = [row for row in rows if isinstance(get_value(row), type(limit)) and compare(get_value(row), limit)]
    get_value = create_getter(sort.removeprefix("-"))
    sortable = [row for row in rows if get_value(row) is not None]
    sortable.sort(key=lambda row: (isinstance(get_value(row), str), get_value(row)), reverse=sort.startswith("-"))
    return sortable + [row for row in rows if get_value(row) is None]


def find_differing_settings(settings: Sequence[SettingValues]) -> list[str]:
    """Return the names that have several distinct values in `settings`."""
    names = dict.fromkeys(name for values in settings for name in values)
    return [name for name in names if len({repr(values[name]) for values in settings if name in values}) > 1]


def format_cells(rows: Sequence[Row], exact: bool) -> Cells:
    """Return the header and the rows. `exact` disables rounding, and puts standard deviations in separate columns."""
    settings = find_differing_settings([row["settings"] for row in rows])
    deviations = [name for name in _METRIC_COLUMNS if exact and any("sd" in row for row in rows)]

    def format_cell(row: Row, name: str) -> object:
        value = row.get(name, "unfinished" if name == "epoch" else "")
        sd = row.get("sd", {}).get(name)
        if value is None:
            return "undefined"
        if exact or not isinstance(value, float):
            return value
        return f"{value:.3g}" if name == "epoch" else format_metric(value, sd if name in _METRIC_COLUMNS else None)

    body = [
        [format_cell(row, name) for name in _RUN_COLUMNS]
        + [row["settings"].get(name, "") for name in settings]
        + [format_cell(row, name) for name in _METRIC_COLUMNS]
        + [row.get("sd", {}).get(name, "") for name in deviations]
        for row in rows
    ]
    return [[*_RUN_COLUMNS, *settings, *_METRIC_COLUMNS, *(f"{name}.sd" for name in deviations)], *body]


def _format_markdown(table: Cells) -> str:
    lines = [[re.sub(r"([\\`*_\[\]<>|&~$])", r"\\\1", " ".join(str(cell).split())) for cell in row] for row in table]
    lines.insert(1, ["---"] * len(table[0]))
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


_LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "±": r"$\pm$"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}", "\n": " "}
)


def _format_latex(table: Cells) -> str:
    header, *body = (" & ".join(str(cell).translate(_LATEX_ESCAPES) for cell in row) + r" \\" for row in table)
    lines = [rf"\begin{{tabular}}{{{'l' * len(table[0])}}}", r"\hline", header, r"\hline", *body, r"\hline"]
    return "\n".join([*lines, r"\end{tabular}", ""])


FORMATS: dict[str, Callable[[Cells], str]] = {"csv": format_csv, "markdown": _format_markdown, "latex": _format_latex}
SUFFIXES = {".csv": "csv", ".md": "markdown", ".tex": "latex"}
