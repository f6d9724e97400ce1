"""The Program: a model as a list of row operations and graph layers, which run with the model's own parameters.

A two-layer GraphSAGE with jumping knowledge is

    0  GraphLayer    SAGEConv, then norm, ReLU and dropout
    1  GraphLayer    the same, on the result of 0
    2  RowOperation  joins the results of 0 and 1, then a linear map

Training walks it in `Program.forward`. Exact inference, the cost and the planner walk the same list.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from torch import Tensor, nn

from scalegnn.algorithms.row_steps import RowStep, apply_steps, fuse
from scalegnn.algorithms.stage import GATHER_COST, LayerKernel, Stage
from scalegnn.algorithms.whole_model import WholeModel
from scalegnn.errors import OptionError
from scalegnn.graph.blocks import Block, Size
from scalegnn.graph.features import ArrayFeatures
from scalegnn.hardware.stopwatch import Stopwatch
from scalegnn.kernels.index_ops import Array
from scalegnn.sparse.matrix import Rows
from scalegnn.sparse.representations import Representation
from scalegnn.sparse.tensors import to_tensor

# Called on every pass, since a callback may change the model between two.
Steps = Callable[[], Sequence[RowStep | None]]


@dataclass(frozen=True, kw_only=True)
class GraphLayer:
    """Passes messages over one block. It reads the result before it, or the Input if it comes first."""

    kernel: LayerKernel
    then: Steps
    module: nn.Module
    in_width: int
    width: int  # of its result


@dataclass(frozen=True, kw_only=True)
class RowOperation:
    """Looks at no neighbour. It joins the results of the operations in `reads`, or else the Input's tables."""

    reads: tuple[int, ...] = ()  # rising
    join: Callable[[Sequence[Rows]], Rows]
    then: Steps
    module: nn.Module | None  # whose parameters count as its work
    width: int


Operation = GraphLayer | RowOperation | WholeModel


@dataclass(frozen=True, eq=False, kw_only=True)
class Inputs:
    """A sample with its rows of the Input."""

    blocks: tuple[Block, ...]
    x: tuple[Rows, ...]  # what the first operation takes
    size: Size  # the first operation's, to choose its order of products by
    rows: Array | None  # as in the sample


