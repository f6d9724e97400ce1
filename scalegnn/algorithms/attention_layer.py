"""GATConv on fused kernels. It holds a few numbers for each edge and head, never a message."""

import numpy as np
import torch
import torch.nn.functional as F
import torch_geometric.nn as pyg
from torch import Tensor

from scalegnn.algorithms.stage import GATHER_COST, Size, Stage
from scalegnn.algorithms.steps import Dense
from scalegnn.graph.batch import Block
from scalegnn.kernels.attention import repeat_for_heads
from scalegnn.sparse import operators
from scalegnn.sparse.attention import attend, for_heads
from scalegnn.sparse.dense import dense
from scalegnn.sparse.matrix import Matrix, multiply, select_rows
from scalegnn.sparse.tensors import to_tensor


class Gat:
    fused = True

    def __init__(self, conv: pyg.GATConv) -> None:
        self._conv = conv

    @staticmethod
    def supports(conv: pyg.GATConv) -> bool:
        fill = conv.fill_value
        return conv.lin is not None and (conv.edge_dim != 1 or isinstance(fill, int | float) or fill == "mean")

    def _edges(self, block: Block) -> Matrix:
        conv = self._conv
        if not conv.add_self_loops:
            return operators.weighted(block)
        fill = None if isinstance(conv.fill_value, str) else float(conv.fill_value)
        return operators.with_one_loop(block, fill if conv.edge_dim == 1 else 1.0)

    def _coefficients(self, source: Tensor, target: Tensor, block: Block) -> tuple[Matrix, Tensor]:
        conv, heads = self._conv, self._conv.heads
        key = (Gat, conv.add_self_loops, conv.edge_dim, conv.fill_value)
        edges = block.derived(key, lambda: self._edges(block))
        matrix = block.derived((key, heads), lambda: for_heads(edges, heads))
        entry = None
        if conv.edge_dim == 1 and block.weights is not None:
            gains = (conv.lin_edge.weight.view(heads, -1) * conv.att_edge[0]).sum(1)
            places = repeat_for_heads(edges.indptr, np.arange(len(edges.indices)), heads, len(edges.indices))
            entry = torch.outer(to_tensor(edges.values), gains).view(-1)[torch.from_numpy(places[1])]
        alpha = attend(matrix, source.view(-1), select_rows(target, block.own).view(-1), entry, conv.negative_slope)
        if conv.training and 0 < conv.dropout < 1:  # the ReLU changes no coefficient, and brings the fast mask
            return matrix, dense(alpha.view(-1, heads), None, relu=True, dropout=conv.dropout).view(-1)
        return matrix, F.dropout(alpha, conv.dropout, conv.training)

    def stage(self, size: Size) -> Stage:
        conv, (sources, targets, edges) = self._conv, size
        heads, width, inputs = conv.heads, conv.out_channels, conv.lin.weight.shape[1]
        weight = conv.lin.weight.view(heads, width, inputs)
        # A head's score is linear in x, so it needs no projected row.
        to_source, to_target = (torch.einsum("hc,hcf->hf", att[0], weight) for att in (conv.att_src, conv.att_dst))
        # With few targets, each head averages the raw rows and projects only that.
        cost_before = sources * inputs * width + GATHER_COST * (edges + targets) * width
        first = cost_before <= targets * inputs * width + GATHER_COST * (edges + targets) * inputs / heads**0.5

        def project(x: Tensor) -> tuple[Tensor, ...]:
            rows = dense(x, conv.lin.weight) if first else x
            return rows, dense(x, to_source), dense(x, to_target), *([] if conv.res is None else [x])

        def propagate(z: tuple[Tensor, ...], block: Block) -> Tensor:
            matrix, alpha = self._coefficients(z[1], z[2], block)
            if first:
                out = multiply(matrix, z[0].view(-1, width), alpha).view(-1, heads, width)
            else:
                shared = Matrix(matrix.indptr, matrix.indices // heads, matrix.values, block.num_sources)
                out = torch.einsum("nhf,hcf->nhc", multiply(shared, z[0], alpha).view(-1, heads, inputs), weight)
            out = out.reshape(-1, heads * width) if conv.concat else out.mean(1)
            return out if conv.res is None else out + conv.res(select_rows(z[3], block.own))

        return Stage(project=project, propagate=propagate, steps=[Dense(None, conv.bias)], edge_width=4 + 4 * heads)
