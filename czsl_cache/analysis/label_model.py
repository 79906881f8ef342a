"""Calibrated out-of-fold logits of a column's true values, fitted to labels of which some are wrong."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.optim.adam import adam

from ..data.columns import Column
from ..data.schema import UNKNOWN
from .probes import ProbeScores
from .projection import BLOCK_SIZE

HIDDEN_SIZE = 64
BATCH_SIZE = 256
EPOCH_COUNT = 10
MIN_STEPS = 40
MAX_STEPS = 250
LEARNING_RATE = 0.02
SCALAR_LEARNING_RATE = 0.1
WEIGHT_DECAY_ROWS = 8000
MAX_WEIGHT_DECAY = 3.0
"""The weight decay is inversely proportional to the number of known cells, and is 1 at `WEIGHT_DECAY_ROWS`."""
MAX_NOISE_RATE = 0.1
"""Of each of the two kinds of noise. Without a bound, noise would explain a column that the images do not show."""


class _FusedAdamW:
    """AdamW through torch's functional form, because `torch.optim.AdamW` imports the compiler, which is slow."""

    def __init__(self, parameters: list[Tensor], learning_rate: float, weight_decay: float) -> None:
        self._parameters = parameters
        self._learning_rate = learning_rate
        self._weight_decay = weight_decay
        self._means = [torch.zeros_like(parameter) for parameter in parameters]
        self._mean_squares = [torch.zeros_like(parameter) for parameter in parameters]
        self._step_counts = [parameter.new_zeros(()) for parameter in parameters]

    @torch.no_grad()
    def update_parameters(self, gradients: Sequence[Tensor], learning_rate_factor: float) -> None:
        adam(
            params=self._parameters,
            grads=[gradient.contiguous() for gradient in gradients],
            exp_avgs=self._means,
            exp_avg_sqs=self._mean_squares,
            max_exp_avg_sqs=[],
            state_steps=self._step_counts,
            fused=True,
            decoupled_weight_decay=True,
            lr=self._learning_rate * learning_rate_factor,
            beta1=0.9,
            beta2=0.999,
            weight_decay=self._weight_decay,
            eps=1e-8,
            amsgrad=False,
            maximize=False,
        )


def _scale_by_variance(values: Tensor | float, variances: Tensor) -> Tensor:
    """Divide `values` by the root of each deviation and by the root of the mean deviation."""
    variances = variances.clamp(min=1e-12)
    return values * variances.pow(-0.25) * variances.sqrt().mean().rsqrt()


def _encode_other_labels(others: Sequence[Column], row_count: int) -> tuple[np.ndarray, int]:
    """Return the embedding indices of each row's labels in `others`, and the number of embeddings.

    Embedding 0 stands for padding and for a blank cell.
    """
    indices = [np.zeros((row_count, 1), int)]
    embedding_count = 1
    for other in others:
        indices.append(np.where(other.targets == UNKNOWN, 0, other.targets + embedding_count))
        embedding_count += len(other.values)
    return np.hstack(indices), embedding_count


