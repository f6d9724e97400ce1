"""The registry of the layers that have kernels. Some others can run through PyG's own bipartite call."""

from collections.abc import Callable, Iterable
from functools import cache, partial

import torch
import torch_geometric.nn as pyg
from torch import Tensor

from scalegnn.algorithms.attention_layer import Gat, GatV2
from scalegnn.algorithms.linear_layers import Gcn, Gin, Sage
from scalegnn.algorithms.row_steps import has_hooks
from scalegnn.algorithms.stage import LayerContext, LayerKernel, Stage, widest
from scalegnn.graph.blocks import Block, Size
from scalegnn.graph.data import GraphData
from scalegnn.kernels.index_ops import rows_of
from scalegnn.sparse.matrix import Rows, select_rows
from scalegnn.sparse.operators import Normalisation
from scalegnn.sparse.representations import Representation
from scalegnn.sparse.tensors import to_tensor

# Each returns None for a layer with settings that its kernel does not cover.
KERNELS: dict[type, Callable[[pyg.MessagePassing, LayerContext], LayerKernel | None]] = {
    pyg.SAGEConv: Sage.of,
    pyg.GCNConv: Gcn.of,
    pyg.GINConv: Gin.of,
    pyg.GATConv: Gat.of,
    pyg.GATv2Conv: GatV2.of,
}
_BIPARTITE = (pyg.SAGEConv, pyg.GATConv, pyg.GATv2Conv, pyg.GINConv)
_LINEAR_PARTS = ("lin", "lin_l", "lin_r", "lin_edge", "res")


class Bipartite:
    """PyG's own call, conv((sources, targets), edge_index), which makes a message for every edge."""

    fused, complexity = False, ("L (m H + n H^2)", "L (m + n) H")

    def __init__(self, conv: pyg.MessagePassing) -> None:
        self._conv = conv

    def _propagate(self, z: tuple[Rows, ...], block: Block) -> Tensor:
        conv, (block, rows) = self._conv, block.local()
        x, extra = select_rows(z[0], rows), {}
        if getattr(conv, "edge_dim", None) == 1 and block.weights is not None:
            extra["edge_attr"] = to_tensor(block.weights).clone().view(-1, 1)
        sources, targets = to_tensor(block.indices).long(), to_tensor(rows_of(block.indptr, len(block.indices)))
        return conv((x, x[: len(block.targets)]), torch.stack([sources, targets]), **extra)

    def projects(self, size: Size) -> bool:
        return False

    def stage(self, size: Size) -> Stage:
        return Stage(propagate=self._propagate, edge_width=5 * widest(self._conv))


def _kernel_for(conv: pyg.MessagePassing, context: LayerContext) -> LayerKernel | None:
    if getattr(conv, "flow", None) != "source_to_target":
        return None
    linears = [part for name in _LINEAR_PARTS if (part := getattr(conv, name, None)) is not None]
    is_plain = not has_hooks(conv) and not conv.explain and all(type(part) is pyg.Linear for part in linears)
    if is_plain and type(conv) in KERNELS and (kernel := KERNELS[type(conv)](conv, context)):
        return kernel
    return Bipartite(conv) if type(conv) in _BIPARTITE else None


def kernels_for(
    convs: Iterable[pyg.MessagePassing], graph: GraphData, representation: Representation
) -> list[LayerKernel] | None:
    """One for each convolution, or None if one of them can only run on a whole subgraph."""
    context = LayerContext(graph, representation, cache(partial(Normalisation.of, graph)))
    kernels = [_kernel_for(conv, context) for conv in convs]
    return None if None in kernels else list(filter(None, kernels))
