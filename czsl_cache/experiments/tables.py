"""Runs and score files as the rows of a table, filtered and sorted."""

import operator
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from statistics import fmean
from typing import Any

from ..artifacts.records import SettingValues
from ..artifacts.run import Run, find_runs, list_kept_directories
from ..display.results import has_pair_metrics
from ..errors import UserError, create_unknown_name_error, format_parameter
from ..metrics.names import SCORED_SPLITS, WORLDS
from ..metrics.protocol import METRICS, Metrics, compute_mean_and_sd, compute_metrics
from ..metrics.score_file import ScoreFile
from ..tagging.metrics import TagMetrics
from .grouping import Group, Member, group_members
from .naming import name_groups
from .sources import is_catalogue_run, locate_score_file

Row = dict[str, Any]
"""A row of `czsl runs --json`. It has keys such as `val.auc` and `val.open.auc` for each metric that was scored."""
RUN_COLUMNS = ("run", "head", "data", "backbone", "seed", "epoch", "seconds")
ACCURACY = "accuracy"
"""The second part of the keys `SPLIT.accuracy.COLUMN`, and of their mean `SPLIT.accuracy`."""
GIVEN_ORDER = "given"
"""The sort key that keeps the order of the paths."""
_COMPARISONS: dict[str, Callable[[Any, Any], bool]] = {
    "<=": operator.le,
    ">=": operator.ge,
    "!=": operator.ne,
    "=": operator.eq,
    "<": operator.lt,
    ">": operator.gt,
}


def read_members(paths: Sequence[Path]) -> list[Member]:
    """Return what `paths` contain, in order. Score files are scored at the top k that all runs share, or else at 1."""
    runs_by_path = {path: find_runs(list_kept_directories(path) or [path]) for path in paths if not path.is_file()}
    topks = {run.topk for runs in runs_by_path.values() for run in runs}
    topk = topks.pop() if len(topks) == 1 else 1
    members: list[Member] = []
    for path in paths:
        if path in runs_by_path:
            members += runs_by_path[path]
        else:
            members.append(ScoreFile.read(path, topk))
    return members


def _build_row(group: Group, all_runs: Sequence[Run], world: str) -> Row:
    if runs := [member for member in group if isinstance(member, Run)]:
        return _build_run_row(runs, world)
    return _build_file_row([member for member in group if isinstance(member, ScoreFile)], all_runs, world)


