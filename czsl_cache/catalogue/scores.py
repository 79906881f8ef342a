"""A run's probabilities for the rows of a table, from the cached features."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from ..analysis.row_memo import compute_in_blocks, load_run_rows
from ..analysis.search_index import MIN_PROBABILITY
from ..artifacts.loading import join_run_features, load_cached_model, open_run_store
from ..artifacts.run import Run
from ..cache.cached_dataset import CachedDataset
from ..cache.labelled import read_cached_source, select_readable_rows
from ..cache.memo import Tensors
from ..data.columns import Column
from ..data.readers.table import get_title_key
from ..data.schema import OBJ_COLUMN
from ..data.sheet import Sheet
from ..data.sources import find_source
from ..directories import Folders
from ..errors import UserError
from ..evaluation.scoring import PairScorer, create_feature_loader, get_block_size
from ..runtime.device import retain_freed_memory
from ..runtime.logging import logger
from ..tagging.metrics import list_true_indices
from ..tagging.model import TagModel
from ..tagging.selection import TagSelector
from ..tagging.tagger import Tagger
from ..text import normalize_label


@dataclass(frozen=True)
class ColumnScores:
    """What a run predicts for one label column of a table. Each array has an entry for each scored row."""

    index: int
    """Among the data set's columns."""
    model_index: int
    labels: Column
    probabilities: np.ndarray
    """[rows, the run's values]."""


@dataclass(frozen=True)
class SheetScores:
    sheet: Sheet
    cached: CachedDataset
    """The scored rows: those whose image was not skipped at extraction."""
    rows: np.ndarray
    """Their indices in the sheet's data set."""
    model: TagModel
    columns: list[ColumnScores]
    is_novel: np.ndarray

    def select_tags(self, column: ColumnScores, probabilities: np.ndarray) -> np.ndarray:
        """Return the mask of the tags that `probabilities` of the column's values give, without a target precision."""
        return TagSelector.from_model(self.model).select_column_tags(column.model_index, probabilities)

    def format_tags(self, column: ColumnScores, tags: np.ndarray) -> list[str]:
        """Return each row of the mask `tags` as a cell, in the table's own spellings and with its separator."""
        values = column.labels.respell_values(self.model.columns[column.model_index].values)
        separator = self.sheet.get_separators(column.index)[0]
        return [separator.join(values[index] for index in indices) for indices in list_true_indices(tags)]


def load_sheet_for_run(data: str | Path, model: TagModel, folders: Folders) -> Sheet:
    """Return the table of `data`. A directory that names no column gets the run's."""
    source = find_source(data, folders.data)
    if source.preset == "layout":
        raise UserError(f"{source.name} is in the benchmarks' layout, so it has no table with blank cells.")
    description = source.description
    if not (source.preset or description.table or description.pattern or description.values):
        values = {column.name: column.values for column in model.columns}
        source = replace(source, description=description.with_values(values=values))
    return Sheet(source, *read_cached_source(source, folders.cache, all_columns=True))


def _match_columns(sheet: Sheet, model: TagModel) -> dict[int, int]:
    """Return the run's column for each writable column of the table: by name, or the objects by their values."""
    model_indices = {get_title_key(column.name): index for index, column in enumerate(model.columns)}
    keys = [get_title_key(column.name) for column in sheet.dataset.columns]
    matches = {index: model_indices[key] for index, key in enumerate(keys) if key in model_indices}
    objs = set(map(normalize_label, sheet.dataset.objs))
    shared_objs = objs.intersection(map(normalize_label, model.columns[OBJ_COLUMN].values))
    if 2 * len(shared_objs) > len(objs) and OBJ_COLUMN not in (*matches, *matches.values()):
        matches[OBJ_COLUMN] = OBJ_COLUMN
    if not matches:
        names = ", ".join(column.name for column in model.columns)
        raise UserError(f"{sheet.dataset.name} has none of the run's label columns: {names}. Give them the same names.")

    for index, column in enumerate(sheet.dataset.columns):
        if index not in matches:
            logger.warning(f"The column '{column.name}' is left as it is: the run does not tag it.")
        elif not sheet.is_writable(index):
            logger.info(
                f"The column '{column.name}' is left as it is: a row's option describes a variant, not a photo."
            )
            del matches[index]
    return dict(sorted(matches.items()))


def _compute_rows(run: Run, model: TagModel, cached: CachedDataset, trust_code: bool, rows: np.ndarray) -> Tensors:
    final_model = load_cached_model(run, cached, trust_code)
    head = final_model.head
    cached.require_features(head.features(head.settings), rows)
    final_model.load_pair_features()
    tagger = Tagger(PairScorer(head, head.vocabulary.candidates()), model, final_model.mask)
    load_features = create_feature_loader(cached, head)
    retain_freed_memory()

    def compute_block(block: np.ndarray) -> Tensors:
        scores = tagger(load_features(block))
        # In float16, a logarithm keeps the digits of a probability near 1.
        log_probabilities = torch.cat(scores.columns, 1).clamp(min=MIN_PROBABILITY).log()
        return {"log_probabilities": log_probabilities, "is_novel": scores.novelty > 1}

    return compute_in_blocks(compute_block, rows, get_block_size(head.vocabulary.size))


def score_sheet(
    run: Run, model: TagModel, sheet: Sheet, cache_directory: Path, device: torch.device, trust_code: bool
) -> SheetScores:
    """Return the run's probabilities for all readable rows. They are kept in the cache for the next command."""
    matches = _match_columns(sheet, model)
    dataset, keys, rows = select_readable_rows(sheet.dataset, cache_directory)
    store = open_run_store(run, dataset, cache_directory, trust_code)
    cached = join_run_features(dataset, keys, store, device)
    tensors = load_run_rows(run, cached, "tags-", partial(_compute_rows, run, model, cached, trust_code))

    parts = tensors["log_probabilities"].split([len(column.values) for column in model.columns], 1)
    columns = [
        ColumnScores(index, model_index, dataset.columns[index], parts[model_index].float().exp_().numpy())
        for index, model_index in matches.items()
    ]
    return SheetScores(sheet, cached, rows, model, columns, tensors["is_novel"].numpy() > 0)
