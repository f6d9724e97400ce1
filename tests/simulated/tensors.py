"""Tensors on the stand-in, and how each of torch's operations runs on them.

Python sees their device as "cuda". torch's C++ sees "xla", the one other type that CUDA's autocast rules apply to:
autograd refuses a CUDA tensor where there is no CUDA.
"""

import ctypes
from functools import cache
from pathlib import Path
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing

_CPU = torch.device("cpu")
_AUTOCAST = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCUDA)
# The size or the value of the result is needed on the host.
_WAITING = {"_local_scalar_dense", "nonzero", "masked_select", "_unique2", "unique_dim", "unique_consecutive"}
_WAITING |= {"bincount", "equal", "allclose"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_NO_KERNEL = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view", "is_same_size"}


@cache
def allow_xla_tensors():
    """C++ needs a device guard for each type of device. That of "meta" does nothing, which suits us."""
    library = ctypes.CDLL(str(next((Path(torch.__file__).parent / "lib").glob("libc10.*"))))
    xla, meta = 9, 14  # c10::DeviceType
    guards = (ctypes.c_void_p * (meta + 1)).in_dll(library, "_ZN3c104impl26device_guard_impl_registryE")
    guards[xla] = guards[meta]


class DeviceTensor(torch.Tensor):
    """`inner` is the CPU tensor that holds its values."""

    __torch_function__ = torch._C._disabled_torch_function_impl
    is_cuda, is_xla = True, False

    def __new__(cls, inner, allocation, gpu):
        tensor = torch.Tensor._make_wrapper_subclass(
            cls,
            inner.shape,
            strides=inner.stride(),
            storage_offset=inner.storage_offset(),
            dtype=inner.dtype,
            device=torch.device("xla", allocation.stream.device.index),
            _extra_dispatch_keys=_AUTOCAST,
        )
        tensor.inner, tensor.allocation, tensor.gpu = inner, allocation, gpu
        tensor.claim = allocation.claim()
        # torch 2.7 clears a storage's attributes if Python holds it only in a cycle, as Triton's interpreter does.
        tensor.kept_storage = inner.untyped_storage()
        return tensor

    @property
    def device(self):
        return self.allocation.stream.device

    def tolist(self):
        return self.cpu().tolist()

    def data_ptr(self):
        return self.inner.data_ptr()

    def record_stream(self, stream):
        self.allocation.recorded.add(stream)

    def __repr__(self):
        return f"{self.inner} on the stand-in's {self.device}"

    def __deepcopy__(self, memo):
        twin = self.detach().clone()
        return torch.nn.Parameter(twin, self.requires_grad) if isinstance(self, torch.nn.Parameter) else twin

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        gpu = next(x.gpu for x in _tensors((args, kwargs)) if isinstance(x, DeviceTensor))
        return _run(gpu, function, args, kwargs or {})


def tensor_methods(gpu):
    """For tensors on the host and on the device, so that C++ never sees "cuda" as the place to go to."""
    real_to = torch.Tensor.to

    def translated(value):
        if isinstance(value, str | torch.device) and torch.device(value).type == "cuda":
            return torch.device("xla", gpu.resolve(value).index)
        return value

    def to(tensor, *args, **kwargs):
        return real_to(tensor, *map(translated, args), **{name: translated(value) for name, value in kwargs.items()})

    def cuda(tensor, device=None, non_blocking=False):
        return to(tensor, gpu.resolve(device), non_blocking=non_blocking)

    return {"to": to, "cuda": cuda}


def apply_in_place(module, function, recurse=True, *, apply=torch.nn.Module._apply):
    """`Module._apply`, such that a parameter that changes its device stays the same object, as on CUDA."""
    with torch.no_grad():
        own = [one for one in module.parameters(recurse=False) if not torch.nn.parameter.is_lazy(one)]
        moves = any(function(one.new_empty(0)).device != one.device for one in own)
    with mock.patch.object(torch.__future__, "_swap_module_params_on_conversion", moves):
        return apply(module, function, recurse)


class Dispatch(TorchDispatchMode):
    """Catches what makes a tensor on the device, or a pinned one, from none that is there."""

    def __init__(self, gpu):
        super().__init__()
        self._gpu = gpu

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        return _run(self._gpu, function, args, kwargs or {})


def mapped(function, value):
    """torch's `tree_map` would take most of the simulation's time."""
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, dict):
        return {key: mapped(function, item) for key, item in value.items()}
    return type(value)([mapped(function, item) for item in value]) if isinstance(value, list | tuple) else value


def inner_of(value):
    return mapped(lambda x: x.inner if isinstance(x, DeviceTensor) else x, value)


