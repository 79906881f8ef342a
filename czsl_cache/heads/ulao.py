"""ULAO (Li, Liu and Yao, 2025). Equation numbers are the paper's."""

import math
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any, ClassVar, Literal

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from ..backbones.spec import BackboneSpec
from ..settings import PromptSettings, create_optional_field
from .base import Batch, Context, Embedder, Features, Head, Input, Scorer
from .held_prompts import PromptFeatures
from .prompts import PREFIX, SoftPrompts, compute_clip_logits
from .reducers import Reducer, Standardizer, fit_standardizers
from .ulao_modules import SummaryAttention, build_mixer, build_reduced_classifier

TEXT_INTERVAL = 32
"""The default with `tokens=layers`. Other tokens default to the paper's 1, which a recipe of 0.2.0 does not name."""
MIN_CYCLES_PER_EPOCH = 5
"""The default interval is shorter where the words would otherwise get fewer updates."""


class UlaoSettings(PromptSettings):
    """The defaults were selected on three grouped folds of UT-Zappos, with ViT-B/32."""

    epochs: int = Field(4, ge=1, description=PromptSettings.model_fields["epochs"].description)
    batch_size: int = Field(128, ge=2, description=PromptSettings.model_fields["batch_size"].description)
    average: bool = Field(True, description=PromptSettings.model_fields["average"].description)
    lr: float = Field(6e-4, gt=0, description="The learning rate of the attention modules and the mixer.")
    word_lr: float = Field(3e-3, gt=0, description="The learning rate of the words and the prefix.")
    word_dropout: float = Field(0.1, ge=0, lt=1, description="Dropout on the word vectors.")
    dropout: float = Field(0.15, ge=0, lt=1, description="Dropout in the attention modules and the mixer.")
    view: Literal["crop", "pad"] = Field("crop", description="The centre crop, or the entire image padded.")
    shifts: int = create_optional_field(
        0, ge=0, le=64, description="Cached shifted views that training samples beside `view`."
    )
    tokens: Literal["layers", "grid", "tokens", "pooled"] = Field(
        "layers", description="What attention reads. `layers` is the standardised kinds `layers` and `spread`."
    )
    bottleneck: int = create_optional_field(
        0, ge=0, strict=True, description="Not in the paper: reduce each token to this size. 0 for attention."
    )
    primitives: bool = Field(True, description="Whether attributes and objects have separate branches.")
    hints: Literal["auto", "exact", "objects", "shortlist"] = Field("auto", description="The form of eq. 3.")
    shortlist: int = Field(8, ge=1, description="Attributes with a hinted prompt, for `hints=shortlist`.")
    k: int = Field(3, ge=1, description="Objects in a hint (eq. 3).")
    r_k: float = Field(0.1, ge=0, le=1, description="The hint's weight against the word 'object' (eq. 3).")
    r_ao: float = Field(0.1, ge=0, description="The weight of log p(a) p(o) (eq. 5).")
    r_m: float = Field(1.0, ge=0, description="The weight of the mixer.")
    r_c: float = Field(0.2, ge=0, description="The weight of the contrastive loss (eq. 12).")
    negatives: Literal["uao", "composition", "random"] = Field("uao", description="How negatives are selected.")
    threshold: Literal["mean", "pair", "max", "fixed"] = Field(
        "mean", description="Eq. 10. `pair` keeps a mean for each negative pair; `fixed` stays at `cap`."
    )
    cap: float = Field(5.0, ge=0, description="The thresholds' upper bound, in logits (eq. 11).")
    capped: bool = Field(True, description="Whether eq. 11 applies.")
    alpha: float = Field(0.05, gt=0, lt=1, description="The composition branch's weight in the fusion.")
    score: Literal["probability", "log", "logsum"] = Field(
        "log", description="The fused probability, its logarithm, or the branches' summed logarithms."
    )

    @property
    def token_kinds(self) -> tuple[str, ...]:
        return ("layers", "spread") if self.tokens == "layers" else (self.tokens,)


