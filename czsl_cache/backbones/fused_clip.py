"""The original CLIP's image network with fused kernels, built from its weights alone.

It substitutes for open_clip's module in an `ImageTower`. docs/architecture.md has the measurements that justify it.
"""

from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .blocks import FrozenLayerNorm, FrozenLinear, build_blocks, compute_attention


class FusedClipVisual(nn.Module):
    """Has the attributes of open_clip's `VisionTransformer` that `ImageTower` reads, under the same names."""

    attn_pool = None
    class_embedding: Tensor
    positional_embedding: Tensor
    proj: Tensor

    def __init__(
        self, weights: Mapping[str, Tensor], config: Mapping[str, Any], device: torch.device, dtype: torch.dtype
    ) -> None:
        """`weights` is the state dict of open_clip's `visual`, and `config` is the model's configuration."""
        super().__init__()
        kernel = weights["conv1.weight"]
        width, _, self._patch_size, _ = kernel.shape
        self._attend = partial(compute_attention, head_count=width // config["vision_cfg"].get("head_width", 64))
        # Rounding this first product would cause three quarters of half precision's error.
        self.patch_embedding = FrozenLinear(kernel.permute(0, 2, 3, 1).flatten(1), None, device, torch.float32)
        self.ln_pre = FrozenLayerNorm(weights, "ln_pre", device)
        blocks = build_blocks(weights, "swish" if config["quick_gelu"] else "gelu", device, dtype)
        self.transformer = nn.ModuleDict({"resblocks": blocks})
        self.ln_post = FrozenLayerNorm(weights, "ln_post", device)
        for name in ("class_embedding", "positional_embedding", "proj"):
            self.register_buffer(name, weights[name].to(device), persistent=False)

    def forward_intermediates(self, images: Tensor, indices: Collection[int], **options: object) -> dict[str, Any]:
        """Return what open_clip's method returns with `output_fmt="NLC"` and `output_extra_tokens=True`."""
        x = self._embed_patches(images)
        outputs = []
        for index, block in enumerate(self.transformer["resblocks"].children()):
            x = block(x, self._attend)
            if index in indices:
                outputs.append(x)
        return {
            "image_intermediates_prefix": [output[:, :1] for output in outputs],
            "image_intermediates": [output[:, 1:] for output in outputs],
            "image_features": self.ln_post(x[:, 0]) @ self.proj,
        }

    def _embed_patches(self, images: Tensor) -> Tensor:
        size = self._patch_size
        patches = images.unfold(2, size, size).unfold(3, size, size).permute(0, 2, 3, 4, 5, 1)
        x = self.patch_embedding(patches.flatten(3).flatten(1, 2))
        x = torch.cat([self.class_embedding.expand(x.shape[0], 1, -1), x], dim=1)
        return self.ln_pre(x + self.positional_embedding)
