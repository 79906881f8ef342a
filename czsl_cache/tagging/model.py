"""What a run stores to turn its scores into tags. It needs no torch."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from ..artifacts.records import Calibration
from ..artifacts.run import TAG_MODEL_FILE, Run
from ..data.schema import ColumnSchema
from ..errors import DamagedFileError, UserError
from ..storage.arrays import read_arrays, write_arrays
from .precision import UNREACHABLE

_NO_BOUNDS = np.zeros((0, 2))


class NeighbourNovelty(NamedTuple):
    """For a unit feature x, novelty is `scale` × the mean cosine distance of x − `mean` to its nearest `references`."""

    mean: np.ndarray
    references: np.ndarray
    scale: np.ndarray


class SubspaceNovelty(NamedTuple):
    """That of runs in formats 1 and 2. With d = `scale` × (x − `mean`), novelty² is |d|² − |d `components`|²."""

    mean: np.ndarray
    components: np.ndarray
    scale: np.ndarray


NoveltyModel = NeighbourNovelty | SubspaceNovelty


def _read_novelty_model(arrays: dict[str, np.ndarray]) -> NoveltyModel | None:
    if "mean" not in arrays:
        return None
    model_type = NeighbourNovelty if "references" in arrays else SubspaceNovelty
    return model_type(*(arrays[name] for name in model_type._fields))


def get_pair_schemas(columns: Sequence[ColumnSchema]) -> tuple[ColumnSchema, ...]:
    """Return the columns that pair scores alone can tag: the first two, with one value in each cell."""
    return tuple(replace(column, is_multi_label=False) for column in columns[:2])


@dataclass(frozen=True)
class TagModel:
    """Parameters that are fitted on val. Each list has an entry for each column."""

    columns: tuple[ColumnSchema, ...]
    pair_calibration: Calibration
    """Of the pair probabilities that `predict` reports. It weights seen and unseen pairs equally."""
    column_calibration: Calibration
    """Of the pair probabilities that are summed into columns. It weights images equally."""
    seen_count: int
    """The number of seen pairs when the model was fitted. A refitted head has more."""
    weights: np.ndarray
    """[columns, 2]: the coefficients of the two terms of each column's logits."""
    thresholds: list[np.ndarray] = field(default_factory=list)
    """For each value, the probability from which it is a tag even if it is not the most probable."""
    bounds: list[np.ndarray] = field(default_factory=list)
    """The result of `compute_precision_bounds` for each column, and last for the top pair."""
    novelty: NoveltyModel | None = None
    cell_bounds: list[np.ndarray] = field(default_factory=list)
    """Likewise for each column's whole cells, by `compute_cell_confidences`. Only 0.3.0 and later store them."""

    def list_uncalibrated_names(self) -> list[str]:
        """Return the columns whose probabilities no labelled image fitted."""
        return [column.name for column, bounds in zip(self.columns, self.bounds, strict=False) if not len(bounds)]

    def get_cell_bounds(self, index: int) -> np.ndarray:
        """Return the bounds of a column's whole cells, which have no row if the run stores none."""
        if self.cell_bounds:
            return self.cell_bounds[index]
        return self.bounds[index] if self.bounds and not self.columns[index].is_multi_label else _NO_BOUNDS

    @classmethod
    def create_uncalibrated(cls, columns: tuple[ColumnSchema, ...]) -> "TagModel":
        """Return the model of a run without labelled images, in the form in which one is stored."""
        return replace(
            cls.create_unfitted(columns, Calibration()),
            thresholds=[np.full(len(column.values), UNREACHABLE) for column in columns],
            bounds=[_NO_BOUNDS] * (len(columns) + 1),
        )

    @classmethod
    def create_unfitted(cls, columns: tuple[ColumnSchema, ...], calibration: Calibration) -> "TagModel":
        return cls(columns, calibration, calibration, 0, np.tile([1.0, 0.0], (len(columns), 1)))

    @classmethod
    def read(cls, run: Run) -> "TagModel":
        """Return the run's model or, if it stores none, one that only sums the pair probabilities."""
        schemas = [column.schema for column in run.labels.dataset.columns]
        if not run.record.has_tag_model:
            return cls.create_unfitted(get_pair_schemas(schemas), run.record.calibration)
        path = run.directory / TAG_MODEL_FILE
        try:
            arrays = read_arrays(path)
            columns = tuple(replace(schemas[i], is_multi_label=bool(x)) for i, x in enumerate(arrays["is_multi_label"]))
            return cls(
                columns,
                run.record.calibration,
                Calibration(*arrays["calibration"].tolist()),
                int(arrays["seen_count"]),
                arrays["weights"],
                [arrays[f"thresholds{index}"] for index in range(len(columns))],
                [arrays[f"bounds{index}"] for index in range(len(columns) + 1)],
                _read_novelty_model(arrays),
                [arrays[f"cell_bounds{index}"] for index in range(len(columns)) if "cell_bounds0" in arrays],
            )
        except (UserError, KeyError, IndexError) as error:
            raise DamagedFileError(f"{path} is missing or damaged. Restore it, or train the run again.") from error

    def write(self, run: Run) -> None:
        """Store the model in the run's directory, and mark it in the record, which the caller saves."""
        arrays = {
            "is_multi_label": [column.is_multi_label for column in self.columns],
            "calibration": self.column_calibration,
            "seen_count": self.seen_count,
            "weights": self.weights,
            **{f"thresholds{index}": values for index, values in enumerate(self.thresholds)},
            **{f"bounds{index}": values for index, values in enumerate(self.bounds)},
            **{f"cell_bounds{index}": values for index, values in enumerate(self.cell_bounds)},
            **(self.novelty._asdict() if self.novelty else {}),
        }
        write_arrays(run.directory / TAG_MODEL_FILE, arrays)
        run.record.has_tag_model = True
