"""Expressing another data set in a run's columns and values, without the images that the run was fitted on."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, TypedDict

import numpy as np

from ..cache.signatures import load_signatures
from ..data.columns import Column
from ..data.dataset import TEST, TRAIN, Dataset
from ..data.readers.table import normalize_title
from ..data.schema import ATTR_COLUMN, UNKNOWN, ColumnSchema
from ..errors import UserError, format_count
from ..images.signatures import cluster_signatures
from ..runtime.logging import logger
from ..text import normalize_label


class NewDataReport(TypedDict):
    """What was scored of a data set other than the run's own."""

    name: str
    images: int
    """The number of scored images."""
    trained_images: int
    """The number of omitted images, which are in the run's train or val split or are near-duplicates of such."""
    trained_group_images: int
    """The number of scored images whose group is in the run's train split."""
    unknown_words: dict[str, dict[str, int]]
    """By column and value, the number of images with a value that the run lacks."""
    unknown_word_images: int
    missing_columns: list[str]
    """The run's columns that the data set lacks."""
    unknown_columns: list[str]
    """The data set's columns that the run lacks."""


class AlignedData(NamedTuple):
    dataset: Dataset
    """All rows are in test, and have pairs of the run's words. A pair with another word is UNKNOWN."""
    keys: np.ndarray
    columns: list[Column]
    """One for each column of the run. Its values are the run's, followed by those that the run lacks."""
    report: NewDataReport


def align_dataset(
    new: Dataset, new_keys: np.ndarray, trained: Dataset, trained_keys: np.ndarray, cache_directory: Path
) -> AlignedData:
    """Return the rows of `new` that are not in the train or val split of `trained`, in the terms of `trained`."""
    is_fitted = _find_fitted_images(new, new_keys, trained, trained_keys, cache_directory)
    if is_fitted.all():
        raise UserError(f"All {len(new):,} images of {new.name} are in the run's train or val split. Label new images.")
    is_chosen = new.chosen_mask & ~is_fitted
    if chosen_count := int(is_chosen.sum()):
        logger.info(f"Leaving out {format_count(chosen_count, 'image')} that `data next` chose: no random sample.")
    new = new.select_rows(~is_fitted & ~is_chosen)
    new_keys = new_keys[~is_fitted & ~is_chosen]
    sources = _match_columns(new, trained)

    columns = []
    unknown_words = {}
    has_unknown_word = np.zeros(len(new), bool)
    has_known_word = False
    for schema, source in zip(trained.vocabulary.columns, sources, strict=True):
        source = source or Column.from_cells("", [()] * len(new))
        unknown_counts = _count_unknown_values(source, schema)
        if unknown_counts:
            unknown_words[schema.name] = unknown_counts
        column = source.map_to_schema(replace(schema, values=[*schema.values, *unknown_counts]))
        columns.append(column)
        has_unknown_word |= (column.targets >= len(schema.values)).any(axis=1)
        has_known_word |= bool(column.count_values()[: len(schema.values)].any())
    if not has_known_word:
        example = f", such as '{new.objs[0]}'," if new.objs else ""
        raise UserError(f"No label of {new.name}{example} is among the run's, such as '{trained.objs[0]}'.")

    report = NewDataReport(
        name=new.name,
        images=len(new),
        trained_images=int(is_fitted.sum()),
        trained_group_images=_count_trained_group_images(new, trained),
        unknown_words=unknown_words,
        unknown_word_images=int(has_unknown_word.sum()),
        missing_columns=[column.name for column, source in zip(columns, sources, strict=True) if source is None],
        unknown_columns=[column.name for column in new.columns if not any(column is source for source in sources)],
    )
    vocabulary = trained.vocabulary
    pair_columns = tuple(_restrict_values(columns[i], vocabulary.columns[i].values) for i in vocabulary.pair_columns)
    aligned = replace(new, columns=pair_columns, has_pairs=trained.has_pairs).with_split(np.full_like(new.split, TEST))
    return AlignedData(aligned, new_keys, columns, report)


def _count_unknown_values(column: Column, schema: ColumnSchema) -> dict[str, int]:
    """Return the number of rows with each value of `column` that `schema` lacks."""
    known_values = set(map(normalize_label, schema.values))
    counts = zip(column.values, column.count_values().tolist(), strict=True)
    return {value: count for value, count in counts if count and normalize_label(value) not in known_values}


def _restrict_values(column: Column, values: list[str]) -> Column:
    """Return the cells that have exactly one value, which is among the leading `values`. The others are blank."""
    targets = column.single_targets
    return Column.from_indices(column.name, values, np.where(targets < len(values), targets, UNKNOWN))


def _match_columns(new: Dataset, trained: Dataset) -> list[Column | None]:
    """Return the column of `new` for each of `trained`.

    The object columns match, and attribute columns match by name. So do two first attribute columns that match no
    other, if either is the only attribute column of its data set.
    """
    new_columns = {normalize_title(column.name): column for column in new.columns[1:]}
    matches = [new_columns.get(normalize_title(column.name)) for column in trained.columns[1:]]
    if matches and new_columns and not any(matches) and 2 in (len(new.columns), len(trained.columns)):
        matches[0] = new.columns[ATTR_COLUMN]
    # The only column of a run may be any column of a table that has more.
    named_obj = None if matches else new_columns.get(normalize_title(trained.obj_column.name))
    return [named_obj or new.obj_column, *matches]


def _find_fitted_images(
    new: Dataset, new_keys: np.ndarray, trained: Dataset, trained_keys: np.ndarray, cache_directory: Path
) -> np.ndarray:
    """Return a mask of the rows of `new` that are copies or near-duplicates of a train or val image of `trained`."""
    if not trained.is_labelled.any():
        return np.zeros(len(new), bool)
    fitted = trained.select_rows(trained.split != TEST)
    fitted_keys = trained_keys[trained.split != TEST]
    is_fitted = np.isin(new_keys, fitted_keys)
    # The run's own test images count as they do in its metrics.
    rows = np.flatnonzero(~np.isin(new_keys, trained_keys))
    if len(rows):
        new_signatures = load_signatures(cache_directory, new.select_rows(rows), new_keys[rows])
        signatures = np.concatenate([new_signatures, load_signatures(cache_directory, fitted, fitted_keys)])
        has_signature = ~np.isnan(signatures[:, 0])
        clusters = -1 - np.arange(len(signatures))
        clusters[has_signature] = cluster_signatures(signatures[has_signature])
        is_fitted[rows] = np.isin(clusters[: len(rows)], clusters[len(rows) :])
    return is_fitted


def _count_trained_group_images(new: Dataset, trained: Dataset) -> int:
    if new.groups is None or trained.groups is None:
        return 0
    groups = set(trained.groups[trained.split == TRAIN]) - {""}
    return sum(group in groups for group in new.groups)
