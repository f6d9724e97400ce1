"""A graph layer in three parts, which both training and layer-wise inference can schedule."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor, nn

from scalegnn.algorithms.row_steps import RowStep
from scalegnn.graph.blocks import Block, Size
from scalegnn.graph.data import GraphData
from scalegnn.sparse.matrix import Rows
from scalegnn.sparse.operators import Normalisation
from scalegnn.sparse.representations import Representation

# Reading one element of a random row takes as long as this many multiply-adds in a matmul
# (about 4 G elements against 45 G multiply-adds a second, on 2 cores).
GATHER_COST = 12


@dataclass(frozen=True, kw_only=True)
class Stage:
    """layer(x, block) = steps(propagate(project(x), block)). Only `propagate` looks beyond its row.

    In the input layer, `project` may get sparse rows; and without it `propagate` may get features where they lie.
    """

    project: Callable[[Rows], tuple[Tensor, ...]] | None = None  # None passes (x,) on
    propagate: Callable[[tuple[Rows, ...], Block], Tensor]
    steps: Sequence[RowStep | None] = ()
    edge_width: int = 4  # the floats that `propagate` holds for each edge


class LayerKernel(Protocol):
    """Runs one of PyG's convolutions with that convolution's own parameters."""

    @property
    def fused(self) -> bool:
        """Whether it does without a message for every edge."""

    @property
    def complexity(self) -> tuple[str, str]:
        """Time and space of a step with such layers, in the letters of `cost.LEGEND`."""

    def projects(self, size: Size) -> bool:
        """Whether its stage for this size has a `project`. The prefetch thread asks, so it reads only shapes."""

    def stage(self, size: Size) -> Stage:
        """The cheapest way to run a block of this size. It reads the parameters as they are now."""


@dataclass(frozen=True)
class LayerContext:
    """What the kernels of one program share."""

    graph: GraphData
    representation: Representation
    normalisation: Callable[[float | None], Normalisation]  # GCN's, by the weight of an added self-loop


def projects_first(size: Size, inputs: int, outputs: int, matmuls: int = 1) -> bool:
    """Whether (A X) W costs more than A (X W)."""
    sources, targets, edges = size
    before = matmuls * sources * inputs * outputs + GATHER_COST * (edges + targets) * outputs
    after = matmuls * targets * inputs * outputs + GATHER_COST * (edges + targets) * inputs
    return before < after


def widest(module: nn.Module) -> int:
    """The largest dimension of any parameter: a bound on the width of the module's rows."""
    return max((max(parameter.shape, default=1) for parameter in module.parameters()), default=1)
