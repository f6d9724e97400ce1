"""PyG's GraphSAGE, GCN, GAT and GIN, and our ResidualGNN, run layer by layer on blocks with their own parameters."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from scalegnn.algorithms.stage import GATHER_COST, Layer, Size, Stage
from scalegnn.algorithms.steps import Step, fuse, run
from scalegnn.algorithms.tables import Tables
from scalegnn.graph.batch import Block, Sample, bare
from scalegnn.graph.features import ArrayFeatures, FeatureSource
from scalegnn.hardware.stopwatch import Stopwatch
from scalegnn.sparse.inputs import projection_share, rows_to_project
from scalegnn.sparse.matrix import Rows
from scalegnn.sparse.representations import Representation


class LayerwiseExecutor(nn.Module):
    """Owns the model, and computes what its forward pass would, but only the rows that the seeds need.

    With `tables`, the input layer reads its targets' rows of each, and a sample has no block for it.
    """

    trains = True

    def __init__(
        self,
        model: Any,
        layers: Sequence[Layer],
        representation: Representation | None = None,
        *,
        tables: Tables | None = None,
    ) -> None:
        super().__init__()
        self.model: Any = model
        self._layers, self.tables = layers, tables
        self.representation = representation or Representation()
        self.depth: int = len(layers)
        self.blocks: int | None = self.depth - (tables is not None)
        self.hops: int | None = self.blocks
        self.complexity = layers[-1].complexity
        unfused = [str(number) for number, layer in enumerate(layers, 1) if not layer.fused]
        self.path = "fused kernels" if self.representation.fused else f"the {self.representation.name} representation"
        if unfused:
            self.path = f"PyG's bipartite call (layer {', '.join(unfused)})"

    @property
    def jumps(self) -> bool:
        """Whether `head` takes every layer's output, and not only the last."""
        return hasattr(self.model, "jk")

    @property
    def has_head(self) -> bool:
        return hasattr(self.model, "lin")

    def stage(self, number: int, size: Size) -> tuple[Stage, list[Step]]:
        """A layer's stage, and its steps fused with the activation, norm and dropout that follow."""
        model, stage = self.model, self._layers[number].stage(size)
        steps = list(stage.steps)
        if number < self.depth - 1 or model.jk_mode is not None:
            norm = model.norms[number]
            steps += [model.act, norm, model.dropout] if model.act_first else [norm, model.act, model.dropout]
        return stage, fuse(steps)

    def head(self, outputs: list[Tensor]) -> Tensor:
        x = self.model.jk(outputs) if self.jumps else outputs[-1]
        return self.model.lin(x) if self.has_head else x

    def work(self, sizes: Sequence[Size]) -> float:
        """The forward pass on blocks of these sizes, in multiply-adds. It is the same on every machine."""
        total, width = 0.0, self.model.hidden_channels
        if len(sizes) < self.depth:
            sizes = [(0, min(sizes[0][0], sum(sizes[0][1:])), 0), *sizes]
        for conv, (_, targets, edges) in zip(self.model.convs, sizes, strict=True):
            parameters = sum(parameter.numel() for parameter in conv.parameters())
            total += targets * parameters + GATHER_COST * edges * min(width, parameters / width)
        return total

    def check_representation(self, sizes: Sequence[Size], budget: int | None) -> None:
        """Refuse blocks of these sizes, if their products cannot fit even at the narrowest width."""
        width = min(self.model.hidden_channels, self.model.out_channels)
        self.representation.check([(targets, sources, edges, width) for sources, targets, edges in sizes], budget)

    def forward(self, sample: Sample, features: FeatureSource, watch: Stopwatch) -> Tensor:
        with torch.autocast("cpu", enabled=False):  # the kernels are fp32
            return self._forward(sample, features, watch)

    def _forward(self, sample: Sample, features: FeatureSource, watch: Stopwatch) -> Tensor:
        outputs, seeds = [], len(sample.blocks[-1].targets)
        with watch.section("fetch"):
            blocks, size, z = self._input(sample.blocks, features)
        for number, block in enumerate(blocks):
            stage, steps = self.stage(number, block.size if number else size)
            z = stage.project(z[0]) if stage.project else z
            # Aggregating straight from the feature array is what fetches it.
            with watch.section("fetch" if isinstance(z[0], ArrayFeatures) and self._layers[0].fused else None):
                x = stage.propagate(z, block)
            z = ()  # so that the rows go before the next are made
            x = run(steps, x)
            z = (x,)
            if self.jumps or number == self.depth - 1:
                outputs.append(x[:seeds] if sample.rows is None else x[torch.from_numpy(sample.rows)])
        return self.head(outputs)

    def input_size(self, size: Size, features: FeatureSource) -> Size:
        """The size to choose the input layer's stage by: sparse rows count for what they cost to project."""
        return round(size[0] * projection_share(features)), size[1], size[2]

    def reads_in_place(self, features: FeatureSource) -> bool:
        return isinstance(features, ArrayFeatures) and self.representation.fused

    def _input(
        self, blocks: Sequence[Block], features: FeatureSource
    ) -> tuple[Sequence[Block], Size, tuple[Rows, ...]]:
        """Each layer's block, and the input layer's size and rows. Rows are gathered only where that saves work."""
        block, rest = blocks[0], blocks[1:]
        sources, targets, edges = block.size
        nearly_all = block.sources is None and sources <= 1.25 * targets
        if self.tables is not None:
            if self.blocks:
                block = block if nearly_all or block.sources is not None else block.local()[0]
                nodes = np.arange(sources) if block.sources is None else block.sources
                block, rest = bare(nodes), (block, *rest)
            return (block, *rest), block.size, tuple(rows_to_project(t, block.targets) for t in self.tables.sources)
        size = self.input_size((min(sources, targets + edges), targets, edges), features)
        projects = self._layers[0].stage(size).project is not None
        if block.sources is None:
            if not projects and self.reads_in_place(features):
                return blocks, size, (features,)  # type: ignore[return-value]
            if not nearly_all:
                block = block.local()[0]
                size = self.input_size(block.size, features)
                projects = self._layers[0].stage(size).project is not None
        if projects:
            return (block, *rest), size, (rows_to_project(features, block.sources),)
        nodes = np.arange(sources) if block.sources is None else block.sources
        return (block, *rest), size, (torch.from_numpy(features.read(nodes)),)
