"""Attention layers on fused kernels. They hold a few numbers for each edge and head, never a message."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
import torch_geometric.nn as pyg
from torch import Tensor

from scalegnn.algorithms.row_steps import Dense
from scalegnn.algorithms.stage import GATHER_COST, LayerContext, Stage
from scalegnn.graph.blocks import Block, Size
from scalegnn.kernels.index_ops import lengths, rows_of
from scalegnn.sparse import operators
from scalegnn.sparse.attention import attend, entries_for_heads, for_heads, pair_scores
from scalegnn.sparse.dense import dense
from scalegnn.sparse.matrix import Matrix, Rows, as_tensor, dot_products, select_rows
from scalegnn.sparse.tensors import to_tensor

_NO_EDGES = -1e30  # stands for the logarithm of 0, so that a node without any edge gets no NaN


def _dropped(alpha: Tensor, conv: pyg.MessagePassing) -> Tensor:
    if conv.training and 0 < conv.dropout < 1:
        return dense(alpha.view(-1, conv.heads), None, dropout=conv.dropout).view(-1)
    return F.dropout(alpha, conv.dropout, conv.training)


def _softmax(matrix: Matrix, scores: Tensor) -> Tensor:
    return attend(matrix, scores.new_zeros(matrix.num_columns), scores.new_zeros(matrix.num_rows), scores, 1.0)


class _Attention:
    fused, complexity = True, ("L (m H + n H^2)", "L (m heads + n H)")

    def __init__(self, conv: pyg.MessagePassing, context: LayerContext) -> None:
        self._conv, self._representation = conv, context.representation

    def projects(self, size: Size) -> bool:
        return True

    def _edges(self, block: Block) -> Matrix:
        conv = self._conv
        if not conv.add_self_loops:
            return operators.weighted(block)
        fill = None if isinstance(conv.fill_value, str) else float(conv.fill_value)
        return operators.with_one_loop(block, fill if conv.edge_dim == 1 else 1.0)

    def _matrices(self, block: Block) -> tuple[Matrix, Matrix]:
        """The edges that the layer attends over, and those repeated for each head."""
        conv = self._conv
        key = (_Attention, conv.add_self_loops, conv.edge_dim, conv.fill_value)
        edges = block.derived(key, lambda: self._edges(block))
        return edges, block.derived((key, conv.heads), lambda: for_heads(edges, conv.heads))

    def _stage(
        self,
        project: Callable[[Rows], tuple[Tensor, ...]],
        heads_of: Callable[[Sequence[Tensor], Block], Tensor],
        weight: Tensor | None = None,
    ) -> Stage:
        """`heads_of(z, block)` gives a row for each target and head, which `weight` then maps head by head."""
        conv = self._conv
        # If only the bias follows the weight, it is a row step, and so fuses with ReLU and dropout.
        now, later = (None, weight) if conv.concat and conv.res is None else (weight, None)

        def propagate(z: tuple[Rows, ...], block: Block) -> Tensor:
            out = heads_of(list(map(as_tensor, z)), block)
            out = dense(out.reshape(-1, conv.heads * out.shape[-1]), now)
            out = out if conv.concat else out.unflatten(1, (conv.heads, -1)).mean(1)
            return out if conv.res is None else out + select_rows(z[-1], block.target_rows)

        return Stage(
            project=project if conv.res is None else lambda x: (*project(x), dense(x, conv.res.weight)),
            propagate=propagate,
            steps=[Dense(later, conv.bias)],
            edge_width=4 + 4 * conv.heads,
        )


class Gat(_Attention):
    def _coefficients(self, source: Tensor, target: Tensor, block: Block) -> tuple[Matrix, Tensor]:
        conv, heads, (edges, matrix) = self._conv, self._conv.heads, self._matrices(block)
        entry = None
        if conv.edge_dim == 1 and block.weights is not None:
            gains = (conv.lin_edge.weight.view(heads, -1) * conv.att_edge[0]).sum(1)
            entry = torch.outer(to_tensor(edges.values), gains).view(-1)[entries_for_heads(edges, heads)]
        alpha = attend(
            matrix, source.view(-1), select_rows(target, block.target_rows).view(-1), entry, conv.negative_slope
        )
        return matrix, _dropped(alpha, conv)

    def stage(self, size: Size) -> Stage:
        conv, (sources, targets, edges) = self._conv, size
        heads, width, inputs = conv.heads, conv.out_channels, conv.lin.weight.shape[1]
        weight = conv.lin.weight.view(heads, width, inputs)
        # A head's score is linear in x, so it needs no projected row.
        to_source, to_target = (torch.einsum("hc,hcf->hf", att[0], weight) for att in (conv.att_src, conv.att_dst))
        # With few targets, each head averages the raw rows and projects only that.
        cost_before = sources * inputs * width + GATHER_COST * (edges + targets) * width
        first = cost_before <= targets * inputs * width + GATHER_COST * (edges + targets) * inputs / heads**0.5

        def project(x: Rows) -> tuple[Tensor, ...]:
            rows = dense(x, conv.lin.weight) if first else as_tensor(x)
            scores = dense(x, torch.cat([to_source, to_target]))  # one pass over x
            return rows, scores[:, :heads].contiguous(), scores[:, heads:].contiguous()

        def heads_of(z: Sequence[Tensor], block: Block) -> Tensor:
            (matrix, alpha), multiply = self._coefficients(z[1], z[2], block), self._representation.multiply
            if first:
                return multiply(matrix, z[0].view(-1, width), alpha)
            shared = Matrix(matrix.indptr, matrix.indices // heads, matrix.values, block.num_sources)
            return multiply(shared, z[0], alpha)

        return self._stage(project, heads_of, None if first else weight)


class GatV2(_Attention):
    """Its scores are not linear in x, so every source is projected."""

    def _project(self, x: Rows) -> tuple[Tensor, ...]:
        conv = self._conv
        sides = [conv.lin_l] if conv.share_weights else [conv.lin_l, conv.lin_r]
        return tuple(dense(x, side.weight, side.bias) for side in sides)

    def _heads(self, z: Sequence[Tensor], block: Block) -> Tensor:
        conv, width, matrix = self._conv, self._conv.out_channels, self._matrices(block)[1]
        left, right = (
            z[0].view(-1, width),
            select_rows(z[0 if conv.share_weights else 1], block.target_rows).view(-1, width),
        )
        scores = pair_scores(matrix, left, right, conv.att[0], conv.negative_slope)
        alpha = _dropped(_softmax(matrix, scores), conv)
        return self._representation.multiply(matrix, left, alpha)

    def stage(self, size: Size) -> Stage:
        return self._stage(self._project, self._heads)


class _OfRows(ABC):
    """Attention over rows that were projected beforehand, so that sources and targets may be of two types."""

    fused, complexity = True, _Attention.complexity

    def __init__(self, conv: pyg.MessagePassing, context: LayerContext) -> None:
        self._conv, self._representation = conv, context.representation

    def projects(self, size: Size) -> bool:
        return False

    @abstractmethod
    def _heads(self, z: Sequence[Tensor], matrix: Matrix) -> Tensor:
        """[targets * heads, width], from z with a row for each node and head."""

    def _propagate(self, z: tuple[Rows, ...], block: Block) -> Tensor:
        heads = self._conv.heads
        matrix = block.derived((_OfRows, heads), lambda: for_heads(operators.weighted(block), heads))
        by_head = [rows.reshape(len(rows) * heads, rows.shape[1] // heads) for rows in map(as_tensor, z)]
        return self._heads(by_head, matrix).reshape(len(block.targets), -1)

    def stage(self, size: Size) -> Stage:
        return Stage(propagate=self._propagate, edge_width=4 + 4 * self._conv.heads)


class DotProductAttention(_OfRows):
    """TransformerConv's. It takes keys and values for its sources, and queries for its targets."""

    def _heads(self, z: Sequence[Tensor], matrix: Matrix) -> Tensor:
        keys, values, queries = z
        alpha = _softmax(matrix, dot_products(matrix, queries, keys) / keys.shape[1] ** 0.5)
        return self._representation.multiply(matrix, values, _dropped(alpha, self._conv))


