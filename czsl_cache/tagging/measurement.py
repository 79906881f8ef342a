"""Measuring the tags that prediction delivers on labelled images."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..data.columns import Column
from ..data.schema import OPEN_WORLD_LIMIT, UNKNOWN
from ..evaluation.scoring import FeatureLoader, get_block_size, sample_rows, split_rows
from ..heads import Head
from .calibration import shortlist_pairs
from .metrics import TARGET_PRECISIONS, ColumnCounter, TagMetrics, compute_percentage
from .model import TagModel
from .selection import TagSelector
from .tagger import TagScorer

_SHORTLIST_IMAGE_COUNT = 2000


class TagAssessment(NamedTuple):
    metrics: TagMetrics
    counters: list[ColumnCounter]
    """One for each column of the model."""


def select_candidates(head: Head, rows: np.ndarray, load_features: FeatureLoader) -> tuple[np.ndarray, np.ndarray]:
    """Return `rows` and all pairs or, in an open world over `OPEN_WORLD_LIMIT`, a sample and its shortlist."""
    if head.vocabulary.size <= OPEN_WORLD_LIMIT:
        return rows, head.vocabulary.candidates()
    rows = sample_rows(rows, _SHORTLIST_IMAGE_COUNT)
    return rows, shortlist_pairs(head, head.vocabulary.seen, rows, load_features)


def compare_pairs(scorer: TagScorer, indices: np.ndarray, columns: Sequence[Column]) -> np.ndarray:
    """Return, for the candidates `indices`, 1 if both words are labels in `columns`, else 0; UNKNOWN for a blank."""
    words = scorer.head.vocabulary.encoding.decode(scorer.candidates[indices])[::-1]
    matches = [(column.targets == word[:, None]).any(1) for column, word in zip(columns, words, strict=False)]
    return np.where(columns[0].is_known & columns[1].is_known, matches[0] & matches[1], UNKNOWN)


def assess_tags(
    head: Head,
    model: TagModel,
    mask: np.ndarray | None,
    columns: Sequence[Column],
    rows: np.ndarray,
    load_features: FeatureLoader,
) -> TagAssessment:
    """Compare the tags of `rows` with `columns`, whose values start with those of `model.columns`."""
    rows, candidates = select_candidates(head, rows, load_features)
    scorer = TagScorer(head, model, candidates, mask)
    columns = columns[: len(model.columns)]
    selector = TagSelector.from_model(model)
    selectors = {name: TagSelector.from_model(model, p) for name, p in TARGET_PRECISIONS.items() if model.bounds}
    counters = [ColumnCounter(len(s.values), c.is_multi_label) for s, c in zip(model.columns, columns, strict=True)]
    pair_counter = ColumnCounter(1, False)
    novel_count = 0
    known_count = 0
    error_count = 0
    for block in split_rows(rows, get_block_size(len(candidates))):
        scores = scorer(load_features(block))
        labels = [column.select_rows(block) for column in columns]
        probabilities = [x.numpy(force=True) for x in scores.columns]
        novelty = scores.novelty.numpy(force=True)
        tags = selector.select_tags(probabilities, novelty)
        target_tags = {name: other.select_tags(probabilities, novelty) for name, other in selectors.items()}
        errors = [
            counter.add(probabilities[i], labels[i].targets, tags[i], {k: v[i] for k, v in target_tags.items()})
            for i, counter in enumerate(counters)
        ]
        novel_count += selector.flag_novel(novelty).sum()
        known_count += int(np.any([column.is_known for column in labels], axis=0).sum())
        error_count += int(np.any(errors, axis=0).sum())

        # The top pair is counted as a column with one value, whose target is 0 if the pair is correct.
        top_probabilities, top_indices = (x.numpy(force=True) for x in scores.pairs.max(1))
        matches = compare_pairs(scorer, top_indices, labels)
        pair_counter.add(
            top_probabilities[:, None],
            np.where(matches == UNKNOWN, UNKNOWN, 1 - matches)[:, None],
            selector.select_pairs(top_probabilities, novelty)[:, None],
            {name: other.select_pairs(top_probabilities, novelty)[:, None] for name, other in selectors.items()},
        )
    metrics = TagMetrics(
        images=len(rows),
        novel=compute_percentage(novel_count, len(rows)),
        accuracy=compute_percentage(known_count - error_count, known_count),
        shortlist=len(candidates) if head.vocabulary.size > OPEN_WORLD_LIMIT else None,
        pair=pair_counter.compute_metrics(),
        columns={s.name: counter.compute_metrics() for s, counter in zip(model.columns, counters, strict=True)},
    )
    return TagAssessment(metrics, counters)
