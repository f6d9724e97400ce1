"""Atomic writes, locks, and the folders that scalegnn keeps its own files in."""

import getpass
import glob
import json
import os
import shutil
import socket
import stat
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock
import psutil
import xxhash
from platformdirs.unix import Unix

from scalegnn.errors import DataError, StorageError, WriterError

PathLike = str | os.PathLike[str]
JsonObject = dict[str, Any]

WRITER_LOCK = ".writer.lock"
# The folders that `sole_writer` has locked, each with its process and thread.
_held: set[tuple[int, int, Path]] = set()


def short_hash(identity: object) -> str:
    """16 hex digits that change whenever the repr of `identity` does, to name a file by."""
    return xxhash.xxh3_64_hexdigest(repr(identity).encode())


def long_hash(identity: object) -> str:
    return xxhash.xxh3_128_hexdigest(repr(identity).encode())


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a failed write, such as on a full disk, into an error that names `path`."""
    try:
        yield
    except OSError as error:
        raise StorageError(
            f"Cannot write {path}: {error.strerror or error}. Free some space or choose another place."
        ) from error


@contextmanager
def atomic_file(path: Path) -> Iterator[Path]:
    """Yield a temporary path that becomes `path` when the block ends without an error."""
    with _staged(path) as partial:
        yield partial
        _sync(partial)
        os.replace(partial, path)


@contextmanager
def atomic_folder(path: Path, *, owned: Callable[[Path], set[str]]) -> Iterator[Path]:
    """Yield a temporary folder that becomes `path` when the block ends without an error.

    `owned(path)` names the files of an existing folder that may be replaced; any other stops the write.
    """
    path = path.resolve()
    with claimed_folder(path) as staging, writing(path):
        check_replaceable(path, owned)
        partial, previous = staging / "new", staging / "previous"
        try:
            partial.mkdir()
            yield partial
            for file in partial.iterdir():
                _sync(file)
            check_replaceable(path, owned)
            # A folder cannot be renamed over a full one. Readers keep their mappings of the old files.
            if path.exists():
                path.rename(previous)
            partial.rename(path)
        finally:
            _clear_staging(path)


def _staging_of(path: Path) -> Path:
    return path.parent / f".{path.name}.partial"


def _clear_staging(path: Path) -> None:
    """If a writer has moved the earlier folder away and has put none in its place, the earlier one comes back."""
    partial, previous = _staging_of(path) / "new", _staging_of(path) / "previous"
    remove(partial)
    if previous.exists():
        # It is renamed before it is deleted, so that half of it can never come back.
        previous.rename(partial if path.exists() else path)
        remove(partial)


@contextmanager
def claimed_folder(path: Path) -> Iterator[Path]:
    """Be the only process that may call `atomic_folder(path)`. Yields the hidden folder that it works in."""
    staging = _staging_of(resolved := path.resolve())
    try:
        with sole_writer(staging, path):
            with writing(path):
                _clear_staging(resolved)
            yield staging
    finally:
        with suppress(OSError):
            staging.rmdir()


def restore_folder(path: Path) -> None:
    """For a reader: bring back a folder whose writer was killed between the two renames that replace it."""
    if not os.path.exists(path) and os.path.exists(_staging_of(path.resolve()) / "previous"):
        with claimed_folder(path):
            pass


def another_writer(place: object) -> WriterError:
    return WriterError(f"Another process is writing {place}. Wait until it has ended, or choose another name.")


@contextmanager
def sole_writer(folder: Path, place: Path) -> Iterator[None]:
    """Hold the lock in `folder`, or raise WriterError for `place` if another process or thread does.

    The system frees the lock of a process that is killed. A thread that has the lock may ask for it again.
    """
    key = os.getpid(), threading.get_ident(), folder.resolve()
    if key in _held:
        yield
        return
    with writing(place):
        try:
            lock = _lock_at(folder / WRITER_LOCK) or _lock_at(folder / WRITER_LOCK)
        except filelock.Timeout:
            lock = None
    if lock is None:
        raise another_writer(place)
    with ExitStack() as ending:
        ending.callback(lock.release)
        ending.callback(remove, key[2] / WRITER_LOCK)
        ending.callback(_held.discard, key)
        _held.add(key)
        yield


def _lock_at(path: Path) -> filelock.BaseFileLock | None:
    """None if the last holder deleted the file or its folder just now. A lock on a deleted file keeps nobody out."""
    lock = filelock.FileLock(path, timeout=0)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileNotFoundError), open(path, "ab") as earlier:  # while it is open, no new file gets its number
            lock.acquire()
            if os.path.samestat(path.stat(), os.fstat(earlier.fileno())):
                return lock
    except FileExistsError as error:  # pathlib also raises this for a folder that goes while it looks
        with suppress(FileNotFoundError):
            if not stat.S_ISDIR(os.lstat(error.filename).st_mode):
                raise
    lock.release()
    return None


def check_replaceable(path: Path, owned: Callable[[Path], set[str]]) -> None:
    if not path.exists():
        return
    if not path.is_dir():
        raise StorageError(f"{path} is a file, and a folder is to be written there. Choose another name.")
    others = sorted({file.name for file in path.iterdir()} - owned(path) - {".DS_Store", WRITER_LOCK})
    if others:
        raise StorageError(f"{path} holds {others[0]!r}, which would be lost. Choose a new or empty folder.")
    if path.samefile("."):
        raise StorageError(f"{path} is the working folder, which cannot be replaced. Name a folder inside it.")


@contextmanager
def _staged(path: Path) -> Iterator[Path]:
    prefix = f".{path.name}.partial-{socket.gethostname()}-"
    partial = path.with_name(f"{prefix}{os.getpid()}")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        for leftover in path.parent.glob(glob.escape(prefix) + "*"):
            pid = leftover.name.removeprefix(prefix)
            if leftover == partial or (pid.isdigit() and not psutil.pid_exists(int(pid))):
                remove(leftover)
        try:
            yield partial
        finally:
            remove(partial)


def _sync(file: Path) -> None:
    if file.is_file():
        with open(file, "rb+") as stream:
            os.fsync(stream.fileno())


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        with suppress(OSError):
            path.unlink()


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Let one process at a time make `path`."""
    lock = filelock.FileLock(path.with_name(f".{path.name}.lock"))
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def read_document(path: Path, *, kind: str, version: int) -> JsonObject:
    """Read a JSON file that declares `"format": kind` and a version no newer than `version`."""
    try:
        content = path.read_bytes()
    except OSError as error:
        raise StorageError(f"Cannot read {path}: {error.strerror}.") from error
    return parse_document(content, str(path), kind=kind, version=version)


