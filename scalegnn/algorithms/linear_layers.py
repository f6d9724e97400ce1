"""SAGEConv, GCNConv and GINConv: a sparse matrix times the rows times the weights, in the cheaper order."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.nn.functional as F
import torch_geometric.nn as pyg
from torch import Tensor

from scalegnn.algorithms.inputs import PropagatedFeatures
from scalegnn.algorithms.row_steps import Dense, RowStep, is_plain_linear, unrolled
from scalegnn.algorithms.stage import LayerContext, Stage, projects_first
from scalegnn.graph.blocks import Block, Size
from scalegnn.graph.data import GraphData
from scalegnn.sparse import operators
from scalegnn.sparse.dense import dense
from scalegnn.sparse.matrix import Matrix, Rows, as_tensor, select_rows
from scalegnn.sparse.propagation import Propagation

_Aggregate = Callable[[Rows, Block], Tensor]


class _Linear:
    fused, complexity = True, ("L (m H + n H^2)", "L (m + n H)")

    def __init__(self, conv: pyg.MessagePassing, context: LayerContext) -> None:
        self._conv, self._representation = conv, context.representation

    def _product(self, operator: Callable[..., Matrix], **settings: object) -> _Aggregate:
        key = operator, *settings.items()
        return lambda x, block: self._representation.multiply(
            block.derived(key, lambda: operator(block, **settings)), x
        )


def _linear_stage(
    aggregate: _Aggregate, weight: Tensor, bias: Tensor | None, rest: Sequence[RowStep], *, projects: bool
) -> Stage:
    return Stage(
        project=(lambda x: (dense(x, weight),)) if projects else None,
        propagate=lambda z, block: aggregate(z[0], block),
        steps=[Dense(None if projects else weight, bias), *rest],
    )


class Sage(_Linear):
    @classmethod
    def of(cls, conv: pyg.SAGEConv, context: LayerContext) -> "Sage | None":
        is_linear = type(conv.aggr_module) in (pyg.MeanAggregation, pyg.SumAggregation) and not conv.project
        return cls(conv, context) if is_linear else None

    @property
    def _mean(self) -> bool:
        return type(self._conv.aggr_module) is pyg.MeanAggregation

    def aggregated(self, graph: GraphData, *, quiet: bool) -> PropagatedFeatures:
        return PropagatedFeatures(
            graph=graph,
            hops=[1, 0] if self._conv.root_weight else [1],
            kind=("neighbours", self._mean),
            propagation=partial(Propagation.neighbours, graph, mean=self._mean),
            quiet=quiet,
        )

    def projects(self, size: Size) -> bool:
        outputs, inputs = self._conv.lin_l.weight.shape
        return projects_first(size, inputs, outputs, matmuls=2 if self._conv.root_weight else 1)

    def stage(self, size: Size) -> Stage:
        conv, mean = self._conv, self._mean
        weight, bias = conv.lin_l.weight, conv.lin_l.bias
        outputs, inputs = weight.shape
        rest = [partial(F.normalize, dim=-1)] if conv.normalize else []
        if not conv.root_weight:
            neighbours = self._product(operators.neighbours, mean=mean)
            return _linear_stage(neighbours, weight, bias, rest, projects=self.projects(size))
        if self.projects(size):
            stacked = torch.cat([weight, conv.lin_r.weight])
            combine = self._product(operators.neighbours_plus_self, mean=mean, paired=True)
            return Stage(
                project=lambda x: (dense(x, stacked),),
                propagate=lambda z, block: combine(as_tensor(z[0]).view(-1, outputs), block),
                steps=[Dense(None, bias), *rest],
            )
        beside = self._product(operators.neighbours_beside_self, mean=mean)
        return Stage(
            propagate=lambda z, block: beside(z[0], block).view(-1, 2 * inputs),
            steps=[Dense(torch.cat([weight, conv.lin_r.weight], dim=1), bias), *rest],
        )


class Gcn(_Linear):
    def __init__(self, conv: pyg.GCNConv, context: LayerContext) -> None:
        super().__init__(conv, context)
        # On an edge_index, PyG applies `improved` only if there are edge weights.
        fill = 2.0 if conv.improved and context.graph.topology.weights is not None else 1.0
        self._normalisation = context.normalisation(fill if conv.add_self_loops else None) if conv.normalize else None

    @classmethod
    def of(cls, conv: pyg.GCNConv, context: LayerContext) -> "Gcn | None":
        return cls(conv, context) if type(conv.aggr_module) is pyg.SumAggregation else None

    def aggregated(self, graph: GraphData, *, quiet: bool) -> PropagatedFeatures:
        kind = "adjacency" if self._normalisation is None else ("gcn", self._normalisation.fill)
        propagation = partial(Propagation.gcn, graph, self._normalisation)
        return PropagatedFeatures(graph=graph, hops=[1], kind=kind, propagation=propagation, quiet=quiet)

    def projects(self, size: Size) -> bool:
        outputs, inputs = self._conv.lin.weight.shape
        return projects_first(size, inputs, outputs)

    def stage(self, size: Size) -> Stage:
        aggregate = self._product(operators.gcn, normalisation=self._normalisation)
        return _linear_stage(aggregate, self._conv.lin.weight, self._conv.bias, [], projects=self.projects(size))


class Gin(_Linear):
    """Sums are not rescaled for sampling: that was seen to wreck training."""

    @classmethod
    def of(cls, conv: pyg.GINConv, context: LayerContext) -> "Gin | None":
        return cls(conv, context) if type(conv.aggr_module) is pyg.SumAggregation else None

    def _aggregate(self, x: Rows, block: Block) -> Tensor:
        out, eps = self._product(operators.neighbours_plus_self)(x, block), self._conv.eps
        if eps.is_cpu and not eps.requires_grad and eps.item() == 0:  # on a device, asking would mean a wait
            return out
        return out.addcmul(select_rows(x, block.target_rows), eps)

    def projects(self, size: Size) -> bool:
        first = unrolled(self._conv.nn)[0]
        return is_plain_linear(first) and projects_first(size, first.weight.shape[1], first.weight.shape[0])

    def stage(self, size: Size) -> Stage:
        first, *rest = unrolled(self._conv.nn)
        if is_plain_linear(first):
            return _linear_stage(self._aggregate, first.weight, first.bias, rest, projects=self.projects(size))
        return Stage(propagate=lambda z, block: self._aggregate(z[0], block), steps=[first, *rest])
