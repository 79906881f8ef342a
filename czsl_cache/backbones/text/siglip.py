"""SigLIP's text tower. It attends over a padded context in both directions, so prompts share no computation."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...errors import UserError
from ...runtime.logging import track_progress
from ...storage.tensors import read_tensor_metadata, read_tensors
from ..blocks import FrozenLayerNorm, build_blocks, compute_attention
from .tokenizer import fetch_tokenizer_json, load_tokenizer
from .tower import TEXT_TOWER_FILE, import_tokenizer_module, require_text_list

_BATCH_SIZE = 16


def has_siglip_text_tower(config: Mapping[str, Any]) -> bool:
    text = config["text_cfg"]
    expected = {"no_causal_mask": True, "pool_type": "last", "proj_bias": True}
    return "hf_tokenizer_name" in text and "hf_model_name" not in text and text.items() >= expected.items()


def collect_text_weights(
    weights: Mapping[str, Tensor], config: Mapping[str, Any], model_directory: Path | None
) -> dict[str, Tensor]:
    """Return the text tower's `weights`, with the JSON of its tokenizer as bytes."""
    text_config = config["text_cfg"]
    tokenizer = fetch_tokenizer_json(text_config["hf_tokenizer_name"], model_directory, text_config["context_length"])
    return dict(weights) | {"tokenizer": torch.frombuffer(bytearray(tokenizer.encode()), dtype=torch.uint8)}


class SiglipTextTower:
    """Encodes fixed prompts. The weights, over 1 GB with SigLIP2's vocabulary, load when the first one is encoded."""

    def __init__(
        self,
        load_weights: Callable[[], Mapping[str, Tensor]],
        config: Mapping[str, Any],
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        self.device = device
        self.dtype = dtype
        self._load_weights = load_weights
        self._config = config["text_cfg"]
        self.scale: float = config["scale"]
        """The inverse of the model's temperature."""

    @classmethod
    def load(cls, store_directory: Path, device: torch.device, dtype: torch.dtype) -> Self:
        path = store_directory / TEXT_TOWER_FILE
        return cls(lambda: read_tensors(path)[0], read_tensor_metadata(path), device, dtype)

    @cached_property
    def _parts(self) -> tuple[Mapping[str, Tensor], Any, nn.ModuleList, FrozenLayerNorm]:
        """The weights, the tokenizer, the blocks and the output norm."""
        weights = self._load_weights()
        eps = self._config.get("norm_kwargs", {}).get("eps", 1e-5)
        is_tanh = self._config.get("act_kwargs", {}).get("approximate") == "tanh"
        tokenizer = load_tokenizer(weights["tokenizer"].numpy().tobytes().decode())
        blocks = build_blocks(weights, "gelu_tanh" if is_tanh else "gelu", self.device, self.dtype, eps)
        output_norm = FrozenLayerNorm(weights, "ln_final", self.device, eps)
        return weights, tokenizer, blocks, output_norm

    @torch.no_grad()
    def encode_texts(self, texts: Sequence[str]) -> Tensor:
        """Return the unit features [texts, dim]. Raise `UserError` if a text exceeds the context."""
        texts = require_text_list(texts)
        weights, tokenizer, blocks, output_norm = self._parts
        clean_mode = self._config.get("tokenizer_kwargs", {}).get("clean", "whitespace")
        clean = import_tokenizer_module().get_clean_fn(clean_mode)
        tokens = [tokenizer.encode(clean(text)).ids for text in texts]
        for text, ids in zip(texts, tokens, strict=True):
            if len(ids) > self._config["context_length"]:
                raise UserError(f"The prompt '{text[:80]}…' exceeds SigLIP's token limit. Shorten its labels.")

        attend = partial(compute_attention, head_count=self._config["heads"])
        outputs = []
        with track_progress("Encoding prompts", len(texts)) as advance:
            for batch in torch.tensor(tokens).split(_BATCH_SIZE):
                x = (weights["token_embedding.weight"][batch] + weights["positional_embedding"]).to(self.device)
                for block in blocks:
                    x = block(x, attend)
                outputs.append(output_norm(x[:, -1]))
                advance(len(batch))

        weight = weights["text_projection.weight"].to(self.device)
        bias = weights["text_projection.bias"].to(self.device)
        return F.normalize(F.linear(torch.cat(outputs), weight, bias), dim=-1)
