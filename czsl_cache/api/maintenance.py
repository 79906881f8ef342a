"""Listing, verifying and removing cached features. Importing this module does not import torch."""

from collections.abc import Callable
from typing import TypedDict

from ..cache import maintenance
from ..cache.maintenance import CacheSummary, DeletionPlan, Verification
from ..directories import Folders
from ..errors import RunError, UserError, format_parameter
from ..storage.atomic import format_size
from .arguments import PathLike


class DeletionResult(TypedDict):
    removed_bytes: int


def list_cache(*, folders: Folders | None = None) -> CacheSummary:
    """List each backbone's features, and the extracted data sets.

    Args:
        folders: The data, cache and runs directories. By default, `Folders()`.

    Returns:
        The document of `czsl cache list --json`: the `backbones` with their `features`, and the data `sets`.

    Raises:
        UserError: A store's description or a manifest is damaged. `verify_cache` finds such files.
    """
    return maintenance.describe_cache((folders or Folders()).cache)


def verify_cache(*, repair: bool = False, folders: Folders | None = None) -> Verification:
    """Check every file of the cache against its digest.

    Args:
        repair: Delete damaged files, so that `extract` recreates them.
        folders: The data, cache and runs directories. By default, `Folders()`.

    Returns:
        The document of `czsl cache verify --json`: the number of `files`, and the paths of the `damaged` ones.

    Raises:
        UserError: A file is in the format of a later release.
    """
    return maintenance.verify_cache((folders or Folders()).cache, repair)


def remove_cache(
    backbone: str | None = None,
    *,
    data: PathLike | None = None,
    feature: str | None = None,
    confirm: Callable[[str], bool] | None = None,
    folders: Folders | None = None,
) -> DeletionResult:
    """Delete the features of a backbone, of a data set, or of their intersection.

    Args:
        backbone: A backbone's name or identity, as `list_cache` gives them.
        data: Only the rows of this data set's images that no other extracted data set has.
        feature: Only this `VIEW/KIND`.
        confirm: Receives a question that states the size. Nothing is deleted unless it returns True.
        folders: The data, cache and runs directories. By default, `Folders()`.

    Returns:
        The document of `czsl cache remove --json`: `removed_bytes`.

    Raises:
        UserError: Neither `backbone` nor `data` is given, or the cache has no such features.
        RunError: `confirm` returned False.
    """
    from ..cache.labelled import load_cached_dataset  # Listing the cache does not need the readers.

    if not (backbone or data):
        raise UserError(f"Name a backbone or {format_parameter('data')}. `czsl cache list` shows them.")
    folders = folders or Folders()
    dataset = load_cached_dataset(data, folders) if data else None
    plan = DeletionPlan(folders.cache, backbone, feature, dataset)
    store_names = ", ".join(store.name for store in plan.stores)
    if confirm and not confirm(f"Delete {format_size(plan.byte_count)} of features from {store_names}?"):
        raise RunError("Nothing was removed.")
    plan.delete_features()
    return {"removed_bytes": plan.byte_count}
