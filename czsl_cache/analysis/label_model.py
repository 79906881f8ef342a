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


class LabelModel:
    """One small network for each fold, trained together; each sees only the rows of the other folds.

    The inputs are a row's probe scores, their mean over its unit, and its labels in the other columns. The labels of
    the unit's other rows are no input, because a product's photos share their errors.

    The likelihood mixes the network's prediction with two kinds of label noise, whose rates are fitted too: a uniformly
    random value, and a value drawn from the column's frequencies. A wrong label then has a bounded gradient.
    """

    def __init__(
        self, column: Column, others: Sequence[Column], probe: ProbeScores, units: np.ndarray, folds: np.ndarray
    ) -> None:
        device = probe.scores.device
        value_count = len(column.values)
        fold_count = int(folds.max()) + 1
        self.column = column
        self._generator = torch.Generator().manual_seed(0)
        self._targets, self._units, self._folds, self._known_rows = (
            torch.from_numpy(array).to(device).long()
            for array in (column.targets, units, folds, np.flatnonzero(column.is_known))
        )
        scores = probe.scores.float()
        # A rare value's scores vary less. Dividing by the root of their deviation makes them about as steep as logits.
        covariance = scores.T @ scores / len(scores)
        value_variances = (probe.basis * (covariance @ probe.basis)).sum(0).clamp(min=1e-12)
        self._skip = probe.basis * value_variances.pow(-0.25) * value_variances.sqrt().mean().rsqrt()
        variances = covariance.diagonal().clamp(min=1e-12)
        self._scores = scores
        self._scale = variances.pow(-0.25) * variances.sqrt().mean().rsqrt()
        sums = scores.new_zeros(int(units.max()) + 1, scores.shape[1]).index_add_(0, self._units, scores)
        self._unit_scores = sums / torch.bincount(self._units)[:, None]

        # Embedding 0 stands for padding and for a blank cell.
        offsets = np.cumsum([1, *(len(other.values) for other in others)])
        indices = [np.where(o.targets == UNKNOWN, 0, o.targets + offsets[i]) for i, o in enumerate(others)]
        self._other_labels = torch.from_numpy(np.hstack([np.zeros((len(units), 1), int), *indices])).to(device)
        frequencies = torch.from_numpy((column.count_values() + 1) / (len(self._known_rows) + 2)).float().to(device)
        self._prior = frequencies.logit() if column.is_multi_label else frequencies.log()
        self._noise = torch.stack([torch.full_like(frequencies, 1 / value_count), frequencies / frequencies.sum()])

        input_size = 2 * scores.shape[1]
        initial = {
            "input": torch.randn(input_size, HIDDEN_SIZE, generator=self._generator) / input_size**0.5,
            "embeddings": torch.zeros(offsets[-1], HIDDEN_SIZE),
            "hidden_bias": torch.zeros(1, HIDDEN_SIZE),
            "output": torch.zeros(HIDDEN_SIZE, value_count),
            "bias": torch.zeros(1, value_count),
            "slope": torch.ones(1, 1),
        }
        self._weights = {name: w.repeat(fold_count, 1, 1).to(device).requires_grad_() for name, w in initial.items()}
        self._noise_logits = torch.full((2,), -2.0, device=device, requires_grad=True)

    @property
    def noise_rate(self) -> float:
        """The fitted fraction of wrong labels."""
        return MAX_NOISE_RATE * float(self._noise_logits.detach().sigmoid().sum())

    def _encode_targets(self, rows: Tensor) -> Tensor:
        """Return the mask [rows, values] of the labels."""
        mask = torch.zeros(len(rows), len(self.column.values) + 1, dtype=torch.bool, device=rows.device)
        return mask.scatter_(1, self._targets[rows] + 1, True)[:, 1:]

    def _compute_logits(self, rows: Tensor, folds: slice = slice(None)) -> Tensor:
        """Return [folds, rows, values]."""
        weights = {name: value[folds] for name, value in self._weights.items()}
        scores = self._scores[rows]
        inputs = torch.cat([scores * self._scale, self._unit_scores[self._units[rows]] * self._scale], 1)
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
        """Train with torch's functional AdamW, whose optimizer classes would import the compiler."""
        parameters = [*self._weights.values(), self._noise_logits]
        known_count = len(self._known_rows)
        means, squares = ([torch.zeros_like(parameter) for parameter in parameters] for _ in range(2))
        steps = [parameter.new_zeros(()) for parameter in parameters]
        step_count = int(np.clip(EPOCH_COUNT * known_count // BATCH_SIZE, MIN_STEPS, MAX_STEPS))
        decay = min(WEIGHT_DECAY_ROWS / known_count, MAX_WEIGHT_DECAY)
        # The last two parameters, the slope and the noise logits, are too few to overfit.
        groups = (slice(-2), LEARNING_RATE, decay), (slice(-2, None), SCALAR_LEARNING_RATE, 0.0)
        for step, batch in enumerate(torch.randint(known_count, (step_count, BATCH_SIZE), generator=self._generator)):
            gradients = [
                g.contiguous() for g in torch.autograd.grad(self._compute_loss(self._known_rows[batch]), parameters)
            ]
            for group, learning_rate, weight_decay in groups:
                with torch.no_grad():
                    adam(
                        parameters[group], gradients[group], means[group], squares[group], [], steps[group],
                        fused=True, decoupled_weight_decay=True, lr=learning_rate * (1 - step / step_count), beta1=0.9,
                        beta2=0.999, weight_decay=weight_decay, eps=1e-8, amsgrad=False, maximize=False,
                    )  # fmt: skip

    @torch.no_grad()
    def iterate_logits(self) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Yield blocks of the rows whose cell is known, with their out-of-fold logits and their label masks."""
        for fold in self._folds[self._known_rows].unique().tolist():
            for rows in self._known_rows[self._folds[self._known_rows] == fold].split(BLOCK_SIZE):
                yield rows, self._compute_logits(rows, slice(fold, fold + 1))[0], self._encode_targets(rows)
