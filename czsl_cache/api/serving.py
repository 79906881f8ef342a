"""Loading a finished run for prediction, and exporting it."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from pathlib import Path

from ..artifacts.run import load_finished_runs
from ..directories import Folders
from ..errors import format_parameter
from ..images.files import find_image_paths
from ..inference.candidates import Pairs
from ..inference.export.writer import ExportResult, export_run
from ..inference.prediction_file import PredictionFile
from ..inference.predictions import ImagePrediction
from ..inference.predictor import Predictor
from ..inference.tables import create_prediction_table
from ..runtime.device import retain_freed_memory, select_device
from ..runtime.logging import logger
from .arguments import PathLike, convert_names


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


def predict(
    run: PathLike,
    images: PathLike | Sequence[PathLike],
    *,
    out: PathLike | None = None,
    on_result: Callable[[ImagePrediction], None] | None = None,
    top: int = 3,
    pairs: Pairs | None = None,
    min_probability: float = 0.0,
    bias: float | None = None,
    skip_unreadable: bool = False,
    target_precision: float | None = None,
    tag_novel: bool = False,
    overwrite: bool = False,
    trust_code: bool = False,
    device: str | None = None,
    folders: Folders | None = None,
) -> list[ImagePrediction]:
    """Label image files once, as `czsl predict` does. To keep a run loaded, use `load_run`.

    Args:
        run: The directory of a run. Of several seeds, the first is loaded.
        images: Image files and directories, or .npz files of embeddings.
        out: A CSV file to write.
        on_result: Receives each result as it is computed, instead of the returned list, so that memory is constant.
        top: The maximum length of `predictions`, `attrs` and `objs` in a result.
        pairs: The candidates, as a file or as (attr, obj) names. By default, every attribute with every object.
        min_probability: Less probable pairs and tags are omitted.
        bias: Added to the log-scores of unseen pairs. By default, the value fitted on val.
        skip_unreadable: Give an unreadable image an `error` instead of raising.
        target_precision: Keep only the tags that are correct with at least this frequency, such as 0.9.
        tag_novel: Also tag the images that are unlike the training set.
        overwrite: Replace an `out` that this call cannot reproduce.
        trust_code: Execute code in the run that this user has not trusted before.
        device: A torch device such as `cpu` or `cuda:1`. By default, the fastest available.
        folders: The data, cache and runs directories. By default, `Folders()`.

    Returns:
        The document of `czsl predict --json`, with a result for each image. With `on_result`, an empty list.

    Raises:
        UserError: As for `load_run` and `Predictor.predict`, or `out` has other content.
        RunError: `out` cannot be written.
    """
    paths = find_image_paths(convert_names(images))
    output = PredictionFile(Path(out), load_finished_runs(Path(run))[0], paths, overwrite) if out else None
    predictor = load_run(run, device=device, trust_code=trust_code, folders=folders)
    iterator = predictor.iterate_predictions(
        paths,
        top,
        pairs,
        min_probability,
        bias,
        skip_unreadable,
        target_precision=target_precision,
        tag_novel=tag_novel,
        show_progress=True,
    )
    retain_freed_memory()  # After loading, whose temporary tensors would otherwise stay resident.

    results: list[ImagePrediction] = []
    consumers = [on_result or results.append]
    image_count = 0
    novel_count = 0
    with ExitStack() as stack:
        if output:
            table = create_prediction_table(predictor.column_names)
            consumers.insert(0, stack.enter_context(output.open_writer(table)))
        for result in stack.enter_context(closing(iterator)):
            image_count += 1
            novel_count += int(result["novel"])
            for consume_result in consumers:
                consume_result(result)

    if novel_count and not tag_novel:
        logger.info(
            f"{novel_count:,} of {image_count:,} images are unlike the training set and have no tags. "
            f"Pass {format_parameter('tag_novel', True)} to tag them."
        )
    return results
