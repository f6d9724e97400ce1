"""Keeping a mapped file's content while another program writes into the file or cuts it short.

scalegnn replaces a stored graph by renaming, which leaves readers their old files. But `cp`, for one, writes in
place. A mapping then shows the new bytes at once, and reading beyond the new end kills the process.

Linux can hold such a writer back for a reader that has a file lease (see "Leases" in fcntl(2)). The reader uses that
time to copy the file and to map the copy at the same address. A lease needs a local file that the user owns, and holds
a writer for 45 s at most. Otherwise `Guard.check` still notices the change, from the file's size and time.
"""

import ctypes
import mmap
import os
import shutil
import signal
import sys
import tempfile
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO

import numpy as np

from scalegnn.errors import DataError, StorageError
from scalegnn.files import spill_folder

if sys.platform == "linux":
    import fcntl

_POLL_SECONDS = 0.1
_MAP_FIXED = 0x10  # Python's mmap module does not export it


def _stamp(descriptor: int) -> tuple[int, int]:
    status = os.fstat(descriptor)
    return status.st_size, status.st_mtime_ns


class Guard:
    """Watches the `file` of a read-only `mapping`, for as long as the mapping lives."""

    def __init__(self, path: Path, file: IO[bytes], mapping: mmap.mmap) -> None:
        self._path, self._mapping = path, weakref.ref(mapping)
        self._descriptor, self._is_copied = os.dup(file.fileno()), False
        self._stamp = _stamp(self._descriptor)
        self._leaseholder: int | None = None
        # This keeps the guard alive too, since an array can outlive its graph.
        weakref.finalize(mapping, self._close).atexit = False
        if sys.platform == "linux" and _take_lease(self._descriptor):
            self._leaseholder = os.getpid()
            _watcher.add(self)

    def _close(self) -> None:
        self._end_lease()  # or it would last as long as any forked process has the file
        os.close(self._descriptor)

    def _end_lease(self) -> None:
        if self._leaseholder == os.getpid():
            with suppress(OSError):  # the system has ended it already
                fcntl.fcntl(self._descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)

    def check(self, is_intact: Callable[[], bool]) -> None:
        """Raise if the mapping has changed. `is_intact` reads it all, and is asked only if the file's time changed."""
        stamp = _stamp(self._descriptor)
        if self._is_copied or stamp == self._stamp:
            return
        if stamp[0] < self._stamp[0] or not is_intact():
            raise DataError(
                f"{self._path} was overwritten or cut short while the graph was in use. Load the graph again. "
                "`scalegnn import --overwrite` replaces a graph without disturbing its readers."
            )
        self._stamp = stamp

    def let_writer_in(self) -> bool:
        """If a writer waits, move the mapping to a copy and give up the lease. Returns whether the lease is over."""
        if (mapping := self._mapping()) is None:
            return True
        if fcntl.fcntl(self._descriptor, fcntl.F_GETLEASE) == fcntl.F_RDLCK:
            return False
        with suppress(OSError, StorageError):  # with no room for a copy, `check` reports the change
            self._move_to_copy(mapping)
        self._end_lease()
        return True

    def _move_to_copy(self, mapping: mmap.mmap) -> None:
        with tempfile.TemporaryFile(dir=spill_folder()) as copy, open(self._descriptor, "rb", closefd=False) as file:
            file.seek(0)
            shutil.copyfileobj(file, copy)
            copy.flush()
            if _stamp(self._descriptor) == self._stamp:  # or the copy took so long that the writer was let in
                _map_over(mapping, copy.fileno())
                self._is_copied = True


def _take_lease(descriptor: int) -> bool:
    try:
        # The system tells of a writer by a signal. The usual one would end the process, and this one is ignored.
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    except OSError:
        return False
    return True


def _map_over(mapping: mmap.mmap, descriptor: int) -> None:
    """Put another file behind the addresses of `mapping`, in one step, so that other threads can go on reading."""
    call = ctypes.CDLL(None, use_errno=True).mmap
    call.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
    call.restype = ctypes.c_void_p
    address = np.frombuffer(mapping, np.uint8).ctypes.data
    if call(address, len(mapping), mmap.PROT_READ, mmap.MAP_SHARED | _MAP_FIXED, descriptor, 0) != address:
        raise OSError(ctypes.get_errno(), "mmap failed")


class _Watcher:
    """A thread that runs while there are leases. It polls, since only the main thread can handle a signal."""

    def __init__(self) -> None:
        self._guards: set[Guard] = set()
        self._changing = threading.Lock()

    def add(self, guard: Guard) -> None:
        with self._changing:
            if not self._guards:
                threading.Thread(target=self._watch, name="scalegnn-guard", daemon=True).start()
            self._guards.add(guard)

    def _watch(self) -> None:
        while True:
            time.sleep(_POLL_SECONDS)
            with self._changing:
                guards = list(self._guards)
            over = {guard for guard in guards if guard.let_writer_in()}
            with self._changing:
                self._guards -= over
                if not self._guards:
                    return


def _forget_leases() -> None:
    """A forked process has no watching thread, and the leases so far are its parent's."""
    global _watcher
    _watcher = _Watcher()


_watcher = _Watcher()
if sys.platform == "linux":
    os.register_at_fork(after_in_child=_forget_leases)