def _tensors(value):
    mapped((found := []).append, value)
    return found


@cache
def _written_arguments(function):
    arguments = enumerate(function._schema.arguments)
    return [(place, one.name) for place, one in arguments if one.alias_info and one.alias_info.is_write]


def _written(function, args, kwargs):
    if function.namespace == "c10d":  # collectives do not declare it
        return _tensors(args)
    places = _written_arguments(function)
    return _tensors([args[place] if place < len(args) else kwargs.get(name) for place, name in places])


def _pinned(gpu, tensor):
    if not gpu.contexts:
        gpu.contexts.add(gpu.host.device)
    tensor.untyped_storage().is_pinned_here = True
    return tensor


def _on_host(gpu, function, name, args, kwargs):
    if name == "is_pinned":
        return hasattr(args[0].untyped_storage(), "is_pinned_here")
    if name == "_pin_memory":
        return _pinned(gpu, args[0].clone())
    if kwargs.get("pin_memory"):
        return _pinned(gpu, function(*args, **kwargs | {"pin_memory": False}))
    return function(*args, **kwargs)


def _waits(name, args, kwargs, on_host, to_host):
    """Whether the host would wait for the stream."""
    if name in ("_to_copy", "copy_"):
        non_blocking = kwargs.get("non_blocking") or (len(args) > 2 and args[2])
        if to_host and non_blocking:
            raise NotImplementedError("The stand-in cannot tell when a non-blocking copy to the host is read.")
        return to_host or (bool(on_host) and not non_blocking)
    if name in _INDEXING:
        return bool(on_host) or any(x.dtype == torch.bool for x in _tensors(args[1]))
    return name in _WAITING or (name == "repeat_interleave" and kwargs.get("output_size") is None)


def _again(function, args, kwargs, out):
    """An operation in a graph's replay: it writes to the memory that it was given at the recording."""
    for kept, new in zip(_tensors(out), _tensors(function(*args, **kwargs)), strict=True):
        if kept.data_ptr() != new.data_ptr():
            kept.copy_(new)


def _run(gpu, function, args, kwargs):
    name, target, tensors = function.overloadpacket.__name__, kwargs.get("device"), _tensors((args, kwargs))
    on_device = [x for x in tensors if isinstance(x, DeviceTensor)]
    to_device = target is not None and target.type in ("cuda", "xla")
    if not on_device and not to_device:
        return _on_host(gpu, function, name, args, kwargs)
    is_copy = name in ("_to_copy", "copy_")
    if not is_copy and target is not None and not to_device:  # such as x.new_zeros(3, device="cpu")
        return function(*mapped(lambda x: x.inner, args), **kwargs)
    on_host = [x for x in tensors if not isinstance(x, DeviceTensor) and (x.dim() or is_copy)]
    if is_copy:  # DDP gets its reduced bucket back from gloo as the inner tensor
        on_host = [x for x in on_host if not hasattr(x.untyped_storage(), "allocation")]
    may_mix = is_copy or not on_device or (name in _INDEXING and isinstance(args[0], DeviceTensor))
    if (on_host and not may_mix) or (len({x.device for x in on_device}) > 1 and not is_copy):
        raise RuntimeError(f"Expected all tensors to be on the same device, and {function} got several.")
    to_host = is_copy and not to_device and (target is not None or not isinstance(args[0], DeviceTensor))
    stream = gpu.current_stream(gpu.resolve(target) if to_device else on_device[0].device)

    waits, graph = _waits(name, args, kwargs, on_host, to_host), gpu.host.graph
    if waits:
        gpu.check_wait(name)
    inner_args, inner_kwargs = inner_of((args, kwargs | ({} if target is None else {"device": _CPU})))
    written = [x for x in _written(function, args, kwargs) if isinstance(x, DeviceTensor)]
    if graph:
        graph.before_write(written + (on_device if name == "native_batch_norm" else []))  # it does not declare them
    out = function(*inner_args, **inner_kwargs)
    if not to_host:
        out = mapped(lambda x: DeviceTensor(x, gpu.allocation_of(x, stream, name), gpu), out)
    if not (function.is_view or name in _NO_KERNEL or torch.Tag.inplace_view in function.tags):
        gpu.launch(name, on_device, written + ([] if to_host else _tensors(out)), stream)
        if graph:
            graph.add_call(_again, (function, args, kwargs | ({} if target is None else {"device": _CPU}), out))
    if waits:
        stream.synchronize(name)
    if function.namespace == "aten" and not to_host and (function.is_view or (written and out is not None)):
        return return_and_correct_aliasing(function, args, kwargs, out)
    return out
