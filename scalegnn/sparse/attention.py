"""Attention scores, and their softmax over each target's edges, with autograd."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from scalegnn.kernels import attention, csr, pairs
from scalegnn.kernels.sample import take
from scalegnn.sparse.matrix import Matrix
from scalegnn.sparse.tensors import empty, to_array


def for_heads(matrix: Matrix, heads: int) -> Matrix:
    """The pattern of `matrix` once for each head, to multiply [sources, heads, width] viewed as 2-D."""
    pattern = attention.repeat_for_heads(matrix.indptr, matrix.indices, heads, matrix.num_columns)
    return Matrix(*pattern, csr.NO_VALUES, matrix.num_columns * heads)


def attend(matrix: Matrix, source: Tensor, target: Tensor, entry: Tensor | None, slope: float) -> Tensor:
    """Each row's softmax of leaky_relu(source[column] + target[row] + entry), as [entries]."""
    return _Attend.apply(matrix, slope, source, target, torch.empty(0) if entry is None else entry)


def pair_scores(matrix: Matrix, left: Tensor, right: Tensor, att: Tensor, slope: float) -> Tensor:
    """att[head] . leaky_relu(left[column] + right[row]) for each entry of a matrix from `for_heads`."""
    return _PairScores.apply(matrix, slope, left, right, att)


class _PairScores(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, matrix: Matrix, slope: float, left: Tensor, right: Tensor, att: Tensor) -> Tensor:
        out = empty(len(matrix.indices))
        pairs.scores(matrix.indptr, matrix.indices, to_array(left), to_array(right), to_array(att), slope, out.numpy())
        ctx.matrix, ctx.slope = matrix, slope
        ctx.save_for_backward(left, right, att)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        left, right, att = map(to_array, ctx.saved_tensors)
        transposed, order = ctx.matrix.transposed
        grad_left, grad_right, grad_att = empty(*left.shape), empty(*right.shape), torch.zeros(att.shape)
        for matrix, entries, others, own, out in (
            (ctx.matrix, to_array(grad), left, right, grad_right),
            (transposed, take(to_array(grad), order), right, left, grad_left),
        ):
            share = pairs.scores_backward(
                matrix.indptr, matrix.indices, entries, others, own, att, ctx.slope, out.numpy()
            )
            grad_att += torch.from_numpy(share)
        return None, None, grad_left, grad_right, grad_att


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
