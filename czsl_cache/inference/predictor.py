"""Labelling new images with a finished run, without its data set or cache."""

import math
import threading
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import replace
from functools import lru_cache
from itertools import batched
from numbers import Integral
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from ..artifacts.records import Calibration
from ..artifacts.run import Run, load_finished_runs
from ..cache.embeddings import read_embeddings, require_finite_rows
from ..data.schema import Vocabulary
from ..errors import UserError, format_items, format_parameter
from ..evaluation.scoring import get_block_size
from ..heads import Features, Head, Input
from ..images.decoding import ImageReadError
from ..runtime.logging import logger, track_progress
from ..tagging.novelty import pool_features
from ..tagging.precision import UNREACHABLE
from ..tagging.selection import TagSelector
from .candidates import Candidates, Pairs, read_candidates
from .inputs import Images, decode_sources, is_embeddings_file, list_sources
from .new_words import POOLED_KEY
from .predictions import ImagePrediction, ResultBuilder
from .session import InferenceSession, list_views

_Batches = Iterator[tuple[list[tuple[str, str | None]], Features]]
"""Each image's name and its error if it is unreadable, with the features of the readable images."""
_reload_lock = threading.Lock()


class UnreadableImagesError(UserError):
    """Some images could not be read. All the others were predicted."""

    results: list[ImagePrediction]
    """Set by `Predictor.predict`: the result of every image."""


class _RunReference(NamedTuple):
    """The pickled form of a `Predictor`."""

    directory: Path
    device: torch.device
    cache_directory: Path
    trust_code: bool
    model_digest: str


@lru_cache(maxsize=2)
def _reload_session(reference: _RunReference) -> InferenceSession:
    """Cached, because a process pool unpickles the predictor for each task."""
    run = load_finished_runs(reference.directory)[0]
    session = InferenceSession(run, reference.device, reference.cache_directory, reference.trust_code)
    if session.compute_digest() != reference.model_digest:
        raise UserError(f"The run in {reference.directory} changed after the predictor was loaded. Load it again.")
    return session


