"""A head's state, including the tensors that `prepare` creates and that a newly built head therefore lacks."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn

from ..errors import UserError
from .base import Batch, Head


@torch.no_grad()
def prepare_head(head: Head, batches: Iterator[Batch]) -> None:
    """Call `head.prepare`, and make a buffer of each plain tensor attribute that it sets, so that runs store it."""
    parameters = set(head.parameters())
    previous = {key: (tensor, tensor._version) for key, tensor in _collect_plain_tensors(head).items()}
    head.prepare(batches)

    if new_names := [name for name, parameter in head.named_parameters() if parameter not in parameters]:
        raise UserError(
            f"`prepare` of {type(head).__name__} creates the parameter `{new_names[0]}`, which would be neither "
            "trained nor loaded. Create it in `__init__`, and fill it with `copy_` in `prepare`."
        )
    for (module, name), tensor in _collect_plain_tensors(head).items():
        previous_tensor, previous_version = previous.get((module, name), (None, None))
        if tensor is not previous_tensor or tensor._version != previous_version:
            _set_buffer(module, name, tensor)


def load_state(module: nn.Module, state: Mapping[str, Tensor], device: torch.device) -> None:
    """Load `state` strictly, after giving `module` each buffer that it lacks or has with another shape or type."""
    parameter_names = {name for name, _ in module.named_parameters(remove_duplicate=False)}
    submodules = dict(module.named_modules(remove_duplicate=False))
    current = module.state_dict()
    for key in sorted(state.keys() - parameter_names):
        stored = state[key]
        owner_name, _, name = key.rpartition(".")
        is_compatible = key in current and (current[key].shape, current[key].dtype) == (stored.shape, stored.dtype)
        if owner_name in submodules and not is_compatible:
            _set_buffer(submodules[owner_name], name, torch.empty_like(stored, device=device))
    module.load_state_dict(state)


def _collect_plain_tensors(head: Head) -> dict[tuple[nn.Module, str], Tensor]:
    return {
        (module, name): value
        for module in head.modules()
        for name, value in vars(module).items()
        if isinstance(value, Tensor)
    }


def _set_buffer(module: nn.Module, name: str, tensor: Tensor) -> None:
    if hasattr(module, name):
        delattr(module, name)
    module.register_buffer(name, tensor)
