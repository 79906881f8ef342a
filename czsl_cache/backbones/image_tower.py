"""The original CLIP's vision transformer, with fused kernels."""

from collections.abc import Collection, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .blocks import FrozenLayerNorm, FrozenLinear, build_blocks, compute_attention
from .token_features import TokenLayout


class ImageTower(nn.Module):
    """A frozen vision transformer from open_clip's `visual` state dict and model configuration."""

    class_embedding: Tensor
    positional_embedding: Tensor
    proj: Tensor

    def __init__(
        self,
        weights: Mapping[str, Tensor],
        config: Mapping[str, Any],
        layout: TokenLayout,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        super().__init__()
        self.layout = layout
        head_count = layout.width // config["vision_cfg"].get("head_width", 64)
        self._attend = partial(compute_attention, head_count=head_count)
        # Rounding this first product would cause three quarters of half precision's error.
        kernel = weights["conv1.weight"].permute(0, 2, 3, 1).flatten(1)
        self.patch_embedding = FrozenLinear(kernel, None, device, torch.float32)
        self.blocks = build_blocks(weights, "swish" if config["quick_gelu"] else "gelu", device, dtype)
        self.input_norm, self.output_norm = (FrozenLayerNorm(weights, name, device) for name in ("ln_pre", "ln_post"))
        for name in ("class_embedding", "positional_embedding", "proj"):
            self.register_buffer(name, weights[name].to(device), persistent=False)

    def _embed_patches(self, images: Tensor) -> Tensor:
        size = self.layout.patch_size
        patches = images.unfold(2, size, size).unfold(3, size, size).permute(0, 2, 3, 4, 5, 1)
        x = self.patch_embedding(patches.flatten(3).flatten(1, 2))
        x = torch.cat([self.class_embedding.expand(x.shape[0], 1, -1), x], dim=1)
        return self.input_norm(
            x + self.layout.resample_positions(self.positional_embedding, self.layout.get_grid(images))
        )

    def forward(self, images: Tensor, kinds: Collection[str] = ()) -> dict[str, Tensor]:
        x = self._embed_patches(images)

        def iterate_blocks() -> Iterator[tuple[int, Tensor]]:
            nonlocal x
            for index, block in enumerate(self.blocks):
                yield index, (x := block(x, self._attend))

        features = self.layout.summarize_blocks(iterate_blocks(), kinds)
        x = self.output_norm(x)
        features |= self.layout.summarize_output(x, self.layout.get_grid(images), kinds)
        return features | {"pooled": x[:, 0] @ self.proj}
