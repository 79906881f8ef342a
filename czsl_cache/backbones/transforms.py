"""A backbone's preprocessing parameters."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np
from PIL import Image

from ..images.decoding import decode_image
from ..images.views import Geometry, ResizeMode, Size, expand_size


def normalize_size(size: int | tuple[int, ...] | list[int]) -> Size:
    """Return a square size as one integer, and any other as (height, width)."""
    if isinstance(size, int):
        return size
    height, width = size
    return height if height == width else (height, width)


@dataclass(frozen=True)
class Preprocess:
    """All that determines a backbone's input. The field names are hashed into the cache's identity."""

    size: Size
    mean: tuple[float, ...]
    std: tuple[float, ...]
    interpolation: str
    resize: Size
    """The size to which `resize_mode` scales an image before the centre crop."""
    version: int = 1
    """Incremented whenever decoding or a view gives different pixels."""
    resize_mode: ResizeMode = "shortest"
    fill: tuple[int, ...] = (0, 0, 0)
    """The colour of any part of the `crop` view that the scaled image does not cover."""
    patch_size: int = 0
    """Of a transformer that accepts any grid of patches, else 0. The weights determine it, so it is not hashed."""

    def to_identity(self) -> dict[str, Any]:
        """Return the fields as JSON values. `resize_mode` and `fill` are omitted at their defaults."""
        optional = {"resize_mode": Preprocess.resize_mode, "fill": Preprocess.fill}
        return {key: value for key, value in asdict(self).items() if key != "patch_size" and optional.get(key) != value}

    @classmethod
    def from_identity(cls, identity: Mapping[str, Any]) -> Self:
        return cls(**{**identity, **{name: tuple(v) for name, v in identity.items() if isinstance(v, list)}})

    @property
    def shape(self) -> tuple[int, int]:
        """(height, width) of every view but `aspect`."""
        return expand_size(self.size)

    @property
    def geometry(self) -> Geometry:
        return Geometry(self.shape, self.interpolation, self.resize, self.resize_mode, self.fill, self.patch_size)

    def decode_image(self, content: bytes) -> Image.Image:
        """Decode a file's content at a resolution that suffices for every view."""
        return decode_image(content, self.geometry.min_decoded_side)

    def render_view(self, image: Image.Image, view: str, key: str = "") -> np.ndarray:
        """Return a view's uint8 pixels [height, width, 3]. `key` seeds the random views."""
        return self.geometry.render_view(image, view, key)
