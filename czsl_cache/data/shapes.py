"""The built-in data set `shapes`: colours and textures on cluttered outlines, drawn from a seed."""

import colorsys
import math
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from ..runtime.logging import logger
from ..storage.atomic import write_file
from ..storage.tables import format_csv

SIDE = 128
_DISC_COUNT = 7
HUES = {"red": 0.0, "orange": 0.075, "yellow": 0.15, "green": 0.33, "blue": 0.62, "purple": 0.78}
TEXTURES: dict[str, Callable[[np.ndarray, np.ndarray], np.ndarray]] = {
    "striped": lambda u, v: u % 1 < 0.5,
    "dotted": lambda u, v: np.hypot(u % 1 - 0.5, v % 1 - 0.5) < 0.28,
    "checkered": lambda u, v: (u % 1.5 < 0.75) ^ (v % 1.5 < 0.75),
    "wavy": lambda u, v: (u + 0.3 * np.sin(4 * v)) % 1 < 0.4,
}


def _create_polygon(corner_count: int, inner_radius: float = 1.0) -> np.ndarray:
    points = np.exp(2j * math.pi * np.arange(corner_count) / corner_count) * -1j
    points[1::2] *= inner_radius
    return points


_ARM = np.array([1 - 0.3j, 1 + 0.3j, 0.3 + 0.3j])
OUTLINES = {
    "circle": 0.85 * _create_polygon(48),
    "triangle": _create_polygon(3),
    "square": _create_polygon(4) * np.exp(0.25j * math.pi),
    "pentagon": _create_polygon(5),
    "hexagon": _create_polygon(6),
    "star": _create_polygon(10, 0.48),
    "cross": np.concatenate([_ARM * 1j**turn for turn in range(4)]),
    "arrow": np.array([1, 0.1 + 0.75j, 0.1 + 0.3j, -1 + 0.3j, -1 - 0.3j, 0.1 - 0.3j, 0.1 - 0.75j]),
}


def _sample_colour(hue: float, rng: np.random.Generator) -> np.ndarray:
    return 255 * np.array(colorsys.hsv_to_rgb(hue % 1, rng.uniform(0.6, 1), rng.uniform(0.7, 1)))


def draw_image(attr: str, obj: str, rng: np.random.Generator) -> Image.Image:
    """`attr` ends in a colour, starts with a texture, or both. The background has discs of other colours."""
    image = _draw_background(rng)
    fill = _draw_fill(attr, rng)
    mask = _draw_mask(obj, rng)
    image.paste(fill, mask=mask)
    return image


def _draw_background(rng: np.random.Generator) -> Image.Image:
    tint = rng.integers(-15, 15, 3)
    brightness = rng.integers(60, 220)
    image = Image.new("RGB", (SIDE, SIDE), tuple(tint + brightness))

    centres = rng.uniform(0, SIDE, (2, _DISC_COUNT)).T
    radii = rng.uniform(3, 10, _DISC_COUNT)
    for (x, y), radius in zip(centres, radii, strict=True):
        colour = _sample_colour(rng.random(), rng)
        ImageDraw.Draw(image).circle((x, y), radius, tuple(colour.astype(int)))
    return image


def _draw_fill(attr: str, rng: np.random.Generator) -> Image.Image:
    texture = attr.split()[0]
    colour = attr.split()[-1]
    hue = HUES[colour] + rng.normal(0, 0.012) if colour in HUES else rng.random()
    fill = np.full((SIDE, SIDE, 3), _sample_colour(hue, rng))
    if texture in TEXTURES:
        y, x = np.mgrid[:SIDE, :SIDE]
        plane = (x + 1j * y) * np.exp(2j * math.pi * rng.random()) / rng.uniform(9, 15)
        fill[TEXTURES[texture](plane.real, plane.imag)] = rng.choice([20, 240])
    return Image.fromarray(fill.astype(np.uint8))


def _draw_mask(obj: str, rng: np.random.Generator) -> Image.Image:
    """The outline is drawn at twice the size and then reduced, which antialiases it."""
    radius = rng.uniform(0.27, 0.42) * SIDE
    centre = complex(*rng.uniform(radius, SIDE - radius, 2))
    points = 2 * (centre + radius * OUTLINES[obj] * np.exp(1j * rng.normal(0, 0.35)))
    mask = Image.new("L", (2 * SIDE, 2 * SIDE))
    ImageDraw.Draw(mask).polygon([(point.real, point.imag) for point in points], 255)
    return mask.reduce(2)


def draw_shapes(labels: Path, images_per_pair: int = 18) -> None:
    """Write the images, then `labels`, whose presence marks the data set as complete."""
    logger.info(f"Drawing the shapes data set in {labels.parent}")
    (labels.parent / "images").mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(0)
    rows = [("image", "attr", "obj", "set")]
    for attr_index, attr in enumerate([*HUES, *TEXTURES]):
        for obj_index, obj in enumerate(OUTLINES):
            # Each attribute has one unseen pair in val and one in test.
            held_out_split = {0: "val", 3: "test"}.get((attr_index + obj_index) % len(OUTLINES))
            if held_out_split:
                splits = [held_out_split] * images_per_pair
            else:
                splits = ["train"] * (images_per_pair - 4) + ["val", "test"] * 2
            for number, split in enumerate(splits):
                image_name = f"images/{attr}_{obj}_{number}.jpg"
                draw_image(attr, obj, rng).save(labels.parent / image_name, quality=92)
                rows.append((image_name, attr, obj, split))
    write_file(labels, format_csv(rows))
