"""What fine-tuning changed in a pretrained backbone, and the file that stores it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from ..storage.documents import compute_short_digest
from ..storage.tensors import compute_tensors_digest, read_tensor_metadata, read_tensors, write_tensors

TUNED_WEIGHTS_FILE = "backbone.safetensors"
DOWN_SUFFIX = ".down"
UP_SUFFIX = ".up"

Update = Mapping[str, Tensor]
"""The tensors that one run trained, by their names in the tower's network. The factors of a weight's low-rank update
have the weight's name with `DOWN_SUFFIX` and `UP_SUFFIX`."""


@dataclass(frozen=True)
class Tuning:
    base: str
    """The name of the pretrained backbone."""
    base_identity: Mapping[str, Any] | None
    """None if `base` is only a timm architecture, of which the first update has every weight."""
    updates: tuple[Update, ...] = ()
    """In order: a fine-tuned backbone can be fine-tuned again."""

    @classmethod
    def read(cls, path: Path) -> Self:
        tensors, metadata = read_tensors(path)
        if "spec" in metadata:  # A run of format 1 or 2 has the entire network.
            return cls(metadata["spec"], None, (tensors,))
        updates: dict[int, dict[str, Tensor]] = {}
        for key, tensor in tensors.items():
            index, _, name = key.partition("/")
            updates.setdefault(int(index), {})[name] = tensor
        return cls(metadata["base"], metadata["base_identity"], tuple(updates[index] for index in sorted(updates)))

    def write(self, path: Path) -> None:
        tensors: dict[str, Tensor] = {}
        for index, update in enumerate(self.updates):
            tensors |= {f"{index}/{name}": tensor for name, tensor in update.items()}
        write_tensors(path, tensors, {"name": self.name, "base": self.base, "base_identity": self.base_identity})

    def write_once(self, directory: Path) -> None:
        """Write the file in `directory`, unless that has one."""
        if not (directory / TUNED_WEIGHTS_FILE).exists():
            self.write(directory / TUNED_WEIGHTS_FILE)

    def with_update(self, update: Update) -> Self:
        return replace(self, updates=(*self.updates, update))

    @cached_property
    def digest(self) -> str:
        """Identifies the weights. It is not computed from merged weights, whose rounding depends on the processor."""
        updates = list(self.updates)
        digest = self.base_identity["weights"] if self.base_identity else compute_tensors_digest(updates.pop(0))
        for update in updates:
            digest = compute_short_digest([digest, sorted(update), compute_tensors_digest(update)], 32)
        return str(digest)

    @property
    def name(self) -> str:
        return f"tuned-{self.digest[:8]}"


def read_tuned_name(path: Path) -> str:
    return str(read_tensor_metadata(path)["name"])


@torch.no_grad()
def merge_update(network: nn.Module, update: Update) -> None:
    """Copy the trained weights into the library's `network`, and add each low-rank update to its weight."""
    weights = network.state_dict()
    for name, tensor in update.items():
        if name in weights:
            weights[name].copy_(tensor)
        elif not name.endswith(DOWN_SUFFIX):
            weight_name = name.removesuffix(UP_SUFFIX)
            weights[weight_name].addmm_(tensor, update[weight_name + DOWN_SUFFIX])
