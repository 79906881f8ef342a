"""Image files: content keys, decoding and views. Decoder processes import this module, so it must not import torch."""

import errno
import hashlib
import io
import os
import warnings
from collections.abc import Callable, Collection, Generator, Iterable
from contextlib import suppress
from functools import cache, lru_cache, partial
from itertools import batched, pairwise

import numpy as np
from PIL import ExifTags, Image, ImageCms, PngImagePlugin
from PIL.JpegImagePlugin import JpegImageFile

from ..errors import RunError
from ..runtime.parallel import map_in_threads
from .bit_depth import has_inferred_white_level, reduce_bit_depth
from .colour_codes import apply_colour_codes, read_colour_codes
from .embedded import EmbeddedImage

MAX_PIXELS = 120_000_000
"""As decoded, so after a JPEG's reduction."""
MAX_JPEG_PIXELS = 250_000_000
"""As stored. A progressive JPEG needs memory for every coefficient, whatever the scale."""
MAX_BYTES = 256_000_000
IMAGE_SUFFIXES = {
    ".jpg", ".jpeg", ".jpe", ".jfif", ".jfi", ".jif", ".pjpeg", ".pjp", ".mpo", ".png", ".apng", ".webp", ".avif",
    ".avifs", ".bmp", ".dib", ".gif", ".tif", ".tiff", ".heic", ".heics", ".heif", ".heifs", ".hif",
}  # fmt: skip
FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "BMP", "GIF", "TIFF")
"""Pillow's JPEG plugin also opens MPO."""
_TRANSPOSITIONS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_PERMANENT_ERRNOS = {
    errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.EACCES, errno.EPERM, errno.ELOOP, errno.ENAMETOOLONG
}  # fmt: skip
"""The errors that describe the path, and not the state of the system."""
_HIDDEN_EXIF = b"skip"
_JPEG_SIGNATURE = b"\xff\xd8"
_DECODER_BYTES_PER_PIXEL = 12
_FILES_PER_HASH_TASK = 16
_OUT_OF_MEMORY = (
    "Ran out of memory while loading an image. It was not recorded as unreadable. "
    "Free some memory or raise the job's memory limit, then repeat the command."
)

# Pillow refuses a stored size over twice this global value, and has no limit for one call.
if Image.MAX_IMAGE_PIXELS:
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_JPEG_PIXELS // 2)
# MAX_PIXELS is enforced below; Pillow would warn about some images under it.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
# Malformed metadata does not affect the pixels, and Pillow's warnings about it name no file.
warnings.filterwarnings("ignore", category=UserWarning, module=r"PIL\.(Tiff|Jpeg)ImagePlugin")
# Editors embed XMP and ICC data far above Pillow's limit of 1 MB per chunk. Its limit on their total remains.
PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY


class ImageReadError(Exception):
    """An image that cannot be used, with the reason. A failure that may be transient is a `RunError` instead."""


def read_image_bytes(path: str | None) -> bytes:
    """Return a file's content. Raise `ImageReadError` for a permanent failure and `RunError` for any other."""
    if path is None:
        raise ImageReadError("no such file")
    try:
        embedded = EmbeddedImage.parse(path)
        if embedded and not os.path.exists(path):
            return _read_embedded_bytes(embedded)
        with open(path, "rb", buffering=0) as file:
            if os.fstat(file.fileno()).st_size > MAX_BYTES:
                raise ImageReadError(f"over the limit of {MAX_BYTES // 10**6} MB")
            return file.read()
    except MemoryError as error:
        raise RunError(_OUT_OF_MEMORY) from error
    except OSError as error:
        if error.errno in _PERMANENT_ERRNOS:
            raise ImageReadError(error.strerror) from error
        raise RunError(
            f"Could not read {path}: {error.strerror}. It was not recorded as unreadable. "
            "Repeat the command when the cause is fixed."
        ) from error


def _read_embedded_bytes(image: EmbeddedImage) -> bytes:
    try:
        content = image.read_bytes()
    except (ValueError, OSError) as error:
        if getattr(error, "errno", None):  # A system call failed.
            raise
        raise ImageReadError(f"damaged: {error}") from error
    if not content:
        raise ImageReadError("an empty cell")
    return content


