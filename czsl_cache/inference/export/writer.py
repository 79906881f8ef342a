"""Writing a run as an ONNX model, with its description and an example script."""

import importlib.util
import inspect
import json
import logging
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypedDict

import numpy as np
import torch
from PIL import Image

from ...artifacts.run import Run
from ...backbones.transforms import Preprocess
from ...data.schema import OPEN_WORLD_LIMIT
from ...errors import RunError, UserError
from ...heads.registry import get_builtin_heads
from ...images.views import MAX_PATCHES, TARGET_PATCHES
from ...runtime.logging import logger
from ...storage.atomic import format_size, require_space
from ...storage.outputs import OutputFile, replace_outputs
from ...tagging.precision import UNREACHABLE
from ...tagging.selection import TagSelector
from ...tagging.tagger import Tagger
from ..session import InferenceSession, list_views
from .graph import TagGraph

FORMAT = 1
MODEL_FILE = "model.onnx"
DESCRIPTION_FILE = "model.json"
SCRIPT_FILE = "predict.py"
OPSET = 20
MAX_MODEL_BYTES = 2_000_000_000
"""Protocol Buffers limit a file to 2 GiB."""
MAX_PROBABILITY_ERROR = 0.02
"""Between ONNX Runtime and `predict` in float32. The latter rounds its features to float16, as the cache does."""
_INDEX_BYTES_PER_PAIR = 28
"""Two word indices, the prior and two biases."""
_SAMPLE_SIZES = ((320, 240), (90, 400))


class ExportResult(TypedDict):
    directory: str
    files: list[str]
    bytes: int
    max_probability_error: float
    """Between ONNX Runtime and torch, on synthetic images."""


def export_run(
    run: Run, output_directory: Path, cache_directory: Path, target_precision: float | None, overwrite: bool
) -> ExportResult:
    """Write the three files of an export. None is replaced unless the model is verified."""
    exportable_heads = [name for name, head in get_builtin_heads().items() if head.get_spec().exportable]
    if run.record.head not in exportable_heads:
        names = " or ".join(f"`{name}`" for name in exportable_heads)
        raise UserError(f"Only a run of the head {names} can be exported; {run.directory} has `{run.record.head}`.")
    if missing := [name for name in ("onnx", "onnxscript", "onnxruntime") if not importlib.util.find_spec(name)]:
        raise UserError(f"Export needs {', '.join(missing)}: pip install 'czsl-cache[onnx]'")
    outputs = [
        OutputFile(output_directory / name, "an exported run", [run.id], overwrite)
        for name in (MODEL_FILE, SCRIPT_FILE, DESCRIPTION_FILE)
    ]
    for output in outputs:
        output.check()
    selector = TagSelector.create(run, target_precision)
    session = InferenceSession(run, torch.device("cpu"), cache_directory, precision="float32")
    description = _describe_model(session, selector, target_precision)
    pair_byte_count = _compute_pair_bytes(session)
    _check_size(session, pair_byte_count, pair_byte_count)  # Before every pair's prompt is encoded.
    tagger = session.get_tagger(None, None)
    assert isinstance(tagger, Tagger)
    graph = TagGraph(session.backbone, session.inputs, tagger).eval()
    byte_count = pair_byte_count + sum(4 * array.size for array in session.tag_model.novelty or ())
    byte_count += sum(tensor.nbytes for tensor in graph.state_dict().values())
    _check_size(session, byte_count, pair_byte_count)
    require_space(output_directory, byte_count)
    logger.info(f"Exporting {session.backbone.name} with the head of {run.directory}")
    with replace_outputs(outputs) as (model_path, script_path, description_path):
        _write_onnx(graph, session, description, model_path)
        error = _verify_onnx(session, tagger, description, model_path)
        script_path.write_bytes(_compose_script().encode())
        description_path.write_bytes(json.dumps(description, indent=1).encode())
    return ExportResult(
        directory=str(output_directory),
        files=[MODEL_FILE, DESCRIPTION_FILE, SCRIPT_FILE],
        bytes=(output_directory / MODEL_FILE).stat().st_size,
        max_probability_error=error,
    )


@torch.no_grad()
def _compute_pair_bytes(session: InferenceSession) -> int:
    """Return the size of the model's constants that have a row for each pair, chiefly the text features."""
    head = session.head
    if head.vocabulary.size <= OPEN_WORLD_LIMIT:
        session.model.load_pair_features()
    features = head.get_pair_features(head.vocabulary.seen[:1])
    return head.vocabulary.size * (_INDEX_BYTES_PER_PAIR + (0 if features is None else features.float().nbytes))


def _check_size(session: InferenceSession, byte_count: int, pair_byte_count: int) -> None:
    if byte_count > MAX_MODEL_BYTES:
        raise UserError(
            f"The model needs at least {format_size(byte_count)}, over the 2 GB of one ONNX file. Of that, "
            f"{format_size(pair_byte_count)} is for its {session.head.vocabulary.size:,} pairs. Train with a smaller "
            f"backbone than {session.backbone.name}, or without their text features: `zero_shot` = 0."
        )


