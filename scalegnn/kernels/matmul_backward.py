"""The gradients of `matmul.linear`. It skips those that ReLU and dropout zeroed: three in four at dropout 0.5.

It takes a tile of 64 rows at a time, so that one word has a bit for each row. Both products then have the same form: to
a span of columns that is held in registers, add the span of one row for each set bit, times a gradient.
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from scalegnn.kernels import buffers
from scalegnn.kernels.jit import apart, by_dtype, inline, kernel
from scalegnn.kernels.ledger import counting, record
from scalegnn.kernels.matmul import WORD_BITS, Activation, aligned, in_panels, whole_lines
from scalegnn.kernels.simd import (
    REGISTER_FLOATS,
    add_scaled,
    load,
    load_first,
    lowest_bit,
    nonzero_bits,
    only_lanes,
    store,
    store_first,
    width_of,
    zeros,
)
from scalegnn.kernels.simd_bf16 import HAS_FAST_BF16, add_two_rows, store_row
from scalegnn.kernels.streams import Stream, after, request_lines, stream_of
from scalegnn.kernels.threads import run_parallel, thread_count
from scalegnn.kernels.vectors import LINE, Vector

# Eight registers of sums keep a core's multipliers busy, and 64 rows of that many columns stay in L1.
# The other widths waste less on some inputs: 200 columns take two spans of 112.
_SPANS = (64, 112, 128) if REGISTER_FLOATS == 16 else (48, 64, 80)
_BF16_SPANS = (128, 224, 256)
_TWO_LINES = 2 * LINE
_ALL_BITS = np.uint64(2**64 - 1)
_ONE = np.ones(1, np.float32)


class _Sums(NamedTuple):
    """Each group of rows sums by itself, so that the result does not depend on which thread ran it."""

    weight: np.ndarray  # [groups, heads * spans * outputs * span]
    bias: np.ndarray  # [groups, whole words of outputs]


@inline
def _add_one_by_one(
    total: Vector, live: np.uint64, rows: np.ndarray, first: int, scales: np.ndarray, at: int, step: int
) -> Vector:
    """For each bit b of `live`, add span b of `rows` times scales[at + b * step]."""
    while live:
        b = lowest_bit(live)
        live &= live - np.uint64(1)
        total = add_scaled(total, load(total, rows, first + b * width_of(total)), scales, at + b * step)
    return total


@inline
def _add_two_by_two(
    total: Vector, live: np.uint64, rows: np.ndarray, first: int, scales: np.ndarray, at: int, step: int
) -> Vector:
    """The same in bf16. A last row that has no partner is paired with itself, times zero."""
    span = width_of(total)
    while live:
        b = lowest_bit(live)
        rest = live & live - np.uint64(1)
        c, live = lowest_bit(rest if rest else live), rest & rest - np.uint64(1)
        of_b, of_c = scales[np.uint64(at + b * step)], scales[np.uint64(at + c * step)]
        total = add_two_rows(total, rows, first + b * span, of_b, first + c * span, of_c if rest else np.float32(0))
    return total


# Spans of type uint16 are in bf16.
_add_live = by_dtype(2, _add_one_by_one, uint16=_add_two_by_two)
_store_span = by_dtype(0, store, uint16=store_row)


@kernel
def _in_bf16(panels: np.ndarray) -> np.ndarray:
    out = aligned(len(panels), panels.shape[1], np.uint16)
    for place in range(0, panels.size, _TWO_LINES):
        store_row(out, place, load(zeros(_TWO_LINES), panels, place))
    return out


@apart
def _transpose_bits(words: np.ndarray, out: np.ndarray) -> None:
    """For each column of 64 words, bit j of word i becomes bit i of word j. It swaps ever smaller blocks."""
    for column in range(words.shape[1]):
        size, low_halves = 32, np.uint64(2**32 - 1)
        for i in range(WORD_BITS):
            out[column, i] = words[i, column]
        while size:
            shift = np.uint64(size)
            for block in range(0, WORD_BITS, 2 * size):
                for i in range(block, block + size):
                    differing = (out[column, i] >> shift ^ out[column, i + size]) & low_halves
                    out[column, i] ^= differing << shift
                    out[column, i + size] ^= differing
            size >>= 1
            low_halves ^= low_halves << np.uint64(size)


@inline
def _bits_between(low: int, high: int) -> np.uint64:
    """A word with those of the bits from `low` up to `high` that it has room for."""
    return _ALL_BITS << np.uint64(max(low, 0)) & _ALL_BITS >> np.uint64(max(WORD_BITS - high, 0))


@apart
def _take_tile(
    grad: np.ndarray, live: np.ndarray, first: int, count: int, tile: np.ndarray, by_row: np.ndarray, bias: np.ndarray
) -> None:
    """Copy the gradients of the live outputs, mark those that are not zero, and add them to the bias's."""
    outputs, zero = grad.shape[1], zeros(WORD_BITS)
    by_row[count:] = 0
    for word in range(by_row.shape[1]):
        column = word * WORD_BITS
        total = load(zero, bias, column)
        for r in range(count):
            part = load_first(zero, grad, (first + r) * outputs + column, outputs - column)
            part = only_lanes(part, live[first + r, word] if len(live) else _ALL_BITS)
            store(tile, r * tile.shape[1] + column, part)
            by_row[r, word], total = nonzero_bits(part), add_scaled(total, part, _ONE, 0)
        store(bias, column, total)


