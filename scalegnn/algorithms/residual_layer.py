"""A layer with a linear skip connection around it."""

from dataclasses import dataclass

from torch import Tensor, nn

from scalegnn.algorithms.row_steps import apply_steps, fuse
from scalegnn.algorithms.stage import LayerKernel, Stage
from scalegnn.graph.blocks import Block, Size
from scalegnn.sparse.dense import dense
from scalegnn.sparse.matrix import Rows, select_rows


@dataclass(frozen=True)
class Residual:
    """`propagate` gets the skipped rows last: projected if the inner layer's are."""

    inner: LayerKernel
    skip: nn.Linear

    @property
    def fused(self) -> bool:
        return self.inner.fused

    @property
    def complexity(self) -> tuple[str, str]:
        return self.inner.complexity

    def _skipped(self, x: Rows) -> Tensor:
        return dense(x, self.skip.weight, self.skip.bias)

    def projects(self, size: Size) -> bool:
        return self.inner.projects(size)

    def stage(self, size: Size) -> Stage:
        inner = self.inner.stage(size)
        steps, project = fuse(inner.steps), inner.project

        def propagate(z: tuple[Rows, ...], block: Block) -> Tensor:
            own = select_rows(z[-1], block.target_rows)
            out = apply_steps(steps, inner.propagate(z[:-1] if project else z, block))
            return out + (own if project else self._skipped(own))

        return Stage(
            project=project and (lambda x: (*project(x), self._skipped(x))),
            propagate=propagate,
            edge_width=inner.edge_width,
        )
