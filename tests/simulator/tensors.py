"""Device tensors, each of which wraps a host tensor, and the dispatch of every operation on them."""

from functools import cache, partial

import torch
from torch import Tensor
from torch.utils._mode_utils import no_dispatch

from .faults import raise_fault
from .streams import DEVICE_TYPE, Allocation, get_current_stream, lock, resolve_device
from .transfers import delay_download, is_pinned, mark_pinned, track_upload
from .trees import tree_leaves, tree_map, tree_map_only

aten = torch.ops.aten
CPU = torch.device("cpu")
_COPIES = {aten._to_copy.default, aten.copy_.default}
_INDEXING = {aten.index.Tensor, aten.index_put.default, aten.index_put_.default, aten._index_put_impl_.default}
_PRODUCTS = {aten.mm, aten.addmm, aten.bmm, aten.convolution, aten.convolution_backward}
_HALF_DTYPES = (torch.float16, torch.bfloat16)
_UNDECLARED_WRITES = {aten.native_batch_norm.default: ("running_mean", "running_var")}


class DeviceTensor(Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, values, device, allocation):
        tensor = Tensor._make_wrapper_subclass(
            cls, values.shape, values.stride(), values.storage_offset(), dtype=values.dtype, device=device
        )
        tensor.host_values = values
        tensor.allocation = allocation
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return dispatch_operation(operation, *args, **kwargs or {})

    @property
    def data(self):
        return self.detach()

    @data.setter
    def data(self, other):
        Tensor.data.__set__(self, other)
        self.host_values = other.host_values
        self.allocation = other.allocation

    def tolist(self):
        return self.detach().cpu().tolist()

    def numpy(self, force=False):
        if not force:
            raise_fault(f"numpy() got a tensor on {self.device}")
        return self.detach().cpu().numpy()

    def new_tensor(self, values):
        """torch's version relies on a device guard, which a Python backend cannot implement."""
        return torch.tensor(values, dtype=self.dtype, device=self.device)

    def record_stream(self, stream):
        self.allocation.recorded_streams.add(stream)

    def __deepcopy__(self, memo):
        copied = self.detach().clone()
        return torch.nn.Parameter(copied, self.requires_grad) if isinstance(self, torch.nn.Parameter) else copied

    def __repr__(self):
        return f"DeviceTensor({self.host_values}, device={self.device})"


def dispatch_operation(operation, *args, **kwargs):
    """Check an operation, run the CPU's kernel for it, and return its results on the device."""
    with lock, torch._C._DisableAutocast():
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        device_tensors = [tensor for tensor in tensors if isinstance(tensor, DeviceTensor)]
        target = kwargs.get("device") or tensors[0].device
        if target.type == DEVICE_TYPE:
            target = resolve_device(target)
        elif operation not in _COPIES and "device" not in kwargs:
            target = device_tensors[0].device
        if operation in _COPIES and len({target, *(tensor.device for tensor in tensors)}) > 1:
            return _run_transfer(operation, args, kwargs, target)
        if operation.is_view or torch.Tag.inplace_view in operation.tags:
            return _wrap_results(_bind_kernel(operation, args, kwargs)(), device_tensors, target, None)
        if target == CPU:  # A factory such as `new_zeros`, which reads no values.
            return _bind_kernel(operation, args, kwargs)()
        if "device" not in kwargs:
            _check_devices(operation, args, kwargs, tensors)
        return _run_kernel(operation, args, kwargs, device_tensors, target)


def _check_devices(operation, args, kwargs, tensors):
    """As on CUDA, scalars and indices may be on the host."""
    if operation in _INDEXING:
        tensors = [x for x in tensors if not (x.is_cpu and any(x is index for index in args[1]))]
    written = _list_written_tensors(operation, args, kwargs)
    devices = {str(x.device) for x in tensors if x.dim() or not x.is_cpu} | {str(x.device) for x in written}
    if kwargs.get("generator") is not None:
        devices.add(str(kwargs["generator"].device))
    if len(devices) > 1:
        raise_fault(f"{operation} got tensors from two devices: {' and '.join(sorted(devices))}")


def _run_kernel(operation, args, kwargs, device_tensors, device):
    stream = get_current_stream(device)
    graph = stream.capturing_graph
    written = _list_written_tensors(operation, args, kwargs)
    stream.launch_operation(operation, [x.allocation for x in device_tensors], [x.allocation for x in written])
    if _is_synchronizing(operation, args, kwargs):
        stream.synchronize(operation)
    if graph:
        graph.record_arguments(device_tensors, written)
    run_kernel = _bind_kernel(operation, args, kwargs)
    results = _wrap_results(run_kernel(), device_tensors, device, stream)

    existing = {tensor.allocation for tensor in device_tensors}
    outputs = [
        x if isinstance(x, DeviceTensor) and x.allocation not in existing else None for x in tree_leaves(results)
    ]
    new_allocations = [output.allocation for output in outputs if output is not None]
    stream.launch_operation(operation, written_allocations=new_allocations)
    if graph:
        graph.record_kernel(run_kernel, [None if x is None else x.host_values for x in outputs], new_allocations)
    return results


