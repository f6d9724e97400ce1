"""The elementwise products of pairs of rows, with autograd."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from scalegnn.kernels.row_products import multiply_rows, multiply_rows_backward
from scalegnn.sparse.tensors import empty, to_array


def row_products(x: Tensor, ones: Tensor, others: Tensor) -> Tensor:
    """x[ones] * x[others], for indices that are known to be rows of x."""
    if not x.is_cpu:
        return x.index_select(0, ones) * x.index_select(0, others)
    return _RowProducts.apply(x.float(), ones.long().contiguous(), others.long().contiguous())


class _RowProducts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, ones: Tensor, others: Tensor) -> Tensor:
        ctx.save_for_backward(x, ones, others)
        multiply_rows(to_array(x), ones.numpy(), others.numpy(), (out := empty(len(ones), x.shape[1])).numpy())
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        x, ones, others = ctx.saved_tensors
        grad_x = empty(*x.shape)
        multiply_rows_backward(to_array(x), ones.numpy(), others.numpy(), to_array(grad), grad_x.numpy())
        return grad_x, None, None
