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
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from scalegnn.algorithms.directions import SampledEdges
from scalegnn.algorithms.inputs import Input
from scalegnn.algorithms.norms import over_real_rows
from scalegnn.algorithms.operations import GraphLayer, Lookup, Operation, RowOperation
from scalegnn.algorithms.recording.calling import Arguments, Outputs
from scalegnn.algorithms.recording.calls import Call
from scalegnn.algorithms.recording.probes import device_of
from scalegnn.algorithms.row_steps import RowStep, apply_steps
from scalegnn.algorithms.stage import GATHER_COST
from scalegnn.algorithms.whole_model import WholeModel
from scalegnn.graph.blocks import Block, Size
from scalegnn.graph.data import GraphData
from scalegnn.graph.features import ArrayFeatures
from scalegnn.graph.sets import NODES
from scalegnn.graph.typed_blocks import TypedBlock
from scalegnn.hardware.stopwatch import Stopwatch
from scalegnn.kernels.index_ops import Array, joined
from scalegnn.options import TrainerOptions
from scalegnn.sparse.matrix import Rows, select_rows
from scalegnn.sparse.representations import Representation
from scalegnn.sparse.tensors import to_tensor


@dataclass(frozen=True, eq=False, kw_only=True)
class Inputs:
    """A sample with its rows of the Input."""

    blocks: tuple[Block | TypedBlock, ...]
    x: tuple[Any, ...]  # the Rows for each Lookup; or the arguments of a whole model
    sizes: dict[int, Size]  # for each input layer, the size to choose its order of products by
    rows: Array | None  # the seeds among the rows of the results, taken one type after another; None: all of those


