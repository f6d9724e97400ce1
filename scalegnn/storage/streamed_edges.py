"""The edge features of a streamed graph. A training step finds its rows in memory, since each window holds its own."""

import threading
import weakref
from dataclasses import dataclass

import numpy as np

from scalegnn.graph.edge_features import EdgeFeatures

_VALUES_AT_ONCE = 1 << 24


@dataclass(frozen=True, eq=False)
class HeldRows:
    """The features of the edges at `positions`, which rise."""

    positions: np.ndarray
    rows: np.ndarray


class StreamedEdgeFeatures(EdgeFeatures):
    """`stored` has a ChunkedArray. A row that nobody holds costs the chunk that it lies in."""

    def __init__(self, stored: EdgeFeatures) -> None:
        super().__init__(stored.array, is_flat=stored.is_flat, known_checksums=stored.checksums())
        self._held: weakref.WeakSet[HeldRows] = weakref.WeakSet()
        self._lock = threading.Lock()

    def hold(self, positions: np.ndarray, rows: np.ndarray | None = None) -> HeldRows:
        """Read the rows at the sorted `positions` from memory for as long as the result is kept.

        They are fetched now, unless they are given as `rows`.
        """
        held = HeldRows(positions, self._stored_rows(positions) if rows is None else rows)
        with self._lock:
            self._held.add(held)
        return held

    def read(self, positions: np.ndarray) -> np.ndarray:
        return self._stored_rows(positions).astype(self.dtype, copy=False)

    def _stored_rows(self, positions: np.ndarray) -> np.ndarray:
        with self._lock:
            in_memory = [held for held in self._held if len(held.positions)]
        out, missing = np.empty((len(positions), self.shape[1]), self.array.dtype), np.arange(len(positions))
        for held in in_memory:
            wanted = positions[missing].astype(held.positions.dtype)  # or the search would convert all that are held
            places = np.searchsorted(held.positions, wanted).clip(max=len(held.positions) - 1)
            is_found = held.positions[places] == wanted
            out[missing[is_found]], missing = held.rows[places[is_found]], missing[~is_found]
        for start in range(0, len(missing), step := max(1, _VALUES_AT_ONCE // self.shape[1])):
            some = missing[start : start + step]
            out[some] = self.array[positions[some]]
        return out
