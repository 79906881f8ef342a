"""The interface of a backbone."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from ..errors import UserError
from ..images.views import expand_size
from ..storage.tensors import compute_tensors_digest
from .library_tower import find_token_layout, is_resizable, resize_network
from .text import TextEncoder
from .token_features import TokenLayout
from .transforms import Preprocess

MAX_INPUT_SIZE = 1024
Encoder = Callable[[Tensor, Collection[str]], dict[str, Tensor]]
"""Maps normalised images [N, 3, height, width] and feature kinds to those features and `pooled`."""


class Backbone(ABC):
    name: str
    network: torch.nn.Module
    architecture: Any
    """A JSON description of the properties that the weights do not determine, such as the activation."""
    preprocess: Preprocess
    shapes: dict[str, tuple[int, ...]]
    """The shape of an image's features, for each kind. Every backbone has `pooled`."""
    float32_kinds: frozenset[str] = frozenset()
    """The kinds for which bfloat16 is not precise enough."""
    has_text = False
    """Whether the text tower is causal, as CLIP's is, and so encodes learnable prompts."""
    has_fixed_text = False
    """Whether there is a text tower that encodes only fixed prompts, as SigLIP's does."""
    batch_size = 32
    """The batch size on a CPU, where activations should fit in the processor's caches."""
    is_resized = False
    """Whether the input size differs from the library's, so that its transform does not apply."""
    layout: TokenLayout | None = None
    """Of a vision transformer."""
    transformer: torch.nn.Module
    """The part of `network` that `layout` describes."""

    @property
    def has_text_encoder(self) -> bool:
        return self.has_text or self.has_fixed_text

    @property
    def has_aspect_view(self) -> bool:
        return self.preprocess.patch_size > 0

    def add_token_kinds(self, network: torch.nn.Module) -> None:
        """If `network` is a vision transformer, provide the kinds that derive from tokens, and the `aspect` view."""
        if layout := find_token_layout(network, self.preprocess.shape):
            self.transformer = network
            self.set_layout(layout, is_resizable(network))

    def set_layout(self, layout: TokenLayout, has_aspect_view: bool) -> None:
        self.layout = layout
        self.shapes = self.shapes | layout.get_shapes()
        self.batch_size = 64 if self.shapes["tokens"][0] < 100 else 8
        self.float32_kinds = frozenset({"tokens"})  # With ViT-L/14, their cosine to float32 can fall to 0.997.
        if has_aspect_view:
            self.preprocess = replace(self.preprocess, patch_size=layout.patch_size)

    def set_input_size(self, size: int) -> None:
        """Take inputs of `size` × `size` pixels, with interpolated positions, or raise `UserError`."""
        if not (self.layout and (patch_size := self.preprocess.patch_size)):
            raise UserError(f"{self.name} has a fixed input size. Only a vision transformer's name takes @SIZE.")
        if size % patch_size or not 0 < size <= MAX_INPUT_SIZE:
            raise UserError(
                f"The input size of {self.name} must be a multiple of {patch_size}, up to {MAX_INPUT_SIZE}; got {size}."
            )
        resize_network(self.transformer, self.layout, (size // patch_size,) * 2)
        resize = size * min(expand_size(self.preprocess.resize)) // min(self.preprocess.shape)
        self.preprocess = replace(self.preprocess, size=size, resize=resize)
        self.add_token_kinds(self.transformer)
        self.is_resized = True

    @abstractmethod
    def reference(self, images: Tensor) -> Tensor:
        """Return the pooled features of the library's float32 forward pass, on the CPU."""

    def transform(self, image: Image.Image) -> Tensor:
        """Return the network's input [3, height, width] from the library's evaluation transform."""
        return normalize_pixels(torch.tensor(self.preprocess.view(image, "crop", "")[None].copy()), self.preprocess)[0]

    def restore(self, identity: Mapping[str, Any]) -> None:
        """Compute features as the store with this `identity` did, regardless of the library's defaults."""
        self.preprocess = Preprocess.from_identity({**identity["preprocess"], "patch_size": self.preprocess.patch_size})
        vars(self).pop("identity", None)

    @abstractmethod
    def encoder(self, device: torch.device, dtype: torch.dtype) -> Encoder:
        """Return the optimised forward pass for `device` and `dtype`."""

    def text_tower(self, device: torch.device, dtype: torch.dtype) -> TextEncoder | None:
        return None

    def save_companions(self, store_directory: Path) -> None:  # noqa: B027
        """Write the files that training needs in addition to the features, such as the text tower."""

    @cached_property
    def identity(self) -> dict[str, Any]:
        """Everything that determines the features, except device and precision."""
        weights = compute_tensors_digest(self.network.state_dict())
        parts = {"weights": weights, "architecture": self.architecture, "preprocess": self.preprocess.to_identity()}
        return json.loads(json.dumps(parts))


@cache
def _get_row_statistics(preprocess: Preprocess, width: int, device: torch.device) -> Tensor:
    """Cached, because copying a new host tensor to a GPU synchronises. Tiling along a row vectorises."""
    return (255 * torch.tensor([preprocess.mean, preprocess.std])).repeat(1, width).to(device)


def normalize_pixels(pixels: Tensor, preprocess: Preprocess) -> Tensor:
    """Convert uint8 pixels [N, H, W, 3] to normalised float32 [N, 3, H, W] in channels-last memory format."""
    mean, std = _get_row_statistics(preprocess, pixels.shape[2], pixels.device)
    return pixels.flatten(2).float().sub_(mean).div_(std).view(pixels.shape).permute(0, 3, 1, 2)


@contextmanager
def report_load_errors(name: str) -> Iterator[None]:
    """Raise `UserError` if a network cannot be built or downloaded."""
    try:
        yield
    except (RuntimeError, OSError, ValueError, ImportError, UnpicklingError) as error:
        reason = str(error).partition("\n")[0][:300]
        raise UserError(
            f"Could not load the backbone '{name}': {reason}\nCheck the name. The first use of a backbone "
            "downloads its weights from huggingface.co."
        ) from error


@contextmanager
def refuse_unsupported(name: str) -> Iterator[None]:
    """Raise `UserError` if a network that loaded cannot encode a batch of fixed-size RGB images."""
    try:
        yield
    except (RuntimeError, ValueError, TypeError, AttributeError, LookupError, AssertionError) as error:
        reason = f"{type(error).__name__}: {error}".partition("\n")[0][:300]
        raise UserError(
            f"The backbone '{name}' is not supported: it does not map RGB images of a fixed size to vectors ({reason})."
        ) from error
