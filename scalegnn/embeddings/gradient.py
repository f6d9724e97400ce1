"""The gradient of some rows of a table."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.function import FunctionCtx

from scalegnn.kernels import buffers
from scalegnn.kernels.index_ops import Array, is_tensor, like
from scalegnn.kernels.learned_rows import add_rows
from scalegnn.kernels.sample import relabel


class _Read(torch.autograd.Function):
    """Gives the gradient of rows that were gathered outside autograd to a leaf of their shape."""

    @staticmethod
    def forward(ctx: FunctionCtx, leaf: Tensor, gathered: Callable[[], Tensor]) -> Tensor:
        return gathered()

    @staticmethod
    def backward(ctx: FunctionCtx, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


def _hollow(like: Tensor) -> Tensor:
    """A tensor of that shape, which takes no memory."""
    return like.new_zeros(()).expand(like.shape)


class RowGradient:
    """`parameter.grad[i]` is the gradient of row `rows[i]`, summed over all backward passes since it was cleared.

    The parameter holds no values. It stands for those rows in an optimiser, so that torch's `zero_grad`, gradient
    clipping and loss scaling treat them like any other parameter.
    """

    def __init__(self, shape: tuple[int, int], device: torch.device) -> None:
        self._shape = shape
        self.parameter = nn.Parameter(torch.zeros(0, shape[1], device=device))
        self.rows: Array = np.empty(0, np.int64)

    def tracked(self, rows: Array, gathered: Tensor) -> Tensor:
        """`gathered`, which holds these int64 `rows` of the table, such that its gradient is added here."""

        def receive(leaf: Tensor) -> None:
            assert leaf.grad is not None
            grad, leaf.grad = leaf.grad, None
            self.add(rows, grad)

        # Autograd hands a leaf a gradient that nothing else refers to, and copies it only if it must.
        leaf = _hollow(gathered).requires_grad_()
        leaf.register_post_accumulate_grad_hook(receive)
        return _Read.apply(leaf, lambda: gathered)

    def add(self, rows: Array, grad: Tensor) -> None:
        """`rows` may repeat. `grad` may be kept and changed."""
        before, grad = self.parameter.grad, grad.detach().contiguous()
        distinct, places = relabel(rows[:0] if before is None else self.rows, rows, self._shape[0])
        if before is None and len(distinct) == len(rows):
            total = grad
        else:
            total = _padded(grad[:0] if before is None else before, len(distinct))
            if total.is_cpu:
                add_rows(grad.numpy(), places, total.numpy())
            else:
                total.index_add_(0, places if is_tensor(places) else like(places, total), grad)
        self.parameter.grad = None
        self.parameter.data = _hollow(total)
        self.rows, self.parameter.grad = distinct, total

    def take(self) -> tuple[Array, Tensor] | None:
        """The distinct rows and their gradient, if there is one. It is cleared."""
        grad, self.parameter.grad = self.parameter.grad, None
        return None if grad is None else (self.rows, grad)


def _padded(rows: Tensor, count: int) -> Tensor:
    """With rows of zeros after them, up to `count`."""
    if len(rows) == count:
        return rows
    shape = count, rows.shape[1]
    out = torch.from_numpy(buffers.empty(*shape)) if rows.is_cpu else rows.new_empty(shape)
    out[: len(rows)] = rows
    out[len(rows) :].zero_()
    return out
