"""Choosing how each convolution runs: on a fused kernel, through PyG's bipartite call, or not by layers."""

from functools import cache, partial

import torch
import torch_geometric.nn as pyg
from torch import Tensor, nn

from scalegnn.algorithms.attention_layer import Gat, GatV2
from scalegnn.algorithms.linear_layers import Gcn, Gin, Sage
from scalegnn.algorithms.stage import Layer, Size, Stage
from scalegnn.algorithms.steps import has_hooks
from scalegnn.graph.batch import Block
from scalegnn.graph.data import GraphData
from scalegnn.kernels.either import rows_of
from scalegnn.sparse.matrix import select_rows
from scalegnn.sparse.operators import Normalisation
from scalegnn.sparse.representations import Representation
from scalegnn.sparse.tensors import to_tensor

_BIPARTITE = (pyg.SAGEConv, pyg.GATConv, pyg.GATv2Conv, pyg.GINConv)
_LINEAR_PARTS = ("lin", "lin_l", "lin_r", "lin_edge", "res")


def edge_index_of(block: Block) -> Tensor:
    return torch.stack([to_tensor(block.indices).long(), to_tensor(rows_of(block.indptr, len(block.indices)))])


def widest(module: nn.Module) -> int:
    """The largest dimension of any parameter: a bound on the width of the module's rows."""
    return max((max(parameter.shape, default=1) for parameter in module.parameters()), default=1)


class Bipartite:
    """PyG's own call, conv((sources, targets), edge_index), which makes a message for every edge."""

    fused, complexity = False, ("L (m H + n H^2)", "L (m + n) H")

    def __init__(self, conv: pyg.MessagePassing) -> None:
        self._conv = conv

    def _propagate(self, z: tuple[Tensor, ...], block: Block) -> Tensor:
        conv, (block, rows) = self._conv, block.local()
        x, extra = select_rows(z[0], rows), {}
        if getattr(conv, "edge_dim", None) == 1 and block.weights is not None:
            extra["edge_attr"] = to_tensor(block.weights).clone().view(-1, 1)
        return conv((x, x[: len(block.targets)]), edge_index_of(block), **extra)

    def projects(self, size: Size) -> bool:
        return False

    def stage(self, size: Size) -> Stage:
        return Stage(propagate=self._propagate, edge_width=5 * widest(self._conv))


def make_layers(convs: nn.ModuleList, graph: GraphData, representation: Representation) -> list[Layer] | None:
    """A Layer for each convolution, or None if one of them can only run on a whole subgraph."""
    normalisation = cache(partial(Normalisation.of, graph))

    def make(conv: pyg.MessagePassing) -> Layer | None:
        kind, aggregation = type(conv), type(getattr(conv, "aggr_module", None))
        if getattr(conv, "flow", None) != "source_to_target":
            return None
        linears = [part for name in _LINEAR_PARTS if (part := getattr(conv, name, None)) is not None]
        if not has_hooks(conv) and not conv.explain and all(type(part) is pyg.Linear for part in linears):
            if kind is pyg.SAGEConv and aggregation in (pyg.MeanAggregation, pyg.SumAggregation) and not conv.project:
                return Sage(conv, representation)
            if kind is pyg.GINConv and aggregation is pyg.SumAggregation:
                return Gin(conv, representation)
            if kind is pyg.GATConv and aggregation is pyg.SumAggregation and Gat.supports(conv):
                return Gat(conv, representation)
            if kind is pyg.GATv2Conv and aggregation is pyg.SumAggregation and conv.edge_dim is None:
                return GatV2(conv, representation)
            if kind is pyg.GCNConv and aggregation is pyg.SumAggregation:
                # On an edge_index, PyG applies `improved` only if there are edge weights.
                fill = 2.0 if conv.improved and graph.topology.weights is not None else 1.0
                factors = normalisation(fill if conv.add_self_loops else None) if conv.normalize else None
                return Gcn(conv, representation, factors)
        return Bipartite(conv) if kind in _BIPARTITE else None

    layers = [layer for conv in convs if (layer := make(conv)) is not None]
    return layers if len(layers) == len(convs) else None
