"""PyG's GraphSAGE, GCN, GAT and GIN, run layer by layer on blocks with their own parameters."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from scalegnn.algorithms.stage import GATHER_COST, Layer, Size, Stage
from scalegnn.algorithms.steps import Step, fuse, run
from scalegnn.graph.batch import Block, Sample
from scalegnn.graph.features import FeatureSource
from scalegnn.hardware.stopwatch import Stopwatch
from scalegnn.sparse.tensors import to_tensor


class LayerwiseExecutor(nn.Module):
    """Owns the model, and computes what its forward pass would, but only the rows that the seeds need."""

    def __init__(self, model: Any, layers: Sequence[Layer]) -> None:
        super().__init__()
        self.model: Any = model
        self._layers = layers
        self.depth: int = len(layers)
        self.blocks: int | None = self.depth
        self.hops: int | None = self.depth
        unfused = [str(number) for number, layer in enumerate(layers, 1) if not layer.fused]
        self.path = f"PyG's bipartite call (layer {', '.join(unfused)})" if unfused else "fused kernels"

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
        for conv, (_, targets, edges) in zip(self.model.convs, sizes, strict=True):
            parameters = sum(parameter.numel() for parameter in conv.parameters())
            total += targets * parameters + GATHER_COST * edges * min(width, parameters / width)
        return total

    def forward(self, sample: Sample, features: FeatureSource, watch: Stopwatch) -> Tensor:
        with torch.autocast("cpu", enabled=False):  # the kernels are fp32
            return self._forward(sample, features, watch)

    def _forward(self, sample: Sample, features: FeatureSource, watch: Stopwatch) -> Tensor:
        outputs, seeds = [], len(sample.blocks[-1].targets)
        with watch.section("fetch"):
            first, x = self._input(sample.blocks[0], features)
        for number, block in enumerate((first, *sample.blocks[1:])):
            stage, steps = self.stage(number, block.size)
            z = stage.project(x) if stage.project else (x,)
            # Aggregating straight from the feature array is what fetches it.
            with watch.section("fetch" if number == 0 and not stage.project and self._layers[0].fused else None):
                x = stage.propagate(z, block)
            del z
            x = run(steps, x)
            if self.jumps or number == self.depth - 1:
                outputs.append(x[:seeds] if sample.rows is None else x[torch.from_numpy(sample.rows)])
        return self.head(outputs)

    def _input(self, block: Block, features: FeatureSource) -> tuple[Block, Tensor]:
        """The input layer's rows: the whole feature array where that costs no more than gathering from it."""
        sources, targets, edges = block.size
        if block.sources is None:
            reached = min(sources, targets + edges)
            projects = self._layers[0].stage((reached, targets, edges)).project is not None
            if features.array is not None and (not projects or sources <= 1.25 * targets):
                return block, to_tensor(features.array)
            block = block.local()[0]
        assert block.sources is not None
        return block, torch.from_numpy(features.read(block.sources))
