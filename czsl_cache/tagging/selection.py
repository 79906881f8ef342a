"""Selecting the tags that prediction delivers, from calibrated probabilities. It needs no torch."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..artifacts.run import Run
from ..data.schema import ColumnSchema
from ..errors import UserError, format_parameter
from .model import TagModel
from .precision import UNREACHABLE, find_threshold


@dataclass(frozen=True)
class TagSelector:
    """A value is a tag if it is its column's most probable or reaches its entry in `thresholds`, provided that it
    reaches the column's entry in `min_probabilities` and that the image is not novel. All thresholds are finite.
    """

    columns: tuple[ColumnSchema, ...]
    thresholds: list[np.ndarray]
    """[values] for each column. In a single-label column they are `UNREACHABLE`."""
    min_probabilities: np.ndarray
    """[columns]: 0 without a target precision, and `UNREACHABLE` where val does not support it."""
    min_pair_probability: float
    """Likewise for the most probable pair."""
    novelty_threshold: float = 1.0

    @classmethod
    def create(cls, run: Run, target_precision: float | None = None) -> "TagSelector":
        """Raise `UserError` if `target_precision` is not between 0 and 1, or if the run stores no thresholds."""
        return cls.from_model(TagModel.read(run), target_precision)

    @classmethod
    def from_model(cls, model: TagModel, target_precision: float | None = None) -> "TagSelector":
        if target_precision is None:
            column_minima = [0.0] * len(model.columns)
            pair_minimum = 0.0
        else:
            option = format_parameter("target_precision")
            if not 0 < target_precision < 1:
                raise UserError(f"{option} must be above 0 and below 1, such as 0.9; got {target_precision}.")
            if not model.bounds:
                raise UserError(f"{option} needs thresholds that this run does not store. Train it again.")
            *column_minima, pair_minimum = [find_threshold(bounds, target_precision) for bounds in model.bounds]
        thresholds = model.thresholds or [np.full(len(column.values), UNREACHABLE) for column in model.columns]
        return cls(model.columns, thresholds, np.array(column_minima), pair_minimum)

    def flag_novel(self, novelty: np.ndarray) -> np.ndarray:
        """Return a mask of the images that are unlike the training set."""
        return novelty > self.novelty_threshold

    def select_tags(self, columns: Sequence[np.ndarray], novelty: np.ndarray | None = None) -> list[np.ndarray]:
        """Return a mask [images, values] of each column's tags. Without `novelty`, novel images are tagged too."""
        masks = []
        for index, probabilities in enumerate(columns):
            mask = self.select_column_tags(index, probabilities)
            if novelty is not None:
                mask &= ~self.flag_novel(novelty)[:, None]
            masks.append(mask)
        return masks

    def select_column_tags(self, index: int, probabilities: np.ndarray) -> np.ndarray:
        """Return the mask [images, values] of the tags of the column `index`, whether or not an image is novel."""
        mask = probabilities >= self.thresholds[index]
        mask[np.arange(len(mask)), probabilities.argmax(1)] = True
        return np.asarray(mask & (probabilities >= self.min_probabilities[index]))

    def select_pairs(self, top_probabilities: np.ndarray, novelty: np.ndarray | None = None) -> np.ndarray:
        """Return a mask of the images whose most probable pair, of probability `top_probabilities`, is delivered."""
        mask = top_probabilities >= self.min_pair_probability
        return mask if novelty is None else mask & ~self.flag_novel(novelty)


def compute_cell_confidences(probabilities: np.ndarray, tags: np.ndarray, is_multi_label: bool) -> np.ndarray:
    """Return the probability that the mask `tags` [images, values] is each image's whole cell.

    In a multi-label column it is that of the most doubtful value, whether tagged or not. A product over the values
    would count one doubt twice where they exclude each other.
    """
    if is_multi_label:
        return np.asarray(np.where(tags, probabilities, 1 - probabilities).min(1))
    return np.asarray(probabilities.max(1))
