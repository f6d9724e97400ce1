"""Where a run's files lie: in a folder, or in an object store."""

import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import xxhash

from scalegnn.errors import OptionError, OutageError, StorageError
from scalegnn.files import PathLike, atomic_file, cache_folder, writing
from scalegnn.progress import warn
from scalegnn.urls import is_url, shown

# Training does not wait long for a store that is down, since the file is safe on this machine.
_RETRY_SECONDS = 10


class Folder:
    def __init__(self, path: Path) -> None:
        self._path = path

    def __str__(self) -> str:
        return str(self._path)

    def create(self) -> None:
        with writing(self._path):
            self._path.mkdir(parents=True, exist_ok=True)

    def names(self) -> set[str]:
        return {path.name for path in self._path.glob("*")}

    def read(self, name: str) -> bytes:
        try:
            return (self._path / name).read_bytes()
        except OSError as error:
            raise StorageError(f"Cannot read {self._path / name}: {error.strerror}.") from error

    def write(self, name: str, content: bytes) -> None:
        with atomic_file(self._path / name) as partial:
            partial.write_bytes(content)

    def delete(self, name: str) -> None:
        with writing(self._path):
            (self._path / name).unlink(missing_ok=True)


class Bucket:
    """A file that the store cannot take waits on this machine, counts as there, and is sent with the next."""

    def __init__(self, url: str, patience: float | None = None) -> None:
        from scalegnn.storage.objects import ObjectStore

        if url.startswith(("redis", "valkey")):
            raise OptionError(f"Runs and checkpoints go in a folder or an object store, not in {shown(url)}.")
        self._patience = _RETRY_SECONDS if patience is None else patience
        self._store = ObjectStore(url, self._patience)
        self._unsent = Folder(cache_folder() / "unsent" / xxhash.xxh3_64_hexdigest(self._store.identity.encode()))
        self._listed: set[str] | None = None

    def __str__(self) -> str:
        return self._store.url

    def create(self) -> None:
        """What waits here is stale if the store has that name, or a later one: another machine has gone on."""
        self.names()
        for name in self._waiting():
            if name <= max(self._listed or {""}):
                warn(f"{self} has moved on since {name} could not be sent to it, so that file is dropped.")
                self._unsent.delete(name)

    def names(self) -> set[str]:
        try:
            self._listed, self._store.retry_seconds = set(self._store.sizes()), self._patience
        except OutageError:
            if self._listed is None:
                raise
            self._store.retry_seconds = 0
        return self._listed | self._waiting()

    def _waiting(self) -> set[str]:
        return {name for name in self._unsent.names() if not name.startswith(".")}

    def read(self, name: str) -> bytes:
        content = self._unsent.read(name) if name in self._waiting() else self._store.get(name)
        if content is None:
            raise StorageError(f"{self}/{name} does not exist.")
        return content

    def write(self, name: str, content: bytes) -> None:
        self._unsent.write(name, content)
        for one in sorted(self._waiting()):
            try:
                self._store.put(one, self._unsent.read(one))
            except OutageError:
                warn(
                    f"{self} does not answer, so {name} is kept in {self._unsent}. A resumed run on this machine "
                    "finds it."
                )
                return
            self._unsent.delete(one)
            self._listed = {*(self._listed or ()), one}

    def replace(self, files: dict[str, bytes], check: Callable[[], None]) -> None:
        """The last of `files` describes the others, so it goes first and comes back last."""
        try:
            check()
            self._store.delete(list(files)[-1])
            for name, content in files.items():
                self._store.put(name, content)
        except OutageError as error:
            kept = Folder(rescue_folder())
            for name, content in files.items():
                kept.write(name, content)
            raise OutageError(f"{error} The run is saved in {kept} instead.") from None

    def delete(self, name: str) -> None:
        self._unsent.delete(name)
        with suppress(OutageError):
            if not self._waiting():  # until its successor has arrived, the store needs this one
                self._store.delete(name)


def rescue_folder() -> Path:
    return cache_folder() / "rescued" / f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:6]}"


def run_store_at(place: PathLike) -> Folder | Bucket:
    return Bucket(str(place)) if is_url(place) else Folder(Path(place).expanduser())
