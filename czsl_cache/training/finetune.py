"""A feature source that trains a convolutional backbone from the image files."""

from pathlib import Path
from typing import Any, cast

import numpy as np
import torch

from ..backbones.base import normalize_pixels
from ..backbones.registry import load_backbone
from ..backbones.timm_models import TUNED_WEIGHTS_FILE, Timm, compute_features, load_tuned_backbone, save_tuned_network
from ..cache.cached_dataset import CachedDataset
from ..cache.store import Feature, Store
from ..data.dataset import TRAIN
from ..errors import UserError, format_items
from ..extraction.pipeline import extract_features
from ..heads import Features, Head
from ..images.decoding import ImageReadError, map_images, read_image_bytes
from ..images.reader import Locator
from .sources import FeatureSource


class FinetuneSource(FeatureSource):
    """Runs the network on a new random crop at every step. Batch norms keep their pretrained statistics."""

    capturable = False

    def __init__(self, cached: CachedDataset, head: Head) -> None:
        super().__init__(cached)
        backbone = load_backbone(cached.backbone_name)
        if not isinstance(backbone, Timm):
            raise UserError(f"{backbone.name} cannot be fine-tuned. Use resnet18, or another network from timm.")
        self._backbone = backbone
        self._inputs = head.inputs(head.settings)
        self._autocast = head.low_precision
        self.learning_rate = head.settings.finetune_lr
        self.network = cast(Any, backbone.network)
        self.network.to(cached.device, memory_format=torch.channels_last)
        last_stage = self.network.get_submodule(self.network.feature_info[-1]["module"])
        (last_stage if head.settings.finetune == "last" else self.network).requires_grad_(True)

        self._paths = list(map(Locator(cached.dataset.roots).find, cached.dataset.images))
        if missing := [name for name, path in zip(cached.dataset.images, self._paths, strict=True) if not path]:
            raise UserError(f"Fine-tuning reads the image files, and these are missing:{format_items(missing)}")

    def load_inputs(self, rows: np.ndarray, view_seeds: np.ndarray | None = None) -> Features:
        preprocess = self._backbone.preprocess
        views = ["crop"] * len(rows) if view_seeds is None else [f"aug{seed}" for seed in view_seeds]

        def load_view(index: int) -> np.ndarray:
            return preprocess.view(preprocess.open(read_image_bytes(self._paths[rows[index]])), views[index], "")

        pixels = []
        for name, result in zip(self.cached.dataset.images[rows], map_images(load_view, range(len(rows))), strict=True):
            if isinstance(result, ImageReadError):
                raise UserError(f"{name} cannot be read ({result}). `czsl data check` lists all unreadable images.")
            pixels.append(result)
        return {"pixels": torch.from_numpy(np.stack(pixels)).to(self.cached.device)}

    def forward(self, inputs: Features) -> Features:
        pixels = inputs["pixels"]
        with self._autocast():
            chunks = pixels.split(32 if pixels.is_cpu else len(pixels))
            parts = [compute_features(self.network, normalize_pixels(x, self._backbone.preprocess)) for x in chunks]
        return {name: torch.cat([part[spec.kind] for part in parts]) for name, spec in self._inputs.items()}

    def save(self, run_directory: Path) -> CachedDataset:
        save_tuned_network(run_directory / TUNED_WEIGHTS_FILE, self._backbone.spec, self.network)
        cached = self.cached
        backbone = load_tuned_backbone(run_directory / TUNED_WEIGHTS_FILE)
        held_out = cached.dataset.select_rows(cached.dataset.split != TRAIN)
        features = {Feature(spec.view, spec.kind) for spec in self._inputs.values()}
        extract_features(held_out, [(backbone, features)], cached.cache_directory, cached.device, record=False)
        return CachedDataset(
            cached.dataset, cached.keys, Store.create_for_backbone(cached.cache_directory, backbone), cached.device
        )
