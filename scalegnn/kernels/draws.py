"""Random numbers for whole arrays. Each depends on its own name, and on none of the others."""

import numpy as np

from scalegnn.kernels.jit import kernel
from scalegnn.kernels.random import draw, uniform

_ROUNDS = 6


@kernel
def _uniforms(key: int, names: np.ndarray, out: np.ndarray) -> None:
    for i in range(len(names)):
        own = draw(key, names[i])
        for k in range(out.shape[1]):
            out[i, k] = uniform(own, k)


def uniforms(key: int, names: np.ndarray, count: int = 1) -> np.ndarray:
    """Float64 [names, count] from [0, 1). A row is a function of `key` and its name."""
    out = np.empty((len(names), count))
    _uniforms(key, np.ascontiguousarray(names, np.int64), out)
    return out


@kernel
def _permute(key: int, count: int, bits: int, start: int, out: np.ndarray) -> None:
    mask = (1 << bits) - 1
    for i in range(len(out)):
        value = start + i
        while True:  # the network permutes a range up to four times as long, so go on until the value is in ours
            left, right = value >> bits, value & mask
            for turn in range(_ROUNDS):
                left, right = right, left ^ (int(uniform(key, right * _ROUNDS + turn) * (mask + 1)))
            value = left << bits | right
            if value < count:
                break
        out[i] = value


class Shuffled:
    """The numbers below `count` in a random order, computed a slice at a time by a Feistel network.

    A shuffled array of a large graph's edges would take gigabytes. Without a key, they are in rising order.
    """

    def __init__(self, count: int, key: int | None) -> None:
        self._count, self._key = count, key

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, run: slice) -> np.ndarray:
        out = np.arange(*run.indices(self._count))
        if self._key is not None and len(out):
            _permute(self._key, self._count, (self._count.bit_length() + 1) // 2, int(out[0]), out)
        return out
