"""A stand-in for a GPU. As on CUDA, its tensors have no NumPy view and do not mix with the host's.

It computes on the CPU, and notes every operation that would make the host wait for a real device.
"""

import torch
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing

DEVICE = torch.device("meta")
_WAITING = ("_local_scalar_dense", "nonzero", "masked_select", "_unique2", "bincount", "equal")
_MIXING = ("copy_", "index", "index_put", "index_put_", "_index_put_impl_")


class Far(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        layout = {"strides": inner.stride(), "storage_offset": inner.storage_offset(), "dtype": inner.dtype}
        tensor = torch.Tensor._make_wrapper_subclass(cls, inner.shape, device=DEVICE, **layout)
        tensor.inner = inner
        return tensor

    def tolist(self):
        return self.cpu().tolist()

    def __deepcopy__(self, memo):
        twin = self.detach().clone()
        return torch.nn.Parameter(twin, self.requires_grad) if isinstance(self, torch.nn.Parameter) else twin

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        return _run(function, args, kwargs or {}, [])


def _mapped(function, value):
    """torch's `tree_map` would take most of the simulation's time."""
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, dict):
        return {key: _mapped(function, item) for key, item in value.items()}
    return type(value)([_mapped(function, item) for item in value]) if isinstance(value, list | tuple) else value


def _run(function, args, kwargs, waits):
    name, target = function.overloadpacket.__name__, kwargs.get("device")
    _mapped((tensors := []).append, (args, kwargs))
    far = any(isinstance(x, Far) for x in tensors)
    if not far and target != DEVICE:
        return function(*args, **kwargs)
    on_host = [x for x in tensors if not isinstance(x, Far) and x.dim()]
    if far and on_host and (name not in _MIXING or (name != "copy_" and not isinstance(args[0], Far))):
        raise RuntimeError(f"{function} got tensors on the host and on the device")
    leaves = target is not None and target != DEVICE
    masked = name == "index" and any(x.dtype == torch.bool for x in tensors[1:])
    unsized = name == "repeat_interleave" and kwargs.get("output_size") is None
    if name in _WAITING or leaves or masked or unsized or (far and on_host):
        waits.append(name)
    inner = _mapped(lambda x: x.inner if isinstance(x, Far) else x, (args, kwargs))
    out = function(*inner[0], **inner[1] | ({"device": torch.device("cpu")} if target else {}))
    if leaves or (name == "copy_" and not isinstance(args[0], Far)):
        return out
    out = _mapped(Far, out)
    return return_and_correct_aliasing(function, args, kwargs, out) if far else out


class Simulation(TorchDispatchMode):
    """It holds for one thread, so use it with prefetch=0."""

    def __init__(self):
        super().__init__()
        self.waits = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        return _run(function, args, kwargs or {}, self.waits)
