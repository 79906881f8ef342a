"""The interface of a backbone."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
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
from .convert import optimize_for_inference
from .spec import BackboneSpec
from .text import TextEncoder
from .token_features import TokenLayout
from .tower import ImageTower, find_token_layout, is_resizable, resize_network
from .transforms import Preprocess
from .tuning import Tuning

MAX_INPUT_SIZE = 1024


class Backbone(ABC):
    name: str
    spec: BackboneSpec
    architecture: Any
    """A JSON description of the properties that the weights do not determine, such as the activation."""
    preprocess: Preprocess
    layout: TokenLayout | None = None
    """The tokens of a vision transformer."""
    is_resized = False
    """Whether the input size differs from the library's, so that its transform does not apply."""
    tuning: Tuning | None = None
    """Of a fine-tuned backbone, whose weights include it."""

    @abstractmethod
    def get_weights(self) -> Mapping[str, Tensor]:
        """Return the library's state dict, which identifies the backbone."""

    @abstractmethod
    def create_tower(self) -> ImageTower:
        """Return a tower over the library's own image network, on the CPU. Modifying it modifies the backbone."""

    @abstractmethod
    def compute_reference(self, images: Tensor) -> Tensor:
        """Return the pooled features of the library's float32 forward pass, on the CPU."""

    def create_inference_tower(self, device: torch.device, dtype: torch.dtype) -> ImageTower:
        return optimize_for_inference(self.create_tower(), device, dtype)

    def create_text_tower(self, device: torch.device, dtype: torch.dtype) -> TextEncoder | None:
        return None

    def transform_image(self, image: Image.Image) -> Tensor:
        """Return the network's input [3, height, width] from the library's evaluation transform."""
        pixels = self.preprocess.render_view(image, "crop")
        return normalize_pixels(torch.tensor(pixels[None].copy()), self.preprocess)[0]

    def save_companions(self, store_directory: Path) -> None:  # noqa: B027
        """Write the files that training needs in addition to the features, such as the text tower."""

    @cached_property
    def identity(self) -> dict[str, Any]:
        """Everything that determines the features, except device and precision."""
        weights = self.tuning.digest if self.tuning else compute_tensors_digest(self.get_weights())
        parts = {"weights": weights, "architecture": self.architecture, "preprocess": self.preprocess.to_identity()}
        return json.loads(json.dumps(parts))

    def restore_identity(self, identity: Mapping[str, Any]) -> None:
        """Compute features as the store with this `identity` did, regardless of the library's defaults."""
        self.preprocess = Preprocess.from_identity({**identity["preprocess"], "patch_size": self.preprocess.patch_size})
        vars(self).pop("identity", None)

    @cached_property
    def cpu_batch_size(self) -> int:
        """A batch's activations should fit in the processor's caches."""
        if self.layout is None:
            return 32
        token_count, _ = self.spec.shapes["tokens"]
        return 64 if token_count < 100 else 8

    def detect_layout(self, network: torch.nn.Module) -> None:
        """If `network` is a vision transformer, provide the kinds that derive from tokens, and the `aspect` view."""
        if layout := find_token_layout(network, self.preprocess.shape):
            self.set_layout(layout, is_resizable(network))

    def set_layout(self, layout: TokenLayout, has_aspect_view: bool) -> None:
        self.layout = layout
        self.spec = replace(self.spec, shapes=self.spec.shapes | layout.get_shapes(), has_aspect_view=has_aspect_view)
        if has_aspect_view:
            self.preprocess = replace(self.preprocess, patch_size=layout.patch_size)

    def set_input_size(self, size: int) -> None:
        """Take inputs of `size` × `size` pixels, with interpolated positions, or raise `UserError`."""
        if self.layout is None or not self.spec.has_aspect_view:
            raise UserError(f"{self.name} has a fixed input size. Only a vision transformer's name takes @SIZE.")
        patch_size = self.layout.patch_size
        if size % patch_size or not 0 < size <= MAX_INPUT_SIZE:
            raise UserError(
                f"The input size of {self.name} must be a multiple of {patch_size}, up to {MAX_INPUT_SIZE}; got {size}."
            )
        network = self.create_tower().network
        resize_network(network, self.layout, (size // patch_size, size // patch_size))
        resize = size * min(expand_size(self.preprocess.resize)) // min(self.preprocess.shape)
        self.preprocess = replace(self.preprocess, size=size, resize=resize)
        self.detect_layout(network)
        self.is_resized = True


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
