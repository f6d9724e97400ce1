"""Multiplying by the whole graph's normalised matrix, a chunk of rows at a time."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from scalegnn.graph.data import GraphData
from scalegnn.graph.features import ArrayFeatures, FeatureSource
from scalegnn.graph.topology import Topology
from scalegnn.kernels import buffers, csr, products
from scalegnn.kernels.locality import neighbourly_order
from scalegnn.kernels.sample import relabel
from scalegnn.sparse.operators import Normalisation

# A chunk's matrix and its result stay within this.
_CHUNK_BYTES = 16 << 20
# The rows of a smaller graph stay in cache in any order.
_LEAST_NODES_TO_ORDER = 100_000


@dataclass(frozen=True, eq=False)
class Propagation:
    """diag(left) A diag(right), with `diagonal` in place of its own. The last two may be empty."""

    topology: Topology
    left: np.ndarray
    right: np.ndarray = field(default_factory=lambda: csr.NO_VALUES)
    diagonal: np.ndarray = field(default_factory=lambda: csr.NO_VALUES)

    @classmethod
    def gcn(cls, graph: GraphData, normalisation: Normalisation | None) -> "Propagation":
        """D^-1/2 A D^-1/2 with the normalisation's self-loops, or A itself."""
        if normalisation is None:
            return cls(graph.topology, np.ones(graph.num_nodes, np.float32))
        factor, loop = normalisation.factor, normalisation.loop
        return cls(graph.topology, factor, factor, csr.NO_VALUES if loop is None else loop * factor**2)

    @classmethod
    def weighted_mean(cls, graph: GraphData) -> "Propagation":
        return cls(graph.topology, Normalisation.of(graph, None).factor ** 2)

    @classmethod
    def neighbours(cls, graph: GraphData, *, mean: bool) -> "Propagation":
        """The mean or sum over each node's neighbours, whatever the edges' weights."""
        indptr = graph.topology.indptr
        counts = np.maximum(np.diff(indptr), 1).astype(np.float32)
        return cls(Topology(indptr, graph.topology.indices), 1 / counts if mean else np.ones_like(counts))

    @cached_property
    def _order(self) -> np.ndarray:
        topology = self.topology
        if topology.num_nodes < _LEAST_NODES_TO_ORDER:
            return np.arange(topology.num_nodes)
        return neighbourly_order(topology.indptr, topology.indices)

    def times(self, x: FeatureSource) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield (nodes, their rows of the product) until all are covered. Each chunk is the caller's to change."""
        topology, order, width = self.topology, self._order, x.shape[1]
        matrix = topology.indptr, topology.indices, csr.NO_VALUES if topology.weights is None else topology.weights
        in_place = isinstance(x, ArrayFeatures)
        ends = np.cumsum(topology.degrees(order) * (8 if in_place else 8 + width) + 8 * width + 16)
        for nodes in np.split(order, np.unique(np.searchsorted(ends, np.arange(_CHUNK_BYTES, ends[-1], _CHUNK_BYTES)))):
            indptr, indices, values = csr.scaled_rows(matrix, nodes, self.left, self.right, self.diagonal)
            rows = x
            if not isinstance(rows, ArrayFeatures):
                sources, indices = relabel(indices[:0], indices, topology.num_nodes)
                rows = ArrayFeatures(x.read(sources))
            out = buffers.empty(len(nodes), width)
            products.spmm(indptr, indices, values, rows.array, out, rows.affine)
            yield nodes, out
