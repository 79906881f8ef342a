"""The tables and text that present each type of result."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

from ..errors import format_count, format_items
from .datasets import tabulate_value_counts
from .rendering import Block, Table, render_terminal_table

if TYPE_CHECKING:
    from ..artifacts.records import KeptRun, SweepResult, TrainResult, TrialRecord
    from ..data.check import DatasetCheck
    from ..inference.evaluation import EvaluationResult
    from ..tagging.metrics import TagMetrics

METRIC_TITLES = {"seen": "seen", "unseen": "unseen", "hm": "HM", "auc": "AUC", "attr": "attr", "obj": "obj"}
_MIN_LIVE_ROWS = 5
_RESERVED_TERMINAL_LINES = 6
"""The lines that the live table of trials does not use for its rows."""
_MAX_LISTED_ITEMS = 100


def format_metric(value: float | None, sd: float | None = None) -> str:
    if value is None:
        return "undefined"
    if sd is None:
        return f"{value:.1f}"
    return f"{value:.1f} ± {sd:.1f}"


def format_metric_titles(topk: int = 1) -> list[str]:
    return [title if topk == 1 else f"{title}@{topk}" for title in METRIC_TITLES.values()]


def has_compositional_split(split_policy: str | None, auc: float | None, tags: TagMetrics | None) -> bool:
    """Return whether the field's metrics lead a result. Otherwise it is a catalogue's, and its `tags` do.

    A table with further columns and its own split is a catalogue, even if that split has unseen pairs.
    """
    if auc is None or split_policy == "random":
        return False
    return split_policy == "compositional" or tags is None or len(tags["columns"]) == 2


def has_pair_metrics(values: Mapping[str, Any]) -> bool:
    """Return whether any of the field's metrics is defined, as it is wherever an image has a pair."""
    return any(values.get(name) is not None for name in METRIC_TITLES)


def format_metric_cells(values: Mapping[str, Any], sds: Mapping[str, Any] | None = None) -> list[str]:
    return [format_metric(values[name], (sds or {}).get(name)) for name in METRIC_TITLES]


def _format_tag_cells(values: Mapping[str, Any], sd: Mapping[str, Any], *names: str) -> list[str]:
    return ["" if values[name] is None else format_metric(values[name], sd.get(name)) for name in names]


def _format_interval(values: Mapping[str, Any]) -> str:
    """A run of an earlier release has none."""
    interval = values.get("interval")
    return f"{interval['low']:.1f} to {interval['high']:.1f}" if interval else ""


def _format_tag_row(title: str, values: Mapping[str, Any], sd: Mapping[str, Any]) -> list[str]:
    accuracy, f1 = _format_tag_cells(values, sd, "accuracy", "f1")
    cells = [title, f"{values['images']:,.0f}", accuracy, _format_interval(values), f1]
    for target, reached in values["at_precision"].items():
        target_sd = sd.get("at_precision", {}).get(target, {})
        cells += _format_tag_cells(reached, target_sd, "coverage", "precision")
    return cells


def _tabulate_tags(metrics: TagMetrics, sd: Mapping[str, Any]) -> Table:
    header = ["column", "images", "accuracy", "95% interval", "F1"]
    for target in next(iter(metrics["columns"].values()))["at_precision"]:
        header += [f"coverage at {target}%", "precision"]

    column_sds = sd.get("columns", {})
    rows = [_format_tag_row(name, values, column_sds.get(name, {})) for name, values in metrics["columns"].items()]
    if pair := metrics["pair"]:
        obj_name, attr_name, *_ = metrics["columns"]
        rows.append(_format_tag_row(f"{attr_name} + {obj_name}", pair, sd.get("pair", {})))
    return Table(header, rows)


def format_tags(splits: Mapping[str, TagMetrics | None], sds: Mapping[str, Any] | None = None) -> list[Block]:
    """Return a heading and a table of the delivered tags for each split, test first. `sds` has the same shape."""
    blocks: list[Block] = []
    for split, metrics in sorted(splits.items()):
        if metrics is None:
            continue
        sd = (sds or {}).get(split) or {}
        interval = f" (95% interval {_format_interval(metrics)})" if metrics.get("interval") else ""
        heading = (
            f"Tags on {split}: the whole tag is correct for {format_metric(metrics['accuracy'], sd.get('accuracy'))}% "
            f"of {metrics['images']:,.0f} images{interval}; "
            f"{format_metric(metrics['novel'])}% are novel and get no tag."
        )
        if metrics["shortlist"]:
            heading += f" Estimated on a sample, with {metrics['shortlist']:,.0f} candidate pairs."
        blocks += [heading, _tabulate_tags(metrics, sd), ""]
    return blocks


def format_training(result: TrainResult) -> list[Block]:
    """Return a table with a row for each split and world, any tables of tags, and a line on the run."""
    sds: Mapping[str, Any] = result.get("sd", {})
    rows = [
        [split, world, *format_metric_cells(values, sds.get(split, {}).get(world))]
        for split, metrics_by_world in (("val", result["val"]), ("test", result["test"] or {}))
        for world, values in metrics_by_world.items()
        if has_pair_metrics(values)
    ]
    summary = f"{result['run']}: epoch {result['epoch']:.3g}, {result['seconds']:.1f} s, scores as {result['score']}"
    if policy := result.get("split_policy"):
        summary += f", {policy} split"
    if leak_count := sum(result.get("leaked_images", {}).values()):
        summary += f" without {format_count(leak_count, 'leaked image')}"
    metrics: list[Block] = (
        [Table(["split", "world", *format_metric_titles(result.get("topk", 1))], rows)] if rows else []
    )
    metrics += _format_feasibility(result)
    tags = format_tags(result.get("tags", {}), sds.get("tags"))
    if not (tags or rows):
        return ["No row has a label, so the run is uncalibrated and has no metrics.", summary]
    if tags and has_compositional_split(policy, result["val"]["closed"]["auc"], result["tags"]["val"]):
        return [*metrics, "", *tags, summary]
    return [*tags, *metrics, summary]


