"""Encoding batches of pixels on a device, with checks of precision."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from ..backbones.base import Backbone, normalize_pixels
from ..backbones.tower import ImageTower
from ..data.shapes import draw_image
from ..errors import RunError, UserError
from ..images.views import get_patch_grids, unpack_images
from ..runtime.device import get_dtype_name, select_dtype
from ..runtime.logging import logger
from ..runtime.transfers import Download, Uploader, start_download

MIN_COSINE = 0.9995
"""The lowest accepted cosine similarity between our pooled features and the library's."""
_FLOAT32_KIND = "tokens"
"""With ViT-L/14 in bfloat16, the cosine similarity of this kind to float32 can fall to 0.997."""
_GPU_BATCH_FACTOR = 8


@dataclass(frozen=True)
class PendingFeatures:
    """One batch's float16 host tensors, which a GPU may still be writing."""

    backbone_name: str
    download: Download

    def wait_for_tensors(self) -> dict[str, Tensor]:
        """Return the tensors by kind when they are complete. Raise `UserError` if a value is not finite."""
        tensors = self.download.wait_for_tensors()
        for kind, values in tensors.items():
            if not np.isfinite(values.numpy()).all():  # torch would start an OpenMP pool for the calling thread.
                raise UserError(f"The '{kind}' features of {self.backbone_name} do not fit in float16.")
        return tensors


class PixelEncoder:
    """A backbone's forward pass for batches of uint8 pixels [N, height, width, 3] on one device.

    With `precision="auto"`, it switches from half precision to float32 where half precision is inaccurate.
    """

    def __init__(self, backbone: Backbone, device: torch.device, precision: str = "auto") -> None:
        self.backbone = backbone
        self.device = device
        self.dtype = select_dtype(device, precision)
        self.batch_size = backbone.cpu_batch_size * (1 if device.type == "cpu" else _GPU_BATCH_FACTOR)
        self._tower = backbone.create_inference_tower(device, self.dtype)
        self._is_automatic = precision == "auto"
        self._uploader = Uploader(device)

    def _switch_to_float32(self, reason: str) -> None:
        logger.info(f"{self.backbone.name} in {get_dtype_name(self.dtype)}: {reason}; using float32.")
        self.dtype = torch.float32
        self._tower = self.backbone.create_inference_tower(self.device, torch.float32)

    @torch.no_grad()
    def verify_precision(self, images: Sequence[Image.Image], library_transform: bool = True) -> None:
        """Compare the `crop` view's pooled features of `images` with the library's float32 forward pass.

        With `library_transform`, the reference also uses the library's preprocessing, and `RunError` is raised
        if float32 features differ from it.
        """
        backbone = self.backbone
        pixels = torch.from_numpy(np.stack([backbone.preprocess.render_view(image, "crop") for image in images]))
        inputs = normalize_pixels(pixels, backbone.preprocess)
        if library_transform and not backbone.is_resized:
            expected = backbone.compute_reference(torch.stack([backbone.transform_image(image) for image in images]))
        else:
            expected = backbone.compute_reference(inputs)

        def compute_cosine(tower: ImageTower) -> float:
            pooled = tower(inputs.to(self.device))["pooled"]
            return float(F.cosine_similarity(pooled.float().cpu(), expected).min().nan_to_num())

        cosine = compute_cosine(self._tower)
        if cosine >= MIN_COSINE:
            return
        if self.dtype != torch.float32:
            if self._is_automatic:
                self._switch_to_float32(f"`pooled` cosine similarity is {cosine:.4f}, below {MIN_COSINE}")
            cosine = compute_cosine(backbone.create_inference_tower(self.device, torch.float32))
        if library_transform and cosine < MIN_COSINE:
            raise RunError(
                f"The features of {backbone.name} have cosine similarity {cosine:.4f} to those of its library's own "
                f"transform and forward pass, below {MIN_COSINE}. This backbone is not supported."
            )

    def _encode_pixels(self, pixels: Tensor, kinds: Collection[str]) -> dict[str, Tensor]:
        features: dict[str, Tensor] = self._tower(normalize_pixels(pixels, self.backbone.preprocess), kinds)
        return features

    def _encode_packed(self, packed: Tensor, kinds: Collection[str]) -> dict[str, Tensor]:
        """Encode a batch of the `aspect` view, in one forward pass for each grid of patches."""
        size = self.backbone.preprocess.patch_size
        features: dict[str, Tensor] = {}
        grids, grid_indices = get_patch_grids(packed).unique(dim=0, return_inverse=True)
        pixels = self._uploader.upload_tensor(packed)
        order = self._uploader.upload_tensor(grid_indices.argsort(stable=True))
        for grid, indices in zip(grids.tolist(), order.split(grid_indices.bincount().tolist()), strict=True):
            images = unpack_images(pixels[indices], grid, size)
            for kind, values in self._encode_pixels(images, kinds).items():
                if kind not in features:
                    features[kind] = values.new_empty(len(packed), *values.shape[1:])
                features[kind][indices] = values
        return features

    @torch.no_grad()
    def submit_batch(self, pixels: Tensor, kinds: Collection[str], view: str = "crop") -> PendingFeatures:
        """Start encoding a `view`'s `pixels`. On a GPU, this does not synchronise."""
        if self._is_automatic and self.dtype == torch.bfloat16 and _FLOAT32_KIND in kinds:
            self._switch_to_float32(f"`{_FLOAT32_KIND}` features are inaccurate")
        if view == "aspect":
            features = self._encode_packed(pixels, kinds)
        else:
            features = self._encode_pixels(self._uploader.upload_tensor(pixels), kinds)
        stored_features = {kind: features[kind].half().contiguous() for kind in kinds}
        return PendingFeatures(self.backbone.name, start_download(stored_features, self.device))

    def __call__(self, pixels: Tensor, kinds: Collection[str], view: str = "crop") -> dict[str, Tensor]:
        """Return the features as the cache stores them: float16, on the CPU."""
        return self.submit_batch(pixels, kinds, view).wait_for_tensors()


def create_verified_encoder(backbone: Backbone, device: torch.device, precision: str) -> PixelEncoder:
    """Return an encoder that is verified on generated images, so that its precision depends on no data set."""
    encoder = PixelEncoder(backbone, device, precision)
    encoder.verify_precision(_generate_images())
    return encoder


def _generate_images() -> list[Image.Image]:
    """Return a thumbnail in landscape format and a larger image in portrait format."""
    rng = np.random.default_rng(0)
    return [
        draw_image("striped red", "star", rng).resize((136, 102)),
        draw_image("blue", "arrow", rng).resize((375, 500)),
    ]
