"""ULAO (Li, Liu and Yao, 2025). Equation numbers are the paper's."""

import math
from functools import cache
from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from ..settings import TrainSettings
from .base import Batch, Context, Embedder, Features, Head, Input, Scorer
from .prompts import PREFIX, SoftPrompts, compute_clip_logits


class UlaoSettings(TrainSettings):
    """The default rates, dropouts and weights are those of a sweep's best trial on UT-Zappos with ViT-B/32."""

    lr: float = Field(0.00152, gt=0, description="The learning rate of the attention modules and the mixer.")
    word_lr: float = Field(0.00308, gt=0, description="The learning rate of the words and the prefix.")
    word_dropout: float = Field(0.0533, ge=0, lt=1, description="Dropout on the word vectors.")
    dropout: float = Field(0.133, ge=0, lt=1, description="Dropout in the attention modules and the mixer.")
    view: Literal["crop", "pad"] = Field("crop", description="The centre crop, or the entire image padded.")
    tokens: Literal["grid", "tokens", "pooled"] = Field("grid", description="The feature kind that attention reads.")
    primitives: bool = Field(True, description="Whether attributes and objects have separate branches.")
    hints: Literal["auto", "exact", "objects", "shortlist"] = Field("auto", description="The form of eq. 3.")
    shortlist: int = Field(8, ge=1, description="Attributes with a hinted prompt, for `hints=shortlist`.")
    k: int = Field(3, ge=1, description="Objects in a hint (eq. 3).")
    r_k: float = Field(0.112, ge=0, le=1, description="The hint's weight against the word 'object' (eq. 3).")
    r_ao: float = Field(1.0, ge=0, description="The weight of log p(a) p(o) (eq. 5).")
    r_m: float = Field(0.92, ge=0, description="The weight of the mixer.")
    r_c: float = Field(0.376, ge=0, description="The weight of the contrastive loss (eq. 12).")
    negatives: Literal["uao", "composition", "random"] = Field("uao", description="How negatives are selected.")
    threshold: Literal["mean", "pair", "max", "fixed"] = Field(
        "mean", description="Eq. 10. `pair` keeps a mean for each negative pair; `fixed` stays at `cap`."
    )
    cap: float = Field(5.0, ge=0, description="The thresholds' upper bound, in logits (eq. 11).")
    capped: bool = Field(True, description="Whether eq. 11 applies.")
    alpha: float = Field(0.52, gt=0, lt=1, description="The composition branch's weight in the fusion.")
    score: Literal["probability", "log", "logsum"] = Field(
        "probability", description="The fused probability, its logarithm, or the branches' summed logarithms."
    )


class SummaryAttention(nn.Module):
    """Multi-head attention whose only query is the pooled vector. Its output is initially zero.

    With a single query, the key map can be applied to the query and the value map to the tokens' weighted
    mean, so that no token is projected.
    """

    def __init__(self, dim: int, width: int, dropout: float) -> None:
        super().__init__()
        self.heads = math.gcd(dim, 8)
        self.query = nn.Linear(dim, dim)
        self.out = nn.Linear(dim, dim)
        self.key = nn.Linear(width, dim, bias=False)
        self.value = nn.Linear(width, dim, bias=False)
        self.dropout = nn.Dropout(dropout)
        nn.init.zeros_(self.out.weight)
        nn.init.zeros_(self.out.bias)

    def forward(self, pooled: Tensor, tokens: Tensor) -> Tensor:
        key = self.key.weight.unflatten(0, (self.heads, -1))
        value = self.value.weight.unflatten(0, (self.heads, -1))
        query = self.query(pooled).unflatten(1, (self.heads, -1)) * key.shape[1] ** -0.5
        weights = (torch.einsum("bhd,hdw->bhw", query, key) @ tokens.mT).softmax(-1)
        return self.out(self.dropout(torch.einsum("bhw,hdw->bhd", weights @ tokens, value).flatten(1)))


def _build_mixer(dim: int, dropout: float) -> nn.Sequential:
    """Return the map from the two primitives' embeddings to a residual, which is initially zero."""
    mixer = nn.Sequential()
    for input_size in (2 * dim, dim, dim):
        mixer.extend([nn.Linear(input_size, dim), nn.ReLU(), nn.Dropout(dropout)])
    output = nn.Linear(dim, dim)
    nn.init.zeros_(output.weight)
    nn.init.zeros_(output.bias)
    return mixer.append(output)


