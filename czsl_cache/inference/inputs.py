"""The inputs of prediction: files, directories, encoded bytes, PIL images and arrays."""

import os
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import Image

from ..backbones.transforms import Preprocess
from ..errors import UserError, format_parameter
from ..images.decoding import MAX_BYTES, ImageReadError, catch_read_error, read_image_bytes
from ..images.files import find_image_paths
from ..images.in_memory import convert_array, snapshot_pil_image
from ..runtime.parallel import map_in_threads

ImageSource = str | os.PathLike[str] | bytes | bytearray | memoryview | IO[bytes] | Image.Image | np.ndarray
Images = ImageSource | Iterable[ImageSource]
Views = list[np.ndarray]
_MAX_PENDING_IMAGES = 64


def is_embeddings_file(source: object) -> bool:
    return isinstance(source, str | os.PathLike) and Path(source).suffix.lower() == ".npz"


def list_sources(images: Images) -> Iterable[Any]:
    """Return the sources of single images, with each directory replaced by its files.

    The result is a list, with every path checked, unless `images` is an iterator of images, which is consumed lazily.
    """
    sources = _convert_to_iterable(images)
    if isinstance(sources, Iterator):
        first = list(islice(sources, 1))
        sources = chain(first, sources)
        if not any(map(is_embeddings_file, first)):
            return chain.from_iterable(_expand_source(source, allow_missing=True) for source in sources)
    return [item for source in sources for item in _expand_source(source, allow_missing=False)]


def _convert_to_iterable(images: Any) -> Iterable[Any]:
    """Wrap a single source in a list, and split an array of several sources."""
    if hasattr(images, "ndim") and hasattr(images, "__array__"):
        array = np.asarray(images)
        is_batch = array.ndim == 4
        holds_objects_or_strings = array.dtype.kind in "OUT"
        return list(array) if is_batch or holds_objects_or_strings else [array]
    if (
        isinstance(images, str | os.PathLike | bytes | bytearray | memoryview | Image.Image)
        or hasattr(images, "read")
        or not isinstance(images, Iterable)
    ):
        return [images]
    return images


def _expand_source(source: object, allow_missing: bool) -> Sequence[object]:
    """With `allow_missing`, a path that does not exist is kept, so that it is reported as one unreadable image."""
    if not isinstance(source, str | os.PathLike):
        return [source]
    if allow_missing and not os.path.exists(source):
        return [os.fspath(source)]
    return find_image_paths([Path(source)])


def decode_sources(
    sources: Iterable[Any], preprocess: Preprocess, views: Sequence[str]
) -> Iterator[tuple[str, Views | ImageReadError]]:
    """Yield each source's name with the pixels of its `views`, or with the reason that it is unreadable.

    Files and bytes are decoded in worker threads. Mutable sources are read before the next one is requested,
    because an iterator may close or overwrite them.
    """

    def render_views(image: Image.Image) -> Views:
        return [preprocess.render_view(image, view) for view in views]

    def decode_content(content: str | bytes) -> Views:
        encoded = read_image_bytes(content) if isinstance(content, str) else content
        return render_views(preprocess.decode_image(encoded))

    def decode_item(item: tuple[str, Any]) -> tuple[str, Views | ImageReadError]:
        name, content = item
        if isinstance(content, str | bytes):
            return name, catch_read_error(decode_content, content)
        return name, content

    def snapshot_sources() -> Iterator[tuple[str, Any]]:
        for index, source in enumerate(sources):
            name = source if isinstance(source, str) else f"<image {index}>"
            try:
                content = catch_read_error(_snapshot_source, source)
            except UserError as error:
                raise UserError(f"{name}: {error}") from error
            if isinstance(content, Image.Image):
                yield name, render_views(content)
            else:
                yield name, content

    return map_in_threads(decode_item, snapshot_sources(), _MAX_PENDING_IMAGES)


def _snapshot_source(source: Any) -> str | bytes | Image.Image:
    """Return a path, a file's content or sRGB pixels, none of which the caller can modify."""
    if is_embeddings_file(source):
        raise UserError("Pass either images or .npz files of embeddings, not both.")
    if isinstance(source, str):
        return source
    if isinstance(source, Image.Image):
        return snapshot_pil_image(source)
    if hasattr(source, "__array__"):
        return convert_array(np.asarray(source))

    content = source.read(MAX_BYTES + 1) if hasattr(source, "read") else source
    if not isinstance(content, bytes | bytearray | memoryview):
        raise UserError(
            f"{format_parameter('images')} takes paths, bytes, binary files, PIL images and arrays; "
            f"got {type(content).__name__}."
        )
    content = bytes(content)
    if len(content) > MAX_BYTES:
        raise ImageReadError(f"over the limit of {MAX_BYTES // 10**6} MB")
    return content
