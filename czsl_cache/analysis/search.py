"""Ranking a data set's cached images for a text or an image."""

import os
from difflib import get_close_matches
from functools import cached_property
from numbers import Integral
from pathlib import Path
from typing import Literal, NotRequired, TypedDict

import numpy as np
import torch
from torch import Tensor

from ..artifacts.loading import load_final_model, load_head_class
from ..artifacts.run import REFIT_FILE, Run
from ..backbones.text import TextEncoder
from ..cache.cached_dataset import CachedDataset
from ..data.dataset import TRAIN
from ..data.schema import format_prompt_label
from ..errors import UserError, format_parameter
from ..heads.prompts import PREFIX
from ..images.decoding import IMAGE_SUFFIXES
from ..inference.inputs import ImageSource
from ..inference.predictor import Predictor
from ..tagging.model import TagModel
from .query import QueryParser, Term
from .search_index import MIN_PROBABILITY, load_search_index

Method = Literal["head", "text", "head+text", "image"]
_BLOCK_SIZE = 1024


class SearchResult(TypedDict):
    image: str
    score: float
    """A probability for `head`; otherwise a cosine, which for `head+text` is lowered by the head's log-probability."""
    method: Method
    labels: NotRequired[list[str]]
    """The conditions that the head scored, such as `Material: Suede`."""


class ImageSearch:
    """The search index of one run on one data set. The text tower and the image tower load on first use."""

    def __init__(self, run: Run, cached: CachedDataset, trust_code: bool = False) -> None:
        self._run = run
        self._cached = cached
        self._trust_code = trust_code
        head_class, settings = load_head_class(run, trust_code)
        self._has_pooled_input = any(feature.kind == "pooled" for feature in head_class.features(settings))
        self._index = load_search_index(run, cached, lambda: load_final_model(run, cached.device, trust_code))
        self._columns = TagModel.read(run).columns
        labels = run.labels.dataset
        self._offsets = np.cumsum([0, *(len(column.values) for column in self._columns)])
        rows = slice(None) if (run.directory / REFIT_FILE).exists() else labels.get_all_rows(TRAIN)
        trained = [np.flatnonzero(column.count_values(rows)).tolist() for column in labels.columns]
        self.parser = QueryParser(self._columns, trained[: len(self._columns)])

    def search(self, query: ImageSource, top: int = 10) -> list[SearchResult]:
        """Return the `top` images for `query`, best first.

        Args:
            query: A text, or one image in any form that `predict` accepts. A string is a path if it has an image
                suffix, or if it has a directory separator and names a file.
            top: The maximum number of results.

        Returns:
            For each result, the `image` as the data set names it, its `score`, and the `method` that ranked it: `head`
            for known labels, which are listed under `labels`; `text` for the text tower; `head+text`; or `image`.

        Raises:
            UserError: `top` is invalid, the text is empty or needs a text tower that the backbone lacks, or the image
                is unreadable.
        """
        if not isinstance(top, Integral) or top < 1:
            raise UserError(f"{format_parameter('top')} must be an integer of at least 1; got {top!r}.")
        method: Method
        if isinstance(query, str) and not _is_image_path(query):
            scores, method, terms = self._score_text(query)
        else:
            scores = self._compute_cosines(self._encode_image(query))
            method = "image"
            terms = []
        # Only the rows that reach the cut-off are sorted. Ties keep the data set's order.
        rows = (scores >= scores.topk(min(int(top), len(scores))).values[-1]).nonzero()[:, 0]
        rows = rows[scores[rows].argsort(descending=True, stable=True)[:top]]
        results = []
        labels = list(map(self._format_term, terms))
        for row, score in zip(rows.tolist(), scores[rows].tolist(), strict=True):
            results.append(SearchResult(image=self._cached.dataset.images[row], score=score, method=method))
            if labels:
                results[-1]["labels"] = list(labels)
        return results

    def load_towers(self) -> None:
        """Load the weights that text and image queries need, so that the first query is as fast as later ones."""
        if self._text_encoder:
            self._text_encoder.encode_texts([PREFIX])
        if not self._cached.store.is_imported:
            self._encode_image(np.zeros((64, 64, 3), np.uint8))

    @cached_property
    def _text_encoder(self) -> TextEncoder | None:
        return self._cached.get_text_tower(self._cached.device, torch.float32) if self._has_pooled_input else None

    @cached_property
    def _predictor(self) -> Predictor:
        return Predictor(self._run, self._cached.device, self._cached.cache_directory, self._trust_code)

    def _encode_image(self, image: ImageSource) -> Tensor:
        embeddings = self._predictor.embed_images(image)
        if len(embeddings) != 1:
            raise UserError(f"A query is one text or one image; got {len(embeddings):,} images.")
        return embeddings[0]

    def _compute_cosines(self, embedding: Tensor) -> Tensor:
        """Multiply in float32 through one buffer. Allocating each block can cost more than the product does."""
        embedding = embedding.float().cpu()
        embeddings = self._index.embeddings
        buffer = torch.empty(_BLOCK_SIZE, len(embedding))
        cosines = torch.empty(len(embeddings))
        for block, output in zip(embeddings.split(_BLOCK_SIZE), cosines.split(_BLOCK_SIZE), strict=True):
            torch.mv(buffer[: len(block)].copy_(block), embedding.detach(), out=output)
        return cosines

    def _compute_log_probability(self, term: Term) -> Tensor:
        indices = torch.tensor(sorted(term.values)) + int(self._offsets[term.column])
        log_probabilities = self._index.log_probabilities[:, indices].double()
        if self._columns[term.column].is_multi_label:
            probabilities = 1 - (-log_probabilities.expm1()).prod(1)
        else:
            probabilities = log_probabilities.exp().sum(1)
        return (1 - probabilities if term.is_negated else probabilities).clamp(MIN_PROBABILITY, 1).log()

    def _score_text(self, text: str) -> tuple[Tensor, Method, list[Term]]:
        terms, unknown_words = self.parser.parse_query(text)
        if not terms and not unknown_words:
            raise UserError(f"The query {text!r} has no word to search for.")
        log_probability = torch.stack(list(map(self._compute_log_probability, terms))).sum(0) if terms else None
        if log_probability is not None and not unknown_words:
            return log_probability.exp(), "head", terms
        encoder = self._text_encoder
        if encoder is None:
            labels = [format_prompt_label(value) for column in self._columns for value in column.values]
            closest = get_close_matches(unknown_words[0], labels, n=3, cutoff=0.3) or labels[:3]
            raise UserError(
                f"{self._run.directory} has no label for {', '.join(map(repr, unknown_words))}, and no text tower. "
                f"Use its labels, such as {', '.join(map(repr, closest))}, or a run on a CLIP or SigLIP backbone."
            )
        cosines = self._compute_cosines(encoder.encode_texts([f"{PREFIX} {text.strip()}"])[0])
        if log_probability is None:
            return cosines, "text", terms
        return cosines + log_probability / encoder.scale, "head+text", terms  # The sum of both logits, as a cosine.

    def _format_term(self, term: Term) -> str:
        column = self._columns[term.column]
        values = " | ".join(column.values[value] for value in sorted(term.values))
        return f"{column.name}: not {values}" if term.is_negated else f"{column.name}: {values}"


def _is_image_path(query: str) -> bool:
    return Path(query).suffix.lower() in {*IMAGE_SUFFIXES, ".npz"} or (os.sep in query and os.path.isfile(query))
