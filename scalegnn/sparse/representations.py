"""Four ways to multiply by a layer's matrix. Its coefficients are worked out edge by edge first, so all agree."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from scalegnn.hardware.devices import free_device_bytes
from scalegnn.kernels.index_ops import cast, rows_of
from scalegnn.sparse.conversion import sparse_tensor_class
from scalegnn.sparse.footprint import check_fits, held_bytes, message_bytes
from scalegnn.sparse.matrix import Matrix, multiply
from scalegnn.sparse.tensors import to_tensor

# A product's (rows, columns, entries, width).
Shape = tuple[int, int, int, int]


def _by_messages(shape: tuple[int, int], rows: Tensor, columns: Tensor, values: Tensor, x: Tensor) -> Tensor:
    messages = x.index_select(0, columns) * values[:, None]
    return x.new_zeros(shape[0], x.shape[1]).scatter_add_(0, rows[:, None].expand_as(messages), messages)


def _by_matmul(shape: tuple[int, int], rows: Tensor, columns: Tensor, values: Tensor, x: Tensor) -> Tensor:
    return x.new_zeros(shape).index_put_((rows, columns), values, accumulate=True) @ x


def _by_torch_sparse(shape: tuple[int, int], rows: Tensor, columns: Tensor, values: Tensor, x: Tensor) -> Tensor:
    if not len(rows):  # its kernel divides by the mean length of a row
        return _by_messages(shape, rows, columns, values, x)
    return sparse_tensor_class()(row=rows, col=columns, value=values, sparse_sizes=shape).matmul(x)


_PRODUCTS = {"coo": _by_messages, "dense": _by_matmul, "sparse-tensor": _by_torch_sparse}


@dataclass(frozen=True)
class Representation:
    name: str = "csr"

    def __post_init__(self) -> None:
        if self.name == "sparse-tensor":
            sparse_tensor_class()

    @property
    def fused(self) -> bool:
        """Whether it runs on our kernels, which can also read features where they lie."""
        return self.name == "csr"

    @property
    def complexity(self) -> tuple[str, str] | None:
        """Time and space of a step, where they are not those of CSR."""
        return {"coo": ("L (m H + n H^2)", "L n H + m H"), "dense": ("L (n^2 H + n H^2)", "L (n^2 + n H)")}.get(
            self.name
        )

    def multiply(self, matrix: Matrix, x: Any, values: Tensor | None = None) -> Tensor:
        if self.fused:
            return multiply(matrix, x, values)
        free = None if x.is_cpu else free_device_bytes(x.device)
        self.check([(*matrix.shape, len(matrix.indices), x.shape[1])], free)
        rows, columns = rows_of(matrix.indptr, len(matrix.indices)), cast(matrix.indices, np.int64)
        values = to_tensor(matrix.values) if values is None else values.float()
        return _PRODUCTS[self.name](matrix.shape, to_tensor(rows), to_tensor(columns), values, x.float())

    def step_bytes(self, shapes: Sequence[Shape]) -> int:
        """The matrices of a step's products, which all wait for the backward pass, and the largest one's messages."""
        held = sum(held_bytes(self.name, *shape[:3], weighted=True) for shape in shapes)
        return held + max((message_bytes(self.name, *shape[2:]) for shape in shapes), default=0)

    def chunk_bytes(self, columns: int, width: int) -> tuple[int, int]:
        """What a product takes beyond CSR's, for each of its rows and for each entry."""
        each_row = 4 * columns if self.name == "dense" else 0
        return each_row, 0 if self.fused else 24 + message_bytes(self.name, 1, width)

    def check(self, shapes: Sequence[Shape], free: int | None = None) -> None:
        check_fits(self.name, self.step_bytes(shapes), Representation().step_bytes(shapes), free)
