"""CLIP's preprocessing with an encoder that sleeps, as the host does while a GPU computes."""

import time
from collections.abc import Collection
from typing import NamedTuple, NoReturn

import numpy as np
import torch
from torch import Tensor

from czsl_cache.backbones.base import Backbone
from czsl_cache.backbones.spec import BackboneSpec
from czsl_cache.backbones.transforms import Preprocess
from czsl_cache.extraction.encoder import PendingFeatures
from czsl_cache.runtime.transfers import Download


class DelayBackbone(Backbone):
    name = "delay"
    architecture = None
    spec = BackboneSpec({"pooled": (512,)})
    preprocess = Preprocess(224, (0, 0, 0), (1, 1, 1), "bicubic", 224)

    def get_weights(self) -> dict[str, Tensor]:
        return {}

    def create_tower(self) -> NoReturn:
        raise NotImplementedError("`DelayEncoder` replaces the tower.")

    def compute_reference(self, images: Tensor) -> NoReturn:
        raise NotImplementedError("`DelayEncoder` is not verified.")


class DelayEncoder(NamedTuple):
    rate: float
    batch_size: int = 128
    dtype: torch.dtype = torch.float16

    def submit_batch(self, pixels: Tensor, kinds: Collection[str], view: str) -> PendingFeatures:
        time.sleep(len(pixels) / self.rate)
        pooled = torch.from_numpy(np.zeros((len(pixels), 512), np.float16))
        return PendingFeatures("delay", Download({"pooled": pooled}))
