"""Tall matrices times a layer's weights, on x86.

These beat BLAS on this shape for three reasons. The activation is applied while a tile is in cache. The
backward pass skips the gradients that ReLU and dropout zeroed, three in four at dropout 0.5. And they run on
the kernels' own threads, which torch's idle OpenMP threads would otherwise spin against.
"""

import numpy as np

from scalegnn.kernels import buffers
from scalegnn.kernels.activation import Mask, activate_row
from scalegnn.kernels.jit import inline, kernel, prefetch
from scalegnn.kernels.ledger import counting, record
from scalegnn.kernels.simd import REGISTER_FLOATS, add_scaled, load, lowest_bit, store, zeros
from scalegnn.kernels.threads import run_parallel, thread_count

# Forward: 6 rows of this many columns fill 24 of AVX-512's 32 registers, or 12 of AVX2's 16.
_PANEL = 64 if REGISTER_FLOATS == 16 else 16
_FORWARD_ROWS = 48
# Backward: a uint64 marks the live ones among 64 rows, and 64 rows of this many columns stay in L1.
_SPAN = 64
_EXTRA = 16  # more in each span, where that saves a pass: 200 columns take three, and not four
_WIDE_SPAN = _SPAN + _EXTRA
_BITS = 64


def suits(rows: int, inputs: int, outputs: int) -> bool:
    """Whether to use these kernels: padding must not dominate, and a panel of weights must fit in L2."""
    return REGISTER_FLOATS > 0 and rows >= 64 and 32 <= outputs <= 2048 and 16 <= inputs <= 4096


