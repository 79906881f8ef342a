"""Reading and writing the files of a run's directory. It needs no torch."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..data.builtin import DIRECTORY_NAMES
from ..data.columns import Column
from ..data.dataset import Dataset
from ..data.schema import EMPTY_ATTRIBUTE, PairEncoding
from ..errors import DamagedFileError, UserError, format_items, format_parameter
from ..metrics.outcomes import Outcomes
from ..storage.arrays import read_arrays, write_arrays
from ..storage.documents import compute_short_digest, read_json, write_json
from .records import Calibration, DatasetRecord, RunRecord, SettingValues, TrainResult

FORMAT = 3
RECORD_FILE = "run.json"
LABELS_FILE = "labels.npz"
OUTCOMES_FILE = "outcomes.npz"
WEIGHTS_FILE = "weights.safetensors"
REFIT_FILE = "refit.safetensors"
CHECKPOINT_FILE = "checkpoint.safetensors"
RECIPE_FILE = "recipe.toml"
HEAD_FILE = "head.py"
FEASIBILITY_FILE = "feasibility.csv"
TAG_MODEL_FILE = "tags.npz"
TAG_OUTCOMES_FILE = "tag-outcomes.npz"
TENSORBOARD_DIRECTORY = "tensorboard"
SWEEP_FORMAT = 1
SWEEP_FILE = "sweep.json"


class RunLabels(NamedTuple):
    dataset: Dataset
    """As it was trained on."""
    keys: np.ndarray
    """Its images' content keys."""


@dataclass
class Run:
    directory: Path
    record: RunRecord

    @classmethod
    def read(cls, directory: Path) -> "Run":
        document = read_json(directory / RECORD_FILE, FORMAT)
        try:
            document["calibration"] = Calibration(**document.get("calibration", {}))
            record = RunRecord(**{f.name: document[f.name] for f in fields(RunRecord) if f.name in document})
            return cls(directory, record)
        except TypeError as error:
            raise DamagedFileError(f"{directory / RECORD_FILE} is damaged ({error}). Restore or remove it.") from error

    def save(self) -> None:
        document = {name: value for name, value in vars(self.record).items() if value is not None}
        document["calibration"] = self.record.calibration._asdict()
        write_json(self.directory / RECORD_FILE, {"format": FORMAT} | document)

    @property
    def is_finished(self) -> bool:
        return self.record.result is not None

    @property
    def is_refitted(self) -> bool:
        return (self.directory / REFIT_FILE).exists()

    @property
    def settings(self) -> SettingValues:
        """Every setting that is known."""
        return self.record.settings | self.record.omitted_settings

    @property
    def has_pairs(self) -> bool:
        return self.record.data["attrs"] != [EMPTY_ATTRIBUTE]

    @property
    def has_labels(self) -> bool:
        """False for a finished run on a data set without any label, which has no metrics."""
        return "tags" not in self.result or self.result["tags"]["val"] is not None

    @property
    def topk(self) -> int:
        return int(self.record.settings.get("metric_topk", 1))

    @property
    def backbone_name(self) -> str:
        """The backbone on which training started."""
        return self.record.base_backbone or self.record.cache["name"]

    @property
    def recipe_digests(self) -> tuple[tuple[str, str], ...]:
        """The definition without the seed, which the seeds of one recipe share."""
        return tuple(sorted(item for item in self.record.definition.items() if item[0] != "seed"))

    @property
    def id(self) -> str:
        """A digest of the inputs that determine the result. It is the same wherever and whenever they are trained."""
        return compute_short_digest(self.record.definition, 32)

    @property
    def result(self) -> TrainResult:
        assert self.record.result is not None
        return {"run": str(self.directory), **self.record.result}

    def save_labels(self, dataset: Dataset, keys: np.ndarray) -> None:
        """Store a copy of the labels, so that later edits to the data set do not affect the run."""
        arrays = {
            "images": _encode_json(dataset.images.tolist()),
            "keys": keys,
            "pair": dataset.pair,
            "split": dataset.split,
            "published": np.array(dataset.published),
            "columns": _encode_json([vars(column.schema) for column in dataset.columns]),
        }
        arrays |= {f"targets{index}": column.targets for index, column in enumerate(dataset.columns)}
        arrays |= {f"listed{split}": pairs for split, pairs in dataset.listed.items()}
        if dataset.is_chosen is not None:
            arrays["chosen"] = dataset.is_chosen
        if dataset.groups is not None:
            arrays["groups"] = _encode_json({"column": dataset.group_column, "values": dataset.groups.tolist()})
        write_arrays(self.directory / LABELS_FILE, arrays)

    @cached_property
    def labels(self) -> RunLabels:
        data = self.record.data
        arrays = _migrate_labels(read_arrays(self.directory / LABELS_FILE), data)
        schemas = _decode_json(arrays["columns"])
        groups = _decode_json(arrays["groups"]) if "groups" in arrays else None
        dataset = Dataset(
            name=data["name"],
            source=data["source"],
            roots=tuple(map(Path, data["roots"])),
            images=np.array(_decode_json(arrays["images"]), object),
            columns=tuple(Column(**schema, targets=arrays[f"targets{index}"]) for index, schema in enumerate(schemas)),
            split=arrays["split"],
            listed={int(name[-1]): pairs for name, pairs in arrays.items() if name.startswith("listed")},
            groups=np.array(groups["values"], object) if groups else None,
            group_column=groups["column"] if groups else None,
            published=bool(arrays["published"]),
            split_origin=data.get("split_policy"),
            has_pairs=self.has_pairs,
            is_chosen=arrays.get("chosen"),
        )
        return RunLabels(dataset, arrays["keys"])

    def save_outcomes(self, outcomes: Mapping[tuple[str, str], Outcomes]) -> None:
        """Store the outcomes of each (split, world)."""
        arrays: dict[str, np.ndarray] = {}
        for (split, world), outcome in outcomes.items():
            arrays |= {f"{split}/{world}/{name}": values for name, values in vars(outcome).items()}
        write_arrays(self.directory / OUTCOMES_FILE, arrays)

    def load_outcomes(self, split: str, world: str) -> Outcomes:
        """Return the stored outcomes in the run's score form. Raise `UserError` if they were not scored."""
        prefix = f"{split}/{world}/"
        arrays = read_arrays(self.directory / OUTCOMES_FILE)
        arrays = {name.removeprefix(prefix): values for name, values in arrays.items() if name.startswith(prefix)}
        if not arrays:
            raise UserError(
                f"{self.directory} was not scored on {split} in the {world} world. "
                f"Choose another {format_parameter('split')} or {format_parameter('world')}."
            )
        return Outcomes(**arrays).to_score_form(self.record.score_form)


