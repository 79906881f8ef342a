"""Scoring how unlike the training images an image is: a Mahalanobis distance of its unit pooled feature."""

from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..data.dataset import TRAIN, VAL, Dataset
from ..evaluation.scoring import FeatureLoader, sample_rows, split_rows
from ..heads import Features, Head
from .model import NoveltyModel

FALSE_ALARM_RATE = 0.005
_IMAGE_COUNT = 4096
_COMPONENT_COUNT = 64
_MIN_VAL_COUNT = 1000
_FOLD_COUNT = 5


def pool_features(head: Head, features: Features) -> Tensor:
    """Return the head's first pooled input or else the mean vector of its first input, with unit length."""
    inputs = head.inputs(head.settings)
    values = features[min(inputs, key=lambda name: inputs[name].kind != "pooled")].float()
    return F.normalize(values.flatten(1, -2).mean(1) if values.dim() > 2 else values, dim=1)


def create_novelty_scorer(model: NoveltyModel, device: torch.device) -> Callable[[Tensor], Tensor]:
    """Return a function from the result of `pool_features` to each image's novelty."""
    mean = torch.tensor(model.mean, dtype=torch.float32, device=device)
    components = torch.tensor(model.components, dtype=torch.float32, device=device)
    scale = torch.tensor(model.scale, dtype=torch.float32, device=device)

    def score_novelty(pooled: Tensor) -> Tensor:
        offsets = scale * (pooled - mean)
        return (offsets.square().sum(1) - (offsets @ components).square().sum(1)).clamp(min=0).sqrt()

    return score_novelty


@torch.no_grad()
def fit_novelty_model(head: Head, dataset: Dataset, load_features: FeatureLoader) -> NoveltyModel:
    """Fit the distance on a sample of train, and scale it on held-out images so that the threshold is 1."""

    def load_pooled(rows: np.ndarray) -> Tensor:
        return torch.cat([pool_features(head, load_features(block)).cpu() for block in split_rows(rows, 256)])

    train_rows = sample_rows(dataset.get_all_rows(TRAIN), _IMAGE_COUNT)
    val_rows = sample_rows(dataset.get_all_rows(VAL), _IMAGE_COUNT)
    train = load_pooled(train_rows)
    model = _fit_distance(train)
    val_distances = create_novelty_scorer(model, train.device)(load_pooled(val_rows))

    distances = [val_distances]
    if len(val_rows) < _MIN_VAL_COUNT and len(train_rows) >= _FOLD_COUNT:
        # A small val has too few images in the tail, so out-of-fold distances of train are added.
        rows = np.arange(len(train))
        order = rows if dataset.groups is None else np.argsort(dataset.groups[train_rows], kind="stable")
        for fold in np.array_split(order, _FOLD_COUNT):
            fold_model = _fit_distance(train[np.delete(rows, fold).tolist()])
            distances.append(create_novelty_scorer(fold_model, train.device)(train[fold.tolist()]))

    val_quantile = float(val_distances.quantile(1 - FALSE_ALARM_RATE))
    threshold = max(_estimate_upper_quantile(torch.cat(distances).numpy()), val_quantile)
    return model._replace(scale=np.array(1 / threshold))


def _fit_distance(pooled: Tensor) -> NoveltyModel:
    """Fit probabilistic PCA: all other directions than the principal components share the residual variance."""
    image_count, dimension_count = pooled.shape
    component_count = min(_COMPONENT_COUNT, image_count // 4, dimension_count // 2)
    mean = pooled.mean(0)
    centred = pooled - mean
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        _, singular_values, directions = torch.pca_lowrank(centred, component_count, center=False, niter=4)

    variances = singular_values.square()
    residual = max(float(centred.square().sum() - variances.sum()) / (dimension_count - component_count), 1e-9)
    weights = (1 - residual / variances.clamp(min=residual)).clamp(min=0).sqrt()
    return NoveltyModel(mean.numpy(), (directions * weights).numpy(), np.array(1.0))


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