@apart
def _add_to_weights(
    zero: Vector,
    low: int,
    high: int,
    by_output: np.ndarray,
    tile: np.ndarray,
    spans: np.ndarray,
    sums: np.ndarray,
    origin: int,
    ahead: tuple[Stream, Stream, Stream],
) -> None:
    """For the outputs from `low` to `high`. `spans` has a span of each row of x. Output 0's sums are at `origin`."""
    gradients = tile.reshape(-1)
    for j in range(low, high):
        request_lines(ahead[0], j - low)
        request_lines(ahead[1], j - low)
        request_lines(ahead[2], j - low)
        rows = by_output[j >> 6, j & 63]
        place = origin + j * width_of(zero)
        store(sums, place, _add_live(load(zero, sums, place), rows, spans, 0, gradients, j, tile.shape[1]))


@apart
def _input_gradients(
    zero: Vector,
    low: int,
    high: int,
    by_row: np.ndarray,
    tile: np.ndarray,
    panels: np.ndarray,
    origin: int,
    spans: np.ndarray,
) -> None:
    """Fill `spans` with a span of each row's gradient, from the outputs from `low` to `high`."""
    span, gradients = width_of(zero), tile.reshape(-1)
    for r in range(WORD_BITS):
        store(spans, r * span, zero)
    for j in range(low - low % WORD_BITS, high, WORD_BITS):
        own = _bits_between(low - j, high - j)
        for r in range(WORD_BITS):
            total, outputs, at = load(zero, spans, r * span), by_row[r, j >> 6] & own, r * tile.shape[1] + j
            store(spans, r * span, _add_live(total, outputs, panels, origin + j * span, gradients, at, 1))