class PartOfAttention(_OfRows):
    """Like that, for one of several relations that share a softmax, as in HGTConv.

    After each head's row comes the logarithm of its summed exponentials, which tells the relation's share.
    """

    def _heads(self, z: Sequence[Tensor], matrix: Matrix) -> Tensor:
        keys, values, queries = z
        scores = dot_products(matrix, queries, keys)
        alpha, rows = _softmax(matrix, scores), to_tensor(rows_of(matrix.indptr, len(matrix.indices)))
        # This sum has the value of logsumexp(scores), and its gradient.
        terms = alpha.detach() * scores - torch.xlogy(alpha, alpha).detach()
        floor = torch.where(to_tensor(lengths(matrix.indptr)) == 0, _NO_EDGES, 0.0)
        logarithms = floor.index_add(0, rows, terms.float())
        return torch.cat([self._representation.multiply(matrix, values, alpha).float(), logarithms[:, None]], dim=1)


class AdditiveAttention(_OfRows):
    """GATConv's and HANConv's. It takes rows and a score a head for its sources, and a score a head for its targets."""

    def _heads(self, z: Sequence[Tensor], matrix: Matrix) -> Tensor:
        alpha = attend(matrix, z[1].flatten(), z[2].flatten(), None, self._conv.negative_slope)
        return self._representation.multiply(matrix, z[0], _dropped(alpha, self._conv))


class PairAttention(_OfRows):
    """GATv2Conv's. It takes rows for its sources, and rows for its targets."""

    def _heads(self, z: Sequence[Tensor], matrix: Matrix) -> Tensor:
        alpha = _softmax(matrix, pair_scores(matrix, z[0], z[1], self._conv.att[0], self._conv.negative_slope))
        return self._representation.multiply(matrix, z[0], _dropped(alpha, self._conv))
