"""ULAO's image side: the modules that give its attribute, object and composition embeddings."""

import math

import torch
from torch import Tensor, nn

REDUCER_HIDDEN_SIZE = 768
_POSITION_STD = 0.7
_POSITION_GAIN = 3.0
"""It scales the position logits, and so their learning rate."""


class SummaryAttention(nn.Module):
    """Multi-head attention whose only query is the pooled vector. Its output is initially zero.

    With a single query, the key map can be applied to the query and the value map to the tokens' weighted
    mean, so that no token is projected. With `position_count`, each head learns a logit for each token's position:
    standardised tokens have lost what distinguished their layers.
    """

    def __init__(self, dim: int, width: int, dropout: float, position_count: int = 0) -> None:
        super().__init__()
        self.heads = math.gcd(dim, 8)
        self.query = nn.Linear(dim, dim)
        self.out = _create_zero_linear(dim, dim)
        self.key = nn.Linear(width, dim, bias=False)
        self.value = nn.Linear(width, dim, bias=False)
        self.dropout = nn.Dropout(dropout)
        self.positions = None
        if position_count:  # Random logits start each head on other tokens.
            self.positions = nn.Parameter(_POSITION_STD * torch.randn(self.heads, position_count))

    def forward(self, pooled: Tensor, tokens: Tensor) -> Tensor:
        key = self.key.weight.unflatten(0, (self.heads, -1))
        value = self.value.weight.unflatten(0, (self.heads, -1))
        query = self.query(pooled).unflatten(1, (self.heads, -1)) * key.shape[1] ** -0.5
        # The explicit copies are faster than those that a CPU's batched product makes of a strided operand.
        probes = (query.transpose(0, 1) @ key).transpose(0, 1).contiguous()  # [images, heads, width]
        logits = probes @ tokens.mT
        if self.positions is not None:
            logits = logits + _POSITION_GAIN * self.positions
        means = (logits.softmax(-1) @ tokens).transpose(0, 1).contiguous()  # [heads, images, width]
        attended = (means @ value.mT).transpose(0, 1).flatten(1)
        return self.out(self.dropout(attended))


def build_mixer(dim: int, dropout: float) -> nn.Sequential:
    """Return the map from the two primitives' embeddings to a residual, which is initially zero."""
    mixer = nn.Sequential()
    for input_size in (2 * dim, dim, dim):
        mixer.extend([nn.Linear(input_size, dim), nn.ReLU(), nn.Dropout(dropout)])
    return mixer.append(_create_zero_linear(dim, dim))


def build_reduced_classifier(input_size: int, dim: int, dropout: float) -> nn.Sequential:
    """Return the map from the reduced vectors to the two primitives' residuals, which are initially zero."""
    return nn.Sequential(
        nn.Dropout(dropout),
        nn.Linear(input_size, REDUCER_HIDDEN_SIZE),
        nn.GELU(),
        nn.Dropout(dropout),
        _create_zero_linear(REDUCER_HIDDEN_SIZE, 2 * dim),
    )


def _create_zero_linear(input_size: int, output_size: int) -> nn.Linear:
    linear = nn.Linear(input_size, output_size)
    nn.init.zeros_(linear.weight)
    nn.init.zeros_(linear.bias)
    return linear
