"""What every store offers, and how a request to one is repeated through an outage."""

import itertools
import math
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from scalegnn.errors import OutageError, StorageError
from scalegnn.graph.traffic import Traffic
from scalegnn.progress import say
from scalegnn.urls import shown

# An array's entry in a manifest.
Entry = dict[str, Any]
_Answer = TypeVar("_Answer")

# A store that has never answered is more likely misnamed than down.
FIRST_CONTACT_SECONDS = 3.0
_answered: set[str] = set()
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 1.0


def chunk_bytes(entry: Entry) -> int:
    return entry["chunk_rows"] * np.dtype(entry["dtype"]).itemsize * math.prod(entry["shape"][1:])


def total_bytes(entry: Entry) -> int:
    return np.dtype(entry["dtype"]).itemsize * math.prod(entry["shape"])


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

    def __init__(self, url: str, retry_seconds: float) -> None:
        self.url, self.traffic = shown(url).rstrip("/"), Traffic()
        self.retry_seconds, self._interrupted = retry_seconds, -math.inf
        self._is_down = False

    @abstractmethod
    def get(self, name: str) -> bytes | None:
        """A small object, whole; None if there is none."""

    @abstractmethod
    def read(self, entry: Entry, chunks: range) -> Any:
        """The bytes of some chunks of one file, not yet checked."""

    @property
    def identity(self) -> str:
        """It tells apart the same URL on two servers."""
        return self.url

    @property
    def _has_answered(self) -> bool:
        return any(
            f"{self.identity}/".startswith(one) or one.startswith(f"{self.identity}/") for one in list(_answered)
        )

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

    def _passing(self, error: Exception) -> str | None:
        """The reason, if another try could succeed."""
        return None

    def _refusal(self, error: Exception) -> str | None:
        """The reason, if the error is the store's and not a fault of ours."""
        return None

    def _request(self, what: str, send: Callable[[], _Answer]) -> _Answer:
        """A library's own error is never chained, since its text can hold credentials."""
        start, began = None, time.monotonic()
        for attempt in itertools.count():
            try:
                self.traffic.add(requests=1, retries=int(attempt > 0))
                answer = send()
                _answered.add(f"{self.identity}/")
                self._is_down = False
                return answer
            except Exception as error:
                reason, refusal = self._passing(error), self._refusal(error)
                if reason is None and refusal is None:
                    raise
            if reason is None:
                raise StorageError(f"Cannot {what}: {refusal}")
            start = start or time.monotonic()
            patience = self.retry_seconds if self._has_answered else min(self.retry_seconds, FIRST_CONTACT_SECONDS)
            if (
                time.monotonic() - start >= patience
                or self._interrupted > began
                or not threading.main_thread().is_alive()
            ):
                break
            if attempt == 3 and self._has_answered and not self._is_down:
                self._is_down = True
                say(f"{self.url} does not answer. Trying for up to {patience:g} s.")
            time.sleep(min(_LONGEST_PAUSE, _FIRST_PAUSE * 2 ** min(attempt, 10)))
        if self._has_answered:
            raise OutageError(f"Cannot {what}: the store has not answered for {patience:g} s ({reason}).")
        raise OutageError(f"Cannot {what}: {reason}. Check the address, the credentials, and that the server runs.")


class WritableStore(Store):
    @abstractmethod
    def put(self, name: str, content: bytes) -> None:
        """A small object appears whole or not at all."""

    @abstractmethod
    def others(self) -> list[str]:
        """The names of what lies here and is no part of a graph."""

    @abstractmethod
    def named(self, entry: Entry, digest: str, *, is_features: bool) -> Entry:
        """`entry` as it will be stored here, under a name that only this content has."""

    @abstractmethod
    def send(self, entry: Entry, array: np.ndarray, advance: Callable[[int], None], *, again: bool) -> None:
        """Store what is not there yet; or, `again`, all of it."""

    def expect(self, entries: Iterable[Entry]) -> None:
        """Before these are sent."""

    @abstractmethod
    def keep_only(self, entries: Iterable[Entry], replaced: set[str]) -> None:
        """Delete all other arrays: those of uploads that were given up, and the files `replaced`."""


class FolderStore(Store):
    """A stored graph on a disk, read in runs and not mapped."""

    parallel = 2

    def __init__(self, folder: Path) -> None:
        super().__init__("", 0)
        self.url, self._folder = str(folder), folder

    def get(self, name: str) -> bytes | None:
        path = self._folder / name
        return self._request(f"read {path}", path.read_bytes) if path.exists() else None

    def read(self, entry: Entry, chunks: range) -> bytes:
        name, offset = place_of(entry, chunks.start)

        def send() -> bytes:
            with open(self._folder / name, "rb") as file:
                file.seek(offset)
                return file.read(span_bytes(entry, chunks))

        return self._request(f"read {self._folder / name}", send)

    def _refusal(self, error: Exception) -> str | None:
        return f"{error.strerror}." if isinstance(error, OSError) else None
