"""The Program: a model as a list of operations, which run with the model's own parameters.

A two-layer GraphSAGE with jumping knowledge is

    level 0  Lookup        the features
    level 1  GraphLayer    SAGEConv, then norm, ReLU and dropout
    level 2  GraphLayer    the same, on the result of level 1
    level 2  RowOperation  joins the results of both layers, then a linear map

Each level has fewer nodes than the one before, and the last has the seeds. An operation stands at the last level that
will do, so that it computes no row in vain. Training walks the list in `Program.forward`. Exact inference, the cost
and the planner walk the same list.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import cast

from torch import Tensor, nn

from scalegnn.algorithms.directions import SampledEdges
from scalegnn.algorithms.inputs import Input
from scalegnn.algorithms.operations import GraphLayer, Lookup, Operation, RowOperation
from scalegnn.algorithms.recording.calling import Arguments, Outputs
from scalegnn.algorithms.row_steps import apply_steps
from scalegnn.algorithms.stage import GATHER_COST
from scalegnn.algorithms.whole_model import WholeModel
from scalegnn.graph.blocks import Block, Size
from scalegnn.graph.data import GraphData
from scalegnn.graph.features import ArrayFeatures
from scalegnn.hardware.stopwatch import Stopwatch
from scalegnn.kernels.index_ops import Array
from scalegnn.options import TrainerOptions
from scalegnn.sparse.matrix import Rows, select_rows
from scalegnn.sparse.representations import Representation
from scalegnn.sparse.tensors import to_tensor


@dataclass(frozen=True, eq=False, kw_only=True)
class Inputs:
    """A sample with its rows of the Input."""

    blocks: tuple[Block, ...]
    x: tuple[Rows, ...]  # for each Lookup; or the arguments of a whole model
    size: Size  # the first block's, to choose the input layer's order of products by
    rows: Array | None  # as in the sample


@dataclass(frozen=True, eq=False, kw_only=True)
class Program:
    model: nn.Module
    input: Input
    edges: SampledEdges
    returns: Outputs
    operations: tuple[Operation, ...] = ()  # by level; the last makes the result
    whole_model: WholeModel | None = None  # in their place, if the model cannot be taken apart
    width: int  # of the result
    depth: int  # the fan-outs that a sampler gets by default
    hops: int | None = None  # the fan-outs that it must have, if the model's class says so
    is_preaggregated: bool = False  # its input layer's aggregation is part of the Input
    takes_weights: bool = True  # False if the graph's edge weights could matter, and cannot reach the model
    hidden_width: int = 1
    representation: Representation = Representation()  # noqa: RUF009
    path: str  # how it runs, in words
    complexity: tuple[str, str]  # time and space of a step, in the letters of `cost.LEGEND`
    # The program for the model as it is now, in its present mode. That is this one while nothing has changed.
    current: Callable[[], "Program"]
    # The same for a copy of the model, another graph or other options; in training, or else in evaluation.
    again: Callable[[nn.Module, GraphData, TrainerOptions, bool], "Program"]
    embedder: Callable[[], "Program"]  # the one whose result is the last hidden rows

    @property
    def trains(self) -> bool:
        """Label propagation does not."""
        return bool(self.operations or self.whole_model)

    @property
    def outputs(self) -> int:
        """The width of the prediction."""
        return self.returns.widths[0]

    @property
    def blocks(self) -> int | None:
        """The blocks in a sample. None: one whole subgraph."""
        return None if self.whole_model else max((one.level for one in self.operations[-1:]), default=0)

    @property
    def propagated_hops(self) -> int:
        """How often the features are propagated before training."""
        return max((table.hops for table in self.input), default=0)

    @property
    def needs_whole_graph(self) -> bool:
        return self.whole_model is not None and self.whole_model.needs_whole_graph

    @property
    def needs_no_edges(self) -> bool:
        """A step looks at no neighbour, and no option would change that."""
        return self.blocks == 0 and not self.is_preaggregated

    @cached_property
    def layers(self) -> list[GraphLayer]:
        return [one for one in self.operations if isinstance(one, GraphLayer)]

    @cached_property
    def lookups(self) -> list[Lookup]:
        return [one for one in self.operations if isinstance(one, Lookup)]

    @cached_property
    def _last_readers(self) -> dict[int, dict[int, Operation]]:
        """For each result and each level at which it is read, the last operation to do so."""
        readers: dict[int, dict[int, Operation]] = defaultdict(dict)
        for operation in self.operations:
            for number, level in operation.needs:
                readers[number][level] = operation
        return readers

    def takes_table(self, layer: Operation) -> bool:
        """Whether it is a graph layer whose sources' rows all come straight from the Input."""
        looked_up = {lookup.makes for lookup in self.lookups}
        return isinstance(layer, GraphLayer) and bool(layer.sources) and looked_up.issuperset(layer.sources)

    def sizes(self, blocks: Sequence[Size]) -> list[Size]:
        """Each level's size, from those of a sample's blocks."""
        rows = min(blocks[0].sources, blocks[0].targets + blocks[0].edges)
        return [Size(rows, rows, 0), *(blocks if self.blocks != 0 else ())]

    def work(self, sizes: Sequence[Size]) -> float:
        """The forward pass in multiply-adds, from each level's size. It is the same on every machine."""
        if self.whole_model:
            return self.whole_model.work(sizes[-1])
        total = 0.0
        for operation in self.operations:
            total += sizes[operation.level].targets * operation.parameters
        for layer in self.layers:
            gathered = min(self.hidden_width, layer.parameters / self.hidden_width) or layer.width
            total += GATHER_COST * sizes[layer.level].edges * gathered
        return total

    def check_representation(self, blocks: Sequence[Size], budget: int | None) -> None:
        """Refuse blocks of these sizes, if their products cannot fit at the narrower side of each layer."""
        shapes = []
        if self.whole_model:
            shapes.append((blocks[0].targets, blocks[0].targets, blocks[0].edges, self.whole_model.width))
        for layer in self.layers:
            sources, targets, edges = blocks[layer.level - 1]
            shapes.append((targets, sources, edges, max(1, min(layer.in_width, layer.width))))
        self.representation.check(shapes, budget)

    def forward(self, inputs: Inputs, watch: Stopwatch) -> Tensor:
        """What the model's own forward pass would give the seeds, from only the rows that they need."""
        if self.whole_model:
            out = self.whole_model(Arguments(*cast(tuple[Tensor, Tensor], inputs.x)))[: inputs.size.targets]
        else:
            held = {(one.makes, one.level): x for one, x in zip(self.lookups, inputs.x, strict=True)}
            for operation in self.operations:
                if not isinstance(operation, Lookup):
                    out = self._run(operation, held, inputs, watch)
        return out if inputs.rows is None else out[to_tensor(inputs.rows)]

    def _run(self, operation: Operation, held: dict[tuple[int, int], Rows], inputs: Inputs, watch: Stopwatch) -> Tensor:
        """`held` has each result that is still to be read, by its number and the reader's level."""
        level, blocks = operation.level, inputs.blocks
        rows = tuple(held[key] for key in operation.needs)
        for number, read_at in set(operation.needs):
            if self._last_readers[number][read_at] is operation:
                del held[number, read_at]
        x: Rows
        if isinstance(operation, GraphLayer):
            block = operation.view_of(blocks[level - 1])
            stage, steps = operation.prepare(inputs.size if level == 1 and self.takes_table(operation) else block.size)
            # Aggregating straight from the feature array is what fetches it.
            with watch.section("fetch" if any(isinstance(one, ArrayFeatures) for one in rows) else None):
                x = stage.propagate(stage.project(rows[0]) if stage.project else rows, block)
        else:
            assert isinstance(operation, RowOperation)
            x = operation.join(rows, len(blocks[level - 1].targets) if level else blocks[0].num_sources)
            steps = operation.prepare(inputs.size)[1]
        del rows
        out = x = apply_steps(steps, x)
        # Rows are cut down now, so that the backward pass makes the zeros of their gradients as late as it can.
        for read_at in sorted(self._last_readers[operation.makes]):
            if level == 0 < read_at:
                x, level = select_rows(x, blocks[0].target_rows), 1
            if level < read_at and len(x) > (count := len(blocks[read_at - 1].targets)):
                x = x[:count]  # a block's targets are the first of its sources
            held[operation.makes, read_at] = x
        return out
