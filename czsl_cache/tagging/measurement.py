"""Measuring the tags that prediction delivers on labelled images."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..data.columns import Column
from ..data.schema import ATTR_COLUMN, OBJ_COLUMN, OPEN_WORLD_LIMIT, UNKNOWN
from ..evaluation.scoring import PairScorer, PairScores, ScoringPass, sample_rows
from ..evaluation.shortlist import score_shortlist
from .metrics import TARGET_PRECISIONS, ColumnCounter, ColumnMetrics, TagMetrics, compute_percentage
from .model import TagModel
from .precision import SamplingGroups, compute_accuracy_interval
from .selection import TagSelector
from .tagger import Tagger, TagScores

_SHORTLIST_IMAGE_COUNT = 2000


class TagMeasurement(NamedTuple):
    metrics: TagMetrics
    counters: list[ColumnCounter]
    """One for each column of the model."""
    rows: np.ndarray
    outcomes: np.ndarray
    """[columns, `rows`]: 1 if the cell is correct, 0 if not, and UNKNOWN if it is blank."""


def score_tag_candidates(scoring_pass: ScoringPass, rows: np.ndarray) -> tuple[np.ndarray, PairScores]:
    """Return `rows` with all pairs or, in an open world over `OPEN_WORLD_LIMIT`, a sample with its shortlist."""
    vocabulary = scoring_pass.head.vocabulary
    if vocabulary.size <= OPEN_WORLD_LIMIT:
        return rows, scoring_pass.score_open_world()
    rows = sample_rows(rows, _SHORTLIST_IMAGE_COUNT)
    return rows, score_shortlist(scoring_pass.score_candidates(vocabulary.seen), rows)


def compare_pairs(scorer: PairScorer, indices: np.ndarray, columns: Sequence[Column]) -> np.ndarray:
    """Return, for the candidates `indices`, 1 if both words are labels in `columns`, else 0; UNKNOWN for a blank."""
    if not scorer.head.vocabulary.has_pairs:
        return np.full(len(indices), UNKNOWN)
    attrs, objs = scorer.head.vocabulary.encoding.decode(scorer.pairs[indices])
    attr_column = columns[ATTR_COLUMN]
    obj_column = columns[OBJ_COLUMN]
    is_match = (attr_column.targets == attrs[:, None]).any(1) & (obj_column.targets == objs[:, None]).any(1)
    return np.where(attr_column.is_known & obj_column.is_known, is_match, UNKNOWN)


def measure_tags(
    scoring_pass: ScoringPass, rows: np.ndarray, columns: Sequence[Column], model: TagModel, mask: np.ndarray | None
) -> TagMeasurement:
    """Compare the tags of `rows` with `columns`, whose values start with those of `model.columns`."""
    columns = columns[: len(model.columns)]
    is_labelled = np.any([column.is_known for column in columns], axis=0)
    rows, scores = score_tag_candidates(scoring_pass, rows[is_labelled[rows]])
    tagger = Tagger(scores.scorer, model, mask)
    counter = _TagCounter(model, columns)
    for block in scores.split_rows(rows):
        features = scoring_pass.load_features(block) if model.novelty else {}
        tag_scores = tagger.tag_scores(scores.load_scores(block), scoring_pass.load_column_logits(block), features)
        labels = [column.select_rows(block) for column in columns]
        counter.count_columns(tag_scores, labels)
        counter.count_pairs(tag_scores, labels, scores.scorer)

    vocabulary = scoring_pass.head.vocabulary
    sampling_groups = SamplingGroups.create(scoring_pass.dataset, rows, vocabulary.seen)

    def describe_column(column_counter: ColumnCounter, outcomes: np.ndarray) -> ColumnMetrics:
        return {**column_counter.compute_metrics(), "interval": compute_accuracy_interval(outcomes, sampling_groups)}

    column_outcomes = np.hstack(counter.column_outcomes)
    is_correct = (column_outcomes != 0).all(axis=0)
    column_metrics = map(describe_column, counter.columns, column_outcomes)
    metrics = TagMetrics(
        images=len(rows),
        novel=compute_percentage(counter.novel_count, len(rows)),
        accuracy=compute_percentage(is_correct.sum(), len(rows)),
        interval=compute_accuracy_interval(is_correct.astype(int), sampling_groups),
        shortlist=len(scores.scorer.pairs) if vocabulary.size > OPEN_WORLD_LIMIT else None,
        pair=describe_column(counter.pairs, np.concatenate(counter.pair_outcomes)) if vocabulary.has_pairs else None,
        columns=dict(zip((schema.name for schema in model.columns), column_metrics, strict=True)),
    )
    return TagMeasurement(metrics, counter.columns, rows, column_outcomes)


class _TagCounter:
    """Counts the outcomes of blocks of images: without a target precision, and at each of `TARGET_PRECISIONS`."""

    def __init__(self, model: TagModel, columns: Sequence[Column]) -> None:
        self._selector = TagSelector.from_model(model)
        targets = TARGET_PRECISIONS if model.bounds else {}
        self._target_selectors = {name: TagSelector.from_model(model, target) for name, target in targets.items()}
        self.columns = [
            ColumnCounter(len(schema.values), column.is_multi_label)
            for schema, column in zip(model.columns, columns, strict=True)
        ]
        self.pairs = ColumnCounter(1, is_multi_label=False)
        self.novel_count = 0
        self.column_outcomes = [np.zeros((len(columns), 0), int)]
        """For each block, the results of `ColumnCounter.add_block` as [columns, images]."""
        self.pair_outcomes = [np.zeros(0, int)]

    def count_columns(self, scores: TagScores, labels: Sequence[Column]) -> None:
        probabilities = [column.numpy(force=True) for column in scores.columns]
        novelty = scores.novelty.numpy(force=True)
        tags = self._selector.select_tags(probabilities, novelty)
        target_tags = {
            name: selector.select_tags(probabilities, novelty) for name, selector in self._target_selectors.items()
        }
        outcomes = []
        for index, counter in enumerate(self.columns):
            column_target_tags = {name: masks[index] for name, masks in target_tags.items()}
            outcomes.append(
                counter.add_block(probabilities[index], labels[index].targets, tags[index], column_target_tags)
            )
        self.novel_count += int(self._selector.flag_novel(novelty).sum())
        self.column_outcomes.append(np.stack(outcomes))

    def count_pairs(self, scores: TagScores, labels: Sequence[Column], scorer: PairScorer) -> None:
        """The top pair is counted as a column with one value, whose target is 0 if the pair is correct."""
        top = scores.pairs.max(1)
        probabilities = top.values.numpy(force=True)
        novelty = scores.novelty.numpy(force=True)
        matches = compare_pairs(scorer, top.indices.numpy(force=True), labels)
        targets = np.where(matches == UNKNOWN, UNKNOWN, 1 - matches)
        tags = self._selector.select_pairs(probabilities, novelty)
        target_tags = {
            name: selector.select_pairs(probabilities, novelty)[:, None]
            for name, selector in self._target_selectors.items()
        }
        outcomes = self.pairs.add_block(probabilities[:, None], targets[:, None], tags[:, None], target_tags)
        self.pair_outcomes.append(outcomes)
