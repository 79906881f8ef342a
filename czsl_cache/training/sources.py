"""Where a head's features come from, and a head joined to its source."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from ..cache.cached_dataset import CachedDataset
from ..cache.store import Feature
from ..errors import UserError
from ..evaluation.scoring import create_feature_loader
from ..heads import Batch, Features, Head
from ..runtime.transfers import copy_to_device

TOTAL_LOSS = "loss"


class FeatureSource(nn.Module):
    """Provides a head's features in two stages: `load_inputs` on the host, then the differentiable `forward`.

    A source's submodules are trained with the head at `learning_rate`, and always stay in evaluation mode.
    """

    learning_rate = 0.0
    capturable = True
    """Whether a CUDA graph can replay `forward`."""

    def __init__(self, cached: CachedDataset) -> None:
        super().__init__()
        self.cached = cached

    def load_inputs(self, rows: np.ndarray, view_seeds: np.ndarray | None = None) -> Features:
        """Return the inputs of `rows` on the device. In training, each row has a random seed that selects its view."""
        raise NotImplementedError

    def forward(self, inputs: Features) -> Features:
        return inputs

    @torch.no_grad()
    def load_features(self, rows: np.ndarray) -> Features:
        """Return the features of `rows` for evaluation."""
        return self.forward(self.load_inputs(rows))

    def save(self, run_directory: Path) -> CachedDataset:
        """Store any trained parameters, and return cached features of val and test for the head alone."""
        return self.cached


class CacheSource(FeatureSource):
    """Reads stored features."""

    def __init__(self, cached: CachedDataset, head: Head) -> None:
        super().__init__(cached)
        self._load_default_views = create_feature_loader(cached, head)
        self._tables = {
            name: [cached.get_table(Feature(view, spec.kind)) for view in spec.train_views or (spec.view,)]
            for name, spec in head.inputs(head.settings).items()
        }

    def load_inputs(self, rows: np.ndarray, view_seeds: np.ndarray | None = None) -> Features:
        if view_seeds is None:
            return self._load_default_views(rows)
        features = {}
        for name, tables in self._tables.items():
            if len(tables) == 1:
                features[name] = tables[0].take(rows)
                continue
            views = view_seeds % len(tables)
            by_view = torch.cat([table.take(rows[views == index]) for index, table in enumerate(tables)])
            inverse = torch.from_numpy(np.argsort(np.argsort(views, kind="stable")))
            features[name] = by_view.index_select(0, copy_to_device(inverse, self.cached.device))
        return features


class Model:
    """A head with its feature source: everything that is trained."""

    def __init__(self, head: Head, source: FeatureSource) -> None:
        self.head = head
        self.source = source
        children = dict(source.named_children())
        self.module = nn.ModuleDict({"head": head} | children) if children else head
        """Its parameter names are those of checkpoints."""

    def iterate_parameters(self) -> Iterator[tuple[str, nn.Parameter, float]]:
        """Yield each parameter with its name in `module` and its learning rate."""
        rates = {parameter: self.head.learning_rate(name) for name, parameter in self.head.named_parameters()}
        for name, parameter in self.module.named_parameters():
            yield name, parameter, rates.get(parameter, self.source.learning_rate)

    def compute_losses(self, batch: Batch) -> dict[str, Tensor]:
        """Return the loss under `loss`, and any terms of which it is the sum under `loss/NAME`."""
        result = self.head.loss(batch._replace(features=self.source(batch.features)))
        if isinstance(result, Tensor):
            return {TOTAL_LOSS: result}
        is_valid = isinstance(result, Mapping) and all(isinstance(x, Tensor) and x.ndim == 0 for x in result.values())
        if not (is_valid and result):
            raise UserError(
                f"`loss` of {type(self.head).__name__} must return a scalar tensor, or a dictionary of them by name."
            )
        terms = {f"{TOTAL_LOSS}/{name}": term for name, term in result.items()}
        return {TOTAL_LOSS: torch.stack([term.float() for term in terms.values()]).sum()} | terms
