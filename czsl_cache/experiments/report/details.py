"""The template's variables for one run or score file: metrics, accuracy by pair, confusions and example images."""

from collections import Counter
from collections.abc import Callable, Iterator

import numpy as np

from ...artifacts.run import Run
from ...data.builtin import DIRECTORY_NAMES, get_dataset_directory
from ...data.dataset import SPLITS
from ...data.schema import LabelSchema
from ...directories import Folders
from ...images.reader import ImageReader
from ...images.thumbnails import encode_thumbnail
from ...metrics.bootstrap import bootstrap_metric, compute_interval
from ...metrics.outcomes import SEEN, UNSEEN
from ...metrics.protocol import Margins, compute_harmonic_means, compute_metrics
from ..sources import ScoredSplit
from .confusions import describe_confusions

MAX_ERRORS = 16
MAX_UNSEEN_PAIRS = 20
MAX_MATCHES = 4

TemplateVariables = dict[str, object]


def describe_pairs(scored: ScoredSplit, split: str, folders: Folders) -> TemplateVariables:
    """Return the metrics, and the top predictions at the bias with the best harmonic mean."""
    schema = scored.schema
    run = scored.run
    outcomes = scored.outcomes
    margins = Margins.from_outcomes(outcomes)
    truth = outcomes.truth
    biases, seen, unseen = margins.compute_curve()
    bias = float(biases[np.nan_to_num(compute_harmonic_means(seen, unseen)).argmax()])
    predicted = outcomes.predict_pairs(bias)[:, 0]
    load_thumbnail = _create_thumbnail_loader(run, split, folders) if run else None

    def format_pair(pair: int) -> str:
        return " ".join(schema.names(pair))

    def describe_image(row: int, pair: int) -> TemplateVariables:
        labels = {"truth": format_pair(truth[row]), "predicted": format_pair(pair), "is_correct": truth[row] == pair}
        return load_thumbnail(row) | labels if load_thumbnail else labels

    pairs, first_rows, inverse, counts = np.unique(truth, return_index=True, return_inverse=True, return_counts=True)
    accuracies = 100 * np.bincount(inverse, predicted == truth) / counts
    is_unseen = outcomes.unseen[first_rows]
    top_scores = outcomes.scores[:, :, 0]
    confidence = np.maximum(top_scores[:, SEEN], top_scores[:, UNSEEN] + bias)
    error_rows = [row for row in np.argsort(-confidence, kind="stable") if predicted[row] != truth[row]][:MAX_ERRORS]
    matches = []
    for pair in pairs[is_unseen][np.argsort(-counts[is_unseen], kind="stable")][:MAX_UNSEEN_PAIRS]:
        rows = np.flatnonzero(outcomes.pairs[:, UNSEEN, 0] == pair)
        rows = rows[np.argsort(top_scores[rows, SEEN] - top_scores[rows, UNSEEN], kind="stable")[:MAX_MATCHES]]
        matches.append((format_pair(pair), [describe_image(row, pair) for row in rows]))
    metrics = compute_metrics(outcomes, schema.encoding)
    return {
        "metrics": metrics,
        "interval": compute_interval(margins.compute_auc(), bootstrap_metric([[margins]], np.arange(len(truth)), 500)),
        "bias": bias,
        "pairs": [
            (format_pair(pairs[index]), "unseen" if is_unseen[index] else "seen", counts[index], accuracies[index])
            for index in np.argsort(accuracies, kind="stable")
        ],
        "confusions": list(_compute_confusions(schema, truth, predicted)),
        "errors": [describe_image(row, predicted[row]) for row in error_rows],
        "matches": matches,
    }


def _compute_confusions(schema: LabelSchema, truth: np.ndarray, predicted: np.ndarray) -> Iterator[TemplateVariables]:
    """Yield a confusion matrix of the attributes and one of the objects."""
    decode = schema.encoding.decode
    label_names = (schema.attrs, schema.objs)
    columns = zip(("Attribute", "Object"), label_names, decode(truth), decode(predicted), strict=True)
    for title, names, targets, predictions in columns:
        yield describe_confusions(title, names, Counter(zip(targets.tolist(), predictions.tolist(), strict=True)))


def _create_thumbnail_loader(run: Run, split: str, folders: Folders) -> Callable[[int], TemplateVariables]:
    """Return a function from a row of `split` to its `name` and base64 `jpeg`, None if it is missing or modified."""
    dataset, keys = run.labels
    rows = dataset.get_rows(SPLITS.index(split))
    roots = [get_dataset_directory(dataset.source, folders.data)] if dataset.source in DIRECTORY_NAMES else []
    reader = ImageReader([*dataset.roots, *roots, *(root / "images" for root in roots)])

    def load_thumbnail(index: int) -> TemplateVariables:
        name = dataset.images[rows[index]]
        return {"name": name, "jpeg": encode_thumbnail(reader.find_path(name), keys[rows[index]])}

    return load_thumbnail
