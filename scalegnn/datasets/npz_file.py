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


class NpzFile(Mapping[str, np.ndarray]):
    def __init__(self, path: Path) -> None:
        self.path = path
        with self._reporting(), zipfile.ZipFile(path) as bundle:
            self._keys = [name.removesuffix(".npy") for name in bundle.namelist() if name.endswith(".npy")]

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)

    def __contains__(self, key: object) -> bool:
        return key in self._keys

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except ScaleGNNError:
            raise
        except (OSError, EOFError, ValueError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
            raise DataError(f"{self.path} is not a readable .npz file ({error}). Save or fetch it again.") from error

    @contextmanager
    def _open(self, key: str) -> Iterator[tuple[IO[bytes], tuple[int, ...], bool, np.dtype]]:
        """The member's data, its shape, whether it is in Fortran order, and its type."""
        if key not in self:
            raise DataError(f"{self.path} has no array {key!r}. It has: {', '.join(self) or 'none'}.")
        with self._reporting(), zipfile.ZipFile(self.path) as bundle, bundle.open(key + ".npy") as member:
            short = np.lib.format.read_magic(member) == (1, 0)
            header = np.lib.format.read_array_header_1_0 if short else np.lib.format.read_array_header_2_0
            yield member, *header(member)

    def header(self, key: str) -> tuple[tuple[int, ...], np.dtype]:
        with self._open(key) as (_, shape, _, dtype):
            return shape, dtype

    def _refuse_pickle(self, key: str) -> None:
        if self.header(key)[1].hasobject:
            raise DataError(
                f"{self.path}: {key!r} holds pickled Python objects, which can run code when read. "
                "Save it as a plain numeric array."
            )

    def __getitem__(self, key: str) -> np.ndarray:
        self._refuse_pickle(key)
        with self._open(key) as (member, *_):
            member.seek(0)
            return np.lib.format.read_array(member, allow_pickle=False)

    def _flat(self, key: str, first: int, count: int, step: int) -> Iterator[np.ndarray]:
        self._refuse_pickle(key)
        with self._open(key) as (member, _, _, dtype):
            member.seek(first * dtype.itemsize, 1)
            for start in range(0, count, step):
                size = min(step, count - start)
                yield np.frombuffer(member.read(size * dtype.itemsize), dtype, size)

    def _is_fortran(self, key: str) -> bool:
        with self._open(key) as (_, _, fortran, _):
            return fortran

    def rows(self, key: str) -> Iterator[np.ndarray]:
        """Chunks of rows. An array in Fortran order has no rows to stream, and is read whole."""
        shape, dtype = self.header(key)
        width = math.prod(shape[1:])
        if self._is_fortran(key) or not shape or 0 in shape:
            yield self[key]
            return
        step = max(1, _CHUNK_BYTES // (width * dtype.itemsize)) * width
        for chunk in self._flat(key, 0, shape[0] * width, step):
            yield chunk.reshape(-1, *shape[1:])

    def pairs(self, key: str) -> Iterator[np.ndarray]:
        """A [2, n] array as chunks of shape [some, 2]."""
        shape, dtype = self.header(key)
        if len(shape) != 2 or shape[0] != 2:
            raise DataError(f"{self.path}: {key!r} must have shape [2, edges], not {list(shape)}.")
        count, step = shape[1], _CHUNK_BYTES // dtype.itemsize // 2 * 2
        if self._is_fortran(key):
            yield from (chunk.reshape(-1, 2) for chunk in self._flat(key, 0, 2 * count, step))
        else:
            halves = zip(self._flat(key, 0, count, step), self._flat(key, count, count, step), strict=True)
            yield from (np.stack(pair).T for pair in halves)
