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


def open_image(path: str | Path, min_side: int) -> Image.Image:
    """Return an upright sRGB image, with transparency composited on white."""
    with Image.open(path) as file:
        file.draft(None, (min_side, min_side))  # Decodes a large JPEG at a reduced scale.
        image = ImageOps.exif_transpose(file)
        profile = file.info.get("icc_profile")
    if image.mode.startswith("I"):  # 16-bit greyscale.
        image = Image.fromarray(np.rint(np.asarray(image) / 257).astype(np.uint8))
    alpha = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
    image = image if image.mode in ("L", "CMYK") else image.convert("RGB")
    with contextlib.suppress(ImageCms.PyCMSError):
        if profile and not ImageCms.getProfileDescription(io.BytesIO(profile)).startswith("sRGB"):
            srgb = ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB") or image
    image = image.convert("RGB")
    return Image.composite(image, Image.new("RGB", image.size, "white"), alpha) if alpha else image


def render_view(image: Image.Image, view: str, config: dict[str, Any]) -> np.ndarray:
    """Return the uint8 pixels [height, width, 3] of the model's input `view`. Sizes are (width, height)."""

    def resize_image(size: Any, box: Any = None) -> np.ndarray:
        width, height = map(int, size)
        return np.asarray(image.resize((width, height), Image.Resampling[config["interpolation"].upper()], box))

    source = np.array(image.size)
    size = np.array(config["size"])
    if view == "aspect":  # The whole image, as a grid of about `target_patches` patches.
        ratio = source.max() / source.min()
        short_side = max(1, round(math.sqrt(config["target_patches"] / ratio)))
        long_side = min(round(short_side * ratio), config["max_patches"] // short_side)
        grid = (long_side, short_side) if image.width >= image.height else (short_side, long_side)
        return resize_image(np.array(grid) * config["patch_size"])
    if view == "pad":  # The whole image, on the median colour of its border.
        axis = np.argmin(size / source)
        pixels = resize_image(np.maximum(1, np.round(source * size[axis] / source[axis])))
        fill = np.median(np.concatenate([pixels[0], pixels[-1], pixels[:, 0], pixels[:, -1]]), axis=0)
    else:  # The centre crop of the scaled image.
        scaled = np.broadcast_to(config["resize"], 2)
        mode = config["resize_mode"]
        if mode == "shortest" and isinstance(config["resize"], int):
            scaled = scaled * source // source.min()
        elif mode != "squash":
            scaled = np.maximum(1, np.round(source / (max if mode == "longest" else min)(source / scaled)))
        crop_size = np.minimum(scaled, size)
        start = np.round((scaled - crop_size) / 2)
        box = *(start * source / scaled), *((start + crop_size) * source / scaled)
        pixels = resize_image(crop_size, box)
        fill = config["fill"]
    canvas = np.full((size[1], size[0], 3), fill, np.uint8)
    top, left = (size[::-1] - pixels.shape[:2]) // 2
    canvas[top : top + pixels.shape[0], left : left + pixels.shape[1]] = pixels
    return canvas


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
        pairs, *columns, novelty = (output[0] for output in self.session.run(config["outputs"], inputs))
        is_novel = bool(novelty > config["novelty_threshold"])
        is_tagged = tag_novel or not is_novel
        result: dict[str, Any] = {"image": str(path), "predictions": [], "columns": {}, "novel": is_novel}
        if is_tagged and pairs.max() >= config["min_pair_probability"]:
            objs, attrs = (column["values"] for column in config["columns"][:2])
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
