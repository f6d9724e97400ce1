"""Growing a subgraph from seeds, hop by hop. Each node is sampled once, when it is first met, as in PyG."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from scalegnn.graph.topology import Topology
from scalegnn.kernels.csr import row_of_entries
from scalegnn.kernels.sample import offsets_of, relabel, take
from scalegnn.sampling.subgraphs import Subgraph

# (targets, fan-out, hop) -> each target's offsets, then the chosen edges' positions, then anything.
Chooser = Callable[[np.ndarray, int, int], tuple[np.ndarray, ...]]


@dataclass(frozen=True, eq=False)
class Growth:
    subgraph: Subgraph  # seeds first, then each hop's new nodes
    nodes_per_hop: list[int]  # from the seeds on
    edges_per_hop: list[int]
    owners: np.ndarray | None  # if disjoint, the seed that each row belongs to


def grow(
    topology: Topology, seeds: np.ndarray, fanout: Sequence[int], choose: Chooser, *, disjoint: bool = False
) -> Growth:
    """With `disjoint` each seed gets a subgraph of its own, so a node can have several rows."""
    size = topology.num_nodes
    # A row is known by its node; if disjoint, by owner * size + node.
    names = seeds + size * np.arange(len(seeds)) if disjoint else seeds
    counts, indices, positions, nodes_per_hop, sampled = [], [], [], [len(seeds)], 0
    for hop, limit in enumerate(fanout):
        frontier, sampled = names[sampled:], len(names)
        offsets, chosen, *_ = choose(frontier % size if disjoint else frontier, limit, hop)
        found = take(topology.indices, chosen)
        if disjoint:
            found = found + (frontier - frontier % size)[row_of_entries(offsets)]
        names, numbers = relabel(names, found, size * len(seeds) if disjoint else size)
        counts.append(np.diff(offsets))
        indices.append(numbers)
        positions.append(chosen)
        nodes_per_hop.append(len(names) - sampled)
    indptr = offsets_of(np.concatenate([*counts, np.zeros(len(names) - sampled, np.int64)]))
    owners, nodes = np.divmod(names, size) if disjoint else (None, names)
    subgraph = Subgraph(nodes, indptr, np.concatenate(indices), np.concatenate(positions))
    return Growth(subgraph, nodes_per_hop, [len(chosen) for chosen in positions], owners)
