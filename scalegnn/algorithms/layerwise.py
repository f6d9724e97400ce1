"""PyG's GraphSAGE, GCN, GAT and GIN, and our ResidualGNN, run layer by layer on blocks with their own parameters."""

import copy
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from torch import Tensor, nn

from scalegnn.algorithms.stage import GATHER_COST, Layer, Size, Stage
from scalegnn.algorithms.steps import Step, fuse, run
from scalegnn.algorithms.tables import Tables
from scalegnn.errors import OptionError
from scalegnn.graph.batch import Inputs, Sample, bare
from scalegnn.graph.features import ArrayFeatures, FeatureSource, RemoteFeatures
from scalegnn.hardware.features import DeviceFeatures
from scalegnn.hardware.stopwatch import Stopwatch
from scalegnn.kernels.either import arange
from scalegnn.sparse.inputs import projection_share, read_rows, rows_to_project
from scalegnn.sparse.representations import Representation
from scalegnn.sparse.tensors import to_tensor


class LayerwiseExecutor(nn.Module):
    """Owns the model, and computes what its forward pass would, but only the rows that the seeds need.

    With `tables`, the input layer reads its targets' rows of each, and a sample has no block for it.
    """

    trains, embeds = True, False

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
        self.complexity = self.representation.complexity or layers[-1].complexity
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
        if number < len(self._layers) - 1 or model.jk_mode is not None:
            norm = model.norms[number]
            steps += [model.act, norm, model.dropout] if model.act_first else [norm, model.act, model.dropout]
        return stage, fuse(steps)

    def head(self, outputs: list[Tensor]) -> Tensor:
        x = self.model.jk(outputs) if self.jumps else outputs[-1]
        return self.model.lin(x) if self.has_head and not self.embeds else x

    def embedder(self) -> "LayerwiseExecutor":
        """The same model without its last linear map, or without its last layer if that is where the map lies."""
        other = copy.copy(self)
        other.embeds = True
        if not self.has_head:
            if self.depth == 1:
                raise OptionError("A model of one layer has no hidden rows, and so no embeddings.")
            other.depth = self.depth - 1
            other.blocks = other.hops = other.depth - (self.tables is not None)
        return other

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
        """Refuse blocks of these sizes, if their products cannot fit at the narrower side of each layer."""
        last = self.model.hidden_channels if self.has_head else self.model.out_channels
        widths = [self.model.in_channels, *[self.model.hidden_channels] * (self.depth - 1), last]
        narrower = [max(1, min(pair)) for pair in pairwise(widths)][-len(sizes) :]
        shapes = [(size[1], size[0], size[2], width) for size, width in zip(sizes, narrower, strict=True)]
        self.representation.check(shapes, budget)

    def forward(self, inputs: Inputs, watch: Stopwatch) -> Tensor:
        outputs, seeds, z = [], len(inputs.blocks[-1].targets), inputs.x
        blocks, size, rows = inputs.blocks, inputs.size, inputs.rows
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
                outputs.append(x[:seeds] if rows is None else x[to_tensor(rows)])
        return self.head(outputs)

    def input_size(self, size: Size, features: FeatureSource) -> Size:
        """The size to choose the input layer's stage by: sparse rows count for what they cost to project."""
        return round(size[0] * projection_share(features)), size[1], size[2]

    def reads_in_place(self, features: FeatureSource) -> bool:
        return isinstance(features, ArrayFeatures | DeviceFeatures) and self.representation.fused

    def _sends_stored_rows(self, features: FeatureSource) -> bool:
        """Then kernels read what has arrived as they would a local array, with the same result."""
        return isinstance(features, RemoteFeatures) and self.representation.fused

    def fetch(self, sample: Sample, sources: Sequence[FeatureSource]) -> Inputs:
        """The input layer's rows of the features, or of each table. They are gathered only where that saves work."""
        (block, *rest), features = sample.blocks, sources[0]
        nodes, targets, edges = block.size
        nearly_all = block.sources is None and nodes <= 1.25 * targets
        if self.tables is not None:
            if self.blocks:
                block = block if nearly_all or block.sources is not None else block.derived("local", block.local)[0]
                block, rest = bare(arange(nodes, block.own) if block.sources is None else block.sources), [block, *rest]
            x = tuple(rows_to_project(table, block.targets) for table in sources)
            return Inputs(blocks=(block, *rest), x=x, size=block.size, rows=sample.rows)
        size = self.input_size((min(nodes, targets + edges), targets, edges), features)
        if block.sources is None and self.reads_in_place(features) and not self._layers[0].projects(size):
            return Inputs(blocks=sample.blocks, x=(features,), size=size, rows=sample.rows)
        if block.sources is None and self._sends_stored_rows(features) and not self._layers[0].projects(size):
            block = block.derived("local", block.local)[0]
            return Inputs(blocks=(block, *rest), x=(features.rows(block.sources),), size=size, rows=sample.rows)  # type: ignore[attr-defined]
        if block.sources is None and not nearly_all:
            block = block.derived("local", block.local)[0]
            size = self.input_size(block.size, features)
        read = rows_to_project if self._layers[0].projects(size) else read_rows
        return Inputs(blocks=(block, *rest), x=(read(features, block.sources),), size=size, rows=sample.rows)
