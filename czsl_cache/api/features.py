"""Filling and reading the cache."""

from collections.abc import Sequence
from itertools import product
from pathlib import Path

import numpy as np

from ..backbones.registry import canonicalize_name, load_backbone
from ..cache import importing
from ..cache.cached_dataset import CachedDataset, format_extraction_hint, list_dataset_stores
from ..cache.importing import ImportResult
from ..cache.labelled import load_cached_dataset, load_labelled_keys
from ..cache.store import Feature
from ..data.dataset import SPLITS, UNSPLIT
from ..data.loading import load_dataset
from ..directories import Folders
from ..errors import NotCachedError
from ..extraction.pipeline import ExtractionResult, extract_features
from ..extraction.planner import Rank
from ..runtime.device import select_device
from ..training.requirements import get_default_backbones, get_required_features
from .arguments import PRECISIONS, PathLike, convert_names, validate_choice


def extract(
    data: PathLike,
    backbone: PathLike | Sequence[PathLike] = (),
    *,
    needs: PathLike | Sequence[PathLike] = (),
    skip_unreadable: bool = False,
    precision: str = "auto",
    device: str | None = None,
    folders: Folders | None = None,
) -> list[ExtractionResult]:
    """Encode the images whose features are missing from the cache.

    Args:
        data: A benchmark's name, `shapes`, a data set's directory, a dataset.toml or a labels CSV.
        backbone: One or several backbones. By default, the default backbone of each of `needs`.
        needs: Heads, recipe files or `VIEW/KIND` features to extract for. By default, every head's default recipe.
        skip_unreadable: Record and omit unreadable images instead of raising.
        precision: `auto`, `float32`, `bfloat16` or `float16`, for the backbone's matrix products.
        device: A torch device such as `cpu` or `cuda:1`. By default, the fastest available.
        folders: The data, cache and runs directories. By default, `Folders()`.

    Returns:
        The document of `czsl extract --json`: for each backbone, the counts of `images` and of `encoded` images.

    Raises:
        UserError: An argument or the data set is invalid, or an image is unreadable.
        RunError: The cache cannot be written.
    """
    folders = folders or Folders()
    precision = validate_choice("precision", precision, PRECISIONS)
    dataset = load_dataset(data, folders.data)
    torch_device = select_device(device)
    requirements = convert_names(needs)
    names = convert_names(backbone) or get_default_backbones(requirements)
    backbones = [load_backbone(name) for name in dict.fromkeys(names)]
    requests = list(zip(backbones, get_required_features(backbones, requirements), strict=True))
    return extract_features(
        dataset, requests, folders.cache, torch_device, precision, skip_unreadable, rank=Rank.read_environment()
    )


def read_features(
    data: PathLike, backbone: PathLike, kind: str = "pooled", view: str | None = None, *, folders: Folders | None = None
) -> dict[str, np.ndarray]:
    """Read a data set's cached features with their labels.

    Args:
        data: A benchmark's name, `shapes`, a data set's directory, a dataset.toml or a labels CSV.
        backbone: The backbone that the features were extracted with.
        kind: The feature's kind, as `czsl cache list` shows it after the slash.
        view: The feature's view, as `czsl cache list` shows it before the slash. By default, `crop`, or
            `aspect` if only that is cached.
        folders: The data, cache and runs directories. By default, `Folders()`.

    Returns:
        The arrays `features` (float16), `image`, `attr`, `obj` and `set` (the split), with a row for each image.

    Raises:
        UserError: The data set is invalid, or the feature is not cached for every image.
    """
    folders = folders or Folders()
    name = canonicalize_name(str(backbone))
    features = [Feature(view, kind)] if view else [Feature("crop", kind), Feature("aspect", kind)]
    dataset, keys = load_labelled_keys(str(data), folders)
    has_split = dataset.split != UNSPLIT
    dataset = dataset.select_rows(has_split)
    keys = keys[has_split]
    stores = [store for store in list_dataset_stores(folders.cache, dataset) if store.has_name(name)]
    for feature, store in product(features, stores):
        table = CachedDataset(dataset, keys, store, select_device("cpu")).get_table(feature)
        if not table.is_missing.any():
            attr, obj = dataset.encoding.decode(dataset.pair)
            return {
                "features": table.take(np.arange(len(dataset))).numpy(),
                "image": dataset.images.astype(str),
                "attr": np.where(dataset.pair < 0, "", np.array(dataset.attrs)[attr]),
                "obj": np.where(dataset.pair < 0, "", np.array(dataset.objs)[obj]),
                "set": np.array(SPLITS)[dataset.split],
            }
    hint = format_extraction_hint(dataset, str(backbone), features[:1], folders.cache)
    raise NotCachedError(f"Not every image of {dataset.name} has {features[0]} from {name}. {hint}")


def import_embeddings(file: PathLike, data: PathLike, backbone: str, *, folders: Folders | None = None) -> ImportResult:
    """Store embeddings that another program computed.

    Args:
        file: A .npz file with the arrays `image` (the table's ids, or the files' paths) and `pooled` [N, D].
        data: A data set's name or path. No image files are needed.
        backbone: The model that computed the embeddings.
        folders: The data, cache and runs directories. By default, `Folders()`.

    Returns:
        The document of `czsl cache import --json`: the `backbone`, its store's `folder`, and the number of `images`.

    Raises:
        UserError: The file is invalid, lacks an image, or has embeddings of another size than the backbone's.
        RunError: The cache cannot be written.
    """
    folders = folders or Folders()
    dataset = load_cached_dataset(data, folders, is_importing=True)
    return importing.import_embeddings(Path(file), dataset, backbone, folders.cache)
