"""What the CLIP heads share: learnable and fixed prompts, and their logits."""

import re
from collections.abc import Callable, Iterable, Mapping
from itertools import accumulate, chain

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..backbones.text.prompt_tree import PADDING, PromptTree, join_prompts
from ..backbones.text.tower import TextTower
from ..cache.memo import Memo
from ..data.schema import EMPTY_ATTRIBUTE, OBJ_COLUMN, OPEN_WORLD_LIMIT, format_prompt_label
from ..errors import UserError
from .base import Context, Head

PREFIX = "a photo of"
_START_ROW = 0
_END_ROW = 1
_MIN_PROBABILITY = 1e-6


class SoftPrompts:
    """Groups of prompts, encoded together as one tree.

    A prompt is the start token, a prefix, some words and the end token. The prefix and the words are rows
    of named tables of vectors, which are passed to each call. The table `prefix` is "a photo of".
    """

    def __init__(self, tower: TextTower, sizes: Mapping[str, int]) -> None:
        self._tower = tower
        self._fixed = tower.embed([tower.start, tower.end, *tower.tokenize(PREFIX)])
        self._sizes = {"prefix": len(self._fixed) - 2, **sizes}
        # The rows of all tables are numbered consecutively, after those of the start token and the end token.
        self._starts = dict(zip(self._sizes, accumulate(self._sizes.values(), initial=2), strict=False))
        self._groups: list[np.ndarray] = []
        self._tree: PromptTree | None = None

    def add(self, *words: tuple[str, np.ndarray], prefix: str = "prefix") -> "SoftPrompts":
        """Add a group. Each word is a table's name and its rows, broadcast against the other words' rows."""
        prefix_rows = self._starts[prefix] + np.arange(self._sizes[prefix])
        word_rows = [self._starts[name] + rows for name, rows in words]
        self._groups.append(join_prompts(_START_ROW, *prefix_rows, *word_rows, _END_ROW))
        self._tree = None
        return self

    def __call__(self, tables: Mapping[str, Tensor]) -> tuple[Tensor, ...]:
        """Return the unit text features of each group."""
        features = self._tower.encode(self._join_tables(tables), self._get_tree())
        return features.split([len(group) for group in self._groups])

    def encode_states(self, tables: Mapping[str, Tensor]) -> tuple[Tensor, ...]:
        """Return each group's token states [prompts, tokens, width], from the start token to the end token."""
        states = self._tower.encode_states(self._join_tables(tables), self._get_tree())
        by_group = states.split([len(group) for group in self._groups])
        return tuple(part[:, : group.shape[1]] for part, group in zip(by_group, self._groups, strict=True))

    def _join_tables(self, tables: Mapping[str, Tensor]) -> Tensor:
        names = [name for name in self._sizes if name != "prefix"]
        for name in names:
            if len(tables.get(name, ())) != self._sizes[name]:
                raise UserError(f"These `SoftPrompts` need the table '{name}', with {self._sizes[name]} rows.")
        if "prefix" in tables:
            raise UserError("The table 'prefix' is fixed. Give a learnable one another name, for `add(prefix=NAME)`.")
        return torch.cat([self._fixed, *(tables[name] for name in names)])

    def _get_tree(self) -> PromptTree:
        if self._tree is None:
            max_length = max(group.shape[1] for group in self._groups)
            padded = [np.pad(g, ((0, 0), (0, max_length - g.shape[1])), constant_values=PADDING) for g in self._groups]
            self._tree = PromptTree(np.concatenate(padded), self._tower.device)
        return self._tree


TEMPLATE = "a photo of {attr} {obj}"
TEMPLATE_PATTERN = r"\{attr\}.*\{obj\}|\{obj\}.*\{attr\}"


def fill_template(template: str, attr: str, obj: str) -> str:
    """Return the prompt of two labels."""
    labels = {"{attr}": attr, "{obj}": obj}
    return re.sub(r"\{attr\}|\{obj\}", lambda slot: format_prompt_label(labels[slot[0]]), template)


def _complete_words(values: Iterable[str], is_object: bool) -> list[tuple[str, str]]:
    """Return the (attr, obj) that stands for each value alone."""
    return [(EMPTY_ATTRIBUTE, value) if is_object else (value, "object") for value in values]


