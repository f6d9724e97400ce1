"""One writer at a time for a graph or a run in a remote store.

A store cannot tell that a client was killed. So the writer holds a lease: a small object that it takes with a
conditional write, and renews on a thread. A lease that nobody renews may be taken over.
"""

import json
import os
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import psutil

from scalegnn.errors import StorageError, WriterError
from scalegnn.files import WRITER_LOCK, another_writer
from scalegnn.progress import say
from scalegnn.storage.stores import WritableStore

# A waiting writer times the lease on its own clock, so the hosts' clocks need not agree.
RENEW_SECONDS, LAPSE_SECONDS = 5.0, 30.0
_POLLS_A_RENEWAL = 10
# A failed renewal is followed by the next, and a lease that cannot be given back lapses. So neither waits for long.
_BRIEF_RETRY_SECONDS = 1.0
# By process, thread and store.
_held: dict[tuple[int, int, str], "Lease"] = {}
# The tokens of this process's leases that it could not give back, because the store was down.
_abandoned: set[str] = set()


def _process_space() -> str:
    """Names the set of processes that this one can see. A host's name will not do, since containers can share one."""
    try:
        return f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()} {os.readlink('/proc/self/ns/pid')}"
    except OSError:
        return f"{socket.gethostname()} {psutil.boot_time():.0f}"


@dataclass(frozen=True)
class _Holder:
    token: str
    host: str
    process_space: str
    process: int
    renewals: int = 0

    @classmethod
    def parse(cls, content: bytes | None) -> "_Holder":
        """A lease that is missing or cannot be read has a holder with no token."""
        try:
            fields = json.loads(content or b"")
            names = str(fields["token"]), str(fields["host"]), str(fields["process_space"])
            return cls(*names, int(fields["process"]), int(fields["renewals"]))
        except (KeyError, TypeError, ValueError):
            return cls("", "an unknown host", "", 0)

    def to_bytes(self) -> bytes:
        return json.dumps(asdict(self)).encode()

    @property
    def has_ended(self) -> bool:
        """This can be known only where the holder's process can be seen."""
        if self.token in _abandoned:
            return True
        return self.process_space == _process_space() and not psutil.pid_exists(self.process)


class Lease:
    def __init__(self, store: WritableStore) -> None:
        self._store = store
        self._holder = _Holder(uuid.uuid4().hex, socket.gethostname(), _process_space(), os.getpid())
        self._one_renewal, self._is_over = threading.Lock(), threading.Event()
        self._renewer = threading.Thread(target=self._keep_renewing, name="scalegnn-lease", daemon=True)

    def take(self) -> None:
        if (earlier := self._store.get(WRITER_LOCK)) is not None:
            self._wait_for_lapse(earlier)
        if not self._store.swap(WRITER_LOCK, earlier, self._holder.to_bytes()):
            raise another_writer(self._store.url)
        self._renewer.start()

    def _wait_for_lapse(self, content: bytes) -> None:
        holder, deadline = _Holder.parse(content), time.monotonic() + LAPSE_SECONDS
        if not holder.has_ended:
            say(
                f"Process {holder.process} on {holder.host} was writing {self._store.url}. Waiting up to "
                f"{LAPSE_SECONDS:g} s to see whether it still is."
            )
        while not holder.has_ended and time.monotonic() < deadline:
            time.sleep(RENEW_SECONDS / _POLLS_A_RENEWAL)
            if self._store.get(WRITER_LOCK) != content:
                raise another_writer(self._store.url)

    def _renew(self, store: WritableStore) -> bool:
        with self._one_renewal:
            holder = _Holder.parse(content := store.get(WRITER_LOCK))
            if holder.token != self._holder.token:
                return False
            return store.swap(WRITER_LOCK, content, replace(holder, renewals=holder.renewals + 1).to_bytes())

    def _keep_renewing(self) -> None:
        store = self._store.with_retry_seconds(_BRIEF_RETRY_SECONDS)
        while not self._is_over.wait(RENEW_SECONDS):
            with suppress(StorageError):
                self._renew(store)

    def confirm(self) -> None:
        """Call before replacing or deleting anything: a process that was suspended may have lost its lease."""
        # A renewal that timed out can still arrive in the middle of this one, so one failure proves nothing.
        if not self._renew(self._store) and not self._renew(self._store):
            raise self.lost()

    def lost(self) -> WriterError:
        return WriterError(f"Another process has taken over {self._store.url}, so this one has stopped writing to it.")

    def give_back(self) -> None:
        self._is_over.set()
        self._renewer.join()
        store = self._store.with_retry_seconds(_BRIEF_RETRY_SECONDS)
        try:
            if _Holder.parse(store.get(WRITER_LOCK)).token == self._holder.token:
                store.delete(WRITER_LOCK)
        except StorageError:
            _abandoned.add(self._holder.token)


@contextmanager
def leased(store: WritableStore) -> Iterator[Lease]:
    """Be the only writer of `store`, or raise WriterError. A thread that has the lease may ask for it again."""
    key = os.getpid(), threading.get_ident(), store.identity
    if key in _held:
        yield _held[key]
        return
    lease = Lease(store)
    lease.take()
    _held[key] = lease
    try:
        yield lease
    finally:
        del _held[key]
        lease.give_back()
