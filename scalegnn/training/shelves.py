"""Where a run's files lie: in a folder, or in an object store."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import xxhash

from scalegnn.errors import OptionError, OutageError, StorageError
from scalegnn.files import atomic_file, cache_folder, writing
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

    def __init__(self, url: str) -> None:
        from scalegnn.storage.objects import ObjectStore

        if url.startswith(("redis", "valkey")):
            raise OptionError(f"Runs and checkpoints go in a folder or an object store, not in {shown(url)}.")
        self._store = ObjectStore(url, _RETRY_SECONDS)
        self._unsent = Folder(cache_folder() / "unsent" / xxhash.xxh3_64_hexdigest(self._store.url.encode()))
        self._listed: set[str] | None = None

    def __str__(self) -> str:
        return self._store.url

    def create(self) -> None:
        self.names()
        self._send()

    def names(self) -> set[str]:
        try:
            self._listed = set(self._store.sizes())
        except OutageError:
            if self._listed is None:
                raise
            self._store.retry_seconds = 0
        else:
            self._store.retry_seconds = _RETRY_SECONDS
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
        self._send()

    def _send(self) -> None:
        for name in sorted(self._waiting(), reverse=True):  # a run's config.json goes last
            try:
                self._store.put(name, self._unsent.read(name))
            except OutageError as error:
                warn(f"{error} It is kept in {self._unsent}, where a resumed run on this machine will find it.")
                return
            self._unsent.delete(name)
            self._listed = {*(self._listed or ()), name}

    def delete(self, name: str) -> None:
        self._unsent.delete(name)
        with suppress(OutageError):
            if not self._waiting():  # until its successor has arrived, the store needs this one
                self._store.delete(name)


def shelf_at(place: Any) -> Folder | Bucket:
    return Bucket(place) if is_url(place) else Folder(Path(place).expanduser())
