"""What every head provides."""

import copy
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from ..backbones.spec import BackboneSpec, Shapes
from ..backbones.text import TextEncoder, TextTower
from ..cache.memo import Memo, Tensors
from ..cache.store import Feature
from ..data.schema import Vocabulary, format_prompt_label
from ..errors import UserError
from ..runtime.device import autocast
from ..settings import PromptSettings, Settings, TrainSettings
from .held_prompts import HeldPrompts, PromptFeatures

Features = dict[str, Tensor]
"""A batch of each input, by the name that the head gave it; float16 as stored, or float32 in fine-tuning."""
Scorer = Callable[[Features], Tensor]
Embedder = Callable[[Features], Features]
TextUse = Literal["required", "fixed", "optional", "none"]

TARGETS_KEY = "targets/{}"
"""With a column's index, the key under which `Batch.features` also has that entry of `Batch.targets`."""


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
    targets: tuple[Tensor, ...] = ()
    """For each label column, the value indices [images, most values in a cell], padded with UNKNOWN. It is empty
    unless the head sets `trains_all_columns` and the data set has more labels than its pairs."""
    rows: Tensor | None = None
    """Each image's row in the data set."""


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
    """Identifies the training images and their labels."""
    head_id: str = ""
    """Identifies the head's class and inputs and, for a user's head, its files and settings."""

    @property
    def text(self) -> TextTower | None:
        """The text tower, if it can encode learnable prompts."""
        return self.text_encoder if isinstance(self.text_encoder, TextTower) else None

    def memoize(self, key: object, compute: Callable[[], Tensors]) -> Tensors:
        """Return `compute()` on the device, kept beside the cached features under the JSON value `key`.

        The store, `train_digest` and `head_id` are added to `key`, which must have every other input of the result.
        """
        tensors = Memo.create(self.derived_directory, [self.head_id, self.train_digest, key]).load_or_compute(compute)
        return {name: tensor.to(self.device) for name, tensor in tensors.items()}


@dataclass(frozen=True)
class HeadSpec:
    """What a head can do, which is all that other packages know of it. `Head` documents each field."""

    backbone: str
    text_use: TextUse
    capturable: bool
    decoupled_decay: bool
    trains_all_columns: bool
    exportable: bool
    scoring_settings: frozenset[str]
    search_space: Mapping[str, object]