@dataclass(frozen=True, eq=False, kw_only=True)
class Program:
    model: nn.Module
    graph: GraphData  # as the model sees it
    input: Input
    edges: SampledEdges
    returns: Outputs
    operations: tuple[Operation, ...] = ()  # by level
    calls: Sequence[Call] = ()  # the recorded ones that they were made of
    # The node types that it predicts for, each with the operation at the last level that makes its rows.
    results: Mapping[str, int] = field(default_factory=lambda: {NODES: 0})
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
    of_type: Callable[[str, bool], "Program"]  # the one for another type's outputs, or else its last hidden rows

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
    def relations(self) -> tuple[tuple[int, ...], ...]:
        """For each block, the relations that it needs."""
        schema = self.edges.graph.schema
        if self.whole_model:
            return (tuple(range(len(schema.relations))) if schema else (),)
        read = [(layer.level, layer.relation) for layer in self.layers]
        levels = range(1, 1 + max(1, self.blocks or 0))
        return tuple(tuple(sorted({one for at, one in read if at == level and one is not None})) for level in levels)

    @cached_property
    def _last_readers(self) -> dict[int, dict[int, Operation]]:
        """For each result and each level at which it is read, the last operation to do so."""
        readers: dict[int, dict[int, Operation]] = defaultdict(dict)
        for operation in self.operations:
            for number, level in operation.needs:
                readers[number][level] = operation
        return readers

    @cached_property
    def idle_parameters(self) -> frozenset[Tensor]:
        """Those that none of its calls can read, such as a last layer's for a node type that is not predicted."""
        if self.whole_model:
            return frozenset()
        return frozenset(self.model.parameters()).difference(*(call.parameters_in_reach for call in self.calls))

    def covers(self, other: "Program") -> bool:
        """Whether the last blocks of this one's samples hold every relation that the other needs."""
        return all(
            set(ours) >= set(theirs) for ours, theirs in zip(self.relations[::-1], other.relations[::-1], strict=False)
        )

    def takes_table(self, layer: Operation) -> bool:
        """Whether it is a graph layer whose sources' rows all come straight from the Input."""
        looked_up = {lookup.makes for lookup in self.lookups}
        return isinstance(layer, GraphLayer) and bool(layer.sources) and looked_up.issuperset(layer.sources)

    def sizes(self, blocks: Sequence[Size]) -> list[Size]:
        """Each level's size, from those of a sample's blocks."""
        rows = min(blocks[0].sources, blocks[0].targets + blocks[0].edges)
        return [Size(rows, rows, 0), *(blocks if self.blocks != 0 else ())]

    def size_of(self, operation: Operation, sizes: Sequence[Size]) -> Size:
        """An operation's part of its level. For a typed graph that is an estimate, from the whole graph's counts."""
        size, relation = sizes[operation.level], getattr(operation, "relation", None)
        if self.edges.graph.schema is None:
            return size
        source_type, before = getattr(operation, "source_type", operation.node_type), max(0, operation.level - 1)
        return Size(
            round(size.sources * self.share_of(source_type, before)),
            round(size.targets * self.share_of(operation.node_type, operation.level)),
            0 if relation is None else round(size.edges * self.share_of_edges(relation, operation.level)),
        )

    def share_of(self, node_type: str, level: int) -> float:
        present = {one.node_type for one in self.operations if one.level >= level} or self.edges.graph.node_sets
        counts = {name: len(self.edges.graph.rows_of_type(name)) for name in present}
        return counts.get(node_type, 0) / max(1, sum(counts.values()))

    def share_of_edges(self, relation: int, level: int) -> float:
        counts = {number: self.edges.counts[number] for number in self.relations[level - 1]}
        return counts.get(relation, 0) / max(1, sum(counts.values()))

    def work(self, sizes: Sequence[Size]) -> float:
        """The forward pass in multiply-adds, from each level's size. It is the same on every machine."""
        if self.whole_model:
            return self.whole_model.work(sizes[-1])
        total = 0.0
        for operation in self.operations:
            total += self.size_of(operation, sizes).targets * operation.parameters
        for layer in self.layers:
            gathered = min(self.hidden_width, layer.parameters / self.hidden_width) or layer.width
            total += GATHER_COST * self.size_of(layer, sizes).edges * gathered
        return total

    def check_representation(self, blocks: Sequence[Size], budget: int | None) -> None:
        """Refuse blocks of these sizes, if their products cannot fit at the narrower side of each layer."""
        shapes = []
        if self.whole_model:
            shapes.append((blocks[0].targets, blocks[0].targets, blocks[0].edges, self.whole_model.width))
        for layer in self.layers:
            sources, targets, edges = self.size_of(layer, [blocks[0], *blocks])
            shapes.append((targets, sources, edges, max(1, min(layer.in_width, layer.width))))
        self.representation.check(shapes, budget)

    def forward(self, inputs: Inputs, watch: Stopwatch) -> Tensor:
        """What the model's own forward pass would give the seeds, from only the rows that they need."""
        if self.whole_model:
            out = self.whole_model(Arguments(*inputs.x), list(self.results))
        else:
            held = {(one.makes, one.level): x for one, x in zip(self.lookups, inputs.x, strict=True)}
            results = dict.fromkeys(self.results.values())
            for operation in self.operations:
                if not isinstance(operation, Lookup):
                    made = self._run(operation, held, inputs, watch)
                    results |= {operation.makes: made} if operation.makes in results else {}
            out = joined(list(results.values()))
        return out if inputs.rows is None else out[to_tensor(inputs.rows)]

    def _run(self, operation: Operation, held: dict[tuple[int, int], Rows], inputs: Inputs, watch: Stopwatch) -> Tensor:
        """`held` has each result that is still to be read, by its number and the reader's level."""
        level, nodes = operation.level, [block.of_type(operation.node_type) for block in inputs.blocks]
        rows = [held[key] for key in operation.needs]
        for number, read_at in set(operation.needs):
            if self._last_readers[number][read_at] is operation:
                del held[number, read_at]
        count = len(nodes[level - 1].targets) if level else nodes[0].num_sources
        x: Rows
        steps: list[RowStep]
        if not count:  # a type that this batch lacks. Many functions cannot take no rows
            x, steps = torch.zeros(0, operation.width, device=device_of(self.model)), []
        elif isinstance(operation, GraphLayer):
            block = operation.view_of(inputs.blocks[level - 1])
            stage, steps = operation.prepare(inputs.sizes.get(operation.makes, block.size))
            # Aggregating straight from the feature array is what fetches it.
            with watch.section("fetch" if any(isinstance(one, ArrayFeatures) for one in rows) else None):
                x = stage.propagate(stage.project(rows[0]) if stage.project else tuple(rows), block)
        else:
            assert isinstance(operation, RowOperation)
            x, steps = operation.join(rows, count), operation.prepare(Size(count, count, 0))[1]
        del rows
        if (real := nodes[level - 1].real_targets if level else nodes[0].real_sources) is not None:
            steps = [over_real_rows(step, real) for step in steps]
        out = x = apply_steps(steps, x)
        # Rows are cut down now, so that the backward pass makes the zeros of their gradients as late as it can.
        for read_at in sorted(self._last_readers[operation.makes]):
            if level == 0 < read_at:
                x, level = select_rows(x, nodes[0].target_rows), 1
            if level < read_at and len(x) > (count := len(nodes[read_at - 1].targets)):
                x = x[:count]  # a block's targets are the first of its sources
            held[operation.makes, read_at] = x
        return out
