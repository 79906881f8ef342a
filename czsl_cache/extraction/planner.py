"""Finding the images to decode, and the features that each lacks."""

import math
import os
from collections import defaultdict
from collections.abc import Collection, Sequence
from functools import partial, reduce
from itertools import compress
from typing import NamedTuple

import numpy as np

from ..cache.indexing import ImageIndex
from ..cache.shards import Shard, collect_keys
from ..cache.store import Feature, Store
from ..data.dataset import Dataset
from ..errors import UserError
from ..images.decoding import contains_keys


class ForwardPass(NamedTuple):
    """The kinds to compute from one view with the backbone of one request."""

    request_index: int
    view: str
    kinds: tuple[str, ...]


class Job(NamedTuple):
    """Rows that need the same work."""

    rows: np.ndarray
    passes: list[ForwardPass]
    needs_signature: bool


class Inventory:
    """Which of the requested features the cache has for each content key.

    `signature_shards` is None if signatures are not needed.
    """

    def __init__(
        self, requests: Sequence[tuple[Store, Collection[Feature]]], signature_shards: list[Shard] | None
    ) -> None:
        self._columns: list[tuple[int, Feature]] = []
        self._feature_keys: list[np.ndarray] = []
        for request_index, (store, features) in enumerate(requests):
            for feature in sorted(set(features)):
                self._columns.append((request_index, feature))
                self._feature_keys.append(collect_keys(store.open_shards(feature)))
        self._signature_keys = None if signature_shards is None else collect_keys(signature_shards)
        self._claimed_keys: set[bytes] = set()

        intersect_keys = partial(np.intersect1d, assume_unique=True)
        self.encoded_keys: np.ndarray = reduce(intersect_keys, self._feature_keys)
        """The sorted keys that had every feature at the start."""
        self.complete_keys = self.encoded_keys
        """Those that also had their signature, if it is needed."""
        if self._signature_keys is not None:
            self.complete_keys = intersect_keys(self.encoded_keys, self._signature_keys)

    def group_rows(self, rows: Sequence[int], keys: np.ndarray) -> list[Job]:
        """Return a job for each combination of missing arrays. `keys[row]` is empty if the content is unknown."""
        row_keys = keys[list(rows)]
        is_missing = [~contains_keys(stored_keys, row_keys) for stored_keys in self._feature_keys]
        if self._signature_keys is None:
            is_missing.append(np.zeros(len(rows), bool))
        else:
            is_missing.append(~contains_keys(self._signature_keys, row_keys))
        rows_by_mask = defaultdict(list)
        for row, mask in zip(rows, np.stack(is_missing, axis=1), strict=True):
            rows_by_mask[mask.tobytes()].append(row)
        return [self._create_job(job_rows, mask) for mask, job_rows in rows_by_mask.items()]

    def _create_job(self, rows: list[int], missing_mask: bytes) -> Job:
        kinds = defaultdict(list)
        for request_index, feature in compress(self._columns, missing_mask):
            kinds[request_index, feature.view].append(feature.kind)
        passes = [ForwardPass(request_index, view, tuple(names)) for (request_index, view), names in kinds.items()]
        return Job(np.array(rows), passes, needs_signature=bool(missing_mask[-1]))

    def claim_rows(self, rows: Sequence[int], keys: np.ndarray) -> list[Job]:
        """Return the jobs of the `rows` whose key no earlier row has claimed, so that copies are encoded once."""
        claimed_rows = []
        for row in rows:
            if keys[row] not in self._claimed_keys:
                self._claimed_keys.add(keys[row])
                claimed_rows.append(row)
        return self.group_rows(claimed_rows, keys)


class Rank(NamedTuple):
    """One of several processes that share an extraction."""

    number: int = 0
    world_size: int = 1

    @classmethod
    def read_environment(cls) -> "Rank":
        """Return the launcher's `RANK` and `WORLD_SIZE`. Raise `UserError` if they would leave images to no process."""
        rank = os.environ.get("RANK", "0")
        world_size = os.environ.get("WORLD_SIZE", "1")
        if not (rank.isdecimal() and world_size.isdecimal() and int(rank) < int(world_size)):
            raise UserError(
                "RANK must be an integer from 0 to WORLD_SIZE - 1, "
                f"but RANK is '{rank}' and WORLD_SIZE is '{world_size}'."
            )
        return cls(int(rank), int(world_size))

    def find_own_rows(self, dataset: Dataset) -> np.ndarray:
        """Return a mask of this rank's rows.

        The ranks take the distinct image names in turn. That needs no file to be read, and does not depend on what
        another rank has already stored.
        """
        name_indices: dict[str, int] = {}
        indices = np.array([name_indices.setdefault(name, len(name_indices)) for name in dataset.images.tolist()])
        return indices % self.world_size == self.number


SINGLE_PROCESS = Rank()


def plan_jobs(dataset: Dataset, index: ImageIndex, inventory: Inventory, is_own: np.ndarray) -> list[Job]:
    """Return the jobs of the rows in the mask `is_own` that have a file. A skipped image is retried.

    An unhashed file is planned as if it lacked everything.
    """
    keys = index.get_current_keys()
    is_skipped = np.array([name in index.skipped for name in dataset.images])
    is_incomplete = ~contains_keys(inventory.complete_keys, keys)
    rows_by_content: dict[bytes | str, int] = {}
    for row in np.flatnonzero(is_own & (is_incomplete | is_skipped)).tolist():
        if index.paths[row]:
            rows_by_content.setdefault(keys[row] or dataset.images[row], row)
    return inventory.group_rows(list(rows_by_content.values()), keys)


def count_rows(jobs: Sequence[Job], request_index: int) -> int:
    """Return the number of rows that `jobs` encode for one request."""
    return sum(len(job.rows) for job in jobs if any(p.request_index == request_index for p in job.passes))


def compute_feature_bytes(jobs: Sequence[Job], request_index: int, store: Store) -> int:
    """Return the size of the float16 features that `jobs` add to one request's `store`."""
    value_count = 0
    for job in jobs:
        kinds = [kind for p in job.passes if p.request_index == request_index for kind in p.kinds]
        value_count += len(job.rows) * sum(math.prod(store.spec.shapes[kind]) for kind in kinds)
    return 2 * value_count
