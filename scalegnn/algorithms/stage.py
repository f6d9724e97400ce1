"""A layer in three parts, which both training and layer-wise inference can schedule."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor

from scalegnn.algorithms.steps import Step
from scalegnn.graph.batch import Block

# (sources, targets, edges), as Block.size gives them.
Size = tuple[int, int, int]

# Reading one element of a random row takes as long as this many multiply-adds in a matmul
# (about 4 G elements against 45 G multiply-adds a second, on 2 cores).
GATHER_COST = 12

LINEAR_COMPLEXITY = "L (m H + n H^2)", "L (m + n H)"


@dataclass(frozen=True, kw_only=True)
class Stage:
    """layer(x, block) = steps(propagate(project(x), block)). Only `propagate` looks beyond its row.

    In the input layer, `project` may get sparse rows; and without it `propagate` may get features where they lie.
    """

    project: Callable[[Any], tuple[Tensor, ...]] | None = None  # None passes (x,) on
    propagate: Callable[[tuple[Any, ...], Block], Tensor]
    steps: Sequence[Step | None] = ()
    edge_width: int = 4  # the floats that `propagate` holds for each edge


class Layer(Protocol):
    """Runs one of PyG's convolutions with that convolution's own parameters."""

    @property
    def fused(self) -> bool: ...

    @property
    def complexity(self) -> tuple[str, str]:
        """Time and space of a step with such layers, in the letters of `cost.LEGEND`."""

    def projects(self, size: Size) -> bool:
        """Whether its stage for this size has a `project`. The prefetch thread asks, so it reads only shapes."""

    def stage(self, size: Size) -> Stage:
        """The cheapest way to run a block of this size. It reads the parameters as they are now."""


def projects_first(size: Size, inputs: int, outputs: int, matmuls: int = 1) -> bool:
    """Whether (A X) W costs more than A (X W)."""
    sources, targets, edges = size
    before = matmuls * sources * inputs * outputs + GATHER_COST * (edges + targets) * outputs
    after = matmuls * targets * inputs * outputs + GATHER_COST * (edges + targets) * inputs
    return before < after
