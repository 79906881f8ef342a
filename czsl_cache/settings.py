"""Typed settings. Each head extends one of these classes."""

import math
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic.fields import FieldInfo

from .errors import UserError, create_unknown_name_error, format_items, format_parameter

MAX_TOPK = 100
LORA_LEARNING_RATE = 2e-4
FinetuneMode = Literal["none", "lora", "last", "all"]
Augmentation = Literal["perspective", "crop", "none"]


class ValidatedModel(BaseModel):
    """Values from a user: an unknown key is rejected with the closest match."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)

    @classmethod
    def check(cls, values: Mapping[str, Any], kind: str = "setting") -> Self:
        for key in values:
            if key not in cls.model_fields:
                raise create_unknown_name_error(kind, key, cls.model_fields)
        try:
            return cls(**values)
        except ValidationError as error:
            messages = [_format_validation_error(details) for details in error.errors()]
            raise UserError(f"Invalid {kind}:{format_items(messages)}") from error


def _format_validation_error(details: Mapping[str, Any]) -> str:
    if not details["loc"]:
        return details["msg"]
    return f"{details['loc'][0]} = {details['input']!r}: {details['msg']}"


def create_optional_field(default: Any, **arguments: Any) -> Any:
    """Return a setting that is not recorded at its default, so that the digests of runs without it stay valid."""
    return Field(default, exclude_if=lambda value: value == default, **arguments)


class Settings(ValidatedModel):
    """The settings of every head."""

    precision: Literal["auto", "float32", "bfloat16"] = Field("auto", description="Of the large products.")
    feasibility: bool | str = Field(
        False,
        union_mode="left_to_right",
        description="Mask unlikely pairs in the open world: by the words' similarity, or by a file of scores.",
    )
    metric_topk: int = create_optional_field(
        1, ge=1, le=MAX_TOPK, description="Select the epoch and report with the top K pairs counted as correct."
    )

    @classmethod
    def check(cls, values: Mapping[str, Any], kind: str = "setting") -> Self:
        for name in sorted(values.keys() - cls.model_fields.keys()):
            if name in PromptSettings.model_fields:
                owner = TrainSettings if name in TrainSettings.model_fields else PromptSettings
                heads = "a trained head" if owner is TrainSettings else "a head that learns prompts"
                raise UserError(f"`{name}` is a setting of {heads}, whose `Settings` derive from `{owner.__name__}`.")
        return super().check(values, kind)

    @classmethod
    def get_declared_field(cls, name: str) -> FieldInfo:
        """Return a setting's range and description. A plain `lr: float = 0.1` in a subclass keeps those of `lr`."""
        field = cls.model_fields[name]
        inherited = PromptSettings.model_fields.get(name)
        is_plain = not field.metadata and not field.description
        return inherited if inherited and is_plain and inherited.annotation == field.annotation else field

    def check_inherited_ranges(self) -> None:
        """Raise `UserError` for a changed value outside the range of `get_declared_field`. Stored runs skip this."""
        fields = type(self).model_fields
        names = [name for name in fields if self.get_declared_field(name) is not fields[name]]
        PromptSettings.check({name: value for name, value in self if name in names and value != fields[name].default})

    @property
    def feasibility_file(self) -> Path | None:
        return Path(self.feasibility) if self.feasibility and isinstance(self.feasibility, str) else None

    def find_inactive(self) -> dict[str, str]:
        """Return the settings of this module that the others leave without effect, each with the reason."""
        return {}

    @property
    def trains_backbone(self) -> bool:
        """Whether training reads the image files instead of the cache."""
        return False


