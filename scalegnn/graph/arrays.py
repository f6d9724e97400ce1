"""One array of a stored graph: raw little-endian rows in a file, with a checksum for each chunk of rows."""

import math
import mmap
import os
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, TypedDict

import numpy as np
import xxhash
from numpy.typing import DTypeLike

from scalegnn.errors import DataError, StorageError
from scalegnn.files import spill_folder, writing
from scalegnn.graph.guard import Guard

# Object stores reach their full rate from about this much a request, and a read wastes up to one at each end.
_CHUNK_BYTES = 1 << 20
_LEAST_SCRATCH_BYTES = 256 << 20


class Entry(TypedDict, total=False):
    """What a manifest says of one array."""

    file: str
    dtype: str
    shape: list[int]
    chunk_rows: int
    xxh3_64: list[str]  # the checksum of each chunk
    piece_chunks: int  # in an object store, a large array is cut into files of so many chunks
    by_row: bool  # in Redis, each row of features has a key


def _chunk_rows(dtype: np.dtype, row_shape: tuple[int, ...]) -> int:
    return max(1, _CHUNK_BYTES // max(1, dtype.itemsize * math.prod(row_shape)))


def checksums(array: np.ndarray, chunk_rows: int | None = None) -> list[str]:
    step = chunk_rows or _chunk_rows(array.dtype, array.shape[1:])
    chunks = (array[start : start + step] for start in range(0, len(array), step))
    return [xxhash.xxh3_64_hexdigest(chunk.reshape(-1).data) for chunk in chunks]


class _ArrayWriter:
    """Appends rows to a file. Plain writes, unlike a mapping, report a full disk as an error."""

    def __init__(self, path: Path, dtype: DTypeLike, row_shape: tuple[int, ...]) -> None:
        self._path, self._dtype, self._row_shape = path, np.dtype(dtype).newbyteorder("<"), row_shape
        self._chunk_rows = _chunk_rows(self._dtype, row_shape)
        self._hashes: list[xxhash.xxh3_64] = []
        self.rows = 0
        path.touch()

    def append(self, rows: np.ndarray) -> None:
        with open(self._path, "ab") as file:
            while len(rows):
                room = -self.rows % self._chunk_rows
                if room == 0:
                    room = self._chunk_rows
                    self._hashes.append(xxhash.xxh3_64())
                piece, rows = np.ascontiguousarray(rows[:room], self._dtype), rows[room:]
                self._hashes[-1].update(piece.reshape(-1).data)
                file.write(piece.reshape(-1).data)
                self.rows += len(piece)

    def entry(self) -> Entry:
        sums = [one.hexdigest() for one in self._hashes]
        return _entry(self._path.name, self._dtype, (self.rows, *self._row_shape), sums)


def _continued(chunks: Iterable[Mapping[str, np.ndarray]]) -> Iterator[tuple[str, np.ndarray]]:
    """Each chunk's arrays. Its `indptr` goes on from the last: [0, 2, 3], [0, 1] becomes [0, 2, 3], [4]."""
    filled = 0
    for number, chunk in enumerate(chunks):
        for name, array in chunk.items():
            if name.endswith("indptr"):
                yield name, array[1:] + filled if number else array
                filled += int(array[-1])
            else:
                yield name, array


def write_arrays(folder: Path, chunks: Iterable[Mapping[str, np.ndarray]], prefix: str = "") -> dict[str, Entry]:
    """Join the arrays of one or more chunks of rows, in a file for each name."""
    writers: dict[str, _ArrayWriter] = {}
    for name, array in _continued(chunks):
        if name not in writers:
            writers[name] = _ArrayWriter(folder / f"{prefix}{name}.bin", array.dtype, array.shape[1:])
        writers[name].append(array)
    return {name: writer.entry() for name, writer in writers.items()}


def join_arrays(chunks: Iterable[Mapping[str, np.ndarray]]) -> dict[str, np.ndarray]:
    """`write_arrays`, in memory."""
    pieces: dict[str, list[np.ndarray]] = {}
    for name, array in _continued(chunks):
        pieces.setdefault(name, []).append(array)
    return {name: np.concatenate(pieces.pop(name)) for name in list(pieces)}


def _entry(file: str, dtype: np.dtype, shape: tuple[int, ...], sums: list[str]) -> Entry:
    chunk_rows = _chunk_rows(dtype, shape[1:])
    return {"file": file, "dtype": dtype.name, "shape": list(shape), "chunk_rows": chunk_rows, "xxh3_64": sums}


def describe_array(file: str, array: np.ndarray) -> Entry:
    return _entry(file, array.dtype, array.shape, checksums(array))


def map_for_writing(file: IO[bytes], shape: tuple[int, ...], dtype: DTypeLike = np.float32) -> np.ndarray:
    """An empty file as an array. The mapping outlives the file object."""
    size = np.dtype(dtype).itemsize * math.prod(shape)
    if hasattr(os, "posix_fallocate"):  # else a full disk would show only as SIGBUS, in mid-write
        os.posix_fallocate(file.fileno(), 0, size)
    file.truncate(size)
    return np.frombuffer(_map(file, mmap.ACCESS_WRITE), dtype).reshape(shape)


def scratch_array(count: int, dtype: DTypeLike, least_bytes: int | None = None) -> np.ndarray:
    """Uninitialised. A large one lies in an unnamed file, and so takes no private memory."""
    if count * np.dtype(dtype).itemsize < (_LEAST_SCRATCH_BYTES if least_bytes is None else least_bytes):
        return np.empty(count, dtype)
    with writing(folder := spill_folder()), tempfile.TemporaryFile(dir=folder) as file:
        return map_for_writing(file, (count,), dtype)


@dataclass(frozen=True, eq=False)
class MappedArray:
    path: Path
    array: np.ndarray
    chunk_rows: int
    checksums: list[str]
    guard: Guard | None = None

    def verify(self) -> None:
        found = checksums(self.array, self.chunk_rows)
        for number, (one, other) in enumerate(zip(found, self.checksums, strict=True)):
            if one != other:
                raise DataError(
                    f"{self.path} is damaged: chunk {number} fails its checksum. Delete {self.path.parent} "
                    "and import or copy the graph again."
                )

    def check_unchanged(self) -> None:
        if self.guard is not None:
            self.guard.check(lambda: checksums(self.array, self.chunk_rows) == self.checksums)


def check_entry(entry: Entry, dtypes: tuple[str, ...], ranks: tuple[int, ...]) -> None:
    """A malformed entry raises KeyError, TypeError or ValueError, for the manifest's reader to report."""
    shape, chunk_rows = entry["shape"], entry["chunk_rows"]
    counts = [*shape, chunk_rows - 1, entry.get("piece_chunks", 1) - 1]
    if (
        not re.fullmatch(r"\w[\w.-]*", entry["file"])
        or entry["dtype"] not in dtypes
        or len(shape) not in ranks
        or not all(type(count) is int and count >= 0 for count in counts)
        or len(entry["xxh3_64"]) != -(-shape[0] // chunk_rows)
    ):
        raise ValueError(f"the entry for {entry['file']!r} is invalid")


def map_array(folder: Path, entry: Entry, *, guarded: bool = False) -> MappedArray:
    """Map the array that a checked entry describes, read-only, without reading it.

    A file that other programs might write to should be `guarded`.
    """
    path, shape, chunk_rows = folder / entry["file"], tuple(entry["shape"]), entry["chunk_rows"]
    dtype = np.dtype(entry["dtype"]).newbyteorder("<")
    size = math.prod(shape) * dtype.itemsize
    try:
        with open(path, "rb") as file:
            if (found := os.fstat(file.fileno()).st_size) != size:
                raise DataError(f"{path} has {found} bytes, and should have {size}. Import or copy the graph again.")
            data = _map(file, mmap.ACCESS_READ) if size else None
            guard = Guard(path, file, data) if guarded and data is not None else None
    except OSError as error:
        raise StorageError(f"Cannot read {path}: {error.strerror}. Import or copy the graph again.") from error
    array = np.frombuffer(data or b"", dtype).reshape(shape)
    return MappedArray(path, array, chunk_rows, list(entry["xxh3_64"]), guard)


def _map(file: IO[bytes], access: int) -> mmap.mmap:
    data = mmap.mmap(file.fileno(), 0, access=access)
    with suppress(AttributeError, OSError):  # rows are read at random, and with small pages most would miss the TLB
        data.madvise(mmap.MADV_HUGEPAGE)
    return data
