"""Typed settings. Each head extends one of these classes."""

import math
import tomllib
from collections.abc import Iterable, Mapping
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from .errors import UserError, create_unknown_name_error, format_items, format_parameter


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
    feasibility: bool = Field(False, description="Mask unlikely pairs in the open world.")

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
        return 1


class PromptSettings(TrainSettings):
    """The settings of a trained head that defines `encode_prompts`."""

    text_interval: int = create_optional_field(
        1, ge=1, description="Steps that share a pass through the text tower. `ulao` lowers its default on few images."
    )

    @property
    def cycle_length(self) -> int:
        return self.text_interval


class FinetuneSettings(TrainSettings):
    """The settings of a head that can be trained together with its backbone."""

    finetune: Literal["none", "last", "all"] = Field("none", description="The backbone's stages to train.")
    finetune_lr: float = Field(2e-5, gt=0, description="The backbone's learning rate.")
    start_from: str = Field("", description="A finished run whose head provides the initial weights.")

    @property
    def trains_backbone(self) -> bool:
        return self.finetune != "none"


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
