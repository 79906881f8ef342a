"""What every head provides."""

import copy
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from ..backbones.text import TextEncoder, TextTower
from ..cache.memo import Tensors, load_or_compute
from ..cache.store import Feature, Shapes
from ..data.schema import Vocabulary, format_prompt_label
from ..errors import UserError
from ..runtime.device import autocast
from ..settings import Settings, TrainSettings
from ..storage.documents import compute_short_digest

Features = dict[str, Tensor]
"""A batch of each input, by the name that the head gave it; float16, as stored."""
Scorer = Callable[[Features], Tensor]
SMALL_TRAIN_SIZE = 500
TARGETS_KEY = "targets/{}"
"""With a column's index, the key in `Batch.features` of its `Column.targets`. See `Head.trains_all_columns`."""


class Input(NamedTuple):
    """A cached array that a head reads."""

    kind: str
    view: str = "crop"
    train_views: tuple[str, ...] = ()
    """If given, each epoch samples one of these views for each training image."""

    def features(self) -> set[Feature]:
        return {Feature(view, self.kind) for view in (self.view, *self.train_views)}


class Batch(NamedTuple):
    features: Features
    attr: Tensor
    obj: Tensor
    pair: Tensor
    """The index of each image's pair among the seen pairs."""


@dataclass(frozen=True)
class Context:
    """What a head is built for."""

    vocabulary: Vocabulary
    shapes: Shapes
    text_encoder: TextEncoder | None
    device: torch.device
    dtype: torch.dtype
    derived_directory: Path | None = None
    train_digest: str = ""
    """Identifies the training images."""

    @property
    def text(self) -> TextTower | None:
        """The text tower, if it can encode learnable prompts."""
        return self.text_encoder if isinstance(self.text_encoder, TextTower) else None

    def memoize(self, key: object, compute: Callable[[], Tensors]) -> Tensors:
        """Return `compute()` on the device, kept beside the cached features under the JSON value `key`."""
        path = self.derived_directory and self.derived_directory / f"{compute_short_digest(key)}.safetensors"
        return {name: tensor.to(self.device) for name, tensor in load_or_compute(path, compute).items()}


