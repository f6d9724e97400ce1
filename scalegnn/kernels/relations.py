"""Passes over a typed graph's edges, which are sorted by relation within each row."""

import numpy as np

from scalegnn.kernels.jit import kernel


@kernel
def first_misplaced(
    indptr: np.ndarray, indices: np.ndarray, types: np.ndarray, ranges: np.ndarray, counts: np.ndarray
) -> int:
    """The first edge that is out of order or does not join its relation's types, or -1. It adds to `counts`.

    `ranges` has a row for each relation: the start and stop of its sources' rows, and then of its targets'.
    """
    for i in range(len(indptr) - 1):
        earlier = np.int64(0)
        for e in range(indptr[i], indptr[i + 1]):
            r = np.int64(types[e])
            if not earlier <= r < len(ranges):
                return e
            if not (ranges[r, 0] <= indices[e] < ranges[r, 1] and ranges[r, 2] <= i < ranges[r, 3]):
                return e
            counts[r] += 1
            earlier = r
    return -1


def fill_runs(indptr: np.ndarray, types: np.ndarray, relations: np.ndarray, out: np.ndarray) -> None:
    """For each row and each of the rising `relations`, where its edges of that relation start."""
    for i in range(len(indptr) - 1):
        e = indptr[i]
        for k in range(len(relations)):
            out[i * len(relations) + k] = e
            while e < indptr[i + 1] and types[e] == relations[k]:
                e += 1


@kernel
def fill_ranks(types: np.ndarray, relations: int, out: np.ndarray) -> None:
    """Each edge's place among the edges of its own relation."""
    counts = np.zeros(relations, np.int64)
    for e in range(len(types)):
        out[e] = counts[types[e]]
        counts[types[e]] += 1


@kernel
def count_relation(indptr: np.ndarray, types: np.ndarray, relation: int, out: np.ndarray) -> None:
    """Each row's edges of one relation."""
    for i in range(len(out)):
        out[i] = 0
        for e in range(indptr[i], indptr[i + 1]):
            if types[e] == relation:
                out[i] += 1
