"""Auditing a data set's labels, and searching its cached images."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from ..analysis.audit import Suspect, audit_columns, rank_suspects
from ..analysis.audit_page import DEFAULT_CARD_COUNT, render_audit_page
from ..analysis.search import BackboneSearch, ImageSearch, RunSearch, SearchResult
from ..artifacts.loading import join_run_features, open_run_store
from ..artifacts.recipe import Recipe
from ..artifacts.run import load_finished_runs
from ..cache.cached_dataset import CachedDataset
from ..cache.labelled import load_readable_rows, load_sheet, select_readable_rows
from ..cache.signatures import find_group_ids
from ..cache.store import Feature
from ..catalogue.lists import LIST_SUFFIXES, write_suspects
from ..data.dataset import Dataset
from ..directories import Folders
from ..errors import NotCachedError, UserError, format_parameter
from ..heads.registry import DEFAULT_HEAD, find_head, list_probe_settings
from ..inference.inputs import ImageSource
from ..runtime.device import select_device
from ..runtime.logging import logger
from ..storage.outputs import OutputFile
from ..training.selection import resolve_cached_settings, select_store
from .arguments import DEFAULT_MIN_SCORE, PathLike, select_column_names, validate_integer


def open_probe_features(
    dataset: Dataset, keys: np.ndarray, backbone: PathLike | None, folders: Folders, device: torch.device
) -> tuple[CachedDataset, set[Feature]]:
    """Return `dataset` joined to the store that `train` would select, and the features that suit a linear probe."""
    head_class = find_head(DEFAULT_HEAD)
    errors = []
    for settings in list_probe_settings():
        recipe = Recipe(backbone=str(backbone) if backbone else None, settings=settings)
        try:
            cached = select_store(head_class, recipe, dataset, keys, folders, device)
        except NotCachedError as error:
            errors.append(error)
        else:
            return cached, head_class.features(resolve_cached_settings(cached, head_class, settings))
    raise errors[0]


def audit(
    data: PathLike,
    backbone: PathLike | None = None,
    *,
    columns: str | Sequence[str] | None = None,
    top: int | None = None,
    min_score: float = DEFAULT_MIN_SCORE,
    out: PathLike | None = None,
    overwrite: bool = False,
    device: str | None = None,
    folders: Folders | None = None,
) -> list[Suspect]:
    """Rank suspected label errors, from out-of-fold predictions on the cached features of the labelled rows.

    Args:
        data: A data set's name or path. Its splits are ignored.
        backbone: The backbone whose cached features to use. By default, it is selected as for `train`.
        columns: The label columns to audit. By default, all.
        top: The maximum number of suspects. By default, all, of which a page shows 100 for each column.
        min_score: The lowest score of a suspect, from 0 to 1. By default, 0.25.
        out: A .csv or .xlsx table with a column `accept` for `apply_labels`, or an .html page of thumbnails.
        overwrite: Replace an `out` that was edited, or written from other inputs.
        device: A torch device such as `cpu` or `cuda:1`. By default, the fastest available.
        folders: The data, cache and runs directories. By default, `Folders()`.

    Returns:
        The document of `czsl audit --json`: each suspect's `image`, `column`, `label`, `suggestion` and `score`, and
        its `row` number and `id` in the table, by descending score.
        The score estimates the probability that the label is wrong. In a multi-label column, `label`
        and `suggestion` are whole cells, with `;` between the values.

    Raises:
        UserError: An argument is invalid, features are not cached, or `out` has other content.
        RunError: `out` cannot be written.
    """
    folders = folders or Folders()
    top = None if top is None else validate_integer("top", top, 1)
    if not 0 <= min_score <= 1:
        raise UserError(f"{format_parameter('min_score')} must be from 0 to 1; got {min_score}.")
    if out and Path(out).suffix.lower() not in (*LIST_SUFFIXES, ".html", ".htm"):
        raise UserError(f"{format_parameter('out')} must end in .csv, .xlsx or .html; got {out}.")
    sheet = load_sheet(str(data), folders, all_columns=False)
    if out:
        sheet.require_other_path(Path(out))
    dataset, keys, sheet_rows = select_readable_rows(sheet.dataset, folders.cache)
    is_labelled = dataset.is_labelled
    if not is_labelled.any():
        raise UserError(f"{dataset.name} has no label to audit.")
    dataset = dataset.select_rows(is_labelled)
    cached, features = open_probe_features(dataset, keys[is_labelled], backbone, folders, select_device(device))
    all_names = [column.name for column in dataset.columns]
    names = select_column_names(columns, all_names)
    sources = [dataset.source, cached.store.id, *(names or all_names)]
    output = OutputFile(Path(out), "an audit", sources, overwrite) if out else None
    if output:
        output.check()
    feature_names = ", ".join(sorted(map(str, features)))
    logger.info(f"Auditing {len(dataset):,} images of {dataset.name} with {cached.store.name} ({feature_names})")
    audits = audit_columns(cached, features, find_group_ids(folders.cache, dataset, cached.keys), names, min_score)
    ranked = rank_suspects(audits, sheet, sheet_rows[is_labelled], top)
    suspects = [suspect for _, suspect in ranked]
    if output and output.path.suffix.lower() in LIST_SUFFIXES:
        write_suspects(output, suspects)
    elif output:
        output.write(render_audit_page(cached, ranked, top or DEFAULT_CARD_COUNT))
    return suspects


def load_search(
    run: PathLike | None,
    data: PathLike,
    *,
    backbone: PathLike | None = None,
    preload: bool = True,
    device: str | None = None,
    trust_code: bool = False,
    folders: Folders | None = None,
) -> ImageSearch:
    """Load the index with which to search a data set's cached images.

    The first call with a run passes all images through its head, and keeps the result in the cache. Later calls add
    only new images.

    Args:
        run: The directory of a finished run. Of several seeds, the first is loaded. With None, no head is used.
        data: The name or path of the data set to search, in all its splits. Its labels are not used.
        backbone: Without a run, the backbone whose cached features to use. By default, it is selected as for `train`.
        preload: Load the text tower and the image tower now, instead of in the first query that needs each.
        device: A torch device such as `cpu` or `cuda:1`. By default, the fastest available.
        trust_code: Execute code in the run that this user has not trusted before.
        folders: The data, cache and runs directories. By default, `Folders()`.

    Returns:
        An `ImageSearch`, whose method `search(query, top)` ranks the images.

    Raises:
        UserError: `run` is not a finished run or contains untrusted code, or features are not cached.
    """
    folders = folders or Folders()
    if run is not None and backbone:
        raise UserError(f"{format_parameter('backbone')} is for a search without a run. A run has its own.")
    finished_run = None if run is None else load_finished_runs(Path(run))[0]
    dataset, keys = load_readable_rows(str(data), folders)
    image_search: ImageSearch
    if finished_run:
        store = open_run_store(finished_run, dataset, folders.cache, trust_code)
        cached = join_run_features(dataset, keys, store, select_device(device))
        image_search = RunSearch(finished_run, cached, trust_code)
    else:
        cached, features = open_probe_features(dataset, keys, backbone, folders, select_device(device))
        image_search = BackboneSearch(cached, min(feature for feature in features if feature.kind == "pooled"))
    if preload:
        image_search.load_towers()
    return image_search


def search(
    run: PathLike | None,
    query: ImageSource,
    data: PathLike,
    *,
    backbone: PathLike | None = None,
    top: int = 10,
    device: str | None = None,
    trust_code: bool = False,
    folders: Folders | None = None,
) -> list[SearchResult]:
    """Rank a data set's cached images for one query. For several, `load_search` is faster.

    Args:
        run: The directory of a finished run. Of several seeds, the first is loaded. With None, no head is used.
        query: A text, or one image in any form that `predict` accepts.
        data: The name or path of the data set to search, in all its splits.
        backbone: Without a run, the backbone whose cached features to use. By default, it is selected as for `train`.
        top: The maximum number of results.
        device: A torch device such as `cpu` or `cuda:1`. By default, the fastest available.
        trust_code: Execute code in the run that this user has not trusted before.
        folders: The data, cache and runs directories. By default, `Folders()`.

    Returns:
        The document of `czsl search --json`: each result's `image`, `score` and `method`, best first.

    Raises:
        UserError: As for `load_search`, or the query is invalid.
    """
    image_search = load_search(
        run, data, backbone=backbone, preload=False, device=device, trust_code=trust_code, folders=folders
    )
    return image_search.search(query, top)
