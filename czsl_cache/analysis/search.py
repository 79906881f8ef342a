"""Ranking a data set's cached images for a text or an image."""

import os
from difflib import get_close_matches
from functools import cached_property
from numbers import Integral
from pathlib import Path
from typing import Literal, NotRequired, TypedDict

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..artifacts.loading import load_head_class
from ..artifacts.run import Run
from ..backbones.restoring import restore_backbone
from ..backbones.text import TextEncoder
from ..cache.cached_dataset import CachedDataset
from ..cache.store import Feature
from ..data.dataset import TRAIN
from ..data.schema import format_prompt_label
from ..errors import UserError, format_parameter
from ..extraction.encoder import PixelEncoder
from ..heads.prompts import PREFIX
from ..images.decoding import IMAGE_SUFFIXES, ImageReadError
from ..inference.inputs import ImageSource, decode_sources, list_sources
from ..inference.predictor import Predictor
from ..tagging.model import TagModel
from .query import QueryParser, Term
from .row_memo import compute_in_blocks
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
    """Ranks a data set's images by the cosines of their pooled features. Each tower loads on first use."""

    def __init__(self, cached: CachedDataset, embeddings: Tensor) -> None:
        """`embeddings` has a unit vector for each row of `cached`."""
        self._cached = cached
        self._embeddings = embeddings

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
            scores, method, labels = self._score_text(query)
        else:
            scores = self._compute_cosines(self._encode_image(query))
            method = "image"
            labels = []
        # Only the rows that reach the cut-off are sorted. Ties keep the data set's order.
        rows = (scores >= scores.topk(min(int(top), len(scores))).values[-1]).nonzero()[:, 0]
        rows = rows[scores[rows].argsort(descending=True, stable=True)[:top]]
        results = []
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
        return self._cached.get_text_tower(self._cached.device, torch.float32)

    def _embed_images(self, images: ImageSource) -> Tensor:
        raise NotImplementedError

    def _score_text(self, text: str) -> tuple[Tensor, Method, list[str]]:
        """Return each image's score, the method, and the conditions that a head scored."""
        raise NotImplementedError

    def _encode_image(self, image: ImageSource) -> Tensor:
        embeddings = self._embed_images(image)
        if len(embeddings) != 1:
            raise UserError(f"A query is one text or one image; got {len(embeddings):,} images.")
        return embeddings[0]

    def _compute_cosines(self, embedding: Tensor) -> Tensor:
        """Multiply in float32 through one buffer. Allocating each block can cost more than the product does."""
        embedding = embedding.float().cpu()
        embeddings = self._embeddings
        buffer = torch.empty(_BLOCK_SIZE, len(embedding))
        cosines = torch.empty(len(embeddings))
        for block, output in zip(embeddings.split(_BLOCK_SIZE), cosines.split(_BLOCK_SIZE), strict=True):
            torch.mv(buffer[: len(block)].copy_(block), embedding.detach(), out=output)
        return cosines

    def _compute_text_cosines(self, encoder: TextEncoder, text: str) -> Tensor:
        return self._compute_cosines(encoder.encode_texts([f"{PREFIX} {text.strip()}"])[0])


class BackboneSearch(ImageSearch):
    """A search without a run, on one pooled feature of a store."""

    def __init__(self, cached: CachedDataset, feature: Feature) -> None:
        table = cached.get_table(feature)
        rows = np.arange(len(cached.dataset))
        tensors = compute_in_blocks(lambda block: {"": F.normalize(table.take(block).float())}, rows, _BLOCK_SIZE)
        super().__init__(cached, tensors[""])
        self._view = feature.view

    @cached_property
    def _encoder(self) -> PixelEncoder:
        store = self._cached.store
        if store.is_imported:
            raise UserError(f"The {store.name} features were imported, so only a run can search them for an image.")
        backbone = restore_backbone(self._cached.backbone_name, store.identity)
        if backbone.identity["weights"] != store.identity["weights"]:
            raise UserError(f"{store.name} now has other weights than its cached features. Run `czsl extract` again.")
        return PixelEncoder(backbone, self._cached.device, "float32")

    def _embed_images(self, images: ImageSource) -> Tensor:
        sources = list(list_sources(images))
        if len(sources) != 1:
            return torch.empty(len(sources), 0)
        ((name, views),) = decode_sources(sources, self._encoder.backbone.preprocess, [self._view])
        if isinstance(views, ImageReadError):
            raise UserError(f"{name} cannot be read: {views}")
        return F.normalize(self._encoder(torch.from_numpy(np.stack(views)), {"pooled"}, self._view)["pooled"].float())

    def _score_text(self, text: str) -> tuple[Tensor, Method, list[str]]:
        if not text.strip():
            raise UserError(f"The query {text!r} has no word to search for.")
        if self._text_encoder is None:
            raise UserError(f"{self._cached.store.name} has no text tower. Use CLIP or SigLIP, a run, or an image.")
        return self._compute_text_cosines(self._text_encoder, text), "text", []


