"""A cheap order of rows in which neighbours tend to be close, so that what one row reads is cached for the next."""

import numpy as np

from scalegnn.kernels.jit import kernel, prefetch
from scalegnn.kernels.threads import run_parallel

# On synthetic:products, more rounds or voters cost more than they saved.
_ROUNDS, _VOTERS = 2, 16
# Each slice sees the labels of those before it, so they spread within a round, the same on any threads.
_SLICES = 32


@kernel
def _vote(
    start: int, stop: int, first: int, indptr: np.ndarray, indices: np.ndarray, labels: np.ndarray, out: np.ndarray
) -> None:
    votes = np.empty(_VOTERS, labels.dtype)
    for i in range(first + start, first + stop):
        ahead = min(i + 2, len(labels) - 1)
        for e in range(indptr[ahead], min(indptr[ahead] + _VOTERS, indptr[ahead + 1])):
            prefetch(labels, indices[e] * labels.itemsize)
        count = min(_VOTERS, indptr[i + 1] - indptr[i])
        votes[:] = -1
        for k in range(count):
            votes[k] = labels[indices[indptr[i] + k]]
        winner, most = labels[i], 0
        for k in range(count):
            same = 0
            for other in range(_VOTERS):
                same += 1 if votes[other] == votes[k] else 0
            if same > most or (same == most and votes[k] < winner):
                winner, most = votes[k], same
        out[i - first] = winner


def neighbourly_order(indptr: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """The rows of a square matrix, grouped by a short label propagation (Raghavan, Albert and Kumara 2007)."""
    rows = len(indptr) - 1
    labels, step = np.arange(rows, dtype=indices.dtype), rows // _SLICES + 1
    for first in [*range(0, rows, step)] * _ROUNDS:
        out = np.empty(min(step, rows - first), labels.dtype)
        run_parallel(_vote, len(out), first, indptr, indices, labels, out, work=len(out) * _VOTERS**2)
        labels[first : first + step] = out
    return np.argsort(labels, kind="stable")
