"""The three kinds of operation in a Program. Each makes one matrix, with a row for each node of its level and type."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from scalegnn.algorithms.directions import as_layer_sees
from scalegnn.algorithms.row_steps import RowStep, fuse
from scalegnn.algorithms.stage import LayerKernel, Stage
from scalegnn.graph.blocks import Block, Size
from scalegnn.graph.sets import NODES
from scalegnn.graph.typed_blocks import TypedBlock
from scalegnn.sparse.matrix import Rows


@dataclass(frozen=True, kw_only=True)
class Operation:
    makes: int  # the number by which others read its result
    width: int
    node_type: str = NODES  # of the nodes that it computes
    level: int = 0  # 0: the sources of the first block; k: the targets of block k - 1
    reads: tuple[int, ...] = ()  # results that it needs for its own nodes
    # What it then does to each row. These are asked on every pass, since a callback may change a dropout rate.
    then: tuple[Callable[[], RowStep | None], ...] = ()
    parameters: int = 0  # the model's numbers that it uses

    @property
    def needs(self) -> list[tuple[int, int]]:
        """Each result that it reads, and at which level."""
        return [(number, self.level) for number in self.reads]

    def prepare(self, size: Size) -> tuple[Stage | None, list[RowStep]]:
        """A graph layer's stage for this size, and all that the operation then does to each row, fused."""
        return None, fuse([step() for step in self.then])


@dataclass(frozen=True, kw_only=True)
class Lookup(Operation):
    """The rows of one of the Input's tables."""

    table: int


@dataclass(frozen=True, kw_only=True)
class RowOperation(Operation):
    """Looks at no neighbour. `join` gets the results in `reads`, and the number of rows."""

    join: Callable[[Sequence[Rows], int], Rows]
    # Its first step is a norm that looks across nodes: those of the batch in training, and all in inference.
    across_nodes: bool = False


@dataclass(frozen=True, kw_only=True)
class GraphLayer(Operation):
    """Passes messages over the block that ends at its level."""

    kernel: LayerKernel
    sources: tuple[int, ...]  # results that it needs for the block's sources
    in_width: int
    source_type: str = NODES
    relation: int | None = None  # in a typed graph, the one whose edges it reads
    outgoing: bool = False
    weighted: bool = True
    name: str = ""  # of the model's layer that it is part of

    @property
    def needs(self) -> list[tuple[int, int]]:
        return [*((number, self.level - 1) for number in self.sources), *super().needs]

    def prepare(self, size: Size) -> tuple[Stage, list[RowStep]]:
        stage = self.kernel.stage(size)
        return stage, fuse([*stage.steps, *(step() for step in self.then)])

    def view_of(self, block: Block | TypedBlock) -> Block:
        return as_layer_sees(block.of_relation(self.relation), outgoing=self.outgoing, weighted=self.weighted)
