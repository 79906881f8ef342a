"""Word classifiers on a backbone's middle layers, with priors from the training counts and from its text tower."""

import math
from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from ..data.schema import ATTR_COLUMN, OBJ_COLUMN, ColumnSchema, Vocabulary
from ..settings import TrainSettings, create_optional_field
from .base import Batch, Context, Features, Head, Input, Scorer
from .losses import compute_column_loss
from .prompts import TEMPLATE, TEMPLATE_PATTERN, FixedPrompts, compute_clip_logits
from .reducers import Reducer, fit_standardizers

Kind = Literal["pooled", "layers", "spread", "grid", "map"]


class BestSettings(TrainSettings):
    batch_size: int = Field(128, ge=2, description="Images in a step.")
    lr: float = Field(1e-3, gt=0, description="AdamW's learning rate.")
    weight_decay: float = Field(0.1, ge=0, description="AdamW's weight decay.")
    average: bool = Field(True, description=TrainSettings.model_fields["average"].description)
    views: list[Literal["crop", "pad", "aspect"]] = Field(
        ["crop", "pad"], min_length=1, description="Read side by side."
    )
    kinds: list[Kind] = Field(["pooled", "layers", "spread"], min_length=1, description="Read from each view.")
    bottleneck: int = Field(
        128, ge=1, description="What each cached vector is reduced to; twice this with several attribute columns."
    )
    members: int = Field(4, ge=1, description="Classifiers whose log-probabilities are averaged.")
    hidden: int = Field(384, ge=1, description="Each member's hidden layer.")
    column_hidden: int = create_optional_field(
        128, ge=1, description="Each member's hidden layer for each multi-label or further attribute column."
    )
    best_patch: bool = create_optional_field(
        False, description="Add to each value's logit its highest linear score among the cells of the `grid` kind."
    )
    dropout: float = Field(0.3, ge=0, lt=1, description="Before and after the hidden layer.")
    twin: float = Field(0.5, ge=0, le=1, description="The share of the logits fitted under the seen pairs' prior.")
    prior: float = Field(0.8, ge=0, description="The weight of each pair's log count, real or predicted.")
    zero_shot: float = Field(0.25, ge=0, description="The weight of the zero-shot logits.")
    template: str = Field(TEMPLATE, pattern=TEMPLATE_PATTERN, description="Their prompt.")


def estimate_log_counts(vocabulary: Vocabulary) -> np.ndarray:
    """Return each pair's log training count or, if it has none, the value that its two words predict.

    The prediction is a ridge regression of the observed log counts on an effect for each word.
    """
    from scipy.sparse import csr_array
    from scipy.sparse.linalg import lsqr

    attr_count = len(vocabulary.attrs)
    word_count = attr_count + len(vocabulary.objs)
    is_counted = vocabulary.counts > 0
    counted_pairs = vocabulary.seen[is_counted]
    logs = np.log(vocabulary.counts[is_counted])
    if not len(logs):
        return np.zeros(vocabulary.size)

    # Each pair's row of the design matrix has a 1 for its attribute and a 1 for its object.
    attrs, objs = vocabulary.encoding.decode(counted_pairs)
    word_indices = np.stack([attrs, attr_count + objs], axis=1).ravel()
    row_starts = 2 * np.arange(len(counted_pairs) + 1)
    design = csr_array((np.ones(len(word_indices)), word_indices, row_starts), (len(counted_pairs), word_count))
    effects = lsqr(design, logs - logs.mean(), damp=1, atol=1e-12, btol=1e-12, iter_lim=10_000)[0]

    table = (logs.mean() + effects[:attr_count, None] + effects[attr_count:]).ravel()
    table[counted_pairs] = logs
    return table


class ColumnClassifier(nn.Module):
    """The members of one label column, each with its own hidden layer."""

    def __init__(self, input_size: int, column: ColumnSchema, settings: BestSettings) -> None:
        super().__init__()
        members = settings.members
        width = settings.column_hidden
        value_count = len(column.values)
        self.hidden = nn.Linear(input_size, members * width)
        self.weight = nn.Parameter(torch.empty(members, width, value_count).uniform_(-1, 1) / width**0.5)
        # A sigmoid starts near one value in each cell.
        initial_bias = -math.log(value_count) if column.is_multi_label else 0.0
        self.bias = nn.Parameter(torch.full((members, value_count), initial_bias))

    def forward(self, reduced: Tensor, dropout_rate: float) -> Tensor:
        """Return float32 logits [images, members, values]."""
        hidden = F.dropout(F.gelu(self.hidden(reduced)), dropout_rate).float().unflatten(1, self.weight.shape[:2])
        with torch.autocast(hidden.device.type, enabled=False):
            return (hidden.transpose(0, 1) @ self.weight).transpose(0, 1) + self.bias


