"""Layers that add up their neighbours: a sparse matrix times the rows times the weights, in the cheaper order."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch.nn.functional as F
import torch_geometric.nn as pyg
from torch import Tensor, nn

from scalegnn.algorithms.row_steps import Dense, RowStep
from scalegnn.algorithms.stage import LayerContext, Stage, projects_first
from scalegnn.graph.blocks import Block, Size
from scalegnn.sparse import operators
from scalegnn.sparse.dense import dense
from scalegnn.sparse.matrix import Matrix, Rows, as_tensor, select_rows
from scalegnn.sparse.propagation import Propagation
from scalegnn.sparse.weights import joined_weights

_Aggregate = Callable[[Rows, Block], Tensor]
_COMPLEXITY = "L (m H + n H^2)", "L (m + n H)"


@dataclass(frozen=True)
class WholeGraph:
    """How a layer's sums over the whole graph can be made once, before training."""

    kind: Hashable  # tells this matrix from all others on the same graph
    propagation: Callable[[], Propagation]
    hops: tuple[int, ...] = (1,)  # of the tables that the layer takes, side by side


def _product(context: LayerContext, operator: Callable[..., Matrix], **settings: object) -> _Aggregate:
    key = operator, *settings.items()
    return lambda x, block: context.representation.multiply(block.derived(key, lambda: operator(block, **settings)), x)


def _linear_stage(
    aggregate: _Aggregate, weight: Tensor, bias: Tensor | None, rest: Sequence[RowStep], *, projects: bool
) -> Stage:
    return Stage(
        project=(lambda x: (dense(x, weight),)) if projects else None,
        propagate=lambda z, block: aggregate(z[0], block),
        steps=[Dense(None if projects else weight, bias), *rest],
    )


@dataclass(frozen=True)
class Hop:
    """A weighted sum over each node's neighbours. A linear map that follows it may be applied before it."""

    aggregate: _Aggregate
    whole_graph: WholeGraph | None = None
    linear: nn.Linear | None = None

    fused, complexity = True, _COMPLEXITY

    @classmethod
    def normalised(cls, layer: nn.Module, context: LayerContext, *, normalize: bool, fill: float | None) -> "Hop":
        """GCN's, with added self-loops of the weight `fill`."""
        normalisation = context.normalisation(fill) if normalize else None
        propagation = partial(Propagation.gcn, context.graph, normalisation)
        whole_graph = WholeGraph(("gcn", fill) if normalize else "adjacency", propagation)
        return cls(_product(context, operators.gcn, normalisation=normalisation), whole_graph)

    @classmethod
    def of_neighbours(cls, context: LayerContext, *, mean: bool, weighted: bool) -> "Hop":
        if weighted:
            return cls(_product(context, operators.weighted_neighbours, mean=mean))
        return cls(_product(context, operators.neighbours, mean=mean))

    @classmethod
    def plain(cls, layer: nn.Module, context: LayerContext, *, mean: bool) -> "Hop":
        return cls.of_neighbours(context, mean=mean, weighted=False)

    @classmethod
    def with_own_row(cls, conv: pyg.GINConv, context: LayerContext) -> "Hop":
        """GIN's. Sums are not rescaled for sampling: that was seen to wreck training."""
        product = _product(context, operators.neighbours_plus_self)

        def aggregate(x: Rows, block: Block) -> Tensor:
            out, eps = product(x, block), conv.eps
            if eps.is_cpu and not eps.requires_grad and eps.item() == 0:  # on a device, asking would mean a wait
                return out
            return out.addcmul(select_rows(x, block.target_rows), eps)

        return cls(aggregate)

    def followed_by(self, linear: nn.Linear) -> "Hop":
        return replace(self, linear=linear)

    def projects(self, size: Size) -> bool:
        return self.linear is not None and projects_first(size, *reversed(self.linear.weight.shape))

    def stage(self, size: Size) -> Stage:
        if self.linear is None:
            return Stage(propagate=lambda z, block: self.aggregate(z[0], block))
        return _linear_stage(self.aggregate, self.linear.weight, self.linear.bias, [], projects=self.projects(size))


class Sage:
    fused, complexity = True, _COMPLEXITY

    def __init__(self, conv: pyg.SAGEConv, context: LayerContext) -> None:
        self._conv, self._product = conv, partial(_product, context)
        self._mean = type(conv.aggr_module) is pyg.MeanAggregation
        propagation = partial(Propagation.neighbours, context.graph, mean=self._mean)
        self.whole_graph = WholeGraph(("neighbours", self._mean), propagation, (1, 0) if conv.root_weight else (1,))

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
            stacked = joined_weights(weight, conv.lin_r.weight, 0)
            combine = self._product(operators.neighbours_plus_self, mean=mean, paired=True)
            return Stage(
                project=lambda x: (dense(x, stacked),),
                propagate=lambda z, block: combine(as_tensor(z[0]).view(-1, outputs), block),
                steps=[Dense(None, bias), *rest],
            )
        beside = self._product(operators.neighbours_beside_self, mean=mean)
        return Stage(
            propagate=lambda z, block: beside(z[0], block).view(-1, 2 * inputs),
            steps=[Dense(joined_weights(weight, conv.lin_r.weight, 1), bias), *rest],
        )


class Gcn:
    fused, complexity = True, _COMPLEXITY

    def __init__(self, conv: pyg.GCNConv, context: LayerContext, *, normalize: bool, fill: float | None) -> None:
        self._conv, self._hop = conv, Hop.normalised(conv, context, normalize=normalize, fill=fill)
        self.whole_graph = self._hop.whole_graph

    def projects(self, size: Size) -> bool:
        outputs, inputs = self._conv.lin.weight.shape
        return projects_first(size, inputs, outputs)

    def stage(self, size: Size) -> Stage:
        conv = self._conv
        return _linear_stage(self._hop.aggregate, conv.lin.weight, conv.bias, [], projects=self.projects(size))
