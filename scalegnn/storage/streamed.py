"""The edges and features of a graph that is not at hand. Rows in rising order cost one pass over its chunks."""

from dataclasses import dataclass, field, replace
from typing import cast

import numpy as np
import xxhash

from scalegnn.graph.features import ArrayFeatures, LocalFeatures, RemoteFeatures, SparseFeatures
from scalegnn.graph.ids import check_ids, check_offsets
from scalegnn.graph.topology import Topology
from scalegnn.kernels.sample import offsets_of, sample_rows
from scalegnn.storage.chunks import ChunkedArray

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
        return self.checked(self.indices[positions]), None if self.weights is None else self.weights[positions]

    def _chunks(self, rows: np.ndarray) -> list[np.ndarray]:
        ends = np.cumsum(self.degrees(rows))
        cuts = np.searchsorted(ends, np.arange(_EDGES_AT_ONCE, ends[-1:].sum(), _EDGES_AT_ONCE))
        return np.split(rows, np.unique(cuts))

    def reach(self, rows: np.ndarray) -> np.ndarray:
        """Every validation asks the same, so the latest answers are kept, at a bit a node."""
        if (key := xxhash.xxh3_128_digest(np.ascontiguousarray(rows).data)) not in self._reached:
            marks = np.zeros(self.num_nodes, bool)
            marks[rows] = True
            for chunk in self._chunks(rows):
                _, positions, _ = sample_rows(self.indptr, chunk, -1, 0)
                marks[self.checked(self.indices[positions])] = True
            for old in list(self._reached)[:-_MOST_REMEMBERED]:
                del self._reached[old]
            self._reached[key] = np.packbits(marks)
        return np.flatnonzero(np.unpackbits(self._reached[key]))

    def positions_from(self, senders: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """The positions of the edges that the sorted `rows` receive from any of `senders`."""
        is_sender, found = np.zeros(self.num_nodes, bool), []
        is_sender[senders] = True
        for chunk in self._chunks(rows):
            _, positions, _ = sample_rows(self.indptr, chunk, -1, 0)
            found.append(positions[is_sender[self.checked(self.indices[positions])]])
        return np.concatenate(found)

    def row_sums(self, fill: float | None) -> tuple[np.ndarray, np.ndarray]:
        if fill is None and self.weights is None:
            return np.diff(self.indptr).astype(np.float32), np.zeros(self.num_nodes, np.float32)
        if fill not in self._sums:
            pieces, first = [], 0
            for chunk in map(self.rows, self._chunks(np.arange(self.num_nodes))):
                # A self-loop is told by its source, so sources too must count from the chunk's first row.
                pieces.append(replace(chunk, indices=chunk.indices - first).row_sums(fill))
                first += chunk.num_nodes
            sums, loops = zip(*pieces, strict=True)
            self._sums[fill] = np.concatenate(sums), np.concatenate(loops)
        return self._sums[fill]


class StreamedFeatures(RemoteFeatures):
    """`stored` has ChunkedArrays for the arrays that grow with the features."""

    def offsets(self, rows: np.ndarray) -> np.ndarray:
        """The bytes that lie before each of `rows`."""
        if isinstance(self.stored, SparseFeatures):
            return 8 * (self.stored.indptr[rows] + rows)
        return rows * self.shape[1] * self.stored.array.dtype.itemsize

    def rows(self, ids: np.ndarray) -> LocalFeatures:
        return self._checked(self.stored.rows(ids))

    def runs(self, runs: np.ndarray, first: LocalFeatures | None = None) -> LocalFeatures:
        """The rows of `first`, which are at hand, and then those of the sorted `runs`."""
        stored, before = self.stored, {} if first is None else first.arrays
        if isinstance(stored, ArrayFeatures):
            return ArrayFeatures(joined(before.get("features"), stored.array, runs), stored.affine)
        indptr = joined_offsets(before.get("feature_indptr"), stored.indptr, runs)
        indices = joined(before.get("feature_indices"), stored.indices, stored.indptr[runs])
        values = joined(before.get("feature_values"), stored.values, stored.indptr[runs])
        return self._checked(SparseFeatures(indptr, indices, values, stored.width))

    def _checked(self, features: LocalFeatures) -> LocalFeatures:
        if isinstance(features, SparseFeatures):
            features.check(cast(ChunkedArray, self.arrays["feature_indices"]).entry["file"])
        return features


def joined(first: np.ndarray | None, chunked: ChunkedArray | np.ndarray, runs: np.ndarray) -> np.ndarray:
    """`first`, and then the `runs` of a ChunkedArray."""
    assert isinstance(chunked, ChunkedArray)
    count = 0 if first is None else len(first)
    out = np.empty((count + int(np.diff(runs).sum()), *chunked.shape[1:]), chunked.dtype)
    if first is not None:
        out[:count] = first
    chunked.read_runs(runs, out[count:])
    return out


def joined_offsets(first: np.ndarray | None, indptr: np.ndarray, runs: np.ndarray) -> np.ndarray:
    lengths = [np.diff(indptr[start : stop + 1]) for start, stop in runs]
    return offsets_of(np.concatenate(lengths if first is None else [np.diff(first), *lengths]))
