"""CLIP models from open_clip."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..errors import UserError
from ..storage.tensors import compute_tensors_digest, write_tensors
from .base import Backbone, refuse_unsupported, report_load_errors
from .fused_clip import FusedClipVisual
from .spec import BackboneSpec, TextTowerKind
from .text import TextEncoder
from .text.siglip import SiglipTextTower, collect_text_weights, has_siglip_text_tower
from .text.tower import TEXT_TOWER_FILE, TextTower
from .tower import ImageTower
from .transforms import Preprocess, normalize_size

PREFIX = "open_clip"
NAMES = {
    "clip-vit-l14": "ViT-L-14/openai",
    "clip-vit-b32": "ViT-B-32/openai",
    "clip-vit-b16": "ViT-B-16/openai",
    "siglip2-b16": "ViT-B-16-SigLIP2/webli",
}

# A tower whose configuration has no other keys than these is the original CLIP's: for text, causal and
# pooled at the end token, which the prompt tree requires.
_STANDARD_IMAGE_KEYS = {"image_size", "layers", "width", "patch_size", "head_width", "mlp_ratio"}
_STANDARD_TEXT_KEYS = {"context_length", "vocab_size", "width", "heads", "layers", "mlp_ratio"}
_STANDARD_MODEL_KEYS = {"embed_dim", "quick_gelu", "vision_cfg", "text_cfg"}

# A weights file does not record its activation. OpenAI's checkpoints, which need QuickGELU, are recognised by the
# digest of their `ln_final.bias` in float16, or by an architecture whose published checkpoints all use it.
_OPENAI_DIGESTS = {"c77ad0ab02b409c5", "342bb4c2b0582dcf", "bd64bc75974d17e6", "38e3bb8cf868989d"}
_QUICK_GELU_MODELS = {"RN101", "RN50x4", "RN50x16", "RN50x64", "ViT-L-14-336"}


class SkipInitialisation(TorchFunctionMode):
    """Skips random initialisation, which dominates loading time. The strict load replaces every weight."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (nn.init.normal_, nn.init.uniform_, nn.init.kaiming_uniform_, Tensor.uniform_):
            return args[0] if args else kwargs["tensor"]
        return function(*args, **kwargs or {})


def load(name: str, model_name: str) -> "Clip":
    import open_clip

    model, _, tag = model_name.partition("/")
    if model_name.startswith(("hf-hub:", "local-dir:")):  # These name the architecture and the weights.
        model = model_name
        tag = ""
    elif not tag:
        raise UserError(f"'{name}' names no weights. Write open_clip:MODEL/TAG, as in ViT-B-32/openai.")
    with report_load_errors(name), SkipInitialisation():
        config = open_clip.get_model_config(model) or {}
        # open_clip only warns when the weights were trained with another activation than the model's.
        quick_gelu = open_clip.get_pretrained_cfg(model, tag).get("quick_gelu") or config.get("quick_gelu")
        quick_gelu = bool(quick_gelu or model in _QUICK_GELU_MODELS)
        create = partial(open_clip.create_model_from_pretrained, model, tag or None, return_transform=False)
        network = create(force_quick_gelu=quick_gelu)
        if not quick_gelu and _has_openai_weights(network):
            network = create(force_quick_gelu=True)
            quick_gelu = True
    with refuse_unsupported(name):
        return Clip(name, network, config | {"quick_gelu": quick_gelu}, get_local_directory(model_name))


def get_local_directory(model_name: str) -> Path | None:
    return Path(model_name.removeprefix("local-dir:")) if model_name.startswith("local-dir:") else None


def _has_openai_weights(network: nn.Module) -> bool:
    bias = network.state_dict().get("ln_final.bias")
    return bias is not None and compute_tensors_digest({"bias": bias.half()})[:16] in _OPENAI_DIGESTS


def has_standard_image_tower(config: Mapping[str, Any]) -> bool:
    return config["vision_cfg"].keys() <= _STANDARD_IMAGE_KEYS and isinstance(config["vision_cfg"].get("layers"), int)


def get_text_tower_kind(config: Mapping[str, Any]) -> TextTowerKind:
    if config.keys() <= _STANDARD_MODEL_KEYS and config["text_cfg"].keys() <= _STANDARD_TEXT_KEYS:
        return "causal"
    return "fixed" if has_siglip_text_tower(config) else "none"


