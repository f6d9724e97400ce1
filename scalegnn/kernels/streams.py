"""Prefetching the rows that a kernel will need next, a little at every turn of its inner loop.

The CPU's own prefetcher runs only a few lines ahead of a read, and a burst of requests stalls the core.
"""

import numpy as np

from scalegnn.kernels.jit import inline, prefetch

# An address, and the bytes to go forward at each turn.
Stream = tuple[int, int]


@inline
def stream_of(array: np.ndarray, first_row: int, rows: int, turns: int) -> Stream:
    """So many rows of an array, to be requested over so many turns. They may lie past its end."""
    return int(np.int64(array.ctypes.data)) + first_row * array.strides[0], -(-rows * array.strides[0] // turns)


@inline
def after(stream: Stream, turns: int) -> Stream:
    return stream[0] + turns * stream[1], stream[1]


@inline
def request_line(stream: Stream, turn: int) -> None:
    """For a loop whose turns are so short that each needs at most one cache line."""
    prefetch(stream[0], turn * stream[1])


@inline
def request_lines(stream: Stream, turn: int) -> None:
    for offset in range(0, stream[1], 64):
        prefetch(stream[0], turn * stream[1] + offset)
