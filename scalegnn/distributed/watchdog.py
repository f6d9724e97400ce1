"""Noticing that another rank has failed, and saying which.

Each rank writes a heartbeat to the run's store. A collective fails at once if a process on its other end has died,
but says nothing of which; and it waits for ever on a host that has vanished, or on a rank that has raised.
"""

import itertools
import os
import socket
import sys
import threading
import time
from contextlib import suppress
from datetime import timedelta

import torch.distributed as dist

_BEAT_SECONDS = 0.5
# A rank that is silent for this long while it trains is taken for dead; or for the second, once a collective fails.
_SILENT_SECONDS, _DIAGNOSIS_SECONDS = 30, 4
# The time that the main thread gets to end by itself, before the process is ended for it.
_GRACE_SECONDS = 10


class Watchdog:
    """`call` numbers the collective call that this rank is in. All ranks make the same calls, in the same order."""

    def __init__(self, prefix: str, rank: int, size: int) -> None:
        self._host, self._rank, self._size = os.environ["MASTER_ADDR"], rank, size
        port, timeout = int(os.environ["MASTER_PORT"]), timedelta(seconds=_SILENT_SECONDS)
        connection = dist.TCPStore(self._host, port, timeout=timeout, use_libuv=False)  # Windows has no libuv
        self._store = dist.PrefixStore(prefix, connection)
        self._store.set(f"name/{rank}", f"Rank {rank} (process {os.getpid()} on {socket.gethostname()})")
        self._store.set(f"beat/{rank}", "")
        self.call: int | None = None
        self._is_steady, self._beats = False, itertools.count()
        self._heard, self._failure, self._stop = time.monotonic(), (-1, "", 0.0), threading.Event()
        self._threads = [
            threading.Thread(target=job, name="scalegnn-watchdog", daemon=True) for job in (self._beat, self._enforce)
        ]
        for thread in self._threads:
            thread.start()

    def close(self) -> None:
        self._stop.set()
        for thread in self._threads:
            thread.join(2 * _BEAT_SECONDS)

    def set_steady(self, steady: bool) -> None:
        """Only a steady rank is judged by its silence: it runs nothing that keeps the heartbeat from running."""
        if steady != self._is_steady:
            self._is_steady = steady
            with suppress(RuntimeError):
                self._pulse()

    def _pulse(self) -> None:
        self._store.set(f"beat/{self._rank}", f"{next(self._beats)}{' steady' if self._is_steady else ''}")

    def _name(self, rank: int) -> str:
        return self._store.get(f"name/{rank}").decode()

    def _beat(self) -> None:
        """Each rank watches the next, so the store's work grows only linearly."""
        watched, last, since = (self._rank + 1) % self._size, b"", time.monotonic()
        with suppress(RuntimeError):  # the store is gone, which `_enforce` will notice
            while not self._stop.wait(_BEAT_SECONDS):
                call = self.call
                self._pulse()
                if (beat := self._store.get(f"beat/{watched}")) != last:
                    last, since = beat, time.monotonic()
                self._heard = time.monotonic()
                if call is not None and last.endswith(b"steady") and self._heard - since > _SILENT_SECONDS:
                    self._report(call, f"{self._name(watched)} has not answered for {_SILENT_SECONDS} s.")
                if call is not None and self._failure[0] != call and self._store.check([f"failure/{call}"]):
                    self._failure = call, self._store.get(f"failure/{call}").decode(), time.monotonic()

    def _enforce(self) -> None:
        """A thread of its own, since a call to a vanished store can block."""
        silent = 0.0
        while not self._stop.wait(_BEAT_SECONDS):
            call, message, when = self._failure
            # Counted in beats, so that a time in which this whole process stood still does not count.
            silent = silent + _BEAT_SECONDS if time.monotonic() - self._heard > 4 * _BEAT_SECONDS else 0
            if self.call is not None and silent > _SILENT_SECONDS:
                message = self._lost_store()
            elif self.call != call or time.monotonic() - when < _GRACE_SECONDS:
                continue
            print(f"Error: {message} Rank {self._rank} ends too.", file=sys.stderr, flush=True)
            os._exit(1)

    def _lost_store(self) -> str:
        return f"Rank 0's host, {self._host}, no longer answers."

    def _report(self, call: int, message: str) -> str:
        """The first report stands: later ones are its consequences."""
        return self._store.compare_set(f"failure/{call}", "", message).decode()

    def report_own(self, error: BaseException) -> None:
        with suppress(RuntimeError):
            if self.call is not None:
                self._report(self.call, f"{self._name(self._rank)} raised {type(error).__name__}: {str(error)[:500]}")

    def diagnose(self) -> str | None:
        """After a collective has failed: what happened to whom. None if all ranks are well."""
        call, others = self.call or 0, [rank for rank in range(self._size) if rank != self._rank]
        try:
            before = {rank: self._store.get(f"beat/{rank}") for rank in others}
            deadline = time.monotonic() + _DIAGNOSIS_SECONDS
            while time.monotonic() < deadline and not self._store.check([f"failure/{call}"]):
                time.sleep(0.1)
            silent = [self._name(rank) for rank in others if self._store.get(f"beat/{rank}") == before[rank]]
            if not silent and not self._store.check([f"failure/{call}"]):
                return None
            return self._report(call, f"{', '.join(silent)} ended, or was killed, while the others went on.")
        except RuntimeError:
            return self._lost_store()
