"""Features from a store that hands out single rows, behind a cache of the hottest."""

import threading
from collections.abc import Callable
from pathlib import Path

import numpy as np

from scalegnn.files import locked
from scalegnn.graph.derived import read_matrix, write_matrix
from scalegnn.graph.features import ArrayFeatures, RemoteFeatures
from scalegnn.graph.hot import hottest
from scalegnn.graph.topology import Topology
from scalegnn.graph.traffic import Traffic
from scalegnn.kernels import products
from scalegnn.kernels.sample import take
from scalegnn.progress import Progress

_ROWS_AT_ONCE = 1 << 16


class HotRows(RemoteFeatures):
    """`stored` tells the shape and format, and `fetch` gets rows in that format. The cache fills on first use.

    With a `path`, the cache is a file there, which other ranks and later runs map. In a typed graph, these are
    the features of the topology's rows from `first_row` on.
    """

    def __init__(
        self,
        stored: ArrayFeatures,
        fetch: Callable[[np.ndarray], np.ndarray],
        topology: Topology,
        size: int,
        traffic: Traffic,
        path: Path | None = None,
        first_row: int = 0,
    ) -> None:
        super().__init__(stored)
        self._fetch, self._topology, self._traffic, self._path = fetch, topology, traffic, path
        self._dtype, self._affine = stored.array.dtype, stored.affine
        self._row_bytes = self.shape[1] * self._dtype.itemsize
        self._count = min(self.shape[0], size // max(1, self._row_bytes))
        self._rows = slice(first_row, first_row + self.shape[0])
        self._cache: np.ndarray | None = None
        self._lock = threading.Lock()

    def _fetched(self, ids: np.ndarray) -> np.ndarray:
        self._traffic.add(fetched_bytes=len(ids) * self._row_bytes)
        with self._traffic.waiting():
            return self._fetch(ids)

    def _filled(self) -> np.ndarray:
        hot = np.sort(hottest(self._topology, self._count, self._rows))
        self._slot_of = np.full(self.shape[0], -1, np.int32 if len(hot) < 2**31 else np.int64)
        self._slot_of[hot] = np.arange(len(hot))

        def fill(out: np.ndarray) -> None:
            with Progress("Fetching the hottest rows", len(hot), unit="row") as progress:
                for start in range(0, len(hot), _ROWS_AT_ONCE):
                    out[start : start + _ROWS_AT_ONCE] = self._fetched(some := hot[start : start + _ROWS_AT_ONCE])
                    progress.advance(len(some))

        shape, dtype = (len(hot), self.shape[1]), self._dtype
        if self._path is None or len(hot) == 0:
            fill(cache := np.empty(shape, dtype))
            return cache
        with locked(self._path):
            if (kept := read_matrix(self._path, shape, dtype)) is None:
                return write_matrix(self._path, shape, dtype, fill)
        self._traffic.add(disk_hit_bytes=kept.nbytes)
        return kept

    def rows(self, ids: np.ndarray) -> ArrayFeatures:
        with self._lock:
            if self._cache is None:
                self._cache = self._filled()
        slots, out = take(self._slot_of, ids), np.empty((len(ids), self.shape[1]), self._cache.dtype)
        if len(self._cache):
            products.copy_rows(self._cache, slots.clip(min=0), out)
        if len(missed := np.flatnonzero(slots < 0)):
            out[missed] = self._fetched(ids[missed].astype(np.int64))
        self._traffic.add(memory_hit_bytes=(len(ids) - len(missed)) * self._row_bytes)
        return ArrayFeatures(out, self._affine)
