"""CSP (Nayak, Yu and Bach, 2023): learnable attribute and object words in a fixed prompt."""

import numpy as np
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from ..settings import PromptSettings
from .base import Batch, Context, Head, Scorer
from .held_prompts import PromptFeatures
from .prompts import SoftPrompts, compute_clip_logits


class CspSettings(PromptSettings):
    lr: float = Field(3e-3, gt=0, description="Adam's learning rate.")
    word_dropout: float = Field(0.2, ge=0, lt=1, description="Dropout on the attribute words.")


class Csp(Head):
    Settings = CspSettings
    text_use = "required"
    capturable = True
    search_space = {
        "lr": {"low": 3e-4, "high": 3e-2, "log": True},
        "word_dropout": {"low": 0.0, "high": 0.4},
        "weight_decay": {"low": 1e-6, "high": 1e-3, "log": True},
    }

    def __init__(self, settings: CspSettings, context: Context) -> None:
        super().__init__(settings, context)
        self.attrs = nn.Parameter(self.tower.word_vectors(self.attr_words))
        self.objs = nn.Parameter(self.tower.word_vectors(self.obj_words))
        self._seen_prompts = self._build_prompts(self.vocabulary.seen)

    def _build_prompts(self, pairs: np.ndarray) -> SoftPrompts:
        attr, obj = self.vocabulary.encoding.decode(pairs)
        prompts = SoftPrompts(self.tower, {"attrs": len(self.attrs), "objs": len(self.objs)})
        return prompts.add(("attrs", attr), ("objs", obj))

    def _encode_words(self, prompts: SoftPrompts) -> Tensor:
        attrs = F.dropout(self.attrs, self.settings.word_dropout, self.training)
        return prompts({"attrs": attrs, "objs": self.objs})[0]

    def encode_prompts(self) -> PromptFeatures:
        return {"pairs": self._encode_words(self._seen_prompts)}

    def loss(self, batch: Batch) -> Tensor:
        texts = self.get_prompt_features()["pairs"]
        return F.cross_entropy(compute_clip_logits(self, batch.features["pooled"], texts), batch.pair)

    def encode_pairs(self, pairs: np.ndarray) -> Tensor:
        return self._encode_words(self._build_prompts(pairs))

    def scorer(self, pairs: np.ndarray) -> Scorer:
        texts = self.get_pair_features(pairs)
        assert texts is not None
        return lambda features: compute_clip_logits(self, features["pooled"], texts)


HEAD = Csp
