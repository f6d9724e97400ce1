"""Arithmetic on some rows of a large table: their first values, sums of their gradients, and Adam's update."""

import math

import numpy as np

from scalegnn.kernels.index_ops import Array, is_tensor
from scalegnn.kernels.jit import kernel
from scalegnn.kernels.products import request_row
from scalegnn.kernels.random import draw, uniform
from scalegnn.kernels.threads import run_parallel

# Rows requested ahead of the one being worked on.
_AHEAD = 3
# The defaults of torch.optim.SparseAdam.
_BETA1, _BETA2, _EPSILON = 0.9, 0.999, 1e-8


@kernel
def _draw_rows(start: int, stop: int, key: int, ids: np.ndarray, bound: float, out: np.ndarray) -> None:
    for i in range(start, stop):
        stream = np.int64(draw(key, ids[i]) >> np.uint64(1))
        for c in range(out.shape[1]):
            out[i, c] = (2 * uniform(stream, c) - 1) * bound


def draw_rows(key: int, ids: np.ndarray, deviation: float, out: np.ndarray) -> None:
    """Fill `out` with uniform numbers of mean 0. Row i depends only on `key` and `ids[i]`."""
    run_parallel(_draw_rows, len(out), key, ids.astype(np.int64), deviation * math.sqrt(3), out, work=out.size)


@kernel
def _add_rows(start: int, stop: int, x: np.ndarray, places: np.ndarray, out: np.ndarray) -> None:
    for i in range(len(places)):
        if start <= places[i] < stop:
            row, total = x[i], out[places[i]]
            for c in range(len(row)):
                total[c] += row[c]


def add_rows(x: np.ndarray, places: np.ndarray, out: np.ndarray) -> None:
    """out[places] += x, where places may repeat. Each thread has its own rows of `out`, so sums keep their order."""
    run_parallel(_add_rows, len(out), x, places, out, work=x.size)


@kernel
def _adam(
    start: int, stop: int, rows: np.ndarray, gradient: np.ndarray, table: tuple[np.ndarray, ...], rates: np.ndarray
) -> None:
    values, moments = table
    first, second, epsilon, step_size = rates
    width = values.shape[1]
    for i in range(start, stop):
        coming = rows[min(i + _AHEAD, stop - 1)]
        request_row(values, coming)
        request_row(moments, coming)
        g, is_zero = gradient[i], True
        for c in range(width):
            if g[c] != 0:
                is_zero = False
                break
        if is_zero:
            continue
        value, mean, square = values[rows[i]], moments[rows[i], :width], moments[rows[i], width:]
        for c in range(width):
            m = mean[c] + first * (g[c] - mean[c])
            v = square[c] + second * (g[c] * g[c] - square[c])
            mean[c], square[c] = m, v
            value[c] -= step_size * m / (np.sqrt(v) + epsilon)


def adam_rows(values: Array, moments: Array, rows: Array, gradient: Array, lr: float, step: int) -> None:
    """Step number `step` (from 1) of torch.optim.SparseAdam, on the distinct `rows`. All are arrays, or all tensors.

    A row of `moments` holds its first moments, and then its second. A row whose gradient is all zero is left alone,
    so the result does not depend on which other rows a batch happened to read along with those that it needed.
    """
    step_size = lr * math.sqrt(1 - _BETA2**step) / (1 - _BETA1**step)
    if not is_tensor(values):
        rates = np.array([1 - _BETA1, 1 - _BETA2, _EPSILON, step_size], np.float32)
        run_parallel(_adam, len(rows), rows, gradient, (values, moments), rates, work=4 * gradient.size)
        return
    moves, both = (gradient != 0).any(1, keepdim=True).float(), moments.index_select(0, rows)
    mean, square = both.chunk(2, dim=1)
    mean.lerp_(gradient, moves * (1 - _BETA1))
    square.lerp_(gradient.square(), moves * (1 - _BETA2))
    moments[rows] = both
    values[rows] = values.index_select(0, rows).addcdiv_(mean * moves, square.sqrt().add_(_EPSILON), value=-step_size)