@inline
def _aligned(count: int) -> np.ndarray:
    """Zeros that start on a cache line: a vector that straddles two takes twice as long to load."""
    spare = np.zeros(count + 16, np.float32)
    first = np.int64(16 - spare.ctypes.data % 64 // 4)
    return spare[first : first + count]


@kernel
def _panels(matrix: np.ndarray, width: int) -> np.ndarray:
    """[rows, columns] as [panels, rows, width], flat and padded with zeros."""
    rows, columns = matrix.shape
    out = _aligned(-(-columns // width) * rows * width)
    for first in range(0, columns, width):
        for i in range(rows):
            for c in range(min(width, columns - first)):
                out[first * rows + i * width + c] = matrix[i, first + c]
    return out


@inline
def _six_rows(
    x: np.ndarray, row: int, panels: np.ndarray, panel: int, tile: np.ndarray, place: int, stride: int
) -> None:
    """Rows past the end of x repeat its last one."""
    inputs, last = x.shape[1], len(x) - 1
    a0, a1, a2 = row * inputs, min(row + 1, last) * inputs, min(row + 2, last) * inputs
    a3, a4, a5 = min(row + 3, last) * inputs, min(row + 4, last) * inputs, min(row + 5, last) * inputs
    s0 = s1 = s2 = s3 = s4 = s5 = zeros(_PANEL)
    for k in range(inputs):
        w = load(s0, panels, panel + k * _PANEL)
        s0, s1, s2 = add_scaled(s0, w, x, a0 + k), add_scaled(s1, w, x, a1 + k), add_scaled(s2, w, x, a2 + k)
        s3, s4, s5 = add_scaled(s3, w, x, a3 + k), add_scaled(s4, w, x, a4 + k), add_scaled(s5, w, x, a5 + k)
    store(tile, place, s0)
    store(tile, place + stride, s1)
    store(tile, place + 2 * stride, s2)
    store(tile, place + 3 * stride, s3)
    store(tile, place + 4 * stride, s4)
    store(tile, place + 5 * stride, s5)


@kernel
def _forward(
    start: int, stop: int, x: np.ndarray, panels: np.ndarray, bias: np.ndarray, relu: bool, mask: Mask, out: np.ndarray
) -> None:
    inputs, outputs = x.shape[1], out.shape[1]
    stride = len(panels) // inputs
    flat = _aligned(_FORWARD_ROWS * stride)
    tile = flat.reshape(_FORWARD_ROWS, stride)
    for first in range(start, stop, _FORWARD_ROWS):
        count = min(_FORWARD_ROWS, stop - first)
        for column in range(0, stride, _PANEL):
            for r in range(0, count, 6):
                _six_rows(x, first + r, panels, column * inputs, flat, r * stride + column, stride)
        for r in range(count):
            if relu:
                activate_row(tile, r, bias, mask, out, first + r)
            else:
                for c in range(outputs):
                    out[first + r, c] = tile[r, c] + bias[c]


def linear(x: np.ndarray, weight: np.ndarray, bias: np.ndarray, relu: bool, mask: Mask, out: np.ndarray) -> None:
    """out = x @ weight.T + bias, followed with `relu` by ReLU and dropout."""
    record("dense", *out.shape, x.shape[1])
    panels = _panels(np.ascontiguousarray(weight.T), _PANEL)
    run_parallel(_forward, len(x), x, panels, bias, relu, mask, out, work=out.size * x.shape[1] // 32)


@inline
def _add_live(
    span: int,
    sums: np.ndarray,
    place: int,
    live: np.uint64,
    rows: np.ndarray,
    first: int,
    scales: np.ndarray,
    at: int,
    step: int,
) -> None:
    """To a span of `sums`, add span b of `rows` times scales[at + b * step], for each bit b of `live`.

    `span` is a constant. Extra columns have their own vector: LLVM spills one whose width is no power of two.
    """
    extra = _SPAN if span > _SPAN else 0  # where those start
    total, rest = load(zeros(_SPAN), sums, place), load(zeros(_EXTRA), sums, place + extra)
    while live:
        b = lowest_bit(live)
        live &= live - np.uint64(1)
        row = first + b * span
        total = add_scaled(total, load(total, rows, row), scales, at + b * step)
        rest = add_scaled(rest, load(rest, rows, row + extra), scales, at + b * step)
    store(sums, place + extra, rest)  # without extra columns this is overwritten, and so never computed
    store(sums, place, total)


@kernel
def _backward(
    start: int,
    stop: int,
    span: int,
    grad: np.ndarray,
    y: np.ndarray,
    gain: np.float32,
    x: np.ndarray,
    panels: np.ndarray,
    grad_x: np.ndarray,
    weight_sums: np.ndarray,
    bias_sums: np.ndarray,
) -> None:
    (rows, outputs), inputs, groups = y.shape, x.shape[1], len(bias_sums)
    stride = (outputs // 16 | 1) * 16 + 32  # an odd number of lines, so that a column spreads over the cache's sets
    masked, spans = _aligned(_BITS * stride).reshape(_BITS, stride), _aligned(_BITS * span).reshape(_BITS, span)
    live_rows, live_outputs = np.empty((2, outputs), np.uint32), np.empty((_BITS, -(-outputs // _BITS)), np.uint64)
    pace = -(-4 * max(inputs, outputs) // (outputs * -(-inputs // span)))
    for group in range(start, stop):
        sums, end = weight_sums[group], rows * (group + 1) // groups
        sums[:] = 0
        for first in range(rows * group // groups, end, _BITS):
            count = min(_BITS, end - first)
            live_rows[:], ahead = 0, 0
            for r in range(count):
                for j in range(outputs):
                    value = grad[first + r, j] * gain
                    masked[r, j] = value if y[first + r, j] > 0 else np.float32(0)
                half, bit = r // 32, np.uint32(1 << r % 32)  # 32-bit words fill a vector as the floats do
                for j in range(outputs):
                    bias_sums[group, j] += masked[r, j]
                    live_rows[half, j] |= bit if masked[r, j] != 0 else np.uint32(0)
            for r in range(count if len(grad_x) else 0):
                for word in range(live_outputs.shape[1]):
                    bits, part = np.uint64(0), masked[r, word * _BITS : min(outputs, (word + 1) * _BITS)]
                    for b in range(len(part)):
                        bits |= np.uint64(part[b] != 0) << np.uint64(b)
                    live_outputs[r, word] = bits

            for column in range(0, inputs, span):
                width = min(span, inputs - column)
                for r in range(count):
                    part = x[first + r, column : column + width]
                    for c in range(width):
                        spans[r, c] = part[c]
                for j in range(outputs):
                    for _ in range(pace):  # the next rows arrive while these are multiplied
                        if ahead < 4 * _BITS * outputs:
                            prefetch(grad, 4 * (first + count) * outputs + ahead)
                            prefetch(y, 4 * (first + count) * outputs + ahead)
                        if ahead < 4 * _BITS * inputs:
                            prefetch(x, 4 * (first + count) * inputs + ahead)
                        ahead += 64
                    live = np.uint64(live_rows[0, j]) | np.uint64(live_rows[1, j]) << np.uint64(32)
                    if span == _SPAN:
                        _add_live(_SPAN, sums, column * outputs + j * span, live, spans, 0, masked, j, stride)
                    else:
                        _add_live(_WIDE_SPAN, sums, column * outputs + j * span, live, spans, 0, masked, j, stride)
                if len(grad_x):
                    spans[:] = 0
                    for word in range(live_outputs.shape[1]):
                        panel, j = column * outputs + word * _BITS * span, word * _BITS
                        for r in range(count):
                            live, at = live_outputs[r, word], r * stride + j
                            if span == _SPAN:
                                _add_live(_SPAN, spans, r * span, live, panels, panel, masked, at, 1)
                            else:
                                _add_live(_WIDE_SPAN, spans, r * span, live, panels, panel, masked, at, 1)
                    for r in range(count):
                        part = grad_x[first + r, column : column + width]
                        for c in range(width):
                            part[c] = spans[r, c]


def relu_linear_backward(
    grad: np.ndarray, y: np.ndarray, mask: Mask, x: np.ndarray, weight: np.ndarray, grad_x: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """For y = `linear(x, ...)` with ReLU: fill `grad_x`, and return the gradients of weight and bias."""
    (outputs, inputs), none = weight.shape, np.empty((0, 0), np.float32)
    span = min(_SPAN, _WIDE_SPAN, key=lambda width: -(-inputs // width) * (width + _SPAN // 2))
    spans = -(-inputs // span)
    record("dense", *y.shape, inputs, 1 if grad_x is None else 2)
    # Each group of rows sums by itself, so that the result does not depend on which thread ran it.
    groups = max(1, min(4 * thread_count() + 8, len(x) // (8 * _BITS)))
    with counting(None):  # it does not grow with the rows
        weight_sums = buffers.empty(groups, spans * outputs * span)
    bias_sums = np.zeros((groups, outputs), np.float32)
    panels = _panels(none if grad_x is None else weight, span)
    arguments = span, grad, y, mask.gain, x, panels, none if grad_x is None else grad_x
    run_parallel(_backward, groups, *arguments, weight_sums, bias_sums, work=y.size * inputs // 32)
    grad_weight = weight_sums.sum(0).reshape(spans, outputs, span).transpose(1, 0, 2).reshape(outputs, -1)
    return np.ascontiguousarray(grad_weight[:, :inputs]), bias_sums.sum(0)
