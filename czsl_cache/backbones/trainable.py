"""An image tower of which a part is trained: low-rank adapters (LoRA), its last blocks, or all of it."""

import math
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..errors import UserError
from ..settings import FinetuneMode
from .blocks import QUICK_GELU_SCALE, FrozenLinear, attend_heads
from .convert import keep_stem_in_float32
from .tower import ImageTower, get_blocks
from .tuning import DOWN_SUFFIX, UP_SUFFIX

_POSITION_NAMES = ("pos_embed", "positional_embedding")
_FLOAT32_ACTIVATION_COUNT = 3
_HALF_ACTIVATION_COUNT = 18
"""For each channel of a token, a block saves about these many values for the backward pass."""


class _Adapter(NamedTuple):
    """Adds `up` × `down` to a weight."""

    down: Tensor
    up: Tensor


class _QuickGeluFunction(torch.autograd.Function):
    """silu(s x) / s, whose derivative is that of silu at s x: one kernel, where autograd would run five."""

    @staticmethod
    def forward(context: Any, x: Tensor) -> Tensor:
        scaled = x * QUICK_GELU_SCALE
        context.save_for_backward(scaled)
        return F.silu(scaled).div_(QUICK_GELU_SCALE)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        result: Tensor = torch.ops.aten.silu_backward(gradient, *context.saved_tensors)
        return result


