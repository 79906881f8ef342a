"""CLIP models from open_clip."""

import copy
from collections.abc import Collection, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..errors import UserError
from ..runtime.device import autocast
from ..storage.tensors import compute_tensors_digest, write_tensors
from .base import Backbone, Encoder, refuse_unsupported, report_load_errors
from .image_tower import ImageTower
from .library_tower import LibraryTower
from .text import TextEncoder
from .text.siglip import SiglipTextTower, collect_text_weights, has_siglip_text_tower
from .text.tower import TEXT_TOWER_FILE, TextTower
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


def load(name: str, spec: str) -> "Clip":
    import open_clip

    model, _, tag = spec.partition("/")
    if spec.startswith(("hf-hub:", "local-dir:")):  # These name the architecture and the weights.
        model = spec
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
        return Clip(name, network, config | {"quick_gelu": quick_gelu}, get_local_directory(spec))


def get_local_directory(spec: str) -> Path | None:
    return Path(spec.removeprefix("local-dir:")) if spec.startswith("local-dir:") else None


def _has_openai_weights(network: nn.Module) -> bool:
    bias = network.state_dict().get("ln_final.bias")
    return bias is not None and compute_tensors_digest({"bias": bias.half()})[:16] in _OPENAI_DIGESTS


def has_standard_image_tower(config: Mapping[str, Any]) -> bool:
    return config["vision_cfg"].keys() <= _STANDARD_IMAGE_KEYS and isinstance(config["vision_cfg"].get("layers"), int)


def has_standard_text_tower(config: Mapping[str, Any]) -> bool:
    return config.keys() <= _STANDARD_MODEL_KEYS and config["text_cfg"].keys() <= _STANDARD_TEXT_KEYS


class Clip(Backbone):
    def __init__(self, name: str, network: Any, config: dict[str, Any], directory: Path | None = None) -> None:
        """`directory` is that of a local model, which may have its tokenizer."""
        self._directory = directory
        self.name = name
        self.network = network.eval().requires_grad_(False)
        self.config = config
        self.architecture = {"quick_gelu": config["quick_gelu"]}
        self.has_text = has_standard_text_tower(config)
        self.has_fixed_text = has_siglip_text_tower(config)
        if self.has_fixed_text:
            self.config = config | {"scale": float(network.logit_scale.exp())}
        library_config = network.visual.preprocess_cfg
        size = normalize_size(library_config["size"])
        mode = library_config["resize_mode"]
        interpolation = "bilinear" if library_config["interpolation"] == "bilinear" else "bicubic"
        fill = (library_config["fill_color"] if mode == "longest" else 0,) * 3
        self.preprocess = Preprocess(
            size, tuple(library_config["mean"]), tuple(library_config["std"]), interpolation, size, 1, mode, fill
        )
        self.shapes = {"pooled": (config["embed_dim"],)}
        self.has_image_tower = has_standard_image_tower(config)
        if not self.has_image_tower:
            self.shapes = {"pooled": tuple(self.reference(torch.zeros(1, 3, *self.preprocess.shape)).shape[1:])}
        self.add_token_kinds(getattr(network.visual, "trunk", network.visual))

    def transform(self, image: Image.Image) -> Tensor:
        from open_clip.transform import PreprocessCfg, image_transform_v2

        config = PreprocessCfg(**self.network.get_submodule("visual").preprocess_cfg)  # type: ignore[arg-type]
        inputs: Tensor = image_transform_v2(config, is_train=False)(image)
        return inputs

    def restore(self, identity: Mapping[str, Any]) -> None:
        super().restore(identity)
        self.architecture = identity["architecture"]
        self.config = self.config | self.architecture

    def reference(self, images: Tensor) -> Tensor:
        pooled: Tensor = self.network.encode_image(images)  # type: ignore[operator]
        return pooled

    def encoder(self, device: torch.device, dtype: torch.dtype) -> Encoder:
        visual = self.network.get_submodule("visual")
        if self.layout and self.has_image_tower:
            return ImageTower(visual.state_dict(), self.config, self.layout, device, dtype)
        if self.layout:
            return LibraryTower(self.transformer, self.layout, device, dtype, getattr(visual, "head", None))
        visual = copy.deepcopy(visual).to(device)

        def encode(images: Tensor, kinds: Collection[str]) -> dict[str, Tensor]:
            with autocast(device, dtype):
                output = visual(images)
            return {"pooled": output[0] if isinstance(output, tuple) else output}

        return encode

    def _collect_text_weights(self) -> dict[str, Tensor]:
        state = self.network.state_dict()
        if self.has_text:
            return {name: value for name, value in state.items() if not name.startswith("visual.")}
        with report_load_errors(self.name):
            return collect_text_weights(state, self.config, self._directory)

    def text_tower(self, device: torch.device, dtype: torch.dtype) -> TextEncoder | None:
        if self.has_fixed_text:
            return SiglipTextTower(self._collect_text_weights, self.config, device, dtype)
        return TextTower(self._collect_text_weights(), self.config, device, dtype) if self.has_text else None

    def save_companions(self, store_directory: Path) -> None:
        if self.has_text_encoder and not (path := store_directory / TEXT_TOWER_FILE).exists():
            write_tensors(path, self._collect_text_weights(), self.config)
