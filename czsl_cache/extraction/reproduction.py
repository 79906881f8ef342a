"""Checking that a backbone computes the same embeddings as an import."""

from contextlib import suppress
from itertools import islice

import numpy as np
import torch

from ..backbones.base import Backbone
from ..backbones.registry import load_backbone
from ..cache.cached_dataset import CachedDataset
from ..cache.store import Feature
from ..images.decoding import ImageReadError
from .encoder import PixelEncoder

SAMPLE_SIZE = 8
MAX_RELATIVE_ERROR = 0.05
"""About the error at a cosine similarity of 0.999 between vectors of equal length."""


def is_import_reproducible(cached: CachedDataset, backbone: Backbone | None = None) -> bool:
    """Return whether the backbone's `crop/pooled` features equal the imported rows, on a sample of image files.

    The result is false if the backbone is unknown or no image file is readable.
    """
    if "weights" not in cached.store.identity:
        return False
    table = cached.get_table(Feature("crop", "pooled"))
    names = cached.dataset.images
    reader = cached.dataset.create_image_reader()
    shuffled_rows = np.random.default_rng(0).permutation(np.flatnonzero(~table.is_missing)).tolist()
    rows = list(islice((row for row in shuffled_rows if reader.find_path(names[row])), SAMPLE_SIZE))
    if not rows:
        return False

    backbone = backbone or load_backbone(cached.store.name)
    views = {}
    for row in rows:
        with suppress(ImageReadError):
            image = backbone.preprocess.decode_image(reader.read_bytes(names[row]))
            views[row] = backbone.preprocess.render_view(image, "crop")
    if not views:
        return False

    pixels = torch.from_numpy(np.stack(list(views.values())))
    computed = PixelEncoder(backbone, cached.device, "float32")(pixels, ["pooled"])["pooled"].float()
    imported = table.take(np.array(list(views))).float().cpu()
    return bool(((computed - imported).norm(dim=1) <= MAX_RELATIVE_ERROR * imported.norm(dim=1)).all())
