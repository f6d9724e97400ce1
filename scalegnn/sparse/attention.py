"""Attention scores, and their softmax over each target's edges, with autograd."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from scalegnn.kernels import attention, csr, pairs, tensor_products
from scalegnn.kernels.index_ops import arange, is_tensor, rows_of
from scalegnn.kernels.sample import take
from scalegnn.sparse.matrix import Matrix
from scalegnn.sparse.on_device import pair_scores_on_device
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
        logits = take(source.float(), matrix.indices) + take(target.float(), rows)
        logits = F.leaky_relu(logits if entry is None else logits + entry, slope)
        logits = logits if matrix.ignored is None else logits.masked_fill(matrix.ignored, -torch.inf)
        return tensor_products.softmax(rows, matrix.num_rows, logits)
    return _Attend.apply(matrix, slope, source, target, torch.empty(0) if entry is None else entry)


def pair_scores(matrix: Matrix, left: Tensor, right: Tensor, att: Tensor, slope: float) -> Tensor:
    """att[head] . leaky_relu(left[column] + right[row]) for each entry of a matrix from `for_heads`."""
    if is_tensor(matrix.indptr):
        return pair_scores_on_device(
            rows_of(matrix.indptr, len(matrix.indices)), matrix.indices, left, right, att, slope
        )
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
