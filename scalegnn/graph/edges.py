"""From edges in any order to a CSR matrix by target, in linear time and bounded memory."""

import math
import tempfile
import threading
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import IO, Literal

import numpy as np

from scalegnn.errors import DataError
from scalegnn.graph.arrays import join_arrays
from scalegnn.graph.edge_features import EdgeFeatures, narrowest_dtype
from scalegnn.graph.ids import check_ids
from scalegnn.graph.merged_edges import merged_rows, positions_in
from scalegnn.graph.topology import Topology
from scalegnn.kernels import csr
from scalegnn.kernels.sample import take
from scalegnn.kernels.threads import thread_count
from scalegnn.threads import mapped_ahead

# keep: the edges as given. mirror: each one also reversed, as OGB does for data that lists each edge once.
# merge: repeated edges become one, with the largest weight and the mean of their features. symmetrise: do both.
Direction = Literal["keep", "mirror", "merge", "symmetrise"]
_MIRRORED, _MERGED = ("mirror", "symmetrise"), ("merge", "symmetrise")

_BUCKET_BITS = 10
_CHUNK_EDGES = 1 << 21
_MOST_THREADS = 4


class EdgeSorter:
    """Takes edges in chunks, then gives them back grouped by target, in their order of arrival.

    Each chunk is grouped into buckets of neighbouring targets and put aside: in an unnamed file in `spill`,
    or in memory without one. Memory is then that of one chunk or the largest bucket, plus 4 bytes a node.
    Each edge may bring `num_features` float32 features along. If the sources are other nodes than the targets,
    `num_sources` counts them.
    """

    def __init__(
        self,
        num_nodes: int,
        direction: Direction,
        *,
        weighted: bool,
        num_features: int = 0,
        spill: Path | None = None,
        num_sources: int | None = None,
    ) -> None:
        self.num_nodes, self.num_sources = num_nodes, num_nodes if num_sources is None else num_sources
        self.weighted, self.dtype = weighted, csr.index_dtype(max(num_nodes, self.num_sources))
        self._direction, self._one_reader = direction, threading.Lock()
        self._num_features, self._chunk_edges = num_features, max(1, _CHUNK_EDGES // max(1, num_features // 2))
        # The type and the shape of an edge's source and target, and of its weight and features if it has them.
        self._kinds: list[tuple[np.dtype, tuple[int, ...]]] = [(self.dtype, ())] * 2
        if weighted:
            self._kinds.append((np.dtype(np.float32), ()))
        if num_features:
            self._kinds.append((np.dtype(np.float32), (num_features,)))
        self._shift = max(0, num_nodes.bit_length() - _BUCKET_BITS)
        self._buckets = (num_nodes >> self._shift) + 1
        self._file: IO[bytes] | None = tempfile.TemporaryFile(dir=spill) if spill else None  # noqa: SIM115
        # For each chunk: its buckets' offsets, and its columns as arrays or as positions in the file.
        self._chunks: list[tuple[np.ndarray, list[np.ndarray | int]]] = []

    def add(
        self,
        sources: np.ndarray,
        targets: np.ndarray,
        weights: np.ndarray | None,
        where: str,
        features: np.ndarray | None = None,
    ) -> None:
        for start in range(0, len(sources), self._chunk_edges):
            piece = slice(start, start + self._chunk_edges)
            ends = (sources[piece], self.num_sources), (targets[piece], self.num_nodes)
            columns = [check_ids(ids, count, where).astype(self.dtype) for ids, count in ends]
            if weights is not None:
                columns.append(weights[piece].astype(np.float32))
                if not (finite := np.isfinite(columns[2])).all():
                    source, target, weight = (column[~finite][0] for column in columns)
                    raise DataError(f"{where}: the edge {source}->{target} has weight {weight}. Fix or remove it.")
            if features is not None:
                columns.append(features[piece].astype(np.float32, copy=False))
            if self._direction in _MIRRORED:  # each edge beside its reverse, so that no order depends on the chunks
                reverse = [columns[1], columns[0], *columns[2:]]
                columns = [_interleaved(*pair) for pair in zip(columns, reverse, strict=True)]
            self._put_aside(columns)

    def _put_aside(self, columns: list[np.ndarray]) -> None:
        offsets, order = csr.group(columns[1] >> self._shift, self._buckets)
        kept: list[np.ndarray | int] = []
        for column in columns:
            if self._file is None:
                kept.append(_in_order(column, order))
            else:
                kept.append(self._file.tell())
                self._file.write(_in_order(column, order).data)
        self._chunks.append((offsets, kept))

    def _column(self, number: int, first: int, last: int, count: int) -> np.ndarray:
        dtype, shape = self._kinds[number]
        out = np.empty((count, *shape), dtype)
        filled, row_bytes = 0, dtype.itemsize * math.prod(shape)
        for offsets, columns in self._chunks:
            piece, column = out[filled : filled + offsets[last] - offsets[first]], columns[number]
            if isinstance(column, int):
                assert self._file is not None
                self._file.seek(column + offsets[first] * row_bytes)
                self._file.readinto(piece)  # type: ignore[attr-defined]
            else:
                piece[:] = column[offsets[first] : offsets[last]]
            filled += len(piece)
        return out

    def rows(self) -> Iterator[dict[str, np.ndarray]]:
        """The edges of consecutive ranges of targets: the arrays of a Topology, and any `edge_features`."""
        starts = sum((offsets for offsets, _ in self._chunks), np.zeros(self._buckets + 1, np.int64))
        cuts = [0]
        while cuts[-1] < self._buckets:
            last = int(np.searchsorted(starts, starts[cuts[-1]] + self._chunk_edges, "right")) - 1
            cuts.append(max(cuts[-1] + 1, last))
        spans = [(first, last, int(starts[last] - starts[first])) for first, last in pairwise(cuts)]
        return mapped_ahead(self._rows, spans, min(thread_count(), _MOST_THREADS))

    def _rows(self, span: tuple[int, int, int]) -> dict[str, np.ndarray]:
        low, high = span[0] << self._shift, min(span[1] << self._shift, self.num_nodes)
        with self._one_reader:
            columns = [self._column(number, *span) for number in range(len(self._kinds))]
        indptr, order = csr.group(columns[1] - low, high - low)
        sources, weights = take(columns[0], order), take(columns[2], order) if self.weighted else csr.NO_VALUES
        count = len(sources)
        if self._direction in _MERGED:
            count = csr.merge_duplicates(indptr, sources, weights, self.num_sources)
        rows = Topology(indptr, sources[:count], weights[:count] if self.weighted else None)
        if not self._num_features:
            return rows.arrays
        if self._direction not in _MERGED:
            return rows.arrays | {"edge_features": _in_order(columns[-1], order)}
        positions = positions_in(rows, columns[0], columns[1] - low, self.num_sources)
        return rows.arrays | {"edge_features": merged_rows(columns[-1], positions, count)}

    def close(self) -> None:
        if self._file is not None:
            self._file.close()


def _interleaved(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    return np.stack([one, other], axis=1).reshape(2 * len(one), *one.shape[1:])


def _in_order(column: np.ndarray, order: np.ndarray) -> np.ndarray:
    return take(column, order) if column.ndim == 1 else column.take(order, axis=0)


def checked_weights(edge_index: np.ndarray, weights: np.ndarray | None, where: str) -> np.ndarray | None:
    """Make sure that edges and their weights have the right shapes, and return the weights in one dimension."""
    if edge_index.ndim != 2 or len(edge_index) != 2:
        raise DataError(f"{where}: edges must have shape [2, edges], not {list(edge_index.shape)}.")
    if weights is not None:
        if weights.dtype.kind not in "biuf":
            raise DataError(f"{where}: edge weights must be numbers, not {weights.dtype}.")
        if weights.size != edge_index.shape[1]:
            raise DataError(f"{where}: there are {weights.size} edge weights for {edge_index.shape[1]} edges.")
        weights = weights.reshape(-1)
    return weights


def build_topology(
    edge_index: np.ndarray, weights: np.ndarray | None, num_nodes: int, direction: Direction, where: str
) -> Topology:
    """The in-memory topology of `edge_index` ([2, edges]: sources, then targets)."""
    weights = checked_weights(edge_index, weights, where)
    sorter = EdgeSorter(num_nodes, direction, weighted=weights is not None)
    sorter.add(edge_index[0], edge_index[1], weights, where)
    return Topology(**join_arrays(sorter.rows()))


def build_edge_features(
    values: np.ndarray, edge_index: np.ndarray, topology: Topology, direction: Direction
) -> EdgeFeatures:
    """The checked features of the edges `edge_index`, in the order of the topology that was built from those."""
    rows = (values[:, None] if values.ndim == 1 else values).astype(narrowest_dtype(values), copy=False)
    sources, targets = edge_index.astype(np.int64, copy=False)
    if direction in _MIRRORED:
        sources, targets, rows = _interleaved(sources, targets), _interleaved(targets, sources), rows.repeat(2, axis=0)
    if direction in _MERGED:
        rows = merged_rows(rows, positions_in(topology, sources, targets, topology.num_nodes), topology.num_edges)
    else:
        rows = _in_order(rows, csr.group(np.ascontiguousarray(targets), topology.num_nodes)[1])
    return EdgeFeatures(rows, is_flat=values.ndim == 1)
