"""Layers whose aggregation is no matrix product: the maximum over neighbours, and GINEConv."""

from collections.abc import Sequence

import torch
import torch_geometric.nn as pyg
from torch import Tensor, nn

from scalegnn.algorithms.stage import LayerContext, Stage
from scalegnn.graph.blocks import Block, Size
from scalegnn.kernels.csr import NO_VALUES
from scalegnn.sparse.matrix import Matrix, Rows, as_tensor, select_rows
from scalegnn.sparse.nonlinear import largest, rectified_sum
from scalegnn.sparse.tensors import to_tensor


def _as_floats(x: Rows) -> tuple[Tensor]:
    """These kernels cannot read stored features where they lie."""
    return (as_tensor(x),)


def _pattern(block: Block) -> Matrix:
    return block.derived("pattern", lambda: Matrix(block.indptr, block.indices, NO_VALUES, block.num_sources))


class Largest:
    fused, complexity = True, ("L (m H + n H^2)", "L (m + n H)")

    def projects(self, size: Size) -> bool:
        return True

    def stage(self, size: Size) -> Stage:
        return Stage(project=_as_floats, propagate=lambda z, block: largest(_pattern(block), as_tensor(z[0])))


class Gine:
    """GINEConv up to its `nn`. The graph's edge features go through the linear `maps`, which are multiplied first."""

    fused, complexity = True, ("L (m H + n H^2)", "L (m + n H)")

    def __init__(self, conv: pyg.GINEConv, context: LayerContext, *, maps: Sequence[nn.Linear]) -> None:
        self._conv, self._maps = conv, maps

    def projects(self, size: Size) -> bool:
        return True

    def stage(self, size: Size) -> Stage:
        first, *others = self._maps
        weight: Tensor = first.weight
        bias: Tensor = weight.new_zeros(len(weight)) if first.bias is None else first.bias
        with torch.autocast(weight.device.type, enabled=False):
            for linear in others:
                weight, bias = linear.weight @ weight, nn.functional.linear(bias, linear.weight, linear.bias)

        def propagate(z: tuple[Rows, ...], block: Block) -> Tensor:
            assert block.edge_features is not None
            x, features = as_tensor(z[0]), to_tensor(block.edge_features)
            out = rectified_sum(_pattern(block), x, features, weight.t(), bias)
            return out.addcmul(select_rows(x, block.target_rows), 1 + self._conv.eps)

        return Stage(project=_as_floats, propagate=propagate)
