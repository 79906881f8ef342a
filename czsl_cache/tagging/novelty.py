"""Scoring how unlike the training images an image is: its cosine distance to the nearest of them.

The training mean is subtracted first. What all photos of a shop share would otherwise dominate the cosine.
"""

from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..data.dataset import TRAIN, VAL, Dataset
from ..data.splits.groups import group_rows
from ..evaluation.scoring import FeatureLoader, sample_rows, split_rows
from ..heads import Features, Head
from .model import NeighbourNovelty, NoveltyModel, SubspaceNovelty

FALSE_ALARM_RATE = 0.005
NEIGHBOUR_COUNT = 5
"""The distance is a mean over this many. More detect slightly better, but would flag every rarer class."""
_IMAGE_COUNT = 4096
_MIN_VAL_COUNT = 1000
_BLOCK_SIZE = 256

NoveltyScorer = Callable[[Tensor], Tensor]


def pool_features(head: Head, features: Features) -> Tensor:
    """Return the head's first pooled input or else the mean vector of its first input, with unit length."""
    inputs = head.inputs(head.settings)
    values = features[min(inputs, key=lambda name: inputs[name].kind != "pooled")].float()
    return F.normalize(values.flatten(1, -2).mean(1) if values.dim() > 2 else values, dim=1)


def create_novelty_scorer(model: NoveltyModel, device: torch.device) -> NoveltyScorer:
    """Return a function from the result of `pool_features` to each image's novelty."""
    mean, matrix, scale = (torch.tensor(array, dtype=torch.float32, device=device) for array in model)

    def score_by_neighbours(pooled: Tensor) -> Tensor:
        return scale * _compute_distances(F.normalize(pooled - mean) @ matrix.T)

    def score_by_subspace(pooled: Tensor) -> Tensor:
        offsets = scale * (pooled - mean)
        return (offsets.square().sum(1) - (offsets @ matrix).square().sum(1)).clamp(min=0).sqrt()

    return score_by_subspace if isinstance(model, SubspaceNovelty) else score_by_neighbours


def _compute_distances(cosines: Tensor) -> Tensor:
    return (1 - cosines.topk(min(NEIGHBOUR_COUNT, cosines.shape[1])).values.mean(1)).clamp(min=0)


def fit_novelty_model(head: Head, dataset: Dataset, load_features: FeatureLoader) -> NeighbourNovelty:
    return fit_neighbours(dataset, lambda rows: pool_features(head, load_features(rows)))


@torch.no_grad()
def fit_neighbours(dataset: Dataset, load_pooled: Callable[[np.ndarray], Tensor]) -> NeighbourNovelty:
    """Keep a sample of train, and scale the distance to it on held-out images so that the threshold is 1."""

    def load_rows(rows: np.ndarray) -> Tensor:
        return torch.cat([load_pooled(block).cpu() for block in split_rows(rows, _BLOCK_SIZE)])

    train_rows = _select_references(dataset)
    val_rows = sample_rows(dataset.get_all_rows(VAL), _IMAGE_COUNT)
    train = load_rows(train_rows)
    mean = train.mean(0)
    references = F.normalize(train - mean).half()
    model = NeighbourNovelty(mean.numpy(), references.numpy(), np.array(1.0))
    score_novelty = create_novelty_scorer(model, train.device)
    val_distances = torch.cat([score_novelty(block) for block in load_rows(val_rows).split(_BLOCK_SIZE)])

    distances = [val_distances]
    if len(val_rows) < _MIN_VAL_COUNT:  # A small val has too few images in the tail.
        groups = np.arange(len(train_rows)) if dataset.groups is None else group_rows(dataset.groups[train_rows])
        distances += _compute_distances_to_other_groups(references.float(), torch.from_numpy(groups))
    val_quantile = float(val_distances.quantile(1 - FALSE_ALARM_RATE))
    threshold = max(_estimate_upper_quantile(torch.cat(distances).numpy()), val_quantile)
    return model._replace(scale=np.array(1 / threshold))


def _select_references(dataset: Dataset) -> np.ndarray:
    """Return an evenly spaced sample of train, with the first rows of each object, so that a rare one is not novel."""
    rows = dataset.get_all_rows(TRAIN)
    objs = dataset.obj_column.single_targets[rows]
    order = np.argsort(objs, kind="stable")
    ranks = np.arange(len(rows)) - np.searchsorted(objs[order], objs[order])
    return np.union1d(sample_rows(rows, _IMAGE_COUNT), rows[order[ranks < NEIGHBOUR_COUNT]])


def _compute_distances_to_other_groups(references: Tensor, groups: Tensor) -> list[Tensor]:
    """Return, in blocks, the distance that each reference would have as a new product, if enough others remain."""
    blocks = []
    for block, block_groups in zip(references.split(_BLOCK_SIZE), groups.split(_BLOCK_SIZE), strict=True):
        cosines = (block @ references.T).masked_fill_(block_groups[:, None] == groups, -torch.inf)
        distances = _compute_distances(cosines)
        blocks.append(distances[distances.isfinite()])
    return blocks


def _estimate_upper_quantile(distances: np.ndarray) -> float:
    """Return the distance that `FALSE_ALARM_RATE` of new images exceed.

    Where there are too few `distances` for a conformal quantile, it is a log-normal prediction bound.
    """
    from scipy.special import stdtrit

    logs = np.sort(np.log(np.maximum(distances, 1e-3)))
    count = len(distances)
    rank = int(np.ceil((count + 1) * (1 - FALSE_ALARM_RATE)))
    if rank <= count:
        return float(np.exp(logs[rank - 1] + 1e-3))  # The margin keeps ties, and rounding on another device, below it.
    spread = max(logs.std(ddof=1) if count > 1 else 0, 0.05) * np.sqrt(1 + 1 / count)
    return float(np.exp(max(logs[-1] + 1e-3, logs.mean() + stdtrit(max(count - 1, 2), 1 - FALSE_ALARM_RATE) * spread)))
