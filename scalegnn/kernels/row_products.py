"""The elementwise products of pairs of rows, without a copy of either row."""

import numpy as np

from scalegnn.kernels.jit import kernel
from scalegnn.kernels.products import lookahead, request_row
from scalegnn.kernels.threads import run_parallel

# Many pairs add to one row, so threads share the backward pass by runs of this many columns.
_COLUMNS = 128


@kernel
def _multiply(start: int, stop: int, x: np.ndarray, ones: np.ndarray, others: np.ndarray, out: np.ndarray) -> None:
    ahead = lookahead(x) // 2
    for pair in range(start, stop):
        request_row(x, ones[min(pair + ahead, stop - 1)])
        request_row(x, others[min(pair + ahead, stop - 1)])
        one, other, product = x[ones[pair]], x[others[pair]], out[pair]
        for c in range(len(product)):
            product[c] = one[c] * other[c]


def multiply_rows(x: np.ndarray, ones: np.ndarray, others: np.ndarray, out: np.ndarray) -> None:
    """out = x[ones] * x[others]"""
    run_parallel(_multiply, len(out), x, ones, others, out, work=out.size)


@kernel
def _backward(
    start: int, stop: int, x: np.ndarray, ends: tuple[np.ndarray, np.ndarray], grad: np.ndarray, out: np.ndarray
) -> None:
    first, last = start * _COLUMNS, min(stop * _COLUMNS, x.shape[1])
    out[:, first:last] = 0
    for pair in range(len(grad)):
        one, other, own = ends[0][pair], ends[1][pair], grad[pair, first:last]
        for row, partner in ((one, other), (other, one)):
            total, factor = out[row, first:last], x[partner, first:last]
            for c in range(len(own)):
                total[c] += own[c] * factor[c]


def multiply_rows_backward(
    x: np.ndarray, ones: np.ndarray, others: np.ndarray, grad: np.ndarray, out: np.ndarray
) -> None:
    """out = the gradient of x, from that of the products."""
    run_parallel(_backward, -(-x.shape[1] // _COLUMNS), x, (ones, others), grad, out, work=grad.size)