def _create_preprocess(library_config: Mapping[str, Any]) -> Preprocess:
    size = normalize_size(library_config["size"])
    resize_mode = library_config["resize_mode"]
    fill = library_config["fill_color"] if resize_mode == "longest" else 0
    return Preprocess(
        size=size,
        mean=tuple(library_config["mean"]),
        std=tuple(library_config["std"]),
        interpolation="bilinear" if library_config["interpolation"] == "bilinear" else "bicubic",
        resize=size,
        resize_mode=resize_mode,
        fill=(fill, fill, fill),
    )


class Clip(Backbone):
    """The methods read the model only through `get_weights` and `visual`, so that a subclass can load them lazily."""

    def __init__(self, name: str, network: Any, config: dict[str, Any], directory: Path | None = None) -> None:
        """`directory` is that of a local model, which may have its tokenizer."""
        self.name = name
        self.network = network.eval().requires_grad_(False)
        self.config = config
        self.architecture = {"quick_gelu": config["quick_gelu"]}
        self.preprocess = _create_preprocess(self.visual.preprocess_cfg)
        self._directory = directory
        pooled_shape: tuple[int, ...] = (config["embed_dim"],)
        if not has_standard_image_tower(config):
            pooled_shape = tuple(self.compute_reference(torch.zeros(1, 3, *self.preprocess.shape)).shape[1:])
        self.spec = BackboneSpec({"pooled": pooled_shape}, get_text_tower_kind(config))
        self.detect_layout(getattr(self.visual, "trunk", self.visual))

    @property
    def visual(self) -> Any:
        """open_clip's image network. It may wrap a network of timm, as `trunk`, with a projection, as `head`."""
        return self.network.visual

    def get_weights(self, prefix: str = "") -> Mapping[str, Tensor]:
        """Return the weights whose names start with `prefix`, without it."""
        state = self.network.state_dict()
        return {name.removeprefix(prefix): value for name, value in state.items() if name.startswith(prefix)}

    def create_tower(self) -> ImageTower:
        if self.layout and hasattr(self.visual, "trunk"):
            return ImageTower(self.visual.trunk, self.layout, self.visual.head)
        return ImageTower(self.visual, self.layout)

    def create_inference_tower(self, device: torch.device, dtype: torch.dtype) -> ImageTower:
        if self.layout and has_standard_image_tower(self.config):
            # Its layers cast their own inputs, so the tower needs no autocast.
            return ImageTower(FusedClipVisual(self.get_weights("visual."), self.config, device, dtype), self.layout)
        return super().create_inference_tower(device, dtype)

    def compute_reference(self, images: Tensor) -> Tensor:
        pooled: Tensor = self.network.encode_image(images)
        return pooled

    def transform_image(self, image: Image.Image) -> Tensor:
        from open_clip.transform import PreprocessCfg, image_transform_v2

        inputs: Tensor = image_transform_v2(PreprocessCfg(**self.visual.preprocess_cfg), is_train=False)(image)
        return inputs

    def restore_identity(self, identity: Mapping[str, Any]) -> None:
        super().restore_identity(identity)
        self.architecture = identity["architecture"]
        self.config = self.config | self.architecture

    def create_text_tower(self, device: torch.device, dtype: torch.dtype) -> TextEncoder | None:
        if self.spec.text_tower == "causal":
            return TextTower(self.get_weights(), self.config, device, dtype)
        if self.spec.text_tower == "fixed":
            return SiglipTextTower(self._collect_siglip_weights, self._create_siglip_config(), device, dtype)
        return None

    def save_companions(self, store_directory: Path) -> None:
        path = store_directory / TEXT_TOWER_FILE
        if path.exists():
            return
        if self.spec.text_tower == "causal":
            weights = {name: value for name, value in self.get_weights().items() if not name.startswith("visual.")}
            write_tensors(path, weights, self.config)
        elif self.spec.text_tower == "fixed":
            write_tensors(path, self._collect_siglip_weights(), self._create_siglip_config())

    def _create_siglip_config(self) -> dict[str, Any]:
        return self.config | {"scale": float(self.get_weights()["logit_scale"].exp())}

    def _collect_siglip_weights(self) -> dict[str, Tensor]:
        with report_load_errors(self.name):
            return collect_text_weights(self.get_weights("text."), self.config, self._directory)
