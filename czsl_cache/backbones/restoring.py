"""Loading the backbone of a finished run for inference, with only the weights that are used."""

import importlib.util
import json
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from . import clip
from .base import Backbone
from .checkpoint import Checkpoint, LazyStateDict
from .clip import Clip, SkipInitialisation, get_text_tower_kind, has_standard_image_tower
from .registry import get_short_names, load_backbone
from .spec import BackboneSpec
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
    prefix, _, model_name = get_short_names().get(name, name).partition(":")
    if prefix == clip.PREFIX:
        # The library's loader handles every other source and format, and reports the errors.
        with suppress(OSError, ValueError, LookupError):
            config, checkpoint = _open_checkpoint(model_name)
            if get_text_tower_kind(config) != "none" and checkpoint.compute_digest() == identity["weights"]:
                return RestoredClip(name, checkpoint, config, identity, clip.get_local_directory(model_name))
    backbone = load_backbone(name)
    backbone.restore_identity(identity)
    return backbone


def _open_checkpoint(model_name: str) -> tuple[dict[str, Any], Checkpoint]:
    """Return the model configuration and the checkpoint of an open_clip `model_name`."""
    if directory := clip.get_local_directory(model_name):
        config = json.loads((directory / "open_clip_config.json").read_bytes())["model_cfg"]
        return config, Checkpoint(directory / _WEIGHTS_FILE)
    model, _, tag = model_name.partition("/")
    if repository := _REPOSITORIES.get(model_name):
        package = importlib.util.find_spec("open_clip")
        assert package and package.origin
        config = json.loads((Path(package.origin).parent / "model_configs" / f"{model}.json").read_bytes())
        return config, Checkpoint(_fetch_weights(repository))
    import open_clip

    if model_name.startswith("hf-hub:"):
        return open_clip.get_model_config(model_name), Checkpoint(_fetch_weights(model_name.partition(":")[2]))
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
        self.name = name
        self.identity = dict(identity)
        self.architecture = identity["architecture"]
        self.config = config | self.architecture
        self.preprocess = Preprocess.from_identity(identity["preprocess"])
        self.spec = BackboneSpec({"pooled": (config["embed_dim"],)}, get_text_tower_kind(config))
        self._checkpoint = checkpoint
        self._directory = directory
        if has_standard_image_tower(config):  # It is then served without importing open_clip.
            width, _, patch_size, _ = checkpoint.entries["visual.conv1.weight"]["shape"]
            image_height, image_width = self.preprocess.shape
            grid = image_height // patch_size, image_width // patch_size
            layout = TokenLayout(config["vision_cfg"]["layers"], width, 1, patch_size, grid)
            self.set_layout(layout, has_aspect_view=True)
        else:
            self.detect_layout(getattr(self.visual, "trunk", self.visual))

    @cached_property
    def visual(self) -> Any:
        import open_clip

        config = self.config
        with SkipInitialisation():
            model = open_clip.CLIP(config["embed_dim"], config["vision_cfg"], _EMPTY_TEXT_CONFIG, config["quick_gelu"])
        weights = self.get_weights("visual.")
        for name, tensor in model.visual.state_dict().items():
            tensor.copy_(weights[name])
        return model.visual.eval().requires_grad_(False)

    def get_weights(self, prefix: str = "") -> Mapping[str, Tensor]:
        return LazyStateDict(self._checkpoint, prefix)

    def compute_reference(self, images: Tensor) -> Tensor:
        pooled: Tensor = self.create_inference_tower(images.device, torch.float32)(images)["pooled"]
        return pooled
