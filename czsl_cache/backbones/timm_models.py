"""Networks from timm, pretrained or fine-tuned in a run."""

import copy
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from ..images.views import ResizeMode
from ..runtime.device import autocast
from ..storage.tensors import compute_tensors_digest, read_tensor_metadata, read_tensors, write_tensors
from .base import Backbone, Encoder, refuse_unsupported, report_load_errors
from .library_tower import LibraryTower, keep_stem_in_float32
from .transforms import Preprocess, normalize_size

PREFIX = "timm"
NAMES = {
    "resnet18": "resnet18.tv_in1k",  # timm's untagged `resnet18` has other weights than the papers used.
    "dinov2-b14": "vit_base_patch14_dinov2.lvd142m",
}
TUNED_WEIGHTS_FILE = "backbone.safetensors"
_RESIZE_MODES: dict[str, ResizeMode] = {"center": "shortest", "border": "longest", "squash": "squash"}


def load(name: str, spec: str) -> "Timm":
    import timm

    with report_load_errors(name):
        network = timm.create_model(spec, pretrained=True, num_classes=0)
    with refuse_unsupported(name):
        return Timm(name, spec, network)


def save_tuned_network(path: Path, spec: str, network: nn.Module) -> None:
    state = network.state_dict()
    write_tensors(path, state, {"spec": spec, "name": f"tuned-{compute_tensors_digest(state)[:8]}"})


def read_tuned_name(path: Path) -> str:
    return str(read_tensor_metadata(path)["name"])


def load_tuned_backbone(path: Path) -> "Timm":
    import timm

    state, notes = read_tensors(path)
    with report_load_errors(str(path)):
        network = timm.create_model(notes["spec"], pretrained=False, num_classes=0)
        network.load_state_dict(state)
    return Timm(notes["name"], notes["spec"], network, tuned=True)


class Timm(Backbone):
    def __init__(self, name: str, spec: str, network: Any, tuned: bool = False) -> None:
        from timm.data.config import resolve_model_data_config

        self.name = name
        self.spec = spec
        self.tuned = tuned
        self.network = network.eval().requires_grad_(False)
        self.architecture = network.pretrained_cfg["architecture"]
        self._data_config = config = resolve_model_data_config(network)
        size = config["input_size"][1:]
        mean = tuple(config["mean"])
        mode = _RESIZE_MODES[config["crop_mode"]]
        resize = normalize_size([int(side / config["crop_pct"]) for side in size])
        fill = tuple(round(255 * value) * (mode == "longest") for value in mean)
        self.preprocess = Preprocess(
            normalize_size(size), mean, tuple(config["std"]), config["interpolation"], resize, 1, mode, fill
        )
        sample = compute_features(network, torch.zeros(1, 3, *size))
        self.shapes = {kind: tuple(values.shape[1:]) for kind, values in sample.items()}
        self.add_token_kinds(network)

    def transform(self, image: Image.Image) -> Tensor:
        from timm.data.transforms_factory import create_transform

        inputs: Tensor = create_transform(**self._data_config)(image)
        return inputs

    def reference(self, images: Tensor) -> Tensor:
        pooled: Tensor = self.network(images)
        return pooled

    def encoder(self, device: torch.device, dtype: torch.dtype) -> Encoder:
        if self.layout:
            return LibraryTower(self.network, self.layout, device, dtype)
        network = copy.deepcopy(self.network)
        fold_batch_norms(network)
        network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        keep_stem_in_float32(network)

        def encode(images: Tensor, kinds: Collection[str]) -> dict[str, Tensor]:
            with autocast(device, dtype):
                return compute_features(network, images)

        return encode

    def save_companions(self, store_directory: Path) -> None:
        if self.tuned and not (store_directory / TUNED_WEIGHTS_FILE).exists():
            save_tuned_network(store_directory / TUNED_WEIGHTS_FILE, self.spec, self.network)


def compute_features(network: Any, images: Tensor) -> dict[str, Tensor]:
    """Return the pooled vector and, for a convolutional network, the last map as [height, width, channels]."""
    output = network.forward_features(images)
    if not isinstance(output, Tensor):  # CoaT and CrossViT return a tensor per scale.
        return {"pooled": network.forward_head(output, pre_logits=True)}
    features = {"pooled": network.forward_head(output.float(), pre_logits=True)}
    if output.ndim == 4 and output.shape[1] == network.num_features:
        features["map"] = output.permute(0, 2, 3, 1)
    return features


def fold_batch_norms(network: nn.Module) -> None:
    """In a ResNet, merge each batch norm into the convolution before it."""
    from timm.models.resnet import ResNet

    if not isinstance(network, ResNet):
        return
    for module in list(network.modules()):
        children = list(module.named_children())
        for (conv_name, conv), (norm_name, norm) in zip(children, children[1:], strict=False):  # noqa: RUF007
            if type(conv) is nn.Conv2d and type(norm) is nn.BatchNorm2d:
                setattr(module, conv_name, nn.utils.fuse_conv_bn_eval(conv, norm))
                setattr(module, norm_name, nn.Identity())
