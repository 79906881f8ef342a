"""`czsl`, with every backbone replaced by CLIP's preprocessing and an encoder that sleeps, as the host does for a GPU.

Usage: python -m benchmarks.delayed_command IMAGES_PER_SECOND extract OPTIONS…
"""

import sys
import time
from collections.abc import Collection
from typing import NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor

from czsl_cache import cli
from czsl_cache.api import features
from czsl_cache.backbones.base import Backbone
from czsl_cache.backbones.transforms import Preprocess
from czsl_cache.extraction import pipeline
from czsl_cache.extraction.encoder import PendingFeatures
from czsl_cache.runtime.transfers import Download


class DelayBackbone(Backbone):
    name = "delay"
    architecture = None
    shapes = {"pooled": (512,)}
    network = torch.nn.Identity()
    preprocess = Preprocess(224, (0, 0, 0), (1, 1, 1), "bicubic", 224)
    reference = encoder = None  # type: ignore[assignment]


class DelayEncoder(NamedTuple):
    rate: float
    batch_size: int = 128
    dtype: torch.dtype = torch.float16

    def submit_batch(self, pixels: Tensor, kinds: Collection[str], view: str) -> PendingFeatures:
        time.sleep(len(pixels) / self.rate)
        return PendingFeatures("delay", Download({"pooled": torch.zeros(len(pixels), 512, dtype=self.dtype)}))


if __name__ == "__main__":
    with (
        patch.object(features, "load_backbone", return_value=DelayBackbone()),
        patch.object(pipeline, "create_verified_encoder", return_value=DelayEncoder(float(sys.argv.pop(1)))),
    ):
        cli.main()