def _run_transfer(operation, args, kwargs, target):
    is_in_place = operation is aten.copy_.default
    source = args[1] if is_in_place else args[0]
    is_blocking = not (kwargs.get("non_blocking") or (is_in_place and args[2:] == (True,)))
    stream = get_current_stream(target if source.is_cpu else source.device)
    if stream.capturing_graph:
        raise_fault(f"a copy from {source.device} to {target} is a host read inside a captured step")
    if source.is_cpu:
        destination = args[0] if is_in_place else None
        device_tensors = [destination] if is_in_place else []
        result = _wrap_results(_bind_kernel(operation, args, kwargs)(), device_tensors, target, stream)
        timestamp = stream.launch_operation(operation, written_allocations=[result.allocation])
        if is_pinned(source) and not is_blocking:
            track_upload(source, timestamp)
    else:
        timestamp = stream.launch_operation(operation, [source.allocation])
        result = _bind_kernel(operation, args, kwargs)()
        if target != CPU:  # torch orders a copy between devices with the current streams of both.
            get_current_stream(target).wait_stream(stream)
            return args[0] if is_in_place else DeviceTensor(result, target, Allocation(get_current_stream(target)))
        if not is_blocking and (not is_in_place or is_pinned(result)):
            delay_download(mark_pinned(result), timestamp)
    if is_blocking:
        stream.synchronize(operation)
    return args[0] if is_in_place else result


@cache
def _find_written_arguments(operation):
    undeclared = _UNDECLARED_WRITES.get(operation, ())
    return [
        (index, argument.name)
        for index, argument in enumerate(operation._schema.arguments)
        if (argument.alias_info and argument.alias_info.is_write) or argument.name in undeclared
    ]


def _list_written_tensors(operation, args, kwargs):
    values = [args[i] if i < len(args) else kwargs.get(name) for i, name in _find_written_arguments(operation)]
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


def _is_synchronizing(operation, args, kwargs):
    """Return whether the host needs values from the device, for a result or its shape, or copies indices to it."""
    if operation in _INDEXING:
        return any(index is not None and (index.is_cpu or index.dtype == torch.bool) for index in args[1])
    if kwargs.get("output_size") is not None:
        return False
    return torch.Tag.data_dependent_output in operation.tags or torch.Tag.dynamic_output_shape in operation.tags


def _bind_kernel(operation, args, kwargs):
    """Return a function that runs the CPU's kernel on the host tensors."""

    def convert_argument(value):
        if isinstance(value, DeviceTensor):
            return value.host_values
        return CPU if isinstance(value, torch.device) else value

    args, kwargs = tree_map(convert_argument, (args, kwargs))
    kwargs = {name: value for name, value in kwargs.items() if name not in ("non_blocking", "pin_memory")}
    if operation.overloadpacket in _PRODUCTS and args[0].dtype in _HALF_DTYPES:
        return partial(_accumulate_in_float32, operation, args, kwargs)
    return partial(operation, *args, **kwargs)


def _accumulate_in_float32(operation, args, kwargs):
    """A GPU does so too, and most CPUs' half-precision products are very slow."""
    dtypes = {argument.dtype for argument in args if isinstance(argument, Tensor)}
    if len(dtypes) > 1:
        raise RuntimeError(f"{operation} expected tensors of one dtype, but got {dtypes}")
    results = operation(*tree_map_only(Tensor, Tensor.float, args), **kwargs)
    return tree_map_only(Tensor, lambda result: result.to(args[0].dtype), results)


def _wrap_results(results, arguments, device, stream):
    """Return the device tensors of a kernel's `results`: one of the `arguments`, a view of one, or a new allocation."""

    def wrap_result(values):
        for argument in arguments:
            if values is argument.host_values:
                return _update_metadata(argument)
        for argument in arguments:
            if values.untyped_storage() is argument.host_values.untyped_storage():
                return DeviceTensor(values, argument.device, argument.allocation)
        return DeviceTensor(values, device, Allocation(stream or get_current_stream(device)))

    return tree_map_only(Tensor, wrap_result, results)


def _update_metadata(tensor):
    """Follow an in-place change of shape, as by `resize_`, `squeeze_` or an `out` argument."""
    values = tensor.host_values
    if (tensor.shape, tensor.stride()) != (values.shape, values.stride()):
        with no_dispatch(), torch._C._AutoDispatchBelowADInplaceOrView():
            meta = torch._C.DispatchKeySet(torch._C.DispatchKey.Meta)
            storage = DeviceTensor(values, tensor.device, None).untyped_storage()
            aten.set_.source_Storage_storage_offset.redispatch(
                meta, tensor, storage, values.storage_offset(), values.shape, values.stride()
            )
    return tensor
