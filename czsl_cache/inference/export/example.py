"""Tags images with the exported model in this directory: python predict.py IMAGE...

It needs only onnxruntime, numpy and Pillow. model.json describes the model's inputs and outputs.
"""

import contextlib
import io
import json
import math
import sys
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from PIL import Image, ImageCms, ImageOps

from czsl_cache.images.bit_depth import reduce_bit_depth
from czsl_cache.images.colour_codes import apply_colour_codes

Image.MAX_IMAGE_PIXELS = 250_000_000  # A phone's JPEG may have 200 megapixels.


def open_image(path: str | Path, min_side: int) -> Image.Image:
    """Return an upright sRGB image, with transparency composited on white."""
    content = Path(path).read_bytes()
    with Image.open(io.BytesIO(content)) as file:
        file.draft(None, (min_side, min_side))  # Decodes a large JPEG at a reduced scale.
        file.load()
        image = reduce_bit_depth(file, content)
        image.getexif().update(file.getexif())
        image = ImageOps.exif_transpose(image)
        profile = file.info.get("icc_profile")
    if not profile:
        image = apply_colour_codes(image, content)

    alpha = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
    if image.mode not in ("L", "CMYK"):
        image = image.convert("RGB")

    with contextlib.suppress(ImageCms.PyCMSError):
        if profile and not ImageCms.getProfileDescription(io.BytesIO(profile)).startswith("sRGB"):
            srgb = ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB") or image
    image = image.convert("RGB")
    return Image.composite(image, Image.new("RGB", image.size, "white"), alpha) if alpha else image


def resize_image(image: Image.Image, size: Any, config: dict[str, Any], box: Any = None) -> np.ndarray:
    """Return the pixels of `image`, or of its region `box`, at `size`. All sizes are (width, height)."""
    width, height = size
    interpolation = Image.Resampling[config["interpolation"].upper()]
    return np.asarray(image.resize((int(width), int(height)), interpolation, box))


def pad_pixels(pixels: np.ndarray, size: Any, fill: Any) -> np.ndarray:
    """Return `pixels` at the centre of a canvas of `size` and of the colour `fill`."""
    canvas_width, canvas_height = size
    height, width, _ = pixels.shape
    top = (canvas_height - height) // 2
    left = (canvas_width - width) // 2
    canvas = np.full((canvas_height, canvas_width, 3), fill, np.uint8)
    canvas[top : top + height, left : left + width] = pixels
    return canvas


def render_aspect_view(image: Image.Image, config: dict[str, Any]) -> np.ndarray:
    """Return the uncropped image, as a grid of about `target_patches` patches."""
    ratio = max(image.size) / min(image.size)
    short_side = max(1, round(math.sqrt(config["target_patches"] / ratio)))
    long_side = min(round(short_side * ratio), config["max_patches"] // short_side)
    grid = (long_side, short_side) if image.width >= image.height else (short_side, long_side)
    return resize_image(image, np.array(grid) * config["patch_size"], config)


def render_pad_view(image: Image.Image, config: dict[str, Any]) -> np.ndarray:
    """Return the uncropped image, on the median colour of its border."""
    source = np.array(image.size)
    size = np.array(config["size"])
    axis = np.argmin(size / source)
    scaled = np.maximum(1, np.round(source * size[axis] / source[axis]))
    pixels = resize_image(image, scaled, config)
    border = np.concatenate([pixels[0], pixels[-1], pixels[:, 0], pixels[:, -1]])
    return pad_pixels(pixels, size, np.median(border, axis=0))


def render_crop_view(image: Image.Image, config: dict[str, Any]) -> np.ndarray:
    """Return the centre crop of the scaled image."""
    source = np.array(image.size)
    scaled = np.broadcast_to(config["resize"], 2)
    mode = config["resize_mode"]
    if mode == "shortest" and isinstance(config["resize"], int):
        scaled = scaled * source // source.min()
    elif mode != "squash":
        ratios = source / scaled
        ratio = ratios.max() if mode == "longest" else ratios.min()
        scaled = np.maximum(1, np.round(source / ratio))

    crop_size = np.minimum(scaled, config["size"])
    start = np.round((scaled - crop_size) / 2)
    left, top = start * source / scaled
    right, bottom = (start + crop_size) * source / scaled
    pixels = resize_image(image, crop_size, config, (left, top, right, bottom))
    return pad_pixels(pixels, config["size"], config["fill"])


def render_view(image: Image.Image, view: str, config: dict[str, Any]) -> np.ndarray:
    """Return the uint8 pixels [height, width, 3] of the model's input `view`."""
    if view == "aspect":
        return render_aspect_view(image, config)
    if view == "pad":
        return render_pad_view(image, config)
    return render_crop_view(image, config)


class Model:
    def __init__(self, directory: Path) -> None:
        self.config = json.loads((directory / "model.json").read_bytes())
        self.session = onnxruntime.InferenceSession(directory / "model.onnx", providers=["CPUExecutionProvider"])

    def predict(self, path: str | Path, tag_novel: bool = False) -> dict[str, Any]:
        """Return the image's most probable pair and each column's tags, with the keys of `czsl predict --json`."""
        config = self.config
        preprocessing = self.config["preprocessing"]
        image = open_image(path, preprocessing["min_decoded_side"])
        inputs = {view: render_view(image, view, preprocessing)[None] for view in config["inputs"]}
        outputs = [batch[0] for batch in self.session.run(config["outputs"], inputs)]
        pairs, *columns, novelty = outputs

        is_novel = bool(novelty > config["novelty_threshold"])
        is_tagged = tag_novel or not is_novel
        result: dict[str, Any] = {"image": str(path), "predictions": [], "columns": {}, "novel": is_novel}
        result["novelty"] = float(novelty)
        if is_tagged and pairs.max() >= config["min_pair_probability"]:
            obj_column, attr_column, *_ = config["columns"]
            objs = obj_column["values"]
            attrs = attr_column["values"]
            attr, obj = divmod(int(pairs.argmax()), len(objs))
            result["predictions"] = [{"attr": attrs[attr], "obj": objs[obj], "probability": float(pairs.max())}]

        for column, probabilities in zip(config["columns"], columns, strict=True):
            is_tag = probabilities >= column["thresholds"]
            is_tag[probabilities.argmax()] = True
            is_tag &= is_tagged & (probabilities >= column["min_probability"])
            result["columns"][column["name"]] = [
                {"label": column["values"][index], "probability": float(probabilities[index])}
                for index in np.argsort(-probabilities, kind="stable")
                if is_tag[index]
            ]
        return result


if __name__ == "__main__":
    model = Model(Path(__file__).parent)
    for argument in sys.argv[1:]:
        print(json.dumps(model.predict(argument)))
