"""Models that look at no neighbour in a step: an MLP, and SGC and SIGN on features propagated beforehand."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch_geometric.nn as pyg
from torch import Tensor, nn

from scalegnn.algorithms.layerwise import LayerwiseExecutor
from scalegnn.algorithms.modules import SIGN
from scalegnn.algorithms.stage import Size, Stage
from scalegnn.algorithms.steps import Dense, Step, fuse, has_hooks, run, unrolled
from scalegnn.algorithms.subgraph import takes_no_edges
from scalegnn.algorithms.tables import Tables
from scalegnn.graph.batch import Block
from scalegnn.graph.data import GraphData
from scalegnn.sparse.matrix import Matrix, Rows, select_rows
from scalegnn.sparse.operators import Normalisation
from scalegnn.sparse.propagation import Propagation


def _taken_by(steps: Sequence[Step], x: Rows, block: Block) -> Any:
    """Sparse rows stay sparse if the first step can multiply them."""
    takes_sparse = isinstance(steps[0], Dense) and steps[0].weight is not None
    return select_rows(x, block.own) if isinstance(x, Matrix) and not takes_sparse else x


@dataclass(frozen=True)
class _Plain:
    module: nn.Module
    complexity: tuple[str, str]
    fused = True

    def projects(self, size: Size) -> bool:
        return False

    def stage(self, size: Size) -> Stage:
        steps = fuse(unrolled(self.module))
        return Stage(propagate=lambda z, block: _taken_by(steps, z[0], block), steps=steps)


@dataclass(frozen=True)
class _Branches:
    model: SIGN
    complexity = "K L b H^2, after K E F once", "K L b H, and K N F on disk"
    fused = True

    def _join(self, z: Sequence[Rows], block: Block) -> Tensor:
        model, outputs = self.model, []
        noise = [Dense(dropout=model.input_dropout)] if model.training and model.input_dropout else []
        for branch, x in zip(model.branches, z, strict=True):
            steps = fuse([*noise, *unrolled(branch)])
            outputs.append(run(steps, _taken_by(steps, x, block)))
        return torch.cat(outputs, dim=1)

    def projects(self, size: Size) -> bool:
        return False

    def stage(self, size: Size) -> Stage:
        return Stage(propagate=self._join, steps=unrolled(self.model.joined))


class RowwiseExecutor(LayerwiseExecutor):
    """The whole model as one layer, which reads its seeds' rows of some tables."""

    jumps = has_head = False

    def __init__(self, model: nn.Module, layer: Any, tables: Tables) -> None:
        super().__init__(model, [layer], tables=tables)
        self.hops = None
        self.path = "features propagated once" if max(tables.hops) else "features alone"

    def stage(self, number: int, size: Size) -> tuple[Stage, list[Step]]:
        stage = self._layers[0].stage(size)
        steps = fuse(stage.steps)
        if self.embeds:
            steps = steps[
                : max(
                    (
                        k
                        for k, one in enumerate(steps)
                        if getattr(one, "weight", None) is not None and isinstance(one, Dense)
                    ),
                    default=0,
                )
            ]
            return replace(
                stage, propagate=lambda z, block: _taken_by(steps or [Dense()], stage.propagate(z, block), block)
            ), steps
        return stage, steps

    def embedder(self) -> LayerwiseExecutor:
        other = copy.copy(self)
        other.embeds = True
        return other

    def work(self, sizes: Sequence[Size]) -> float:
        return sizes[0][1] * sum(parameter.numel() for parameter in self.model.parameters())


def rowwise_executor(model: Any, graph: GraphData) -> RowwiseExecutor | None:
    def normalised(hops: Sequence[int], fill: float | None) -> Tables:
        return Tables(graph, hops, ("gcn", fill), lambda: Propagation.gcn(graph, Normalisation.of(graph, fill)))

    if takes_no_edges(model):
        return RowwiseExecutor(model, _Plain(model, ("L b H^2", "L b H")), Tables(graph, [0]))
    if type(model) is SIGN and not has_hooks(model, recurse=False):
        return RowwiseExecutor(model, _Branches(model), normalised(range(model.hops + 1), None))
    if type(model) is pyg.SGConv and not has_hooks(model, recurse=False) and model.flow == "source_to_target":
        layer = _Plain(model.lin, ("b F C, after K E F once", "b F, and K N F on disk"))
        if type(model.aggr_module) is pyg.SumAggregation:
            return RowwiseExecutor(model, layer, normalised([model.K], 1.0 if model.add_self_loops else None))
    return None
