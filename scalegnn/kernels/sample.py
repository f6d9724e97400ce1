"""Choosing entries from rows of a CSR matrix, and renumbering the ids that they hold."""

import numpy as np

from scalegnn.kernels.index_ops import or_on_device
from scalegnn.kernels.jit import inline, kernel, prefetch
from scalegnn.kernels.ledger import record
from scalegnn.kernels.random import draw, uniform
from scalegnn.kernels.threads import run_parallel

_LOOKAHEAD = 128
# Of some rows: where each starts, its length, and the offsets of the room that each has in a result.
Extents = tuple[np.ndarray, np.ndarray, np.ndarray]
# The sorted positions of the entries that are left out, and where each row's run of them starts and stops.
Gaps = tuple[np.ndarray, np.ndarray, np.ndarray]
_NO_POSITIONS = np.empty(0, np.int64)


@inline
def _choose(first: int, degree: int, key: int, out: np.ndarray) -> None:
    """Fill `out` with distinct positions from first .. first + degree, every subset equally likely."""
    wanted = len(out)
    if wanted == degree:
        for k in range(wanted):
            out[k] = first + k
    elif wanted * wanted <= 16 * degree:  # Floyd's algorithm: `wanted` draws, quadratic but cheap checks
        for k in range(wanted):
            top = degree - wanted + k
            pick = first + np.int64(uniform(key, k) * (top + 1))
            taken = False
            for earlier in range(k):
                taken |= out[earlier] == pick
            out[k] = first + top if taken else pick
    else:  # selection sampling: one pass over the row
        k = 0
        for position in range(degree):
            if k < wanted and uniform(key, position) * (degree - position) < wanted - k:
                out[k] = first + position
                k += 1


@kernel
def _sample(start: int, stop: int, extents: Extents, rows: np.ndarray, key: int, positions: np.ndarray) -> None:
    firsts, degrees, offsets = extents
    for i in range(start, stop):
        _choose(firsts[i], degrees[i], draw(key, rows[i]), positions[offsets[i] : offsets[i + 1]])


@kernel
def _take(start: int, stop: int, array: np.ndarray, positions: np.ndarray, out: np.ndarray) -> None:
    for e in range(start, stop):
        prefetch(array, positions[min(e + _LOOKAHEAD, stop - 1)] * array.itemsize)
        out[e] = array[positions[e]]


