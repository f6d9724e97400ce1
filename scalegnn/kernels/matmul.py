"""Tall matrices times a layer's weights, on x86.

This beats BLAS on that shape for two reasons. The activation is applied while a tile is in cache. And it runs on the
kernels' own threads, which torch's idle OpenMP threads would otherwise spin against.

Weights are [heads, outputs, inputs]. Each head multiplies its own columns of x and makes its own columns of the result,
so an ordinary linear map has one head.
"""

from typing import NamedTuple

import numpy as np

from scalegnn.kernels import buffers
from scalegnn.kernels.activation import Mask, activate_row
from scalegnn.kernels.jit import apart, by_dtype, inline, kernel
from scalegnn.kernels.ledger import record
from scalegnn.kernels.simd import (
    REGISTER_FLOATS,
    add_scaled,
    load,
    load_first,
    nonzero_bits,
    store,
    width_of,
    zeros,
)
from scalegnn.kernels.simd_bf16 import HAS_FAST_BF16, add_scaled_pairs, paired
from scalegnn.kernels.streams import Stream, after, request_line, stream_of
from scalegnn.kernels.threads import run_parallel
from scalegnn.kernels.vectors import LINE, Vector

# 6 rows of this many columns fill 24 of AVX-512's 32 registers, or 12 of AVX2's 16.
_PANEL = 64 if REGISTER_FLOATS == 16 else LINE
_TILE_ROWS = 48
WORD_BITS = 64
NO_BITS = np.empty((0, 0), np.uint64)


class Activation(NamedTuple):
    """What follows the product."""

    bias: np.ndarray
    relu: bool
    mask: Mask  # dropout's, which applies only with ReLU
    # Unless it is empty, this gets a bit for each output that is not zero: all that the backward pass needs of them.
    live: np.ndarray = NO_BITS


def suits(rows: int, inputs: int, outputs: int) -> bool:
    """Whether to use these kernels for a head of this size. A panel of weights must fit in L2."""
    return REGISTER_FLOATS > 0 and rows >= 64 and 4 <= outputs <= 2048 and 16 <= inputs <= 4096


