"""The tables and text that present the evaluation of a run, on its own data set or on another."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from ..errors import format_items
from .rendering import Block
from .results import format_evaluation, format_tags

if TYPE_CHECKING:
    from ..evaluation.new_data import NewDataReport
    from ..inference.evaluation import EvaluationResult


def format_run_evaluation(result: EvaluationResult) -> Iterator[Block]:
    title = result["data"]["name"] if "data" in result else result["split"]
    yield from format_tags({title: result.get("tags")}, {title: result["sd"].get("tags")} if "sd" in result else None)
    yield from format_evaluation(result)
    if "data" in result:
        yield from _format_new_data(result["data"])


def _format_new_data(report: NewDataReport) -> Iterator[str]:
    if count := report["trained_images"]:
        yield f"Omitted {count:,} images that are in the run's train or val split, or are near-duplicates of those."
    if count := report["trained_group_images"]:
        yield f"{count:,} scored images share a group with the run's train split, which may inflate the figures."
    if count := report["unknown_word_images"]:
        words = [(n, column, word) for column, counts in report["unknown_words"].items() for word, n in counts.items()]
        yield (
            f"{count:,} images have a word that the run lacks. It counts as an error of the tags, and the field's "
            "metrics omit pairs with it:"
            + format_items([f"{column}: {word} ({n:,})" for n, column, word in sorted(words, key=lambda w: -w[0])])
        )
    if names := report["missing_columns"]:
        yield f"Not scored, because {report['name']} lacks them: the columns {', '.join(names)}."
    if names := report["unknown_columns"]:
        yield f"Not scored, because the run lacks them: the columns {', '.join(names)}."
