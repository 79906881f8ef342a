"""Loading the backbone of a finished run for inference, with only the weights that are used."""

import importlib.util
import json
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from . import clip
from .base import Backbone, Encoder, report_load_errors
from .checkpoint import Checkpoint, LazyStateDict
from .clip import Clip, SkipInitialisation, has_standard_image_tower, has_standard_text_tower
from .image_tower import ImageTower
from .registry import get_short_names, load_backbone
from .text import SiglipTextTower, TextEncoder, TextTower
from .text.siglip import collect_text_weights, has_siglip_text_tower
from .token_features import TokenLayout
from .transforms import Preprocess

_WEIGHTS_FILE = "open_clip_model.safetensors"
_REPOSITORIES = {
    "ViT-B-32/openai": "timm/vit_base_patch32_clip_224.openai",
    "ViT-B-16/openai": "timm/vit_base_patch16_clip_224.openai",
    "ViT-L-14/openai": "timm/vit_large_patch14_clip_224.openai",
}
"""Listed here because importing open_clip to look them up takes seconds and 250 MB."""
_EMPTY_TEXT_CONFIG = {"vocab_size": 1, "width": 1, "heads": 1, "layers": 1}


def restore_backbone(name: str, identity: Mapping[str, Any]) -> Backbone:
    """Return the backbone `name`, computing features as the store with this `identity` did.

    The caller compares the result's `identity["weights"]` with the expected digest.
    """
    if "imported" in identity:  # It records no preprocessing, so the library's applies.
        return load_backbone(name)
    prefix, _, spec = get_short_names().get(name, name).partition(":")
    if prefix == clip.PREFIX:
        # The library's loader handles every other source and format, and reports the errors.
        with suppress(OSError, ValueError, LookupError):
            config, checkpoint = _open_checkpoint(spec)
            is_supported = has_standard_text_tower(config) or has_siglip_text_tower(config)
            if is_supported and checkpoint.compute_digest() == identity["weights"]:
                return RestoredClip(name, checkpoint, config, identity, clip.get_local_directory(spec))
    backbone = load_backbone(name)
    backbone.restore(identity)
    return backbone


def _open_checkpoint(spec: str) -> tuple[dict[str, Any], Checkpoint]:
    """Return the model configuration and the checkpoint of an open_clip `spec`."""
    if directory := clip.get_local_directory(spec):
        config = json.loads((directory / "open_clip_config.json").read_bytes())["model_cfg"]
        return config, Checkpoint(directory / _WEIGHTS_FILE)
    model, _, tag = spec.partition("/")
    if repository := _REPOSITORIES.get(spec):
        package = importlib.util.find_spec("open_clip")
        assert package and package.origin
        config = json.loads((Path(package.origin).parent / "model_configs" / f"{model}.json").read_bytes())
        return config, Checkpoint(_fetch_weights(repository))
    import open_clip

    if spec.startswith("hf-hub:"):
        return open_clip.get_model_config(spec), Checkpoint(_fetch_weights(spec.partition(":")[2]))
    source = open_clip.get_pretrained_cfg(model, tag)
    path = _fetch_weights(source["hf_hub"].rpartition("/")[0]) if source else Path(tag)
    return open_clip.get_model_config(model) or {}, Checkpoint(path)


def _fetch_weights(repository: str) -> Path:
    """A downloaded file is used without a request to the hub, because its digest is verified."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    path = try_to_load_from_cache(repository, _WEIGHTS_FILE)
    return Path(path if isinstance(path, str) else hf_hub_download(repository, _WEIGHTS_FILE))


class RestoredClip(Clip):
    """A CLIP or SigLIP model for inference. Each tower reads its weights from a verified checkpoint on first use."""

    def __init__(
        self,
        name: str,
        checkpoint: Checkpoint,
        config: dict[str, Any],
        identity: Mapping[str, Any],
        directory: Path | None,
    ) -> None:
        self._directory = directory
        self.name = name
        self._checkpoint = checkpoint
        self.architecture = identity["architecture"]
        self.has_text = has_standard_text_tower(config)
        self.has_fixed_text = has_siglip_text_tower(config)
        self.config = config | self.architecture | {"scale": float(checkpoint.read_tensor("logit_scale").exp())}
        self.preprocess = Preprocess.from_identity(identity["preprocess"])
        self.identity = dict(identity)
        self.shapes = {"pooled": (config["embed_dim"],)}
        self.has_image_tower = has_standard_image_tower(config)
        if self.has_image_tower:
            width, _, patch_size, _ = checkpoint.entries["visual.conv1.weight"]["shape"]
            rows, columns = (side // patch_size for side in self.preprocess.shape)
            self.set_layout(TokenLayout(config["vision_cfg"]["layers"], width, 1, patch_size, (rows, columns)), True)
        else:
            visual = self.network.get_submodule("visual")
            self.add_token_kinds(getattr(visual, "trunk", visual))

    @cached_property
    def network(self) -> nn.Module:  # type: ignore[override]
        """The library's model with only its image tower."""
        import open_clip

        config = self.config
        weights = LazyStateDict(self._checkpoint, "visual.")
        with SkipInitialisation():
            network = open_clip.CLIP(
                config["embed_dim"], config["vision_cfg"], _EMPTY_TEXT_CONFIG, config["quick_gelu"]
            )
        for name, tensor in network.visual.state_dict().items():
            tensor.copy_(weights[name])
        return network.eval().requires_grad_(False)

    def reference(self, images: Tensor) -> Tensor:
        if self.has_image_tower:
            return self.encoder(images.device, torch.float32)(images, ["pooled"])["pooled"]
        return super().reference(images)

    def encoder(self, device: torch.device, dtype: torch.dtype) -> Encoder:
        if self.layout and self.has_image_tower:
            return ImageTower(LazyStateDict(self._checkpoint, "visual."), self.config, self.layout, device, dtype)
        return super().encoder(device, dtype)

    def _collect_text_weights(self) -> dict[str, Tensor]:
        state = {f"text.{name}": value for name, value in LazyStateDict(self._checkpoint, "text.").items()}
        with report_load_errors(self.name):
            return collect_text_weights(state, self.config, self._directory)

    def text_tower(self, device: torch.device, dtype: torch.dtype) -> TextEncoder:
        if self.has_fixed_text:
            return SiglipTextTower(self._collect_text_weights, self.config, device, dtype)
        return _LazyTextTower(LazyStateDict(self._checkpoint, ""), self.config, device, dtype)


class _LazyTextTower(TextTower):
    """Is initialised when an attribute other than `device`, `dtype` and `scale` is first read."""

    def __init__(
        self, weights: Mapping[str, Tensor], config: Mapping[str, Any], device: torch.device, dtype: torch.dtype
    ) -> None:
        self.device = device
        self.dtype = dtype
        self.scale = config["scale"]
        self._arguments = weights, config, device, dtype

    def __getattr__(self, name: str) -> Any:
        if "_arguments" in vars(self) and "_blocks" not in vars(self) and not name.startswith("__"):
            vars(self).update(vars(TextTower(*self._arguments)))
        return object.__getattribute__(self, name)
