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


def describe_tags(run: Run, split: str) -> TemplateVariables | None:
    """Return None if the run stores no outcomes of tags."""
    if not (outcomes := load_tag_outcomes(run, split)):
        return None
    series = []
    tables = []
    for index, (column, (curve, counts)) in enumerate(zip(run.labels[0].columns, outcomes, strict=False)):
        # One point for each percent of coverage, and the end of the curve.
        points = np.unique(np.searchsorted(curve[0], np.arange(MIN_COVERAGE, 102)).clip(max=curve.shape[1] - 1))
        coverages, precisions = curve[:, points[points >= 0]]
        series.append((index, coverages, precisions))
        rows = [
            (value, compute_percentage(hits, tags), compute_percentage(hits, labels), labels)
            for value, (hits, tags, labels) in zip(column.values, counts.T.tolist(), strict=True)
        ]
        tables.append((column.name, sorted(rows, key=lambda row: -row[3])))
    return {
        "summary": format_tags({split: run.result.get("tags", {}).get(split)}),
        "plot": build_chart("Precision against coverage", "coverage (%)", "precision (%)", series),
        "tables": tables,
    }
