"""Reducing images with more than 8 bits per sample to 8 bits.

Cameras and scientific software store 8 to 14 bits in a wider TIFF or PNG sample without declaring it, so the white
level is inferred from the values.
"""

import io

import numpy as np
from PIL import Image
from PIL.TiffImagePlugin import BITSPERSAMPLE, PHOTOMETRIC_INTERPRETATION, PREFIXES, SAMPLEFORMAT, TiffImageFile

_WHITE_LEVELS = (2**8 - 1, 2**10 - 1, 2**12 - 1, 2**14 - 1, 2**16 - 1)
_FLOAT_OVERSHOOT = 1.25
"""Resampling and sharpening leave floating-point values up to this multiple of the white level."""
_UNSIGNED_INTEGER = 1
_SIGNED_INTEGER = 2
_WHITE_IS_ZERO = 0
_OPPOSITE_BYTE_ORDER = {
    f"{mode};16{order}": f"{mode};16{opposite}"
    for mode in ("RGB", "RGBA")
    for order, opposite in (("L", "B"), ("B", "L"), ("N", "B"))
}


def has_inferred_white_level(content: bytes) -> bool:
    """Return whether `content` is a high-bit-depth greyscale or colour TIFF or PNG. Only its header is parsed."""
    if _is_high_depth_png(content):
        return True
    if not content.startswith(tuple(PREFIXES)):
        return False
    try:
        image = TiffImageFile(io.BytesIO(content))
        return _is_high_depth_grey(image) or _is_high_depth_rgb(image)
    except MemoryError:
        raise
    except Exception:  # A damaged header raises many exception types.
        return False


def _is_high_depth_png(content: bytes) -> bool:
    return content.startswith(b"\x89PNG") and content[24:25] == bytes([16])


def _is_high_depth_grey(image: Image.Image) -> bool:
    return image.mode == "F" or image.mode.startswith("I")


def _is_high_depth_rgb(image: Image.Image) -> bool:
    return isinstance(image, TiffImageFile) and image.mode in ("RGB", "RGBA") and image.tag_v2[BITSPERSAMPLE][0] == 16


def reduce_bit_depth(image: Image.Image, content: bytes) -> Image.Image:
    """Return the loaded `image` with 8 bits per sample. `content` is the file from which it was decoded."""
    if _is_high_depth_rgb(image) or (_is_high_depth_png(content) and image.mode in ("RGB", "RGBA")):
        return _reduce_rgb(image, content)
    if not _is_high_depth_grey(image):
        return image

    values = np.asarray(image)
    if not isinstance(image, TiffImageFile):
        grey = _scale_to_bytes(values, _infer_integer_white_level(values, 16))
        if "transparency" in image.info:
            grey[values == image.info["transparency"]] = 255
        return Image.fromarray(grey)

    if image.mode == "F":
        grey = _scale_to_bytes(np.nan_to_num(values, posinf=np.inf), _infer_float_white_level(values))
    else:
        is_signed = image.tag_v2.get(SAMPLEFORMAT, (_UNSIGNED_INTEGER,))[0] == _SIGNED_INTEGER
        if image.mode == "I" and not is_signed:
            values = values.view(np.uint32)
        bit_count = image.tag_v2[BITSPERSAMPLE][0]
        if is_signed:
            bit_count -= 1
        grey = _scale_to_bytes(values, _infer_integer_white_level(values, bit_count))
    if image.tag_v2.get(PHOTOMETRIC_INTERPRETATION) == _WHITE_IS_ZERO:
        grey = 255 - grey
    return Image.fromarray(grey)


def _reduce_rgb(image: Image.Image, content: bytes) -> Image.Image:
    """Pillow keeps the high byte of each sample. Decoding in the opposite byte order gives the low byte."""
    high_bytes = np.asarray(image)
    exceeds_14_bits = high_bytes[..., :3].max() > (2**14 - 1) >> 8
    if exceeds_14_bits or not content:
        return image

    low_image = Image.open(io.BytesIO(content))
    tiles = []
    for tile in low_image.tile:
        raw_mode, *other_arguments = tile.args if isinstance(tile.args, tuple) else (tile.args,)
        if raw_mode not in _OPPOSITE_BYTE_ORDER:
            return image
        tiles.append(tile._replace(args=(_OPPOSITE_BYTE_ORDER[raw_mode], *other_arguments)))
    low_image.tile = tiles
    values = high_bytes.astype(np.uint16) << 8 | np.asarray(low_image)

    pixels = _scale_to_bytes(values, _infer_integer_white_level(values[..., :3], 16))
    if image.mode == "RGBA":  # Alpha may have the full range where the colours do not.
        pixels[..., 3] = _scale_to_bytes(values[..., 3], _infer_integer_white_level(values[..., 3], 16))
    return Image.fromarray(pixels)


def _infer_integer_white_level(values: np.ndarray, bit_count: int) -> int:
    """Return the lowest common white level that no value exceeds."""
    type_maximum = 2**bit_count - 1
    maximum = int(values.max())
    if bit_count < 15:  # A packed depth is declared exactly.
        return type_maximum
    if maximum < 2**16 and not (values % 257).any():  # 8-bit values that were scaled to 16 bits.
        return 2**16 - 1
    white_level = next((level for level in _WHITE_LEVELS if maximum <= level), 2 ** maximum.bit_length() - 1)
    return min(white_level, type_maximum)


def _infer_float_white_level(values: np.ndarray) -> float:
    """Return 1 or a common white level if the brightest values are near it, and otherwise those values."""
    positive = values[np.isfinite(values) & (values > 0)]
    peak = float(np.quantile(positive, 0.999)) if positive.size else 0.0
    if peak <= _FLOAT_OVERSHOOT:
        return 1.0
    return next((level for level in _WHITE_LEVELS if level / 4 < peak <= level * _FLOAT_OVERSHOOT), peak)


def _scale_to_bytes(values: np.ndarray, white_level: float) -> np.ndarray:
    scaled = np.clip(values, 0, white_level).astype(np.float32) * np.float32(255 / white_level)
    return np.rint(scaled).astype(np.uint8)
