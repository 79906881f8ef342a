"""SCD (Hu and Wang, 2023). Equation numbers are the paper's."""

import math
from collections.abc import Mapping
from typing import Any, Literal, Self

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import Field, model_validator
from torch import Tensor, nn

from ..backbones.spec import BackboneSpec
from ..data.schema import PairEncoding
from ..settings import FinetuneSettings, create_optional_field
from .base import Batch, Context, Embedder, Features, Head, Input, Scorer


class ScdSettings(FinetuneSettings):
    weight_decay: float = Field(5e-5, ge=0, description="Adam's weight decay.")
    views: int = Field(2, ge=0, le=64, description="Augmented views that training uses in addition to the centre crop.")
    positions: int = create_optional_field(
        0, ge=0, description="A training step reads this many random positions of each image's map; 0 for all."
    )
    kind: Literal["map", "grid"] = create_optional_field(
        "map",
        description="A convolutional network's last map, or a transformer's grid: the default if it is fine-tuned.",
    )
    width: int = Field(1024, ge=1, description="The size of the embeddings.")
    dropout: float = Field(0.35, ge=0, lt=1, description="Channel dropout in the encoders.")
    decoders: bool = Field(True, description="Contrastive alignment with the decoders (eq. 3).")
    auxiliary: bool = Field(True, description="The auxiliary encoder (eq. 4).")
    modulation: bool = Field(True, description="Prototype modulation (eq. 6).")
    alpha: float = Field(1.0, ge=0, description="The weight of the alignment losses (eq. 8).")
    temperature: float = Field(0.05, gt=0, description="The temperature of the alignment and the modulator.")
    negatives: int = Field(10, ge=1, description="N, the number of negatives per image.")
    semi_negatives: int | Literal["batch"] = Field(
        "batch",
        description="K negatives share a word and are sampled from the train split; `batch` samples any other pair.",
    )
    score: Literal["probability", "log"] = Field("log", description="Eq. 9's product, or its logarithm.")

    @model_validator(mode="after")
    def _validate_semi_negatives(self) -> Self:
        if isinstance(self.semi_negatives, int) and not 0 <= self.semi_negatives <= self.negatives:
            raise ValueError("semi_negatives must be between 0 and negatives")
        return self


