"""Loading a finished run for prediction, and exporting it."""

from pathlib import Path

from ..artifacts.run import load_finished_runs
from ..directories import Folders
from ..inference.export.writer import ExportResult, export_run
from ..inference.predictor import Predictor
from ..runtime.device import select_device
from .arguments import PathLike


def load_run(
    run: PathLike, *, device: str | None = None, trust_code: bool = False, folders: Folders | None = None
) -> Predictor:
    """Load a finished run for prediction.

    Args:
        run: The directory of a run. Of several seeds, the first is loaded.
        device: A torch device such as `cpu` or `cuda:1`. By default, the fastest available.
        trust_code: Execute code in the run that this user has not trusted before.
        folders: Its cache is read only to check that the backbone reproduces a run's imported embeddings.

    Returns:
        A `Predictor`, whose method `predict` labels images. Threads may share it, and it can be pickled.

    Raises:
        UserError: `run` is not a finished run, or it contains untrusted code.
    """
    return Predictor(load_finished_runs(Path(run))[0], select_device(device), (folders or Folders()).cache, trust_code)


def export(
    run: PathLike,
    out: PathLike,
    *,
    target_precision: float | None = None,
    overwrite: bool = False,
    folders: Folders | None = None,
) -> ExportResult:
    """Write a `best` run as one ONNX model that runs without torch.

    Args:
        run: The directory of a run. Of several seeds, the first is exported.
        out: The directory for `model.onnx`, `model.json` (preprocessing, labels and thresholds) and `predict.py`.
        target_precision: Store the thresholds that keep only tags that are correct with at least this frequency.
        overwrite: Replace files in `out` that were edited, or that are not an export of this run.
        folders: Its cache is read only to check that the backbone reproduces a run's imported embeddings.

    Returns:
        The `directory`, the names of its `files`, the model's size in `bytes`, and the `max_probability_error`
        between ONNX Runtime and torch on synthetic images.

    Raises:
        UserError: `run` is not a finished `best` run, the extra `onnx` is not installed, the backbone cannot be
            exported, or a file in `out` would be lost.
        RunError: The exported model's probabilities differ from torch's.
    """
    cache_directory = (folders or Folders()).cache
    return export_run(load_finished_runs(Path(run))[0], Path(out), cache_directory, target_precision, overwrite)
