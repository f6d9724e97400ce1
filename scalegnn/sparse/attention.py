"""GAT's softmax over each target's edges, with autograd."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from scalegnn.kernels import attention, csr
from scalegnn.sparse.matrix import Matrix
from scalegnn.sparse.tensors import empty, to_array


def for_heads(matrix: Matrix, heads: int) -> Matrix:
    """The pattern of `matrix` once for each head, to multiply [sources, heads, width] viewed as 2-D."""
    pattern = attention.repeat_for_heads(matrix.indptr, matrix.indices, heads, matrix.num_columns)
    return Matrix(*pattern, csr.NO_VALUES, matrix.num_columns * heads)


def attend(matrix: Matrix, source: Tensor, target: Tensor, entry: Tensor | None, slope: float) -> Tensor:
    """Each row's softmax of leaky_relu(source[column] + target[row] + entry), as [entries]."""
    return _Attend.apply(matrix, slope, source, target, torch.empty(0) if entry is None else entry)


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, matrix: Matrix, slope: float, *scores: Tensor) -> Tensor:
        alpha = empty(len(matrix.indices))
        attention.softmax(matrix.indptr, matrix.indices, tuple(map(to_array, scores)), slope, alpha.numpy())
        ctx.matrix, ctx.slope = matrix, slope
        ctx.save_for_backward(alpha, *scores)
        return alpha

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        alpha, *scores = map(to_array, ctx.saved_tensors)
        matrix = ctx.matrix
        grads = attention.softmax_backward(
            matrix.indptr, matrix.indices, tuple(scores), ctx.slope, alpha, to_array(grad)
        )
        wanted = ctx.needs_input_grad[2:]
        return (
            None,
            None,
            *(torch.from_numpy(g) if want else None for g, want in zip(grads, wanted, strict=True)),
        )