class Ulao(Head):
    Settings = UlaoSettings
    text_use = "required"
    pooled_only = {"tokens": "pooled"}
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
    def inputs(cls, settings: UlaoSettings) -> dict[str, Input]:
        return {kind: Input(kind, settings.view) for kind in ("pooled", settings.tokens)}

    def __init__(self, settings: UlaoSettings, context: Context) -> None:
        super().__init__(settings, context)
        tower = self.tower
        dim = self.tower.dim
        width = context.shapes[settings.tokens][-1]
        self.attend_attr = SummaryAttention(dim, width, settings.dropout)
        self.attend_obj = SummaryAttention(dim, width, settings.dropout)
        self.mixer = _build_mixer(dim, settings.dropout)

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

    def _select_hint_form(self) -> str:
        """Return the form of equation 3. `auto` selects the form with the fewest tokens to encode."""
        if not self.settings.primitives or self.settings.r_k == 0:
            return "none"
        if self.settings.hints != "auto":
            return self.settings.hints
        attr_count = len(self.attr_words)
        batch_size = self.settings.batch_size
        token_counts = {
            "exact": 2 * attr_count * batch_size,
            "objects": 2 * attr_count * len(self.obj_words),
            "shortlist": 3 * self.shortlist * batch_size + 2 * attr_count,
        }
        return min(token_counts, key=token_counts.__getitem__)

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
        tokens = features[self.settings.tokens].to(self.context.dtype)
        tokens = tokens.view(len(pooled), -1, tokens.shape[-1])
        with self.low_precision():
            attr = pooled + self.attend_attr(pooled, tokens)
            obj = pooled + self.attend_obj(pooled, tokens)
            return attr, obj, pooled + self.settings.r_m * self.mixer(torch.cat([attr, obj], dim=1))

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
        self, images: Tensor, log_obj: Tensor, attrs: Tensor, shared: list[Tensor], labels: Tensor | None = None
    ) -> Tensor:
        """Equations 3 and 4, before the softmax. `shared` holds the attribute prompts that images share."""
        if self.hints == "none":
            return compute_clip_logits(self, images, shared[0])
        top_probabilities, objects = log_obj.detach().exp().topk(self.k)
        weights = torch.zeros_like(log_obj).scatter_(1, objects, top_probabilities)
        if self.hints == "objects":
            # The cosine to a weighted sum of text features, from their dot products only.
            texts = shared[0].unflatten(0, (len(attrs), -1))
            logits = compute_clip_logits(self, images, shared[0]).view(len(images), len(attrs), -1)
            dots = (logits * weights[:, None]).sum(2)
            return dots * ((weights @ (texts @ texts.mT)) * weights).sum(2).T.rsqrt()
        hints = self._compute_hints(weights @ self.words["objs"])
        if self.hints == "exact":
            return self._compute_hinted_logits(images, attrs, hints)
        unhinted = compute_clip_logits(self, images, shared[0])
        priority = unhinted.detach() if labels is None else unhinted.detach().scatter(1, labels[:, None], math.inf)
        selected = priority.topk(self.shortlist).indices
        return unhinted.scatter(1, selected, self._compute_hinted_logits(images, F.embedding(selected, attrs), hints))

    def _fuse_branches(self, log_pair: Tensor, log_words: Tensor) -> Tensor:
        alpha = self.settings.alpha
        return torch.logaddexp(log_pair + math.log(alpha), log_words + math.log(1 - alpha))

    def loss(self, batch: Batch) -> Tensor:
        settings = self.settings
        tables = self._compute_word_tables()
        pair_texts, *word_texts = self._seen_prompts(tables)
        attr_visual, obj_visual, pair_visual = self._embed_images(batch.features)
        similarity = compute_clip_logits(self, pair_visual, pair_texts)
        log_pair = _gather_columns(similarity.log_softmax(1), batch.pair)  # (6)
        total = -log_pair.mean()
        preferences = None
        if settings.primitives:
            log_obj = compute_clip_logits(self, obj_visual, word_texts[0]).log_softmax(1)  # (2)
            per_image = attr_visual, log_obj, log_pair, batch.attr, batch.obj
            group_count = self._count_groups(len(log_pair))
            losses = []
            log_attrs = []
            for group in zip(*(values.chunk(group_count) for values in per_image), strict=True):
                group_loss, log_attr = self._compute_word_loss(tables["attrs"], word_texts[1:], *group)
                losses.append(group_loss)
                log_attrs.append(log_attr)
            total = total + sum(losses) / len(log_pair)
            if self.hints == "shortlist":  # Trains the unhinted logits to rank the label in the shortlist.
                total = total + F.cross_entropy(compute_clip_logits(self, attr_visual, word_texts[1]), batch.attr)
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
        attrs: Tensor,
        shared: list[Tensor],
        images: Tensor,
        log_obj: Tensor,
        log_pair: Tensor,
        attr: Tensor,
        obj: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """Equations 5 and 13 summed over a group of images, and its attributes' log probabilities."""
        attrs = attrs.view_as(attrs)  # A separate graph node per group, at which `_precompute_gradients` stops.
        log_attr = self._compute_attr_logits(images, log_obj, attrs, shared, attr).log_softmax(1)
        log_words = _gather_columns(log_attr, attr) + _gather_columns(log_obj, obj)
        loss = -((1 + self.settings.r_ao) * log_words + self._fuse_branches(log_pair, log_words)).sum()
        if self.hints == "exact":
            loss = _precompute_gradients(loss, (attrs, images, log_obj, log_pair))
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
        tables = self._compute_word_tables()
        _, *word_texts = self._build_shared_prompts(self.vocabulary.seen[:1])(tables)

        def embed_features(features: Features) -> Features:
            attr_visual, obj_visual, pair_visual = self._embed_images(features)
            if not self.settings.primitives:
                return {"pair_visual": pair_visual}
            obj_texts, *attr_texts = word_texts
            log_obj = compute_clip_logits(self, obj_visual, obj_texts).log_softmax(1)
            log_attr = self._compute_attr_logits(attr_visual, log_obj, tables["attrs"], attr_texts).log_softmax(1)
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
