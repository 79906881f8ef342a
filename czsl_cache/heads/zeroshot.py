"""Untrained CLIP or SigLIP, with one fixed prompt for each pair, and one for each value of a label column."""

from typing import Literal

import numpy as np
from pydantic import Field
from torch import Tensor

from ..settings import Settings, create_optional_field
from .base import Context, Features, Head, Input, Scorer
from .prompts import TEMPLATE, TEMPLATE_PATTERN, FixedPrompts, compute_clip_logits


class ZeroShotSettings(Settings):
    template: str = Field(TEMPLATE, pattern=TEMPLATE_PATTERN, description="The prompt.")
    view: Literal["crop", "pad", "aspect"] = create_optional_field("crop", description="The view to read.")


class ZeroShot(Head):
    Settings = ZeroShotSettings
    text_use = "fixed"
    trains_all_columns = True
    aspect_defaults = {"view": "aspect"}
    search_space = {
        "template": [
            TEMPLATE,
            "a photo of a {attr} {obj}.",
            "a product photo of {attr} {obj}",
            "{attr} {obj}",
            "a photo of {obj} that is {attr}",
        ]
    }
    scoring_settings = frozenset({"template"})

    @classmethod
    def inputs(cls, settings: ZeroShotSettings) -> dict[str, Input]:
        return {"pooled": Input("pooled", settings.view)}

    def __init__(self, settings: ZeroShotSettings, context: Context) -> None:
        super().__init__(settings, context)
        self._prompts = FixedPrompts(context)

    def encode_pairs(self, pairs: np.ndarray) -> Tensor:
        return self._prompts.encode(self.settings.template, pairs)

    def precompute(self, features: Features) -> Features:
        return {"pooled": features["pooled"]}

    def score_columns(self, features: Features) -> list[Tensor]:
        indices = range(len(self.vocabulary.columns))
        return [self._prompts.score_column(self, features["pooled"], index) for index in indices]

    def scorer(self, pairs: np.ndarray) -> Scorer:
        texts = self.get_pair_features(pairs)
        assert texts is not None
        return lambda features: compute_clip_logits(self, features["pooled"], texts)


HEAD = ZeroShot
