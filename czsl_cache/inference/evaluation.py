"""Evaluating finished runs on the cache, and exporting their scores."""

from pathlib import Path
from typing import NotRequired, TypedDict, cast

import numpy as np
import torch

from ..artifacts.loading import join_run_features, restore_run
from ..artifacts.records import FeasibilityResult, SettingValues
from ..artifacts.run import FEASIBILITY_FILE, load_finished_runs
from ..cache.cached_dataset import CachedDataset
from ..cache.labelled import load_labelled_keys, load_readable_rows
from ..cache.store import Feature
from ..data.dataset import SPLITS, TEST, VAL, Dataset, SplitOrigin
from ..data.feasibility import FeasibilityTable
from ..directories import Folders
from ..errors import UserError, format_parameter
from ..evaluation.new_data import NewDataReport, align_dataset
from ..evaluation.scoring import PairScores, ScoringPass, compute_head_metrics, create_feature_loader
from ..heads import Head
from ..metrics.protocol import METRICS, Margins, compute_mean_and_sd, to_percent
from ..storage.arrays import write_arrays
from ..storage.atomic import require_space
from ..storage.outputs import OutputFile
from ..tagging.assessment import PairFit, encode_open_world, fit_pairs
from ..tagging.fitting import fit_tag_model
from ..tagging.measurement import measure_tags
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
    feasibility: NotRequired[FeasibilityResult]
    """Present if the open world is masked."""


class EvaluationResult(EvaluationMetrics):
    """The metrics of one run or, with `sd`, their mean over several seeds."""

    run: str
    split: str
    world: str
    topk: int
    score: str
    split_policy: NotRequired[SplitOrigin]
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
    topk: int | None = None,
    settings: SettingValues | None = None,
    scores: Path | None = None,
    overwrite: bool = False,
    trust_code: bool = False,
) -> EvaluationResult:
    """Score the run or the seeds in `directory` on `split`: by default test, or all the images of `data`.

    With `settings`, the mask, the bias and the thresholds are fitted again on the run's val split.
    """
    runs = load_finished_runs(directory)
    if scores and len(runs) > 1:
        raise UserError(f"{format_parameter('scores')} exports one run. Name a seed, such as {runs[0].directory}.")
    new = align_dataset(*_load_rows(data, split, folders), *runs[0].labels, folders.cache) if data else None
    split_index = TEST if new else SPLITS.index(split or "test")
    topk = topk or runs[0].topk

    results = []
    for run in runs:
        trained, head, mask = restore_run(run, folders.cache, device, trust_code)
        cached = join_run_features(new.dataset, new.keys, trained.store, device) if new else trained
        _require_split(cached, head, split_index)
        calibration = run.record.calibration
        tag_model = TagModel.read(run) if new or not cached.dataset.published else None
        feasibility = run.result.get("feasibility")
        if settings:
            head = _apply_scoring_settings(head, settings)
            table_path = head.settings.feasibility_file
            if table_path and "feasibility" not in settings:
                table_path = run.directory / FEASIBILITY_FILE
            table = FeasibilityTable.read(table_path) if table_path else None
            (mask, calibration, feasibility), tag_model = _fit_on_val(head, trained, tag_model, table)

        load_features = create_feature_loader(cached, head)
        has_several_readers = bool(tag_model or scores)
        scoring_pass = ScoringPass.run(head, cached.dataset, split_index, load_features, has_several_readers)
        pair_scores = scoring_pass.score_open_world() if world == "open" else scoring_pass.score_closed_world()
        allowed = mask if world == "open" else None
        if scores:
            sources = [run.id, *new.keys.astype(str).tolist()] if new else [run.id]
            _export_scores(pair_scores, allowed, world, OutputFile(scores, "scores", sources, overwrite))
        metrics = _compute_pair_metrics(pair_scores, allowed, topk, calibration.bias)
        if feasibility and world == "open":
            metrics["feasibility"] = feasibility
        if tag_model:
            columns = new.columns if new else cached.dataset.columns
            metrics["tags"] = measure_tags(scoring_pass, scoring_pass.rows, columns, tag_model, mask).metrics
        results.append(metrics)

    mean, sd = compute_mean_and_sd(results)
    split_name = split or ("all" if new else "test")
    result = {
        "run": str(directory),
        "split": split_name,
        "world": world,
        "topk": topk,
        "score": head.score_form,
        **mean,
    }
    if len(runs) > 1:
        result["sd"] = sd
    elif "tags" in result:  # A mean would turn the counts into floats.
        result["tags"] = results[0]["tags"]
    if policy := runs[0].result.get("split_policy"):
        result["split_policy"] = policy
    if settings:
        result["settings"] = settings
    if new:
        result["data"] = new.report
    return cast(EvaluationResult, result)


