"""Evaluating finished runs on the cache, and exporting their scores."""

from pathlib import Path
from typing import NotRequired, TypedDict, cast

import numpy as np
import torch

from ..artifacts.loading import restore_run
from ..artifacts.records import SettingValues
from ..artifacts.run import load_finished_runs
from ..cache.cached_dataset import CachedDataset
from ..cache.labelled import load_labelled_keys, load_readable_rows
from ..cache.store import Feature
from ..data.dataset import SPLITS, TEST, VAL, Dataset
from ..directories import Folders
from ..errors import UserError, format_parameter
from ..evaluation.new_data import NewDataReport, align_dataset
from ..evaluation.scoring import PairScorer, compute_head_metrics, create_feature_loader
from ..heads import Head
from ..metrics.protocol import METRICS, Margins, compute_mean_and_sd, to_percent
from ..storage.arrays import write_arrays
from ..storage.atomic import require_space
from ..storage.outputs import OutputFile
from ..tagging.assessment import assess_head
from ..tagging.fitting import fit_tag_model
from ..tagging.measurement import assess_tags
from ..tagging.metrics import TagMetrics
from ..tagging.model import TagModel

EXPORT_LIMIT = 500_000_000
"""The number of scores in an exported table, which must fit in memory."""


class FittedAccuracies(TypedDict):
    """The accuracies at the bias that was fitted on val, which prediction uses."""

    bias: float
    seen: float | None
    unseen: float | None


class EvaluationMetrics(TypedDict):
    seen: float | None
    unseen: float | None
    hm: float | None
    auc: float | None
    attr: float | None
    obj: float | None
    fitted: FittedAccuracies
    tags: NotRequired[TagMetrics]
    """What prediction delivers. It is omitted for a benchmark's own splits."""


class EvaluationResult(EvaluationMetrics):
    """The metrics of one run or, with `sd`, their mean over several seeds."""

    run: str
    split: str
    world: str
    topk: int
    score: str
    settings: NotRequired[SettingValues]
    data: NotRequired[NewDataReport]
    sd: NotRequired[EvaluationMetrics]


def evaluate_runs(
    directory: Path,
    folders: Folders,
    device: torch.device,
    *,
    data: str | None = None,
    split: str | None = None,
    world: str = "closed",
    topk: int = 1,
    settings: SettingValues | None = None,
    scores: Path | None = None,
    overwrite: bool = False,
    trust_code: bool = False,
) -> EvaluationResult:
    """Score the run or the seeds in `directory` on `split`: by default test, or all the images of `data`.

    With `settings`, the mask, the bias and the thresholds are fitted again on the run's val split.
    """
    runs = load_finished_runs(directory)
    results = []
    if scores and len(runs) > 1:
        raise UserError(f"{format_parameter('scores')} exports one run. Name a seed, such as {runs[0].directory}.")
    new = align_dataset(*_load_rows(data, split, folders), *runs[0].labels, folders.cache) if data else None
    split_index = TEST if new else SPLITS.index(split or "test")
    for run in runs:
        trained, head, mask = restore_run(run, folders.cache, device, trust_code)
        cached = CachedDataset(new.dataset, new.keys, trained.store, device) if new else trained
        dataset = cached.dataset
        calibration = run.record.calibration
        if not len(rows := dataset.get_all_rows(split_index)):
            raise UserError(f"{dataset.name} has no {split or 'test'} images. Pass {format_parameter('split', 'val')}.")
        features = [Feature(spec.view, spec.kind) for spec in head.inputs(head.settings).values()]
        cached.require_features(features, rows)
        tag_model = TagModel.read(run) if new or not dataset.published else None
        if settings:
            head = _apply_scoring_settings(head, settings)
            trained.require_features(features, trained.dataset.get_all_rows(VAL))
            load_val = create_feature_loader(trained, head)
            mask, calibration, _ = assess_head(head, trained.dataset, load_val, test=False)
            tag_model = tag_model and fit_tag_model(
                head, trained.dataset, load_val, mask, calibration, tag_model.novelty
            )
        load_features = create_feature_loader(cached, head)
        pairs = head.vocabulary.candidates(dataset.get_pairs(split_index) if world == "closed" else None)
        scorer = PairScorer.create(head, dataset, load_features, pairs)
        allowed = mask if world == "open" else None
        if scores:
            output = OutputFile(scores, "scores", [run.directory, *([dataset.source] if new else [])], overwrite)
            _export_scores(scorer, dataset.get_rows(split_index), allowed, output)
        results.append(_compute_pair_metrics(scorer, split_index, allowed, topk, calibration.bias))
        if tag_model:
            columns = new.columns if new else dataset.columns
            results[-1]["tags"] = assess_tags(head, tag_model, mask, columns, rows, load_features).metrics
    mean, sd = compute_mean_and_sd(results)
    split = split or ("all" if new else "test")
    result = {"run": str(directory), "split": split, "world": world, "topk": topk, "score": head.score_form, **mean}
    optional = {"sd": len(runs) > 1 and sd, "settings": settings, "data": new and new.report}
    if len(runs) == 1 and "tags" in results[0]:  # A mean would turn the counts into floats.
        optional["tags"] = results[0]["tags"]
    return cast(EvaluationResult, result | {key: value for key, value in optional.items() if value})