class LabelModel:
    """One small network for each fold, trained together; each sees only the rows of the other folds.

    The inputs are a row's probe scores, their mean over its group, and its labels in the other columns. The labels of
    the group's other rows are no input, because a product's photos share their errors.

    The likelihood mixes the network's prediction with two kinds of label noise, whose rates are fitted too: a uniformly
    random value, and a value drawn from the column's frequencies. A wrong label then has a bounded gradient.
    """

    def __init__(
        self, column: Column, others: Sequence[Column], probe: ProbeScores, group_ids: np.ndarray, folds: np.ndarray
    ) -> None:
        device = probe.scores.device
        self.column = column
        self._targets = torch.from_numpy(column.targets).to(device).long()
        self._group_ids = torch.from_numpy(group_ids).to(device).long()
        self._folds = torch.from_numpy(folds).to(device).long()
        self._known_rows = torch.from_numpy(np.flatnonzero(column.is_known)).to(device).long()

        scores = probe.scores.float()
        self._scores = scores
        sums = scores.new_zeros(int(group_ids.max()) + 1, scores.shape[1]).index_add_(0, self._group_ids, scores)
        self._group_scores = sums / torch.bincount(self._group_ids)[:, None]

        # A rare value's scores vary less. Dividing by the root of their deviation makes them about as steep as logits.
        covariance = scores.T @ scores / len(scores)
        value_variances = (probe.basis * (covariance @ probe.basis)).sum(0)
        self._skip = _scale_by_variance(probe.basis, value_variances)
        self._scale = _scale_by_variance(1.0, covariance.diagonal())

        other_labels, embedding_count = _encode_other_labels(others, len(group_ids))
        self._other_labels = torch.from_numpy(other_labels).to(device)

        value_count = len(column.values)
        frequencies = torch.from_numpy((column.count_values() + 1) / (len(self._known_rows) + 2)).float().to(device)
        self._prior = frequencies.logit() if column.is_multi_label else frequencies.log()
        self._noise = torch.stack([torch.full_like(frequencies, 1 / value_count), frequencies / frequencies.sum()])

        self._generator = torch.Generator().manual_seed(0)
        input_size = 2 * scores.shape[1]
        initial = {
            "input": torch.randn(input_size, HIDDEN_SIZE, generator=self._generator) / input_size**0.5,
            "embeddings": torch.zeros(embedding_count, HIDDEN_SIZE),
            "hidden_bias": torch.zeros(1, HIDDEN_SIZE),
            "output": torch.zeros(HIDDEN_SIZE, value_count),
            "bias": torch.zeros(1, value_count),
            "slope": torch.ones(1, 1),
        }
        fold_count = int(folds.max()) + 1
        self._weights = {name: w.repeat(fold_count, 1, 1).to(device).requires_grad_() for name, w in initial.items()}
        self._noise_logits = torch.full((2,), -2.0, device=device, requires_grad=True)

    def _encode_targets(self, rows: Tensor) -> Tensor:
        """Return the mask [rows, values] of the labels."""
        mask = torch.zeros(len(rows), len(self.column.values) + 1, dtype=torch.bool, device=rows.device)
        mask.scatter_(1, self._targets[rows] + 1, True)
        return mask[:, 1:]  # Column 0 collects UNKNOWN.

    def _compute_logits(self, rows: Tensor, folds: slice = slice(None)) -> Tensor:
        """Return [folds, rows, values]."""
        weights = {name: value[folds] for name, value in self._weights.items()}
        scores = self._scores[rows]
        group_scores = self._group_scores[self._group_ids[rows]]
        inputs = torch.cat([scores * self._scale, group_scores * self._scale], 1)

        # `present[0]` is always embedding 0, which is omitted.
        present, indices = self._other_labels[rows].unique(return_inverse=True)
        labels = inputs.new_zeros(len(rows), len(present)).scatter_(1, indices, 1.0)[:, 1:]

        hidden = inputs @ weights["input"] + labels @ weights["embeddings"][:, present[1:]] + weights["hidden_bias"]
        linear = scores @ self._skip * weights["slope"] + weights["bias"] + self._prior
        return F.gelu(hidden) @ weights["output"] + linear

    def _compute_loss(self, rows: Tensor) -> Tensor:
        logits = self._compute_logits(rows)
        is_label = self._encode_targets(rows)
        rates = MAX_NOISE_RATE * self._noise_logits.sigmoid()
        probabilities = logits.sigmoid() if self.column.is_multi_label else logits.softmax(2)
        observed = (1 - rates.sum()) * probabilities + rates @ self._noise
        if self.column.is_multi_label:
            log_likelihoods = torch.where(is_label, observed, 1 - observed).clamp(min=1e-12).log().sum(2)
        else:
            log_likelihoods = (observed * is_label).sum(2).log()
        is_train = self._folds[rows] != torch.arange(len(logits), device=rows.device)[:, None]
        return -(log_likelihoods * is_train).mean()

    @torch.enable_grad()
    def fit_labels(self) -> None:
        known_count = len(self._known_rows)
        weights = [weight for name, weight in self._weights.items() if name != "slope"]
        weight_decay = min(WEIGHT_DECAY_ROWS / known_count, MAX_WEIGHT_DECAY)
        weight_optimizer = _FusedAdamW(weights, LEARNING_RATE, weight_decay)
        scalars = [self._weights["slope"], self._noise_logits]  # They are too few to overfit.
        scalar_optimizer = _FusedAdamW(scalars, SCALAR_LEARNING_RATE, weight_decay=0.0)

        step_count = int(np.clip(EPOCH_COUNT * known_count // BATCH_SIZE, MIN_STEPS, MAX_STEPS))
        batches = torch.randint(known_count, (step_count, BATCH_SIZE), generator=self._generator)
        for step, batch in enumerate(batches):
            loss = self._compute_loss(self._known_rows[batch])
            gradients = torch.autograd.grad(loss, weights + scalars)
            learning_rate_factor = 1 - step / step_count
            weight_optimizer.update_parameters(gradients[: len(weights)], learning_rate_factor)
            scalar_optimizer.update_parameters(gradients[len(weights) :], learning_rate_factor)

    @torch.no_grad()
    def iterate_logits(self) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Yield blocks of the rows whose cell is known, with their out-of-fold logits and their label masks."""
        known_folds = self._folds[self._known_rows]
        for fold in known_folds.unique().tolist():
            for rows in self._known_rows[known_folds == fold].split(BLOCK_SIZE):
                logits = self._compute_logits(rows, slice(fold, fold + 1))[0]
                yield rows, logits, self._encode_targets(rows)
