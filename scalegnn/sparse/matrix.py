"""A CSR matrix times dense rows, with autograd. No edges-by-width tensor ever exists."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from scalegnn.graph.features import ArrayFeatures
from scalegnn.hardware.features import DeviceFeatures
from scalegnn.kernels import csr, narrow, products, tensor_products
from scalegnn.kernels.index_ops import Array, is_tensor, like
from scalegnn.kernels.ledger import hold, record
from scalegnn.kernels.sample import take
from scalegnn.sparse.on_device import multiply_on_device
from scalegnn.sparse.tensors import empty, to_array


@dataclass(frozen=True, eq=False)
class Matrix:
    indptr: Array
    indices: Array
    values: Array  # float32; may be empty if `multiply` is always given its own
    num_columns: int
    ignored: Tensor | None = None  # on a device: the entries that attention must treat as absent

    def __post_init__(self) -> None:
        record("entries", len(self.indices))
        hold(self, self.indices.itemsize + (4 if len(self.values) else 0), self.indices.shape)

    @property
    def num_rows(self) -> int:
        return len(self.indptr) - 1

    @property
    def shape(self) -> tuple[int, int]:
        return self.num_rows, self.num_columns

    def __len__(self) -> int:
        return self.num_rows

    def holding(self, values: np.ndarray) -> csr.Csr:
        """Its entries with these values, for a kernel."""
        return self.indptr, self.indices, values

    @cached_property
    def transposed(self) -> "tuple[Matrix, np.ndarray]":
        """The transpose, and for each of its entries the position of that entry here."""
        indptr, order = csr.group(self.indices, self.num_columns)
        hold(order, order.itemsize, order.shape)
        indices = take(csr.row_of_entries(self.indptr, csr.index_dtype(self.num_rows)), order)
        values = take(self.values, order) if len(self.values) else self.values
        return Matrix(indptr, indices, values, self.num_rows), order


# What a layer takes. The input layer may get features where they lie, or sparse ones; neither has a gradient.
Rows = Tensor | ArrayFeatures | DeviceFeatures | Matrix


def multiply(matrix: Matrix, x: Tensor | ArrayFeatures | DeviceFeatures, values: Tensor | None = None) -> Tensor:
    """matrix @ x, for x of shape [columns, width], in O(entries * width) time.

    `values` ([entries]) replaces the matrix's own, and gets a gradient too.
    """
    if len(x.shape) != 2 or len(x) != matrix.num_columns:
        raise ValueError(f"A matrix of {matrix.num_columns} columns cannot multiply shape {list(x.shape)}.")
    if is_tensor(matrix.indptr):
        assert not isinstance(x, ArrayFeatures)
        return multiply_on_device(matrix.indptr, matrix.indices, matrix.values if values is None else values, x)
    return _Multiply.apply(matrix, x, values)


def _product(matrix: Matrix, values: np.ndarray, x: Tensor | ArrayFeatures) -> Tensor:
    out, rows = empty(matrix.num_rows, x.shape[1]), ArrayFeatures(to_array(x)) if isinstance(x, Tensor) else x
    products.spmm(matrix.indptr, matrix.indices, values, rows.array, out.numpy(), rows.affine)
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


def dot_products(matrix: Matrix, of_rows: Tensor, of_columns: Tensor) -> Tensor:
    """of_rows[row] . of_columns[column] for each entry, as float32 [entries]."""
    return _DotProducts.apply(matrix, of_rows, of_columns)


class _DotProducts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, matrix: Matrix, of_rows: Tensor, of_columns: Tensor) -> Tensor:
        ctx.matrix = matrix
        ctx.save_for_backward(of_rows, of_columns)
        if is_tensor(matrix.indptr):
            return tensor_products.sddmm(matrix.indptr, matrix.indices, of_rows, of_columns)
        out = empty(len(matrix.indices))
        products.sddmm(matrix.indptr, matrix.indices, to_array(of_rows), to_array(of_columns), out.numpy())
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor, Tensor]:
        matrix, (of_rows, of_columns) = ctx.matrix, ctx.saved_tensors
        if is_tensor(matrix.indptr):
            pattern = matrix.indptr, matrix.indices, grad
            spread = tensor_products.spread(*pattern, of_rows, matrix.num_columns)
            return None, tensor_products.spmm(*pattern, of_columns), spread
        (transposed, order), entries = matrix.transposed, to_array(grad)
        return None, _product(matrix, entries, of_columns), _product(transposed, take(entries, order), of_rows)


def select_rows(x: Rows, rows: Array) -> Tensor:
    """x[rows], dense."""
    if isinstance(x, DeviceFeatures):
        return x.read(rows)
    if isinstance(x, Tensor) and (is_tensor(rows) or not x.is_cpu):
        return x.index_select(0, rows if is_tensor(rows) else like(rows, x))
    if isinstance(x, Matrix):
        out = empty(len(rows), x.num_columns)
        narrow.expand(x.holding(x.values), rows, out.numpy())
        return out
    if isinstance(x, Tensor) and x.requires_grad:
        if len(rows) and rows[-1] == len(rows) - 1 and (np.diff(rows) == 1).all():
            return x if len(rows) == len(x) else x[: len(rows)]
        return x.index_select(0, torch.from_numpy(rows.astype(np.int64)))
    return torch.from_numpy((ArrayFeatures(to_array(x)) if isinstance(x, Tensor) else x).read(rows))


def as_tensor(x: Rows) -> Tensor:
    """All of x, dense."""
    return x if isinstance(x, Tensor) else select_rows(x, np.arange(len(x)))