def parse_document(content: bytes, path: str, *, kind: str, version: int) -> JsonObject:
    try:
        document = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise DataError(f"{path} is not valid JSON ({error}). Write it again.") from error
    if not isinstance(document, dict) or document.get("format") != kind:
        raise DataError(f"{path} is not a {kind} file.")
    if document.get("version") not in range(1, version + 1):
        raise DataError(
            f"{path} has format version {document.get('version')!r}, and this scalegnn reads up to "
            f"{version}. Upgrade scalegnn."
        )
    return document


def cache_folder() -> Path:
    """Where downloads and imported graphs go: $SCALEGNN_HOME, else the user's cache, else temporary space."""
    if chosen := os.environ.get("SCALEGNN_HOME"):
        return Path(chosen).expanduser()
    if _writable(usual := Unix("scalegnn").user_cache_path):  # on every system, since users' caches are there
        return usual
    user = os.getuid() if hasattr(os, "getuid") else getpass.getuser()
    return Path(tempfile.gettempdir()) / f"scalegnn-{user}"


def spill_folder() -> Path:
    """A writable folder on a real disk: spilling to tmpfs would use the memory that it is meant to save."""
    if chosen := os.environ.get("SCALEGNN_SPILL"):
        candidates = [Path(chosen).expanduser()]
    else:
        candidates = [cache_folder(), Path(tempfile.gettempdir()), Path("/var/tmp"), Path.cwd()]
    for folder in candidates:
        if _writable(folder) and not _in_memory(folder):
            return folder
    raise StorageError(
        f"There is nowhere to spill to: {', '.join(map(str, candidates))} cannot be written or is held in "
        "memory. Set SCALEGNN_SPILL to a folder on a disk."
    )


def _writable(folder: Path) -> bool:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        return False
    return True


def _in_memory(folder: Path) -> bool:
    folder = folder.resolve()
    mounts = [mount for mount in psutil.disk_partitions(all=True) if folder.is_relative_to(mount.mountpoint)]
    mounts.sort(key=lambda mount: len(mount.mountpoint))
    return bool(mounts) and mounts[-1].fstype in ("tmpfs", "ramfs", "devtmpfs")
