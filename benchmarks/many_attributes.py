"""Draws a data set with 120 attributes, such as "small dim striped red", for evaluating the attribute shortlist."""

from itertools import product
from pathlib import Path

import click
import numpy as np
from PIL import ImageEnhance, ImageOps

from czsl_cache.data.shapes import HUES, OUTLINES, SIDE, TEXTURES, draw_image
from czsl_cache.storage.tables import write_csv

MARGINS = {"large": 0, "small": SIDE // 3}
BRIGHTNESS_FACTORS = {"bright": 1.0, "dim": 0.5}
IMAGES_PER_PAIR = 7


@click.command()
@click.argument("output_directory", type=click.Path(path_type=Path))
def main(output_directory: Path) -> None:
    """Write the images and their labels.csv into OUTPUT_DIRECTORY, which must not exist."""
    output_directory.mkdir(parents=True)
    rng = np.random.default_rng(0)
    rows = [("image", "attr", "obj")]
    for size, brightness, texture, hue, obj, _ in product(
        MARGINS, BRIGHTNESS_FACTORS, ["plain", *TEXTURES], HUES, OUTLINES, range(IMAGES_PER_PAIR)
    ):
        image = ImageOps.expand(draw_image(f"{texture} {hue}", obj, rng), MARGINS[size], "grey")
        rows.append((f"{len(rows)}.jpg", f"{size} {brightness} {texture} {hue}", obj))
        ImageEnhance.Brightness(image).enhance(BRIGHTNESS_FACTORS[brightness]).save(
            output_directory / rows[-1][0], quality=92
        )
    write_csv(output_directory / "labels.csv", rows)


if __name__ == "__main__":
    main()
