"""Scoring candidates with words that training never saw, through the text tower."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ..data.schema import Vocabulary
from ..evaluation.scoring import PairScorer
from ..heads import Features, Head
from ..heads.prompts import TEMPLATE, FixedPrompts, compute_clip_logits, fill_template
from ..tagging.model import TagModel
from ..tagging.tagger import Tagger, TagScores
from .candidates import Candidates

NEW_WORD_BIAS = -1.5
"""Added to a pair's log-weight for each new word. `benchmarks.new_words` measures the alternatives."""
MAX_FULL_PROMPTS = 500
"""Above this count, SigLIP's pair features are composed from word features, because each prompt costs 64 tokens."""
POOLED_KEY = "new_words_pooled"
"""The name of the pooled image features among the tagger's inputs."""
_MIN_PROBABILITY = 1e-30


class NewWordTagger:
    """A `Tagger` for `Candidates` that have new words.

    The head gives probabilities P of the reference pairs: those that are seen or listed. A new pair's group G is
    the reference pairs that share its known word, or all of them if it has none. With zero-shot logits z, its weight is

        P(G) × exp(z(pair) − E[z | G] + `new_word_bias` for each new word).

    The text tower therefore only compares the new word with the words that the head finds probable, and known pairs
    keep their ratios in P.
    """

    new_word_bias = NEW_WORD_BIAS

    def __init__(self, head: Head, model: TagModel, candidates: Candidates, bias: float | None = None) -> None:
        vocabulary = head.vocabulary
        device = head.context.device
        attrs, objs = candidates.encoding.decode(candidates.pairs)
        is_new_attr = attrs >= len(vocabulary.attrs)
        is_new_obj = objs >= len(vocabulary.objs)
        is_new = is_new_attr | is_new_obj
        known_pairs = vocabulary.encoding.encode(attrs[~is_new], objs[~is_new])
        # A group is (attr, -1), (-1, obj) or (-1, -1), where -1 matches every word.
        known_words = np.stack([np.where(is_new_attr, -1, attrs), np.where(is_new_obj, -1, objs)], 1)[is_new]
        groups, group_indices = np.unique(known_words, axis=0, return_inverse=True)
        reference = _complete_reference(vocabulary, vocabulary.candidates(known_pairs), groups)
        reference_words = np.stack(vocabulary.encoding.decode(reference), 1)
        is_member = ((reference_words[:, None] == groups) | (groups < 0)).all(2)
        is_encoded = is_member.any(1)
        prompt_pairs = [candidates.encoding.encode(*reference_words[is_encoded].T), candidates.pairs[is_new]]

        def to_tensor(values: np.ndarray) -> Tensor:
            return torch.from_numpy(values).to(device)

        self._head = head
        self._tagger = Tagger(PairScorer(head, reference), model, None, bias)
        self._texts = _encode_pairs(head, candidates, np.concatenate(prompt_pairs)).split(list(map(len, prompt_pairs)))
        self._is_encoded = to_tensor(is_encoded)
        self._membership = to_tensor(is_member[is_encoded]).float()
        self._group_indices = to_tensor(group_indices.ravel())
        self._is_new = to_tensor(is_new)
        self._known_indices = to_tensor(np.searchsorted(reference, known_pairs))
        self._new_word_counts = to_tensor((known_words < 0).sum(1)).float()
        self._words = to_tensor(objs), to_tensor(attrs)
        self.seen = np.zeros_like(is_new)
        self.seen[~is_new] = np.isin(known_pairs, vocabulary.seen)
        self.columns = (
            replace(model.columns[0], values=candidates.objs),
            replace(model.columns[1], values=candidates.attrs),
            *model.columns[2:],
        )

    @torch.no_grad()
    def __call__(self, features: Features) -> TagScores:
        scores = self._tagger({name: values for name, values in features.items() if name != POOLED_KEY})
        probabilities = scores.pairs.clamp(min=_MIN_PROBABILITY)
        reference_texts, new_texts = self._texts
        reference_logits = compute_clip_logits(self._head, features[POOLED_KEY], reference_texts)
        new_logits = compute_clip_logits(self._head, features[POOLED_KEY], new_texts)
        members = probabilities[:, self._is_encoded]
        totals = members @ self._membership
        group_terms = totals.log() - (members * reference_logits) @ self._membership / totals
        logits = probabilities.new_empty(len(probabilities), len(self._is_new))
        logits[:, ~self._is_new] = probabilities[:, self._known_indices].log()
        new_logits += self.new_word_bias * self._new_word_counts
        logits[:, self._is_new] = group_terms[:, self._group_indices] + new_logits
        pairs = logits.softmax(1)
        columns = list(scores.columns)
        for index, words in enumerate(self._words):
            marginals = pairs.new_zeros(len(pairs), len(self.columns[index].values)).index_add_(1, words, pairs)
            if self.columns[index].is_multi_label:  # The listed known values keep their independent probabilities.
                known_count = columns[index].shape[1]
                is_listed = torch.bincount(words, minlength=marginals.shape[1])[:known_count] > 0
                marginals[:, :known_count] = columns[index] * is_listed
            columns[index] = marginals.clamp_(max=1)
        return TagScores(pairs, columns, scores.novelty)


def _complete_reference(vocabulary: Vocabulary, reference: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return `reference` with all the pairs of each word of `groups` that is in none of its pairs."""
    group_attrs, group_objs = groups.T
    covered_attrs, covered_objs = vocabulary.encoding.decode(reference)
    attrs = np.setdiff1d(group_attrs[group_attrs >= 0], covered_attrs)
    objs = np.setdiff1d(group_objs[group_objs >= 0], covered_objs)
    by_attr = vocabulary.encoding.encode(attrs[:, None], np.arange(len(vocabulary.objs)))
    by_obj = vocabulary.encoding.encode(np.arange(len(vocabulary.attrs)), objs[:, None])
    return np.union1d(reference, np.concatenate([by_attr, by_obj], axis=None))


def _encode_pairs(head: Head, candidates: Candidates, pairs: np.ndarray) -> Tensor:
    """Return the unit text features of `pairs`, which are in the encoding of `candidates`."""
    context = head.context
    template = getattr(head.settings, "template", TEMPLATE)
    assert context.text_encoder is not None
    if context.text is None and len(pairs) > MAX_FULL_PROMPTS:
        vocabulary = Vocabulary(candidates.attrs, candidates.objs, seen=pairs[:0], counts=pairs[:0])
        return FixedPrompts(replace(context, vocabulary=vocabulary), compose=True).encode(template, pairs)
    return context.text_encoder.encode_texts([fill_template(template, *candidates.names(p)) for p in pairs.tolist()])