class Head(nn.Module):
    """A model over cached features. A subclass defines `scorer`, and `loss` if it is trained.

    It declares its capabilities and its conditional defaults in the class attributes, which `get_spec` and
    `get_defaults` collect.
    """

    Settings: ClassVar[type[Settings]] = TrainSettings

    backbone: ClassVar[str] = "clip-vit-l14"
    """The default backbone."""
    text_use: ClassVar[TextUse] = "optional"
    """`required` needs `Context.text`; `fixed` needs only `Context.text_encoder`."""
    capturable: ClassVar[bool] = False
    """Whether `loss` has fixed shapes and never synchronises with the device, so that a CUDA graph can replay it."""
    decoupled_decay: ClassVar[bool] = False
    """Whether the optimiser is AdamW instead of Adam."""
    trains_all_columns: ClassVar[bool] = False
    """Whether the head defines `score_columns`. Unless the pairs hold all the labels, it then trains on every row:
    a batch has each column's `targets`, and its `attr`, `obj` and `pair` may be UNKNOWN."""
    exportable: ClassVar[bool] = False
    """Whether `torch.export` can trace a built-in head's scoring."""
    scoring_settings: ClassVar[frozenset[str]] = frozenset()
    """Settings that only `scorer`, `encode_pairs` and `score_form` read, so that changing them needs no training."""
    search_space: ClassVar[Mapping[str, object]] = {"lr": {"low": 1e-4, "high": 1e-2, "log": True}}
    """The default space of a sweep."""

    data_files: ClassVar[Sequence[str]] = ()
    """The files that a user's head reads with `get_data_path`, relative to its own file and written as literals. They
    are frozen at launch, and are stored and digested with its code."""
    _data_directory: ClassVar[Path | None] = None

    pooled_only: ClassVar[Mapping[str, object]] = {}
    """Settings that replace the defaults where the cache has only the pooled vector."""
    aspect_defaults: ClassVar[Mapping[str, object]] = {}
    """Settings that replace the defaults on a transformer that has the `aspect` view, other than CLIP's."""
    small_data_defaults: ClassVar[Mapping[str, object]] = {}
    """Replace the defaults together for at most `small_train_size` training images, unless one of them is set."""
    small_train_size: ClassVar[int] = 500

    def __init__(self, settings: Any, context: Context) -> None:
        super().__init__()
        self.settings = settings
        self.context = context
        self.vocabulary = context.vocabulary
        self.attr_words = [format_prompt_label(label) for label in self.vocabulary.attrs]
        self.obj_words = [format_prompt_label(label) for label in self.vocabulary.objs]
        self.pair_features: Tensor | None = None
        """The result of `encode_pairs` for all pairs, once the weights are final."""
        self.held_prompts: HeldPrompts | None = None
        """The result of `encode_prompts`, during the training steps that share it."""

    @classmethod
    def get_spec(cls) -> HeadSpec:
        return HeadSpec(
            backbone=cls.backbone,
            text_use=cls.text_use,
            capturable=cls.capturable,
            decoupled_decay=cls.decoupled_decay,
            trains_all_columns=cls.trains_all_columns,
            exportable=cls.exportable,
            scoring_settings=cls.get_scoring_settings(),
            search_space=cls.search_space,
        )

    @classmethod
    def get_data_path(cls, name: str) -> Path:
        """Return the path of the frozen copy of `name`, which must be among `data_files`."""
        if name not in cls.data_files:
            raise UserError(f"{cls.__name__} reads {name!r}, so add it to the `data_files` of the class.")
        return (cls._data_directory or Path(inspect.getfile(cls)).parent) / name

    @classmethod
    def get_defaults(cls, values: Mapping[str, Any], backbone: BackboneSpec, train_count: int | None) -> dict[str, Any]:
        """Return the settings that replace the defaults of `Settings`. The user's `values` take precedence over them.

        `train_count` is the number of training images, or None where no split is known, as in extraction.
        """
        if not cls.has_all_kinds(values, backbone):
            return dict(cls.pooled_only)
        defaults = cls.get_dependent_defaults(values)
        if backbone.default_view == "aspect":
            defaults |= cls.aspect_defaults
        is_small = train_count is not None and train_count <= cls.small_train_size
        if is_small and values.keys().isdisjoint(cls.small_data_defaults):
            defaults |= cls.small_data_defaults
        return defaults

    @classmethod
    def get_dependent_defaults(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        """Return the defaults that follow from the user's other `values`, whatever the backbone and the data set."""
        return {}

    @classmethod
    def get_listed_defaults(cls) -> dict[str, Any]:
        """Return the default of every setting if the user sets none, before a backbone or a data set adapts it."""
        defaults = {name: field.default for name, field in cls.Settings.model_fields.items()}
        return defaults | cls.get_dependent_defaults({})

    @classmethod
    def has_all_kinds(cls, values: Mapping[str, Any], backbone: BackboneSpec) -> bool:
        """Return whether `backbone` provides every kind of feature that the head reads under `values`."""
        return all(feature.kind in backbone.shapes for feature in cls.features(cls.Settings.check(values)))

    @classmethod
    def inputs(cls, settings: Any) -> dict[str, Input]:
        return {"pooled": Input("pooled")}

    @classmethod
    def features(cls, settings: Any) -> set[Feature]:
        return {feature for spec in cls.inputs(settings).values() for feature in spec.features()}

    @classmethod
    def find_inactive_settings(cls, settings: Any, has_text: bool) -> dict[str, str]:
        """Return the settings that can have no effect with this backbone, each with the reason."""
        if isinstance(settings, PromptSettings) and cls.encode_prompts is Head.encode_prompts:
            return {"text_interval": f"{cls.__name__} has no `encode_prompts`"}
        return {}

    @classmethod
    def collect_inactive_settings(cls, settings: Any, has_text: bool) -> dict[str, str]:
        """Return the result of `find_inactive_settings`, with the inactive settings that all heads have."""
        return {**settings.find_inactive(), **cls.find_inactive_settings(settings, has_text)}

    @classmethod
    def check_settings_active(cls, settings: Any, has_text: bool) -> None:
        """Raise `UserError` if a setting that can have no effect differs from its default and from 0."""
        for name, reason in cls.collect_inactive_settings(settings, has_text).items():
            value = getattr(settings, name)
            if value and value != cls.Settings.model_fields[name].default:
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
        """Compute statistics of the training split, before any step. The run stores the tensors that it sets."""

    def extra_rows(self, pairs: np.ndarray, rng: np.random.Generator) -> np.ndarray | None:
        """Return, for an epoch, further training images [images, n] that follow each image's batch.

        `pairs` has every training image's pair, and the result contains indices into it.
        """
        return None

    def loss(self, batch: Batch) -> Tensor | Mapping[str, Tensor]:
        """Return the batch's loss, or its terms by name, which are logged and summed."""
        raise UserError(
            f"{type(self).__name__} needs a `loss`, since its `Settings` are `TrainSettings`. For a head without "
            "training steps, set `Settings = czsl_cache.settings.Settings`."
        )

    def encode_prompts(self) -> PromptFeatures:
        """Return the text features that `loss` needs, by name. They may depend on the weights, but on no image."""
        raise NotImplementedError(f"{type(self).__name__} calls `get_prompt_features`, so it needs `encode_prompts`.")

    def get_prompt_features(self) -> PromptFeatures:
        """Return the result of `encode_prompts`, which training computes once for every `text_interval` steps."""
        return self.held_prompts.get_features() if self.held_prompts else self.encode_prompts()

    def scorer(self, pairs: np.ndarray) -> Scorer:
        """Return a function from features to the logits or log-probabilities [images, pairs] of these candidates."""
        raise NotImplementedError(f"{type(self).__name__} needs a `scorer`.")

    def score_columns(self, features: Features) -> list[Tensor]:
        """Return the logits [images, values] of each of `vocabulary.columns`: of a sigmoid if it is multi-label."""
        raise NotImplementedError(f"{type(self).__name__} sets `trains_all_columns`, so it needs `score_columns`.")

    def precompute(self, features: Features) -> Features | None:
        """Optionally return small outputs that no scoring setting affects.

        A scorer must accept them instead of `features`, and then read no trained weight. After training, each image
        is precomputed once, and sweeps rescore the outputs.
        """
        return None

    def create_embedder(self) -> Embedder | None:
        """Optionally return a substitute for `precompute`, where its outputs alone do not suffice for the scorer.

        It is created once for the current weights. The scorer may get its outputs in addition to the features.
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
        attrs = tower.encode_texts([f"a photo of {word}" for word in self.attr_words])
        objs = tower.encode_texts([f"a photo of {word}" for word in self.obj_words])
        return attrs, objs

    @property
    def tower(self) -> TextTower:
        """CLIP's text tower, for learnable prompts."""
        if self.context.text is None:
            raise UserError(
                f'{type(self).__name__} reads `tower`, so it needs `text_use = "required"` and a CLIP backbone.'
            )
        return self.context.text

    def low_precision(self) -> torch.autocast:
        """Return the autocast context for the large products. Logits and losses belong outside it."""
        return autocast(self.context.device, self.context.dtype)

    def words_of(self, pairs: np.ndarray) -> tuple[Tensor, Tensor]:
        """Return the attribute and object indices of `pairs`, on the device."""
        attr, obj = torch.from_numpy(np.stack(self.vocabulary.encoding.decode(pairs))).to(self.context.device)
        return attr, obj
