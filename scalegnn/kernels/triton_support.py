"""Whether Triton serves a tensor. Without it, plain torch does the same work."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from types import ModuleType

import torch

from scalegnn.progress import warn

_INTERPRETER = threading.Lock()


@cache
def _works(device: torch.device) -> bool:
    """Triton needs a C compiler and a GPU that its version supports, so only a launch can tell."""
    try:
        kernels = import_module("scalegnn.kernels.triton_products")
    except ImportError:
        return False
    try:
        indptr, x = torch.arange(2, device=device), torch.ones(1, 1, device=device)
        kernels.spmm(indptr, indptr[:1], x[0], x, torch.empty_like(x))
    except Exception as error:
        warn(f"Triton does not work on {device} ({type(error).__name__}: {error}), so slower torch operations run.")
        return False
    return True


def triton_kernels(name: str, tensor: torch.Tensor) -> ModuleType | None:
    """The module `triton_{name}`. In Triton's interpreter it also serves the CPU, which is how it is tested."""
    served = tensor.is_cuda or (tensor.is_cpu and os.environ.get("TRITON_INTERPRET") == "1")
    if not served or os.environ.get("SCALEGNN_TRITON") == "0" or not _works(tensor.device):
        return None
    return import_module(f"scalegnn.kernels.triton_{name}")


@contextmanager
def on_its_device(tensor: torch.Tensor) -> Iterator[None]:
    """Triton launches on the current device, whatever its arguments'. Its interpreter serves one thread at a time."""
    with torch.cuda.device(tensor.device) if tensor.is_cuda else _INTERPRETER:
        yield