def _encode_json(document: object) -> np.ndarray:
    return np.frombuffer(json.dumps(document).encode(), np.uint8)


def _decode_json(array: np.ndarray) -> Any:
    return json.loads(array.tobytes())


def _migrate_labels(arrays: dict[str, np.ndarray], data: DatasetRecord) -> dict[str, np.ndarray]:
    """Add the arrays that a run of format 1 lacks."""
    if "published" not in arrays:  # Only the field's layout lists pairs.
        arrays["published"] = np.array("listed0" in arrays and data["name"] in DIRECTORY_NAMES)
    if "columns" not in arrays:
        attrs, objs = PairEncoding(len(data["objs"])).decode(arrays["pair"])
        columns = [Column.from_indices("obj", data["objs"], objs), Column.from_indices("attr", data["attrs"], attrs)]
        arrays["columns"] = _encode_json([vars(column.schema) for column in columns])
        arrays |= {f"targets{index}": column.targets for index, column in enumerate(columns)}
    return arrays


def find_runs(directories: Iterable[Path]) -> list[Run]:
    """Return every run in or under `directories`."""
    return [Run.read(path.parent) for directory in directories for path in sorted(directory.rglob(RECORD_FILE))]


def find_seed_runs(directory: Path) -> list[Run]:
    return [Run.read(path.parent) for path in sorted(directory.glob(f"seed-*/{RECORD_FILE}"))]


def load_finished_runs(directory: Path) -> list[Run]:
    """Return the run in `directory`, or the runs of its seeds. Raise `UserError` unless all are finished."""
    runs = [Run.read(directory)] if (directory / RECORD_FILE).exists() else find_seed_runs(directory)
    if not runs:
        nested = [str(run.directory) for run in find_runs([directory])]
        raise UserError(f"{directory} is not a run." + (f" It contains:{format_items(nested)}" if nested else ""))
    if unfinished := next((run for run in runs if not run.is_finished), None):
        raise UserError(
            f"{unfinished.directory} did not finish. Train it again with {format_parameter('resume', True)}."
        )
    if len({run.recipe_digests for run in runs}) > 1:
        names = format_items([str(run.directory) for run in runs])
        raise UserError(f"{directory} contains seeds of different recipes. Name one:{names}")
    return runs


def list_kept_directories(directory: Path) -> list[Path]:
    """Return the directories of the points of a sweep with `keep = "all"`, in order; none for another directory."""
    if not (directory / SWEEP_FILE).exists():
        return []
    results = read_json(directory / SWEEP_FILE, SWEEP_FORMAT).get("runs", [])
    return list(dict.fromkeys(directory / Path(result["run"]).name for result in results))


def load_stored_labels(directory: Path) -> Dataset:
    """Return the labels and the split that the runs in or under `directory` share, finished or not."""
    runs = [run for run in find_runs([directory]) if (run.directory / LABELS_FILE).exists()]
    if not runs:
        raise UserError(f"{directory} holds neither a run nor a data set's labels.")
    if len({run.record.definition["labels"] for run in runs}) > 1:
        names = format_items([str(run.directory) for run in runs])
        raise UserError(f"The runs in {directory} have different labels or splits. Name one:{names}")
    return runs[0].labels.dataset


def get_recorded_head_name(name: str) -> str:
    """Return a head's name in a run's record, where a user's file has the name of the run's copy."""
    return f"{HEAD_FILE}:{name.rpartition(':')[2]}" if ":" in name else name.lower()