def room_for_bits(rows: int, outputs: int) -> np.ndarray:
    return buffers.empty(rows, 2 * -(-outputs // WORD_BITS)).view(np.uint64)


@inline
def whole_lines(count: int) -> int:
    """`count` floats, rounded up to an odd number of cache lines. Rows of that length spread over the cache's sets."""
    return (-(-count // LINE) | 1) * LINE


@inline
def aligned(rows: int, columns: int, dtype: np.dtype) -> np.ndarray:
    """Zeros that start on a cache line: a vector that straddles two takes twice as long to load."""
    spare = np.zeros(rows * columns + 64, dtype)
    first = np.int64(64 - spare.ctypes.data % 64) // spare.itemsize
    return spare[first : first + rows * columns].reshape(rows, columns)


@kernel
def in_panels(matrices: np.ndarray, width: int) -> np.ndarray:
    """[heads, rows, columns] as [heads * panels, rows * width], padded with zeros."""
    heads, rows, columns = matrices.shape
    count = -(-columns // width)
    out = aligned(heads * count, rows * width, matrices.dtype)
    for panel in range(len(out)):
        first = panel % count * width
        for i in range(rows):
            source, place = matrices[panel // count, i, first : first + width], out[panel, i * width :]
            for c in range(len(source)):
                place[c] = source[c]
    return out


@inline
def _floats(x: np.ndarray, row_start: int, inputs: int, k: int, like: np.ndarray) -> Vector:
    """One line of a row of x, from place k on."""
    return load_first(zeros(LINE), x, row_start + k, inputs - k)


@inline
def _pairs(x: np.ndarray, row_start: int, inputs: int, k: int, like: np.ndarray) -> Vector:
    """The same in bf16, with the row's first half paired with its second."""
    half = (inputs + 1) >> 1
    return paired(_floats(x, row_start, half, k, like), _floats(x, row_start + half, inputs - half, k, like))


# Operands of type uint32 are pairs in bf16.
_operand = by_dtype(4, _floats, uint32=_pairs)
_add_scaled = by_dtype(2, add_scaled, uint32=add_scaled_pairs)


@kernel
def _as_operands(rows: np.ndarray, out: np.ndarray) -> None:
    for i in range(len(rows)):
        for k in range(0, out.shape[1], LINE):
            store(out, i * out.shape[1] + k, _operand(rows, i * rows.shape[1], rows.shape[1], k, out))


@apart
def _six_rows(
    zero: Vector,
    depth: int,
    operands: np.ndarray,
    six: int,
    panels: np.ndarray,
    panel: int,
    tile: np.ndarray,
    column: int,
    ahead: tuple[Stream, Stream],
) -> None:
    """Multiply six rows by a panel of weights that is as wide as `zero`, into those rows of `tile`.

    A row of `operands` has a line of each of the six in turn, so that one address serves them all.
    """
    s0 = s1 = s2 = s3 = s4 = s5 = zero
    rows, weights = six * operands.shape[1], panel * panels.shape[1]
    for k in range(depth):
        request_line(ahead[0], k)
        request_line(ahead[1], k)
        w, at = load(zero, panels, weights + k * width_of(zero)), rows + (k >> 4) * 6 * LINE + (k & 15)
        s0, s1 = _add_scaled(s0, w, operands, at), _add_scaled(s1, w, operands, at + LINE)
        s2, s3 = _add_scaled(s2, w, operands, at + 2 * LINE), _add_scaled(s3, w, operands, at + 3 * LINE)
        s4, s5 = _add_scaled(s4, w, operands, at + 4 * LINE), _add_scaled(s5, w, operands, at + 5 * LINE)
    stride = tile.shape[1]
    place = 6 * six * stride + column
    store(tile, place, s0)
    store(tile, place + stride, s1)
    store(tile, place + 2 * stride, s2)
    store(tile, place + 3 * stride, s3)
    store(tile, place + 4 * stride, s4)
    store(tile, place + 5 * stride, s5)


@apart
def _finish(tile: np.ndarray, count: int, activation: Activation, out: np.ndarray, first: int) -> None:
    (bias, relu, mask, live), outputs = activation, out.shape[1]
    for r in range(count):
        if relu:
            activate_row(tile, r, bias, mask, out, first + r)
        else:
            for c in range(outputs):
                out[first + r, c] = tile[r, c] + bias[c]
    for i in range(first, first + count):
        for word in range(live.shape[1]):
            c = word * WORD_BITS
            live[i, word] = nonzero_bits(load_first(zeros(WORD_BITS), out, i * outputs + c, outputs - c))


@kernel
def _forward(
    start: int,
    stop: int,
    x: np.ndarray,
    heads: int,
    panels: np.ndarray,
    width: int,
    activation: Activation,
    out: np.ndarray,
) -> None:
    inputs, outputs, depth = x.shape[1] // heads, out.shape[1] // heads, panels.shape[1] // width
    operands = aligned(_TILE_ROWS // 6, 6 * whole_lines(depth), panels.dtype)
    tile = aligned(_TILE_ROWS, whole_lines(out.shape[1] + width), out.dtype)
    per_head, turns = len(panels) // heads, len(panels) * len(operands) * depth
    for first in range(start, stop, _TILE_ROWS):
        count = min(_TILE_ROWS, stop - first)
        ahead = stream_of(x, first + count, _TILE_ROWS, turns), stream_of(out, first, count, turns)
        for head in range(heads):  # a head's last panel may spill into the next one's columns, which come later
            for r in range(count):
                row_start, place = ((first + r) * heads + head) * inputs, r // 6 * operands.shape[1] + r % 6 * LINE
                for k in range(0, depth, LINE):
                    store(operands, place + 6 * k, _operand(x, row_start, inputs, k, operands))
            for number in range(per_head):
                panel, column = head * per_head + number, head * outputs + number * width
                for six in range(-(-count // 6)):
                    if width == _PANEL:
                        _six_rows(zeros(_PANEL), depth, operands, six, panels, panel, tile, column, ahead)
                    else:
                        _six_rows(zeros(LINE), depth, operands, six, panels, panel, tile, column, ahead)
                    ahead = after(ahead[0], depth), after(ahead[1], depth)
        _finish(tile, count, activation, out, first)


def linear(x: np.ndarray, weight: np.ndarray, activation: Activation, out: np.ndarray, *, bf16: bool = False) -> None:
    """out = x @ weight.T for each head, and then the activation.

    With `bf16`, both factors are rounded to it on a CPU where that is faster. The sums are always float32.
    """
    heads, outputs, inputs = weight.shape
    record("dense", *out.shape, inputs)
    if bf16 and HAS_FAST_BF16:
        depth = -(-inputs // 2)
        pairs = np.empty((heads * outputs, -(-depth // LINE) * LINE), np.uint32)
        _as_operands(weight.reshape(-1, inputs), pairs)
        weight = pairs[:, :depth].reshape(heads, outputs, depth)
    width = _PANEL if outputs > 2 * LINE else LINE
    panels = in_panels(np.ascontiguousarray(weight.transpose(0, 2, 1)), width)
    run_parallel(_forward, len(x), x, heads, panels, width, activation, out, work=out.size * inputs // 32 + x.size)
