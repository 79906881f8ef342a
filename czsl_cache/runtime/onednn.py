"""Linear maps through torch's private oneDNN operators, with a fallback to `F.linear`.

Packing a constant weight in advance is faster on x86 CPUs: torch otherwise repacks it at every call in bfloat16,
and does not use oneDNN in float32. No other module calls a private torch operator.
"""

import platform
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

Activation = Literal["none", "swish", "gelu", "gelu_tanh"]
ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "none": lambda x: x, "swish": F.silu, "gelu": F.gelu, "gelu_tanh": partial(F.gelu, approximate="tanh"),
}  # fmt: skip
_POST_OPERATIONS = {"gelu": ("gelu", "none"), "gelu_tanh": ("gelu", "tanh")}
_OPERATOR_ERRORS = (AttributeError, RuntimeError, TypeError)
_BATCH_SIZE_HINT = 1024
"""The number of input rows for which oneDNN chooses the layout of a packed weight."""


def _is_supported(weight: Tensor) -> bool:
    if weight.is_cpu and torch.backends.mkldnn.is_available() and platform.machine() in ("x86_64", "AMD64"):
        with suppress(*_OPERATOR_ERRORS):
            if weight.dtype == torch.float32:  # With AVX2, `F.linear` is faster.
                return torch.backends.cpu.get_cpu_capability() == "AVX512"
            return weight.dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return False


class PackedLinear:
    """A linear map with a constant `weight` and `bias`, differentiable with respect to its input."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self.weight = weight
        self.bias = bias
        self.uses_onednn = _is_supported(weight)
        self._packed_weights: dict[bool, Tensor] = {}

    def __call__(self, x: Tensor, activation: Activation = "none") -> Tensor:
        if self.uses_onednn and x.requires_grad and torch.is_grad_enabled():
            return ACTIVATIONS[activation](_PackedProduct.apply(x, self))
        return self.compute_product(x, activation)

    def compute_product(self, x: Tensor, activation: Activation = "none", transposed: bool = False) -> Tensor:
        """Apply the map, or with `transposed` its adjoint. A failure of oneDNN disables it for this map."""
        weight = self.weight.T if transposed else self.weight
        bias = None if transposed else self.bias
        if self.uses_onednn:
            with suppress(*_OPERATOR_ERRORS):
                if transposed not in self._packed_weights:
                    packed = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), _BATCH_SIZE_HINT)
                    self._packed_weights[transposed] = packed
                operation, algorithm = _POST_OPERATIONS.get(activation, (activation, ""))
                packed = self._packed_weights[transposed]
                return torch.ops.mkldnn._linear_pointwise(x, packed, bias, operation, [], algorithm)
        result = ACTIVATIONS[activation](F.linear(x, weight, bias))
        self.uses_onednn = False  # After `F.linear`, so that an invalid input does not disable oneDNN.
        return result


class _PackedProduct(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, linear: PackedLinear) -> Tensor:
        context.linear = linear
        result = linear.compute_product(x)
        return result.detach()  # `F.linear` may return a view, which autograd forbids modifying in place.

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return context.linear.compute_product(gradient.contiguous(), transposed=True), None
