"""A feature source that trains a convolutional backbone from the image files."""

from pathlib import Path

import numpy as np
import torch

from ..backbones.base import normalize_pixels
from ..backbones.registry import load_backbone
from ..backbones.timm_models import TUNED_WEIGHTS_FILE, Timm, load_tuned_backbone
from ..backbones.tower import ImageTower
from ..cache.cached_dataset import CachedDataset
from ..cache.store import Feature, Store
from ..data.dataset import TRAIN
from ..errors import UserError, format_items
from ..extraction.pipeline import extract_features
from ..heads import Features, Head
from ..images.decoding import ImageReadError, compute_content_key, map_images
from .sources import FeatureSource

_CPU_CHUNK_SIZE = 32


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
        self.learning_rate = head.settings.finetune_lr

        self.network = backbone.network.to(cached.device, memory_format=torch.channels_last)
        last_stage = self.network.get_submodule(self.network.feature_info[-1]["module"])
        trained_module = last_stage if head.settings.finetune == "last" else self.network
        trained_module.requires_grad_(True)
        # The tower is not a submodule, since a checkpoint names the weights as those of `network`.
        self._encode_images = ImageTower(self.network, backbone.layout, dtype=head.context.dtype).forward

        self._reader = cached.dataset.create_image_reader()
        missing = [name for name in cached.dataset.images if not self._reader.find_path(name)]
        if missing:
            raise UserError(f"Fine-tuning reads the image files, and these are missing:{format_items(missing)}")

    def load_inputs(self, rows: np.ndarray, view_seeds: np.ndarray | None = None) -> Features:
        preprocess = self._backbone.preprocess
        names = self.cached.dataset.images[rows]
        keys = self.cached.keys[rows]
        views = ["crop"] * len(rows) if view_seeds is None else [f"aug{seed}" for seed in view_seeds]

        def load_view(index: int) -> np.ndarray:
            content = self._reader.read_bytes(names[index])
            if compute_content_key(content) != keys[index].decode():
                raise ImageReadError("changed since training started")
            return preprocess.render_view(preprocess.decode_image(content), views[index])

        pixels = []
        for name, result in zip(names, map_images(load_view, range(len(rows))), strict=True):
            if isinstance(result, ImageReadError):
                raise UserError(f"{name} cannot be read ({result}). `czsl data check` lists all unreadable images.")
            pixels.append(result)
        return {"pixels": torch.from_numpy(np.stack(pixels)).to(self.cached.device)}

    def forward(self, inputs: Features) -> Features:
        pixels = inputs["pixels"]
        kinds = {spec.kind for spec in self._inputs.values()}
        chunks = pixels.split(_CPU_CHUNK_SIZE if pixels.is_cpu else len(pixels))
        parts = [self._encode_images(normalize_pixels(chunk, self._backbone.preprocess), kinds) for chunk in chunks]
        return {name: torch.cat([part[spec.kind] for part in parts]) for name, spec in self._inputs.items()}

    def save(self, run_directory: Path) -> CachedDataset:
        self._backbone.save_weights(run_directory / TUNED_WEIGHTS_FILE)
        backbone = load_tuned_backbone(run_directory / TUNED_WEIGHTS_FILE)
        cached = self.cached
        held_out = cached.dataset.select_rows(cached.dataset.split != TRAIN)
        features = {Feature(spec.view, spec.kind) for spec in self._inputs.values()}
        extract_features(held_out, [(backbone, features)], cached.cache_directory, cached.device, record=False)
        store = Store.create_for_backbone(cached.cache_directory, backbone)
        return CachedDataset(cached.dataset, cached.keys, store, cached.device)