class RunSearch(ImageSearch):
    """A search in which a run's head scores the labels that a text names."""

    def __init__(self, run: Run, cached: CachedDataset, trust_code: bool = False) -> None:
        head_class, settings = load_head_class(run, trust_code)
        self._has_pooled_input = any(feature.kind == "pooled" for feature in head_class.features(settings))
        self._index = load_search_index(run, cached, trust_code)
        super().__init__(cached, self._index.embeddings)
        self._run = run
        self._trust_code = trust_code
        self._columns = TagModel.read(run).columns
        labels = run.labels.dataset
        self._offsets = np.cumsum([0, *(len(column.values) for column in self._columns)])
        rows = slice(None) if run.is_refitted else labels.get_all_rows(TRAIN)
        trained = [np.flatnonzero(column.count_values(rows)).tolist() for column in labels.columns]
        self.parser = QueryParser(self._columns, trained[: len(self._columns)])

    @cached_property
    def _text_encoder(self) -> TextEncoder | None:
        return super()._text_encoder if self._has_pooled_input else None

    @cached_property
    def _predictor(self) -> Predictor:
        return Predictor(self._run, self._cached.device, self._cached.cache_directory, self._trust_code)

    def _embed_images(self, images: ImageSource) -> Tensor:
        return self._predictor.embed_images(images)

    def _compute_log_probability(self, term: Term) -> Tensor:
        indices = torch.tensor(sorted(term.values)) + int(self._offsets[term.column])
        log_probabilities = self._index.log_probabilities[:, indices].double()
        if self._columns[term.column].is_multi_label:
            probabilities = 1 - (-log_probabilities.expm1()).prod(1)
        else:
            probabilities = log_probabilities.exp().sum(1)
        return (1 - probabilities if term.is_negated else probabilities).clamp(MIN_PROBABILITY, 1).log()

    def _score_text(self, text: str) -> tuple[Tensor, Method, list[str]]:
        terms, unknown_words = self.parser.parse_query(text)
        if not terms and not unknown_words:
            raise UserError(f"The query {text!r} has no word to search for.")
        log_probability = torch.stack(list(map(self._compute_log_probability, terms))).sum(0) if terms else None
        conditions = list(map(self._format_term, terms))
        if log_probability is not None and not unknown_words:
            return log_probability.exp(), "head", conditions
        encoder = self._text_encoder
        if encoder is None:
            labels = [format_prompt_label(value) for column in self._columns for value in column.values]
            closest = get_close_matches(unknown_words[0], labels, n=3, cutoff=0.3) or labels[:3]
            raise UserError(
                f"{self._run.directory} has no label for {', '.join(map(repr, unknown_words))}, and no text tower. "
                f"Use its labels, such as {', '.join(map(repr, closest))}, or a run on a CLIP or SigLIP backbone."
            )
        cosines = self._compute_text_cosines(encoder, text)
        if log_probability is None:
            return cosines, "text", conditions
        # The sum of both logits, as a cosine.
        return cosines + log_probability / encoder.scale, "head+text", conditions

    def _format_term(self, term: Term) -> str:
        column = self._columns[term.column]
        values = " | ".join(column.values[value] for value in sorted(term.values))
        return f"{column.name}: not {values}" if term.is_negated else f"{column.name}: {values}"


def _is_image_path(query: str) -> bool:
    return Path(query).suffix.lower() in {*IMAGE_SUFFIXES, ".npz"} or (os.sep in query and os.path.isfile(query))
