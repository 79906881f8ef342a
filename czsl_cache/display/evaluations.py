"""The tables and text that present the evaluation of a run, on its own data set or on another."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING

from ..errors import format_items
from .rendering import Block
from .results import format_evaluation, format_tags, has_compositional_split

if TYPE_CHECKING:
    from ..evaluation.new_data import NewDataReport
    from ..inference.evaluation import EvaluationResult


def format_run_evaluation(result: EvaluationResult) -> Iterator[Block]:
    title = result["data"]["name"] if "data" in result else result["split"]
    sds = {title: result["sd"].get("tags")} if "sd" in result else None
    tags = format_tags({title: result.get("tags")}, sds)
    if tags and has_compositional_split(result.get("split_policy"), result["auc"], result["tags"]):
        yield from [*format_evaluation(result), "", *tags]
    else:
        yield from [*tags, *format_evaluation(result)]
    if "data" in result:
        yield from _format_new_data(result["data"])


def _list_unknown_words(report: NewDataReport) -> list[str]:
    """Return `column: word (count)` for each word, by descending count."""
    counts: Counter[tuple[str, str]] = Counter()
    for column, word_counts in report["unknown_words"].items():
        for word, count in word_counts.items():
            counts[column, word] = count
    return [f"{column}: {word} ({count:,})" for (column, word), count in counts.most_common()]


def _format_new_data(report: NewDataReport) -> Iterator[str]:
    if count := report["trained_images"]:
        yield f"Omitted {count:,} images that are in the run's train or val split, or are near-duplicates of those."
    if count := report["trained_group_images"]:
        yield f"{count:,} scored images share a group with the run's train split, which may inflate the figures."
    if count := report["unknown_word_images"]:
        yield (
            f"{count:,} images have a word that the run lacks. It counts as an error of the tags, and the field's "
            f"metrics omit pairs with it:{format_items(_list_unknown_words(report))}"
        )
    if names := report["missing_columns"]:
        yield f"Not scored, because {report['name']} lacks them: the columns {', '.join(names)}."
    if names := report["unknown_columns"]:
        yield f"Not scored, because the run lacks them: the columns {', '.join(names)}."
