"""Device and dtype selection."""

import ctypes
import os
import platform
import warnings
from functools import cache

import torch

from ..errors import UserError, format_parameter


def select_device(name: str | None = None) -> torch.device:
    """Return the device `name`, by default the fastest available. Under torchrun, `LOCAL_RANK` selects the GPU."""
    if name in (None, "auto"):
        if torch.cuda.is_available():
            name = f"cuda:{int(os.environ.get('LOCAL_RANK', 0)) % torch.cuda.device_count()}"
        else:
            name = "mps" if torch.backends.mps.is_available() else "cpu"
    try:
        # Only a kernel launch shows that torch was not built for a GPU. Its warning would repeat the error.
        with warnings.catch_warnings(action="ignore"):
            device = torch.ones(1, device=name).add_(1).device
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise UserError(
            f"torch {torch.__version__} cannot use the device '{name}' ({reason}). Install a torch build that "
            f"supports it, or pass {format_parameter('device', 'cpu')}."
        ) from error
    if device.type == "cuda":
        torch.cuda.set_device(device)
    return device


def select_dtype(device: torch.device, precision: str = "auto", gradients: bool = False) -> torch.dtype:
    """Return the dtype of matrix products: half precision where the hardware accelerates it.

    Gradients underflow in float16, so with `gradients` the result is bfloat16 or float32.
    """
    if precision != "auto":
        dtype: torch.dtype = getattr(torch, precision)
        return dtype
    if device.type == "cuda":
        if not gradients:
            return torch.float16
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float32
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
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type


@cache
def retain_freed_memory() -> None:
    """Stop glibc from returning each large tensor to the kernel, which then has to clear it again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_threshold, 256 << 20)
        libc.mallopt(trim_threshold, -1)
