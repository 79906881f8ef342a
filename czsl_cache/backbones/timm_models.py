"""Networks from timm, pretrained or fine-tuned in a run."""

from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from ..images.views import ResizeMode
from ..storage.tensors import compute_tensors_digest, read_tensor_metadata, read_tensors, write_tensors
from .base import Backbone, refuse_unsupported, report_load_errors
from .spec import BackboneSpec
from .tower import ImageTower
from .transforms import Preprocess, normalize_size

PREFIX = "timm"
NAMES = {
    "resnet18": "resnet18.tv_in1k",  # timm's untagged `resnet18` has other weights than the papers used.
    "dinov2-b14": "vit_base_patch14_dinov2.lvd142m",
}
TUNED_WEIGHTS_FILE = "backbone.safetensors"
_RESIZE_MODES: dict[str, ResizeMode] = {"center": "shortest", "border": "longest", "squash": "squash"}


def load(name: str, model_name: str) -> "Timm":
    import timm

    with report_load_errors(name):
        network = timm.create_model(model_name, pretrained=True, num_classes=0)
    with refuse_unsupported(name):
        return Timm(name, model_name, network)


def read_tuned_name(path: Path) -> str:
    return str(read_tensor_metadata(path)["name"])


def load_tuned_backbone(path: Path) -> "Timm":
    import timm

    state, metadata = read_tensors(path)
    with report_load_errors(str(path)):
        network = timm.create_model(metadata["spec"], pretrained=False, num_classes=0)
        network.load_state_dict(state)
    return Timm(metadata["name"], metadata["spec"], network, is_tuned=True)


class Timm(Backbone):
    def __init__(self, name: str, model_name: str, network: Any, is_tuned: bool = False) -> None:
        from timm.data.config import resolve_model_data_config

        self.name = name
        self.model_name = model_name
        self.network = network.eval().requires_grad_(False)
        self.architecture = network.pretrained_cfg["architecture"]
        self._is_tuned = is_tuned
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

    def save_companions(self, store_directory: Path) -> None:
        if self._is_tuned and not (store_directory / TUNED_WEIGHTS_FILE).exists():
            self.save_weights(store_directory / TUNED_WEIGHTS_FILE)

    def save_weights(self, path: Path) -> None:
        """Write the file that `load_tuned_backbone` reads."""
        weights = self.get_weights()
        write_tensors(path, weights, {"spec": self.model_name, "name": f"tuned-{compute_tensors_digest(weights)[:8]}"})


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