class Predictor:
    """A run's head on its backbone. A run that was refitted uses the refitted weights.

    Threads may share an instance. A pickle has only the run's path, from which each process loads it on first use.
    """

    def __init__(self, run: Run, device: torch.device, cache_directory: Path, trust_code: bool = False) -> None:
        session = InferenceSession(run, device, cache_directory, trust_code)
        digest = session.compute_digest()
        self._reference = _RunReference(run.directory.resolve(), device, cache_directory.resolve(), trust_code, digest)
        self._loaded_session: InferenceSession | None = session

    def __getstate__(self) -> dict[str, object]:
        return {"_reference": self._reference, "_loaded_session": None}

    @property
    def _session(self) -> InferenceSession:
        """Not loaded while unpickling, where an exception would make a process pool hang."""
        if self._loaded_session is None:
            with _reload_lock:
                self._loaded_session = _reload_session(self._reference)
        return self._loaded_session

    @property
    def head(self) -> Head:
        """The trained head, in evaluation mode. `encode_images` gives its inputs."""
        return self._session.head

    @property
    def vocabulary(self) -> Vocabulary:
        return self._session.head.vocabulary

    @property
    def calibration(self) -> Calibration:
        return self._session.run.record.calibration

    @property
    def column_names(self) -> list[str]:
        """The keys of each result's `columns`: the object column, then the attribute columns."""
        return [column.name for column in self._session.tag_model.columns]

    def predict(
        self,
        images: Images,
        top: int = 3,
        pairs: Pairs | None = None,
        min_probability: float = 0.0,
        bias: float | None = None,
        skip_unreadable: bool = False,
        *,
        target_precision: float | None = None,
        tag_novel: bool = False,
    ) -> list[ImagePrediction]:
        """Predict the tags of each label column, and the most probable pairs, attributes and objects of each image.

        Args:
            images: One or several of: image files, directories (searched at any depth), encoded bytes, binary files,
                PIL images, and RGB arrays [height, width, channels]. Or .npz files of embeddings.
            top: The maximum length of `predictions`, `attrs` and `objs` in a result.
            pairs: The candidates, as a file or as (attr, obj) names, which may have words that training never saw.
                By default, every attribute with every object.
            min_probability: Less probable pairs and tags are omitted, so `predictions` may be empty.
            bias: Added to the log-scores of unseen pairs. By default, the value fitted on val.
            skip_unreadable: Give an unreadable image an `error` instead of raising.
            target_precision: Keep only the tags, and the top pair, that are correct with at least this frequency,
                such as 0.9, by thresholds fitted on val. It excludes `pairs` and `bias`.
            tag_novel: Also tag the images that are unlike the training set. They are flagged as `novel` either way.

        Returns:
            One result for each image, in order. An image that is not a path is named `<image INDEX>`.

        Raises:
            UserError: An argument is invalid, the run needs embeddings instead of images, or an image is unreadable.
                In the last case, the exception's `results` has every image's result.
        """
        results: list[ImagePrediction] = []
        iterator = self.iterate_predictions(
            images,
            top,
            pairs,
            min_probability,
            bias,
            skip_unreadable,
            target_precision=target_precision,
            tag_novel=tag_novel,
            show_progress=threading.current_thread() is threading.main_thread(),
        )
        try:
            results.extend(iterator)
        except UnreadableImagesError as error:
            error.results = results
            raise
        return results

    def iterate_predictions(
        self,
        images: Images,
        top: int = 3,
        pairs: Pairs | None = None,
        min_probability: float = 0.0,
        bias: float | None = None,
        skip_unreadable: bool = False,
        *,
        target_precision: float | None = None,
        tag_novel: bool = False,
        show_progress: bool = False,
    ) -> Generator[ImagePrediction]:
        """Yield the results of `predict` in order, holding only a few batches in memory.

        The arguments are those of `predict`, and `show_progress` reports progress on standard error. An iterator of
        images is consumed lazily. An unreadable image's result has an `error`; unless `skip_unreadable` is set,
        `UserError` is raised after the last result.
        """
        if not isinstance(top, Integral) or top < 1 or not math.isfinite(bias or 0):
            raise UserError(f"{format_parameter('top')} must be 1 or more, and {format_parameter('bias')} finite.")
        if not 0 <= min_probability <= 1:
            raise UserError(f"{format_parameter('min_probability')} must be from 0 to 1; got {min_probability}.")
        for name, value in {"pairs": pairs, "bias": bias}.items():
            if target_precision is not None and value is not None:
                raise UserError(
                    f"{format_parameter('target_precision')} cannot be combined with {format_parameter(name)}: its "
                    "thresholds were fitted on val for all pairs and the run's own bias, and do not hold for others. "
                    f"Use {format_parameter('min_probability')} instead."
                )
        session = self._session
        vocabulary = self.vocabulary
        if pairs is not None and not vocabulary.has_pairs:
            raise UserError(
                f"{format_parameter('pairs')} needs a run with pairs, and {session.run.directory} has none."
            )
        sources = list_sources(images)
        has_text = session.head.context.text_encoder is not None
        listed = None if pairs is None else read_candidates(pairs, vocabulary, has_text)
        candidates = listed or Candidates(vocabulary.attrs, vocabulary.objs, vocabulary.candidates())
        selector = self._create_selector(target_precision)
        inputs = session.inputs
        tagger = session.get_tagger(listed, bias)
        if candidates.has_new_words:
            inputs = inputs | {POOLED_KEY: Input("pooled", list_views(inputs)[0])}
            thresholds = [
                np.pad(values, (0, len(column.values) - len(values)), constant_values=UNREACHABLE)
                for values, column in zip(selector.thresholds, tagger.columns, strict=True)
            ]
            selector = replace(selector, columns=tagger.columns, thresholds=thresholds)
        has_target = target_precision is not None
        builder = ResultBuilder(candidates, tagger.seen, selector, top, min_probability, has_target, tag_novel)
        batches, total = self._load_batches(sources, inputs, get_block_size(len(candidates.pairs)))

        def generate_results() -> Generator[ImagePrediction]:
            errors: list[str] = []
            is_tracked = show_progress and total != 1
            with track_progress("Predicting", total) if is_tracked else nullcontext(lambda count: None) as advance:
                for entries, features in batches:
                    results = [builder.create_empty_result(name) for name, _ in entries]
                    for result, (name, error) in zip(results, entries, strict=True):
                        if error is not None:
                            result["error"] = error
                            errors.append(f"{name}: {error}")
                    if features:
                        with session.lock:
                            scores = tagger(features)
                        builder.fill_results([result for result in results if "error" not in result], scores)
                    advance(len(results))
                    yield from results
            if errors and not skip_unreadable:
                option = format_parameter("skip_unreadable", True)
                raise UnreadableImagesError(
                    f"These images cannot be read. Remove them, or pass {option}:{format_items(errors, None)}"
                )

        return generate_results()

    def encode_images(self, images: Images) -> Features:
        """Compute the features that `head` reads.

        Args:
            images: As for `predict`.

        Returns:
            For each name of the head's `inputs`, a float16 tensor [images, …] on its device.

        Raises:
            UserError: An image is unreadable, or there is none.
        """
        batches = list(self._iterate_features(images))
        return {name: torch.cat([features[name] for features in batches]) for name in batches[0]}

    def embed_images(self, images: Images) -> torch.Tensor:
        """Return the pooled features [images, dim] of the `images` that `predict` accepts, as `pool_features` does."""
        return torch.cat([pool_features(self.head, features) for features in self._iterate_features(images)])

    def _iterate_features(self, images: Images) -> Iterator[Features]:
        """Yield the head's inputs in batches. Raise `UserError` if an image is unreadable or there is none."""
        batch_count = 0
        for entries, features in self._load_batches(list_sources(images), self._session.inputs, 512)[0]:
            if errors := [f"{name}: {error}" for name, error in entries if error is not None]:
                raise UserError(f"These images cannot be read:{format_items(errors)}")
            batch_count += 1
            yield features
        if not batch_count:
            raise UserError(f"{format_parameter('images')} is empty.")

    def _create_selector(self, target_precision: float | None) -> TagSelector:
        selector = TagSelector.from_model(self._session.tag_model, target_precision)
        if names := self._session.tag_model.list_uncalibrated_names():
            logger.warning(f"These columns had no labels, so their probabilities are uncalibrated: {', '.join(names)}.")
        option = "target_precision"
        minima = zip(selector.columns, selector.min_probabilities, strict=True)
        if names := [column.name for column, minimum in minima if minimum > 1]:
            logger.warning(
                f"No threshold reaches {format_parameter(option, target_precision)} on val for these columns, "
                f"so they get no tags: {', '.join(names)}. Lower it, or train with more labelled images."
            )
        return selector

    def _load_batches(
        self, sources: Iterable[Any], inputs: Mapping[str, Input], max_batch_size: int
    ) -> tuple[_Batches, int | None]:
        """Return the batches of `sources`, and the number of images if it is known."""
        session = self._session
        total = len(sources) if isinstance(sources, list) else None
        if total and any(map(is_embeddings_file, sources)):
            if not all(map(is_embeddings_file, sources)):
                raise UserError("Pass either images or .npz files of embeddings, not both.")
            if any((spec.view, spec.kind) != ("crop", "pooled") for spec in inputs.values()):
                raise UserError(f"{session.run.directory} reads more than the pooled vector, so it needs image files.")
            return self._read_embeddings(sources, inputs, max_batch_size), None
        batch_size = min(session.batch_size, max_batch_size)
        return self._encode_sources(sources, inputs, batch_size), total

    def _read_embeddings(self, paths: Iterable[str], inputs: Mapping[str, Input], batch_size: int) -> _Batches:
        for path in map(Path, paths):
            names, pooled = read_embeddings(path, self._session.model.store.spec.shapes["pooled"][0])
            require_finite_rows(path, names, pooled)
            for start in range(0, len(names), batch_size):
                features = torch.from_numpy(pooled[start : start + batch_size]).to(self._session.device)
                yield [(name, None) for name in names[start : start + batch_size]], dict.fromkeys(inputs, features)

    def _encode_sources(self, sources: Iterable[Any], inputs: Mapping[str, Input], batch_size: int) -> _Batches:
        session = self._session
        for batch in batched(decode_sources(sources, session.backbone.preprocess, list_views(inputs)), batch_size):
            entries = [(name, str(views) if isinstance(views, ImageReadError) else None) for name, views in batch]
            readable = [views for _, views in batch if not isinstance(views, ImageReadError)]
            yield entries, session.encode_views(readable, inputs) if readable else {}