def _compose_script() -> str:
    """Return the example, with the source of the modules that it imports from this package in their place."""

    def read_module(match: re.Match[str]) -> str:
        return inspect.getsource(importlib.import_module(match[1])).strip() + "\n"

    source = Path(__file__).with_name("example.py").read_text("utf-8")
    return re.sub(r"^from (czsl_cache\.[\w.]+) import .*$", read_module, source, flags=re.MULTILINE)


def _describe_model(session: InferenceSession, selector: TagSelector, target_precision: float | None) -> dict[str, Any]:
    columns = zip(selector.columns, selector.thresholds, selector.min_probabilities.tolist(), strict=True)
    return {
        "format": FORMAT,
        "backbone": session.backbone.name,
        "inputs": list_views(session.inputs),
        "outputs": ["pairs", *(f"column{index}" for index in range(len(selector.columns))), "novelty"],
        "preprocessing": describe_preprocessing(session.backbone.preprocess),
        "target_precision": target_precision,
        "min_pair_probability": float(selector.min_pair_probability) if session.run.has_pairs else UNREACHABLE,
        "novelty_threshold": selector.novelty_threshold,
        "columns": [
            vars(column) | {"thresholds": thresholds.tolist(), "min_probability": minimum}
            for column, thresholds, minimum in columns
        ],
    }


def describe_preprocessing(preprocess: Preprocess) -> dict[str, Any]:
    """Return the parameters of the views. Sizes are (width, height)."""
    return {
        "size": preprocess.shape[::-1],
        "resize": preprocess.resize if isinstance(preprocess.resize, int) else preprocess.resize[::-1],
        "resize_mode": preprocess.resize_mode,
        "interpolation": preprocess.interpolation,
        "fill": preprocess.fill,
        "min_decoded_side": preprocess.geometry.min_decoded_side,
        "patch_size": preprocess.patch_size,
        "target_patches": TARGET_PATCHES,
        "max_patches": MAX_PATCHES,
    }


def render_inputs(preprocess: Preprocess, image: Image.Image, views: list[str]) -> list[np.ndarray]:
    """Return the pixels [height, width, 3] of each view. `aspect` is not packed."""
    geometry = preprocess.geometry
    return [
        geometry.resize_to_patches(image) if view == "aspect" else preprocess.render_view(image, view) for view in views
    ]


def _create_sample(size: tuple[int, int]) -> Image.Image:
    pixels = np.random.default_rng(0).integers(256, size=(6, 6, 3), dtype=np.uint8)
    return Image.fromarray(pixels).resize(size, Image.Resampling.BICUBIC)


@contextmanager
def _silence_exporter() -> Iterator[None]:
    """The exporter warns about torch's internals and about optional packages."""
    exporter_logger = logging.getLogger("torch.onnx")
    level = exporter_logger.level
    exporter_logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        exporter_logger.setLevel(level)


def _write_onnx(graph: TagGraph, session: InferenceSession, description: dict[str, Any], path: Path) -> None:
    preprocess = session.backbone.preprocess
    views = description["inputs"]
    sample = render_inputs(preprocess, _create_sample(_SAMPLE_SIZES[0]), views)
    batch_size = torch.export.Dim("batch")
    height = preprocess.patch_size * torch.export.Dim("rows") if "aspect" in views else None
    width = preprocess.patch_size * torch.export.Dim("columns") if "aspect" in views else None
    shapes = [{0: batch_size, 1: height, 2: width} if view == "aspect" else {0: batch_size} for view in views]
    try:
        with _silence_exporter(), torch.no_grad():
            program = torch.onnx.export(
                graph,
                ([torch.from_numpy(np.stack([pixels] * 2)) for pixels in sample],),
                input_names=views,
                output_names=description["outputs"],
                dynamic_shapes=(shapes,),
                opset_version=OPSET,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        reason = str(error.__cause__ or error).strip().partition("\n")[0][:300]
        raise UserError(
            f"{session.backbone.name} cannot be exported with the views {', '.join(views)} ({reason}). "
            "Train with the view `crop`, or with another backbone."
        ) from error
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # Stack traces, with this machine's paths.
    path.write_bytes(program.model_proto.SerializeToString())


def _verify_onnx(session: InferenceSession, tagger: Tagger, description: dict[str, Any], path: Path) -> float:
    """Return the largest difference from the probabilities of `predict`, or raise `RunError` if it is excessive."""
    import onnxruntime

    onnx_session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    preprocess = session.backbone.preprocess
    views = description["inputs"]
    errors = []
    for image in map(_create_sample, _SAMPLE_SIZES):
        scores = tagger(session.encode_views([[preprocess.render_view(image, view) for view in views]], session.inputs))
        inputs = {view: x[None] for view, x in zip(views, render_inputs(preprocess, image, views), strict=True)}
        outputs = onnx_session.run(description["outputs"][:-1], inputs)
        errors += [np.abs(x - y.numpy()).max() for x, y in zip(outputs, [scores.pairs, *scores.columns], strict=True)]
    error = float(np.max(errors))
    if not error <= MAX_PROBABILITY_ERROR:  # It also rejects NaN.
        raise RunError(
            f"The ONNX model's probabilities differ from torch's by {error:.3f}, above {MAX_PROBABILITY_ERROR}. "
            f"{session.backbone.name} is not supported, and nothing was written."
        )
    return error
