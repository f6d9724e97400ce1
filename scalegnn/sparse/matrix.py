"""A CSR matrix times dense rows, with autograd. No edges-by-width tensor ever exists."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from scalegnn.kernels import csr, products
from scalegnn.kernels.sample import take
from scalegnn.sparse.tensors import empty, to_array


@dataclass(frozen=True, eq=False)
class Matrix:
    indptr: np.ndarray
    indices: np.ndarray
    values: np.ndarray  # float32; may be empty if `multiply` is always given its own
    num_columns: int

    @property
    def num_rows(self) -> int:
        return len(self.indptr) - 1

    @cached_property
    def transposed(self) -> "tuple[Matrix, np.ndarray]":
        """The transpose, and for each of its entries the position of that entry here."""
        indptr, order = csr.group(self.indices, self.num_columns)
        indices = take(csr.row_of_entries(self.indptr, csr.index_dtype(self.num_rows)), order)
        values = take(self.values, order) if len(self.values) else self.values
        return Matrix(indptr, indices, values, self.num_rows), order


def multiply(matrix: Matrix, x: Tensor, values: Tensor | None = None) -> Tensor:
    """matrix @ x, for x of shape [columns, width], in O(entries * width) time.

    `values` ([entries]) replaces the matrix's own, and gets a gradient too.
    """
    if x.dim() != 2 or len(x) != matrix.num_columns:
        raise ValueError(f"A matrix of {matrix.num_columns} columns cannot multiply shape {list(x.shape)}.")
    return _Multiply.apply(matrix, x, values)


def _product(matrix: Matrix, values: np.ndarray, x: Tensor) -> Tensor:
    out = empty(matrix.num_rows, x.shape[1])
    products.spmm(matrix.indptr, matrix.indices, values, to_array(x), out.numpy())
    return out


class _Multiply(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, matrix: Matrix, x: Tensor, values: Tensor | None) -> Tensor:
        ctx.matrix = matrix
        ctx.save_for_backward(x if ctx.needs_input_grad[2] else None, values)
        return _product(matrix, matrix.values if values is None else to_array(values), x)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor | None, Tensor | None]:
        matrix, (x, values) = ctx.matrix, ctx.saved_tensors
        grad_x = grad_values = None
        if ctx.needs_input_grad[1]:
            transposed, order = matrix.transposed
            grad_x = _product(transposed, transposed.values if values is None else take(to_array(values), order), grad)
        if ctx.needs_input_grad[2]:
            grad_values = empty(len(matrix.indices))
            products.sddmm(matrix.indptr, matrix.indices, to_array(grad), to_array(x), grad_values.numpy())
        return None, grad_x, grad_values


def select_rows(x: Tensor, rows: np.ndarray) -> Tensor:
    """x[rows]"""
    if x.requires_grad:
        return x.index_select(0, torch.from_numpy(rows.astype(np.int64)))
    out = empty(len(rows), x.shape[1])
    products.gather(to_array(x), rows, out.numpy())
    return out
