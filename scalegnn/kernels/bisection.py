"""Clustering rows by splitting them in two again and again, in time n log k where k-means takes n k."""

import numpy as np

from scalegnn.kernels.jit import inline, kernel
from scalegnn.kernels.products import request_row
from scalegnn.kernels.threads import run_parallel

# Each split is two-means on at most this many of the rows.
_SAMPLE, _ROUNDS = 256, 4


@inline
def _dot(x: np.ndarray, row: int, direction: np.ndarray) -> np.float32:
    total = np.float32(0)
    for c in range(len(direction)):
        total += x[row, c] * direction[c]
    return total


@kernel
def _direction(x: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.float32]:
    """The plane between two centres: its normal and its offset."""
    sums, counts = np.zeros((2, x.shape[1]), np.float32), np.zeros(2, np.float32)
    for row in rows:
        sums[0] += x[row]
    one, other = sums[0] / np.float32(len(rows)), x[rows[0]].copy()
    for k in range(1, len(rows)):  # the first row that is not the mean
        if (one != other).any():
            break
        other[:] = x[rows[k]]
    direction = other - one
    offset = (direction * one).sum()
    for _ in range(_ROUNDS):
        sums[:], counts[:] = 0, 0
        for row in rows:
            side = 1 if _dot(x, row, direction) > offset else 0
            counts[side] += 1
            for c in range(x.shape[1]):
                sums[side, c] += x[row, c]
        if counts[0] == 0 or counts[1] == 0:
            break
        one, other = sums[0] / counts[0], sums[1] / counts[1]
        direction = other - one
        offset = (direction * (one + other)).sum() / np.float32(2)
    return direction, offset


@kernel
def _bisect(
    start: int, stop: int, x: np.ndarray, order: np.ndarray, starts: np.ndarray, firsts: np.ndarray, out: np.ndarray
) -> None:
    pending = [(starts[g], starts[g + 1], firsts[g], firsts[g + 1] - firsts[g]) for g in range(start, stop)]
    while pending:
        low, high, first, count = pending.pop()
        rows = order[low:high]
        if count <= 1 or count == len(rows):
            for k in range(len(rows) if count else 0):
                out[rows[k]] = first + (k if count > 1 else 0)
            continue
        direction, offset = _direction(x, rows[:: 1 + (len(rows) - 1) // _SAMPLE])
        scores = np.empty(len(rows), np.float32)
        for k in range(len(rows)):
            request_row(x, rows[min(k + 8, len(rows) - 1)])
            scores[k] = _dot(x, rows[k], direction)
        # Each side gets clusters in proportion to its rows. A lone outlier must not use one up.
        left = min(max(round(count * (scores <= offset).sum() / len(rows)), 1, count // 8), count - max(1, count // 8))
        fair = len(rows) * left / count
        size = min(
            max((scores <= offset).sum(), left, int(fair / 2)),
            len(rows) - max(count - left, int((len(rows) - fair) / 2)),
        )
        rows[:] = rows[np.argsort(scores, kind="mergesort")]
        pending.append((low, low + size, first, left))
        pending.append((low + size, high, first + left, count - left))


def bisect(x: np.ndarray, order: np.ndarray, starts: np.ndarray, firsts: np.ndarray) -> np.ndarray:
    """Cut each group g, the rows `order[starts[g]:starts[g + 1]]`, into the clusters `firsts[g]` to `firsts[g + 1]`.

    No cluster is empty, so a group needs a row for each. Returns each row's cluster; -1 in a group that has none.
    """
    out = np.full(len(x), -1, np.int64)
    run_parallel(_bisect, len(starts) - 1, x, order.astype(np.int64), starts, firsts, out, work=8 * x.size)
    return out
