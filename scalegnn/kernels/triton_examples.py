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


def sample() -> Iterator[tuple[Tensor, Tensor, Tensor, Tensor, int, int | Tensor, int]]:
    """Rows that are kept whole, and rows for both methods of drawing. Triton gives a small key another type."""
    degrees = np.array([0, 1, 5, 10, 11, 20, 21, 34, 60, 80, 1000, 3_000_000] * 3)
    cases: list[tuple[int, int | Tensor, torch.dtype]] = [
        (5, 2**63 - 25, torch.int64),
        (10, 2**40 + 1, torch.int32),
        (20, 7, torch.int64),
        (33, torch.tensor(2**62 + 3), torch.int64),
    ]
    for fanout, key, name_type in cases:
        offsets = _offsets(np.minimum(degrees, fanout))
        names = torch.from_numpy(np.arange(len(degrees)) * 1009).to(name_type)
        yield _offsets(degrees)[:-1], torch.from_numpy(degrees), names, offsets, fanout, key, int(offsets[-1])


def extents() -> Iterator[tuple[Tensor, Tensor, int, Tensor | None, Tensor | None]]:
    indptr, nodes = _offsets(_LONG_ROWS), torch.arange(300) % len(_LONG_ROWS)
    yield indptr, nodes, -1, None, None
    yield indptr, nodes.int(), 20, torch.tensor([0, 39, 40, 41, 1339, 2468]), torch.tensor(270)


def lowest() -> Iterator[tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor | None, int, int | Tensor, int]]:
    """Rows that are kept whole, rows of one piece, and hubs. An id's entries tie, unless they are marked as repeats."""
    degrees = np.array([0, 3, 5, 6, 128, 129, 64, 0, 700, 256, 1])
    indices = torch.from_numpy(np.random.default_rng(0).integers(2000, size=1300, dtype=np.int32))
    repeats = torch.from_numpy(np.random.default_rng(1).choice(np.array([0, 0, 1, 144], np.uint8), 163))
    cases: list[tuple[int, int | Tensor, Tensor | None]] = [
        (5, 2**63 - 25, None),
        (64, torch.tensor(2**62 + 3), torch.tensor([0, 4, 4, 200, 900])),
    ]
    for fanout, key, gaps in cases:
        offsets = _offsets(np.minimum(degrees, fanout))
        yield (
            _offsets(degrees)[:-1],
            torch.from_numpy(degrees),
            offsets,
            indices,
            repeats,
            gaps,
            fanout,
            key,
            int(offsets[-1]),
        )


def pad_edges() -> Iterator[tuple[Tensor, ...]]:
    """With room to spare, with none, with too little, and after a block that had too little."""
    degrees, indices = np.array([7, 0, 2, 30] * 50 + [0] * 9), _matrix([100], torch.int32)[1]
    for room, real_rows in [(700, 200), (600, 200), (599, 200), (700, -1)]:
        positions = torch.arange(room) * 7 % len(indices)
        yield _offsets(np.minimum(degrees, 5)), positions, torch.from_numpy(degrees), indices, torch.tensor(real_rows)


def relabel_padded() -> Iterator[tuple[Tensor, Tensor, Tensor, Tensor, int, int]]:
    """Likewise. The real rows reach all 50 ids."""
    indptr, ids, _ = _matrix([40, 0, 500, 3, 60], torch.int32)
    for room, real_rows in [(700, 3), (51, 3), (50, 3), (20, 3), (60, -1)]:
        yield torch.tensor([9, 4, 30, 0, 0]), ids, indptr, torch.tensor(real_rows), _COLUMNS, room


def with_own_rows() -> Iterator[tuple[Tensor, Tensor, Tensor, torch.dtype, bool, bool, bool, bool]]:
    indptr, indices, _ = _matrix(_MOSTLY_SHORT_ROWS, torch.int32)
    own_rows = torch.arange(len(indptr) - 1) % _COLUMNS
    yield indptr, indices, own_rows, torch.int32, True, False, True, False
    yield indptr, indices, own_rows, torch.int32, False, False, False, True
    yield indptr, indices, own_rows.int(), torch.int64, True, True, False, False


def for_heads() -> Iterator[tuple[Tensor, Tensor, int, torch.dtype]]:
    for heads in (1, 3):
        yield *_matrix(_MOSTLY_SHORT_ROWS, torch.int32)[:2], heads, torch.int32


def _scores() -> Iterator[tuple[Tensor, Tensor, Tensor, Tensor, Tensor | None]]:
    indptr, indices, values = _matrix(_MOSTLY_SHORT_ROWS, torch.int32)
    rows = torch.repeat_interleave(indptr.diff())
    source, target = (_dense(count, 1, torch.float32)[:, 0] / 4 for count in (_COLUMNS, len(indptr) - 1))
    for entry in (None, values):
        yield rows, indices, source, target, entry


def attend() -> Iterator[tuple[Tensor, Tensor, Tensor, Tensor, Tensor | None, Tensor | None, float]]:
    for rows, indices, source, target, entry in _scores():
        ignored = (indices < 9) & (rows == rows.roll(1))  # never a row's first entry
        yield rows, indices, source, target, entry, None if entry is None else ignored, 0.25


def attend_backward() -> Iterator[tuple[Tensor, Tensor, Tensor, Tensor, Tensor | None, Tensor, Tensor, float]]:
    for rows, indices, source, target, entry in _scores():
        yield rows, indices, source, target, entry, indices % 3 / 64, indices % 5 - 2.0, 0.25


def drop() -> Iterator[tuple[Tensor, Tensor | None, Tensor | None, int, float]]:
    """With a ReLU, its backward pass, and without one."""
    key, x = torch.tensor(2**62 - 5), _dense(20, 144, torch.float32)
    yield x, x, key, 2**31, 2.0
    yield _dense(40, 47, torch.bfloat16), _dense(40, 47, torch.bfloat16).flip(0), None, 2**31, 2.0
    yield _dense(150, 4, torch.float16), None, key, 2**30, 1.25
