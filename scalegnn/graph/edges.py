"""From edges in any order to a CSR matrix by target, in linear time and bounded memory."""

import tempfile
import threading
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import IO, Literal

import numpy as np

from scalegnn.errors import DataError
from scalegnn.graph.arrays import join_arrays
from scalegnn.graph.ids import check_ids
from scalegnn.graph.topology import Topology
from scalegnn.kernels import csr
from scalegnn.kernels.sample import take
from scalegnn.kernels.threads import thread_count
from scalegnn.threads import mapped_ahead

# keep: the edges as given. mirror: each one also reversed, as OGB does for data that lists each edge once.
# symmetrise: mirror, then merge repeated edges into one with the largest weight.
Direction = Literal["keep", "mirror", "symmetrise"]

_BUCKET_BITS = 10
_CHUNK_EDGES = 1 << 21
_MOST_THREADS = 4


class EdgeSorter:
    """Takes edges in chunks, then gives them back grouped by target, in their order of arrival.

    Each chunk is grouped into buckets of neighbouring targets and put aside: in an unnamed file in `spill`,
    or in memory without one. Memory is then that of one chunk or the largest bucket, plus 4 bytes a node.
    """

    def __init__(self, num_nodes: int, direction: Direction, *, weighted: bool, spill: Path | None = None) -> None:
        self.num_nodes, self.weighted, self.dtype = num_nodes, weighted, csr.index_dtype(num_nodes)
        self._direction, self._one_reader = direction, threading.Lock()
        self._shift = max(0, num_nodes.bit_length() - _BUCKET_BITS)
        self._buckets = (num_nodes >> self._shift) + 1
        self._file: IO[bytes] | None = tempfile.TemporaryFile(dir=spill) if spill else None  # noqa: SIM115
        # For each chunk: its buckets' offsets, and its columns as arrays or as positions in the file.
        self._chunks: list[tuple[np.ndarray, list[np.ndarray | int]]] = []

    def add(self, sources: np.ndarray, targets: np.ndarray, weights: np.ndarray | None, where: str) -> None:
        for start in range(0, len(sources), _CHUNK_EDGES):
            piece = slice(start, start + _CHUNK_EDGES)
            columns = [check_ids(ids[piece], self.num_nodes, where).astype(self.dtype) for ids in (sources, targets)]
            if weights is not None:
                columns.append(weights[piece].astype(np.float32))
                if not (finite := np.isfinite(columns[2])).all():
                    source, target, weight = (column[~finite][0] for column in columns)
                    raise DataError(f"{where}: the edge {source}->{target} has weight {weight}. Fix or remove it.")
            if self._direction != "keep":  # each edge beside its reverse, so that no order depends on the chunks
                reverse = [columns[1], columns[0], *columns[2:]]
                columns = [np.stack(pair, axis=1).ravel() for pair in zip(columns, reverse, strict=True)]
            self._put_aside(columns)

    def _put_aside(self, columns: list[np.ndarray]) -> None:
        offsets, order = csr.group(columns[1] >> self._shift, self._buckets)
        kept: list[np.ndarray | int] = []
        for column in columns:
            if self._file is None:
                kept.append(take(column, order))
            else:
                kept.append(self._file.tell())
                self._file.write(take(column, order).data)
        self._chunks.append((offsets, kept))

    def _column(self, number: int, first: int, last: int, count: int) -> np.ndarray:
        out = np.empty(count, np.float32 if number == 2 else self.dtype)
        filled = 0
        for offsets, columns in self._chunks:
            piece, column = out[filled : filled + offsets[last] - offsets[first]], columns[number]
            if isinstance(column, int):
                assert self._file is not None
                self._file.seek(column + offsets[first] * out.itemsize)
                self._file.readinto(piece)  # type: ignore[attr-defined]
            else:
                piece[:] = column[offsets[first] : offsets[last]]
            filled += len(piece)
        return out

    def rows(self) -> Iterator[Topology]:
        """The edges of consecutive ranges of targets."""
        starts = sum((offsets for offsets, _ in self._chunks), np.zeros(self._buckets + 1, np.int64))
        cuts = [0]
        while cuts[-1] < self._buckets:
            cuts.append(max(cuts[-1] + 1, int(np.searchsorted(starts, starts[cuts[-1]] + _CHUNK_EDGES, "right")) - 1))
        spans = [(first, last, int(starts[last] - starts[first])) for first, last in pairwise(cuts)]
        return mapped_ahead(self._rows, spans, min(thread_count(), _MOST_THREADS))

    def _rows(self, span: tuple[int, int, int]) -> Topology:
        low, high = span[0] << self._shift, min(span[1] << self._shift, self.num_nodes)
        with self._one_reader:
            columns = [self._column(number, *span) for number in range(3 if self.weighted else 2)]
        indptr, order = csr.group(columns[1] - low, high - low)
        sources, weights = take(columns[0], order), take(columns[2], order) if self.weighted else csr.NO_VALUES
        count = len(sources)
        if self._direction == "symmetrise":
            count = csr.merge_duplicates(indptr, sources, weights, self.num_nodes)
        return Topology(indptr, sources[:count], weights[:count] if self.weighted else None)

    def close(self) -> None:
        if self._file is not None:
            self._file.close()


def build_topology(
    edge_index: np.ndarray, weights: np.ndarray | None, num_nodes: int, direction: Direction, where: str
) -> Topology:
    """The in-memory topology of `edge_index` ([2, edges]: sources, then targets)."""
    if edge_index.ndim != 2 or len(edge_index) != 2:
        raise DataError(f"{where}: edges must have shape [2, edges], not {list(edge_index.shape)}.")
    if weights is not None:
        if weights.dtype.kind not in "biuf":
            raise DataError(f"{where}: edge weights must be numbers, not {weights.dtype}.")
        if weights.size != edge_index.shape[1]:
            raise DataError(f"{where}: there are {weights.size} edge weights for {edge_index.shape[1]} edges.")
        weights = weights.reshape(-1)
    sorter = EdgeSorter(num_nodes, direction, weighted=weights is not None)
    sorter.add(edge_index[0], edge_index[1], weights, where)
    return Topology(**join_arrays(chunk.arrays for chunk in sorter.rows()))