def _format_feasibility(result: TrainResult | EvaluationResult) -> Iterator[str]:
    feasibility = result.get("feasibility")
    if feasibility and feasibility["threshold"] is not None:
        yield (
            f"Feasibility threshold, chosen on val: {feasibility['threshold']:.4g}. "
            f"The open world keeps {feasibility['kept']:.1f}% of the unseen pairs."
        )


def format_evaluation(result: EvaluationResult) -> list[Block]:
    if not has_pair_metrics(result):
        return []
    row = [result["split"], result["world"], *format_metric_cells(result, result.get("sd"))]
    fitted = result["fitted"]
    accuracies = f"seen {format_metric(fitted['seen'])}, unseen {format_metric(fitted['unseen'])}"
    return [
        Table(["split", "world", *format_metric_titles(result["topk"])], [row]),
        f"At the bias fitted on val ({fitted['bias']:.2f}): {accuracies}",
        *_format_feasibility(result),
    ]


def _get_trial_sort_key(trial: TrialRecord) -> tuple[bool, bool, float]:
    return trial["state"] != "running", trial["state"] != "complete", -(trial["value"] or 0)


def tabulate_trials(trials: Sequence[TrialRecord]) -> Table:
    """Return the running trials first, then the complete ones by descending objective."""
    rows = []
    for trial in sorted(trials, key=_get_trial_sort_key):
        objective = "" if trial["value"] is None else f"{trial['value']:.2f}"
        rows.append([trial["trial"], trial["error"] or trial["state"], objective, *trial["settings"].values()])
    setting_names = list(trials[0]["settings"]) if trials else []
    return Table(["trial", "state", "objective", *setting_names], rows)


@contextmanager
def track_trials() -> Iterator[Callable[[Sequence[TrialRecord]], None]]:
    """Yield a function that updates a table of trials on a terminal, or otherwise logs each finished trial once."""
    from rich.live import Live

    from ..runtime.logging import console, logger

    live = Live(console=console, transient=True, auto_refresh=False)
    logged_trials = set()

    def show_trials(trials: Sequence[TrialRecord]) -> None:
        header, rows = tabulate_trials(trials)
        if console.is_terminal:
            row_count = max(_MIN_LIVE_ROWS, console.height - _RESERVED_TERMINAL_LINES)
            live.update(render_terminal_table(Table(header, rows[:row_count])), refresh=True)
            return
        for row in rows:
            number, state, *_ = row
            if number not in logged_trials and state not in ("running", "waiting"):
                logged_trials.add(number)
                logger.info(", ".join(f"{title} {cell}" for title, cell in zip(header, row, strict=True)))

    with live if console.is_terminal else nullcontext():
        yield show_trials


def format_sweep(result: SweepResult) -> list[Block]:
    best = result["best"]
    summary = f"\nThe best trial is {best['trial']}, with {result['objective']} {format_metric(best['value'])}"
    if result["baseline"] is not None:
        summary += f", against {format_metric(result['baseline'])} for the unmodified recipe"
    summary += f".\nIts recipe is {result['recipe']}\n"
    if "runs" in result:
        return [tabulate_trials(result["trials"]), summary, _tabulate_kept_runs(result["runs"])]
    return [tabulate_trials(result["trials"]), summary, *format_training(result["winner"])]


def _tabulate_kept_runs(runs: Sequence[KeptRun]) -> Table:
    """Return each run's closed-world metrics on test or, if it was not scored, on val."""
    rows = []
    for run in runs:
        split = "test" if run["test"] else "val"
        means = run["test"] or run["val"]
        sds: Mapping[str, Any] = run.get("sd", {})
        cells = format_metric_cells(means["closed"], sds.get(split, {}).get("closed"))
        rows.append([run["run"], *run["settings"].values(), split, *cells])
    topks = {run.get("topk", 1) for run in runs}  # If they differ, `metric_topk` has a column.
    titles = format_metric_titles(topks.pop() if len(topks) == 1 else 1)
    return Table(["run", *runs[0]["settings"], "split", *titles], rows)


def tabulate_splits(check: DatasetCheck) -> Table:
    rows = [[split, image_count, check["pairs"][split]] for split, image_count in check["images"].items()]
    return Table(["split", "images", "pairs"], rows)


def format_data_check(check: DatasetCheck) -> Iterator[Block]:
    yield tabulate_value_counts(check["columns"])
    attr_part = f"{check['attrs']} attributes, " if check["attrs"] else ""
    yield f"{check['name']}: {attr_part}{check['objs']} objects; {check['split']}"
    encoding = f"Encoding: {check['encoding']}. " if check["encoding"] else ""
    yield f"{encoding}Group column: {check['group_column'] or 'none'}."
    if leak_count := sum(check["leaked_images"].values()):
        yield f"The metrics omit {format_count(leak_count, 'leaked image')} of val and test, for the causes below."
    for problem in check["problems"]:
        severity = "Stops training" if problem["stops_training"] else "Note"
        yield f"{severity}: {problem['message']}{format_items(problem['items'], _MAX_LISTED_ITEMS)}"
    if not check["problems"]:
        yield "No problems."