@or_on_device
def take(array: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """`array[positions]`, on all threads."""
    out = np.empty(len(positions), array.dtype)
    run_parallel(_take, len(out), array, positions, out, work=8 * len(out))
    return out


@or_on_device
def offsets_of(counts: np.ndarray) -> np.ndarray:
    """[2, 0, 3] -> [0, 2, 2, 5]"""
    offsets = np.zeros(len(counts) + 1, np.int64)
    np.cumsum(counts, out=offsets[1:])
    return offsets


@kernel
def _extents(
    start: int, stop: int, indptr: np.ndarray, rows: np.ndarray, firsts: np.ndarray, degrees: np.ndarray
) -> None:
    for i in range(start, stop):
        prefetch(indptr, rows[min(i + _LOOKAHEAD, stop - 1)] * indptr.itemsize)
        firsts[i], degrees[i] = indptr[rows[i]], indptr[rows[i] + 1] - indptr[rows[i]]


@kernel
def _find_gaps(start: int, stop: int, firsts: np.ndarray, degrees: np.ndarray, gaps: Gaps) -> None:
    excluded, lows, highs = gaps
    for i in range(start, stop):
        low, count = 0, len(excluded)
        while count > 1:  # a binary search without a branch to mispredict
            half = count >> 1
            low += half if excluded[low + half - 1] < firsts[i] else 0
            count -= half
        high = low = low + (1 if excluded[low] < firsts[i] else 0)
        while high < len(excluded) and excluded[high] < firsts[i] + degrees[i]:
            high += 1
        lows[i], highs[i], degrees[i] = low, high, degrees[i] - (high - low)


@inline
def own_gaps(gaps: Gaps, row: int) -> np.ndarray:
    excluded, lows, highs = gaps
    return excluded[lows[row] : highs[row]] if len(excluded) else excluded[:0]


@inline
def past_gaps(position: int, own: np.ndarray) -> int:
    """From a position in a row whose gaps were closed, to that entry's true one. With gaps at 4 and 5, 4 becomes 6."""
    low, high = 0, len(own)
    while low < high:
        middle = (low + high) >> 1
        if own[middle] - middle <= position:
            low = middle + 1
        else:
            high = middle
    return position + low


@kernel
def _reopen(start: int, stop: int, offsets: np.ndarray, gaps: Gaps, positions: np.ndarray) -> None:
    _, lows, highs = gaps
    for i in range(start, stop):
        if lows[i] < highs[i]:
            own = own_gaps(gaps, i)
            for e in range(offsets[i], offsets[i + 1]):
                positions[e] = past_gaps(positions[e], own)


def reopen_gaps(offsets: np.ndarray, gaps: Gaps, positions: np.ndarray) -> None:
    """In place, `past_gaps` for each row's choices."""
    if len(gaps[0]):
        run_parallel(_reopen, len(offsets) - 1, offsets, gaps, positions, work=len(positions))


def row_extents(
    indptr: np.ndarray, rows: np.ndarray, fanout: int, excluded: np.ndarray | None = None
) -> tuple[Extents, Gaps]:
    """Each of `rows` gets room for up to `fanout` entries, or with -1 for all. Its length leaves out the `excluded`."""
    firsts, degrees = np.empty((2, len(rows)), np.int64)
    run_parallel(_extents, len(rows), indptr, rows.astype(np.int64, copy=False), firsts, degrees, work=8 * len(rows))
    gaps = _NO_POSITIONS, _NO_POSITIONS, _NO_POSITIONS
    if excluded is not None and len(excluded):
        gaps = excluded, np.empty_like(firsts), np.empty_like(firsts)
        run_parallel(_find_gaps, len(rows), firsts, degrees, gaps, work=8 * len(rows))
    return (firsts, degrees, offsets_of(degrees if fanout < 0 else np.minimum(degrees, fanout))), gaps


@or_on_device
def sample_rows(
    indptr: np.ndarray,
    rows: np.ndarray,
    fanout: int,
    key: int,
    names: np.ndarray | None = None,
    *,
    excluded: np.ndarray | None = None,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Choose up to `fanout` (-1: all) entries of each of `rows`, uniformly and without replacement.

    Returns the offsets of each row's choices, their positions in the matrix, and the rows' full lengths.
    A row's choice depends only on `key` and the row's number, or what `names` has in its place.
    `excluded` holds sorted, distinct int64 positions. The choices and lengths are those of a matrix without them.
    """
    rows = rows.astype(np.int64, copy=False)
    extents, gaps = row_extents(indptr, rows, fanout, excluded)
    _, degrees, offsets = extents
    positions = np.empty(offsets[-1], np.int64)
    record("sampled", len(positions) + len(rows))
    names = rows if names is None else names.astype(np.int64, copy=False)
    run_parallel(_sample, len(rows), extents, names, key, positions, work=4 * len(positions))
    reopen_gaps(offsets, gaps, positions)
    return offsets, positions, degrees


@inline
def _find(node: int, table: np.ndarray, distinct: np.ndarray) -> np.int64:
    mask = len(table) - 1
    slot = np.int64(draw(0, node) >> np.uint64(1)) & mask
    while table[slot] >= 0 and distinct[table[slot]] != node:
        slot = (slot + 1) & mask
    return slot


@kernel
def _relabel(ids: np.ndarray, table: np.ndarray, distinct: np.ndarray, count: int, out: np.ndarray) -> int:
    for number in range(count - 1, -1, -1):
        table[_find(distinct[number], table, distinct)] = number
    for e in range(len(ids)):
        coming = np.int64(draw(0, ids[min(e + 16, len(ids) - 1)]) >> np.uint64(1)) & (len(table) - 1)
        prefetch(table, coming * table.itemsize)
        slot = _find(ids[e], table, distinct)
        if table[slot] < 0:
            table[slot] = count
            distinct[count] = ids[e]
            count += 1
        out[e] = table[slot]
    return count


@or_on_device
def relabel(known: np.ndarray, ids: np.ndarray, limit: int) -> tuple[np.ndarray, np.ndarray]:
    """Number ids (all below `limit`) in order of appearance, after `known`, where an id's first place counts.

    known [7, 3], ids [3, 9, 7, 9] -> distinct [7, 3, 9], numbers [1, 2, 0, 2]
    """
    record("sampled", len(ids))
    most = len(known) + min(len(ids), limit)
    table = np.full(1 << (2 * most).bit_length(), -1, ids.dtype)
    distinct, numbers = np.empty(most, ids.dtype), np.empty_like(ids)
    distinct[: len(known)] = known
    return distinct[: _relabel(ids, table, distinct, len(known), numbers)], numbers


@kernel
def _mark(start: int, stop: int, indptr: np.ndarray, indices: np.ndarray, rows: np.ndarray, marks: np.ndarray) -> None:
    for i in range(start, stop):
        for e in range(indptr[rows[i]], indptr[rows[i] + 1]):
            marks[indices[e]] = True


def mark_entries(indptr: np.ndarray, indices: np.ndarray, rows: np.ndarray, marks: np.ndarray) -> None:
    """Set the mark of each id that `rows` hold."""
    run_parallel(_mark, len(rows), indptr, indices, rows.astype(np.int64), marks, work=32 * len(rows))


def reach(indptr: np.ndarray, indices: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """`rows` and all ids that they hold, sorted and distinct."""
    marks = np.zeros(len(indptr) - 1, np.bool_)
    marks[rows] = True
    mark_entries(indptr, indices, rows, marks)
    return np.flatnonzero(marks)
