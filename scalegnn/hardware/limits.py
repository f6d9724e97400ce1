"""The cores and memory that this process may really use: a container's limits, and those of `ulimit -d`."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

_CGROUP, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def _groups(controller: str) -> Iterator[Path]:
    """This process's control group and those above it, in version 2 or 1. Any of them can hold the limit."""
    with suppress(OSError, ValueError):
        for line in _MEMBERSHIP.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                root, group = _CGROUP / controller if controllers else _CGROUP, Path(path.lstrip("/"))
                yield from (root / part for part in (group, *group.parents))


def _words(folder: Path, *names: str) -> list[str]:
    return [word for name in names if (folder / name).exists() for word in (folder / name).read_text().split()]


def allowed_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for folder in _groups("cpu"):
        with suppress(OSError, ValueError):  # no such controller, or "max"
            quota, period = map(int, _words(folder, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"))
            if quota > 0:
                cores = min(cores, math.ceil(quota / period))
    return cores


def threads_each(processes: int) -> int:
    return max(1, min(allowed_cores(), psutil.cpu_count(logical=False) or allowed_cores()) // processes)


def limit_threads() -> None:
    """torch counts the host's cores, and not a container's. A count that the user has set stays."""
    import torch

    untouched = torch.get_num_threads() in (psutil.cpu_count(logical=False), psutil.cpu_count())
    if untouched and "OMP_NUM_THREADS" not in os.environ and allowed_cores() < torch.get_num_threads():
        torch.set_num_threads(allowed_cores())


def memory_limits() -> Iterator[tuple[int, int]]:
    """(allowed, used) for each limit. The page cache does not count as used, since it gives way."""
    machine = psutil.virtual_memory()
    yield machine.total, machine.total - machine.available
    for folder in _groups("memory"):
        with suppress(OSError, ValueError):
            (limit,) = map(int, _words(folder, "memory.max", "memory.limit_in_bytes"))
            words = _words(folder, "memory.stat")
            held = dict(zip(words[::2], map(int, words[1::2]), strict=True))
            yield limit, held.get("anon", held.get("total_rss", 0)) + held.get("total_shmem", held.get("shmem", 0))
    with suppress(AttributeError, psutil.Error):  # outside Linux
        process = psutil.Process()
        if (limit := process.rlimit(psutil.RLIMIT_DATA)[0]) != psutil.RLIM_INFINITY:
            yield limit, process.memory_info().data
