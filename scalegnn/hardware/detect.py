"""A description of the machine and of the optional packages on it."""

import importlib
import importlib.util
import platform
import re
import shutil
from contextlib import suppress
from pathlib import Path

import torch

from scalegnn.errors import StorageError
from scalegnn.files import JsonObject, cache_folder, spill_folder
from scalegnn.hardware.limits import allowed_cores
from scalegnn.hardware.memory import available_bytes, total_bytes
from scalegnn.hardware.precision import precisions_on

_OPTIONAL = ("triton", "pyg_lib", "torch_sparse", "pymetis", "tensorboard")


def _package(name: str) -> str:
    if importlib.util.find_spec(name) is None:
        return "not installed"
    try:
        return str(getattr(importlib.import_module(name), "__version__", "installed"))
    except Exception as error:  # a build for another torch raises OSError, and others raise anything
        return f"broken ({type(error).__name__}: {error})"


def cpu_name() -> str:
    with suppress(OSError):
        if found := re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()):
            return found[1]
    return platform.processor() or platform.machine()


def free_disk() -> tuple[Path, int]:
    """The folder that takes spilled and propagated data, and its free bytes."""
    try:
        folder = spill_folder()
    except StorageError:
        return cache_folder(), 0
    return folder, shutil.disk_usage(folder).free


def _gpus() -> list[JsonObject]:
    if not torch.cuda.is_available():
        size = torch.mps.is_available() and torch.mps.recommended_max_memory()
        return [{"device": "mps", "name": "Apple GPU", "memory_bytes": size, "precisions": ["fp32"]}] if size else []
    return [
        {
            "device": f"cuda:{index}",
            "name": (card := torch.cuda.get_device_properties(index)).name,
            "capability": f"{card.major}.{card.minor}",
            "memory_bytes": card.total_memory,
            "precisions": list(precisions_on(torch.device("cuda", index))),
        }
        for index in range(torch.cuda.device_count())
    ]


def describe_machine() -> JsonObject:
    folder, free = free_disk()
    return {
        "cpu": cpu_name(),
        "vector_instructions": torch.backends.cpu.get_cpu_capability(),
        "precisions": list(precisions_on(torch.device("cpu"))),
        "cores": allowed_cores(),
        "threads": torch.get_num_threads(),
        "memory_bytes": total_bytes(),
        "available_bytes": available_bytes(),
        "disk": {"path": str(folder), "free_bytes": free},
        "gpus": _gpus(),
        "packages": {name: _package(name) for name in _OPTIONAL},
    }
