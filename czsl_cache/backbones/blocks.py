"""CLIP's transformer block with frozen weights, shared by the image and text towers."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn

from ..runtime.onednn import Activation, PackedLinear

QUICK_GELU_SCALE = 1.702


class FrozenLinear(nn.Module):
    """A linear map with constant weights.

    The input is `input_scale` times that of the pretrained layer, and the output `output_scale` times.
    """

    weight: Tensor
    bias: Tensor | None

    def __init__(
        self,
        weight: Tensor,
        bias: Tensor | None,
        device: torch.device,
        dtype: torch.dtype,
        input_scale: float = 1.0,
        output_scale: float = 1.0,
    ) -> None:
        super().__init__()
        self.out_features, self.in_features = weight.shape
        if (input_scale, output_scale) != (1, 1):
            weight = (weight * output_scale).div_(input_scale)
            bias = None if bias is None else bias * output_scale
        self.register_buffer("weight", weight.detach().to(device, dtype), persistent=False)
        self.register_buffer("bias", None if bias is None else bias.detach().to(device, dtype), persistent=False)
        self._packed = PackedLinear(self.weight, self.bias)

    def forward(self, x: Tensor, activation: Activation = "none") -> Tensor:
        weight = self.weight
        if self._packed.weight is not weight:  # `Module.to` replaces the buffers.
            self._packed = PackedLinear(weight, self.bias)
        return self._packed(x.to(weight.dtype), activation)


class FrozenLayerNorm(nn.Module):
    """A layer norm with the constant weights `{name}.weight` and `{name}.bias`."""

    weight: Tensor
    bias: Tensor

    def __init__(self, weights: Mapping[str, Tensor], name: str, device: torch.device, eps: float = 1e-5) -> None:
        super().__init__()
        self.eps = eps
        for key in ("weight", "bias"):
            self.register_buffer(key, weights[f"{name}.{key}"].to(device), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.layer_norm(x, x.shape[-1:], self.weight, self.bias, self.eps)


def compute_attention(qkv: Tensor, head_count: int) -> Tensor:
    """Return unmasked self-attention over concatenated queries, keys and values [sequences, tokens, 3 × width]."""
    query, key, value = qkv.unflatten(-1, (3, head_count, -1)).permute(2, 0, 3, 1, 4)
    return attend_heads(query, key, value).transpose(1, 2).flatten(2)


def attend_heads(query: Tensor, key: Tensor, value: Tensor, scale: float | None = None) -> Tensor:
    """Return the result of `scaled_dot_product_attention` without a mask or dropout."""
    if query.is_cpu and query.dtype == torch.bfloat16:  # Explicit products take half the fused kernel's time.
        return (query * (scale or query.shape[-1] ** -0.5) @ key.mT).softmax(-1) @ value
    return nn.functional.scaled_dot_product_attention(query, key, value, scale=scale)


class Block(nn.Module):
    """A residual block with the linear layers `qkv`, `out`, `up` and `down` in `dtype`, and a float32 residual."""

    def __init__(
        self,
        weights: Mapping[str, Tensor],
        prefix: str,
        activation: Activation,
        device: torch.device,
        dtype: torch.dtype,
        eps: float,
    ) -> None:
        def create_linear(name: str, **scales: float) -> FrozenLinear:
            weight = weights[f"{prefix}{name}weight"]
            bias = weights[f"{prefix}{name}bias"]
            return FrozenLinear(weight, bias, device, dtype, **scales)

        super().__init__()
        # QuickGELU is silu(1.702 x) / 1.702. With the constant folded into the weights, it is a fused kernel.
        scale = QUICK_GELU_SCALE if activation == "swish" else 1.0
        self.activation: Activation = activation
        self.norm_1 = FrozenLayerNorm(weights, f"{prefix}ln_1", device, eps)
        self.norm_2 = FrozenLayerNorm(weights, f"{prefix}ln_2", device, eps)
        self.qkv = create_linear("attn.in_proj_")
        self.out = create_linear("attn.out_proj.")
        self.up = create_linear("mlp.c_fc.", output_scale=scale)
        self.down = create_linear("mlp.c_proj.", input_scale=scale)

    def forward(self, x: Tensor, attend: Callable[[Tensor], Tensor], output_rows: Tensor | None = None) -> Tensor:
        """Return the block's output, for `output_rows` only if it is not None.

        `attend` maps the tokens' concatenated queries, keys and values to the attention output.
        """
        attended = attend(self.qkv(self.norm_1(x)))
        if output_rows is not None:
            x = x.index_select(0, output_rows)
            attended = attended.index_select(0, output_rows)
        x = self.out(attended).float().add_(x)
        return self.down(self.up(self.norm_2(x), self.activation)).float().add_(x)


def build_blocks(
    weights: Mapping[str, Tensor], activation: Activation, device: torch.device, dtype: torch.dtype, eps: float = 1e-5
) -> nn.ModuleList:
    """Return the blocks of a state dict with open_clip's keys. The activation `swish` stands for QuickGELU."""
    count = sum(name.startswith("transformer.") and name.endswith("ln_1.weight") for name in weights)
    return nn.ModuleList(
        Block(weights, f"transformer.resblocks.{i}.", activation, device, dtype, eps) for i in range(count)
    )
