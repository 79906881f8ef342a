"""Evaluation of a finished run."""

from pathlib import Path

from ..artifacts.records import SettingValues
from ..directories import Folders
from ..display.evaluations import format_run_evaluation
from ..display.rendering import attach_formatter
from ..inference.evaluation import EvaluationResult, evaluate_runs
from ..metrics.names import SCORED_SPLITS, WORLDS
from ..runtime.device import select_device
from .arguments import TOPK_RANGE, PathLike, convert_path, validate_choice, validate_integer


def evaluate(
    run: PathLike,
    *,
    data: PathLike | None = None,
    split: str | None = None,
    world: str = "closed",
    topk: int | None = None,
    settings: SettingValues | None = None,
    scores: PathLike | None = None,
    overwrite: bool = False,
    trust_code: bool = False,
    device: str | None = None,
    folders: Folders | None = None,
) -> EvaluationResult:
    """Compute the metrics of a finished run from the cache.

    Args:
        run: The directory of a run, or of several seeds.
        data: Another labelled data set to score, whose features are cached. Its columns and words are matched by
            name, and the images of the run's train and val splits are omitted.
        split: `val` or `test`. By default, `test` or, with `data`, all its images.
        world: `closed` or `open`.
        topk: Count an image as correct if its pair is among this many highest scores, from 1 to 100. By default,
            as in training.
        settings: Scoring settings that override the run's. The run is not modified.
        scores: A .npz file to export the scores to, for `czsl score`. It requires a single seed.
        overwrite: Replace a `scores` file that this call cannot reproduce.
        trust_code: Execute code in the run that this user has not trusted before.
        device: A torch device such as `cpu` or `cuda:1`. By default, the fastest available.
        folders: The data, cache and runs directories. By default, `Folders()`.

    Returns:
        The document of `czsl eval --json`: `seen`, `unseen`, `hm`, `auc`, `attr` and `obj` in percent, and under
        `fitted` the accuracies at the bias that prediction uses. Except on a benchmark's own splits, `tags` has the
        accuracy and the coverage of each column. `data` counts the omitted images and the words that the run lacks.
        With several seeds, means, and `sd`.

    Raises:
        UserError: An argument is invalid, a setting affects training, the run is unfinished or untrusted, its
            features are not cached, or `data` has no new image or no label of the run.
        RunError: `scores` cannot be written.
    """
    split = None if split is None else validate_choice("split", split, SCORED_SPLITS)
    world = validate_choice("world", world, WORLDS)
    topk = None if topk is None else validate_integer("topk", topk, *TOPK_RANGE)
    result = evaluate_runs(
        Path(run),
        folders or Folders(),
        select_device(device),
        data=None if data is None else str(data),
        split=split,
        world=world,
        topk=topk,
        settings=dict(settings or {}),
        scores=convert_path(scores),
        overwrite=overwrite,
        trust_code=trust_code,
    )
    return attach_formatter(result, format_run_evaluation)
