"""Numbering texts in their order of arrival.

A slot holds 96 bits of a text's hash and its number, so a lookup is one cache miss, which can be prefetched. Among
2^31 texts, the chance that any two share those bits is under 2^-34.
"""

import numpy as np

from scalegnn.kernels.jit import inline, kernel, prefetch
from scalegnn.kernels.random import draw
from scalegnn.kernels.threads import run_parallel
from scalegnn.kernels.words import load_word

_AHEAD = 24
_LOW = np.uint64(0xFFFFFFFF)
MOST_TEXTS = 2**31 - 1


@kernel
def _hash(start: int, stop: int, text: np.ndarray, offsets: np.ndarray, out: np.ndarray) -> None:
    for i in range(start, stop):
        size, end = offsets[i + 1] - offsets[i], offsets[i + 1]
        one, other = np.uint64(size), np.uint64(size) << np.uint64(32)
        for first in range(offsets[i], end, 8):
            if first + 8 <= len(text):
                word = load_word(text, first) & (~np.uint64(0) >> np.uint64(8 * max(0, first + 8 - end)))
            else:
                word = np.uint64(0)
                for at in range(first, end):
                    word |= np.uint64(text[at]) << np.uint64(8 * (at - first))
            one, other = draw(one ^ word, 0), draw(other, word)
            other ^= one >> np.uint64(7)
        out[i, 0], out[i, 1] = one, other & ~_LOW


@inline
def _slot(table: np.ndarray, hashes: np.ndarray, i: int) -> np.int64:
    mask = len(table) - 1
    slot = np.int64(hashes[i, 0] & np.uint64(mask))
    while table[slot, 1] and (table[slot, 0] != hashes[i, 0] or (table[slot, 1] ^ hashes[i, 1]) & ~_LOW):
        slot = (slot + 1) & mask
    return slot


@kernel
def _find(start: int, stop: int, table: np.ndarray, hashes: np.ndarray, out: np.ndarray) -> None:
    for i in range(start, stop):
        prefetch(table, 16 * np.int64(hashes[min(i + _AHEAD, stop - 1), 0] & np.uint64(len(table) - 1)))
        out[i] = np.int64(table[_slot(table, hashes, i), 1] & _LOW) - 1


@kernel
def _insert(table: np.ndarray, hashes: np.ndarray, places: np.ndarray, count: int, out: np.ndarray) -> int:
    """`places` is left with those of the new texts at its start."""
    new = 0
    for k in range(len(places)):
        i = places[k]
        prefetch(table, 16 * np.int64(hashes[places[min(k + _AHEAD, len(places) - 1)], 0] & np.uint64(len(table) - 1)))
        slot = _slot(table, hashes, i)
        if table[slot, 1] == 0:
            table[slot, 0], table[slot, 1], places[new] = hashes[i, 0], hashes[i, 1] | np.uint64(count + new + 1), i
            new += 1
        out[i] = np.int64(table[slot, 1] & _LOW) - 1
    return new


@kernel
def _move(old: np.ndarray, table: np.ndarray) -> None:
    for i in range(len(old)):
        if old[i, 1]:
            slot = _slot(table, old, i)
            table[slot, 0], table[slot, 1] = old[i, 0], old[i, 1]


def hashes_of(text: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """uint64 [texts, 2]"""
    out = np.empty((len(offsets) - 1, 2), np.uint64)
    run_parallel(_hash, len(out), text, offsets, out, work=8 * len(out))
    return out


class Interner:
    def __init__(self) -> None:
        self._table, self.count = np.zeros((1024, 2), np.uint64), 0

    def find(self, hashes: np.ndarray) -> np.ndarray:
        """Each text's number, as int32; -1 for one that has none."""
        out = np.empty(len(hashes), np.int32)
        run_parallel(_find, len(out), self._table, hashes, out, work=8 * len(out))
        return out

    def add(self, hashes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each text's number, and the places where new texts first stand."""
        places = np.flatnonzero((out := self.find(hashes)) < 0)
        if 2 * (most := self.count + len(places)) > len(self._table):
            table = np.full((1 << (2 * most).bit_length(), 2), 0, np.uint64)  # unlike `zeros`, it gets huge pages
            _move(self._table, table)
            self._table = table
        new = _insert(self._table, hashes, places, self.count, out)
        self.count += new
        return out, places[:new]
