"""The maximum over neighbours, and GINE's rectified sum, with autograd. Neither keeps a message for each edge."""

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx, once_differentiable

from scalegnn.kernels import nonlinear, tensor_products
from scalegnn.kernels.index_ops import is_tensor, rows_of
from scalegnn.sparse.matrix import Matrix
from scalegnn.sparse.tensors import empty, to_array


class _Context(FunctionCtx):
    matrix: Matrix
    saved_tensors: tuple[Tensor, ...]


def _pattern(matrix: Matrix) -> nonlinear.Pattern:
    return matrix.indptr, matrix.indices


def _ends(matrix: Matrix) -> tuple[Tensor, Tensor]:
    """Each entry's row and column, for a matrix on a device."""
    return rows_of(matrix.indptr, len(matrix.indices)), matrix.indices


def largest(matrix: Matrix, x: Tensor) -> Tensor:
    """For each row, each column's maximum of x over the row's entries; 0 if it has none."""
    return _Largest.apply(matrix, x.float())


def rectified_sum(matrix: Matrix, x: Tensor, features: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """For each row, the sum over its entries e of relu(x[column] + features[e] @ weight + bias)."""
    return _RectifiedSum.apply(matrix, x.float(), features.float(), weight.float(), bias.float())


class _Largest(torch.autograd.Function):
    @staticmethod
    def forward(ctx: _Context, matrix: Matrix, x: Tensor) -> Tensor:
        if is_tensor(matrix.indptr):
            out = tensor_products.largest(*_ends(matrix), x, matrix.num_rows)
        else:
            out = empty(matrix.num_rows, x.shape[1])
            nonlinear.largest(_pattern(matrix), to_array(x), out.numpy())
        ctx.matrix = matrix
        ctx.save_for_backward(x, out)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: _Context, grad: Tensor) -> tuple[None, Tensor]:
        matrix, (x, result) = ctx.matrix, ctx.saved_tensors
        if is_tensor(matrix.indptr):
            return None, tensor_products.largest_backward(*_ends(matrix), x, result, grad)
        out, patterns = empty(*x.shape), (_pattern(matrix), _pattern(matrix.transposed[0]))
        nonlinear.largest_backward(*patterns, to_array(x), to_array(result), to_array(grad), out.numpy())
        return None, out


class _RectifiedSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: _Context, matrix: Matrix, x: Tensor, features: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        ctx.matrix = matrix
        ctx.save_for_backward(x, features, weight, bias)
        if is_tensor(matrix.indptr):
            with torch.autocast(x.device.type, enabled=False):  # the backward pass must find the same signs
                return tensor_products.rectified_sum(*_ends(matrix), x, (features, weight, bias), matrix.num_rows)
        out, term = empty(matrix.num_rows, x.shape[1]), (to_array(features), to_array(weight), to_array(bias))
        nonlinear.rectified_sum(_pattern(matrix), to_array(x), term, out.numpy())
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: _Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        matrix, (x, features, weight, bias) = ctx.matrix, ctx.saved_tensors
        if is_tensor(matrix.indptr):
            grad_x, grad_weight = tensor_products.rectified_sum_backward(
                *_ends(matrix), x, (features, weight, bias), grad
            )
        else:
            (transposed, order), grad_x = matrix.transposed, empty(*x.shape)
            term = to_array(features)[order], to_array(weight), to_array(bias)
            grad_weight = torch.from_numpy(
                nonlinear.rectified_sum_backward(
                    _pattern(transposed), to_array(x), term, to_array(grad), grad_x.numpy()
                )
            )
        return None, grad_x, None, grad_weight, grad_x.sum(0)
