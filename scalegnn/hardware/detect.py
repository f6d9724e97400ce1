"""A description of the machine and of the optional packages on it."""

import importlib
import importlib.util
import platform
from typing import Any

import psutil
import torch

from scalegnn.hardware.memory import available_bytes

_OPTIONAL = ("pyg_lib", "torch_sparse", "tensorboard")


def _package(name: str) -> str:
    if importlib.util.find_spec(name) is None:
        return "not installed"
    try:
        return str(getattr(importlib.import_module(name), "__version__", "installed"))
    except Exception as error:  # a build for another torch raises OSError, and others raise anything
        return f"broken ({type(error).__name__}: {error})"


def describe_machine() -> dict[str, Any]:
    return {
        "cpu": platform.machine(),
        "vector_instructions": torch.backends.cpu.get_cpu_capability(),
        "threads": torch.get_num_threads(),
        "memory_bytes": psutil.virtual_memory().total,
        "available_bytes": available_bytes(),
        "packages": {name: _package(name) for name in _OPTIONAL},
    }