class Ulao(Head):
    Settings: ClassVar[type[UlaoSettings]] = UlaoSettings
    text_use = "required"
    pooled_only = {"tokens": "pooled", "text_interval": TEXT_INTERVAL}
    small_data_defaults = {"batch_size": 32, "min_steps": 16}
    capturable = True
    scoring_settings = frozenset({"score"})
    search_space = {
        "lr": {"low": 1e-4, "high": 3e-3, "log": True},
        "word_lr": {"low": 3e-4, "high": 1e-2, "log": True},
        "word_dropout": {"low": 0.0, "high": 0.3},
        "dropout": {"low": 0.0, "high": 0.5},
        "r_k": {"low": 0.05, "high": 0.9},
        "r_m": {"low": 0.1, "high": 1.0},
        "r_c": {"low": 0.0, "high": 0.6},
        "alpha": {"low": 0.05, "high": 0.8},
    }
    settings: UlaoSettings
    thresholds: Tensor

    @classmethod
    def get_dependent_defaults(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        return {"text_interval": TEXT_INTERVAL} if values.get("tokens", "layers") == "layers" else {}

    @classmethod
    def get_defaults(cls, values: Mapping[str, Any], backbone: BackboneSpec, train_count: int | None) -> dict[str, Any]:
        defaults = super().get_defaults(values, backbone, train_count)
        if "text_interval" in defaults and train_count is not None:
            step_count = cls.Settings.check(defaults | dict(values)).count_steps(train_count)
            defaults["text_interval"] = min(TEXT_INTERVAL, math.ceil(step_count / MIN_CYCLES_PER_EPOCH))
        return defaults

    @classmethod
    def inputs(cls, settings: UlaoSettings) -> dict[str, Input]:
        shifted_views = [f"shift{number}" for number in range(1, settings.shifts + 1)]
        train_views = (settings.view, *shifted_views) if shifted_views else ()
        return {kind: Input(kind, settings.view, train_views) for kind in ("pooled", *settings.token_kinds)}

    def __init__(self, settings: UlaoSettings, context: Context) -> None:
        super().__init__(settings, context)
        tower = self.tower
        self.standardizers = nn.ModuleDict()
        self._build_word_modules()
        self.mixer = build_mixer(tower.dim, settings.dropout)

        attrs = tower.word_vectors(self.attr_words)
        objs = tower.word_vectors(self.obj_words)
        words = {"attrs": attrs, "objs": objs, "pair_attrs": attrs.clone(), "pair_objs": objs.clone()}
        self.words = nn.ParameterDict(words | {"pair_prefix": tower.embed(tower.tokenize(PREFIX))})
        self.object_word = tower.word_vectors(["object"])
        threshold_count = len(self.vocabulary.seen) if settings.threshold == "pair" else 2
        initial_threshold = settings.cap if settings.threshold == "fixed" else 0.0
        self.register_buffer("thresholds", torch.full((threshold_count,), initial_threshold))

        self.k = min(settings.k, len(objs))
        self.shortlist = min(settings.shortlist, len(attrs))
        self.hints = self._select_hint_form()
        seen_indices = np.full((len(attrs), len(objs)), -1)
        seen_indices[self.vocabulary.encoding.decode(self.vocabulary.seen)] = np.arange(len(self.vocabulary.seen))
        self.seen_indices = torch.from_numpy(seen_indices).to(context.device)
        self._seen_prompts = self._build_shared_prompts(self.vocabulary.seen)
        self._hinted_prompts: dict[int, SoftPrompts] = {}

    def _build_word_modules(self) -> None:
        """Add the modules that read the tokens: the paper's two attention layers, or the reducers."""
        settings = self.settings
        dim = self.tower.dim
        shapes = {kind: self.context.shapes[kind] for kind in settings.token_kinds}
        token_count = sum(math.prod(shape[:-1]) for shape in shapes.values())
        if settings.bottleneck:
            self.standardizers.update({kind: Reducer(shape, settings.bottleneck) for kind, shape in shapes.items()})
            self.classifier = build_reduced_classifier(token_count * settings.bottleneck, dim, settings.dropout)
            return
        position_count = 0
        if settings.tokens == "layers":
            self.standardizers.update({kind: Standardizer(shape) for kind, shape in shapes.items()})
            position_count = token_count
        width = shapes[settings.tokens][-1]
        self.attend_attr = SummaryAttention(dim, width, settings.dropout, position_count)
        self.attend_obj = SummaryAttention(dim, width, settings.dropout, position_count)

    def _select_hint_form(self) -> str:
        """Return the form of equation 3. `auto` selects the form with the fewest tokens in a cycle."""
        if not self.settings.primitives or self.settings.r_k == 0:
            return "none"
        if self.settings.hints != "auto":
            return self.settings.hints
        attr_count = len(self.attr_words)
        batch_size = self.settings.batch_size
        token_counts = {
            "exact": 2 * attr_count * batch_size * self.settings.text_interval,
            "objects": 2 * attr_count * len(self.obj_words),
            "shortlist": 3 * self.shortlist * batch_size + 2 * attr_count,
        }
        return min(token_counts, key=token_counts.__getitem__)

    def prepare(self, batches: Iterator[Batch]) -> None:
        if self.standardizers:
            fit_standardizers(self.standardizers, batches, self.context)

    def learning_rate(self, parameter: str) -> float:
        return self.settings.word_lr if parameter.startswith("words.") else self.settings.lr

    def _build_shared_prompts(self, pairs: np.ndarray, with_words: bool = True) -> SoftPrompts:
        """Return the prompts that all images share: the pairs' and, `with_words`, the objects' and attributes'."""
        attrs = np.arange(len(self.attr_words))
        objs = np.arange(len(self.obj_words))
        hints = objs if self.hints == "objects" else objs[:1]
        sizes = {name: len(table) for name, table in self.words.items()}
        prompts = SoftPrompts(self.tower, sizes | {"hints": len(hints)})
        attr, obj = self.vocabulary.encoding.decode(pairs)
        prompts.add(("pair_attrs", attr), ("pair_objs", obj), prefix="pair_prefix")
        if with_words and self.settings.primitives:
            prompts.add(("objs", objs))
            if self.hints != "exact":
                prompts.add(("attrs", attrs[:, None]), ("hints", hints))
        return prompts

    def _compute_word_tables(self) -> dict[str, Tensor]:
        tables = {
            name: F.dropout(table, self.settings.word_dropout, self.training and name != "pair_prefix")
            for name, table in self.words.items()
        }
        hints = self._compute_hints(self.words["objs"]) if self.hints == "objects" else self.object_word
        return tables | {"hints": hints}

    def _compute_hints(self, objects: Tensor) -> Tensor:
        """Equation 3. No gradient reaches the objects."""
        return (1 - self.settings.r_k) * self.object_word + self.settings.r_k * objects.detach()

    def _embed_images(self, features: Features) -> tuple[Tensor, Tensor, Tensor]:
        """Equation 1 and the mixer: the image embeddings of the attribute, object and composition branches."""
        pooled = features["pooled"].float()
        with self.low_precision():
            attr_residual, obj_residual = self._compute_residuals(pooled, features)
            attr = pooled + attr_residual
            obj = pooled + obj_residual
            return attr, obj, pooled + self.settings.r_m * self.mixer(torch.cat([attr, obj], dim=1))

    def _compute_residuals(self, pooled: Tensor, features: Features) -> tuple[Tensor, ...]:
        """Return what the attribute module and the object module add to the pooled vector."""
        dtype = self.context.dtype
        if self.standardizers:
            tokens = torch.cat([module(features[kind], dtype) for kind, module in self.standardizers.items()], dim=1)
        else:
            tokens = features[self.settings.tokens].to(dtype)
            tokens = tokens.view(len(pooled), -1, tokens.shape[-1])
        if self.settings.bottleneck:
            return self.classifier(tokens).chunk(2, dim=1)
        return self.attend_attr(pooled, tokens), self.attend_obj(pooled, tokens)

    def _compute_hinted_logits(self, images: Tensor, attrs: Tensor, hints: Tensor) -> Tensor:
        """Return the logits of per-image prompts. `attrs` is [attributes, width] or [images, attributes, width]."""
        count = len(images)
        table = attrs.flatten(0, -2)
        if count not in self._hinted_prompts:
            prompts = SoftPrompts(self.tower, {"attrs": len(table), "hints": count})
            rows = np.arange(len(table)).reshape(attrs.shape[:-1])
            self._hinted_prompts[count] = prompts.add(("attrs", rows), ("hints", np.arange(count)[:, None]))
        texts = self._hinted_prompts[count]({"attrs": table, "hints": hints})[0]
        return self.tower.scale * (texts.unflatten(0, (count, -1)) * F.normalize(images, dim=-1)[:, None]).sum(-1)

    def _compute_attr_logits(
        self, images: Tensor, log_obj: Tensor, prompts: PromptFeatures, labels: Tensor | None = None
    ) -> Tensor:
        """Equations 3 and 4, before the softmax. Training passes the attributes' `labels`."""
        attr_words = prompts["attr_words"]
        if self.hints == "none":
            return compute_clip_logits(self, images, prompts["attrs"])
        top_probabilities, objects = log_obj.detach().exp().topk(self.k)
        weights = torch.zeros_like(log_obj).scatter_(1, objects, top_probabilities)
        if self.hints == "objects":
            # The cosine to a weighted sum of text features, from their dot products only.
            texts = prompts["attrs"].unflatten(0, (len(attr_words), -1))
            logits = compute_clip_logits(self, images, prompts["attrs"]).view(len(images), len(attr_words), -1)
            dots = (logits * weights[:, None]).sum(2)
            return dots * ((weights @ (texts @ texts.mT)) * weights).sum(2).T.rsqrt()
        hints = self._compute_hints(weights @ self.words["objs"])
        if self.hints == "exact":
            return self._compute_hinted_logits(images, attr_words, hints)
        return self._compute_shortlist_logits(images, hints, prompts, labels)

    def _compute_shortlist_logits(
        self, images: Tensor, hints: Tensor, prompts: PromptFeatures, labels: Tensor | None
    ) -> Tensor:
        """Return hint-free logits, with hinted ones for each image's likeliest attributes and its label.

        Per-image prompts cannot be held. In training, a cycle's steps therefore share one batch's worth of them: they
        go to the first images of each batch, which are a random sample.
        """
        logits = compute_clip_logits(self, images, prompts["attrs"])
        count = len(images)
        priority = logits.detach()
        if labels is not None:
            count = math.ceil(count / self.settings.text_interval)
            priority = priority.scatter(1, labels[:, None], math.inf)
        selected = priority[:count].topk(self.shortlist).indices
        words = F.embedding(selected, prompts["attr_words"])
        hinted = self._compute_hinted_logits(images[:count], words, hints[:count])
        return torch.cat([logits[:count].scatter(1, selected, hinted), logits[count:]])

    def _fuse_branches(self, log_pair: Tensor, log_words: Tensor) -> Tensor:
        alpha = self.settings.alpha
        return torch.logaddexp(log_pair + math.log(alpha), log_words + math.log(1 - alpha))

    def _encode_shared_prompts(self, prompts: SoftPrompts) -> PromptFeatures:
        """Return the groups of `_build_shared_prompts` by name, and the words of the per-image prompts."""
        tables = self._compute_word_tables()
        features = dict(zip(("pairs", "objs", "attrs"), prompts(tables), strict=False))
        return features | {"attr_words": tables["attrs"]}

    def encode_prompts(self) -> PromptFeatures:
        return self._encode_shared_prompts(self._seen_prompts)

    def loss(self, batch: Batch) -> Tensor:
        settings = self.settings
        prompts = self.get_prompt_features()
        attr_visual, obj_visual, pair_visual = self._embed_images(batch.features)
        similarity = compute_clip_logits(self, pair_visual, prompts["pairs"])
        log_pair = _gather_columns(similarity.log_softmax(1), batch.pair)  # (6)
        total = -log_pair.mean()
        preferences = None
        if settings.primitives:
            log_obj = compute_clip_logits(self, obj_visual, prompts["objs"]).log_softmax(1)  # (2)
            per_image = attr_visual, log_obj, log_pair, batch.attr, batch.obj
            group_count = self._count_groups(len(log_pair))
            losses = []
            log_attrs = []
            for group in zip(*(values.chunk(group_count) for values in per_image), strict=True):
                group_loss, log_attr = self._compute_word_loss(prompts, *group)
                losses.append(group_loss)
                log_attrs.append(log_attr)
            total = total + sum(losses) / len(log_pair)
            if self.hints == "shortlist":  # Trains the unhinted logits to rank the label in the shortlist.
                total = total + F.cross_entropy(compute_clip_logits(self, attr_visual, prompts["attrs"]), batch.attr)
            preferences = torch.cat(log_attrs), log_obj
        if settings.r_c:
            total = total + settings.r_c * self._compute_contrastive_loss(similarity, batch, preferences)  # (12)
        return total  # (14)

    def _count_groups(self, image_count: int) -> int:
        """Return the number of groups per batch for which a group's hinted prompts fit the tower's capacity."""
        if self.hints != "exact":
            return 1
        # An attribute takes a hint and an end token for each image. 10% is reserved for the shared tokens.
        return math.ceil(image_count / max(1, int(0.9 * self.tower.capacity / (2 * len(self.attr_words)))))

    def _compute_word_loss(
        self,
        prompts: PromptFeatures,
        images: Tensor,
        log_obj: Tensor,
        log_pair: Tensor,
        attr: Tensor,
        obj: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """Equations 5 and 13 summed over a group of images, and its attributes' log probabilities."""
        attr_words = prompts["attr_words"].clone()  # A graph node per group, at which `_precompute_gradients` stops.
        log_attr = self._compute_attr_logits(images, log_obj, prompts | {"attr_words": attr_words}, attr).log_softmax(1)
        log_words = _gather_columns(log_attr, attr) + _gather_columns(log_obj, obj)
        loss = -((1 + self.settings.r_ao) * log_words + self._fuse_branches(log_pair, log_words)).sum()
        if self.hints == "exact":
            loss = _precompute_gradients(loss, (attr_words, images, log_obj, log_pair))
        return loss, log_attr.detach()

    def _compute_contrastive_loss(self, similarity: Tensor, batch: Batch, uao: tuple[Tensor, Tensor] | None) -> Tensor:
        """Equations 7 to 11, with a threshold per kind of negative or per negative pair."""
        settings = self.settings
        margins = []
        negative_masks = []
        threshold_indices = []
        # The seen pairs with each image's object, then those with its attribute.
        for branch, neighbours in enumerate((self.seen_indices.T[batch.obj], self.seen_indices[batch.attr])):
            is_negative = (neighbours >= 0) & (neighbours != batch.pair[:, None])
            neighbours = neighbours.clamp(min=0)
            if settings.negatives == "random":
                preference = torch.rand(neighbours.shape, device=neighbours.device)
            elif settings.negatives == "uao" and uao:
                preference = uao[branch]
            else:
                preference = similarity.gather(1, neighbours)
            negative = _gather_columns(neighbours, preference.masked_fill(~is_negative, -math.inf).argmax(1))
            margins.append(_gather_columns(similarity, batch.pair) - _gather_columns(similarity, negative))
            negative_masks.append(is_negative.any(1))
            threshold_indices.append(negative if settings.threshold == "pair" else torch.full_like(negative, branch))

        margin = torch.stack(margins, dim=1)
        has_negative = torch.stack(negative_masks, dim=1)
        indices = torch.stack(threshold_indices, dim=1)
        loss = (F.relu(self.thresholds[indices] - margin) * has_negative).sum(1).mean()
        if self.training and settings.threshold != "fixed":
            self._update_thresholds(margin.detach() * has_negative, has_negative, indices)
        return loss

    def _update_thresholds(self, margin: Tensor, has_negative: Tensor, indices: Tensor) -> None:
        """Equations 10 and 11. Each argument is [images, 2]."""
        if self.settings.threshold == "max":
            observed = margin.amax(0)
        else:
            indices = indices.flatten()
            sums = torch.zeros_like(self.thresholds).index_add_(0, indices, margin.flatten().float())
            counts = torch.zeros_like(self.thresholds).index_add_(0, indices, has_negative.flatten().float())
            observed = sums / counts.clamp(min=1)
        self.thresholds.clamp_(min=observed).clamp_(max=self.settings.cap if self.settings.capped else math.inf)

    def encode_pairs(self, pairs: np.ndarray) -> Tensor:
        return self._build_shared_prompts(pairs, with_words=False)(self._compute_word_tables())[0]

    def create_embedder(self) -> Embedder:
        prompts = self._encode_shared_prompts(self._build_shared_prompts(self.vocabulary.seen[:1]))

        def embed_features(features: Features) -> Features:
            attr_visual, obj_visual, pair_visual = self._embed_images(features)
            if not self.settings.primitives:
                return {"pair_visual": pair_visual}
            log_obj = compute_clip_logits(self, obj_visual, prompts["objs"]).log_softmax(1)
            log_attr = self._compute_attr_logits(attr_visual, log_obj, prompts).log_softmax(1)
            return {"pair_visual": pair_visual, "log_attr": log_attr, "log_obj": log_obj}

        return embed_features

    def scorer(self, pairs: np.ndarray) -> Scorer:
        attr, obj = self.words_of(pairs)
        pair_texts = self.get_pair_features(pairs)
        assert pair_texts is not None
        get_embedder = cache(self.create_embedder)

        def score_features(features: Features) -> Tensor:
            outputs = features if "pair_visual" in features else get_embedder()(features)
            log_pair = compute_clip_logits(self, outputs["pair_visual"], pair_texts).log_softmax(1)
            if not self.settings.primitives:
                return log_pair
            log_words = outputs["log_attr"][:, attr] + outputs["log_obj"][:, obj]
            if self.settings.score == "logsum":
                return torch.lerp(log_words, log_pair, self.settings.alpha)
            return self._fuse_branches(log_pair, log_words)

        return score_features


def _gather_columns(table: Tensor, columns: Tensor) -> Tensor:
    return table.gather(1, columns[:, None])[:, 0]


def _precompute_gradients(loss: Tensor, inputs: tuple[Tensor, ...]) -> Tensor:
    """Return a loss with the same value and gradients, computing the gradients now to free the activations.

    The loss must reach the parameters through `inputs` only, and no input through another.
    """
    if not loss.requires_grad:
        return loss
    gradients = torch.autograd.grad(loss, inputs)
    return loss.detach() + sum(((x - x.detach()) * g).sum() for x, g in zip(inputs, gradients, strict=True))


HEAD = Ulao
