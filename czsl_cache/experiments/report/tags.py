"""The template's variables for one run's tags: its summary, precision-coverage curves and a table of each column."""

import numpy as np

from ...artifacts.run import Run
from ...display.results import format_tags
from ...tagging.metrics import compute_percentage
from ...tagging.outcomes import load_tag_outcomes
from .charts import build_chart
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


def describe_tags(run: Run, split: str) -> TemplateVariables | None:
    """Return None if the run stores no outcomes of tags."""
    outcomes = load_tag_outcomes(run, split)
    if not outcomes:
        return None

    dataset, _ = run.labels
    series = []
    tables = []
    for index, (column, (curve, counts)) in enumerate(zip(dataset.columns, outcomes, strict=False)):
        coverages, precisions = _sample_curve(curve)
        series.append((index, coverages, precisions))
        tables.append((column.name, _tabulate_values(column.values, counts)))
    return {
        "summary": format_tags({split: run.result.get("tags", {}).get(split)}),
        "plot": build_chart("Precision against coverage", "coverage (%)", "precision (%)", series),
        "tables": tables,
    }
