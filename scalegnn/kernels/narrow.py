"""Rows held in fewer bits. Numba has no half floats, so an integer type stands for each: `as_codes`."""

import numpy as np

from scalegnn.kernels.csr import Csr
from scalegnn.kernels.jit import inline, kernel
from scalegnn.kernels.simd import add_scaled, load, store, zeros
from scalegnn.kernels.threads import run_parallel

NO_AFFINE = np.empty((0, 0), np.float32)


def as_codes(x: np.ndarray) -> np.ndarray:
    """float16 as int16. Then `simd.load` widens int16 as fp16, uint16 as bf16 and int8 as a whole number."""
    return x.view(np.int16) if x.dtype == np.float16 else x


def to_bfloat16(x: np.ndarray) -> np.ndarray:
    """The upper halves of finite float32 values, rounded to even, as uint16."""
    bits = x.view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)


@inline
def widen_row(x: np.ndarray, row: int, out: np.ndarray, i: int) -> None:
    """out[i] = x[row]"""
    width = x.shape[1]
    if width < 16:
        for c in range(width):
            store(out, i * width + c, load(zeros(1), x, row * width + c))
    else:
        for column in range(0, width, 16):
            c = min(column, width - 16)
            store(out, i * width + c, load(zeros(16), x, row * width + c))


@inline
def add_row(x: np.ndarray, row: int, values: np.ndarray, e: int, out: np.ndarray, i: int) -> None:
    """out[i] += values[e] * x[row], an element at a time."""
    width, one = x.shape[1], zeros(1)
    for c in range(width):
        store(out, i * width + c, add_scaled(load(one, out, i * width + c), load(one, x, row * width + c), values, e))


@inline
def decode_row(affine: np.ndarray, total_weight: np.float32, out: np.ndarray, i: int) -> None:
    """Row i is a weighted sum of codes, with weights that add up to `total_weight`. Make it that of their values."""
    for c in range(affine.shape[1]):
        out[i, c] = out[i, c] * affine[0, c] + total_weight * affine[1, c]


@kernel
def _expand(start: int, stop: int, matrix: Csr, rows: np.ndarray, out: np.ndarray) -> None:
    indptr, indices, values = matrix
    for i in range(start, stop):
        out[i] = 0
        for e in range(indptr[rows[i]], indptr[rows[i] + 1]):
            out[i, indices[e]] += values[e]


def expand(matrix: Csr, rows: np.ndarray, out: np.ndarray) -> None:
    """out = those rows of a CSR matrix, dense."""
    run_parallel(_expand, len(out), matrix, rows.astype(np.int64, copy=False), out, work=out.size)
