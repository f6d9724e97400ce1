"""The entries of a square CSR matrix that lie among some of its rows, and random walks over it."""

from itertools import pairwise

import numpy as np

from scalegnn.kernels.csr import Csr
from scalegnn.kernels.index_ops import or_on_device
from scalegnn.kernels.jit import inline, kernel, prefetch
from scalegnn.kernels.ledger import record
from scalegnn.kernels.random import draw, uniform
from scalegnn.kernels.sample import offsets_of, row_extents, take
from scalegnn.kernels.threads import run_parallel

# Most lookups miss, and in a table this empty a miss is one predictable branch.
_SLOTS_PER_NODE = 16
# Each run of nodes needs room for all their entries, and a hub can be in every run. So runs take turns.
_ENTRIES_AT_ONCE = 1 << 21


@inline
def _slot(table: np.ndarray, mask: int, nodes: np.ndarray, node: int) -> np.int64:
    slot = np.int64((np.uint64(node) * np.uint64(0x9E3779B97F4A7C15)) >> np.uint64(24)) & mask
    while table[slot] >= 0 and nodes[table[slot]] != node:
        slot = (slot + 1) & mask
    return slot


@kernel
def _induce(
    start: int,
    stop: int,
    indices: np.ndarray,
    nodes: np.ndarray,
    groups: np.ndarray,
    firsts: np.ndarray,
    offsets: np.ndarray,
    counts: np.ndarray,
    numbers: np.ndarray,
    positions: np.ndarray,
) -> None:
    for group in range(start, stop):
        low, high, size = groups[group], groups[group + 1], 16
        while size < _SLOTS_PER_NODE * (high - low):
            size *= 2
        table = np.full(size, -1, numbers.dtype)
        for i in range(high - 1, low - 1, -1):
            table[_slot(table, size - 1, nodes, nodes[i])] = i
        filled = offsets[low]
        for i in range(low, high):
            for line in range(3):
                prefetch(indices, firsts[min(i + 4, high - 1)] * indices.itemsize + 64 * line)
            before = filled
            for e in range(firsts[i], firsts[i] + offsets[i + 1] - offsets[i]):
                number = table[_slot(table, size - 1, nodes, indices[e])]
                if number >= 0:
                    numbers[filled], positions[filled] = number, e
                    filled += 1
            counts[i] = filled - before


@or_on_device
def induce(
    indptr: np.ndarray, indices: np.ndarray, nodes: np.ndarray, groups: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The submatrix of `nodes`: its offsets, its entries as places in `nodes`, and their positions in the matrix.

    `groups` cuts `nodes` into runs, and entries then stay within a run. A node may be in several runs.
    """
    nodes = nodes.astype(np.int64, copy=False)
    groups = np.array([0, len(nodes)]) if groups is None else groups
    (firsts, _, room), _ = row_extents(indptr, nodes, -1)
    cuts = np.union1d(np.searchsorted(room[groups], np.arange(0, room[-1], _ENTRIES_AT_ONCE)), [0, len(groups) - 1])
    if len(cuts) <= 2:
        return _induce_runs(indices, nodes, groups, firsts, room)
    counts, numbers, positions = [], [], []
    for some in (groups[first : last + 1] for first, last in pairwise(cuts)):
        low, high = some[0], some[-1]
        found = _induce_runs(indices, nodes[low:high], some - low, firsts[low:high], room[low : high + 1] - room[low])
        counts.append(np.diff(found[0]))
        numbers.append(found[1] + np.int32(low))
        positions.append(found[2])
    return offsets_of(np.concatenate(counts)), np.concatenate(numbers), np.concatenate(positions)


def _induce_runs(
    indices: np.ndarray, nodes: np.ndarray, groups: np.ndarray, firsts: np.ndarray, room: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    counts = np.empty(len(nodes), np.int64)
    numbers, positions = np.empty(room[-1], np.int32), np.empty(room[-1], np.int64)
    arguments = indices, nodes, groups, firsts, room, counts, numbers, positions
    record("scanned", 4, len(numbers))  # a lookup for each
    run_parallel(_induce, len(groups) - 1, *arguments, work=4 * len(numbers))
    offsets = offsets_of(counts)
    # Each run filled the start of its room.
    filled = np.arange(offsets[-1]) + np.repeat((room - offsets)[groups[:-1]], np.diff(offsets[groups]))
    return offsets, take(numbers, filled), take(positions, filled)


@kernel
def _count(start: int, stop: int, matrix: Csr, nodes: np.ndarray, inside: np.ndarray) -> None:
    indptr, indices, counts = matrix
    for i in range(start, stop):
        for e in range(indptr[nodes[i]], indptr[nodes[i] + 1]):
            counts[e] += inside[indices[e]]


def count_induced(indptr: np.ndarray, indices: np.ndarray, nodes: np.ndarray, counts: np.ndarray) -> None:
    """Add 1 to the count of each entry that lies among the distinct `nodes`."""
    inside = np.zeros(len(indptr) - 1, np.uint8)
    inside[nodes] = 1
    run_parallel(_count, len(nodes), (indptr, indices, counts), nodes, inside, work=64 * len(nodes))


@kernel
def _walk(start: int, stop: int, indptr: np.ndarray, indices: np.ndarray, key: int, paths: np.ndarray) -> None:
    for step in range(1, len(paths)):  # walkers inside, so that their cache misses overlap
        for walker in range(start, stop):
            node = paths[step - 1, walker]
            degree = indptr[node + 1] - indptr[node]
            if degree:
                node = indices[indptr[node] + np.int64(uniform(draw(key, step), walker) * degree)]
            paths[step, walker] = node


def random_walks(indptr: np.ndarray, indices: np.ndarray, roots: np.ndarray, length: int, key: int) -> np.ndarray:
    """[length + 1, roots]: each step goes to one of the row's ids. A walk stays on an empty row."""
    paths = np.empty((length + 1, len(roots)), np.int64)
    paths[0] = roots
    run_parallel(_walk, len(roots), indptr, indices, key, paths, work=32 * paths.size)
    return paths
