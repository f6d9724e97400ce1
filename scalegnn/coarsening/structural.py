"""The methods that look only at the edges, and the random baseline."""

import numpy as np

from scalegnn.coarsening.pooling import Groups
from scalegnn.graph.arrays import scratch_array
from scalegnn.graph.data import GraphData
from scalegnn.graph.topology import Topology
from scalegnn.kernels.csr import NO_VALUES
from scalegnn.kernels.merging import pair_up
from scalegnn.kernels.sample import offsets_of
from scalegnn.partitioning.partition import compute_partition

# A level that pairs fewer of its nodes than this, as a star does, also pairs some that are not neighbours.
_STALLED = 0.25


def _contracted(topology: Topology, groups: Groups) -> Topology:
    indices, weights = (scratch_array(topology.num_edges, kind) for kind in (groups.mapping.dtype, np.float32))
    degrees, filled = [], 0
    for chunk in groups.edges(topology):
        end = filled + chunk.num_edges
        indices[filled:end], weights[filled:end], filled = chunk.indices, chunk.weights, end
        degrees.append(np.diff(chunk.indptr))
    return Topology(offsets_of(np.concatenate(degrees)), indices[:filled], weights[:filled])


def _pair_leftovers(partner: np.ndarray, favourite: np.ndarray, sizes: np.ndarray, most: int) -> None:
    """First those with the same favourite neighbour, or with none; only if there are no such pairs, any."""
    free = np.flatnonzero(partner == np.arange(len(partner)))
    free = free[np.lexsort((sizes[free], favourite[free]))]
    place = np.arange(len(free)) - np.searchsorted(favourite[free], favourite[free])
    firsts = np.flatnonzero((place[:-1] % 2 == 0) & (place[1:] > 0))
    if not len(firsts) and len(free) == len(partner):
        firsts = np.arange(0, len(free) - 1, 2)
    one, other = free[firsts[:most]], free[firsts[:most] + 1]
    partner[one], partner[other] = other, one


def matching(graph: GraphData, labelled: np.ndarray, count: int, random: np.random.Generator) -> Groups:
    """Level by level, each node joins the neighbour that lowers the normalised cut most (Dhillon et al. 2007)."""
    level, mapping, sizes = graph.topology, np.arange(graph.num_nodes), np.ones(graph.num_nodes, np.int64)
    while (excess := len(sizes) - count) > 0:
        gains = 1 / np.abs(level.row_sums(None)[0]).clip(1e-12, 1e30)
        order = random.permutation(len(sizes))
        order = order[np.argsort(np.log2(sizes[order]).astype(np.int8), kind="stable")]  # the small ones choose first
        weights = NO_VALUES if level.weights is None else level.weights
        partner, favourite, pairs = pair_up((level.indptr, level.indices, weights), gains, order, excess)
        if pairs < min(excess, _STALLED * len(sizes)):
            _pair_leftovers(partner, favourite, sizes, excess - pairs)
        leads = partner >= np.arange(len(sizes))
        group_of = (np.cumsum(leads) - 1)[np.minimum(partner, np.arange(len(sizes)))]
        mapping, sizes = group_of[mapping], np.bincount(group_of, sizes).astype(np.int64)
        if len(sizes) > count:
            level = _contracted(level, Groups(group_of, len(sizes)))
    return Groups(mapping, count)


def partition(graph: GraphData, labelled: np.ndarray, count: int, random: np.random.Generator) -> Groups:
    return Groups(compute_partition(graph.topology, count, "fast"), count)


def random_nodes(graph: GraphData, labelled: np.ndarray, count: int, random: np.random.Generator) -> Groups:
    """The subgraph among random nodes. Training nodes come first, or a small one could be left with no label."""
    priority, mapping = random.random(graph.num_nodes), np.full(graph.num_nodes, -1)
    priority[labelled] -= 1
    mapping[np.sort(np.argpartition(priority, count - 1)[:count])] = np.arange(count)
    return Groups(mapping, count)
