"""Attention scores, and their softmax over each target's edges, with autograd."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from scalegnn.kernels import attention, csr, pairs
from scalegnn.kernels.index_ops import arange, is_tensor, rows_of
from scalegnn.kernels.sample import take
from scalegnn.sparse.matrix import Matrix
from scalegnn.sparse.on_device import DeviceAttend, DevicePairScores
from scalegnn.sparse.tensors import empty, to_array, to_tensor


def for_heads(matrix: Matrix, heads: int) -> Matrix:
    """The pattern of `matrix` once for each head, to multiply [sources, heads, width] viewed as 2-D."""
    indptr, indices = attention.repeat_for_heads(matrix.indptr, matrix.indices, heads, matrix.num_columns)
    ignored = None if matrix.ignored is None else take(matrix.ignored, entries_for_heads(matrix, heads) // heads)
    return Matrix(indptr, indices, csr.NO_VALUES, matrix.num_columns * heads, ignored)


def entries_for_heads(matrix: Matrix, heads: int) -> Tensor:
    """For each entry of `for_heads(matrix)`, its place in [entries, heads]."""
    count = len(matrix.indices)
    return to_tensor(attention.repeat_for_heads(matrix.indptr, arange(count, matrix.indptr), heads, count)[1])


def attend(matrix: Matrix, source: Tensor, target: Tensor, entry: Tensor | None, slope: float) -> Tensor:
    """Each row's softmax of leaky_relu(source[column] + target[row] + entry), as [entries]."""
    if is_tensor(matrix.indptr):
        rows = rows_of(matrix.indptr, len(matrix.indices))
        scores = source.float(), target.float(), None if entry is None else entry.float()
        return DeviceAttend.apply(rows, matrix.indices, *scores, matrix.ignored, float(slope))
    return _Attend.apply(matrix, slope, source, target, torch.empty(0) if entry is None else entry)


def pair_scores(matrix: Matrix, left: Tensor, right: Tensor, att: Tensor, slope: float) -> Tensor:
    """att[head] . leaky_relu(left[column] + right[row]) for each entry of a matrix from `for_heads`."""
    if is_tensor(matrix.indptr):
        rows = rows_of(matrix.indptr, len(matrix.indices))
        return DevicePairScores.apply(rows, matrix.indices, left, right, att, slope)
    return _PairScores.apply(matrix, slope, left, right, att)


class _PairScores(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, matrix: Matrix, slope: float, left: Tensor, right: Tensor, att: Tensor) -> Tensor:
        out = empty(len(matrix.indices))
        pairs.scores(matrix.holding(out.numpy()), to_array(left), to_array(right), to_array(att), slope)
        ctx.matrix, ctx.slope = matrix, slope
        ctx.save_for_backward(left, right, att)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        left, right, att = map(to_array, ctx.saved_tensors)
        transposed, order = ctx.matrix.transposed
        grad_left, grad_right, entries = empty(*left.shape), empty(*right.shape), to_array(grad)
        by_target, by_source = ctx.matrix.holding(entries), transposed.holding(take(entries, order))
        grad_att = pairs.scores_backward(by_target, left, right, att, ctx.slope, grad_right.numpy())
        grad_att += pairs.scores_backward(by_source, right, left, att, ctx.slope, grad_left.numpy())
        return None, None, grad_left, grad_right, torch.from_numpy(grad_att)


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, matrix: Matrix, slope: float, *scores: Tensor) -> Tensor:
        alpha = empty(len(matrix.indices))
        attention.softmax(matrix.holding(alpha.numpy()), tuple(map(to_array, scores)), slope)
        ctx.matrix, ctx.slope = matrix, slope
        ctx.save_for_backward(alpha, *scores)
        return alpha

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        alpha, *scores = map(to_array, ctx.saved_tensors)
        grads = attention.softmax_backward(ctx.matrix.holding(alpha), tuple(scores), ctx.slope, to_array(grad))
        source, target, entry = map(torch.from_numpy, grads)
        return None, None, source, target, entry if ctx.needs_input_grad[4] else None
