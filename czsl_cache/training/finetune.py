"""A feature source that trains a part of the backbone from the image files."""

import os
from collections import defaultdict
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ..backbones.base import Backbone, normalize_pixels
from ..backbones.registry import load_backbone, load_tuned_backbone
from ..backbones.text.tower import TEXT_TOWER_FILE
from ..backbones.trainable import TrainableTower
from ..backbones.tuning import TUNED_WEIGHTS_FILE, Tuning
from ..cache.cached_dataset import CachedDataset
from ..cache.store import Feature, Store
from ..data.dataset import TRAIN
from ..errors import UserError, format_items
from ..extraction.pipeline import extract_features
from ..heads import Features, Head
from ..images.augmentation import render_augmented_view
from ..images.decoding import ImageReadError, compute_content_key, map_images
from ..runtime.device import get_free_bytes, is_discrete_gpu
from ..runtime.transfers import copy_to_device
from ..settings import Augmentation
from .sources import FeatureSource

HOST_ACTIVATION_BYTES = 4e9
"""The tower's activations that a step keeps on a CPU. On a GPU, the limit is half of its free memory."""
_CPU_CHUNK_SIZE = 32
_GPU_CHUNK_SIZE = 256
_CHECKPOINTED_CHUNK_SIZE = 16


class FinetuneSource(FeatureSource):
    """Runs the network on a new augmentation at every step. Batch norms keep their pretrained statistics.

    The inputs are each view's images in chunks of one size, under `VIEW/NUMBER`. Under `VIEW` is each row's index among
    them, since the sizes of the `aspect` view differ.
    """

    capturable = False

    def __init__(self, cached: CachedDataset, head: Head) -> None:
        super().__init__(cached)
        self._reader = cached.dataset.create_image_reader()
        missing = [name for name in cached.dataset.images if not self._reader.find_path(name)]
        if missing:
            raise UserError(f"Fine-tuning reads the image files, and these are missing:{format_items(missing)}")

        settings = head.settings
        self.learning_rate = settings.finetune_lr
        self._augmentation: Augmentation = settings.finetune_augmentation
        self._is_checkpointed = settings.finetune_checkpointing
        self._inputs = head.inputs(settings)
        self._kinds_by_view: dict[str, set[str]] = defaultdict(set)
        for spec in self._inputs.values():
            self._kinds_by_view[spec.view].add(spec.kind)

        backbone = _load_store_backbone(cached)
        self._preprocess = backbone.preprocess
        self._base = backbone.tuning or Tuning(backbone.name, backbone.identity)
        self._tower = TrainableTower(
            backbone.create_tower(),
            settings.finetune,
            settings.finetune_blocks,
            settings.lora_rank,
            cached.device,
            head.context.dtype,
            has_other_grids="aspect" in self._kinds_by_view,
        )
        self.network = _build_module_tree(self._tower.parameters)
        """Only what is trained, so that neither a checkpoint nor the mean of the weights has the rest."""
        self._activation_limit = HOST_ACTIVATION_BYTES
        if is_discrete_gpu(cached.device):
            self._activation_limit = get_free_bytes(cached.device) / 2

    def load_inputs(self, rows: np.ndarray, view_seeds: np.ndarray | None = None) -> Features:
        names = self.cached.dataset.images[rows]
        keys = self.cached.keys[rows]
        augmentation = "none" if view_seeds is None else self._augmentation
        seeds = [0] * len(rows) if view_seeds is None else view_seeds.tolist()
        geometry = self._preprocess.geometry

        def render_views(index: int) -> dict[str, np.ndarray]:
            content = self._reader.read_bytes(names[index])
            if compute_content_key(content) != keys[index].decode():
                raise ImageReadError("changed since training started")
            image = self._preprocess.decode_image(content)
            views = self._kinds_by_view
            return {view: render_augmented_view(geometry, image, view, augmentation, seeds[index]) for view in views}

        rendered = []
        for name, result in zip(names, map_images(render_views, range(len(rows))), strict=True):
            if isinstance(result, ImageReadError):
                raise UserError(f"{name} cannot be read ({result}). `czsl data check` lists all unreadable images.")
            rendered.append(result)

        inputs: Features = {}
        for view in self._kinds_by_view:
            inputs |= self._upload_chunks(view, [views[view] for views in rendered])
        return inputs

    def _upload_chunks(self, view: str, images: list[np.ndarray]) -> Features:
        indices_by_shape = defaultdict(list)
        for index, pixels in enumerate(images):
            indices_by_shape[pixels.shape[:2]].append(index)

        arrays: dict[str, np.ndarray] = {}
        for (height, width), indices in indices_by_shape.items():
            chunk_size = self._get_chunk_size(height * width)
            for start in range(0, len(indices), chunk_size):
                arrays[f"{view}/{len(arrays)}"] = np.stack([images[i] for i in indices[start : start + chunk_size]])
        arrays[view] = np.argsort(np.concatenate(list(indices_by_shape.values())))
        return {name: copy_to_device(torch.from_numpy(array), self.cached.device) for name, array in arrays.items()}

    def _get_chunk_size(self, pixel_count: int) -> int:
        """Return the number of images in a pass through the tower. A recomputed chunk must fit within the limit."""
        size = _GPU_CHUNK_SIZE if is_discrete_gpu(self.cached.device) else _CPU_CHUNK_SIZE
        if self._is_checkpointed:
            size = _CHECKPOINTED_CHUNK_SIZE
        if image_bytes := self._tower.estimate_activation_bytes(pixel_count):
            size = min(size, int(self._activation_limit // image_bytes))
        return max(1, size)

    def forward(self, inputs: Features) -> Features:
        chunks = {name: pixels for name, pixels in inputs.items() if name.rpartition("/")[0] in self._kinds_by_view}
        # The backward pass starts with the last chunk, so the last ones are kept, and freed before any is recomputed.
        remaining_bytes = sum(map(self._estimate_chunk_bytes, chunks.values()))
        parts_by_view: dict[str, list[Features]] = defaultdict(list)
        for name, pixels in chunks.items():
            view = name.rpartition("/")[0]
            kinds = self._kinds_by_view[view]
            is_recomputed = self._is_checkpointed or remaining_bytes > self._activation_limit
            if is_recomputed and torch.is_grad_enabled():
                part = checkpoint(self._encode_chunk, pixels, kinds, use_reentrant=False, preserve_rng_state=False)
            else:
                part = self._encode_chunk(pixels, kinds)
            parts_by_view[view].append(part)
            remaining_bytes -= self._estimate_chunk_bytes(pixels)

        features = {}
        for name, spec in self._inputs.items():
            by_chunk = torch.cat([part[spec.kind] for part in parts_by_view[spec.view]])
            features[name] = by_chunk.index_select(0, inputs[spec.view]).contiguous()
        return features

    def _estimate_chunk_bytes(self, pixels: Tensor) -> int:
        image_count, height, width, _ = pixels.shape
        return image_count * self._tower.estimate_activation_bytes(height * width)

    def _encode_chunk(self, pixels: Tensor, kinds: Collection[str]) -> Features:
        features = self._tower(normalize_pixels(pixels, self._preprocess), kinds)
        return {kind: features[kind].float() for kind in kinds}

    def save(self, run_directory: Path) -> CachedDataset:
        self._base.with_update(self._tower.parameters).write(run_directory / TUNED_WEIGHTS_FILE)
        backbone = load_tuned_backbone(run_directory / TUNED_WEIGHTS_FILE)
        cached = self.cached
        store = Store.create(cached.cache_directory, backbone.name, backbone.identity, backbone.spec)
        with suppress(OSError):  # The text tower is unchanged. Without a link, extraction writes a copy.
            os.link(cached.store.directory / TEXT_TOWER_FILE, store.directory / TEXT_TOWER_FILE)
        held_out = cached.dataset.select_rows(cached.dataset.split != TRAIN)
        features = {Feature(spec.view, spec.kind) for spec in self._inputs.values()}
        extract_features(held_out, [(backbone, features)], cached.cache_directory, cached.device, record=False)
        return CachedDataset(cached.dataset, cached.keys, store, cached.device)


def _load_store_backbone(cached: CachedDataset) -> Backbone:
    backbone = load_backbone(cached.backbone_name)
    backbone.restore_identity(cached.store.identity)
    if backbone.identity["weights"] != cached.store.identity["weights"]:
        raise UserError(f"{backbone.name} now has other weights than its cached features. Extract them again.")
    return backbone


def _build_module_tree(parameters: Mapping[str, nn.Parameter]) -> nn.Module:
    """Return a module that has exactly these parameters, under their dotted names."""
    root = nn.Module()
    for name, parameter in parameters.items():
        *path, leaf_name = name.split(".")
        module = root
        for child_name in path:
            if not hasattr(module, child_name):
                module.add_module(child_name, nn.Module())
            module = module.get_submodule(child_name)
        module.register_parameter(leaf_name, parameter)
    return root
