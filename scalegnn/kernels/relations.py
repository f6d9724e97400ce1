"""Checking the edges of a typed graph against its relations."""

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
        earlier = 0
        for e in range(indptr[i], indptr[i + 1]):
            r = np.int64(types[e])
            if not earlier <= r < len(ranges):
                return e
            if not (ranges[r, 0] <= indices[e] < ranges[r, 1] and ranges[r, 2] <= i < ranges[r, 3]):
                return e
            counts[r] += 1
            earlier = r
    return -1
