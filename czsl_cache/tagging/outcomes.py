"""The stored precision-coverage curves and per-value counts of a run's tags. It needs no torch."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ..artifacts.run import TAG_OUTCOMES_FILE, Run
from ..storage.arrays import read_arrays, write_arrays
from .metrics import ColumnCounter


class ColumnOutcomes(NamedTuple):
    curve: np.ndarray
    value_counts: np.ndarray


def save_tag_outcomes(run: Run, counters: Mapping[str, Sequence[ColumnCounter]]) -> None:
    """Store each column's outcomes, by split."""
    arrays: dict[str, np.ndarray] = {}
    for split, columns in counters.items():
        for index, counter in enumerate(columns):
            arrays[f"{split}/curve{index}"] = counter.compute_curve()
            arrays[f"{split}/counts{index}"] = counter.value_counts
    write_arrays(run.directory / TAG_OUTCOMES_FILE, arrays)


def load_tag_outcomes(run: Run, split: str) -> list[ColumnOutcomes]:
    """Return the outcomes of each column that the head predicts; none if the run stores no tag model."""
    arrays = read_arrays(run.directory / TAG_OUTCOMES_FILE) if run.record.has_tag_model else {}
    count = sum(name.startswith(f"{split}/curve") for name in arrays)
    return [ColumnOutcomes(arrays[f"{split}/curve{i}"], arrays[f"{split}/counts{i}"]) for i in range(count)]
