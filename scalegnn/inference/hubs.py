"""Exact inference never cuts a node's edges into chunks, so one node with many of them needs room of its own."""

from dataclasses import dataclass

import numpy as np

from scalegnn.algorithms.program import Program
from scalegnn.algorithms.stage import widest
from scalegnn.algorithms.sweeps import level_nodes
from scalegnn.graph.blocks import Size
from scalegnn.progress import format_bytes

# A node that needs less is within the smallest chunk.
_LEAST_BYTES = 4 << 20
# A chunk's temporaries, over what its edges are counted as.
_COPIES = 2


@dataclass(frozen=True)
class Hub:
    edges: int
    bytes: int

    def describe(self) -> str:
        return f"Exact inference needs {format_bytes(self.bytes)} for one node's {self.edges:,} edges"


def edge_bytes(program: Program, edge_width: int, width: int) -> int:
    """What a chunk takes on the host for each edge, in a layer that holds `edge_width` floats for it."""
    for_features = program.edges.feature_width and 16 + 8 * program.edges.feature_width
    return 16 + 4 * edge_width + for_features + program.representation.chunk_bytes(0, width)[1]


def largest_hub(program: Program, wanted: np.ndarray) -> Hub | None:
    """Among the nodes that the sorted `wanted` depend on. Call it with the model in evaluation mode."""
    graph, width = program.edges.graph, max(widest(program.model), sum(table.width for table in program.input))
    everything = Size(graph.num_nodes, graph.num_nodes, graph.num_edges)
    sizes = [
        (layer.level, _COPIES * edge_bytes(program, layer.prepare(everything)[0].edge_width, width))
        for layer in program.layers
    ]
    if not sizes or np.diff(graph.topology.indptr).max() * max(each for _, each in sizes) < _LEAST_BYTES:
        return None
    degrees = [int(graph.topology.degrees(nodes).max()) for nodes in level_nodes(program, wanted)]
    largest = max((Hub(degrees[level], degrees[level] * each) for level, each in sizes), key=lambda hub: hub.bytes)
    return largest if largest.bytes >= _LEAST_BYTES else None
