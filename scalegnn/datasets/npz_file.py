"""Arrays in a .npz file, read whole or in chunks, and never unpickled."""

import math
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np

from scalegnn.errors import DataError, ScaleGNNError

_CHUNK_BYTES = 16 << 20


class PickledArray(DataError):
    """An array of Python objects, which is not read."""


class NpzFile(Mapping[str, np.ndarray]):
    """Unlike `numpy.load`, it can stream an array that is larger than memory."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with self._archive() as archive:
            self._keys = [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)

    def __contains__(self, key: object) -> bool:
        return key in self._keys

    @contextmanager
    def _archive(self) -> Iterator[zipfile.ZipFile]:
        try:
            with zipfile.ZipFile(self.path) as archive:
                yield archive
        except ScaleGNNError:
            raise
        except (OSError, EOFError, ValueError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
            raise DataError(f"{self.path} is not a readable .npz file ({error}). Save or fetch it again.") from error

    @contextmanager
    def _open(self, key: str) -> Iterator[tuple[IO[bytes], tuple[int, ...], bool, np.dtype]]:
        """The member at the start of its data, its shape, whether it is in Fortran order, and its type."""
        if key not in self:
            raise DataError(f"{self.path} has no array {key!r}. It has: {', '.join(self) or 'none'}.")
        with self._archive() as archive, archive.open(key + ".npy") as member:
            if np.lib.format.read_magic(member) == (1, 0):
                shape, is_fortran, dtype = np.lib.format.read_array_header_1_0(member)
            else:
                shape, is_fortran, dtype = np.lib.format.read_array_header_2_0(member)
            if dtype.hasobject:
                raise PickledArray(
                    f"{self.path}: {key!r} holds pickled Python objects, which can run code when read. "
                    "Save it as a plain numeric array."
                )
            yield member, shape, is_fortran, dtype

    def __getitem__(self, key: str) -> np.ndarray:
        with self._open(key) as (member, *_):
            member.seek(0)
            return np.lib.format.read_array(member, allow_pickle=False)

    def _stored_rows(self, key: str, count: int, shape: tuple[int, ...], skip: int = 0) -> Iterator[np.ndarray]:
        """`count` rows of `shape`, as the values lie in the file after the first `skip`."""
        with self._open(key) as (member, _, _, dtype):
            member.seek(skip * dtype.itemsize, 1)
            row_bytes = math.prod(shape) * dtype.itemsize
            step = max(1, _CHUNK_BYTES // row_bytes)
            for start in range(0, count, step):
                size = min(step, count - start)
                yield np.frombuffer(member.read(size * row_bytes), dtype).reshape(size, *shape)

    def rows(self, key: str) -> Iterator[np.ndarray]:
        """Chunks of rows. An array in Fortran order has no rows to stream, and is read whole."""
        with self._open(key) as (_, shape, is_fortran, _):
            if is_fortran or not shape or 0 in shape:
                return iter([self[key]])
            return self._stored_rows(key, shape[0], shape[1:])

    def pairs(self, key: str) -> Iterator[np.ndarray]:
        """A [2, n] array as chunks of shape [some, 2]."""
        with self._open(key) as (_, shape, is_fortran, _):
            if len(shape) != 2 or shape[0] != 2:
                raise DataError(f"{self.path}: {key!r} must have shape [2, edges], not {list(shape)}.")
            if is_fortran:
                return self._stored_rows(key, shape[1], (2,))
            sources, targets = (self._stored_rows(key, shape[1], (), skip) for skip in (0, shape[1]))
            return (np.stack(pair).T for pair in zip(sources, targets, strict=True))
