"""Keeping the k highest scores of each row while its scores go by in chunks."""

import numpy as np

from scalegnn.kernels.jit import inline, kernel
from scalegnn.kernels.threads import run_parallel

_RUN = 32


@inline
def _is_worse(score: float, name: int, other_score: float, other_name: int) -> bool:
    return score < other_score or (score == other_score and name > other_name)


@inline
def _replace_worst(scores: np.ndarray, names: np.ndarray, score: float, name: int) -> None:
    """The arrays are a heap with the worst at its root."""
    slot = 0
    while 2 * slot + 1 < len(scores):
        child = 2 * slot + 1
        if child + 1 < len(scores) and _is_worse(scores[child + 1], names[child + 1], scores[child], names[child]):
            child += 1
        if not _is_worse(scores[child], names[child], score, name):
            break
        scores[slot], names[slot], slot = scores[child], names[child], child
    scores[slot], names[slot] = score, name


@kernel
def _offer(
    start: int, stop: int, chunk: np.ndarray, first: int, columns: np.ndarray, scores: np.ndarray, names: np.ndarray
) -> None:
    for i in range(start, stop):
        for begin in range(0, chunk.shape[1], _RUN):
            run, worst, better = chunk[i, begin : begin + _RUN], scores[i, 0], 0
            for c in range(len(run)):  # this vectorises, and nearly always finds none
                better += run[c] > worst
            for c in range(len(run) if better else 0):
                if run[c] > scores[i, 0]:
                    name = first + (columns[i, begin + c] if len(columns) else begin + c)
                    _replace_worst(scores[i], names[i], run[c], name)


class RunningTop:
    """Of equal scores, the lower column wins. Minus infinity and NaN are never kept."""

    def __init__(self, rows: int, k: int) -> None:
        self._scores, self._names = np.full((rows, k), -np.inf, np.float32), np.full((rows, k), -1, np.int64)

    def offer(self, chunk: np.ndarray, first: int, columns: np.ndarray | None = None) -> None:
        """`chunk` has the scores of the columns from `first` on; or those of the columns `first + columns`."""
        columns = np.empty((0, 0), np.int64) if columns is None else columns
        run_parallel(_offer, len(chunk), chunk, first, columns, self._scores, self._names, work=chunk.size)

    def best(self) -> tuple[np.ndarray, np.ndarray]:
        """The columns and their scores, best first. A row with fewer than k ends in -1 and minus infinity."""
        order = np.lexsort((self._names, -self._scores))
        return np.take_along_axis(self._names, order, 1), np.take_along_axis(self._scores, order, 1)