class PooledConvolution(nn.Module):
    """A 1 × 1 convolution, batch norm, ReLU and average pooling, over [images, positions, channels].

    The mean and variance of a linear map's output follow from its input's mean and covariance. The norm is
    therefore folded into the weights, and the wide intermediate array is computed in cache-sized chunks.
    """

    mean: Tensor
    variance: Tensor

    def __init__(self, channels: int, width: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype
        self.weight = nn.Linear(channels, width, bias=False).weight
        self.gain = nn.Parameter(torch.ones(width))
        self.shift = nn.Parameter(torch.zeros(width))
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("variance", torch.ones(width))

    def forward(self, maps: Tensor, channels: slice = slice(None), reference: Tensor | None = None) -> Tensor:
        """In training, the statistics are those of `reference`, or else of `maps`."""
        weight = self.weight[channels]
        if self.training:
            x, variance = self._centre_inputs(maps, weight, reference)
            offset = torch.zeros_like(variance)
        else:
            x = maps.to(self.dtype)
            variance = self.variance[channels]
            offset = self.mean[channels]

        scale = self.gain[channels] * (variance.clamp(min=0) + 1e-5).rsqrt()
        folded = (weight * scale[:, None]).to(self.dtype)
        bias = (self.shift[channels] - offset * scale).to(self.dtype)
        chunks = x.split(32 if x.is_cpu else len(x))
        pooled = [
            F.linear(chunk.flatten(0, 1), folded, bias).relu_().unflatten(0, chunk.shape[:2]).sum(1) for chunk in chunks
        ]
        return torch.cat(pooled).float() / x.shape[1]

    def _centre_inputs(self, maps: Tensor, weight: Tensor, reference: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return `maps` minus the batch's mean, and the outputs' variance. A batch of `maps` updates the buffers."""
        inputs = maps.float() if reference is None else torch.cat([reference, maps]).float()
        batch_size = len(maps if reference is None else reference)
        input_mean = inputs[:batch_size].mean((0, 1))
        centred = (inputs - input_mean).to(self.dtype)
        samples = centred[:batch_size].flatten(0, 1)
        centred_maps = centred[-len(maps) :]
        covariance = samples.T @ samples / len(samples)
        variance = ((weight.to(self.dtype) @ covariance) * weight).sum(1)
        if reference is None:
            with torch.no_grad():
                self.mean.lerp_(weight @ input_mean, 0.1)
                self.variance.lerp_(variance * len(samples) / (len(samples) - 1), 0.1)
        return centred_maps, variance


def _build_mlp(size: int, width: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(size, width), nn.ReLU(), nn.Linear(width, width))


class Scd(Head):
    Settings = ScdSettings
    backbone = "resnet18"
    text_use = "none"
    capturable = True
    scoring_settings = frozenset({"score"})
    search_space = {
        "lr": {"low": 5e-5, "high": 2e-3, "log": True},
        "weight_decay": {"low": 1e-5, "high": 3e-3, "log": True},
        "dropout": {"low": 0.1, "high": 0.6},
        "alpha": {"low": 0.1, "high": 2.0, "log": True},
        "temperature": {"low": 0.03, "high": 0.3, "log": True},
    }
    settings: ScdSettings

    @classmethod
    def get_defaults(cls, values: Mapping[str, Any], backbone: BackboneSpec, train_count: int | None) -> dict[str, Any]:
        """A frozen transformer is not a default, since every extraction would then store its augmented views."""
        is_tuned_transformer = values.get("finetune", "none") != "none" and "grid" in backbone.shapes
        defaults = {"kind": "grid"} if is_tuned_transformer else {}
        return super().get_defaults(values, backbone, train_count) | defaults

    @classmethod
    def inputs(cls, settings: ScdSettings) -> dict[str, Input]:
        return {"map": Input(settings.kind, "crop", ("crop", *(f"aug{index}" for index in range(settings.views))))}

    def __init__(self, settings: ScdSettings, context: Context) -> None:
        super().__init__(settings, context)
        width = settings.width
        sizes = (len(self.attr_words), len(self.obj_words), len(self.vocabulary.seen))
        # Lists are in the order attribute, object, composition.
        self.convolution = PooledConvolution(context.shapes[settings.kind][-1], 3 * width, context.dtype)
        self.encoders = nn.ModuleList(_build_mlp(width, width) for _ in sizes)
        self.prototypes = nn.ModuleList(nn.Linear(width, size, bias=False) for size in sizes)
        self.decoders = nn.ModuleList(_build_mlp(width, width) for _ in range(2 if settings.decoders else 0))
        self.auxiliary = _build_mlp(2 * width, width) if settings.auxiliary else None
        self.semi_count = settings.semi_negatives if settings.decoders and settings.semi_negatives != "batch" else 0

    def word_features(self) -> tuple[Tensor, Tensor]:
        return self.get_parameter("prototypes.0.weight"), self.get_parameter("prototypes.1.weight")

    def extra_rows(self, pairs: np.ndarray, rng: np.random.Generator) -> np.ndarray | None:
        """Return K images with the same attribute and another object, then K with the roles exchanged."""
        if not self.semi_count:
            return None
        attr, obj = self.vocabulary.encoding.decode(pairs)
        same_attr = _sample_semi_negatives(attr, obj, self.semi_count, rng)
        same_obj = _sample_semi_negatives(obj, attr, self.semi_count, rng)
        return np.hstack([same_attr, same_obj])

    def _compute_embedding(self, pooled: Tensor, encoder: int) -> Tensor:
        with self.low_precision():
            embedding: Tensor = self.encoders[encoder](F.dropout(pooled, self.settings.dropout, self.training))
        return embedding.float()

    def _compute_embeddings(self, maps: Tensor) -> list[Tensor]:
        return [self._compute_embedding(part, i) for i, part in enumerate(self.convolution(maps).chunk(3, dim=1))]

    def _compute_word_logits(self, z: list[Tensor]) -> list[Tensor]:
        """Equation 6. Modulating the prototypes for an image equals scaling its embedding."""
        gate = 1 + (z[2] / self.settings.temperature).softmax(1) if self.settings.modulation else 1
        return [self.prototypes[branch](z[branch] * gate) for branch in (0, 1)]

    def loss(self, batch: Batch) -> Tensor:
        maps = batch.features["map"].flatten(1, -2)
        count = len(batch.pair) // (1 + 2 * self.semi_count)
        attr = batch.attr[:count]
        obj = batch.obj[:count]
        pair = batch.pair[:count]
        if 0 < self.settings.positions < maps.shape[1]:
            sampled = torch.rand(maps.shape[:2], device=maps.device).topk(self.settings.positions).indices
            maps = maps.take_along_dim(sampled[..., None], 1)
        z = self._compute_embeddings(maps[:count])
        logits = [*self._compute_word_logits(z), self.prototypes[2](z[2])]
        losses = [F.cross_entropy(*arguments) for arguments in zip(logits, (attr, obj, pair), strict=True)]  # (1), (7)
        if self.auxiliary:
            with self.low_precision():
                composed = self.auxiliary(torch.cat(z[:2], dim=1))
            losses.append(self.settings.alpha * F.cross_entropy(self.prototypes[2](composed.float()), pair))  # (4)
        if self.settings.decoders:
            losses.append(self.settings.alpha * self._compute_alignment_loss(z, maps, batch))
        return torch.stack(losses).sum()  # (8)

    def _decode_primitive(self, composite: Tensor, branch: int) -> Tensor:
        with self.low_precision():
            decoded = self.decoders[branch](composite)
        return F.normalize(decoded.float(), dim=-1)

    def _compute_alignment_loss(self, z: list[Tensor], maps: Tensor, batch: Batch) -> Tensor:
        """Equation 3 for both domains. Where the batch has too few negatives, the sum is shorter."""
        settings = self.settings
        count = len(z[0])
        attr = batch.attr[:count]
        obj = batch.obj[:count]
        pair = batch.pair[:count]
        if settings.semi_negatives == "batch":
            allowed = pair[:, None] != pair
        else:
            allowed = (attr[:, None] != attr) & (obj[:, None] != obj)
        random_keys = torch.rand(count, count, device=pair.device).masked_fill_(~allowed, -1)
        sampled = random_keys.topk(min(settings.negatives - self.semi_count, count)).indices
        columns = torch.cat([torch.arange(count, device=pair.device)[:, None], sampled], dim=1)
        is_valid = F.pad(allowed.gather(1, sampled), (1, 0), value=True)
        if self.semi_count:
            pooled = self.convolution(maps[count:], slice(2 * settings.width, None), reference=maps[:count])
            semi_negatives = self._compute_embedding(pooled, 2).view(count, 2, self.semi_count, -1)
            is_semi_negative = batch.pair[count:].view(count, 2, self.semi_count) != pair[:, None, None]
        losses = []
        for branch in (0, 1):
            anchor = F.normalize(z[branch], dim=1)
            all_cosines = anchor @ self._decode_primitive(z[2], branch).T
            cosines = all_cosines.gather(1, columns).masked_fill(~is_valid, -math.inf)
            if self.semi_count:
                semi_cosines = (anchor[:, None] * self._decode_primitive(semi_negatives[:, branch], branch)).sum(2)
                cosines = torch.cat([cosines, semi_cosines.masked_fill(~is_semi_negative[:, branch], -math.inf)], dim=1)
            losses.append(-(cosines / settings.temperature).log_softmax(1)[:, 0].mean())
        return losses[0] + losses[1]

    def create_embedder(self) -> Embedder:
        return self._classify_words

    def _classify_words(self, features: Features) -> Features:
        attr_logits, obj_logits = self._compute_word_logits(self._compute_embeddings(features["map"].flatten(1, -2)))
        return {"log_attr": attr_logits.log_softmax(1), "log_obj": obj_logits.log_softmax(1)}

    def scorer(self, pairs: np.ndarray) -> Scorer:
        attr, obj = self.words_of(pairs)

        def score_features(features: Features) -> Tensor:
            outputs = features if "log_attr" in features else self._classify_words(features)
            return outputs["log_attr"][:, attr] + outputs["log_obj"][:, obj]  # (9)

        return score_features


def _sample_semi_negatives(same: np.ndarray, other: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Return `count` random rows per row with equal `same` and different `other`, or the row if there are none."""
    pairs = PairEncoding(other.max() + 1).encode(same, other)
    order = np.lexsort((other, same))
    # In `order`, the rows with equal `same` are a range, inside which those of the row's own pair are a range.
    start = np.searchsorted(same[order], same, "left")[:, None]
    end = np.searchsorted(same[order], same, "right")[:, None]
    pair_start = np.searchsorted(pairs[order], pairs, "left")[:, None]
    pair_end = np.searchsorted(pairs[order], pairs, "right")[:, None]
    candidate_count = (end - start) - (pair_end - pair_start)
    sampled = start + rng.integers(candidate_count.clip(min=1), size=(len(pairs), count))
    sampled = np.where(sampled >= pair_start, sampled + pair_end - pair_start, sampled).clip(max=len(pairs) - 1)
    return np.where(candidate_count > 0, order[sampled], np.arange(len(pairs))[:, None])


HEAD = Scd
