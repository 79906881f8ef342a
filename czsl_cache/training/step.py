"""One optimisation step: eager on a CPU, and replayed from a captured graph on CUDA."""

import torch
from torch import Tensor

from ..heads import Batch
from .optimizer import Adam
from .sources import Model

_WARMUP_STEPS = 3


class TrainStep:
    """Takes steps on batches of one shape, and sums their losses on the device."""

    def __init__(self, model: Model, capture: bool = True) -> None:
        device = model.head.context.device
        self.model, self.optimizer, self.step_count = model, Adam(model), 0
        self.loss_sum = torch.zeros((), device=device)
        self._capture = capture and model.head.capturable and model.source.capturable and device.type == "cuda"
        self._graph: tuple[torch.cuda.CUDAGraph, Batch] | None = None

    def __call__(self, batch: Batch) -> None:
        self.step_count += 1
        if not self._capture:
            self._run_step(batch)
        elif self.step_count <= _WARMUP_STEPS:  # Capture needs its kernels to have run on a side stream.
            stream = torch.cuda.Stream()
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                self._run_step(batch)
            torch.cuda.current_stream().wait_stream(stream)
        else:
            if self._graph is None:
                self._graph = torch.cuda.CUDAGraph(), batch
                with torch.cuda.graph(self._graph[0]):
                    self._run_step(batch)
            graph, static_batch = self._graph
            for static, tensor in zip(_get_tensors(static_batch), _get_tensors(batch), strict=True):
                static.copy_(tensor)
            graph.replay()

    def _run_step(self, batch: Batch) -> None:
        loss = self.model.compute_loss(batch)
        loss.backward()
        self.optimizer.step()
        self.loss_sum += loss.detach()


def _get_tensors(batch: Batch) -> list[Tensor]:
    return [*batch.features.values(), batch.attr, batch.obj, batch.pair]
