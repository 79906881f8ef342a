"""Copies between the host and a device that do not block the host."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from .device import is_discrete_gpu


def copy_to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Return a host tensor on `device`, copied on the current stream."""
    if is_discrete_gpu(device):
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


class Uploader:
    """Copies host tensors to `device` on a separate stream, so that a copy overlaps the queued computation."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._copy_stream = torch.Stream(device) if is_discrete_gpu(device) else None

    def upload_tensor(self, tensor: Tensor) -> Tensor:
        """Return `tensor` on the device, for use on the current stream. A pinned `tensor` must not be modified."""
        if self._copy_stream is None:
            return tensor.to(self._device)
        with self._copy_stream:
            uploaded = copy_to_device(tensor, self._device)
        compute_stream = torch.accelerator.current_stream(self._device)
        compute_stream.wait_stream(self._copy_stream)
        uploaded.record_stream(compute_stream)  # Otherwise the next upload could reuse its memory too early.
        return uploaded


@dataclass(frozen=True)
class Download:
    """Host tensors that a device may still be writing."""

    _tensors: dict[str, Tensor]
    _completion: torch.Event | None = None

    def wait_for_tensors(self) -> dict[str, Tensor]:
        if self._completion is not None:
            self._completion.synchronize()
        return self._tensors


def start_download(tensors: Mapping[str, Tensor], device: torch.device) -> Download:
    """Start copying `tensors` from `device` to the host, on the current stream."""
    if not is_discrete_gpu(device):
        return Download({name: tensor.cpu() for name, tensor in tensors.items()})
    copies = {name: tensor.to("cpu", non_blocking=True) for name, tensor in tensors.items()}
    completion = torch.Event(device, blocking=True)  # It asks that the waiting thread sleep, and not spin.
    completion.record(torch.accelerator.current_stream(device))
    return Download(copies, completion)
