"""Bias, ReLU and dropout in one pass. The output's zeros are the mask, so none is stored."""

import numpy as np

from scalegnn.kernels.jit import inline, kernel
from scalegnn.kernels.random import draw, draw32
from scalegnn.kernels.threads import run_parallel

# Bias gradients are summed in groups of a fixed size, so that rounding does not depend on the threads.
_GROUP_ROWS = 256


@inline
def _activate(value: np.float32, key: np.uint32, column: int, least: np.uint32, gain: np.float32) -> np.float32:
    # Written so that NaN passes through, as it does in torch.relu.
    dropped = (value <= 0) | (draw32(key, column) < least)
    return np.float32(0) if dropped else value * gain


@kernel
def _forward(
    start: int, stop: int, x: np.ndarray, bias: np.ndarray, least: np.uint32, gain: np.float32, key: int
) -> None:
    for i in range(start, stop):
        row_key = np.uint32(draw(key, i))
        for c in range(x.shape[1]):
            x[i, c] = _activate(x[i, c] + bias[c], row_key, c, least, gain)


def relu_dropout(x: np.ndarray, bias: np.ndarray, dropout: float, key: int) -> None:
    """In place, x = dropout(relu(x + bias)), for a probability below 1."""
    least, gain = np.uint32(dropout * 2**32), np.float32(1 / (1 - dropout))
    run_parallel(_forward, len(x), x, bias, least, gain, key, work=x.size)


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


def relu_dropout_backward(grad: np.ndarray, y: np.ndarray, dropout: float, out: np.ndarray) -> np.ndarray:
    """Write the gradient for x to `out`, given the output `y`, and return the gradient for the bias."""
    sums = np.zeros((-(-len(y) // _GROUP_ROWS), y.shape[1]), np.float32)
    run_parallel(_backward, len(sums), grad, y, np.float32(1 / (1 - dropout)), out, sums, work=y.size)
    return sums.sum(axis=0)
