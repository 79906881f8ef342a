"""Converting to sRGB from the colour space that ITU-T H.273 codes declare, as HDR and wide-gamut files do."""

import re
from typing import NamedTuple

import numpy as np
from PIL import Image

_HEADER_BYTES = 1 << 16
_PQ = 16
_HLG = 18
_REFERENCE_WHITE_NITS = 203
"""The HDR luminance of sRGB's white, by ITU-R BT.2408. Brighter highlights are clipped."""
_TO_SRGB_PRIMARIES = {
    9: [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]],  # BT.2020
    12: [[1.2249, -0.2249, 0.0], [-0.0421, 1.0421, 0.0], [-0.0196, -0.0786, 1.0983]],  # Display P3
}
_BT2020_LUMINANCE = np.array([0.2627, 0.678, 0.0593], np.float32)
_ENCODED_LEVEL_COUNT = 4096
_STRIP_HEIGHT = 256


class ColourCodes(NamedTuple):
    primaries: int
    transfer: int


def read_colour_codes(content: bytes) -> ColourCodes | None:
    """Return the codes in the `nclx` box of a HEIF or AVIF file or in a PNG's `cICP` chunk, unless they are sRGB's."""
    match = None
    if content[4:8] == b"ftyp":
        match = re.search(rb"colrnclx\x00(.)\x00(.)", content[:_HEADER_BYTES], re.DOTALL)
    elif content.startswith(b"\x89PNG"):
        match = re.search(rb"\x00\x00\x00\x04cICP(.)(.)", content[:_HEADER_BYTES], re.DOTALL)
    if match is None:
        return None
    codes = ColourCodes(match[1][0], match[2][0])
    return codes if codes.primaries in _TO_SRGB_PRIMARIES or codes.transfer in (_PQ, _HLG) else None


def apply_colour_codes(image: Image.Image, content: bytes) -> Image.Image:
    """Return the 8-bit `image` in sRGB. `content` is the file from which it was decoded."""
    codes = read_colour_codes(content)
    if codes is None:
        return image

    linear_levels = _decode_transfer(np.arange(256) / 255, codes.transfer).astype(np.float32)
    matrix = np.array(_TO_SRGB_PRIMARIES.get(codes.primaries, np.eye(3)), np.float32)
    levels = np.linspace(0, 1, _ENCODED_LEVEL_COUNT)
    srgb_levels = np.where(levels <= 0.0031308, 12.92 * levels, 1.055 * levels ** (1 / 2.4) - 0.055)
    srgb_bytes = np.rint(255 * srgb_levels).astype(np.uint8)

    pixels = np.array(image.convert("RGBA" if image.has_transparency_data else "RGB"))
    for top in range(0, len(pixels), _STRIP_HEIGHT):
        strip = pixels[top : top + _STRIP_HEIGHT, :, :3]
        linear = linear_levels[strip]
        if codes.transfer == _HLG:  # The system gamma of a 1,000-nit display.
            linear *= (linear @ _BT2020_LUMINANCE)[..., None] ** 0.2 * (1000 / _REFERENCE_WHITE_NITS)
        indices = np.rint((linear @ matrix.T).clip(0, 1) * (_ENCODED_LEVEL_COUNT - 1))
        strip[...] = srgb_bytes[indices.astype(np.uint16)]
    return Image.fromarray(pixels)


def _decode_transfer(signal: np.ndarray, transfer: int) -> np.ndarray:
    """Return linear light: relative to white or, for HLG, to the scene's maximum. Any SDR curve is taken as sRGB's."""
    if transfer == _PQ:
        root = signal ** (1 / 78.84375)
        nits = 10_000 * (np.maximum(root - 0.8359375, 0) / (18.8515625 - 18.6875 * root)) ** (1 / 0.1593017578125)
        return nits / _REFERENCE_WHITE_NITS
    if transfer == _HLG:
        return np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12)
    return np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)
