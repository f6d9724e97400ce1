"""Choosing a device, asking what it has, and telling when it has run out."""

import gc
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from weakref import WeakKeyDictionary

import torch
from torch import nn

from scalegnn.errors import BudgetError, OptionError
from scalegnn.hardware.memory import available_bytes, release_idle
from scalegnn.progress import format_bytes

_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "not enough memory", "ALLOC_FAILED", "bad_alloc")
_set_aside: WeakKeyDictionary[object, tuple[torch.device, int]] = WeakKeyDictionary()


def choose_device(asked: str, model: nn.Module | None = None, local_rank: int = 0) -> torch.device:
    """By default the device that the model is on, if that is no CPU; else the fastest kind here."""
    if asked == "auto":
        devices = () if model is None else (parameter.device for parameter in model.parameters())
        if held := next((device for device in devices if device.type != "cpu"), None):
            asked = "cuda" if held.type == "cuda" and local_rank else str(held)  # model.cuda() means cuda:0 on all
        else:
            asked = "cuda" if torch.cuda.is_available() else "mps" if torch.mps.is_available() else "cpu"
    device = torch.device(asked)
    if device.type == "mps" and not torch.mps.is_available():
        raise OptionError("This torch finds no MPS device. Use device='cpu'.")
    if device.type != "cuda":
        return torch.device("cpu") if device.type == "cpu" else torch.device(device.type, 0)
    if not torch.cuda.is_available():
        why = "finds no GPU: check the driver and CUDA_VISIBLE_DEVICES" if torch.version.cuda else "is a CPU build"
        raise OptionError(f"Cannot train on {asked}: torch {torch.__version__} {why}. Use device='cpu'.")
    index, count = device.index, torch.cuda.device_count()
    if index is None:
        index = local_rank or torch.cuda.current_device()
    if index >= count:
        raise OptionError(f"There is no cuda:{index}: torch sees {count} GPUs. Each process needs one of its own.")
    return torch.device("cuda", index)


def claim_device(device: torch.device, local_rank: int, local_size: int) -> None:
    """Make it this rank's own, as NCCL expects."""
    if device.type == "mps":
        raise OptionError("torch cannot reduce gradients on MPS. Use one process, or device='cpu'.")
    if device.type == "cuda":
        if torch.cuda.device_count() >= local_size > 1 and device.index == 0 < local_rank:
            raise OptionError(
                f"Local rank {local_rank} is on cuda:0, as the first is. Leave `device` out, or use 'cuda'."
            )
        torch.cuda.set_device(device)


def idle_device_bytes(device: torch.device) -> int:
    """What torch holds on a CUDA device, and no tensor uses."""
    return torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


def set_aside(owner: object, device: torch.device, size: int) -> None:
    """While `owner` lives, so many of the idle bytes are not free. Those of a CUDA graph serve only its replays."""
    _set_aside[owner] = device, size


def free_device_bytes(device: torch.device, budget: int | None = None) -> int:
    """What this process could still allocate there, counting what torch holds idle."""
    if device.type == "cuda":
        used = torch.cuda.memory_allocated(device) + sum(size for on, size in _set_aside.values() if on == device)
        free = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - used
    elif device.type == "mps":
        used = torch.mps.current_allocated_memory()
        free = min(available_bytes(), torch.mps.recommended_max_memory() - used)
    else:
        used, free = 0, available_bytes()
    return max(0, free if budget is None else min(free, budget - used))


def peak_device_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return torch.mps.driver_allocated_memory() if device.type == "mps" else 0


def reset_peak(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    elif device.type == "mps":
        torch.mps.synchronize()


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and any(words in str(error) for words in _OUT_OF_MEMORY)


def out_of_memory(device: torch.device, what: str, reason: str, advice: str) -> BudgetError:
    """One message, with the size of the failed request from the allocator's own."""
    asked = re.search(r"allocate ([\d.]+ ?(?:bytes|[KMGT]i?B))", reason)
    size = asked[1] if asked else "more"
    size = format_bytes(int(size.split()[0])) if size.endswith(" bytes") else size
    # The last is the driver's, when it cannot pin a buffer.
    on_host = device.type == "cpu" or any(words in reason for words in ("CPU", "Unable to allocate", "CUDA error"))
    where, free = ("the host", available_bytes()) if on_host else (device, free_device_bytes(device))
    return BudgetError(
        f"{what} does not fit in memory: on top of what it held it needed {size}, and {where} has "
        f"{format_bytes(free)} free in all. {advice}"
    )


def release_all(device: torch.device) -> None:
    gc.collect()
    release_idle()
    with suppress(AttributeError):  # the CPU has no such cache
        getattr(torch, device.type).empty_cache()


def generator_of(device: torch.device) -> torch.Generator:
    """The one that dropout draws from on this device."""
    if device.type == "cuda":
        torch.cuda.init()
        return torch.cuda.default_generators[device.index]
    return torch.mps._get_default_mps_generator() if device.type == "mps" else torch.default_generator


@contextmanager
def forked_generators(device: torch.device) -> Iterator[None]:
    """Put the random state of the host and of the device back afterwards."""
    states = [(generator, generator.get_state()) for generator in (torch.default_generator, generator_of(device))]
    try:
        yield
    finally:
        for generator, state in states:
            generator.set_state(state)
