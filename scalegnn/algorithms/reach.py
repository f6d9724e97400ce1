"""The nodes that each operation must compute for the last one's to be exact, and what inference holds of them."""

from collections.abc import Sequence

import numpy as np
from torch import nn

from scalegnn.algorithms.norms import needs_moments
from scalegnn.algorithms.probes import evaluating
from scalegnn.algorithms.program import GraphLayer, Program, RowOperation
from scalegnn.graph.blocks import Size
from scalegnn.graph.data import GraphData


def graph_wide_norms(program: Program) -> list[list[nn.Module]]:
    """For each operation, its norms that look across all nodes even in evaluation."""
    with evaluating(program.model):
        steps = [program.prepare(number, Size(1, 1, 1))[1] for number in range(len(program.operations))]
    return [[step for step in some if isinstance(step, nn.Module) and needs_moments(step)] for some in steps]


def operation_nodes(program: Program, graph: GraphData, wanted: np.ndarray) -> list[np.ndarray]:
    """Operation k reads the rows of entry k, and makes those of entry k + 1. All are sorted and distinct."""
    found = [wanted]
    for operation, norms in reversed(list(zip(program.operations, graph_wide_norms(program), strict=True))):
        if norms:
            found[0] = np.arange(graph.num_nodes)
        grows = isinstance(operation, GraphLayer) and len(found[0]) < graph.num_nodes
        found.insert(0, graph.topology.reach(found[0]) if grows else found[0])
    return found


def operation_sizes(program: Program, graph: GraphData, nodes: Sequence[np.ndarray]) -> list[Size]:
    sizes = []
    for operation, sources, targets in zip(program.operations, nodes, nodes[1:], strict=False):
        edges = int(graph.topology.degrees(targets).sum()) if isinstance(operation, GraphLayer) else 0
        sizes.append(Size(len(sources), len(targets), edges))
    return sizes


def plan_bytes(program: Program, num_nodes: int) -> int:
    """What one validation keeps for the next, at most: each layer's nodes, and every node's row among them."""
    return 12 * num_nodes * (program.blocks or 0)


def held_matrices(program: Program, sizes: Sequence[Size], layer_inputs: Sequence[int], out: int) -> list[list[int]]:
    """For each operation of exact inference, the bytes of the matrices that exist while it runs, the oldest first.

    `layer_inputs` has the numbers that each graph layer keeps of a source, and `out` is the bytes of the result.
    """
    operations, held = program.operations, []
    waiting = [(0, 4 * sizes[0].sources * layer_inputs[0])]  # the reader of each matrix, and its bytes
    for number, operation in enumerate(operations):
        readers = program.readers(number)
        if len(readers) > 1:
            waiting.append((number, 4 * sizes[number].targets * operation.width))
        for reader in readers:
            if reader == len(operations):
                waiting.append((reader, out))
            elif isinstance(operations[reader], RowOperation):
                waiting.append((reader, 4 * sizes[reader].targets * operation.width))
            else:
                waiting.append((reader, 4 * sizes[reader].sources * layer_inputs[reader]))
        held.append([size for _, size in waiting])
        waiting = [(reader, size) for reader, size in waiting if reader > number]
    return held
