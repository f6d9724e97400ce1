"""Finding the batches that reach a hub. With a large fan-out, they can be a thousand times the size of the others."""

from collections.abc import Sequence

import numpy as np

from scalegnn.graph.topology import Topology
from scalegnn.kernels.sample import take

# With smaller fan-outs, all batches are of about one size.
_LARGE_FANOUT = 100
_EDGES_AT_ONCE = 1 << 20


def varies_with_hubs(fanout: Sequence[int]) -> bool:
    return any(limit < 0 or limit > _LARGE_FANOUT for limit in fanout)


def _neighbour_sums(topology: Topology, values: np.ndarray) -> np.ndarray:
    indptr, sums = topology.indptr, np.zeros(topology.num_nodes, np.float32)
    for start in range(0, topology.num_edges, _EDGES_AT_ONCE):
        stop = min(start + _EDGES_AT_ONCE, topology.num_edges)
        first, last = np.searchsorted(indptr, [start, stop - 1], "right") - 1
        before = np.r_[0, np.cumsum(take(values, topology.indices[start:stop]), dtype=np.float64)]
        sums[first : last + 1] += np.diff(before[indptr[first : last + 2].clip(start, stop) - start])
    return sums


def expected_reach(topology: Topology, fanout: Sequence[int]) -> np.ndarray:
    """For each node, how many nodes sampling from it meets on average. One that is met on two paths counts twice."""
    degrees = np.diff(topology.indptr).astype(np.float32)
    reach = np.ones(topology.num_nodes, np.float32)
    for limit in reversed(fanout):
        sums = _neighbour_sums(topology, reach)
        if limit >= 0:
            sums *= np.minimum(1, limit / degrees.clip(min=1))
        reach = np.minimum(1 + sums, topology.num_nodes)
    return reach
