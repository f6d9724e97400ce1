"""The small inputs on which each Triton kernel must agree with its twin. They reach every tile shape and stored type.

Each example costs a first-time user one compilation, so the types take turns among the shapes. Values are small
multiples of a quarter, whose float32 sums are exact in any order.
"""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

_COLUMNS = 50
# Both have empty rows. Each has a hub that several programs share, and the second has two that meet inside a piece.
_MOSTLY_SHORT_ROWS = [0, 3, 1, 15, 0, 2, 7] * 13 + [1100] + [1, 0, 2] * 15
_LONG_ROWS = [40, 0, 1300, 600, 17, 512, 0]

# The rows' lengths, the width, and the types of the column indices, of x, and of a product.
_PRODUCTS = [
    (_MOSTLY_SHORT_ROWS, 100, torch.int32, torch.float32, torch.float32),
    (_MOSTLY_SHORT_ROWS, 47, torch.int64, torch.bfloat16, torch.bfloat16),
    (_MOSTLY_SHORT_ROWS, 8, torch.int32, torch.int8, torch.float32),
    (_LONG_ROWS, 144, torch.int32, torch.float16, torch.float16),
    (_LONG_ROWS, 50, torch.int32, torch.float32, torch.bfloat16),
    (_LONG_ROWS, 1, torch.int64, torch.float32, torch.float32),
]


def _offsets(lengths: list[int] | np.ndarray) -> Tensor:
    return torch.from_numpy(np.concatenate([[0], np.cumsum(lengths)]))


def _matrix(lengths: list[int], index_type: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    random = np.random.default_rng(0)
    indices = torch.from_numpy(random.integers(_COLUMNS, size=sum(lengths)))
    values = torch.from_numpy(random.integers(1, 8, size=sum(lengths)) / 4)
    return _offsets(lengths), indices.to(index_type), values.float()


def _dense(rows: int, width: int, dtype: torch.dtype) -> Tensor:
    return torch.from_numpy(np.random.default_rng(rows).integers(-9, 10, (rows, width))).to(dtype)


def spmm() -> Iterator[tuple[Tensor, Tensor, Tensor, Tensor, torch.dtype]]:
    for lengths, width, index_type, stored_type, product_type in _PRODUCTS:
        yield *_matrix(lengths, index_type), _dense(_COLUMNS, width, stored_type), product_type


def spread() -> Iterator[tuple[Tensor, Tensor, Tensor, Tensor, int]]:
    for lengths, width, index_type, _, product_type in _PRODUCTS:
        yield *_matrix(lengths, index_type), _dense(len(lengths), width, product_type), _COLUMNS


def sddmm() -> Iterator[tuple[Tensor, Tensor, Tensor, Tensor]]:
    lengths = [3, 0, 70, 1]
    for _, width, index_type, stored_type, product_type in _PRODUCTS[:4]:
        indptr, indices, _ = _matrix(lengths, index_type)
        yield indptr, indices, _dense(len(lengths), width, product_type), _dense(_COLUMNS, width, stored_type)


def sample() -> Iterator[tuple[Tensor, Tensor, Tensor, Tensor, int, int, int]]:
    """Rows that are kept whole, and rows for both methods of drawing. Triton gives a small key another type."""
    degrees = np.array([0, 1, 5, 10, 11, 20, 21, 34, 60, 80, 1000, 3_000_000] * 3)
    for fanout, key, name_type in [
        (5, 2**63 - 25, torch.int64),
        (10, 2**40 + 1, torch.int32),
        (20, 7, torch.int64),
        (33, 2**62 + 3, torch.int64),
    ]:
        offsets = _offsets(np.minimum(degrees, fanout))
        names = torch.from_numpy(np.arange(len(degrees)) * 1009).to(name_type)
        yield _offsets(degrees)[:-1], torch.from_numpy(degrees), names, offsets, fanout, key, int(offsets[-1])
