"""Pinned host memory, and copies that finish only when the host waits for them."""

import torch

from .faults import raise_fault
from .streams import host

_create_empty = torch.empty


def is_pinned(tensor):
    return getattr(tensor.untyped_storage(), "is_simulated_pinned", False)


def mark_pinned(tensor):
    tensor.untyped_storage().is_simulated_pinned = True
    return tensor


def pin_memory(tensor):
    """Replaces `Tensor.pin_memory`."""
    return tensor if is_pinned(tensor) else mark_pinned(tensor.clone())


def create_empty(*arguments, pin_memory=False, **options):
    """Replaces `torch.empty`."""
    tensor = _create_empty(*arguments, **options)
    return mark_pinned(tensor) if pin_memory else tensor


def fill_with_garbage(tensor):
    tensor.fill_(torch.nan if tensor.is_floating_point() else 1)


def track_upload(source, timestamp):
    """Check that the pinned `source` is unchanged when its copy finishes. This also detects writes through NumPy."""
    expected = source.clone()

    def check_source():
        if not torch.allclose(source, expected, rtol=0, atol=0, equal_nan=True):
            raise_fault("a pinned buffer was reused before its copy had finished")

    host.callbacks.append((timestamp, check_source))


def delay_download(destination, timestamp):
    """Withhold the values of the pinned `destination` until its copy finishes."""
    values = destination.clone()
    fill_with_garbage(destination)
    host.callbacks.append((timestamp, lambda: destination.detach().copy_(values)))
