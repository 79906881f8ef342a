"""Networks from timm."""

from typing import Any

import torch
from PIL import Image
from torch import Tensor

from ..images.views import ResizeMode
from .base import Backbone, refuse_unsupported, report_load_errors
from .spec import BackboneSpec
from .tower import ImageTower
from .transforms import Preprocess, normalize_size

PREFIX = "timm"
NAMES = {
    "resnet18": "resnet18.tv_in1k",  # timm's untagged `resnet18` has other weights than the papers used.
    "dinov2-b14": "vit_base_patch14_dinov2.lvd142m",
}
_RESIZE_MODES: dict[str, ResizeMode] = {"center": "shortest", "border": "longest", "squash": "squash"}


def load(name: str, model_name: str) -> "Timm":
    import timm

    with report_load_errors(name):
        network = timm.create_model(model_name, pretrained=True, num_classes=0)
    with refuse_unsupported(name):
        return Timm(name, network)


def create_uninitialized(model_name: str) -> "Timm":
    """Return an architecture with random weights, which the caller replaces."""
    import timm

    with report_load_errors(model_name):
        return Timm(model_name, timm.create_model(model_name, pretrained=False, num_classes=0))


class Timm(Backbone):
    def __init__(self, name: str, network: Any) -> None:
        from timm.data.config import resolve_model_data_config

        self.name = name
        self.network = network.eval().requires_grad_(False)
        self.architecture = network.pretrained_cfg["architecture"]
        self._data_config = resolve_model_data_config(network)
        self.preprocess = _create_preprocess(self._data_config)
        sample = self.create_tower()(torch.zeros(1, 3, *self.preprocess.shape))
        self.spec = BackboneSpec({kind: tuple(values.shape[1:]) for kind, values in sample.items()})
        self.detect_layout(network)

    def get_weights(self) -> dict[str, Tensor]:
        return dict(self.network.state_dict())

    def create_tower(self) -> ImageTower:
        return ImageTower(self.network, self.layout)

    def compute_reference(self, images: Tensor) -> Tensor:
        pooled: Tensor = self.network(images)
        return pooled

    def transform_image(self, image: Image.Image) -> Tensor:
        from timm.data.transforms_factory import create_transform

        inputs: Tensor = create_transform(**self._data_config)(image)
        return inputs


def _create_preprocess(data_config: dict[str, Any]) -> Preprocess:
    _, *size = data_config["input_size"]
    mean = tuple(data_config["mean"])
    resize_mode = _RESIZE_MODES[data_config["crop_mode"]]
    return Preprocess(
        size=normalize_size(size),
        mean=mean,
        std=tuple(data_config["std"]),
        interpolation=data_config["interpolation"],
        resize=normalize_size([int(side / data_config["crop_pct"]) for side in size]),
        resize_mode=resize_mode,
        fill=tuple(round(255 * value) if resize_mode == "longest" else 0 for value in mean),
    )
