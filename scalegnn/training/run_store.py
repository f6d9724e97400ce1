"""Where a run's files lie: in a folder, or in an object store."""

import os
import re
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import xxhash

from scalegnn.errors import OptionError, OutageError, StorageError, WriterError
from scalegnn.files import WRITER_LOCK, PathLike, another_writer, atomic_file, cache_folder, sole_writer, writing
from scalegnn.progress import warn
from scalegnn.storage.lease import leased
from scalegnn.storage.objects import ObjectStore
from scalegnn.urls import is_url, shown

# Training does not wait long for a store that is down, since the file is safe on this machine.
_RETRY_SECONDS = 10
CONFIG = "config.json"
_LEFTOVER = re.compile(r"\..+\.(staged-[0-9a-f]{32}|partial-.+)")
_PIECE = re.compile(r"array-[0-9a-f]{32}\.bin")


@dataclass(frozen=True)
class Files:
    """The files of a run. `config` holds the checksums of those that it describes.

    No store replaces several files in one step. So the described files are first written under their staged names,
    then `config` replaces the earlier one, and only then do they get their own names. A reader looks for the staged
    name first, and so finds one whole run wherever the writer was killed. The pieces of large arrays are named after
    their contents, so they need no staging.
    """

    config: bytes
    described: dict[str, bytes]
    pieces: Mapping[str, Callable[[], bytes]] = field(default_factory=dict)


def checksum(content: bytes) -> str:
    return xxhash.xxh3_128_hexdigest(content)


def staged_name(name: str, digest: str) -> str:
    return f".{name}.staged-{digest}"


def piece_name(digest: str) -> str:
    """It sorts before every checkpoint's name, so a checkpoint that had to wait is sent after its pieces."""
    return f"array-{digest}.bin"


def is_piece(name: str) -> bool:
    return _PIECE.fullmatch(name) is not None


def is_leftover(name: str) -> bool:
    """Whether this is a file that a killed writer can leave in a run."""
    return _LEFTOVER.fullmatch(name) is not None or is_piece(name)


class Folder:
    def __init__(self, path: Path) -> None:
        self._path = path

    def __str__(self) -> str:
        return str(self._path)

    def create(self) -> None:
        with writing(self._path):
            self._path.mkdir(parents=True, exist_ok=True)

    def names(self) -> set[str]:
        return {path.name for path in self._path.glob("*")} - {WRITER_LOCK}

    def read(self, name: str) -> bytes:
        if (content := self.get(name)) is None:
            raise StorageError(f"{self._path / name} does not exist.")
        return content

    def get(self, name: str) -> bytes | None:
        """None if there is no such file."""
        try:
            return (self._path / name).read_bytes()
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            raise StorageError(f"Cannot read {self._path / name}: {error.strerror}.") from error

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Be the only writer here, or raise WriterError. A folder that was made for this and stays empty goes."""
        if self._path.is_file():
            raise StorageError(f"{self} is a file, and a folder is to be written there. Choose another name.")
        is_new = not self._path.exists()
        try:
            with sole_writer(self._path, self._path):
                yield
        finally:
            if is_new:
                with suppress(OSError):
                    self._path.rmdir()

    def write(self, name: str, content: bytes) -> None:
        with atomic_file(self._path / name) as partial:
            partial.write_bytes(content)

    def add(self, name: str, content: bytes) -> None:
        """Write a file under a name that must be new."""
        with self.claimed():
            if (self._path / name).exists():
                raise another_writer(self)
            self.write(name, content)

    def replace(self, files: Files, check: Callable[[], None]) -> None:
        """Replace a run's files, in the steps that `Files` describes, unless `check` raises."""
        with self.claimed(), writing(self._path):
            check()
            earlier = self.names()
            try:
                for name, make in files.pieces.items():
                    self.write(name, make())
                for name, content in files.described.items():
                    self.write(staged_name(name, checksum(content)), content)
                self.write(CONFIG, files.config)
            except StorageError:  # the disk may be full, so give the room back
                for name in filter(is_leftover, self.names() - earlier):
                    self.delete(name)
                raise
            for name, content in files.described.items():
                os.replace(self._path / staged_name(name, checksum(content)), self._path / name)
            for name in filter(is_leftover, self.names() - files.pieces.keys()):
                self.delete(name)

    def delete(self, name: str) -> None:
        with writing(self._path):
            (self._path / name).unlink(missing_ok=True)


class Bucket:
    """A file that the store cannot take waits on this machine, counts as there, and is sent with the next."""

    def __init__(self, url: str, patience: float | None = None) -> None:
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
            if name <= max(self._listed or {""}) and not is_piece(name):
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

    def get(self, name: str) -> bytes | None:
        return self._unsent.read(name) if name in self._waiting() else self._store.get(name)

    def read(self, name: str) -> bytes:
        if (content := self.get(name)) is None:
            raise StorageError(f"{self}/{name} does not exist.")
        return content

    @contextmanager
    def claimed(self) -> Iterator[None]:
        with leased(self._store):
            yield

    def add(self, name: str, content: bytes) -> None:
        self._unsent.write(name, content)
        for one in sorted(self._waiting()):
            try:
                is_ours = self._store.put_new(one, self._unsent.read(one))
            except OutageError:
                self._store.retry_seconds = 0  # until the next listing, since more pieces may follow
                if not is_piece(name):
                    warn(
                        f"{self} does not answer, so {name} is kept in {self._unsent}. A resumed run on this machine "
                        "finds it."
                    )
                return
            self._unsent.delete(one)
            if not is_ours:
                raise another_writer(self)
            self._listed = {*(self._listed or ()), one}

    def replace(self, files: Files, check: Callable[[], None]) -> None:
        try:
            with leased(self._store) as lease:
                earlier = self._store.get(CONFIG)
                check()
                for name, make in files.pieces.items():
                    self._store.put(name, make())
                for name, content in files.described.items():
                    self._store.put(staged_name(name, checksum(content)), content)
                lease.confirm()
                if not self._store.swap(CONFIG, earlier, files.config):
                    raise lease.lost()
                for name, content in files.described.items():
                    lease.confirm()
                    self._store.put(name, content)
                for name in filter(is_leftover, self._store.sizes().keys() - files.pieces.keys()):
                    lease.confirm()
                    self._store.delete(name)
        except (OutageError, WriterError) as error:
            (kept := Folder(rescue_folder())).replace(files, lambda: None)
            raise type(error)(f"{error} The run is saved in {kept} instead.") from None

    def delete(self, name: str) -> None:
        self._unsent.delete(name)
        with suppress(OutageError):
            if not self._waiting():  # until its successor has arrived, the store needs this one
                self._store.delete(name)


def rescue_folder() -> Path:
    return cache_folder() / "rescued" / f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:6]}"


def run_store_at(place: PathLike) -> Folder | Bucket:
    return Bucket(str(place)) if is_url(place) else Folder(Path(place).expanduser())