class _QuickGelu(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = _QuickGeluFunction.apply(x)
        return output


class _TrainingKernels(TorchFunctionMode):
    """Replaces each `F.linear` of a frozen weight by a `FrozenLinear` plus its adapter, and attention by ours.

    Replacing the modules would miss the attention layers of open_clip, EVA and BEiT, which call `F.linear` on a
    weight themselves.
    """

    def __init__(self, weights: Collection[Tensor], adapters: dict[Tensor, _Adapter], dtype: torch.dtype) -> None:
        super().__init__()
        self._weights = set(weights)
        self._adapters = adapters
        self._dtype = dtype
        self._layers: dict[Tensor, FrozenLinear] = {}

    @property
    def has_unused_adapters(self) -> bool:
        return not self._adapters.keys() <= self._layers.keys()

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is F.linear:
            return self._compute_linear(*args, **kwargs)
        if function is F.scaled_dot_product_attention and len(args) == 3 and _is_plain_attention(**kwargs):
            query, key, value = args
            return attend_heads(query, key, value, kwargs.get("scale"))
        return function(*args, **kwargs)

    def _compute_linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if weight not in self._weights:
            return F.linear(input, weight, bias)
        if weight not in self._layers:
            self._layers[weight] = FrozenLinear(weight, bias, weight.device, self._dtype)
        rows = input.flatten(0, -2).to(self._dtype)
        output: Tensor = self._layers[weight](rows)
        if adapter := self._adapters.get(weight):
            reduced = rows @ adapter.down.to(self._dtype).T
            output.addmm_(reduced, adapter.up.to(self._dtype).T)
        return output.view(*input.shape[:-1], -1)


def _is_plain_attention(attn_mask: Tensor | None = None, scale: float | None = None, **options: object) -> bool:
    return attn_mask is None and not any(options.values())


def _select_self_attention(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    """A forward pre-hook. open_clip's block passes its input thrice, so that the attention would slice its weight."""
    is_self_attention = kwargs.get("k_x") is args[0] and kwargs.get("v_x") is args[0]
    return args, kwargs | {"k_x": None, "v_x": None} if is_self_attention else kwargs


def _convert_open_clip_layers(network: nn.Module) -> None:
    for name, module in list(network.named_modules()):
        if hasattr(module, "in_proj_weight"):
            module.register_forward_pre_hook(_select_self_attention, with_kwargs=True)
        elif type(module).__name__ == "QuickGELU":  # timm has its own class of this name.
            network.set_submodule(name, _QuickGelu())


class TrainableTower:
    """Trains a part of `tower`, which it modifies and moves to `device`. The network stays in evaluation mode.

    Args:
        tower: A frozen tower over the library's network.
        mode: `lora` adapts the weight matrices of the last `block_count` blocks, and `last` trains those blocks.
        block_count: With 0, every block for `lora`, and one for `last`. A convolutional network has stages instead.
        rank: The rank of the adapters.
        device: The device.
        dtype: The dtype of the matrix products.
        has_other_grids: Whether it gets inputs of other sizes. Their positions are interpolated once, so stay frozen.
    """

    def __init__(
        self,
        tower: ImageTower,
        mode: FinetuneMode,
        block_count: int,
        rank: int,
        device: torch.device,
        dtype: torch.dtype,
        has_other_grids: bool = False,
    ) -> None:
        tower.dtype = dtype
        tower.to(device)
        network = tower.network
        if tower.layout is None:
            network.to(memory_format=torch.channels_last)
        self._tower = tower

        block_count = block_count or int(mode == "last")
        is_partial = mode != "all" and block_count > 0
        trained_part = _select_last_blocks(tower, block_count) if is_partial else network
        self._trained_depth = block_count if is_partial else getattr(tower.layout, "depth", 0)
        names = {parameter: name for name, parameter in network.named_parameters()}
        adapters: dict[Tensor, _Adapter] = {}
        self.parameters: dict[str, nn.Parameter] = {}
        """What is trained, under the names of an `Update`."""
        if mode == "lora":
            adapted_part = get_blocks(network) if tower.layout and not is_partial else trained_part
            adapters = {
                weight: self._add_adapter(names[weight], weight, rank) for weight in _find_matrices(adapted_part)
            }
            if not adapters:
                raise UserError("This network has no linear layers for `finetune` = 'lora'. Use 'last' or 'all'.")
        else:
            for parameter in trained_part.parameters():
                if not (has_other_grids and names[parameter] in _POSITION_NAMES):
                    parameter.requires_grad_(True)
                    self.parameters[names[parameter]] = parameter

        body = get_blocks(network) if tower.layout else network
        frozen_weights = [weight for weight in _find_matrices(body) if not weight.requires_grad]
        self._kernels = _TrainingKernels(frozen_weights, adapters, dtype)
        _convert_open_clip_layers(body)
        if tower.layout:  # It keeps the residual stream in float32.
            keep_stem_in_float32(network)

    def _add_adapter(self, name: str, weight: Tensor, rank: int) -> _Adapter:
        """`up` starts at zero, so that training starts from the frozen features."""
        output_size, input_size = weight.shape
        bound = 1 / math.sqrt(input_size)
        down = nn.Parameter(torch.empty(rank, input_size).uniform_(-bound, bound).to(weight.device))
        up = nn.Parameter(weight.new_zeros(output_size, rank))
        self.parameters |= {name + DOWN_SUFFIX: down, name + UP_SUFFIX: up}
        return _Adapter(down, up)

    def __call__(self, images: Tensor, kinds: Collection[str] = ()) -> dict[str, Tensor]:
        """Return `pooled`, and at least the `kinds`, of normalised `images` [N, 3, height, width]."""
        with self._kernels:
            features: dict[str, Tensor] = self._tower(images, kinds)
        if self._kernels.has_unused_adapters:
            raise UserError(
                "This network reads a weight other than as a linear layer. Set `finetune` to 'last' or 'all'."
            )
        return features

    def estimate_activation_bytes(self, pixel_count: int) -> int:
        """Return the memory that the backward pass needs for an image; 0 for a network without a token layout."""
        layout = self._tower.layout
        if layout is None:
            return 0
        token_count = layout.prefix_count + pixel_count // layout.patch_size**2
        channel_bytes = _FLOAT32_ACTIVATION_COUNT * 4 + _HALF_ACTIVATION_COUNT * self._tower.dtype.itemsize
        return self._trained_depth * token_count * layout.width * channel_bytes


def _find_matrices(module: nn.Module) -> Iterator[nn.Parameter]:
    """Yield the weights of the linear maps. open_clip's attention holds its input projection as a parameter."""
    for submodule in module.modules():
        weight = getattr(submodule, "weight" if isinstance(submodule, nn.Linear) else "in_proj_weight", None)
        if weight is not None:
            yield weight


def _select_last_blocks(tower: ImageTower, count: int) -> nn.Module:
    blocks = _list_blocks(tower)
    if count > len(blocks):
        raise UserError(
            f"{count} blocks are to be trained, but {len(blocks)} are known in this network. "
            "Lower `finetune_blocks`, or set `finetune` to 'all'."
        )
    return nn.ModuleList(blocks[-count:])


def _list_blocks(tower: ImageTower) -> list[nn.Module]:
    """Return a transformer's blocks, or the stages of another network of timm or of open_clip's ResNet."""
    if tower.layout:
        return list(get_blocks(tower.network).children())
    network = getattr(tower.network, "trunk", tower.network)
    if hasattr(network, "feature_info"):
        return [network.get_submodule(stage["module"]) for stage in network.feature_info]
    return [stage for name, stage in network.named_children() if name.startswith("layer")]
