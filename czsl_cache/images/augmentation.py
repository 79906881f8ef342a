"""The random changes that an image gets each time that it trains a backbone."""

import math
import random

import numpy as np
from PIL import Image

from ..settings import Augmentation
from .views import Geometry, compute_border_colour, sample_box

MAX_ROTATION_DEGREES = 5.0
PERSPECTIVE_PROBABILITY = 0.5
MAX_CORNER_SHIFT = 0.25
"""Of a side, towards the centre. torchvision's `RandomPerspective` has the same defaults."""
_CORNERS = np.array([[0, 0], [1, 0], [1, 1], [0, 1]])


def render_augmented_view(
    geometry: Geometry, image: Image.Image, view: str, augmentation: Augmentation, seed: int
) -> np.ndarray:
    """Return the uint8 pixels [height, width, 3] of a view. Those of `aspect` are not packed."""
    if augmentation == "crop" and view == "crop":
        return geometry.render_view(image, f"aug{seed}", "")

    rng = random.Random(seed)
    if augmentation == "crop":
        left, top, right, bottom = sample_box(*image.size, rng)
        image = image.crop((int(left), int(top), math.ceil(right), math.ceil(bottom)))
    pixels = geometry.resize_to_patches(image) if view == "aspect" else geometry.render_view(image, view, "")
    if augmentation != "none" and rng.random() < 0.5:
        pixels = pixels[:, ::-1]
    return _warp_pixels(pixels, rng) if augmentation == "perspective" else pixels


def _warp_pixels(pixels: np.ndarray, rng: random.Random) -> np.ndarray:
    """Apply a random perspective and rotation in one resampling, on the colour of the border."""
    height, width, _ = pixels.shape
    corners = _CORNERS.astype(float)
    if rng.random() < PERSPECTIVE_PROBABILITY:
        shifts = np.reshape([rng.uniform(0, MAX_CORNER_SHIFT) for _ in range(corners.size)], corners.shape)
        corners += (1 - 2 * _CORNERS) * shifts
    angle = math.radians(rng.uniform(-MAX_ROTATION_DEGREES, MAX_ROTATION_DEGREES))
    rotation = np.array([[math.cos(angle), math.sin(angle)], [-math.sin(angle), math.cos(angle)]])
    size = np.array([width, height])
    destinations = ((corners - 0.5) * size) @ rotation + size / 2

    coefficients = _solve_homography(destinations, _CORNERS * size)
    colour = tuple(compute_border_colour(pixels).astype(int).tolist())
    warped = Image.fromarray(pixels).transform(
        (width, height), Image.Transform.PERSPECTIVE, coefficients, Image.Resampling.BILINEAR, fillcolor=colour
    )
    return np.asarray(warped)


def _solve_homography(points: np.ndarray, targets: np.ndarray) -> list[float]:
    """Return the 8 coefficients, in Pillow's order, of the projection that maps four `points` to `targets`."""
    equations = []
    for (x, y), (u, v) in zip(points, targets, strict=True):
        equations.append([x, y, 1, 0, 0, 0, -u * x, -u * y])
        equations.append([0, 0, 0, x, y, 1, -v * x, -v * y])
    return list(np.linalg.solve(equations, targets.ravel()))