class Head(nn.Module):
    """A model over cached features. A subclass defines `scorer`, and `loss` if it is trained."""

    Settings: ClassVar[type[Settings]] = TrainSettings
    backbone: ClassVar[str] = "clip-vit-l14"
    text_use: ClassVar[Literal["required", "fixed", "optional", "none"]] = "optional"
    """`required` needs `Context.text`; `fixed` needs only `Context.text_encoder`."""
    pooled_only: ClassVar[Mapping[str, object]] = {}
    """Settings that replace the defaults where the cache has only the pooled vector."""
    aspect_defaults: ClassVar[Mapping[str, object]] = {}
    """Settings that replace the defaults on a transformer that has the `aspect` view, other than CLIP's."""
    small_data_defaults: ClassVar[Mapping[str, object]] = {}
    """Replace the defaults together for at most `SMALL_TRAIN_SIZE` training images, unless one of them is set."""
    search_space: ClassVar[Mapping[str, object]] = {"lr": {"low": 1e-4, "high": 1e-2, "log": True}}
    capturable: ClassVar[bool] = False
    """Whether `loss` has fixed shapes and never synchronises with the device, so that a CUDA graph can replay it."""
    decoupled_decay: ClassVar[bool] = False
    trains_all_columns: ClassVar[bool] = False
    """Whether the head defines `score_columns`. Unless the pairs hold all the labels, it then trains on every row:
    a batch has each column's targets under `TARGETS_KEY`, and its `attr`, `obj` and `pair` may be UNKNOWN."""
    scoring_settings: ClassVar[frozenset[str]] = frozenset()
    """Settings that only `scorer`, `encode_pairs` and `score_form` read, so that changing them needs no training."""

    def __init__(self, settings: Any, context: Context) -> None:
        super().__init__()
        self.settings = settings
        self.context = context
        self.vocabulary = context.vocabulary
        self.attr_words = [format_prompt_label(label) for label in self.vocabulary.attrs]
        self.obj_words = [format_prompt_label(label) for label in self.vocabulary.objs]
        self.pair_features: Tensor | None = None
        """The result of `encode_pairs` for all pairs, once the weights are final."""

    @classmethod
    def inputs(cls, settings: Any) -> dict[str, Input]:
        return {"pooled": Input("pooled")}

    @classmethod
    def features(cls, settings: Any) -> set[Feature]:
        return {feature for spec in cls.inputs(settings).values() for feature in spec.features()}

    @classmethod
    def find_inactive_settings(cls, settings: Any, has_text: bool) -> dict[str, str]:
        """Return the settings that can have no effect with this backbone, each with the reason."""
        return {}

    @classmethod
    def check_settings_active(cls, settings: Any, has_text: bool) -> None:
        """Raise `UserError` if a setting that can have no effect differs from its default and from 0."""
        for name, reason in cls.find_inactive_settings(settings, has_text).items():
            if (value := getattr(settings, name)) and value != cls.Settings.model_fields[name].default:
                raise UserError(f"`{name}` = {value!r} has no effect: {reason}. Remove it.")

    @classmethod
    def get_scoring_settings(cls) -> frozenset[str]:
        return cls.scoring_settings | {"feasibility"}

    def with_settings(self, settings: Any) -> Self:
        """Return a head that shares these weights, under `settings` that differ only in scoring settings."""
        head = copy.copy(self)
        head.settings = settings
        head.pair_features = None
        return head

    def prepare(self, batches: Iterator[Batch]) -> None:
        """Compute statistics of the training split before the first step."""

    def extra_rows(self, pairs: np.ndarray, rng: np.random.Generator) -> np.ndarray | None:
        """Return, for an epoch, further training images [images, n] that follow each image's batch.

        `pairs` has every training image's pair, and the result contains indices into it.
        """
        return None

    def loss(self, batch: Batch) -> Tensor:
        raise NotImplementedError(f"{type(self).__name__} has settings for training, so it needs a `loss`.")

    def scorer(self, pairs: np.ndarray) -> Scorer:
        """Return a function from features to the logits or log-probabilities [images, pairs] of these candidates."""
        raise NotImplementedError(f"{type(self).__name__} needs a `scorer`.")

    def score_columns(self, features: Features) -> list[Tensor]:
        """Return the logits [images, values] of each of `vocabulary.columns`: of a sigmoid if it is multi-label."""
        raise NotImplementedError(f"{type(self).__name__} sets `trains_all_columns`, so it needs `score_columns`.")

    def precompute(self, features: Features) -> Features | None:
        """Optionally return small outputs that no scoring setting affects.

        A scorer must accept them instead of `features`, and then read no trained weight. Sweeps rescore them.
        """
        return None

    def encode_pairs(self, pairs: np.ndarray) -> Tensor | None:
        """Optionally return a text feature for each pair. A run stores them, for `get_pair_features`."""
        return None

    def get_pair_features(self, pairs: np.ndarray) -> Tensor | None:
        """Return the result of `encode_pairs`, without computing it if it is stored."""
        stored = self.pair_features
        return self.encode_pairs(pairs) if stored is None else stored[torch.from_numpy(pairs)].float()

    @property
    def score_form(self) -> str:
        """`probability` if the protocol is to sweep its bias over the exponential of the scores."""
        return str(getattr(self.settings, "score", "logit"))

    def learning_rate(self, parameter: str) -> float:
        return float(self.settings.lr)

    def word_features(self) -> tuple[Tensor, Tensor]:
        """Return vectors of the attributes and of the objects, whose cosines measure similarity."""
        tower = self.context.text_encoder
        if tower is None:
            raise UserError("The feasibility filter needs a text tower, or a head with `word_features`.")
        attrs, objs = (
            tower.encode_texts([f"a photo of {word}" for word in words]) for words in (self.attr_words, self.obj_words)
        )
        return attrs, objs

    @property
    def tower(self) -> TextTower:
        assert self.context.text is not None
        return self.context.text

    def low_precision(self) -> torch.autocast:
        """Return the autocast context for the large products. Logits and losses belong outside it."""
        return autocast(self.context.device, self.context.dtype)

    def words_of(self, pairs: np.ndarray) -> tuple[Tensor, Tensor]:
        """Return the attribute and object indices of `pairs`, on the device."""
        attr, obj = torch.from_numpy(np.stack(self.vocabulary.encoding.decode(pairs))).to(self.context.device)
        return attr, obj
