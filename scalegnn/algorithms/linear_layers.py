"""SAGEConv, GCNConv and GINConv: a sparse matrix times the rows times the weights, in the cheaper order."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
import torch_geometric.nn as pyg
from torch import Tensor, nn

from scalegnn.algorithms.stage import LINEAR_COMPLEXITY, Size, Stage, projects_first
from scalegnn.algorithms.steps import Dense, Step, is_plain_linear, unrolled
from scalegnn.algorithms.tables import Tables
from scalegnn.graph.batch import Block
from scalegnn.graph.data import GraphData
from scalegnn.sparse import operators
from scalegnn.sparse.dense import dense
from scalegnn.sparse.matrix import Matrix, select_rows
from scalegnn.sparse.propagation import Propagation
from scalegnn.sparse.representations import Representation

# A size at which no layer projects first.
_AGGREGATE_FIRST = 1, 0, 0


class _Linear:
    fused, complexity = True, LINEAR_COMPLEXITY

    def __init__(self, conv: Any, representation: Representation) -> None:
        self._conv, self._representation = conv, representation

    def _product(self, operator: Callable[..., Matrix], **settings: object) -> Callable[[Any, Block], Tensor]:
        key = operator, *settings.items()
        return lambda x, block: self._representation.multiply(
            block.derived(key, lambda: operator(block, **settings)), x
        )


class Preaggregated:
    """An input layer whose tables, side by side, are what its aggregate-first stage would propagate."""

    fused, complexity = True, LINEAR_COMPLEXITY

    def __init__(self, steps: Callable[[], Sequence[Step | None]]) -> None:
        self._steps = steps

    def projects(self, size: Size) -> bool:
        return False

    def stage(self, size: Size) -> Stage:
        def join(z: tuple[Any, ...], block: Block) -> Tensor:
            parts = [x if isinstance(x, Tensor) else select_rows(x, block.own) for x in z]
            return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)

        return Stage(propagate=join, steps=self._steps())


def _linear_stage(
    aggregate: Callable[[Tensor, Block], Tensor],
    weight: Tensor,
    bias: Tensor | None,
    rest: Sequence[Step],
    first: bool,
) -> Stage:
    return Stage(
        project=(lambda x: (dense(x, weight),)) if first else None,
        propagate=lambda z, block: aggregate(z[0], block),
        steps=[Dense(None if first else weight, bias), *rest],
    )


class Sage(_Linear):
    @property
    def _mean(self) -> bool:
        return type(self._conv.aggr_module) is pyg.MeanAggregation

    def preaggregated(self, graph: GraphData) -> tuple[Preaggregated, Tables]:
        propagation = partial(Propagation.neighbours, graph, mean=self._mean)
        tables = Tables(graph, [1, 0] if self._conv.root_weight else [1], ("neighbours", self._mean), propagation)
        return Preaggregated(lambda: self.stage(_AGGREGATE_FIRST).steps), tables

    def projects(self, size: Size) -> bool:
        outputs, inputs = self._conv.lin_l.weight.shape
        return projects_first(size, inputs, outputs, matmuls=2 if self._conv.root_weight else 1)

    def stage(self, size: Size) -> Stage:
        conv, mean = self._conv, self._mean
        weight, bias = conv.lin_l.weight, conv.lin_l.bias
        outputs, inputs = weight.shape
        rest = [partial(F.normalize, dim=-1)] if conv.normalize else []
        if not conv.root_weight:
            return _linear_stage(
                self._product(operators.neighbours, mean=mean), weight, bias, rest, self.projects(size)
            )
        if self.projects(size):
            stacked = torch.cat([weight, conv.lin_r.weight])
            combine = self._product(operators.neighbours_plus_self, mean=mean, paired=True)
            return Stage(
                project=lambda x: (dense(x, stacked),),
                propagate=lambda z, block: combine(z[0].view(-1, outputs), block),
                steps=[Dense(None, bias), *rest],
            )
        beside = self._product(operators.neighbours_beside_self, mean=mean)
        return Stage(
            propagate=lambda z, block: beside(z[0], block).view(-1, 2 * inputs),
            steps=[Dense(torch.cat([weight, conv.lin_r.weight], dim=1), bias), *rest],
        )


class Gcn(_Linear):
    def __init__(
        self, conv: pyg.GCNConv, representation: Representation, normalisation: operators.Normalisation | None
    ) -> None:
        super().__init__(conv, representation)
        self._normalisation = normalisation
        self._aggregate = self._product(operators.gcn, normalisation=normalisation)

    def preaggregated(self, graph: GraphData) -> tuple[Preaggregated, Tables]:
        kind = "adjacency" if self._normalisation is None else ("gcn", self._normalisation.fill)
        tables = Tables(graph, [1], kind, partial(Propagation.gcn, graph, self._normalisation))
        return Preaggregated(lambda: self.stage(_AGGREGATE_FIRST).steps), tables

    def projects(self, size: Size) -> bool:
        outputs, inputs = self._conv.lin.weight.shape
        return projects_first(size, inputs, outputs)

    def stage(self, size: Size) -> Stage:
        return _linear_stage(self._aggregate, self._conv.lin.weight, self._conv.bias, [], self.projects(size))


class Gin(_Linear):
    """Sums are not rescaled for sampling: that was seen to wreck training."""

    def _aggregate(self, x: Tensor, block: Block) -> Tensor:
        out, eps = self._product(operators.neighbours_plus_self)(x, block), self._conv.eps
        return out.addcmul(select_rows(x, block.own), eps) if eps.requires_grad or not eps.is_cpu or eps.item() else out

    def projects(self, size: Size) -> bool:
        first: Any = unrolled(self._conv.nn)[0]
        return is_plain_linear(first) and projects_first(size, first.weight.shape[1], first.weight.shape[0])

    def stage(self, size: Size) -> Stage:
        first, *rest = steps = unrolled(self._conv.nn)
        if isinstance(first, nn.Linear | pyg.Linear) and is_plain_linear(first):
            return _linear_stage(self._aggregate, first.weight, first.bias, rest, self.projects(size))
        return Stage(propagate=lambda z, block: self._aggregate(z[0], block), steps=steps)
