"""Converting PIL images and arrays to what `decode_image` returns for the equivalent file."""

import io
import threading
from pathlib import Path

import numpy as np
from PIL import Image, ImageFile

from ..errors import UserError
from .bit_depth import has_inferred_white_level, reduce_bit_depth
from .decoding import FORMATS, MAX_PIXELS, ImageReadError, apply_metadata, read_image_bytes

_MAX_FLOAT_ERROR = 0.25
"""Resampling leaves floating-point pixels up to this far outside [0, 1]."""
_load_lock = threading.Lock()
"""Pillow's lazy loading is not thread-safe, and callers may share an image between threads."""


def snapshot_pil_image(image: Image.Image) -> bytes | Image.Image:
    """Return the file content of an image that is not loaded yet, or otherwise its pixels in sRGB.

    The result does not reference `image`, which the caller may then close. Raise `ImageReadError` if it is damaged.
    """
    with _load_lock:
        try:
            is_unloaded = isinstance(image, ImageFile.ImageFile) and image.tile and not image.tell()
            file = getattr(image, "fp", None)
            if is_unloaded and image.format in (*FORMATS, "MPO") and file:
                file.seek(0)
                return bytes(file.read())
            _check_size(*image.size)
            image.load()
        except (OSError, ValueError, SyntaxError, AssertionError) as error:
            raise ImageReadError(f"closed or damaged: {error}") from error
    return apply_metadata(_reduce_loaded_image(image), image)


def _reduce_loaded_image(image: Image.Image) -> Image.Image:
    if image.mode == "F" or image.mode.startswith("I"):
        if image.format:
            return reduce_bit_depth(image, b"")
        return convert_array(np.asarray(image), allow_int32=image.mode == "I")

    # Pillow keeps only the high bytes of a 16-bit RGB file, so the low bytes are read from its file.
    path = getattr(image, "filename", "")
    if image.format in ("TIFF", "PNG") and Path(path).is_file():
        content = read_image_bytes(path)
        return reduce_bit_depth(image, content) if has_inferred_white_level(content) else image
    return image


def _check_size(width: int, height: int) -> None:
    if not 0 < width * height <= MAX_PIXELS:
        raise ImageReadError(f"{width} × {height} pixels: empty, or over {MAX_PIXELS // 10**6} megapixels")


def convert_array(array: np.ndarray, allow_int32: bool = False) -> Image.Image:
    """Return the sRGB image of an array [height, width] or [height, width, channels].

    The channels are grey, grey and alpha, RGB or RGBA. Raise `UserError` if the layout or the range is ambiguous.
    """
    if not (array.ndim == 2 or (array.ndim == 3 and 1 <= array.shape[2] <= 4)):
        raise UserError(
            f"The array's shape {array.shape} is not [height, width] or [height, width, channels] with 1 to 4 "
            "channels. Move a leading channel axis to the end, and pass a batch as a list or as a 4-dimensional array."
        )
    _check_size(array.shape[1], array.shape[0])

    if array.dtype == bool:
        array = array.astype(np.uint8) * 255
    elif array.dtype.kind == "f":
        if not (array.min() >= -_MAX_FLOAT_ERROR and array.max() <= 1 + _MAX_FLOAT_ERROR):
            raise UserError(
                f"The {array.dtype} array has values from {array.min():.3g} to {array.max():.3g}, so its white level "
                "is ambiguous. Pass floats from 0 to 1, without normalisation, or convert it to uint8."
            )
        array = _reduce_samples(array.astype(np.float32))
    elif array.dtype.name == "uint16" or allow_int32:
        array = _reduce_samples(array.astype(array.dtype.name))
    elif array.dtype != np.uint8:
        raise UserError(
            f"The white level of an array of {array.dtype} is ambiguous. Convert it to uint8, to uint16, or to "
            "floats from 0 to 1."
        )

    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    image = Image.fromarray(array)
    return apply_metadata(image, image)


def _reduce_samples(array: np.ndarray) -> np.ndarray:
    """Return uint8 samples by decoding them as one greyscale TIFF, so that the white-level rule of files applies."""
    content = io.BytesIO()
    Image.fromarray(array.reshape(len(array), -1)).save(content, "TIFF")
    tiff = Image.open(content, formats=["TIFF"])
    return np.asarray(reduce_bit_depth(tiff, b"")).reshape(array.shape)
