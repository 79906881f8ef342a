"""The types of the records of runs and sweeps. The field names are stored keys."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, NotRequired, TypedDict, cast

from ..cache.store import StoreDescription
from ..data.dataset import SplitOrigin
from ..metrics.protocol import Metrics, compute_mean_and_sd

if TYPE_CHECKING:
    from ..tagging.metrics import TagMetrics

SettingValues = dict[str, Any]
"""A head's settings by name, as JSON or TOML values."""
WorldMetrics = dict[str, Metrics]
"""One split's metrics under `closed` and, if it was scored, `open`."""


class EpochRecord(TypedDict):
    epoch: int
    loss: float
    terms: NotRequired[dict[str, float]]
    """The named terms whose sum is `loss`, if the head returns any."""
    val: Metrics
    """In the closed world. If it has `tags`, the mean score of the label columns, that selects the epoch."""
    seconds: float
    tolerance: NotRequired[float]
    """The largest standard error of an accuracy on a small val, within which the latest epoch is selected."""


class DatasetRecord(TypedDict):
    name: str
    source: str
    roots: list[str]
    attrs: list[str]
    objs: list[str]
    split_policy: NotRequired[SplitOrigin]
    """It is absent if an earlier release made the split, which the labels alone then may not give."""


class FeasibilityResult(TypedDict):
    threshold: float | None
    """The open world omits the unseen pairs whose feasibility is below it. It is None if all pairs are seen."""
    kept: float
    """The percentage of the unseen pairs that remain."""


class Measurements(TypedDict):
    """The part of a result that is averaged over seeds."""

    epoch: float
    seconds: float
    val: WorldMetrics
    test: WorldMetrics | None
    tags: NotRequired[dict[str, "TagMetrics | None"]]
    """What prediction delivers on `val` and `test`. A benchmark's result omits it."""
    feasibility: NotRequired[FeasibilityResult]


class TrainResult(Measurements):
    """The result of one run or, with `sd` and `runs`, the mean over several seeds."""

    run: NotRequired[str]
    """The run's directory. It is not stored, because a run may be moved."""
    head: str
    data: str
    backbone: str
    seed: int | list[int]
    score: str
    topk: NotRequired[int]
    """An image is correct if its pair is among this many highest scores. It is omitted if 1."""
    split_policy: NotRequired[SplitOrigin]
    leaked_images: NotRequired[dict[str, int]]
    """By relation, the number of val and test images that the metrics omit."""
    sd: NotRequired[Measurements]
    runs: NotRequired[list["TrainResult"]]


class TrialRecord(TypedDict):
    trial: int
    state: str
    value: float | None
    settings: SettingValues
    seconds: float | None
    error: str | None
    values: NotRequired[list[float]]
    """The objective for each seed and fold."""
    training_seconds: NotRequired[float]


class KeptRun(TrainResult):
    trial: int
    settings: SettingValues
    """The trial's point of the grid."""


class SweepResult(TypedDict):
    """The document of `sweep.json`, without its format version."""

    sweep: str
    study: str
    head: str
    objective: str
    recipe: str
    baseline: float | None
    best: TrialRecord
    winner: TrainResult
    runs: NotRequired[list[KeptRun]]
    """With `keep = "all"`, each complete trial's run."""
    trials: list[TrialRecord]


class Calibration(NamedTuple):
    """Probabilities are softmax((score + `bias` if unseen) / `temperature`)."""

    bias: float = 0.0
    temperature: float = 1.0


@dataclass
class RunRecord:
    head: str
    seed: int
    settings: SettingValues
    definition: dict[str, str]
    """The digest of each input that determines the result: head, settings, labels, cache and seed."""
    data: DatasetRecord
    cache: StoreDescription
    started: str
    versions: dict[str, str]
    epochs: list[EpochRecord] = field(default_factory=list)
    score_form: str = "logit"
    calibration: Calibration = field(default_factory=Calibration)
    has_tag_model: bool = False
    """Whether the run stores the calibration and the thresholds of its tags."""
    reproducible: bool = False
    """Whether the backbone was shown to reproduce the imported embeddings that the run was trained on."""
    device: str = ""
    precision: str = ""
    heads_digest: str = ""
    """Identifies the source of the built-in heads when the run started."""
    name: str | None = None
    """What tables and figures call the run."""
    given_settings: list[str] | None = None
    """The names of the settings that the user chose, if they are known. The others are defaults."""
    omitted_settings: SettingValues = field(default_factory=dict)
    """The optional settings at their defaults, which `settings` and the digests omit."""
    base_backbone: str | None = None
    """The name of the backbone that the run fine-tuned. `cache` describes the result."""
    result: TrainResult | None = None


def combine_seeds(results: Sequence[TrainResult], directory: str) -> TrainResult:
    """Return the mean of single-seed `results`, with their standard deviations under `sd`."""
    keys = [key for key in Measurements.__annotations__ if all(key in result for result in results)]
    mean, sd = compute_mean_and_sd([{key: value for key, value in result.items() if key in keys} for result in results])
    seeds = [result["seed"] for result in results]
    shared = {key: value for key, value in results[0].items() if key not in Measurements.__annotations__}
    return cast(TrainResult, {**shared, "run": directory, "seed": seeds, **mean, "sd": sd, "runs": list(results)})


def ensure_seed_summary(result: TrainResult) -> TrainResult:
    """Return `result` with `sd` and `runs`, even if it has one seed."""
    return result if "runs" in result else combine_seeds([result], result["run"])
