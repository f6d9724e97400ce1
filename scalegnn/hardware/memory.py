"""Measuring memory. Private memory is what no file backs: what gets a process killed."""

import ctypes
import sys
import threading
from contextlib import suppress
from pathlib import Path

import psutil

from scalegnn.hardware.limits import memory_limits
from scalegnn.kernels import buffers

_POLL_SECONDS = 0.01


def resident_bytes() -> tuple[int, int]:
    """This process's (private, mapped) resident memory. Outside Linux all of it counts as private."""
    try:
        status = Path("/proc/self/status").read_bytes()
        anonymous, shared, mapped = (
            int(status.split(key)[1].split()[0]) * 1024 for key in (b"RssAnon:", b"RssShmem:", b"RssFile:")
        )
    except (OSError, IndexError):
        return psutil.Process().memory_info().rss, 0
    return anonymous + shared, mapped


def available_bytes() -> int:
    """What this process could still allocate: the machine's free memory, within a container's limit."""
    return max(0, min(allowed - used for allowed, used in memory_limits()))


def total_bytes() -> int:
    return min(allowed for allowed, _ in memory_limits())


def release_idle() -> None:
    """Give the system back what is allocated and unused: our buffers, pinned ones, and glibc's free lists."""
    buffers.release()
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        with suppress(AttributeError):
            torch._C._host_emptyCache()
    with suppress(OSError, AttributeError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)


class PeakMemory:
    """The peaks of resident memory while a `with` block runs, polled: Linux keeps no private peak."""

    def __init__(self) -> None:
        self.private = self.mapped = 0

    def poll(self) -> None:
        private, mapped = resident_bytes()
        self.private, self.mapped = max(self.private, private), max(self.mapped, mapped)

    def _watch(self) -> None:
        while not self._stop.wait(_POLL_SECONDS):
            self.poll()

    def __enter__(self) -> "PeakMemory":
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="scalegnn-memory", daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._stop.set()
        self._thread.join()
        self.poll()