class FixedPrompts:
    """Unit text features of templates filled in with pairs' words. Each prompt is encoded once.

    A prompt costs SigLIP's tower 64 tokens, where the prompt tree needs 2. With `compose`, such a tower therefore
    encodes each word alone, and a pair's feature is the normalised sum of its two words' features.
    """

    def __init__(self, context: Context, compose: bool = False) -> None:
        self._context = context
        self._encoded: dict[str, tuple[np.ndarray, Tensor]] = {}
        self._word_features: dict[str, Tensor] = {}
        self._column_features: dict[tuple[str, int], Tensor] = {}
        self._compose = compose and context.text is None

    def _memoize(self, key: list[object], compute: Callable[[], Tensor]) -> Tensor:
        context = self._context
        vocabulary = self._context.vocabulary
        key = [*key, vocabulary.attrs, vocabulary.objs, str(context.dtype), context.device.type]
        # No head's code affects the result, so unlike with `Context.memoize` all heads share it.
        tensors = Memo.create(context.derived_directory, key).load_or_compute(lambda: {"features": compute()})
        return tensors["features"].to(context.device)

    def _encode_texts(self, template: str, words: Iterable[tuple[str, str]]) -> Tensor:
        assert self._context.text_encoder is not None
        return self._context.text_encoder.encode_texts([fill_template(template, *pair) for pair in words])

    def _compose_pairs(self, template: str, pairs: np.ndarray) -> Tensor:
        vocabulary = self._context.vocabulary
        if template not in self._word_features:
            words = _complete_words(vocabulary.attrs, False) + _complete_words(vocabulary.objs, True)
            self._word_features[template] = self._memoize([template], lambda: self._encode_texts(template, words))
        features = self._word_features[template]
        attrs, objs = vocabulary.encoding.decode(pairs)
        return F.normalize(features[attrs].add_(features[len(vocabulary.attrs) + objs]), dim=-1)

    def encode_column(self, template: str, index: int) -> Tensor:
        """Return the feature of each value of a label column, alone in the template."""
        if (template, index) not in self._column_features:
            words = _complete_words(self._context.vocabulary.columns[index].values, index == OBJ_COLUMN)
            features = self._memoize([template, words], lambda: self._encode_texts(template, words))
            self._column_features[template, index] = features
        return self._column_features[template, index]

    def score_column(self, head: Head, images: Tensor, index: int) -> Tensor:
        """Return a column's zero-shot logits for pooled `images`, in the form of `Head.score_columns`."""
        logits = compute_clip_logits(head, images, self.encode_column(head.settings.template, index))
        if head.vocabulary.columns[index].is_multi_label:
            return logits.softmax(1).logit(_MIN_PROBABILITY)
        return logits.log_softmax(1)

    def encode(self, template: str, pairs: np.ndarray) -> Tensor:
        if self._compose:
            return self._compose_pairs(template, pairs)
        self._encode_missing_pairs(template, pairs)
        encoded_pairs, features = self._encoded[template]
        if np.array_equal(pairs, encoded_pairs):
            return features
        order = np.argsort(encoded_pairs)
        return features[torch.from_numpy(order[np.searchsorted(encoded_pairs, pairs, sorter=order)])]

    def _encode_missing_pairs(self, template: str, pairs: np.ndarray) -> None:
        vocabulary = self._context.vocabulary
        encoded_pairs, features = self._encoded.setdefault(template, (pairs[:0], torch.empty(0)))
        missing = np.setdiff1d(pairs, encoded_pairs)
        if not len(missing):
            return
        if vocabulary.size <= OPEN_WORLD_LIMIT:  # One table then serves every split and world.
            missing = vocabulary.candidates()
        new_features = self._memoize([template, missing.tolist()], lambda: self._encode_pairs(template, missing))
        features = torch.cat([features, new_features]) if len(encoded_pairs) else new_features
        self._encoded[template] = np.concatenate([encoded_pairs, missing]), features

    def _encode_pairs(self, template: str, pairs: np.ndarray) -> Tensor:
        """With a causal tower, each word and each literal part of the template is tokenised once."""
        tower = self._context.text
        vocabulary = self._context.vocabulary
        if tower is None:
            return self._encode_texts(template, map(vocabulary.names, pairs.tolist()))
        attrs, objs = vocabulary.encoding.decode(pairs)
        slots = {"{attr}": (vocabulary.attrs, attrs), "{obj}": (vocabulary.objs, objs)}
        tokens_by_part = []
        for part in re.split(r"(\{attr\}|\{obj\})", template):
            if part in slots:
                labels, indices = slots[part]
                label_tokens = [tower.tokenize(format_prompt_label(label)) for label in labels]
                tokens_by_part.append([label_tokens[index] for index in indices.tolist()])
            else:
                tokens_by_part.append([tower.tokenize(part)] * len(pairs))
        return tower.encode_tokens([list(chain(*parts)) for parts in zip(*tokens_by_part, strict=True)])


def compute_clip_logits(head: Head, images: Tensor, texts: Tensor) -> Tensor:
    """Return cosines divided by the backbone's temperature, for unit text features."""
    assert head.context.text_encoder is not None
    return head.context.text_encoder.scale * F.normalize(images.float(), dim=-1) @ texts.T
