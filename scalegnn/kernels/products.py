"""Products of a CSR matrix with dense rows. Memory latency bounds them, so they prefetch.

The rows may be narrow codes, which are widened in registers. `affine` is each column's step and origin, for int8.
"""

import numpy as np

from scalegnn.kernels.csr import Csr
from scalegnn.kernels.jit import element_bytes, inline, kernel, prefetch
from scalegnn.kernels.ledger import record_reads
from scalegnn.kernels.narrow import NO_AFFINE, add_row, as_codes, decode_row, widen_row
from scalegnn.kernels.simd import REGISTER_FLOATS, add_scaled, load, store, zeros
from scalegnn.kernels.threads import run_parallel
from scalegnn.kernels.vectors import Vector

# Bytes of rows requested ahead of the one being summed.
_LOOKAHEAD_BYTES = 8192


@inline
def request_row(x: np.ndarray, row: int) -> None:
    size = x.strides[0]
    for offset in range(0, min(size + 63, _LOOKAHEAD_BYTES), 64):
        prefetch(x, row * size + offset)


@inline
def lookahead(x: np.ndarray) -> int:
    return 2 + min(_LOOKAHEAD_BYTES // max(x.strides[0], 1), 30)


@inline
def _sum_in_registers(
    zero: Vector, floats: int, start: int, stop: int, matrix: Csr, x: np.ndarray, out: np.ndarray
) -> None:
    """Four vectors of `floats` columns at a time. Those that would pass the row's end overlap the one before."""
    indptr, indices, values = matrix
    width, size, ahead, last = x.shape[1], element_bytes(x), lookahead(x), indptr[stop] - 1
    for i in range(start, stop):
        for column in range(0, width, 4 * floats):
            c0, c1 = min(column, width - floats), min(column + floats, width - floats)
            c2, c3 = min(column + 2 * floats, width - floats), min(column + 3 * floats, width - floats)
            s0 = s1 = s2 = s3 = zero
            for e in range(indptr[i], indptr[i + 1]):
                coming, row = size * (indices[min(e + ahead, last)] * width + c0), indices[e] * width
                for line in range(size * floats // 16 + 1):
                    prefetch(x, coming + min(64 * line, size * (c3 + floats - c0) - 1))
                s0 = add_scaled(s0, load(zero, x, row + c0), values, e)
                s1 = add_scaled(s1, load(zero, x, row + c1), values, e)
                s2 = add_scaled(s2, load(zero, x, row + c2), values, e)
                s3 = add_scaled(s3, load(zero, x, row + c3), values, e)
            store(out, i * width + c0, s0)
            store(out, i * width + c1, s1)
            store(out, i * width + c2, s2)
            store(out, i * width + c3, s3)


@kernel
def _spmm(start: int, stop: int, matrix: Csr, x: np.ndarray, affine: np.ndarray, out: np.ndarray) -> None:
    indptr, indices, values = matrix
    width = x.shape[1]
    if REGISTER_FLOATS == 16 and width > 128:
        _sum_in_registers(zeros(64), 64, start, stop, matrix, x, out)
    elif REGISTER_FLOATS == 16 and width > 64:
        _sum_in_registers(zeros(32), 32, start, stop, matrix, x, out)
    elif width >= 16:
        _sum_in_registers(zeros(16), 16, start, stop, matrix, x, out)
    else:
        for i in range(start, stop):
            out[i] = 0
            for e in range(indptr[i], indptr[i + 1]):
                add_row(x, indices[e], values, e, out, i)
    for i in range(start, stop if len(affine) else start):
        decode_row(affine, values[indptr[i] : indptr[i + 1]].sum(), out, i)


def spmm(
    indptr: np.ndarray,
    indices: np.ndarray,
    values: np.ndarray,
    x: np.ndarray,
    out: np.ndarray,
    affine: np.ndarray = NO_AFFINE,
) -> None:
    """out[i] = the sum over row i's entries e of values[e] * x[indices[e]]"""
    work = len(indices) * x.shape[1]
    record_reads("sparse", len(indices), x.shape)
    run_parallel(_spmm, len(out), (indptr, indices, values), as_codes(x), affine, out, work=work + out.size)


@kernel
def _sddmm(start: int, stop: int, matrix: Csr, a: np.ndarray, x: np.ndarray) -> None:
    indptr, indices, out = matrix
    ahead, last = lookahead(x), indptr[stop] - 1
    for i in range(start, stop):
        for e in range(indptr[i], indptr[i + 1]):
            request_row(x, indices[min(e + ahead, last)])
            j, total = indices[e], np.float32(0)
            for c in range(x.shape[1]):
                total += a[i, c] * x[j, c]
            out[e] = total


def sddmm(indptr: np.ndarray, indices: np.ndarray, a: np.ndarray, x: np.ndarray, out: np.ndarray) -> None:
    """out[e] = a[i] . x[indices[e]], for each entry e of row i"""
    record_reads("sparse", len(indices), x.shape)
    run_parallel(_sddmm, len(a), (indptr, indices, out), a, x, work=len(indices) * x.shape[1])


@kernel
def _gather(start: int, stop: int, x: np.ndarray, ids: np.ndarray, affine: np.ndarray, out: np.ndarray) -> None:
    ahead = lookahead(x)
    for i in range(start, stop):
        request_row(x, ids[min(i + ahead, stop - 1)])
        widen_row(x, ids[i], out, i)
        decode_row(affine, np.float32(1), out, i)


def gather(x: np.ndarray, ids: np.ndarray, out: np.ndarray, affine: np.ndarray = NO_AFFINE) -> None:
    """out = x[ids], for a C-ordered x and a float32 out."""
    record_reads("gathered", len(out), x.shape)
    run_parallel(_gather, len(out), as_codes(x), ids.astype(np.int64, copy=False), affine, out, work=out.size)


@kernel
def _copy_rows(start: int, stop: int, x: np.ndarray, ids: np.ndarray, out: np.ndarray) -> None:
    ahead = lookahead(x)
    for i in range(start, stop):
        request_row(x, ids[min(i + ahead, stop - 1)])
        row, place = x[ids[i]], out[i]
        for c in range(len(row)):
            place[c] = row[c]


def copy_rows(x: np.ndarray, ids: np.ndarray, out: np.ndarray) -> None:
    """out = x[ids], bit for bit."""
    arguments = x.view(np.uint8), ids.astype(np.int64, copy=False), out.view(np.uint8)
    run_parallel(_copy_rows, len(out), *arguments, work=out.size)


def scatter(x: np.ndarray, rows: slice | np.ndarray, out: np.ndarray) -> None:
    """out[rows] = x, on the kernels' threads: torch's would go on spinning afterwards, and slow the next kernel."""

    def copy(start: int, stop: int) -> None:
        if isinstance(rows, slice):
            out[rows][start:stop] = x[start:stop]
        else:
            out[rows[start:stop]] = x[start:stop]

    run_parallel(copy, len(x), work=x.size)
