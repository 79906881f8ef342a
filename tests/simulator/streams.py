"""Streams, events and allocations. A clock maps each stream to the number of its operations known to be finished."""

import threading
from typing import NamedTuple

import torch

from .faults import raise_fault, record_fault

DEVICE_TYPE = "sim"
DEVICE_COUNT = 2
lock = threading.RLock()


class _ThreadState(threading.local):
    def __init__(self):
        self.device_index = 0
        self.streams = {}


class _Host:
    def __init__(self):
        self.clock = {}
        self.callbacks = []
        """Pairs of a `Timestamp` and the function to call when the host has waited for it."""
        self.sync_debug_mode = 0

    def wait_for_clock(self, clock):
        with lock:
            _merge_clocks(self.clock, clock)
            for entry in self.callbacks.copy():
                timestamp, callback = entry
                if timestamp.is_in(self.clock):
                    self.callbacks.remove(entry)
                    callback()


thread_state = _ThreadState()
host = _Host()
_default_streams = {}
_all_streams = []


def _merge_clocks(clock, other):
    for stream, tick in other.items():
        clock[stream] = max(tick, clock.get(stream, 0))


def resolve_device(device=None):
    """Return the device with an index, for any argument that `torch.accelerator` accepts."""
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    if index is None:
        index = thread_state.device_index
    if index >= DEVICE_COUNT:
        raise RuntimeError(f"invalid device ordinal {index}")
    return torch.device(DEVICE_TYPE, index)


def set_device_index(device):
    thread_state.device_index = resolve_device(device).index


def get_current_stream(device=None):
    device = resolve_device(device)
    if device not in _default_streams:
        _default_streams[device] = Stream(device)
    return thread_state.streams.get(device, _default_streams[device])


def synchronize_devices(device=None):
    for stream in _all_streams:
        host.wait_for_clock(stream.clock)


class Timestamp(NamedTuple):
    stream: "Stream"
    tick: int

    def is_in(self, clock):
        return self.tick <= clock.get(self.stream, 0)


class Stream:
    """Replaces `torch.Stream`."""

    def __init__(self, device=None):
        self.device = resolve_device(device)
        self.clock = {self: 0}
        self.capturing_graph = None
        self._saved_states = []
        _all_streams.append(self)

    def __enter__(self):
        self._saved_states.append((thread_state.device_index, get_current_stream(self.device)))
        thread_state.device_index = self.device.index
        thread_state.streams[self.device] = self
        return self

    def __exit__(self, *_):
        thread_state.device_index, thread_state.streams[self.device] = self._saved_states.pop()

    def launch_operation(self, name, read_allocations=(), written_allocations=()):
        """Return the timestamp of a new operation, after checking that it is ordered after conflicting ones."""
        self.clock[self] += 1
        timestamp = Timestamp(self, self.clock[self])
        conflicts = [allocation.last_write for allocation in read_allocations if allocation.last_write]
        for allocation in written_allocations:
            conflicts += allocation.last_accesses.values()
        if not all(map(self.is_ordered_after, conflicts)):
            raise_fault(f"{name} uses a tensor without waiting for the stream that last used it")
        for allocation in (*read_allocations, *written_allocations):
            allocation.last_accesses[self] = timestamp
        for allocation in written_allocations:
            allocation.last_write = timestamp
        return timestamp

    def is_ordered_after(self, timestamp):
        return timestamp.is_in(self.clock) or timestamp.is_in(host.clock)

    def wait_stream(self, other):
        _merge_clocks(self.clock, other.clock)

    def synchronize(self, name="synchronize"):
        if self.capturing_graph:
            raise_fault(f"{name} is a host read, or a blocking copy, inside a captured step")
        if host.sync_debug_mode == "error":
            raise RuntimeError(f"{name} is a synchronizing operation")
        host.wait_for_clock(self.clock)


class Event:
    """Replaces `torch.Event`."""

    def __init__(self, device=None, blocking=False):
        self._clock = {}

    def record(self, stream=None):
        self._clock = dict((stream or get_current_stream()).clock)

    def synchronize(self):
        host.wait_for_clock(self._clock)


class Allocation:
    """The device memory that a tensor shares with its views."""

    def __init__(self, stream):
        self.stream = stream
        self.recorded_streams = set()
        self.last_write = None
        self.last_accesses = {}

    def __del__(self):
        """torch's allocator gives freed memory to the next allocation on the same stream."""
        for stream, timestamp in self.last_accesses.items():
            if stream not in self.recorded_streams and not self.stream.is_ordered_after(timestamp):
                record_fault("a tensor was freed while another stream uses it, without `record_stream`")
