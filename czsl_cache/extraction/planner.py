"""Finding the images to decode, and the features that each lacks."""

import math
import os
from collections import defaultdict
from collections.abc import Collection, Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np

from ..cache.manifest import ImageIndex
from ..cache.store import Feature, Store
from ..data.dataset import Dataset


class ForwardPass(NamedTuple):
    """The kinds to compute from one view with the backbone of one request."""

    request_index: int
    view: str
    kinds: tuple[str, ...]


class Job(NamedTuple):
    """Rows of a data set, with distinct contents, that need the same forward passes."""

    rows: np.ndarray
    passes: list[ForwardPass]


def get_world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def find_own_rows(keys: np.ndarray) -> np.ndarray:
    """Return a mask of the content keys that belong to this process's `RANK`."""
    return np.array([int(key[:8] or b"0", 16) for key in keys.tolist()]) % get_world_size() == int(
        os.environ.get("RANK", 0)
    )


def plan_jobs(dataset: Dataset, index: ImageIndex, requests: Sequence[tuple[Store, Collection[Feature]]]) -> list[Job]:
    """Return this rank's jobs. A skipped image is retried if its file exists, even if it lacks no feature."""
    columns = [(number, feature) for number, (_, features) in enumerate(requests) for feature in sorted(set(features))]
    is_missing = np.stack(
        [requests[number][0].find_missing(feature, index.keys) for number, feature in columns], axis=1
    )
    is_skipped = np.array([name in index.skipped for name in dataset.images])
    has_file = np.array([path is not None for path in index.paths])
    rows = np.flatnonzero(np.where(is_skipped, has_file, is_missing.any(1)) & find_own_rows(index.keys))
    row_by_key: dict[bytes | int, int] = {}
    for row in rows[np.argsort(~has_file[rows], kind="stable")].tolist():
        row_by_key.setdefault(index.keys[row] or row, row)
    rows_by_mask = defaultdict(list)
    for row in row_by_key.values():
        rows_by_mask[is_missing[row].tobytes()].append(row)
    jobs = []
    for mask, job_rows in rows_by_mask.items():
        kinds = defaultdict(list)
        for number, feature in compress(columns, mask):
            kinds[number, feature.view].append(feature.kind)
        jobs.append(Job(np.array(job_rows), [ForwardPass(*key, tuple(names)) for key, names in kinds.items()]))
    return jobs


def select_jobs(jobs: Sequence[Job], request_index: int) -> list[Job]:
    """Return the jobs of one request, without the passes of other requests."""
    selected = (Job(job.rows, [p for p in job.passes if p.request_index == request_index]) for job in jobs)
    return [job for job in selected if job.passes]


def compute_feature_bytes(jobs: Sequence[Job], store: Store) -> int:
    """Return the size of the float16 features that `jobs` add to `store`."""
    return sum(2 * len(job.rows) * math.prod(store.shapes[k]) for job in jobs for p in job.passes for k in p.kinds)
