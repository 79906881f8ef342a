"""The stored outcomes of a run's tags: curves, counts by value, and each image's result. It needs no torch."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ..artifacts.run import TAG_OUTCOMES_FILE, Run
from ..storage.arrays import read_arrays, write_arrays

if TYPE_CHECKING:
    from .measurement import TagMeasurement


class ColumnOutcomes(NamedTuple):
    curve: np.ndarray
    value_counts: np.ndarray
    confusions: np.ndarray | None
    """The result of `ColumnCounter.list_confusions`. A run of format 2 has none."""


class CellOutcomes(NamedTuple):
    """The fields of `TagMeasurement`."""

    rows: np.ndarray
    outcomes: np.ndarray


def save_tag_outcomes(run: Run, measurements: Mapping[str, "TagMeasurement"]) -> None:
    """Store each column's outcomes, by split."""
    arrays: dict[str, np.ndarray] = {}
    for split, measurement in measurements.items():
        arrays[f"{split}/rows"] = measurement.rows
        arrays[f"{split}/outcomes"] = measurement.outcomes.astype(np.int8)
        for index, counter in enumerate(measurement.counters):
            arrays[f"{split}/curve{index}"] = counter.compute_curve()
            arrays[f"{split}/counts{index}"] = counter.value_counts
            arrays[f"{split}/confusions{index}"] = counter.list_confusions()
    write_arrays(run.directory / TAG_OUTCOMES_FILE, arrays)


def _read_split_arrays(run: Run, split: str) -> dict[str, np.ndarray]:
    arrays = read_arrays(run.directory / TAG_OUTCOMES_FILE) if run.record.has_tag_model else {}
    return {name.removeprefix(f"{split}/"): values for name, values in arrays.items() if name.startswith(f"{split}/")}


def load_tag_outcomes(run: Run, split: str) -> list[ColumnOutcomes]:
    """Return the outcomes of each column that the head predicts; none if the run stores no tag model."""
    arrays = _read_split_arrays(run, split)
    count = sum(name.startswith("curve") for name in arrays)
    return [
        ColumnOutcomes(arrays[f"curve{i}"], arrays[f"counts{i}"], arrays.get(f"confusions{i}")) for i in range(count)
    ]


def load_cell_outcomes(run: Run, split: str) -> CellOutcomes | None:
    """Return None if `split` was not scored, or the run is of format 1 or 2."""
    arrays = _read_split_arrays(run, split)
    return CellOutcomes(arrays["rows"], arrays["outcomes"]) if "rows" in arrays else None
