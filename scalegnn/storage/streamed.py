"""The edges and features of a graph that is not at hand. Rows in rising order cost one pass over its chunks."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np
import xxhash

from scalegnn.graph.features import ArrayFeatures, FeatureSource, SparseFeatures
from scalegnn.graph.ids import check_ids, check_offsets
from scalegnn.graph.topology import Topology
from scalegnn.kernels import csr
from scalegnn.kernels.sample import offsets_of, sample_rows
from scalegnn.storage.chunks import ChunkedArray
from scalegnn.storage.stores import row_bytes

_EDGES_AT_ONCE = 1 << 22
_MOST_REMEMBERED = 16


@dataclass(frozen=True, eq=False)
class StreamedTopology(Topology):
    indices: ChunkedArray  # type: ignore[assignment]
    weights: ChunkedArray | None = None  # type: ignore[assignment]
    _reached: dict[bytes, np.ndarray] = field(default_factory=dict, init=False, repr=False)
    _sums: dict[float | None, tuple[np.ndarray, np.ndarray]] = field(default_factory=dict, init=False, repr=False)

    def check(self, where: str) -> None:
        """Ids are checked as they arrive."""
        check_offsets(self.indptr, self.num_edges, f"{where}: the edge offsets")

    def checked(self, sources: np.ndarray) -> np.ndarray:
        return check_ids(sources, self.num_nodes, self.indices.entry["file"]).astype(self.indices.dtype, copy=False)

    def at(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        weights = None if self.weights is None else self.weights.take(positions)
        return self.checked(self.indices.take(positions)), weights

    def _in_turn(self, rows: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        ends = np.cumsum(self.degrees(rows))
        cuts = np.searchsorted(ends, np.arange(_EDGES_AT_ONCE, ends[-1:].sum(), _EDGES_AT_ONCE))
        for start, stop in pairwise([0, *np.unique(cuts), len(rows)]):
            indptr, positions, _ = sample_rows(self.indptr, rows[start:stop], -1, 0)
            yield rows[start:stop], indptr, positions

    def reach(self, rows: np.ndarray) -> np.ndarray:
        """Every validation asks the same, so the latest answers are kept, at a bit a node."""
        if (key := xxhash.xxh3_128_digest(np.ascontiguousarray(rows).data)) not in self._reached:
            marks = np.zeros(self.num_nodes, bool)
            marks[rows] = True
            for _, _, positions in self._in_turn(rows):
                marks[self.checked(self.indices.take(positions))] = True
            for old in list(self._reached)[:-_MOST_REMEMBERED]:
                del self._reached[old]
            self._reached[key] = np.packbits(marks)
        return np.flatnonzero(np.unpackbits(self._reached[key]))

    def row_sums(self, fill: float | None) -> tuple[np.ndarray, np.ndarray]:
        if fill is None and self.weights is None:
            return np.diff(self.indptr).astype(np.float32), np.zeros(self.num_nodes, np.float32)
        if fill not in self._sums:
            parts = []
            for rows, indptr, positions in self._in_turn(np.arange(self.num_nodes)):
                sources, weights = self.at(positions)
                values = csr.NO_VALUES if weights is None else weights
                parts.append(csr.row_sums(indptr, sources - sources.dtype.type(rows[:1].sum()), values, fill))
            sums, loops = zip(*parts, strict=True)
            self._sums[fill] = np.concatenate(sums), np.concatenate(loops)
        return self._sums[fill]


class StreamedFeatures:
    """`stored` has ChunkedArrays for the arrays that grow with the features."""

    def __init__(self, stored: Any) -> None:
        self.stored = stored
        self.shape, self.format, self.arrays = stored.shape, stored.format, stored.arrays

    def offsets(self, rows: np.ndarray) -> np.ndarray:
        """The bytes that lie before each of `rows`."""
        if isinstance(self.stored, SparseFeatures):
            return 8 * (self.stored.indptr[rows] + rows)
        return rows * row_bytes(self.stored.array.entry)

    def rows(self, ids: np.ndarray) -> ArrayFeatures | SparseFeatures:
        stored = self.stored
        if self.format != "sparse":
            return ArrayFeatures(stored.array.take(ids), stored.affine)
        indptr, places, _ = sample_rows(stored.indptr, ids, -1, 0)
        return self._sparse(indptr, stored.indices.take(places), stored.values.take(places))

    def read(self, ids: np.ndarray) -> np.ndarray:
        return self.rows(ids).read(np.arange(len(ids)))

    def _sparse(self, indptr: np.ndarray, indices: np.ndarray, values: np.ndarray) -> SparseFeatures:
        (features := SparseFeatures(indptr, indices, values, self.shape[1])).check(self.stored.indices.entry["file"])
        return features

    def runs(self, runs: np.ndarray, first: FeatureSource | None = None) -> ArrayFeatures | SparseFeatures:
        """The rows of `first`, which are at hand, and then those of the sorted `runs`."""
        stored = self.stored
        if self.format != "sparse":
            return ArrayFeatures(joined(getattr(first, "array", None), stored.array, runs), stored.affine)
        indptr = joined_offsets(getattr(first, "indptr", None), stored.indptr, runs)
        indices = joined(getattr(first, "indices", None), stored.indices, stored.indptr[runs])
        values = joined(getattr(first, "values", None), stored.values, stored.indptr[runs])
        return self._sparse(indptr, indices, values)


def joined(first: np.ndarray | None, chunked: ChunkedArray, runs: np.ndarray) -> np.ndarray:
    count = 0 if first is None else len(first)
    out = np.empty((count + int(np.diff(runs).sum()), *chunked.shape[1:]), chunked.dtype)
    if first is not None:
        out[:count] = first
    chunked.read_runs(runs, out[count:])
    return out


def joined_offsets(first: np.ndarray | None, indptr: np.ndarray, runs: np.ndarray) -> np.ndarray:
    lengths = [np.diff(indptr[start : stop + 1]) for start, stop in runs]
    return offsets_of(np.concatenate(lengths if first is None else [np.diff(first), *lengths]))