def _require_split(cached: CachedDataset, head: Head, split: int) -> None:
    """Raise `UserError` unless `split` has images, and they have the features that evaluation reads."""
    rows = cached.dataset.get_all_rows(split)
    if not cached.dataset.is_labelled.any() and split not in cached.dataset.split:
        raise UserError(f"{cached.dataset.name} had no labels. Pass labelled images as {format_parameter('data')}.")
    if not len(rows):
        raise UserError(
            f"{cached.dataset.name} has no {SPLITS[split]} images. Pass {format_parameter('split', 'val')}."
        )
    cached.require_features([Feature(spec.view, spec.kind) for spec in head.inputs(head.settings).values()], rows)


def _fit_on_val(
    head: Head, trained: CachedDataset, tag_model: TagModel | None, table: FeasibilityTable | None
) -> tuple[PairFit, TagModel | None]:
    """Fit the mask, the calibration and any tag model again, for a head with other scoring settings."""
    _require_split(trained, head, VAL)
    encode_open_world(head)
    val = ScoringPass.run(head, trained.dataset, VAL, create_feature_loader(trained, head))
    fit = fit_pairs(val.score_closed_world(), table)
    if tag_model:
        tag_model = fit_tag_model(val, fit.mask, fit.calibration, tag_model.novelty)
    return fit, tag_model


def _load_rows(data: str, split: str | None, folders: Folders) -> tuple[Dataset, np.ndarray]:
    """Return one split of `data`, or all its rows, and their content keys."""
    if split is None:
        return load_readable_rows(data, folders)
    dataset, keys = load_labelled_keys(data, folders)
    rows = dataset.get_all_rows(SPLITS.index(split))
    if not len(rows):
        raise UserError(f"{dataset.name} has no {split} images. Omit {format_parameter('split')} to score all images.")
    return dataset.select_rows(rows), keys[rows]


def _compute_pair_metrics(scores: PairScores, allowed: np.ndarray | None, topk: int, bias: float) -> dict[str, object]:
    """Return the field's metrics and the accuracies at `bias`, which are None if no row has a pair."""
    if not (scores.scoring_pass.dataset.has_pairs and len(scores.scoring_pass.pair_rows)):
        return {**dict.fromkeys(METRICS), "fitted": FittedAccuracies(bias=bias, seen=None, unseen=None)}
    outcomes = scores.compute_outcomes(allowed, topk)
    seen, unseen = Margins.from_outcomes(outcomes).compute_accuracies(np.array([bias]))
    fitted = FittedAccuracies(bias=bias, seen=to_percent(seen[0]), unseen=to_percent(unseen[0]))
    return {**compute_head_metrics(scores.scorer.head, outcomes), "fitted": fitted}


def _apply_scoring_settings(head: Head, values: SettingValues) -> Head:
    settings = head.Settings.check(head.settings.model_dump() | values)
    scoring_names = head.get_spec().scoring_settings
    if training_names := sorted(values.keys() - scoring_names):
        raise UserError(
            f"`{training_names[0]}` affects training, so it needs a new run. "
            f"The scoring settings of this head are: {', '.join(sorted(scoring_names))}."
        )
    head.check_settings_active(settings, head.context.text_encoder is not None)
    return head.with_settings(settings)


def _export_scores(pair_scores: PairScores, mask: np.ndarray | None, world: str, output: OutputFile) -> None:
    """Write the table in the format that `czsl score` reads."""
    scorer = pair_scores.scorer
    dataset = pair_scores.scoring_pass.dataset
    rows = pair_scores.scoring_pass.pair_rows
    score_count = len(rows) * len(scorer.pairs)
    if not (score_count and dataset.has_pairs):
        raise UserError(f"No image of {dataset.name} has a pair of the run, which {format_parameter('scores')} needs.")
    if score_count > EXPORT_LIMIT:
        raise UserError(
            f"{score_count:,} scores are over the limit of {EXPORT_LIMIT:,} for {format_parameter('scores')}. "
            "Use the closed world."
        )
    output.check()
    require_space(output.path.parent, 8 * score_count)
    scores = torch.cat([block.cpu() for block in pair_scores.iterate_scores(rows)]).numpy()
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
        "split": SPLITS[pair_scores.scoring_pass.split],
        "world": world,
    }
    with output.replace() as temporary_path:
        write_arrays(temporary_path, arrays, compress=False)
