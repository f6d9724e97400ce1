"""The disk cache: a folder for each version of a graph, within one bound that ranks and runs share."""

import gc
import os
import re
import shutil
import uuid
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import filelock

from scalegnn.errors import OptionError, StorageError
from scalegnn.files import PathLike, cache_folder, locked, remove, writing
from scalegnn.progress import format_bytes
from scalegnn.urls import is_url

# Nothing else in the user's folder is counted or deleted.
_FOLDER = re.compile(r"graph-[0-9a-f]{32}")
_USERS = "users"


def _bytes_in(folder: Path) -> int:
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(OSError):
                total += os.stat(os.path.join(parent, name)).st_size
    return total


def _claims(folder: Path) -> list[int]:
    """The bytes that each living user of a folder may fill. A user holds a lock, which a crash frees."""
    found = []
    for path in (folder / _USERS).glob("*.lock"):
        try:
            with filelock.FileLock(path, timeout=0):
                pass
            path.unlink(missing_ok=True)
        except filelock.Timeout:
            found.append(int(path.name.partition("-")[0]))
    return found


class Cache:
    """Without a `size`, it may take half of the room on its disk."""

    def __init__(self, root: PathLike | None, size: int | None) -> None:
        if is_url(root):
            raise OptionError("`cache_dir` is a folder on this machine, and not a URL.")
        self.root = Path(root).expanduser().resolve() if root else cache_folder() / "remote"
        with writing(self.root):
            self.root.mkdir(parents=True, exist_ok=True)
        self.size = size or (shutil.disk_usage(self.root).free + sum(map(_bytes_in, self._folders()))) // 2

    def _folders(self) -> list[Path]:
        return [path for path in self.root.iterdir() if _FOLDER.fullmatch(path.name)]

    def claim(self, key: str, size: int, wanted: Callable[[str], bool]) -> Path:
        """A folder that may hold `size` bytes for as long as this object lives, and only `wanted` files.

        Graphs that no run is using make room, the longest unused first.
        """
        folder = self.root / f"graph-{key}"
        with locked(self.root / "cache"), writing(folder):
            (folder / _USERS).mkdir(parents=True, exist_ok=True)
            if not self._make_room(folder, size, wanted):
                gc.collect()  # a graph of this process may be garbage
                if not self._make_room(folder, size, wanted):
                    raise StorageError(
                        f"The cache in {self.root} may hold {format_bytes(self.size)}, and other graphs or runs "
                        f"that are in use leave less than the {format_bytes(size)} that this one needs. Raise "
                        "`cache_size`, or choose another `cache_dir`."
                    )
            lock = filelock.FileLock(folder / _USERS / f"{size}-{uuid.uuid4().hex}.lock", thread_local=False)
            lock.acquire()
            weakref.finalize(self, lock.release)
            os.utime(folder / _USERS)
        return folder

    def _make_room(self, claimed: Path, size: int, wanted: Callable[[str], bool]) -> bool:
        if not (living := _claims(claimed)):
            for path in list(claimed.iterdir()):
                if path.name != _USERS and not wanted(path.name):
                    remove(path)
        if (size := size + sum(set(living) - {size})) > self.size:  # a run with another cache size keeps other files
            return False
        others = sorted(set(self._folders()) - {claimed}, key=_last_use)
        claims = {folder: _claims(folder) for folder in others}
        taken = {folder: max([_bytes_in(folder), *claims[folder]]) for folder in others}
        for folder in others:
            if size + sum(taken.values()) > self.size and not claims[folder]:
                shutil.rmtree(folder, ignore_errors=True)
                del taken[folder]
        return size + sum(taken.values()) <= self.size


def _last_use(folder: Path) -> float:
    return (folder / _USERS).stat().st_mtime if (folder / _USERS).exists() else 0