@apart
def _in_spans(
    zero: Vector,
    first: int,
    stop: int,
    arrays: tuple[np.ndarray, ...],
    heads: int,
    weight_sums: np.ndarray,
    bias_sums: np.ndarray,
) -> None:
    (grad, live, x, panels, grad_x), span = arrays, width_of(zero)
    inputs, outputs, words = x.shape[1] // heads, grad.shape[1] // heads, len(bias_sums) // WORD_BITS
    tile = aligned(WORD_BITS, whole_lines(len(bias_sums)), x.dtype)
    spans, results = aligned(WORD_BITS, span, panels.dtype), aligned(WORD_BITS, span, x.dtype)
    by_row, by_output = np.empty((WORD_BITS, words), np.uint64), np.empty((words, WORD_BITS), np.uint64)
    per_head = -(-inputs // span)
    turns = heads * per_head * outputs
    for top in range(first, stop, WORD_BITS):
        count = min(WORD_BITS, stop - top)
        next_grad, next_x = stream_of(grad, top + count, WORD_BITS, turns), stream_of(x, top + count, WORD_BITS, turns)
        next_grad_x = stream_of(grad_x, top + count, WORD_BITS if len(grad_x) else 0, turns)
        _take_tile(grad, live, top, count, tile, by_row, bias_sums)
        _transpose_bits(by_row, by_output)
        for panel in range(heads * per_head):
            head, column = panel // per_head, panel % per_head * span
            low, high, width = head * outputs, (head + 1) * outputs, inputs - column
            corner, origin = (top * heads + head) * inputs + column, (panel * outputs - low) * span
            for r in range(count):
                _store_span(spans, r * span, load_first(zero, x, corner + r * x.shape[1], width))
            done = panel * outputs
            ahead = after(next_grad, done), after(next_x, done), after(next_grad_x, done)
            _add_to_weights(zero, low, high, by_output, tile, spans, weight_sums, origin, ahead)
            if len(grad_x):
                _input_gradients(zero, low, high, by_row, tile, panels, origin, results)
                for r in range(count):
                    store_first(grad_x, corner + r * x.shape[1], load(zero, results, r * span), width)


@cache
def _backward_for(span: int) -> Callable[..., None]:
    """A kernel for each width, so that only those in use are compiled."""

    @kernel
    def _backward(start: int, stop: int, arrays: tuple[np.ndarray, ...], heads: int, sums: _Sums) -> None:
        rows, groups = len(arrays[0]), len(sums.bias)
        for group in range(start, stop):
            first, end = rows * group // groups, rows * (group + 1) // groups
            sums.weight[group] = 0
            _in_spans(zeros(span), first, end, arrays, heads, sums.weight[group], sums.bias[group])

    return _backward


def linear_backward(
    grad: np.ndarray,
    x: np.ndarray,
    weight: np.ndarray,
    activation: Activation,
    grad_x: np.ndarray | None,
    *,
    bf16: bool = False,
) -> tuple[np.ndarray, np.ndarray]:
    """Fill `grad_x`, and return the gradients of the weight and the bias. With ReLU it needs the activation's bits."""
    (heads, outputs, inputs), gain = weight.shape, activation.mask.gain
    bf16 = bf16 and HAS_FAST_BF16
    # A pass costs about as much again as two more registers would.
    span = min(_BF16_SPANS if bf16 else _SPANS, key=lambda width: -(-inputs // width) * (width + _TWO_LINES))
    spans = -(-inputs // span)
    record("dense", *grad.shape, inputs, 1 if grad_x is None else 2)
    groups = max(1, min(4 * thread_count() + 8, len(x) // (16 * WORD_BITS)))
    with counting(None):  # it does not grow with the rows
        weight_sums = buffers.empty(groups, heads * spans * outputs * span)
    sums = _Sums(weight_sums, np.zeros((groups, -(-grad.shape[1] // WORD_BITS) * WORD_BITS), np.float32))
    none = np.empty((0, 0), np.float32)
    panels, grad_x = (none, none) if grad_x is None else (in_panels(weight * gain, span), grad_x)
    arrays = grad, activation.live, x, _in_bf16(panels) if bf16 else panels, grad_x
    run_parallel(_backward_for(span), groups, arrays, heads, sums, work=grad.size * inputs // 32 + x.size)
    by_output = (
        weight_sums.sum(0).reshape(heads, spans, outputs, span).transpose(0, 2, 1, 3).reshape(heads, outputs, -1)
    )
    return by_output[:, :, :inputs] * gain, sums.bias.sum(0)[: grad.shape[1]] * gain
