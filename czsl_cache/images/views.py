"""Rendering the views of an image. It needs no torch, so that decoder processes start quickly."""

import math
import random
import re
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from PIL import Image

VIEW_PATTERN = r"crop|pad|aspect|aug\d+|shift\d+"
MIN_SHIFT_SCALE = 0.8
TARGET_PATCHES = 110
MAX_PATCHES = 120
_CENTRE = (0.5, 0.5)
ResizeMode = Literal["shortest", "longest", "squash"]
Size = int | tuple[int, int]
"""The side of a square, or (height, width)."""


def expand_size(size: Size) -> tuple[int, int]:
    """Return `size` as (height, width)."""
    return (size, size) if isinstance(size, int) else size


def choose_patch_grid(width: int, height: int) -> tuple[int, int]:
    """Return the (rows, columns) of the `aspect` view: about `TARGET_PATCHES`, and at most `MAX_PATCHES`."""
    ratio = max(width, height) / min(width, height)
    short_side = max(1, round(math.sqrt(TARGET_PATCHES / ratio)))
    long_side = min(round(short_side * ratio), MAX_PATCHES // short_side)
    return (short_side, long_side) if width >= height else (long_side, short_side)


def get_patch_grids(packed: Any) -> Any:
    """Return the (rows, columns) of patches [images, 2] of an array or tensor of packed `aspect` views."""
    return packed[:, 0, 0, :2]


def unpack_images(packed: Any, grid: Sequence[int], patch_size: int) -> Any:
    """Return the pixels [images, height, width, 3] of packed `aspect` views that all have this `grid`."""
    rows, columns = grid
    return packed[:, 1 : 1 + rows * columns].reshape(-1, rows * patch_size, columns * patch_size, 3)


class Geometry(NamedTuple):
    """The fields of a backbone's `Preprocess` that determine the uint8 pixels of its views."""

    shape: tuple[int, int]
    interpolation: str
    resize: Size
    resize_mode: ResizeMode
    fill: tuple[int, ...]
    patch_size: int = 0
    """0 if the backbone has no `aspect` view."""

    def get_view_shape(self, view: str) -> tuple[int, int]:
        """Return the first two dimensions of `render_view`'s result."""
        return (1 + MAX_PATCHES, self.patch_size**2) if view == "aspect" else self.shape

    @property
    def min_decoded_side(self) -> int:
        """The `min_side` for `decode_image`. At half of it, CLIP's cosine similarity to a full decode is 0.9986."""
        return 3 * max(self.shape)

    def render_view(self, image: Image.Image, view: str, key: str) -> np.ndarray:
        """Return uint8 pixels [height, width, 3]. N and `key` seed the random views.

        `augN` is a random crop and flip. `shiftN` is `pad` at a random scale and offset, flipped if N is odd.

        The size of the `aspect` view depends on the image, so it is packed into an array of fixed shape: the first
        pixel of row 0 has the numbers of rows and columns of patches, and the image's pixels follow from row 1.
        """
        assert re.fullmatch(VIEW_PATTERN, view), view
        if view == "aspect":
            return self._pack_image(self.resize_to_patches(image))
        if view == "pad":
            return self._pad_image(image)
        if view == "crop":
            return self._crop_centre(image)

        rng = random.Random(f"{key} {view}")
        if view.startswith("shift"):
            pixels = self._pad_image(image, rng.uniform(MIN_SHIFT_SCALE, 1), (rng.random(), rng.random()))
            return pixels[:, ::-1] if int(view.removeprefix("shift")) % 2 else pixels
        height, width = self.shape
        pixels = self._resize_image(image, (width, height), sample_box(*image.size, rng))
        return pixels[:, ::-1] if rng.random() < 0.5 else pixels

    def resize_to_patches(self, image: Image.Image) -> np.ndarray:
        """Return the `aspect` view's pixels [height, width, 3], unpacked."""
        rows, columns = choose_patch_grid(*image.size)
        return self._resize_image(image, (columns * self.patch_size, rows * self.patch_size))

    def _pack_image(self, pixels: np.ndarray) -> np.ndarray:
        packed = np.zeros((*self.get_view_shape("aspect"), 3), np.uint8)
        grid = get_patch_grids(packed[None])[0]
        grid[:] = np.array(pixels.shape[:2]) // self.patch_size
        samples = packed[1:].reshape(-1)
        samples[: pixels.size] = pixels.ravel()
        return packed

    def _resize_image(self, image: Image.Image, size: tuple[int, int], box: Any = None) -> np.ndarray:
        return np.asarray(image.resize(size, Image.Resampling[self.interpolation.upper()], box))

    def _get_scaled_size(self, width: int, height: int) -> tuple[int, int]:
        """Return (width, height) after the resize of open_clip's and timm's evaluation transforms."""
        target_height, target_width = expand_size(self.resize)
        if self.resize_mode == "squash":
            return target_width, target_height
        if self.resize_mode == "shortest" and isinstance(self.resize, int):  # torchvision truncates.
            return int(self.resize * width / min(width, height)), int(self.resize * height / min(width, height))
        ratios = (width / target_width, height / target_height)
        ratio = max(ratios) if self.resize_mode == "longest" else min(ratios)
        return max(1, round(width / ratio)), max(1, round(height / ratio))

    def _crop_centre(self, image: Image.Image) -> np.ndarray:
        """Resample only the region that the centre crop keeps."""
        scaled = np.array(self._get_scaled_size(*image.size))
        height, width = self.shape
        crop_size = np.minimum(scaled, (width, height))
        start = np.round((scaled - crop_size) / 2)
        box = np.concatenate([start * image.size / scaled, (start + crop_size) * image.size / scaled])
        pixels = self._resize_image(image, tuple(crop_size.tolist()), tuple(box.tolist()))
        return self._paste_on_canvas(pixels, self.fill)

    def _pad_image(self, image: Image.Image, scale: float = 1.0, offset: tuple[float, float] = _CENTRE) -> np.ndarray:
        """Return the uncropped image on the median colour of its border, at `scale` times the largest size."""
        height, width = (round(scale * side) for side in self.shape)
        if width / image.width <= height / image.height:
            height = max(1, round(image.height * width / image.width))
        else:
            width = max(1, round(image.width * height / image.height))
        pixels = self._resize_image(image, (width, height))
        return self._paste_on_canvas(pixels, compute_border_colour(pixels), offset)

    def _paste_on_canvas(
        self, pixels: np.ndarray, colour: tuple[int, ...] | np.ndarray, offset: tuple[float, float] = _CENTRE
    ) -> np.ndarray:
        """`offset` has the shares of the margins that lie above and to the left of `pixels`."""
        if pixels.shape[:2] == self.shape:
            return pixels
        canvas = np.full((*self.shape, 3), colour, np.uint8)
        top, left = ((np.array(self.shape) - pixels.shape[:2]) * offset).astype(int)
        canvas[top : top + pixels.shape[0], left : left + pixels.shape[1]] = pixels
        return canvas


def compute_border_colour(pixels: np.ndarray) -> np.ndarray:
    """Return the median colour of the outermost pixels."""
    border = np.concatenate([pixels[0], pixels[-1], pixels[:, 0], pixels[:, -1]])
    return np.asarray(np.median(border, axis=0))


def sample_box(width: int, height: int, rng: random.Random) -> tuple[float, float, float, float]:
    """Return the (left, top, right, bottom) of a random crop."""
    area = width * height * rng.uniform(0.5, 1)
    ratio = math.exp(rng.uniform(math.log(3 / 4), math.log(4 / 3)))
    box_width = min(math.sqrt(area * ratio), width)
    box_height = min(math.sqrt(area / ratio), height)
    left = rng.uniform(0, width - box_width)
    top = rng.uniform(0, height - box_height)
    return left, top, min(left + box_width, width), min(top + box_height, height)
