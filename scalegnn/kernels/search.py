"""Searching the rows of a CSR matrix whose values rise within each row."""

import numpy as np

from scalegnn.kernels.jit import kernel
from scalegnn.kernels.threads import run_parallel


@kernel
def _search(
    start: int, stop: int, indptr: np.ndarray, values: np.ndarray, rows: np.ndarray, limits: np.ndarray, out: np.ndarray
) -> None:
    for i in range(start, stop):
        low, high = indptr[rows[i]], indptr[rows[i] + 1]
        while low < high:
            middle = (low + high) // 2
            if values[middle] <= limits[i]:
                low = middle + 1
            else:
                high = middle
        out[i] = low


def first_above(indptr: np.ndarray, values: np.ndarray, rows: np.ndarray, limits: np.ndarray) -> np.ndarray:
    """For each of `rows`, the position of its first value above that row's limit, or else the row's end.

    indptr [0, 3, 4], values [1, 5, 9, 2], rows [0, 1], limits [5, 7] -> [2, 4]
    """
    out = np.empty(len(rows), np.int64)
    run_parallel(_search, len(rows), indptr, values, rows.astype(np.int64, copy=False), limits, out, work=64 * len(out))
    return out
