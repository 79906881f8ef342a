"""The types of predictions, and their construction from scores."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NotRequired, TypedDict

import numpy as np
import torch

from ..data.schema import ATTR_COLUMN, OBJ_COLUMN, LabelSchema
from ..tagging.selection import TagSelector
from ..tagging.tagger import TagScores
from .candidates import Candidates


class PairPrediction(TypedDict):
    attr: str
    obj: str
    probability: float
    seen: bool
    attr_probability: float
    obj_probability: float
    new_words: NotRequired[list[str]]
    """The pair's words that were not in training, if it has any."""


class AttrPrediction(TypedDict):
    attr: str
    probability: float


class ObjPrediction(TypedDict):
    obj: str
    probability: float


class Tag(TypedDict):
    label: str
    probability: float
    new_word: NotRequired[bool]


class ImagePrediction(TypedDict):
    """Each list starts with its most probable entry. An unreadable image has empty lists and an `error`."""

    image: str
    predictions: list[PairPrediction]
    attrs: list[AttrPrediction]
    objs: list[ObjPrediction]
    columns: dict[str, list[Tag]]
    """The tags of each label column. An empty list is an abstention."""
    novel: bool
    """Whether the image is unlike the training set."""
    novelty: float | None
    """The score behind `novel`, which is true above 1. It is None for an unreadable image."""
    error: NotRequired[str]


def _sum_by_word(pairs: torch.Tensor, word_indices: np.ndarray, word_count: int) -> np.ndarray:
    """Return [images, `word_count`]: each word's probability, the sum over the candidate `pairs` that contain it."""
    sums = pairs.new_zeros(len(pairs), word_count)
    sums.index_add_(1, torch.from_numpy(word_indices).to(pairs.device), pairs)
    return sums.clamp_(max=1).numpy(force=True)


def _list_new_words(prediction: PairPrediction, attr: int, obj: int, known: LabelSchema) -> list[str]:
    """`attr` and `obj` are the indices of the words of `prediction`."""
    new_words = []
    if attr >= len(known.attrs):
        new_words.append(prediction["attr"])
    if obj >= len(known.objs):
        new_words.append(prediction["obj"])
    return new_words


@dataclass(frozen=True)
class ResultBuilder:
    """Converts the scores of `candidates` to results, under the options of one call of `predict`."""

    candidates: Candidates
    seen: np.ndarray
    """A mask over the candidates."""
    selector: TagSelector
    top: int
    min_probability: float
    has_target_precision: bool
    tag_novel: bool

    def create_empty_result(self, image: str) -> ImagePrediction:
        columns: dict[str, list[Tag]] = {column.name: [] for column in self.selector.columns}
        return ImagePrediction(
            image=image, predictions=[], attrs=[], objs=[], columns=columns, novel=False, novelty=None
        )

    def fill_results(self, results: Sequence[ImagePrediction], scores: TagScores) -> None:
        novelty = scores.novelty.numpy(force=True)
        is_novel = self.selector.flag_novel(novelty)
        columns = [x.numpy(force=True) for x in scores.columns]
        for result, flag, score in zip(results, is_novel.tolist(), novelty.tolist(), strict=True):
            result["novel"] = flag
            result["novelty"] = score

        filtering_novelty = None if self.tag_novel else novelty
        self._fill_columns(results, columns, filtering_novelty)
        if self.candidates.has_pairs:
            self._fill_pairs(results, scores.pairs, filtering_novelty)

    def _fill_columns(
        self, results: Sequence[ImagePrediction], columns: list[np.ndarray], novelty: np.ndarray | None
    ) -> None:
        known_counts = [len(column.values) for column in self.selector.columns]
        if self.candidates.has_new_words:
            known_counts[OBJ_COLUMN] = len(self.candidates.known.objs)
            known_counts[ATTR_COLUMN] = len(self.candidates.known.attrs)
        masks = self.selector.select_tags(columns, novelty)
        for column, known_count, probabilities, mask in zip(
            self.selector.columns, known_counts, columns, masks, strict=True
        ):
            rows, values = np.nonzero(mask & (probabilities >= self.min_probability))
            order = np.argsort(-probabilities[rows, values], kind="stable")
            for row, value in zip(rows[order].tolist(), values[order].tolist(), strict=True):
                tag = Tag(label=column.values[value], probability=float(probabilities[row, value]))
                if value >= known_count:
                    tag["new_word"] = True
                results[row]["columns"][column.name].append(tag)

    def _fill_pairs(self, results: Sequence[ImagePrediction], pairs: torch.Tensor, novelty: np.ndarray | None) -> None:
        candidates = self.candidates
        known = self.candidates.known
        attr_indices, obj_indices = candidates.encoding.decode(candidates.pairs)
        attr_table = _sum_by_word(pairs, attr_indices, len(candidates.attrs))
        obj_table = _sum_by_word(pairs, obj_indices, len(candidates.objs))

        # The precision bound covers only the most probable pair.
        count = 1 if self.has_target_precision else self.top
        top_pairs = pairs.topk(min(count, len(candidates.pairs)))
        top_values = top_pairs.values.numpy(force=True)
        top_indices = top_pairs.indices.numpy(force=True)
        is_delivered = self.selector.select_pairs(top_values[:, 0], novelty)

        for row in np.flatnonzero(is_delivered).tolist():
            result = results[row]
            by_attr = attr_table[row]
            by_obj = obj_table[row]
            for probability, index in zip(top_values[row].tolist(), top_indices[row].tolist(), strict=True):
                if probability < self.min_probability:
                    break
                attr = attr_indices[index]
                obj = obj_indices[index]
                prediction = PairPrediction(
                    attr=candidates.attrs[attr],
                    obj=candidates.objs[obj],
                    probability=probability,
                    seen=bool(self.seen[index]),
                    attr_probability=float(by_attr[attr]),
                    obj_probability=float(by_obj[obj]),
                )
                if new_words := _list_new_words(prediction, attr, obj, known):
                    prediction["new_words"] = new_words
                result["predictions"].append(prediction)

            result["attrs"] = [
                AttrPrediction(attr=candidates.attrs[i], probability=float(by_attr[i]))
                for i in np.argsort(-by_attr)[:count]
            ]
            result["objs"] = [
                ObjPrediction(obj=candidates.objs[i], probability=float(by_obj[i])) for i in np.argsort(-by_obj)[:count]
            ]
