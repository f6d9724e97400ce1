"""Multilevel partitioning by label propagation under a size limit (Meyerhenke, Sanders and Schulz 2014).

Nodes join their neighbours in clusters no larger than a part, and clusters are merged into nodes, until few
are left. Those are packed into the parts. Then each level in turn, back to the graph itself, moves nodes to the
part that they have most edges to. It is serial, so that the result is the same on every machine.
"""

from typing import NamedTuple

import numpy as np

from scalegnn.kernels.csr import NO_VALUES, group
from scalegnn.kernels.jit import inline, kernel, prefetch
from scalegnn.kernels.random import draw

# Chosen on com-dblp and synthetic:products:0.1, where more rounds gained under 1% of the edges kept.
_CLUSTER_ROUNDS, _REFINE_ROUNDS = 3, 4
# Coarsening stops when a level keeps more than this share of the nodes.
_STALLED = 0.8
# How many parts are tried for a node that no neighbour's part has room for.
_PROBES = 32


class _Level(NamedTuple):
    indptr: np.ndarray
    indices: np.ndarray
    values: np.ndarray  # empty: every edge counts 1
    sizes: np.ndarray  # the original nodes in each node


@inline
def _tally(level: _Level, i: int, labels: np.ndarray, ties: np.ndarray, met: np.ndarray, count: int) -> int:
    """Add node i's edges to `ties` by label, and newly met labels to `met`, whose new length is returned."""
    indices, values, last = level.indices, level.values, len(level.indices) - 1
    for e in range(level.indptr[i], level.indptr[i + 1]):
        prefetch(labels, indices[min(e + 24, last)] * labels.itemsize)
        label = labels[indices[e]]
        if label >= 0 and indices[e] != i:
            met[count] = label
            if ties[label] == 0:
                count += 1
            ties[label] += values[e] if len(values) else np.float32(1)
    return count


@kernel
def _move(
    level: _Level, order: np.ndarray, labels: np.ndarray, loads: np.ndarray, limit: int, least: int, key: int
) -> int:
    """Move each node to the label with room that it has most edges to, and return how many moved.

    A node with no label (-1), or in an overfull one, leaves even at a loss. None leaves less than `least` behind.
    """
    ties, met = np.zeros(len(loads), np.float32), np.empty(len(loads) + 1, labels.dtype)
    moved = cursor = 0
    for i in order:
        current, size = labels[i], level.sizes[i]
        if current >= 0 and loads[current] - size < least and (loads[current] <= limit or loads[current] == size):
            continue
        count = _tally(level, i, labels, ties, met, 0)
        stays = current >= 0 and loads[current] <= limit
        best, most, highest = -1, np.float32(0), np.uint64(0)
        if stays:
            best, most, highest = current, ties[current], draw(key + i, current)
        for label in met[:count]:
            tie, ties[label] = ties[label], 0
            if tie >= most and label != current and loads[label] + size <= limit:
                priority = draw(key + i, label)
                if tie > most or priority > highest:
                    best, most, highest = label, tie, priority
        probes = 0
        while most == 0 and not stays and probes < len(loads):
            cursor, probes = (cursor + 1) % len(loads), probes + 1
            best = cursor if best < 0 or loads[cursor] < loads[best] else best
            if probes >= _PROBES and (size > 1 or loads[best] < limit):
                break
        if best != current and (current < 0 or loads[best] + size <= limit):
            if current >= 0:
                loads[current] -= size
            labels[i], loads[best], moved = best, loads[best] + size, moved + 1
    return moved


@kernel
def _contract(level: _Level, labels: np.ndarray, starts: np.ndarray, members: np.ndarray, out: _Level) -> None:
    clusters = len(starts) - 1
    ties, met = np.zeros(clusters, np.float32), np.empty(clusters + 1, labels.dtype)
    filled = 0
    for cluster in range(clusters):
        count = 0
        for i in members[starts[cluster] : starts[cluster + 1]]:
            count = _tally(level, i, labels, ties, met, count)
            out.sizes[cluster] += level.sizes[i]
        for label in met[:count]:
            if label != cluster:
                out.indices[filled], out.values[filled] = label, ties[label]
                filled += 1
            ties[label] = 0
        out.indptr[cluster + 1] = filled


def _frozen(level: _Level) -> _Level:
    """Read-only views, as a mapped graph's are, so that one compiled kernel serves every level."""
    views = [array.view() for array in level]
    for view in views:
        view.flags.writeable = False
    return _Level(*views)


def _settle(level: _Level, labels: np.ndarray, loads: np.ndarray, limit: int, least: int, rounds: int) -> None:
    # Nodes of high degree go first: parts fill up, and the densest cores are worth most.
    order = np.argsort(-np.log2(np.diff(level.indptr) + 1).astype(np.int8), kind="stable")
    for number in range(rounds):
        if _move(level, order, labels, loads, limit, least, number << 40) == 0:
            break


def _coarser(level: _Level, labels: np.ndarray, clusters: int) -> _Level:
    edges = len(level.indices)  # at most; the pages beyond those used are never touched
    out = _Level(
        np.zeros(clusters + 1, np.int64),
        np.empty(edges, level.indices.dtype),
        np.empty(edges, np.float32),
        np.zeros(clusters, np.int64),
    )
    _contract(level, labels, *group(labels, clusters), out)
    return _frozen(out._replace(indices=out.indices[: out.indptr[-1]], values=out.values[: out.indptr[-1]]))


def partition(indptr: np.ndarray, indices: np.ndarray, parts: int, limit: int) -> np.ndarray:
    """The part of each row of a symmetric matrix. No part is empty or has more than `limit` rows."""
    rows = len(indptr) - 1
    level, finer = _frozen(_Level(indptr, indices, NO_VALUES, np.ones(rows, np.int64))), []
    while True:
        labels, loads = np.arange(len(level.sizes), dtype=indices.dtype), level.sizes.copy()
        _settle(level, labels, loads, rows // parts, 0, _CLUSTER_ROUNDS)  # so there are at least `parts` clusters
        numbers = np.cumsum(loads > 0, dtype=indices.dtype) - 1
        if numbers[-1] + 1 > _STALLED * len(labels):
            break
        finer.append((level, numbers[labels]))
        level = _coarser(*finer[-1], int(numbers[-1]) + 1)

    # The largest clusters each begin a part, and the others follow from large to small.
    order = np.argsort(-level.sizes, kind="stable")
    labels, loads = np.full(len(order), -1, indices.dtype), level.sizes[order[:parts]]
    labels[order[:parts]] = np.arange(parts)
    _move(level, order[parts:], labels, loads, limit, 1, 0)
    while True:
        _settle(level, labels, loads, limit, max(1, rows // parts // 2), _REFINE_ROUNDS)
        if not finer:
            return labels
        level, cluster_of = finer.pop()
        labels = labels[cluster_of]


@kernel
def is_symmetric(indptr: np.ndarray, indices: np.ndarray) -> bool:
    """Whether entry (i, j) comes as often as (j, i), judged by a 64-bit hash."""
    balance = np.uint64(0)
    for i in range(len(indptr) - 1):
        for j in indices[indptr[i] : indptr[i + 1]]:
            balance += draw(i, j) - draw(j, i)
    return balance == 0


@kernel
def count_inside(indptr: np.ndarray, indices: np.ndarray, labels: np.ndarray) -> int:
    """The entries whose row and column have the same label; -1 is no label."""
    count = 0
    for i in range(len(indptr) - 1):
        if labels[i] >= 0:
            for j in indices[indptr[i] : indptr[i + 1]]:
                count += 1 if labels[j] == labels[i] else 0
    return count