def _build_run_row(runs: Sequence[Run], world: str) -> Row:
    """Return the row of one run, or the mean of several seeds."""
    record = runs[0].record
    row: Row = {
        "run": str(runs[0].directory),
        "is_named": bool(record.name),
        "head": record.head,
        "data": record.data["name"],
        "backbone": runs[0].backbone_name,
        "seed": record.seed,
        "topk": runs[0].topk,
        "finished": runs[0].is_finished,
        "started": record.started,
        "is_catalogue": runs[0].is_finished and is_catalogue_run(runs[0]),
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
    row["settings"] = runs[0].settings
    return row


def _get_measurements(run: Run, world: str) -> Row:
    if not run.is_finished:
        return {}
    measurements: Row = {"epoch": run.result["epoch"], "seconds": run.result["seconds"]}
    for split, metrics_by_world in (("val", run.result["val"]), ("test", run.result["test"] or {})):
        for scored_world, metrics in metrics_by_world.items():
            if has_pair_metrics(metrics):
                measurements |= _name_metrics(metrics, split, scored_world, world)
    for split, tags in run.result.get("tags", {}).items():
        if tags:
            measurements |= _name_accuracies(tags, split)
    return measurements


def _name_accuracies(tags: TagMetrics, split: str) -> Row:
    """Return the accuracy of each label column that has labels in `split`, and their mean."""
    accuracies = {name: accuracy for name, c in tags["columns"].items() if (accuracy := c["accuracy"]) is not None}
    by_column = {f"{split}.{ACCURACY}.{name}": accuracy for name, accuracy in accuracies.items()}
    return {f"{split}.{ACCURACY}": fmean(accuracies.values())} | by_column if accuracies else {}


def resolve_column_names(rows: Sequence[Row], names: Sequence[str]) -> list[str]:
    """Return `names` in the spelling of `rows`, whose label columns may have capitals."""
    spellings = {key.lower(): key for row in rows for key in row if "." in key}
    return [spellings.get(name.lower(), name) for name in names]


def _name_metrics(metrics: Metrics, split: str, scored_world: str, world: str) -> Row:
    """Return the metrics by column. Those of the table's `world` also have a name without it."""
    prefixes = [split] if scored_world == world else []
    prefixes.append(f"{split}.{scored_world}")
    return {f"{prefix}.{name}": value for prefix in prefixes for name, value in metrics.items()}


def _build_file_row(files: Sequence[ScoreFile], runs: Sequence[Run], world: str) -> Row:
    """Return the row of a method's files. Those of one split and world are its seeds."""
    locations = [locate_score_file(file, runs) for file in files]
    values: dict[str, list[float | None]] = defaultdict(list)
    for file, location in zip(files, locations, strict=True):
        metrics = compute_metrics(file.outcomes, file.schema.encoding)
        for scored_world in file.worlds:
            for name, value in _name_metrics(metrics, location.split, scored_world, world).items():
                values[name].append(value)

    row: Row = {
        "run": str(files[0].path) + (f" and {len(files) - 1} more" if len(files) > 1 else ""),
        "is_named": bool(files[0].name),
        "data": locations[0].data if all(location.data for location in locations) else "",
        "images": len(files[0].outcomes.truth),
        "topk": files[0].outcomes.topk,
        "finished": True,
        "settings": {},
    }
    sd = {}
    for name, seeds in values.items():
        row[name], sd[name] = compute_mean_and_sd(seeds)
    if len(files) > 1:
        row["sd"] = sd
    return row


def get_value(row: Row, name: str) -> Any:
    """Return the value of the column or setting `name`, or None if `row` has none."""
    return row.get(name, row["settings"].get(name))


def _to_comparable(value: Any) -> float | str:
    with suppress(ValueError):
        return float(str(value))
    return str(value).lower()


def _get_comparable(row: Row, name: str) -> float | str | None:
    value = get_value(row, name)
    return None if value is None else _to_comparable(value)


def _parse_condition(condition: str) -> tuple[str, Callable[[Any, Any], bool], float | str]:
    """Return the name, the comparison and the value of a condition such as `lr<1e-3`."""
    match = re.fullmatch(r"\s*([^<>=!]*[^<>=!\s])\s*(<=|>=|!=|==?|<|>)\s*(.*?)\s*", condition)
    if not match:
        syntax = f"a name, one of {' '.join(_COMPARISONS)}, and a value"
        raise UserError(f"{format_parameter('where')} takes {syntax}; got '{condition}'.")
    name, symbol, value = match.groups()
    return name, _COMPARISONS[symbol.replace("==", "=")], _to_comparable(value)


def _meets_condition(row: Row, name: str, compare: Callable[[Any, Any], bool], limit: float | str) -> bool:
    value = _get_comparable(row, name)
    return isinstance(value, type(limit)) and compare(value, limit)


def _sort_rows(rows: Sequence[Row], name: str, descending: bool) -> list[Row]:
    """Numbers are less than text. Rows without a value come last in either order."""

    def get_sort_key(row: Row) -> tuple[bool, float | str | None]:
        value = _get_comparable(row, name)
        return isinstance(value, str), value

    with_value = [row for row in rows if _get_comparable(row, name) is not None]
    without_value = [row for row in rows if _get_comparable(row, name) is None]
    return sorted(with_value, key=get_sort_key, reverse=descending) + without_value


def select_rows(
    members: Sequence[Member],
    world: str,
    mean: bool,
    conditions: Sequence[str],
    sort: str | None,
    columns: Sequence[str] = (),
) -> list[Row]:
    """Return the rows that meet every condition, named and sorted. With `mean`, a repeated run counts once.

    Raise `UserError` if a condition, `sort` or `columns` has an unknown name.
    """
    runs = [member for member in members if isinstance(member, Run)]
    grouped_rows = [(group, _build_row(group, runs, world)) for group in group_members(members, joins_seeds=mean)]

    all_rows = [row for _, row in grouped_rows]
    parsed_conditions = []
    for name, compare, limit in map(_parse_condition, conditions):
        parsed_conditions.append((resolve_column_names(all_rows, [name])[0], compare, limit))
    sort = sort or _get_default_sort(all_rows)
    sort_name, *columns = resolve_column_names(all_rows, [sort.removeprefix("-"), *columns])
    if grouped_rows:
        used_names = [*(name for name, _, _ in parsed_conditions), *columns]
        _check_column_names(all_rows, used_names if sort == GIVEN_ORDER else [*used_names, sort_name])

    # Only the rows that remain determine which settings name them. A condition on `name` sees all rows' names.
    _set_names(grouped_rows)
    for condition in parsed_conditions:
        grouped_rows = [(group, row) for group, row in grouped_rows if _meets_condition(row, *condition)]
    if parsed_conditions:
        _set_names(grouped_rows)
    rows = [row for _, row in grouped_rows]
    return rows if sort == GIVEN_ORDER else _sort_rows(rows, sort_name, descending=sort.startswith("-"))


def _get_default_sort(rows: Sequence[Row]) -> str:
    return f"-val.{ACCURACY}" if has_only_catalogues(rows) else "-val.auc"


def has_only_catalogues(rows: Sequence[Row]) -> bool:
    """Return whether `rows` have a catalogue run, and no other with an AUC."""
    others = [row for row in rows if not row.get("is_catalogue")]
    has_auc = any(row.get(f"{split}.auc") is not None for row in others for split in SCORED_SPLITS)
    return len(others) < len(rows) and not has_auc


def _set_names(grouped_rows: Sequence[tuple[Group, Row]]) -> None:
    for name, (_, row) in zip(name_groups([group for group, _ in grouped_rows]), grouped_rows, strict=True):
        row["name"] = name


def _check_column_names(rows: Sequence[Row], used_names: Sequence[str]) -> None:
    names = {*RUN_COLUMNS, "name", "topk", "finished", "started"}
    names |= {name for row in rows for name in row["settings"]}
    names |= {name for row in rows for name in row if f".{ACCURACY}." in name}
    for split in SCORED_SPLITS:
        names |= {f"{split}.{metric}" for metric in (*METRICS, ACCURACY)}
        names |= {f"{split}.{world}.{metric}" for world in WORLDS for metric in METRICS}
    for name in used_names:
        if name not in names:
            raise create_unknown_name_error("column", name, names)


def find_differing_settings(settings: Sequence[SettingValues]) -> list[str]:
    """Return the names that have several distinct values in `settings`."""
    names = dict.fromkeys(name for values in settings for name in values)
    differing = []
    for name in names:
        distinct_values = {repr(values[name]) for values in settings if name in values}
        if len(distinct_values) > 1:
            differing.append(name)
    return differing
