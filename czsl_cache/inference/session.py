"""A finished run in memory: its image encoder and its taggers, which threads share."""

import threading
from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image

from ..artifacts.loading import FinalModel, load_final_model
from ..artifacts.run import Run
from ..backbones.base import Backbone
from ..cache.cached_dataset import CachedDataset
from ..cache.store import find_store
from ..data.schema import OPEN_WORLD_LIMIT
from ..errors import UserError
from ..evaluation.scoring import PairScorer
from ..extraction.encoder import PixelEncoder
from ..extraction.reproduction import is_import_reproducible
from ..heads import Features, Input
from ..images.views import get_patch_grids, unpack_images
from ..storage.documents import compute_short_digest
from ..storage.tensors import compute_tensors_digest
from ..tagging.model import TagModel
from ..tagging.tagger import Tagger
from .candidates import Candidates
from .inputs import Views
from .new_words import NewWordTagger

_MAX_TAGGERS = 4
_MAX_CPU_BATCH_SIZE = 16
"""Larger batches raise the peak memory, and the matrix products are already efficient."""


class _CandidateKey(NamedTuple):
    """`Candidates` in a hashable form."""

    attrs: tuple[str, ...]
    objs: tuple[str, ...]
    pairs: bytes
    new_counts: tuple[int, int]

    @classmethod
    def create(cls, candidates: Candidates) -> "_CandidateKey":
        pairs = candidates.pairs.astype(np.int64).tobytes()
        return cls(tuple(candidates.attrs), tuple(candidates.objs), pairs, candidates.new_counts)


def _create_tagger(
    model: FinalModel, tag_model: TagModel, key: _CandidateKey | None, bias: float | None
) -> Tagger | NewWordTagger:
    head = model.head
    if head.pair_features is None and (key is None or head.vocabulary.size <= OPEN_WORLD_LIMIT):
        model.load_pair_features()
    if key is None:
        return Tagger(PairScorer(head, head.vocabulary.candidates()), tag_model, model.mask, bias)
    candidates = Candidates(list(key.attrs), list(key.objs), np.frombuffer(key.pairs, np.int64).copy(), key.new_counts)
    if candidates.has_new_words:
        return NewWordTagger(head, tag_model, candidates, bias)
    return Tagger(PairScorer(head, candidates.pairs), tag_model, None, bias)


class InferenceSession:
    """The state of a `Predictor`. Hold `lock` while calling a tagger: a head need not be thread-safe."""

    def __init__(
        self,
        run: Run,
        device: torch.device,
        cache_directory: Path,
        trust_code: bool = False,
        precision: str | None = None,
    ) -> None:
        self.run = run
        self.device = device
        self._cache_directory = cache_directory
        self._precision = precision
        self.model = load_final_model(run, device, trust_code, precision)
        self.tag_model = TagModel.read(run)
        self.head = self.model.head
        self.lock = threading.RLock()
        self.inputs = self.head.inputs(self.head.settings)
        self._create_tagger = lru_cache(_MAX_TAGGERS)(partial(_create_tagger, self.model, self.tag_model))
        self._is_precision_verified = False

    def compute_digest(self) -> str:
        """Return a digest of all that determines the predictions. Some heads have no weights."""
        tag_model = self.tag_model
        fitted = [tag_model.weights, *tag_model.thresholds, *tag_model.bounds, *(tag_model.novelty or ())]
        tensors = self.head.state_dict() | {f"tags/{index}": torch.tensor(array) for index, array in enumerate(fitted)}
        column_names = [column.name for column in tag_model.columns]
        return compute_short_digest([self.run.id, column_names, compute_tensors_digest(tensors)], 32)

    def get_tagger(self, candidates: Candidates | None, bias: float | None) -> Tagger | NewWordTagger:
        """Return the tagger of `candidates`, or of all feasible pairs. The most recently used taggers are kept."""
        with self.lock:
            return self._create_tagger(_CandidateKey.create(candidates) if candidates else None, bias)

    @cached_property
    def backbone(self) -> Backbone:
        """Raises `UserError` for a run on imported embeddings that the backbone is not shown to reproduce."""
        run = self.run
        store = self.model.store
        backbone = self.model.backbone
        is_reproducible = not store.is_imported or run.record.reproducible
        cached_store = None if is_reproducible else find_store(self._cache_directory, store.id)
        if cached_store:
            is_reproducible = is_import_reproducible(CachedDataset(*run.labels, cached_store, self.device), backbone)
        if not (is_reproducible and backbone):
            raise UserError(
                f"{run.directory} was trained on imported '{store.name}' embeddings, and the backbone was "
                "not shown to reproduce them from the image files. Instead of images, pass a .npz file with the "
                "arrays `image` and `pooled`, computed like the imported ones."
            )
        return backbone

    @cached_property
    def _encoder(self) -> PixelEncoder:
        return PixelEncoder(self.backbone, self.device, self._precision or "auto")

    @property
    def batch_size(self) -> int:
        with self.lock:
            size = self._encoder.batch_size
        return min(size, _MAX_CPU_BATCH_SIZE) if self.device.type == "cpu" else size

    def encode_views(self, images: Sequence[Views], inputs: Mapping[str, Input]) -> Features:
        """Return the `inputs` of `images`, each of which has the pixels of `list_views(inputs)`."""
        features: Features = {}
        with self.lock:
            encoder = self._encoder
            if not self._is_precision_verified and encoder.dtype != torch.float32:
                encoder.verify_precision(
                    [self._unpack_image(views[0]) for views in images[:2]], library_transform=False
                )
                self._is_precision_verified = True
            for index, view in enumerate(list_views(inputs)):
                kinds = {name: spec.kind for name, spec in inputs.items() if spec.view == view}
                pixels = torch.from_numpy(np.stack([views[index] for views in images]))
                encoded = encoder(pixels, set(kinds.values()), view)
                features |= {name: encoded[kind].to(self.device) for name, kind in kinds.items()}
        return features

    def _unpack_image(self, pixels: np.ndarray) -> Image.Image:
        """Return the image of any view's pixels."""
        preprocess = self.backbone.preprocess
        if pixels.shape[:2] != preprocess.shape:
            (pixels,) = unpack_images(pixels[None], get_patch_grids(pixels[None])[0].tolist(), preprocess.patch_size)
        return Image.fromarray(pixels)


def list_views(inputs: Mapping[str, Input]) -> list[str]:
    return sorted({spec.view for spec in inputs.values()})