def _load_rows(data: str, split: str | None, folders: Folders) -> tuple[Dataset, np.ndarray]:
    """Return one split of `data`, or all its rows, and their content keys."""
    if split is None:
        return load_readable_rows(data, folders)[:2]
    dataset, keys = load_labelled_keys(data, folders)
    if not len(rows := dataset.get_all_rows(SPLITS.index(split))):
        raise UserError(f"{dataset.name} has no {split} images. Omit {format_parameter('split')} to score all images.")
    return dataset.select_rows(rows), keys[rows]


def _compute_pair_metrics(
    scorer: PairScorer, split: int, allowed: np.ndarray | None, topk: int, bias: float
) -> dict[str, object]:
    """Return the field's metrics and the accuracies at `bias`, which are None if no row of `split` has a pair."""
    if not len(scorer.dataset.get_rows(split)):
        return {**dict.fromkeys(METRICS), "fitted": FittedAccuracies(bias=bias, seen=None, unseen=None)}
    outcomes = scorer.compute_outcomes(split, allowed, topk)
    seen, unseen = Margins.from_outcomes(outcomes).compute_accuracies(np.array([bias]))
    fitted = FittedAccuracies(bias=bias, seen=to_percent(seen[0]), unseen=to_percent(unseen[0]))
    return {**compute_head_metrics(scorer.head, outcomes), "fitted": fitted}


def _apply_scoring_settings(head: Head, values: SettingValues) -> Head:
    settings = head.Settings.check(head.settings.model_dump() | values)
    if training_names := sorted(values.keys() - head.get_scoring_settings()):
        raise UserError(
            f"`{training_names[0]}` affects training, so it needs a new run. "
            f"The scoring settings of this head are: {', '.join(sorted(head.get_scoring_settings()))}."
        )
    head.check_settings_active(settings, head.context.text_encoder is not None)
    return head.with_settings(settings)


def _export_scores(scorer: PairScorer, rows: np.ndarray, mask: np.ndarray | None, output: OutputFile) -> None:
    """Write the table in the format that `czsl score` reads."""
    dataset = scorer.dataset
    score_count = len(rows) * len(scorer.pairs)
    if not score_count:
        raise UserError(f"No image of {dataset.name} has a pair of the run, which {format_parameter('scores')} needs.")
    if score_count > EXPORT_LIMIT:
        raise UserError(
            f"{score_count:,} scores are over the limit of {EXPORT_LIMIT:,} for {format_parameter('scores')}. "
            "Use the closed world."
        )
    output.check()
    require_space(output.path.parent, 8 * score_count)
    scores = torch.cat([block.cpu() for block in scorer.score_blocks(rows)]).numpy()
    arrays = {
        # float32 would round small probabilities to 0, and so change the ranking.
        "scores": np.exp(scores, dtype=np.float64) if scorer.head.score_form == "probability" else scores,
        "pairs": np.stack(dataset.encoding.decode(scorer.pairs), axis=1),
        "truth": np.searchsorted(scorer.pairs, dataset.pair[rows]),
        "seen": scorer.seen,
        "candidate": np.ones_like(scorer.seen) if mask is None else mask,
        "attrs": dataset.attrs,
        "objs": dataset.objs,
        "images": dataset.images[rows].astype(str),
    }
    with output.replace() as temporary_path:
        write_arrays(temporary_path, arrays, compress=False)
