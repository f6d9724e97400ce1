"""SAGEConv, GCNConv and GINConv: a sparse matrix times the rows times the weights, in the cheaper order."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
import torch_geometric.nn as pyg
from torch import Tensor, nn

from scalegnn.algorithms.stage import Size, Stage, projects_first
from scalegnn.algorithms.steps import Dense, Step, is_plain_linear
from scalegnn.graph.batch import Block
from scalegnn.sparse import operators
from scalegnn.sparse.dense import dense
from scalegnn.sparse.matrix import Matrix, multiply, select_rows


def _apply(operator: Callable[..., Matrix], x: Tensor, block: Block, **settings: object) -> Tensor:
    return multiply(block.derived((operator, *settings.items()), lambda: operator(block, **settings)), x)


def _linear_stage(
    aggregate: Callable[[Tensor, Block], Tensor],
    weight: Tensor,
    bias: Tensor | None,
    rest: Sequence[Step],
    size: Size,
) -> Stage:
    first = projects_first(size, weight.shape[1], weight.shape[0])
    return Stage(
        project=(lambda x: (dense(x, weight),)) if first else None,
        propagate=lambda z, block: aggregate(z[0], block),
        steps=[Dense(None if first else weight, bias), *rest],
    )


class Sage:
    fused = True

    def __init__(self, conv: pyg.SAGEConv) -> None:
        self._conv = conv
        self._mean = type(conv.aggr_module) is pyg.MeanAggregation

    def stage(self, size: Size) -> Stage:
        conv, mean = self._conv, self._mean
        weight, bias = conv.lin_l.weight, conv.lin_l.bias
        outputs, inputs = weight.shape
        rest = [partial(F.normalize, dim=-1)] if conv.normalize else []
        if not conv.root_weight:
            return _linear_stage(partial(_apply, operators.neighbours, mean=mean), weight, bias, rest, size)
        if projects_first(size, inputs, outputs, matmuls=2):
            stacked = torch.cat([weight, conv.lin_r.weight])
            combine = partial(_apply, operators.neighbours_plus_self, mean=mean, paired=True)
            return Stage(
                project=lambda x: (dense(x, stacked),),
                propagate=lambda z, block: combine(z[0].view(-1, outputs), block),
                steps=[Dense(None, bias), *rest],
            )
        beside = partial(_apply, operators.neighbours_beside_self, mean=mean)
        return Stage(
            propagate=lambda z, block: beside(z[0], block).view(-1, 2 * inputs),
            steps=[Dense(torch.cat([weight, conv.lin_r.weight], dim=1), bias), *rest],
        )


class Gcn:
    fused = True

    def __init__(self, conv: pyg.GCNConv, normalisation: operators.Normalisation | None) -> None:
        self._conv = conv
        self._aggregate = partial(_apply, operators.gcn, normalisation=normalisation)

    def stage(self, size: Size) -> Stage:
        return _linear_stage(self._aggregate, self._conv.lin.weight, self._conv.bias, [], size)


class Gin:
    """Sums are not rescaled for sampling: that was seen to wreck training."""

    fused = True

    def __init__(self, conv: pyg.GINConv) -> None:
        self._conv = conv

    def _aggregate(self, x: Tensor, block: Block) -> Tensor:
        out, eps = _apply(operators.neighbours_plus_self, x, block), self._conv.eps
        return out.addcmul(select_rows(x, block.own), eps) if eps.requires_grad or eps.item() else out

    def stage(self, size: Size) -> Stage:
        first, *rest = steps = _unrolled(self._conv.nn)
        if isinstance(first, nn.Linear | pyg.Linear) and is_plain_linear(first):
            return _linear_stage(self._aggregate, first.weight, first.bias, rest, size)
        return Stage(propagate=lambda z, block: self._aggregate(z[0], block), steps=steps)


def _unrolled(mlp: Any) -> list[Step]:
    """PyG's MLP as its parts, so that they can fuse and its norms can be seen."""
    if type(mlp) is not pyg.MLP or any(mlp.dropout):
        return [mlp]
    steps = []
    for linear, norm in zip(mlp.lins, mlp.norms, strict=False):
        steps += [linear, mlp.act, norm] if mlp.act_first else [linear, norm, mlp.act]
    return [step for step in (*steps, *mlp.lins[len(mlp.norms) :]) if step is not None]
