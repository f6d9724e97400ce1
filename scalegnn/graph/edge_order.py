"""The order in which a user listed the edges, which a topology does not keep."""

from dataclasses import dataclass

import numpy as np

from scalegnn.graph.topology import Topology
from scalegnn.kernels import csr

_CHUNK_EDGES = 1 << 20


@dataclass(frozen=True, eq=False)
class EdgeOrder:
    """Enough to find each of the user's edges in a topology that holds them one for one.

    Most data sets list their edges by source and then by target. That order follows from the topology, so nothing is
    kept for it. Any other takes 4 bytes an edge.
    """

    targets: np.ndarray | None  # of the user's edges; None: they were sorted

    @classmethod
    def of(cls, edge_index: np.ndarray, num_nodes: int) -> "EdgeOrder":
        for start in range(0, edge_index.shape[1], _CHUNK_EDGES):
            sources, targets = edge_index[:, start : start + _CHUNK_EDGES + 1]
            same_source = sources[1:] == sources[:-1]
            if (sources[1:] < sources[:-1]).any() or (same_source & (targets[1:] < targets[:-1])).any():
                return cls(edge_index[1].astype(csr.index_dtype(num_nodes)))
        return cls(None)

    def positions(self, topology: Topology, num_sources: int | None = None) -> np.ndarray:
        """The int64 position in `topology` of each of the user's edges. Give `num_sources` for a typed relation."""
        if self.targets is None:
            return csr.group(topology.indices, num_sources or topology.num_nodes)[1].astype(np.int64)
        positions = np.empty(topology.num_edges, np.int64)
        positions[csr.group(self.targets, topology.num_nodes)[1]] = np.arange(topology.num_edges)
        return positions