def compute_content_key(content: bytes) -> str:
    """Return the key of an image's rows in the cache.

    The rules for white levels and colour codes are part of the key of each file to which they apply, so that features
    computed under another rule are never reused.
    """
    digest = hashlib.sha256(content)
    if has_inferred_white_level(content):
        digest.update(b"inferred white level 1")
    if read_colour_codes(content):
        digest.update(b"colour codes 1")
    return digest.hexdigest()[:32]


def contains_keys(sorted_keys: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Return a mask of the content `keys` that are among `sorted_keys`."""
    return sorted_keys.searchsorted(keys, "right") > sorted_keys.searchsorted(keys, "left")


def decode_image(content: bytes, min_side: int) -> Image.Image:
    """Return the image in sRGB, with EXIF orientation applied and transparency composited on white.

    A large JPEG is decoded at a reduced scale that keeps both sides at least `min_side`.
    """
    formats: tuple[str, ...] = FORMATS
    if content[4:8] == b"ftyp":  # The container of HEIF and AVIF.
        formats = (*FORMATS, _register_heif_plugin())

    # The WebP decoder allocates its buffers before it reports the size.
    pixel_count = MAX_PIXELS if content[8:12] == b"WEBP" else 0
    try:
        opened = _open_image(content, formats)
        if isinstance(opened, JpegImageFile) and opened.width * opened.height > MAX_JPEG_PIXELS:
            raise Image.DecompressionBombError
        if opened.format != "HEIF":  # Its draft is an embedded thumbnail.
            opened.draft(None, (min_side, min_side))
        pixel_count = opened.width * opened.height
        if pixel_count > MAX_PIXELS:
            raise Image.DecompressionBombError
        opened.load()
        image = reduce_bit_depth(opened, content)
        if not opened.info.get("icc_profile"):
            image = apply_colour_codes(image, content)
        return apply_metadata(image, opened)
    except Image.DecompressionBombError as error:
        limit = MAX_JPEG_PIXELS if content.startswith(_JPEG_SIGNATURE) else MAX_PIXELS
        raise ImageReadError(f"over the limit of {limit // 10**6} megapixels") from error
    except Image.UnidentifiedImageError as error:
        raise ImageReadError(f"not an image of a known format ({', '.join(FORMATS)}, HEIF)") from error
    except Exception as error:  # Each of Pillow's decoders has its own errors for damaged data.
        if _is_out_of_memory(error, pixel_count):
            raise RunError(_OUT_OF_MEMORY) from error
        if isinstance(error, OSError) and error.errno:  # The input is in memory, so a system call failed.
            raise RunError(f"Could not decode an image: {error}. Repeat the command.") from error
        raise ImageReadError(f"damaged: {error}") from error


def decode_image_scales(content: bytes, min_sides: Collection[int]) -> dict[int, Image.Image]:
    """Return the result of `decode_image` for each of `min_sides`, decoding once for each distinct scale."""
    sides = sorted(min_sides)
    images = {sides[0]: decode_image(content, sides[0])}
    for smaller_side, side in pairwise(sides):
        is_same_scale = _get_jpeg_size(content, side) == _get_jpeg_size(content, smaller_side)
        images[side] = images[smaller_side] if is_same_scale else decode_image(content, side)
    return images


def _get_jpeg_size(content: bytes, min_side: int) -> tuple[int, int] | None:
    """Return the size at which a valid JPEG is decoded, or None for any other format."""
    if not content.startswith(_JPEG_SIGNATURE):
        return None
    image = _open_image(content, FORMATS)
    image.draft(None, (min_side, min_side))
    return image.size


def apply_metadata(image: Image.Image, source: Image.Image) -> Image.Image:
    """Return a new sRGB image from the 8-bit `image`, under the EXIF orientation and ICC profile of `source`."""
    transposition = _read_transposition(source)
    image = _convert_to_srgb(image, source.info.get("icc_profile"))
    return image if transposition is None else image.transpose(transposition)


def _open_image(content: bytes, formats: tuple[str, ...]) -> Image.Image:
    """The JPEG and AVIF plugins reject a file for some malformed EXIF, so retry with that block's name changed."""
    try:
        return Image.open(io.BytesIO(content), formats=formats)
    except (Image.UnidentifiedImageError, ValueError):
        if b"Exif" not in content:
            raise
    image = Image.open(io.BytesIO(content.replace(b"Exif", _HIDDEN_EXIF, 1)), formats=formats)
    for _, segment in getattr(image, "applist", ()):  # A JPEG's orientation tag may still be readable.
        if segment.startswith(_HIDDEN_EXIF):
            image.info["exif"] = segment.replace(_HIDDEN_EXIF, b"Exif", 1)
            image._exif = None  # Pillow caches the parsed EXIF.
    return image


@cache
def _register_heif_plugin() -> str:
    """Import pillow-heif on first use, and return the name of its format."""
    import pillow_heif

    pillow_heif.register_heif_opener()
    return "HEIF"


def _is_out_of_memory(error: Exception, pixel_count: int) -> bool:
    """libjpeg, libwebp and others report a failed allocation as damaged data, so test an allocation of that size."""
    if isinstance(error, MemoryError) or "out of memory" in str(error).lower():
        return True
    try:
        np.empty(pixel_count * _DECODER_BYTES_PER_PIXEL, np.uint8)
    except MemoryError:
        return True
    return False


def _read_transposition(image: Image.Image) -> Image.Transpose | None:
    """Return None for unparsable EXIF. `ImageOps.exif_transpose` would fail on any mistyped tag."""
    try:
        return _TRANSPOSITIONS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except MemoryError:
        raise
    except Exception:  # Malformed EXIF raises many exception types.
        return None


def _convert_to_srgb(image: Image.Image, profile: object) -> Image.Image:
    alpha = None
    if image.has_transparency_data:
        image = image.convert("RGBA")
        alpha = image.getchannel("A")
    if image.mode not in ("RGB", "CMYK", "L"):
        image = image.convert("RGB")

    transform = _build_srgb_transform(profile, image.mode) if profile and isinstance(profile, bytes) else None
    image = transform.apply(image) if transform else image.convert("RGB")
    return Image.composite(image, Image.new("RGB", image.size, "white"), alpha) if alpha else image


@lru_cache(maxsize=32)
def _build_srgb_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Return None if `profile` is sRGB, is malformed or does not match `mode`."""
    with suppress(ImageCms.PyCMSError, OSError):
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if not ImageCms.getProfileDescription(source).startswith("sRGB"):
            target = ImageCms.createProfile("sRGB")
            return ImageCms.buildTransform(source, target, mode, "RGB", flags=ImageCms.Flags.NOCACHE)
    return None


def catch_read_error[Item, Result](function: Callable[[Item], Result], item: Item) -> Result | ImageReadError:
    """Return `function(item)`, or the `ImageReadError` that it raises."""
    try:
        return function(item)
    except ImageReadError as error:
        return ImageReadError(str(error))  # The original's traceback references the file's content.
    except MemoryError as error:
        raise RunError(_OUT_OF_MEMORY) from error


def map_images[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], max_pending: int = 256
) -> Generator[Result | ImageReadError]:
    """Yield `function` of each item or its `ImageReadError`, in order, from worker threads."""
    return map_in_threads(partial(catch_read_error, function), items, max_pending)


def compute_content_keys(paths: list[str | None]) -> list[str]:
    """Return each file's content key, or an empty string if it is unreadable."""

    def hash_file(path: str | None) -> str:
        key = catch_read_error(lambda path: compute_content_key(read_image_bytes(path)), path)
        return key if isinstance(key, str) else ""

    def hash_files(chunk: Iterable[str | None]) -> list[str]:
        return [hash_file(path) for path in chunk]

    chunks = map_in_threads(hash_files, batched(paths, _FILES_PER_HASH_TASK), max_pending=256)
    return [key for chunk in chunks for key in chunk]
