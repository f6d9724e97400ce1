"""Triton's kernels on the stand-in.

Every launch is bound by Triton's own binder, refused where a GPU would refuse it or read the wrong memory, counted,
and checked for races. A kernel writes the arguments whose names start with `out`, and reads the others. The values
come from the kernel's twin, or with TRITON_INTERPRET=1 from the kernel itself, in Triton's interpreter.
"""

import importlib.util
import threading
from functools import cache
from unittest import mock

import torch

from scalegnn.kernels import triton_support, triton_verdicts
from tests.simulated.streams import DeviceFault
from tests.simulated.tensors import DeviceTensor

_INTERPRETER = threading.Lock()  # it serves one thread at a time


@cache
def _binder(function, capability):
    """What `JITFunction.create_binder` makes, without asking the driver for the GPU."""
    from triton.backends.compiler import GPUTarget
    from triton.compiler import make_backend
    from triton.runtime.jit import JITFunction, create_function_from_signature

    if not isinstance(function, JITFunction):  # the interpreter's
        function = JITFunction(function.fn)
    backend = make_backend(GPUTarget("cuda", capability, 32))
    return backend, create_function_from_signature(function.signature, function.params, backend)


def bind(function, args, kwargs, capability=90):
    """The arguments by name, and for each the type and the hint (such as its alignment) that Triton compiles for."""
    backend, binder = _binder(function, capability)
    bound, specialization, options = binder(*args, **kwargs)
    if options and (unknown := set(options) - set(vars(backend.parse_options(options)))):
        raise TypeError(f"{function.fn.__name__} has no argument {min(unknown)}")
    return bound, dict(zip(bound, specialization, strict=True))


def _launch(gpu, function, grid, args, kwargs):
    """All that a launch does, apart from computing."""
    name, current = function.fn.__name__, gpu.resolve(None)
    bound, specialization = bind(function, args, kwargs)
    tensors = {key: value for key, value in bound.items() if isinstance(value, torch.Tensor)}
    for key, tensor in tensors.items():
        if specialization[key][0] == "constexpr":
            raise TypeError(f"`{key}` of {name} is a constant, and got a tensor")
        if not isinstance(tensor, DeviceTensor):
            raise ValueError(f"`{key}` of {name} is a host tensor")
        if tensor.device != current:
            raise ValueError(f"`{key}` of {name} is on {tensor.device}, and the current device is {current}")
        if not tensor.is_contiguous():
            raise ValueError(f"`{key}` of {name} is not contiguous")
    grid = grid(bound) if callable(grid) else grid
    if len(grid) > 3 or any(size > most for size, most in zip(grid, (2**31 - 1, 65535, 65535), strict=False)):
        raise ValueError(f"CUDA cannot launch {name} on a grid of {grid}")
    gpu.launch(name, list(tensors.values()), [tensor for key, tensor in tensors.items() if key.startswith("out")])


def _on_the_stand_in(gpu, real_getitem):
    """A replacement for the `__getitem__` of `kernel[grid](...)`."""

    def getitem(function, grid):
        def launch(*args, **kwargs):
            if not any(isinstance(one, DeviceTensor) for one in args) and triton_verdicts.is_interpreted():
                real_getitem(function, grid)(*args, **kwargs)  # the interpreter also serves the CPU
                return
            _launch(gpu, function, grid, args, kwargs)
            if triton_verdicts.is_interpreted():
                gpu.compute(_interpret, real_getitem(function, grid), args, kwargs)

        return launch

    return getitem


def _fill(twin, arguments, out):
    found = twin(*arguments)
    for tensor, values in zip(*(one if isinstance(one, tuple) else [one] for one in (out, found)), strict=True):
        tensor.copy_(values.view_as(tensor))


def _interpret(launch, args, kwargs):
    with _INTERPRETER:
        launch(*args, **kwargs)


def _strict(gpu, real_launch):
    """A replacement for `Kernel.launch`. A launch that fails is a fault, which the twin must not cover up."""

    def launch(kernel, device, arguments):
        try:
            out = real_launch(kernel, device, arguments)
        except (DeviceFault, torch.OutOfMemoryError):
            raise
        except Exception as error:
            gpu.faults.append(f"The launch of {kernel.name} failed with {type(error).__name__}: {error}")
            raise DeviceFault(gpu.faults[-1]) from error
        with gpu.lock:
            gpu.triton_launches[kernel.name] += 1
        if not triton_verdicts.is_interpreted():
            gpu.compute(_fill, kernel.twin, arguments, out)
        return out

    return launch


def install(gpu, stack):
    def replace(owner, name, value):
        stack.enter_context(mock.patch.object(owner, name, value))

    if importlib.util.find_spec("triton") is None:
        replace(triton_support, "_obstacle", lambda device: "Triton is not installed")
        return

    from triton.runtime.interpreter import InterpretedFunction
    from triton.runtime.jit import JITFunction

    from scalegnn.kernels import triton_products

    kind = InterpretedFunction if triton_verdicts.is_interpreted() else JITFunction
    replace(kind, "__getitem__", _on_the_stand_in(gpu, kind.__getitem__))
    replace(triton_support.Kernel, "launch", _strict(gpu, triton_support.Kernel.launch))
    may_be_at_fault = triton_support._may_be_the_kernels_fault
    replace(
        triton_support,
        "_may_be_the_kernels_fault",
        lambda error: not isinstance(error, DeviceFault) and may_be_at_fault(error),
    )
    replace(triton_support, "_start_triton", lambda device: None)

    # As if an earlier process had checked every kernel. `verdicts(device, again=True)` still checks them, and
    # nothing that is found here outlives the simulation.
    replace(triton_verdicts, "read", lambda file: None)
    replace(triton_verdicts, "write", lambda file, failure: None)
    replace(triton_support, "_verdicts", {})
    replace(triton_support, "_obstacles", {})
    replace(triton_products, "_kept_counters", cache(triton_products._kept_counters.__wrapped__))
