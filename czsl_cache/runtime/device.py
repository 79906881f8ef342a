"""Device and dtype selection."""

import ctypes
import os
import platform
import warnings
from functools import cache

import torch

from ..errors import UserError, format_parameter

# The parameters of `mallopt`, from glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


def select_device(name: str | None = None) -> torch.device:
    """Return the device `name`, by default the fastest available. Under torchrun, `LOCAL_RANK` selects the GPU."""
    if name is None or name == "auto":
        name = _get_default_device_name()
    try:
        torch.device(name)
    except RuntimeError as error:
        raise UserError(f"'{name}' is not a device name. Examples are cpu, cuda and cuda:1.") from error
    try:
        # Only a kernel launch shows that torch was not built for a GPU. Its warning would repeat the error.
        with warnings.catch_warnings(action="ignore"):
            device = torch.ones(1, device=name).add_(1).device
        if is_discrete_gpu(device):
            torch.accelerator.set_device_index(device)
            # By default, cuDNN rounds the inputs of a float32 convolution to a 10-bit mantissa.
            torch.backends.cudnn.allow_tf32 = False
    except (RuntimeError, AssertionError, ImportError, ValueError) as error:
        first_line = str(error).strip().partition("\n")[0]
        reason = first_line.partition(". ")[0]
        raise UserError(
            f"torch {torch.__version__} cannot use the device '{name}' ({reason}). Check its driver and that "
            f"this torch build supports it, or pass {format_parameter('device', 'cpu')}."
        ) from error
    return device


def _get_default_device_name() -> str:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None:
        return "cpu"
    index = int(os.environ.get("LOCAL_RANK", 0)) % torch.accelerator.device_count()
    return f"{accelerator.type}:{index}"


def is_discrete_gpu(device: torch.device) -> bool:
    """Return whether `device` has its own memory and streams. Apple's GPU has neither."""
    return device.type not in ("cpu", "mps")


def select_dtype(device: torch.device, precision: str = "auto", gradients: bool = False) -> torch.dtype:
    """Return the dtype of matrix products: half precision where the hardware accelerates it.

    Gradients underflow in float16, so with `gradients` the result is bfloat16 or float32.
    """
    if precision != "auto":
        dtype: torch.dtype = getattr(torch, precision)
        return dtype
    if is_discrete_gpu(device):
        if not gradients:
            return torch.float16
        has_bfloat16 = torch.get_device_module(device).is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if has_bfloat16 else torch.float32
    capabilities = torch.cpu.get_capabilities() if hasattr(torch.cpu, "get_capabilities") else {}
    if device.type == "cpu" and capabilities.get("avx512_bf16"):
        return torch.bfloat16
    return torch.float32


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    enabled = dtype != torch.float32
    return torch.autocast(device.type, dtype if enabled else None, enabled=enabled, cache_enabled=False)


def get_dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def get_device_name(device: torch.device) -> str:
    return torch.get_device_module(device).get_device_name(device) if is_discrete_gpu(device) else device.type


def get_free_bytes(device: torch.device) -> int:
    """Return the free memory of a discrete GPU."""
    free_bytes, _ = torch.accelerator.get_memory_info(device)
    return free_bytes


@cache
def retain_freed_memory() -> None:
    """Stop glibc from returning each large tensor to the kernel, which then has to clear it again."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 256 * 2**20)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)  # -1 disables trimming.
