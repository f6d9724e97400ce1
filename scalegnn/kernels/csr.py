"""Building and rearranging CSR matrices. An empty `values` array stands for no values."""

import numpy as np

from scalegnn.kernels.index_ops import or_on_device
from scalegnn.kernels.jit import kernel, prefetch
from scalegnn.kernels.sample import offsets_of
from scalegnn.kernels.threads import run_parallel

NO_VALUES = np.empty(0, np.float32)
# indptr, indices and values
Csr = tuple[np.ndarray, np.ndarray, np.ndarray]


def index_dtype(limit: int) -> np.dtype:
    """The type for ids below `limit`."""
    return np.dtype(np.int32 if limit < 2**31 else np.int64)


@kernel
def _counting_sort(keys: np.ndarray, indptr: np.ndarray, order: np.ndarray) -> None:
    for key in keys:
        indptr[key + 2] += 1
    for key in range(2, len(indptr)):
        indptr[key] += indptr[key - 1]
    for e in range(len(keys)):
        order[indptr[keys[e] + 1]] = e
        indptr[keys[e] + 1] += 1


def group(keys: np.ndarray, limit: int) -> tuple[np.ndarray, np.ndarray]:
    """A stable sort of keys below `limit`, in linear time: the offsets of each key, and the order.

    keys [2, 0, 2], limit 3 -> offsets [0, 1, 1, 3], order [1, 0, 2]
    """
    indptr, order = np.zeros(limit + 2, np.int64), np.empty(len(keys), index_dtype(len(keys)))
    _counting_sort(keys, indptr, order)
    return indptr[:-1], order


@kernel
def _count(ids: np.ndarray, counts: np.ndarray) -> None:
    for e in range(len(ids)):
        prefetch(counts, 8 * ids[min(e + 32, len(ids) - 1)])
        counts[ids[e]] += 1


def count_ids(ids: np.ndarray, limit: int) -> np.ndarray:
    """np.bincount, without its int64 copy of the ids."""
    _count(ids, counts := np.zeros(limit, np.int64))
    return counts


def row_of_entries(indptr: np.ndarray, dtype: np.dtype | type = np.int64) -> np.ndarray:
    """[0, 2, 2, 3] -> [0, 0, 2]"""
    return np.repeat(np.arange(len(indptr) - 1, dtype=dtype), np.diff(indptr))


@kernel
def _merge(indptr: np.ndarray, indices: np.ndarray, values: np.ndarray, slot: np.ndarray) -> None:
    count = first = 0
    for i in range(len(indptr) - 1):
        begin = count
        for e in range(first, indptr[i + 1]):
            prefetch(slot, indices[min(e + 32, len(indices) - 1)] * slot.itemsize)
            j = indices[e]
            if begin <= slot[j] < count and indices[slot[j]] == j:
                if len(values):
                    values[slot[j]] = max(values[slot[j]], values[e])
            else:
                slot[j], indices[count] = count, j
                if len(values):
                    values[count] = values[e]
                count += 1
        first, indptr[i + 1] = indptr[i + 1], count


def merge_duplicates(indptr: np.ndarray, indices: np.ndarray, values: np.ndarray, limit: int) -> int:
    """In place, keep each row's first entry for an id, with the largest value. Returns the entries left."""
    _merge(indptr, indices, values, np.empty(limit, index_dtype(len(indices))))  # any content is safe
    return int(indptr[-1])


@kernel
def _keep_known(indptr: np.ndarray, indices: np.ndarray, values: np.ndarray, names: np.ndarray) -> None:
    count = first = 0
    for i in range(len(indptr) - 1):
        for e in range(first, indptr[i + 1]):
            prefetch(names, indices[min(e + 32, len(indices) - 1)] * names.itemsize)
            indices[count] = name = names[indices[e]]
            if len(values):
                values[count] = values[e]
            if name >= 0:
                count += 1
        first, indptr[i + 1] = indptr[i + 1], count