class TrainSettings(Settings):
    """The settings of every trained head."""

    epochs: int = Field(6, ge=1, description="Passes over the train split.")
    batch_size: int = Field(256, ge=2, description="Images in a step.")
    lr: float = Field(5e-4, gt=0, description="Adam's learning rate.")
    weight_decay: float = Field(1e-5, ge=0, description="Adam's weight decay.")
    schedule: Literal["cosine", "constant", "step"] = Field(
        "cosine", description="The learning rate over time. `step` halves it after each quarter of the epochs."
    )
    min_steps: int = Field(30, ge=1, description="An epoch repeats a small split until it has this many steps.")
    max_steps: int = Field(0, ge=0, description="Truncate each epoch to this many steps; 0 for no limit.")
    average: bool = Field(False, description="Evaluate and keep the mean of the weights over all steps so far.")
    patience: int = Field(0, ge=0, description="Stop after this many epochs with no gain on val; 0 for never.")
    lr_warmup_steps: int = create_optional_field(
        0, ge=0, description="The learning rates rise linearly over this many steps."
    )
    grad_clip_norm: float = create_optional_field(
        0.0, ge=0, description="Scale the gradients down to this total norm; 0 for no limit."
    )
    accumulation_steps: int = create_optional_field(1, ge=1, description="Steps whose mean gradient makes one update.")
    start_from: str = create_optional_field("", description="A finished run whose head provides the initial weights.")
    finetune: FinetuneMode = create_optional_field(
        "none", description="Also train the image tower: adapters, its last blocks, or all of it."
    )
    finetune_lr: float = create_optional_field(
        2e-5, gt=0, description=f"The image tower's learning rate. With `lora`, the default is {LORA_LEARNING_RATE}."
    )
    finetune_blocks: int = create_optional_field(
        0, ge=0, description="Train the last N blocks. 0 is all of them for `lora`, and one for `last`."
    )
    lora_rank: int = create_optional_field(8, ge=1, le=1024, description="The rank of each adapter.")
    finetune_augmentation: Augmentation = create_optional_field(
        "perspective", description="A random flip with a perspective and a rotation, or with a crop."
    )
    finetune_checkpointing: bool = create_optional_field(
        False, description="Recompute all of the tower's activations, and not only those beyond the memory limit."
    )

    @property
    def trains_backbone(self) -> bool:
        return self.finetune != "none"

    def find_inactive(self) -> dict[str, str]:
        names = {
            "none": ["finetune_blocks", "lora_rank", "finetune_augmentation", "finetune_checkpointing"],
            "lora": [],
            "last": ["lora_rank"],
            "all": ["finetune_blocks", "lora_rank"],
        }
        return dict.fromkeys(names[self.finetune], f"`finetune` is '{self.finetune}'")

    def get_batch_size(self, row_count: int) -> int:
        """Return the number of images in a step, for a train split of `row_count` images."""
        return max(2, min(self.batch_size, row_count))

    def count_steps(self, row_count: int) -> int:
        """Return the number of steps in an epoch, for a train split of `row_count` images."""
        count = max(self.min_steps, math.ceil(row_count / self.get_batch_size(row_count)))
        return min(count, self.max_steps or count)

    @property
    def cycle_length(self) -> int:
        """The number of steps for which the result of `Head.encode_prompts` is held."""
        return self.accumulation_steps


class PromptSettings(TrainSettings):
    """The settings of a trained head that defines `encode_prompts`."""

    text_interval: int = create_optional_field(
        1, ge=1, description="Steps that share a pass through the text tower. `ulao` lowers its default on few images."
    )

    @property
    def cycle_length(self) -> int:
        return self.text_interval * self.accumulation_steps


def _get_description(name: str) -> str | None:
    return TrainSettings.model_fields[name].description


class FinetuneSettings(TrainSettings):
    """The settings of a head on a convolutional network, with random crops. Its runs always record `finetune`."""

    finetune: FinetuneMode = Field("none", description=_get_description("finetune"))
    finetune_lr: float = Field(2e-5, gt=0, description=_get_description("finetune_lr"))
    start_from: str = Field("", description=_get_description("start_from"))
    finetune_augmentation: Augmentation = create_optional_field(
        "crop", description=_get_description("finetune_augmentation")
    )


def parse_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    """Return `KEY=VALUE` strings as a dictionary. A value is read as in TOML, where text needs no quotes."""
    values = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not equals:
            raise UserError(f"{format_parameter('settings')} takes KEY=VALUE, not '{assignment}'.")
        values[key.strip()] = _parse_value(text.strip())
    return values


def _parse_value(text: str) -> Any:
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        if text.startswith("[") and text.endswith("]"):  # A shell turns ["a","b"] into [a,b].
            return [item.strip() for item in text[1:-1].split(",")]
        return text