@dataclass(frozen=True, eq=False, kw_only=True)
class Program:
    model: nn.Module
    operations: tuple[Operation, ...]  # none for label propagation, which has nothing to train
    embedding: tuple[Operation, ...] = ()  # those that give the last hidden rows, if there are any
    outputs: int
    depth: int  # the fan-outs that a sampler gets by default
    hops: int | None  # the fan-outs that it must have, if that matters and is known
    hidden_width: int = 1
    representation: Representation = Representation()  # noqa: RUF009
    path: str  # how it runs, in words
    complexity: tuple[str, str]  # time and space of a step, in the letters of `cost.LEGEND`

    @property
    def trains(self) -> bool:
        return bool(self.operations)

    @property
    def whole_model(self) -> WholeModel | None:
        """The one operation of a model that cannot be taken apart."""
        return next((one for one in self.operations if isinstance(one, WholeModel)), None)

    @property
    def blocks(self) -> int | None:
        """The blocks in a sample. None: one whole subgraph."""
        return None if self.whole_model else sum(isinstance(one, GraphLayer) for one in self.operations)

    @property
    def starts_with_rows(self) -> bool:
        return self.trains and isinstance(self.operations[0], RowOperation)

    @property
    def is_preaggregated(self) -> bool:
        """Its input layer's aggregation is part of the Input."""
        return self.starts_with_rows and self.hops is not None

    def embedder(self) -> "Program":
        if not self.trains or self.whole_model:
            raise OptionError(f"There are no embeddings of a model that runs on {self.path}.")
        if not self.embedding:
            raise OptionError("A model of one layer has no hidden rows, and so no embeddings.")
        shorter = replace(self, operations=self.embedding)
        if self.hops is None or shorter.blocks == self.blocks:
            return shorter
        return replace(shorter, depth=self.depth - 1, hops=shorter.blocks)

    def readers(self, number: int) -> list[int]:
        """The operations that read this one's result. One past the last stands for the program's output."""
        later = list(enumerate(self.operations))[number + 1 :]
        if not later:
            return [number + 1]
        return [k for k, one in later if number in (one.reads if isinstance(one, RowOperation) else [k - 1])]

    def prepare(self, number: int, size: Size) -> tuple[Stage | None, list[RowStep]]:
        """A graph layer's stage for this size, and all that the operation then does to each row, fused."""
        operation = self.operations[number]
        assert not isinstance(operation, WholeModel)
        if isinstance(operation, RowOperation):
            return None, fuse(operation.then())
        stage = operation.kernel.stage(size)
        return stage, fuse([*stage.steps, *operation.then()])

    def sizes(self, blocks: Sequence[Size]) -> list[Size]:
        """Each operation's size, from those of a sample's blocks."""
        sizes, remaining = [], list(blocks)
        rows = min(blocks[0].sources, blocks[0].targets + blocks[0].edges)
        for operation in self.operations:
            sizes.append(Size(rows, rows, 0) if isinstance(operation, RowOperation) else remaining.pop(0))
            rows = sizes[-1].targets
        return sizes

    def work(self, sizes: Sequence[Size]) -> float:
        """The forward pass in multiply-adds, from each operation's size. It is the same on every machine."""
        total = 0.0
        for operation, size in zip(self.operations, sizes, strict=True):
            if isinstance(operation, WholeModel):
                total += operation.work(size)
            elif operation.module is not None:
                parameters = sum(parameter.numel() for parameter in operation.module.parameters())
                gathered = min(self.hidden_width, parameters / self.hidden_width)
                total += size.targets * parameters + GATHER_COST * size.edges * gathered
        return total

    def check_representation(self, blocks: Sequence[Size], budget: int | None) -> None:
        """Refuse blocks of these sizes, if their products cannot fit at the narrower side of each layer."""
        shapes = []
        for operation, size in zip(self.operations, self.sizes(blocks), strict=True):
            if isinstance(operation, WholeModel):
                shapes.append((size.targets, size.targets, size.edges, operation.width))
            elif isinstance(operation, GraphLayer):
                narrower = max(1, min(operation.in_width, operation.width))
                shapes.append((size.targets, size.sources, size.edges, narrower))
        self.representation.check(shapes, budget)

    def forward(self, inputs: Inputs, watch: Stopwatch) -> Tensor:
        """What the model's own forward pass would give the seeds, from only the rows that they need."""
        if self.whole_model:
            return _of_seeds(self.whole_model(*inputs.x), inputs.size.targets, inputs.rows)
        blocks = list(inputs.blocks) if self.blocks else []
        seeds, rows, cut = len(inputs.blocks[-1].targets), inputs.x, dict[int, Tensor]()
        for number, operation in enumerate(self.operations):
            x: Rows
            if isinstance(operation, GraphLayer):
                block = blocks.pop(0)
                stage, steps = self.prepare(number, block.size if number else inputs.size)
                assert stage is not None
                # Aggregating straight from the feature array is what fetches it.
                with watch.section("fetch" if isinstance(rows[0], ArrayFeatures) and operation.kernel.fused else None):
                    x = stage.propagate(stage.project(rows[0]) if stage.project else rows, block)
            else:
                assert isinstance(operation, RowOperation)
                x = operation.join([cut[k] for k in operation.reads] or rows)
                steps = self.prepare(number, inputs.size)[1]
            del rows
            x = apply_steps(steps, x)
            rows, reader = (x,), self.readers(number)[-1]
            if isinstance(operation, RowOperation) and operation.reads:
                cut[number] = x
            elif reader == len(self.operations) or isinstance(self.operations[reader], RowOperation):
                # Cut now, so that the backward pass makes this gradient's zeros as late as it can.
                cut[number] = _of_seeds(x, seeds, inputs.rows)
        return cut[number]


def _of_seeds(x: Tensor, count: int, rows: Array | None) -> Tensor:
    if rows is not None:
        return x[to_tensor(rows)]
    return x if len(x) == count else x[:count]
