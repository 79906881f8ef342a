"""The template's variables for one run's tags: its summary, precision-coverage curves and a table of each column."""

from collections.abc import Sequence

import numpy as np

from ...artifacts.run import Run
from ...display.results import format_tags
from ...tagging.metrics import compute_percentage
from ...tagging.outcomes import ColumnOutcomes, load_tag_outcomes
from .charts import Chart, Series
from .confusions import describe_confusions
from .details import TemplateVariables

MIN_COVERAGE = 2
"""In percent. Below it, a curve's precision rests on too few tags to plot."""


def _sample_curve(curve: np.ndarray) -> np.ndarray:
    """Return one point of `curve` [2, points] for each percent of coverage, and its last point."""
    coverages, _ = curve
    percentages = [*range(MIN_COVERAGE, 101), np.inf]
    indices = np.searchsorted(coverages, percentages).clip(max=len(coverages) - 1)
    return curve[:, np.unique(indices[indices >= 0])]  # An empty curve gives the index -1.


def _tabulate_values(values: list[str], counts: np.ndarray) -> list[tuple[str, float | None, float | None, int]]:
    """Return each value with its precision, recall and label count, by descending label count."""
    rows = [
        (value, compute_percentage(hits, tags), compute_percentage(hits, labels), labels)
        for value, (hits, tags, labels) in zip(values, counts.T.tolist(), strict=True)
    ]
    return sorted(rows, key=lambda row: row[-1], reverse=True)


def load_reported_outcomes(run: Run, split: str) -> Sequence[ColumnOutcomes]:
    """Return each column's curve and counts; none if the run reports no tags, as on a benchmark, or stores none."""
    return load_tag_outcomes(run, split) if run.result.get("tags") else []


def build_precision_chart(run: Run, outcomes: Sequence[ColumnOutcomes]) -> Chart | None:
    """Return None if the result of `load_reported_outcomes` has no point."""
    series = []
    for index, (column, (curve, *_)) in enumerate(zip(run.labels.dataset.columns, outcomes, strict=False)):
        coverages, precisions = _sample_curve(curve).tolist()
        series.append(Series(column.name, index, coverages, precisions, run.record.seed))
    chart = Chart("precision-coverage", "Precision against coverage", "coverage (%)", "precision (%)", series)
    return None if chart.is_empty else chart


def describe_tags(run: Run, split: str) -> TemplateVariables | None:
    """Return None if the run reports no tags, or stores no outcomes of them."""
    outcomes = load_reported_outcomes(run, split)
    if not outcomes:
        return None
    columns = list(zip(run.labels.dataset.columns, outcomes, strict=False))
    metrics = run.result["tags"].get(split)
    return {
        "summary": format_tags({split: metrics}),
        "columns": metrics["columns"] if metrics else {},
        "chart": build_precision_chart(run, outcomes),
        "tables": [(column.name, _tabulate_values(column.values, stored.value_counts)) for column, stored in columns],
        "confusions": [
            describe_confusions(column.name, column.values, counts)
            for column, stored in columns
            if (counts := _count_confusions(stored))
        ],
    }


def _count_confusions(outcomes: ColumnOutcomes) -> dict[tuple[int, int], int]:
    """Return the number of each (label, tag); none if the run stores no errors, or the column has no labels."""
    if outcomes.confusions is None:
        return {}
    hit_counts = outcomes.value_counts[0].tolist()
    counts = {(value, value): count for value, count in enumerate(hit_counts) if count}
    return counts | {(label, tag): count for label, tag, count in outcomes.confusions.tolist()}
