"""Thumbnails to embed in a page."""

import base64
import io

from .decoding import ImageReadError, compute_content_key, decode_image, read_image_bytes

THUMBNAIL_SIZE = 128


def encode_thumbnail(path: str | None, key: bytes, size: int = THUMBNAIL_SIZE) -> str | None:
    """Return a base64 JPEG without metadata, or None if the file is unreadable or its content key is not `key`."""
    try:
        content = read_image_bytes(path)
        if compute_content_key(content).encode() != key:
            return None
        image = decode_image(content, size)
    except ImageReadError:
        return None
    image.thumbnail((size, size))
    image.info.clear()
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=80)
    return base64.b64encode(buffer.getvalue()).decode()
