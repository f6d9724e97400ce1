"""The nodes that each layer must compute, for the last one's to be exact."""

import numpy as np

from scalegnn.algorithms.layerwise import LayerwiseExecutor
from scalegnn.algorithms.norms import needs_moments
from scalegnn.algorithms.probes import evaluating
from scalegnn.algorithms.stage import Size
from scalegnn.graph.data import GraphData


def layer_nodes(executor: LayerwiseExecutor, graph: GraphData, nodes: np.ndarray) -> list[np.ndarray]:
    """Layer k reads the rows of entry k, and makes those of entry k + 1. All are sorted and distinct."""
    found, topology = [nodes], graph.topology
    for number in reversed(range(executor.depth)):
        with evaluating(executor):
            if any(map(needs_moments, executor.stage(number, (1, 1, 1))[1])):
                found[0] = np.arange(graph.num_nodes)
        same = len(found[0]) == graph.num_nodes or (number == 0 and executor.tables is not None)
        found.insert(0, found[0] if same else topology.reach(found[0]))
    return found


def layer_sizes(executor: LayerwiseExecutor, graph: GraphData, nodes: list[np.ndarray]) -> list[Size]:
    first = int(executor.tables is not None)
    return [
        (len(nodes[k]), len(targets), int(graph.topology.degrees(targets).sum()) if k >= first else 0)
        for k, targets in enumerate(nodes[1:])
    ]
