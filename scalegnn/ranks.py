"""This process's place among those of one run. Asking joins nothing and imports nothing."""

import os
import sys
from types import ModuleType


def _group() -> ModuleType | None:
    distributed = sys.modules.get("torch.distributed")
    if distributed is None or not hasattr(distributed, "is_initialized"):
        return None
    return distributed if distributed.is_initialized() else None


def _number(name: str, default: int) -> int:
    value = os.environ.get(name, "")
    return int(value) if value.isdecimal() and "RANK" in os.environ and "MASTER_ADDR" in os.environ else default


def world_size() -> int:
    """The number of processes in this run, on all hosts. It is 1 without torchrun or `launch`."""
    return group.get_world_size() if (group := _group()) else _number("WORLD_SIZE", 1)


def rank() -> int:
    """This process's number, counted from 0. scalegnn prints and writes only on rank 0."""
    return group.get_rank() if (group := _group()) else _number("RANK", 0)


def local_size() -> int:
    """The processes that share this host."""
    return _number("LOCAL_WORLD_SIZE", 1)


def local_rank() -> int:
    return _number("LOCAL_RANK", 0)


def may_restart() -> bool:
    """Whether torchrun starts the run again after a failure."""
    return _number("TORCHELASTIC_MAX_RESTARTS", 0) > 0
