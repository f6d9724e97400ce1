"""Bias, ReLU and dropout in one pass. The output's zeros are the mask, so none is stored."""

from typing import NamedTuple

import numpy as np

from scalegnn.kernels.jit import inline, kernel
from scalegnn.kernels.random import draw, draw32
from scalegnn.kernels.threads import run_parallel

# Bias gradients are summed in groups of a fixed size, so that rounding does not depend on the threads.
_GROUP_ROWS = 256


class Mask(NamedTuple):
    """Dropout's mask, as the numbers that generate it."""

    key: int
    least: np.uint32  # the least draw that keeps an element
    gain: np.float32  # of those kept


def dropout_mask(dropout: float, key: int) -> Mask:
    """For a probability below 1."""
    return Mask(key, np.uint32(dropout * 2**32), np.float32(1 / (1 - dropout)))


@inline
def activate_row(x: np.ndarray, row: int, bias: np.ndarray, mask: Mask, out: np.ndarray, i: int) -> None:
    """out[i] = dropout(relu(x[row] + bias)), with row i of the mask."""
    row_key = np.uint32(draw(mask.key, i))
    for c in range(out.shape[1]):
        value = x[row, c] + bias[c]
        dropped = (value <= 0) | (draw32(row_key, c) < mask.least)  # so that NaN passes through, as in torch.relu
        out[i, c] = np.float32(0) if dropped else value * mask.gain


@kernel
def _forward(start: int, stop: int, x: np.ndarray, bias: np.ndarray, mask: Mask, out: np.ndarray) -> None:
    for i in range(start, stop):
        activate_row(x, i, bias, mask, out, i)


def relu_dropout(x: np.ndarray, bias: np.ndarray, mask: Mask, out: np.ndarray) -> None:
    """out = dropout(relu(x + bias))"""
    run_parallel(_forward, len(x), x, bias, mask, out, work=x.size)


@kernel
def _drop(start: int, stop: int, x: np.ndarray, mask: Mask, out: np.ndarray) -> None:
    for i in range(start, stop):
        row_key = np.uint32(draw(mask.key, i))
        for c in range(out.shape[1]):
            value = x[i, c] * mask.gain
            out[i, c] = np.float32(0) if draw32(row_key, c) < mask.least else value


def drop(x: np.ndarray, mask: Mask, out: np.ndarray) -> None:
    """Dropout alone. With the same mask, this is its own backward pass."""
    run_parallel(_drop, len(x), x, mask, out, work=x.size)


@kernel
def _backward(
    start: int,
    stop: int,
    grad: np.ndarray,
    y: np.ndarray,
    gain: np.float32,
    out: np.ndarray,
    sums: np.ndarray,
) -> None:
    for group in range(start, stop):
        for i in range(group * _GROUP_ROWS, min((group + 1) * _GROUP_ROWS, len(y))):
            for c in range(y.shape[1]):
                value = grad[i, c] * gain
                out[i, c] = value if y[i, c] > 0 else np.float32(0)
            for c in range(y.shape[1]):
                sums[group, c] += out[i, c]


def relu_dropout_backward(grad: np.ndarray, y: np.ndarray, mask: Mask, out: np.ndarray) -> np.ndarray:
    """Write the gradient for x to `out`, given the output `y`, and return the gradient for the bias."""
    sums = np.zeros((-(-len(y) // _GROUP_ROWS), y.shape[1]), np.float32)
    run_parallel(_backward, len(sums), grad, y, mask.gain, out, sums, work=y.size)
    return sums.sum(axis=0)