class _Logits(NamedTuple):
    """Each is [images, members, values]. The twin is trained under the seen pairs' prior."""

    attr: Tensor
    obj: Tensor
    twin_attr: Tensor
    twin_obj: Tensor
    columns: list[Tensor]
    """Of each of `Best.classifiers`."""


class Best(Head):
    Settings = BestSettings
    backbone = "siglip2-b16"
    aspect_defaults = {"views": ["aspect"], "best_patch": True, "twin": 0.75, "prior": 0.7}
    pooled_only = {"kinds": ["pooled"], "views": ["crop"], "bottleneck": 512}
    small_data_defaults = {"bottleneck": 32, "hidden": 128, "batch_size": 64, "min_steps": 10, "lr": 3e-3}
    small_train_size = 3000
    capturable = True
    decoupled_decay = True
    trains_all_columns = True
    exportable = True
    search_space = {
        "lr": {"low": 2e-4, "high": 4e-3, "log": True},
        "dropout": {"low": 0.1, "high": 0.6},
        "twin": {"low": 0.0, "high": 1.0},
        "prior": {"low": 0.0, "high": 1.0},
        "zero_shot": {"low": 0.05, "high": 1.0, "log": True},
    }
    scoring_settings = frozenset({"twin", "prior", "zero_shot", "template"})
    settings: BestSettings

    @classmethod
    def inputs(cls, settings: BestSettings) -> dict[str, Input]:
        kinds: list[str] = [*settings.kinds, "pooled"]
        if settings.best_patch:
            kinds.append("grid")
        return {f"{view}_{kind}": Input(kind, view) for view in settings.views for kind in kinds}

    @classmethod
    def find_inactive_settings(cls, settings: BestSettings, has_text: bool) -> dict[str, str]:
        return {} if has_text else dict.fromkeys(("zero_shot", "template"), "the backbone has no usable text tower")

    def __init__(self, settings: BestSettings, context: Context) -> None:
        super().__init__(settings, context)
        shapes = {name: context.shapes[i.kind] for name, i in self.inputs(settings).items() if i.kind in settings.kinds}
        columns = self.vocabulary.columns
        bottleneck = settings.bottleneck * (2 if len(columns) > 2 else 1)  # All columns share the reducers.
        self.reducers = nn.ModuleDict({name: Reducer(shape, bottleneck) for name, shape in shapes.items()})
        size = bottleneck * sum(math.prod(shape[:-1]) for shape in shapes.values())
        self.hidden = nn.Linear(size, settings.members * settings.hidden)
        self.sizes = [len(self.attr_words), len(self.obj_words)] * 2
        self.out = nn.ModuleList(nn.Linear(settings.hidden, sum(self.sizes)) for _ in range(settings.members))
        self.column_indices = [
            index
            for index, column in enumerate(columns)
            if index not in self.vocabulary.pair_columns or column.is_multi_label
        ]
        self.classifiers = nn.ModuleList(ColumnClassifier(size, columns[i], settings) for i in self.column_indices)
        self._logit_counts = [*self.sizes, *(len(columns[index].values) for index in self.column_indices)]
        if settings.best_patch:
            self.patch = nn.Linear(context.shapes["grid"][-1], sum(self._logit_counts))
            nn.init.zeros_(self.patch.weight)
        self.log_counts = torch.tensor(estimate_log_counts(self.vocabulary), dtype=torch.float32, device=context.device)
        self.seen_log_counts = self.log_counts[torch.from_numpy(self.vocabulary.seen)]
        self.seen_attr, self.seen_obj = self.words_of(self.vocabulary.seen)
        self._prompts = FixedPrompts(context, compose=True)
        self._zero_shot_indices = self.vocabulary.unlabelled_columns if context.text_encoder else ()
        for index in self._zero_shot_indices:  # Not while the scoring is traced for an export.
            self._prompts.encode_column(settings.template, index)

    def prepare(self, batches: Iterator[Batch]) -> None:
        fit_standardizers(self.reducers, batches, self.context)

    def _compute_logits(self, features: Features) -> _Logits:
        rate = self.settings.dropout if self.training else 0.0
        with self.low_precision():
            reduced = torch.cat([part(features[name], self.context.dtype) for name, part in self.reducers.items()], 1)
            reduced = F.dropout(reduced, rate)
            hidden = F.dropout(F.gelu(self.hidden(reduced)), rate).float()
            columns = [classifier(reduced, rate) for classifier in self.classifiers]
        parts = hidden.chunk(len(self.out), dim=1)
        words = torch.stack([out(part) for out, part in zip(self.out, parts, strict=True)], 1)
        logits = [*words.split(self.sizes, 2), *columns]
        if self.settings.best_patch:
            patch_logits = self._compute_patch_logits(features).split(self._logit_counts, 2)
            logits = [part + patch for part, patch in zip(logits, patch_logits, strict=True)]
        attr, obj, twin_attr, twin_obj, *columns = logits
        return _Logits(attr, obj, twin_attr, twin_obj, columns)

    def _compute_patch_logits(self, features: Features) -> Tensor:
        """Return each value's highest linear score among the cells of the views' grids, as [images, 1, values]."""
        cells = torch.cat([features[f"{view}_grid"] for view in self.settings.views], 1).float()
        with self.low_precision():
            scores: Tensor = self.patch(F.layer_norm(cells, cells.shape[-1:]))
        return scores.amax(1, keepdim=True).float()

    def loss(self, batch: Batch) -> Tensor:
        logits = self._compute_logits(batch.features)
        # The twin's logits include each seen pair's log count, so it need not learn which words co-occur.
        pair = logits.twin_attr.index_select(2, self.seen_attr) + logits.twin_obj.index_select(2, self.seen_obj)
        pair = pair + self.seen_log_counts
        if not batch.targets:
            losses = [
                _compute_member_loss(logits.attr, batch.attr),
                _compute_member_loss(logits.obj, batch.obj),
                _compute_member_loss(pair, batch.pair),
            ]
            return torch.stack(losses).sum()

        losses = [compute_column_loss(logits.obj, batch.targets[OBJ_COLUMN])]
        if self.vocabulary.has_pairs:
            losses.append(compute_column_loss(logits.attr, batch.targets[ATTR_COLUMN]))
        losses.append(compute_column_loss(pair, batch.pair[:, None]))
        for index, column_logits in zip(self.column_indices, logits.columns, strict=True):
            is_multi_label = self.vocabulary.columns[index].is_multi_label
            losses.append(compute_column_loss(column_logits, batch.targets[index], use_sigmoid=is_multi_label))
        return torch.stack(losses).sum()

    def precompute(self, features: Features) -> Features:
        """Return the members' mean log-probabilities and column logits, and the sum of the unit pooled vectors."""
        if "log_probabilities" in features:
            return features
        logits = self._compute_logits(features)
        word_logits = [logits.attr, logits.obj, logits.twin_attr, logits.twin_obj]
        log_probabilities = torch.cat([part.log_softmax(2).mean(1) for part in word_logits], 1)
        pooled = torch.stack([F.normalize(features[f"{view}_pooled"].float()) for view in self.settings.views])
        outputs = {"log_probabilities": log_probabilities, "pooled": pooled.sum(0)}
        for index, part in zip(self.column_indices, logits.columns, strict=True):
            outputs[f"column{index}"] = part.mean(1)
        return outputs

    def score_columns(self, features: Features) -> list[Tensor]:
        outputs = self.precompute(features)
        attr, obj, *_ = outputs["log_probabilities"].split(self.sizes, 1)
        logits = {OBJ_COLUMN: obj, ATTR_COLUMN: attr}
        logits |= {index: outputs[f"column{index}"] for index in self.column_indices}
        for index in self._zero_shot_indices:
            logits[index] = self._prompts.score_column(self, outputs["pooled"], index)
        return [logits[index] for index in range(len(self.vocabulary.columns))]

    def encode_pairs(self, pairs: np.ndarray) -> Tensor | None:
        use_text = self.settings.zero_shot > 0 and self.context.text_encoder is not None
        return self._prompts.encode(self.settings.template, pairs) if use_text else None

    def scorer(self, pairs: np.ndarray) -> Scorer:
        settings = self.settings
        attr, obj = self.words_of(pairs)
        texts = self.get_pair_features(pairs)
        prior = settings.prior * self.log_counts[torch.from_numpy(pairs)]

        def score_features(features: Features) -> Tensor:
            outputs = self.precompute(features)
            log_attr, log_obj, twin_attr, twin_obj = outputs["log_probabilities"].split(self.sizes, 1)
            attr_scores = torch.lerp(log_attr, twin_attr, settings.twin)
            obj_scores = torch.lerp(log_obj, twin_obj, settings.twin)
            scores = attr_scores[:, attr] + obj_scores[:, obj] + prior
            if texts is not None:
                scores += settings.zero_shot * compute_clip_logits(self, outputs["pooled"], texts)
            return scores

        return score_features


def _compute_member_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """Return the mean cross-entropy of `logits` [images, members, values]."""
    member_labels = labels[:, None].expand(-1, logits.shape[1])
    return F.cross_entropy(logits.flatten(0, 1), member_labels.flatten())


HEAD = Best
