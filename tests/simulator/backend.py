"""Registers the simulator as torch's `PrivateUse1` backend, and replaces the parts that Python cannot register."""

from contextlib import ExitStack, contextmanager
from functools import cache, partial
from unittest.mock import patch

import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from . import graphs, streams, transfers
from .tensors import aten, dispatch_operation
from .trees import tree_map_only

# The operations that can create a device tensor without getting one.
_FACTORIES = (
    aten.empty.memory_format, aten.empty_strided.default, aten._to_copy.default, aten.copy_.default,
    aten.arange.default, aten.arange.start, aten.arange.start_step,
)  # fmt: skip
# CUDA's autocast rules, for the operations that the backbones and the heads use.
_HALF_PRECISION_OPERATIONS = (
    "addmm", "baddbmm", "bmm", "conv2d", "einsum", "linear", "matmul", "mm", "scaled_dot_product_attention",
)  # fmt: skip
_FLOAT32_OPERATIONS = (
    "exp", "group_norm", "layer_norm", "log", "log_softmax.int", "logsumexp", "pow.Tensor_Scalar", "rsqrt",
    "softmax.int", "softplus", "sum", "sum.dim_IntList",
)  # fmt: skip


class _DeviceModule:
    """The counterpart of `torch.cuda`. Random numbers come from the CPU's generator, so results are the CPU's."""

    is_enabled = False
    free_bytes = 1 << 30

    def is_available(self):
        return self.is_enabled

    def is_initialized(self):
        return self.is_enabled

    def device_count(self):
        return streams.DEVICE_COUNT

    def current_device(self):
        return streams.thread_state.device_index

    def get_device_name(self, device=None):
        return "simulated accelerator"

    def is_bf16_supported(self, including_emulation=True):
        return True

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        torch.set_rng_state(state)

    def manual_seed_all(self, seed):
        pass

    def _is_in_bad_fork(self):
        return False

    @contextmanager
    def device(self, device):
        with streams.get_current_stream(device):
            yield


def _run_with_autocast(operation, dtype, *args, **kwargs):
    """Cast the floating-point arguments to `dtype`, or without one to the dtype of the autocast context."""
    dtype = dtype or torch.get_autocast_dtype(streams.DEVICE_TYPE)

    def cast_tensor(tensor):
        is_eligible = tensor.is_floating_point() and tensor.dtype != torch.float64 and not tensor.is_cpu
        return tensor.to(dtype) if is_eligible else tensor

    with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)):
        args, kwargs = tree_map_only(torch.Tensor, cast_tensor, (args, kwargs))
        return operation(*args, **kwargs)


@cache
def register_backend():
    """Register the backend as unavailable. This hides a real accelerator, and cannot be undone.

    Return the libraries of its kernels, which the cache keeps alive.
    """
    _setup_privateuseone_for_python_backend(streams.DEVICE_TYPE, _DeviceModule())
    kernels = torch.library.Library("aten", "IMPL")
    for operation in _FACTORIES:
        kernels.impl(operation, partial(dispatch_operation, operation), "PrivateUse1")
    for names, dtype in ((_HALF_PRECISION_OPERATIONS, None), (_FLOAT32_OPERATIONS, torch.float32)):
        for name in names:
            packet, _, overload = name.partition(".")
            operation = getattr(getattr(aten, packet), overload or "default")
            kernels.impl(operation, partial(_run_with_autocast, operation, dtype), "AutocastPrivateUse1")
    fallbacks = torch.library.Library("_", "IMPL")
    fallbacks.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    return kernels, fallbacks


@contextmanager
def enable_simulator():
    """Make the simulator the default device, and yield its device module."""
    register_backend()
    module = torch.get_device_module(streams.DEVICE_TYPE)
    replacements = {
        "torch.Stream": streams.Stream,
        "torch.Event": streams.Event,
        "torch.empty": transfers.create_empty,
        "torch.Tensor.pin_memory": transfers.pin_memory,
        "torch.accelerator.current_stream": streams.get_current_stream,
        "torch.accelerator.set_device_index": streams.set_device_index,
        "torch.accelerator.synchronize": streams.synchronize_devices,
        "torch.accelerator.empty_cache": lambda: None,
        "torch.accelerator.get_memory_info": lambda device=None: (module.free_bytes, 2 * module.free_bytes),
        "torch.cuda.CUDAGraph": graphs.Graph,
        "torch.cuda.graph": graphs.capture_graph,
        "torch.cuda.get_sync_debug_mode": lambda: streams.host.sync_debug_mode,
        "torch.cuda.set_sync_debug_mode": partial(setattr, streams.host, "sync_debug_mode"),
        "czsl_cache.runtime.graphs.GRAPH_DEVICE_TYPE": streams.DEVICE_TYPE,
    }
    with ExitStack() as stack:
        for target, replacement in replacements.items():
            stack.enter_context(patch(target, replacement))
        stack.enter_context(patch.object(module, "is_enabled", True))
        stack.enter_context(patch.object(graphs.Graph, "default_capture_stream", None))
        # Autograd's device threads would not see the current stream, and it starts only one.
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        streams.set_device_index(0)
        yield module
        streams.synchronize_devices()
