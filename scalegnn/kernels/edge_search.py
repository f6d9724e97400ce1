"""Looking for pairs of nodes in a CSR matrix whose rows are not sorted."""

import numpy as np

from scalegnn.kernels.jit import kernel
from scalegnn.kernels.threads import run_parallel

_SOUGHT, _FOUND = 1, 2
# An array with a number for each entry, and which of those numbers count. If the first is empty, all entries do.
Kinds = tuple[np.ndarray, np.ndarray]
ALL_KINDS = np.empty(0, np.uint8), np.empty(0, np.bool_)


@kernel
def _find(
    indptr: np.ndarray, indices: np.ndarray, kinds: Kinds, rows: np.ndarray, ids: np.ndarray, marks: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    types, counts = kinds
    positions, is_found, first = [np.int64(0)][:0], np.empty(len(rows), np.bool_), 0
    while first < len(rows):
        last = first
        while last < len(rows) and rows[last] == rows[first]:
            marks[ids[last]] = _SOUGHT
            last += 1
        for e in range(indptr[rows[first]], indptr[rows[first] + 1]):
            # A hub's row is read in order, but its marks lie anywhere.
            is_sought = indices[e] == ids[first] if last == first + 1 else marks[indices[e]] != 0
            if is_sought and (len(types) == 0 or counts[types[e]]):
                marks[indices[e]] = _FOUND
                positions.append(np.int64(e))
        for k in range(first, last):
            is_found[k] = marks[ids[k]] == _FOUND
        for k in range(first, last):
            marks[ids[k]] = 0
        first = last
    return np.array(positions), is_found


def find_entries(
    indptr: np.ndarray, indices: np.ndarray, kinds: Kinds, rows: np.ndarray, ids: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The sorted positions of all entries `ids[i]` in the rows `rows[i]`, and whether each i has any.

    Each distinct row is read once.
    """
    order, is_found = np.argsort(rows), np.empty(len(rows), np.bool_)
    marks = np.zeros(len(indptr) - 1, np.uint8)
    positions, is_found[order] = _find(
        indptr, indices, kinds, rows[order].astype(np.int64), ids[order].astype(np.int64), marks
    )
    return positions, is_found


@kernel
def _shared(
    start: int,
    stop: int,
    indptr: np.ndarray,
    indices: np.ndarray,
    ones: np.ndarray,
    others: np.ndarray,
    out: np.ndarray,
) -> None:
    marks, marked = np.zeros(len(indptr) - 1, np.uint8), -1
    for i in range(start, stop):
        if ones[i] != marked:
            if marked >= 0:
                for e in range(indptr[marked], indptr[marked + 1]):
                    marks[indices[e]] = 0
            marked = ones[i]
            for e in range(indptr[marked], indptr[marked + 1]):
                marks[indices[e]] = 1
        count = 0
        for e in range(indptr[others[i]], indptr[others[i] + 1]):
            count += marks[indices[e]]
        out[i] = count


def shared_entries(indptr: np.ndarray, indices: np.ndarray, ones: np.ndarray, others: np.ndarray) -> np.ndarray:
    """For each i, as float32, how many entries of the row `others[i]` the row `ones[i]` has too."""
    out = np.empty(len(ones), np.float32)
    run_parallel(_shared, len(out), indptr, indices, ones.astype(np.int64), others.astype(np.int64), out, work=len(out))
    return out
