"""Graph capture. It is the only code that names CUDA: torch 2.11 has no graphs in `torch.accelerator`."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

GRAPH_DEVICE_TYPE = "cuda"


def supports_graphs(device: torch.device) -> bool:
    return device.type == GRAPH_DEVICE_TYPE


def capture_graph(function: Callable[[], None], stream: torch.Stream) -> Callable[[], None]:
    """Record the kernels that `function` launches, without running them, and return a function that replays them.

    `function` must already have run on `stream`. Raise `RuntimeError` if it cannot be captured.
    """
    graph = torch.cuda.CUDAGraph()
    # Without `stream`, torch captures on a stream of the first device on which this process captured.
    with torch.cuda.graph(graph, stream=stream), reject_synchronization():  # type: ignore[arg-type]
        function()
    return graph.replay


@contextmanager
def reject_synchronization() -> Iterator[None]:
    """Make torch raise before a host read reaches the driver, whose error would leave the capture unfinished."""
    previous_mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # torch warns that the mode is a prototype.
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(previous_mode)
