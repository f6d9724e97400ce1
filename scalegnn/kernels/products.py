"""Products of a CSR matrix with dense rows. Memory latency bounds them, so they prefetch."""

import numpy as np

from scalegnn.kernels.jit import inline, kernel, prefetch
from scalegnn.kernels.threads import run_parallel

# Bytes of rows requested ahead of the one being summed.
_LOOKAHEAD_BYTES = 4096


@inline
def _request(x: np.ndarray, row: int) -> None:
    size = x.strides[0]
    for offset in range(0, min(size + 63, _LOOKAHEAD_BYTES), 64):
        prefetch(x, row * size + offset)


@inline
def _lookahead(x: np.ndarray) -> int:
    return 2 + min(_LOOKAHEAD_BYTES // max(x.strides[0], 1), 30)


@kernel
def _spmm(
    start: int,
    stop: int,
    indptr: np.ndarray,
    indices: np.ndarray,
    values: np.ndarray,
    x: np.ndarray,
    out: np.ndarray,
) -> None:
    width, ahead, last = x.shape[1], _lookahead(x), indptr[stop] - 1
    for i in range(start, stop):
        for c in range(width):
            out[i, c] = 0
        for e in range(indptr[i], indptr[i + 1]):
            _request(x, indices[min(e + ahead, last)])
            j, value = indices[e], values[e]
            for c in range(width):
                out[i, c] += value * x[j, c]


def spmm(indptr: np.ndarray, indices: np.ndarray, values: np.ndarray, x: np.ndarray, out: np.ndarray) -> None:
    """out[i] = the sum over row i's entries e of values[e] * x[indices[e]]"""
    run_parallel(_spmm, len(out), indptr, indices, values, x, out, work=len(indices) * x.shape[1] + out.size)


@kernel
def _sddmm(
    start: int,
    stop: int,
    indptr: np.ndarray,
    indices: np.ndarray,
    a: np.ndarray,
    x: np.ndarray,
    out: np.ndarray,
) -> None:
    ahead, last = _lookahead(x), indptr[stop] - 1
    for i in range(start, stop):
        for e in range(indptr[i], indptr[i + 1]):
            _request(x, indices[min(e + ahead, last)])
            j, total = indices[e], np.float32(0)
            for c in range(x.shape[1]):
                total += a[i, c] * x[j, c]
            out[e] = total


def sddmm(indptr: np.ndarray, indices: np.ndarray, a: np.ndarray, x: np.ndarray, out: np.ndarray) -> None:
    """out[e] = a[i] . x[indices[e]], for each entry e of row i"""
    run_parallel(_sddmm, len(a), indptr, indices, a, x, out, work=len(indices) * x.shape[1])


@kernel
def _gather(start: int, stop: int, x: np.ndarray, ids: np.ndarray, out: np.ndarray) -> None:
    ahead = _lookahead(x)
    for i in range(start, stop):
        _request(x, ids[min(i + ahead, stop - 1)])
        j = ids[i]
        for c in range(x.shape[1]):
            out[i, c] = x[j, c]


def gather(x: np.ndarray, ids: np.ndarray, out: np.ndarray) -> None:
    """out = x[ids]"""
    run_parallel(_gather, len(out), x, ids.astype(np.int64, copy=False), out, work=out.size)


def scatter(x: np.ndarray, rows: slice | np.ndarray, out: np.ndarray) -> None:
    """out[rows] = x, on the kernels' threads: torch's would go on spinning afterwards, and slow the next kernel."""

    def copy(start: int, stop: int) -> None:
        if isinstance(rows, slice):
            out[rows][start:stop] = x[start:stop]
        else:
            out[rows[start:stop]] = x[start:stop]

    run_parallel(copy, len(x), work=x.size)
