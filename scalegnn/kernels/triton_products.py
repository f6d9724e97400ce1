"""Fused gather-aggregate in Triton. Rows of any stored type are widened in registers, and summed in fp32.

A program takes a tile of ROWS rows, STEP entries of each at a time, and WIDE columns. All tensors are contiguous.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from scalegnn.kernels.triton_support import on_its_device


@triton.jit
def _extent(indptr: tl.tensor, count: tl.tensor, ROWS: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    first = tl.load(indptr + rows, mask=rows < count, other=0)
    return rows, first, tl.load(indptr + rows + 1, mask=rows < count, other=0) - first


@triton.jit(do_not_specialize=["count"])
def spmm_kernel(
    indptr: tl.tensor,
    indices: tl.tensor,
    values: tl.tensor,
    x: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    rows, first, degree = _extent(indptr, count, ROWS)
    columns = tl.program_id(1) * WIDE + tl.arange(0, WIDE)
    total, longest, done = tl.zeros([ROWS, WIDE], tl.float32), tl.max(degree, axis=0), 0
    while done < longest:
        places = done + tl.arange(0, STEP)[None, :]
        live = places < degree[:, None]
        sources = tl.load(indices + first[:, None] + places, mask=live, other=0).to(tl.int64)
        weights = tl.load(values + first[:, None] + places, mask=live, other=0)
        wanted = live[:, :, None] & (columns < width)[None, None, :]
        tile = tl.load(x + sources[:, :, None] * width + columns[None, None, :], mask=wanted, other=0)
        total += tl.sum(tile.to(tl.float32) * weights[:, :, None], axis=1)
        done += STEP
    inside = (rows < count)[:, None] & (columns < width)[None, :]
    tl.store(out + rows[:, None] * width + columns[None, :], total.to(out.dtype.element_ty), mask=inside)


@triton.jit(do_not_specialize=["count"])
def spread_kernel(
    indptr: tl.tensor,
    indices: tl.tensor,
    values: tl.tensor,
    x: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    rows, first, degree = _extent(indptr, count, ROWS)
    columns = tl.program_id(1) * WIDE + tl.arange(0, WIDE)
    inside = (rows < count)[:, None] & (columns < width)[None, :]
    own = tl.load(x + rows[:, None] * width + columns[None, :], mask=inside, other=0).to(tl.float32)
    longest, done = tl.max(degree, axis=0), 0
    while done < longest:
        places = done + tl.arange(0, STEP)[None, :]
        live = places < degree[:, None]
        sources = tl.load(indices + first[:, None] + places, mask=live, other=0).to(tl.int64)
        weights = tl.load(values + first[:, None] + places, mask=live, other=0)
        wanted = live[:, :, None] & (columns < width)[None, None, :]
        shares = own[:, None, :] * weights[:, :, None]
        tl.atomic_add(out + sources[:, :, None] * width + columns[None, None, :], shares, mask=wanted, sem="relaxed")
        done += STEP


@triton.jit(do_not_specialize=["count"])
def sddmm_kernel(
    rows: tl.tensor,
    indices: tl.tensor,
    a: tl.tensor,
    x: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    STEP: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    entries = tl.program_id(0).to(tl.int64) * STEP + tl.arange(0, STEP)
    targets = tl.load(rows + entries, mask=entries < count, other=0).to(tl.int64)[:, None]
    sources = tl.load(indices + entries, mask=entries < count, other=0).to(tl.int64)[:, None]
    total, done = tl.zeros([STEP], tl.float32), 0
    while done < width:
        columns = done + tl.arange(0, WIDE)[None, :]
        wanted = (entries < count)[:, None] & (columns < width)
        left = tl.load(a + targets * width + columns, mask=wanted, other=0).to(tl.float32)
        total += tl.sum(left * tl.load(x + sources * width + columns, mask=wanted, other=0).to(tl.float32), axis=1)
        done += WIDE
    tl.store(out + entries, total, mask=entries < count)


def _wide(width: int) -> int:
    return min(128, max(16, triton.next_power_of_2(width)))


def _by_rows(kernel: Any, indptr: Tensor, indices: Tensor, values: Tensor, x: Tensor, out: Tensor) -> None:
    """Sampled rows are short and alike, so several share a program. A whole graph's are not."""
    count, width = len(indptr) - 1, x.shape[1]
    rows, step = (8, 2) if len(indices) <= 16 * count else (1, 16)
    with on_its_device(x):
        kernel[(triton.cdiv(count, rows), triton.cdiv(width, _wide(width)))](
            indptr, indices, values, x, out, count, width, ROWS=rows, STEP=step, WIDE=_wide(width)
        )


def spmm(indptr: Tensor, indices: Tensor, values: Tensor, x: Tensor, out: Tensor) -> None:
    """out = matrix @ x"""
    _by_rows(spmm_kernel, indptr, indices, values, x, out)


def spread(indptr: Tensor, indices: Tensor, values: Tensor, x: Tensor, out: Tensor) -> None:
    """out += matrix.T @ x, for a float32 out. Atomic sums need no transpose, and come in any order."""
    _by_rows(spread_kernel, indptr, indices, values, x, out)


def sddmm(rows: Tensor, indices: Tensor, a: Tensor, x: Tensor, out: Tensor) -> None:
    """out[e] = a[rows[e]] . x[indices[e]]"""
    with on_its_device(x):
        sddmm_kernel[(triton.cdiv(len(out), 32),)](
            rows, indices, a, x, out, len(out), x.shape[1], STEP=32, WIDE=min(64, _wide(x.shape[1]))
        )
