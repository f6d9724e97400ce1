"""Eight bytes of text at a time. The caller makes sure that all eight are there."""

import numpy as np

from scalegnn.kernels.jit import inline

_ONES, _TOPS = np.uint64(0x0101010101010101), np.uint64(0x8080808080808080)


@inline
def load_word(text: np.ndarray, at: int) -> np.uint64:
    """An unsigned index spares Numba's test for a negative one, so the compiler can merge the eight reads."""
    word = np.uint64(0)
    for k in range(8):
        word |= np.uint64(text[np.uint64(at + k)]) << np.uint64(8 * k)
    return word


@inline
def store_word(text: np.ndarray, at: int, word: np.uint64) -> None:
    for k in range(8):
        text[np.uint64(at + k)] = word >> np.uint64(8 * k)


@inline
def marks_of(word: np.uint64, byte: int) -> np.uint64:
    """The lowest set bit is the top bit of the first such byte; 0 if there is none."""
    other = word ^ (_ONES * np.uint64(byte))
    return (other - _ONES) & ~other & _TOPS
