"""What every store offers, and how a request to one is repeated through an outage."""

import copy
import math
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from scalegnn.errors import OutageError, StorageError
from scalegnn.graph.arrays import Entry
from scalegnn.graph.traffic import Traffic
from scalegnn.progress import say
from scalegnn.urls import shown

if TYPE_CHECKING:
    from tenacity import RetryCallState

_Answer = TypeVar("_Answer")

# A store that has never answered is more likely misnamed than down.
FIRST_CONTACT_SECONDS = 3.0
_answered: set[str] = set()
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 1.0


def row_bytes(entry: Entry) -> int:
    return np.dtype(entry["dtype"]).itemsize * math.prod(entry["shape"][1:])


def chunk_bytes(entry: Entry) -> int:
    return entry["chunk_rows"] * row_bytes(entry)


def total_bytes(entry: Entry) -> int:
    return entry["shape"][0] * row_bytes(entry)


def place_of(entry: Entry, chunk: int) -> tuple[str, int]:
    """The file that holds a chunk, and the chunk's offset in it."""
    if (each := entry.get("piece_chunks")) is None:
        return entry["file"], chunk * chunk_bytes(entry)
    return f"{entry['file']}.{chunk // each}", chunk % each * chunk_bytes(entry)


def span_bytes(entry: Entry, chunks: range) -> int:
    return min(chunks.stop * chunk_bytes(entry), total_bytes(entry)) - chunks.start * chunk_bytes(entry)


class Store(ABC):
    """A place that holds one graph or one run."""

    parallel = 8  # requests at once

    def __init__(self, url: str) -> None:
        self.url, self.traffic, self._interrupted = url, Traffic(), -math.inf

    @abstractmethod
    def get(self, name: str) -> bytes | None:
        """A small object, whole; None if there is none."""

    @abstractmethod
    def read(self, entry: Entry, chunks: range) -> bytes | memoryview:
        """The bytes of some chunks of one file, not yet checked."""

    def name_of(self, entry: Entry, chunk: int) -> str:
        return f"{self.url}/{place_of(entry, chunk)[0]}"

    @contextmanager
    def given_up_on_interrupt(self) -> Iterator[None]:
        """After Ctrl-C, other threads stop repeating their requests."""
        try:
            yield
        except (KeyboardInterrupt, SystemExit):
            self._interrupted = time.monotonic()
            raise


class WritableStore(Store):
    """A store on a server. A request to it is repeated for up to `retry_seconds`."""

    def __init__(self, url: str, retry_seconds: float) -> None:
        super().__init__(shown(url).rstrip("/"))
        self.retry_seconds, self._is_down = retry_seconds, False
        self.identity = self.url  # it tells apart the same URL on two servers

    def with_retry_seconds(self, seconds: float) -> "WritableStore":
        """The same store and connections, for requests that should wait less or more."""
        other = copy.copy(self)
        other.retry_seconds = seconds
        return other

    @abstractmethod
    def _is_transient(self, error: BaseException) -> bool:
        """Whether another try could succeed."""

    @abstractmethod
    def _reason(self, error: BaseException) -> str | None:
        """The error in words that hold no credentials. None if it is a fault of ours, and not the store's."""

    @property
    def _has_answered(self) -> bool:
        ours = f"{self.identity}/"
        return any(ours.startswith(other) or other.startswith(ours) for other in list(_answered))

    @property
    def _patience(self) -> float:
        return self.retry_seconds if self._has_answered else min(self.retry_seconds, FIRST_CONTACT_SECONDS)

    def _request(self, what: str, send: Callable[[], _Answer]) -> _Answer:
        from tenacity import Retrying, retry_if_exception, wait_exponential

        first_failure = None

        def gives_up(state: "RetryCallState") -> bool:
            nonlocal first_failure  # a long transfer may fail late, so the outage counts from there
            first_failure = first_failure or time.monotonic()
            is_ending = self._interrupted > state.start_time or not threading.main_thread().is_alive()
            return is_ending or time.monotonic() - first_failure >= self._patience

        retrying = Retrying(
            retry=retry_if_exception(self._is_transient),
            wait=wait_exponential(_FIRST_PAUSE, max=_LONGEST_PAUSE),
            stop=gives_up,
            before_sleep=self._note_retry,
            reraise=True,
        )
        self.traffic.add(requests=1)
        try:
            answer = retrying(send)
        except Exception as error:
            reason, is_outage = self._reason(error), self._is_transient(error)
            if reason is None:
                raise
        else:
            _answered.add(f"{self.identity}/")
            self._is_down = False
            return answer
        # Raised here so that the library's own error is not chained: its text can hold credentials.
        if not is_outage:
            raise StorageError(f"Cannot {what}: {reason}")
        if self._has_answered:
            raise OutageError(f"Cannot {what}: the store has not answered for {self._patience:g} s ({reason}).")
        raise OutageError(f"Cannot {what}: {reason}. Check the address, the credentials, and that the server runs.")

    def _note_retry(self, state: "RetryCallState") -> None:
        self.traffic.add(requests=1, retries=1)
        if state.attempt_number == 4 and self._has_answered and not self._is_down:
            self._is_down = True
            say(f"{self.url} does not answer. Trying for up to {self._patience:g} s.")

    @abstractmethod
    def swap(self, name: str, expected: bytes | None, content: bytes) -> bool:
        """Write a small object in one step, but only if it now holds `expected` (None: if there is no such object).

        Returns whether it holds `content` afterwards. So a request whose answer was lost can be repeated.
        """

    @abstractmethod
    def delete(self, name: str) -> None:
        """Delete a small object, if it is there."""

    def foreign_names(self) -> list[str]:
        """The names of what lies here and is no part of a graph."""
        return []

    @abstractmethod
    def stored_entry(self, entry: Entry, digest: str, *, is_features: bool) -> Entry:
        """`entry` as it will be stored here, under a name that only this content has."""

    @abstractmethod
    def send(self, entry: Entry, array: np.ndarray, advance: Callable[[int], None], *, again: bool) -> None:
        """Store what is not there yet; or, `again`, all of it."""

    @abstractmethod
    def keep_only(self, entries: Iterable[Entry], replaced: set[str], confirm: Callable[[], None]) -> None:
        """Delete all other arrays: those of uploads that were given up, and the files `replaced`.

        `confirm` is called before each deletion, and raises if another writer has taken over.
        """


class FolderStore(Store):
    """A stored graph in the folder `url`, read in runs and not mapped."""

    parallel = 2

    def get(self, name: str) -> bytes | None:
        return self._read_file(name) if Path(self.url, name).exists() else None

    def read(self, entry: Entry, chunks: range) -> bytes:
        return self._read_file(*place_of(entry, chunks.start), span_bytes(entry, chunks))

    def _read_file(self, name: str, offset: int = 0, size: int = -1) -> bytes:
        self.traffic.add(requests=1)
        try:
            with open(Path(self.url, name), "rb") as file:
                file.seek(offset)
                return file.read(size)
        except OSError as error:
            raise StorageError(f"Cannot read {Path(self.url, name)}: {error.strerror}.") from error
