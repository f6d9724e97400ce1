"""A graph layer in three parts, which both training and layer-wise inference can schedule."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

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
    A layer with several inputs has no `project`. It gets them all, and last those that it needs only for its targets.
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
    """What a kernel is told of the run."""

    graph: GraphData  # without its weights, if the layer is not given them
    representation: Representation
    normalisation: Callable[[float | None], Normalisation]  # GCN's, by the weight of an added self-loop


def projects_first(size: Size, inputs: int, outputs: int, matmuls: int = 1) -> bool:
    """Whether (A X) W costs more than A (X W)."""
    sources, targets, edges = size
    before = matmuls * sources * inputs * outputs + GATHER_COST * (edges + targets) * outputs
    after = matmuls * targets * inputs * outputs + GATHER_COST * (edges + targets) * inputs
    return before < after


def widest(module: nn.Module, *, per_item: bool = False) -> int:
    """The largest dimension of any parameter: a bound on the width of the module's rows.

    An embedding's rows are no width, and nor are those of any parameter that is `per_item`.
    """
    lengths = [1]
    for part in module.modules():
        first = 1 if per_item or isinstance(part, nn.Embedding | nn.EmbeddingBag) else 0
        lengths += [
            length for one in part.parameters(recurse=False) if not is_lazy(one) for length in one.shape[first:]
        ]
    return max(lengths)
