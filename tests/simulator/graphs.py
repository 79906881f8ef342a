"""Graph capture. A replay repeats the recorded kernels on the same memory, and runs none of the caller's Python."""

import weakref
from contextlib import contextmanager
from typing import NamedTuple

import torch

from .faults import raise_fault
from .streams import Stream, get_current_stream, host, lock, synchronize_devices
from .transfers import fill_with_garbage
from .trees import tree_leaves


class _Node(NamedTuple):
    run_kernel: object
    outputs: list
    """The host tensors of the kernel's results, with None for each that aliases an argument."""


class Graph:
    """Replaces `torch.cuda.CUDAGraph`."""

    default_capture_stream = None

    def __init__(self):
        self.device = None
        self._nodes = []
        self._pool = set()
        self._read_allocations = {}
        self._written_allocations = {}
        self._overwritten_values = []

    def record_arguments(self, tensors, written_tensors):
        """Call before a kernel runs. It runs during capture only to give its results' shapes, and is then undone."""
        for references, group in ((self._read_allocations, tensors), (self._written_allocations, written_tensors)):
            references.update({id(x.allocation): weakref.ref(x.allocation) for x in group})
        self._overwritten_values += [(tensor.host_values, tensor.host_values.clone()) for tensor in written_tensors]

    def record_kernel(self, run_kernel, outputs, new_allocations):
        self._nodes.append(_Node(run_kernel, outputs))
        self._pool.update(new_allocations)

    @torch.no_grad()
    def undo_kernels(self):
        for values, previous in reversed(self._overwritten_values):
            values.copy_(previous)
        self._overwritten_values.clear()
        for node in self._nodes:
            for output in node.outputs:
                if output is not None:
                    fill_with_garbage(output)

    @torch.no_grad()
    def replay(self):
        with lock:
            read = [reference() for reference in self._read_allocations.values()]
            written = [reference() for reference in self._written_allocations.values()]
            if None in read:
                raise_fault("a replay reads a tensor that has been freed since the capture")
            get_current_stream(self.device).launch_operation("replay", read, written)
            for allocation in self._pool:  # No other tensor is allocated in a graph's pool.
                allocation.recorded_streams.add(get_current_stream(self.device))
            for node in self._nodes:
                for output, result in zip(node.outputs, tree_leaves(node.run_kernel()), strict=True):
                    if output is not None:
                        output.copy_(result)


@contextmanager
def capture_graph(graph, stream=None):
    """Replaces `torch.cuda.graph`. Like it, it keeps one default stream, on the device of its first use."""
    if stream is None:
        stream = Graph.default_capture_stream = Graph.default_capture_stream or Stream()
    synchronize_devices()
    rng_state = torch.get_rng_state()
    graph.device = stream.device
    stream.capturing_graph = graph
    try:
        with stream:
            yield
    finally:
        stream.capturing_graph = None
        graph.undo_kernels()
        torch.set_rng_state(rng_state)
        host.wait_for_clock(stream.clock)  # The recorded kernels have not run, so nothing needs to wait for them.