def keep_known(
    indptr: np.ndarray, indices: np.ndarray, values: np.ndarray | None, names: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    """In place, replace each id by `names[id]`, and drop the entries where that is -1."""
    _keep_known(indptr, indices, NO_VALUES if values is None else values, names)
    return indptr, indices[: indptr[-1]], None if values is None else values[: indptr[-1]]


@kernel
def _append(
    start: int, stop: int, matrix: Csr, scale: np.ndarray, last: tuple[np.ndarray, np.ndarray], out: Csr
) -> None:
    (indptr, indices, values), (last_indices, last_values), (_, out_indices, out_values) = matrix, last, out
    for i in range(start, stop):
        for e in range(indptr[i], indptr[i + 1]):
            out_indices[e + i] = indices[e]
            out_values[e + i] = scale[i] * values[e] if len(values) else scale[i]
        out_indices[indptr[i + 1] + i] = last_indices[i]
        out_values[indptr[i + 1] + i] = last_values[i]


@or_on_device
def append_to_rows(
    indptr: np.ndarray,
    indices: np.ndarray,
    values: np.ndarray,
    scale: np.ndarray,
    last_indices: np.ndarray,
    last_values: np.ndarray,
) -> Csr:
    """Multiply each row by its `scale`, then add one entry to its end."""
    rows, entries = len(scale), len(indices) + len(scale)
    out = indptr + np.arange(rows + 1), np.empty(entries, indices.dtype), np.empty(entries, np.float32)
    last = last_indices.astype(indices.dtype), last_values.astype(np.float32)
    run_parallel(_append, rows, (indptr, indices, values), scale.astype(np.float32), last, out, work=entries)
    return out


@kernel
def _row_sums(start: int, stop: int, matrix: Csr, skip_diagonal: bool, sums: np.ndarray, diagonal: np.ndarray) -> None:
    indptr, indices, values = matrix
    for i in range(start, stop):
        total = np.float64(0)
        for e in range(indptr[i], indptr[i + 1]):
            value = values[e] if len(values) else np.float32(1)
            if skip_diagonal and indices[e] == i:
                diagonal[i] = value
            else:
                total += value
        sums[i] = total


def row_sums(
    indptr: np.ndarray, indices: np.ndarray, values: np.ndarray, fill: float | None
) -> tuple[np.ndarray, np.ndarray]:
    """Row sums and diagonal of a square matrix, each row's diagonal entries replaced by their last or `fill`.

    With `fill=None` the matrix is summed as it is, and the diagonal returned is zero.
    """
    rows = len(indptr) - 1
    sums, diagonal = np.empty(rows, np.float32), np.full(rows, fill or 0, np.float32)
    run_parallel(_row_sums, rows, (indptr, indices, values), fill is not None, sums, diagonal, work=len(indices))
    return sums + diagonal, diagonal


@kernel
def _scaled_rows(
    start: int,
    stop: int,
    matrix: Csr,
    rows: np.ndarray,
    left: np.ndarray,
    right: np.ndarray,
    diagonal: np.ndarray,
    out: Csr,
) -> None:
    (indptr, indices, values), (offsets, out_indices, out_values) = matrix, out
    for k in range(start, stop):
        coming = indptr[rows[min(k + 4, stop - 1)]]
        for line in range(3):
            prefetch(indices, coming * indices.itemsize + 64 * line)
        i, slot = rows[k], offsets[k]
        for e in range(indptr[i], indptr[i + 1]):
            j, value = indices[e], left[i] * values[e] if len(values) else left[i]
            value = value * right[j] if len(right) else value
            out_indices[slot], out_values[slot] = j, np.float32(0) if len(diagonal) and j == i else value
            slot += 1
        if len(diagonal):
            out_indices[slot], out_values[slot] = i, diagonal[i]


def scaled_rows(matrix: Csr, rows: np.ndarray, left: np.ndarray, right: np.ndarray, diagonal: np.ndarray) -> Csr:
    """Those `rows` of diag(left) A diag(right), with `diagonal` in place of its own. The last two may be empty."""
    indptr, indices, _ = matrix
    offsets = offsets_of(indptr[rows + 1] - indptr[rows] + (1 if len(diagonal) else 0))
    out = offsets, np.empty(offsets[-1], indices.dtype), np.empty(offsets[-1], np.float32)
    run_parallel(_scaled_rows, len(rows), matrix, rows, left, right, diagonal, out, work=4 * offsets[-1])
    return out
