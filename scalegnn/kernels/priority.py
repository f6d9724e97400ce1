"""Choosing the entries of a row that have the lowest random priorities: LABOR, and weighted sampling."""

import numpy as np

from scalegnn.kernels.index_ops import or_on_device
from scalegnn.kernels.jit import apart, inline, kernel, prefetch
from scalegnn.kernels.ledger import record
from scalegnn.kernels.random import draw, draw32, uniform
from scalegnn.kernels.sample import Extents, Gaps, own_gaps, past_gaps, reopen_gaps, row_extents
from scalegnn.kernels.simd import bit_count, bits_at_most, lowest_bit
from scalegnn.kernels.threads import run_parallel

# Ranking by counting is quadratic.
_MOST_RANKED = 128
_ROWS_AHEAD = 6


@inline
def _keep_lowest(priorities: np.ndarray, degree: int, kept: np.ndarray, first: int, out: np.ndarray) -> None:
    """Fill `out` with first + the places of the lowest priorities, and `kept` with those, in rising order."""
    count, wanted = 0, len(out)
    for place in range(degree):
        value = priorities[place]
        if count < wanted or value < kept[wanted - 1]:
            slot = min(count, wanted - 1)
            while slot > 0 and kept[slot - 1] > value:
                kept[slot], out[slot] = kept[slot - 1], out[slot - 1]
                slot -= 1
            kept[slot], out[slot] = value, first + place
            count += 1


@kernel
def _repeats(indptr: np.ndarray, indices: np.ndarray, seen_in: np.ndarray, bits: np.ndarray) -> None:
    for i in range(len(indptr) - 1):
        for e in range(indptr[i], indptr[i + 1]):
            prefetch(seen_in, indices[min(e + 32, len(indices) - 1)] * seen_in.itemsize)
            if seen_in[indices[e]] == i:
                bits[e >> 3] |= 1 << (e & 7)
            seen_in[indices[e]] = i


def repeated_entries(indptr: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """A bit for each entry of a square matrix, set if its row has an earlier entry with the same id."""
    bits = np.zeros(len(indices) // 8 + 1, np.uint8)
    _repeats(indptr, indices, np.full(len(indptr) - 1, -1, indices.dtype), bits)
    return bits


@inline
def _at_most(priorities: np.ndarray, start: int, count: int, limit: np.uint32) -> np.uint64:
    """A bit for each of the next 64 of `count` priorities, set if it is at most `limit`."""
    return bits_at_most(priorities, start, limit) & np.uint64(2**64 - 1) >> np.uint64(max(0, start + 64 - count))


@apart
def _rank_lowest(
    priorities: np.ndarray, degree: int, few: np.ndarray, first: int, out: np.ndarray, at: int, wanted: int
) -> bool:
    """`_keep_lowest` for uniform uint32 priorities, with few branches to mispredict. False if it did not apply.

    A threshold that most likely passes enough leaves a few, and each of those is ranked by counting. `few` has a row
    for their priorities, one for their places, and one for those places by rank.
    """
    threshold, count = np.uint32(min(1.0, (1.5 * wanted + 6) / degree) * (2**32 - 1)), 0
    for start in range(0, degree, 64):
        passed = _at_most(priorities, start, degree, threshold)
        while passed:
            place, slot = np.uint64(start + lowest_bit(passed)), np.uint64(min(count, _MOST_RANKED - 1))
            passed &= passed - np.uint64(1)
            few[0, slot], few[1, slot], count = priorities[place], place, count + 1
    if not wanted <= count <= _MOST_RANKED or degree >> 32:
        return False
    total = 0
    for one in range(count):
        rank = bit_count(_at_most(few, 0, count, few[0, one])) - 1
        if count > 64:
            rank += bit_count(_at_most(few, 64, count, few[0, one]))
        few[2, np.uint64(rank)], total = few[1, one], total + rank
    for k in range(wanted):
        out[np.uint64(at + k)] = first + few[2, k]
    return total == count * (count - 1) // 2  # or else two were equal


@apart
def _draw_priorities(indices: np.ndarray, repeats: np.ndarray, first: int, end: int, key: int, out: np.ndarray) -> None:
    """For the entries from `first` to `end`. Unsigned places spare Numba's check for negative ones."""
    stream = np.uint32(draw(key, 0))
    for k in range(min(-(-(end - first) // 64) * 64, len(indices) - first)):  # whole vectors are the faster
        out[k] = draw32(stream, indices[np.uint64(first + k)])
    # A repeated edge draws by itself, or its copies would be taken or left together, and too rarely.
    for byte in range(first >> 3, (end >> 3) + 1):
        if repeats[np.uint64(byte)]:
            for e in range(max(first, byte * 8), min(end, byte * 8 + 8)):
                if repeats[byte] >> (e & 7) & 1:
                    out[e - first] = np.uint32(draw(key, e + 1))


@inline
def _close_gaps(priorities: np.ndarray, degree: int, first: int, own: np.ndarray) -> None:
    """Move the priorities of the `degree` entries that are not left out to the front."""
    passed = 0
    for k in range(degree if len(own) else 0):
        while passed < len(own) and own[passed] == first + k + passed:
            passed += 1
        priorities[k] = priorities[k + passed]


@kernel
def _by_id(
    start: int,
    stop: int,
    extents: Extents,
    gaps: Gaps,
    indices: np.ndarray,
    repeats: np.ndarray,
    key: int,
    positions: np.ndarray,
) -> None:
    firsts, degrees, offsets = extents
    longest = degrees[start:stop].max() + len(gaps[0]) if stop > start else 0
    priorities, kept = np.empty(longest + 64, np.uint32), np.empty(longest, np.uint32)
    few, (excluded, lows, highs) = np.empty((3, _MOST_RANKED), np.uint32), gaps
    for i in range(start, stop):
        coming = min(i + _ROWS_AHEAD, stop - 1)
        prefetch(repeats, firsts[coming] >> 3)
        for offset in range(0, min(degrees[coming] * indices.itemsize + 63, 1024), 64):
            prefetch(indices, firsts[coming] * indices.itemsize + offset)
        first, degree, at, wanted = firsts[i], degrees[i], offsets[i], offsets[i + 1] - offsets[i]
        if wanted == degree:
            for k in range(degree):
                positions[at + k] = first + k
            continue
        left_out = highs[i] - lows[i] if len(excluded) else 0
        _draw_priorities(indices, repeats, first, first + degree + left_out, key, priorities)
        if left_out:
            _close_gaps(priorities, degree, first, own_gaps(gaps, i))
        if not _rank_lowest(priorities, degree, few, first, positions, at, wanted):
            _keep_lowest(priorities, degree, kept, first, positions[at : at + wanted])


@or_on_device
def sample_by_id(
    indptr: np.ndarray,
    indices: np.ndarray,
    repeats: np.ndarray,
    rows: np.ndarray,
    fanout: int,
    key: int,
    *,
    excluded: np.ndarray | None = None,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Like `sample_rows`, and as uniform in each row. But all rows give an id the same priority, so they agree."""
    extents, gaps = row_extents(indptr, rows, fanout, excluded)
    _, degrees, offsets = extents
    positions = np.empty(offsets[-1], np.int64)
    record("sampled", len(positions) + len(rows))
    record("scanned", int(degrees.sum()))
    run_parallel(_by_id, len(rows), extents, gaps, indices, repeats, key, positions, work=int(degrees.sum()))
    reopen_gaps(offsets, gaps, positions)
    return offsets, positions, degrees


@kernel
def _by_weight(
    start: int,
    stop: int,
    extents: Extents,
    gaps: Gaps,
    weights: np.ndarray,
    key: int,
    independent: bool,
    out: tuple[np.ndarray, ...],
) -> None:
    (firsts, degrees, offsets), (positions, probabilities) = extents, out
    longest = degrees[start:stop].max() + len(gaps[0]) if stop > start else 0
    priorities, kept, chosen = np.empty(longest), np.empty(longest), np.empty(longest, np.int64)
    for i in range(start, stop):
        first, degree, wanted = firsts[i], degrees[i], offsets[i + 1] - offsets[i]
        own = own_gaps(gaps, i)
        if wanted < degree:
            row_key = key + i if independent else key
            for k in range(degree + len(own)):
                weight = weights[first + k]
                priorities[k] = -np.log1p(-uniform(row_key, first + k)) / weight if weight > 0 else np.inf
            _close_gaps(priorities, degree, first, own)
            _keep_lowest(priorities, degree, kept, first, chosen[: wanted + 1])
        for k in range(wanted):
            position = past_gaps(chosen[k] if wanted < degree else first + k, own)
            positions[offsets[i] + k] = position
            certain = wanted == degree or kept[wanted] == np.inf
            probabilities[offsets[i] + k] = 1 if certain else -np.expm1(-weights[position] * kept[wanted])


def sample_by_weight(
    indptr: np.ndarray,
    weights: np.ndarray,
    rows: np.ndarray,
    fanout: int,
    key: int,
    *,
    independent: bool = False,
    excluded: np.ndarray | None = None,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Like `sample_rows`, each draw in proportion to weight (Efraimidis and Spirakis 2006); weight 0 comes last.

    Also returns each choice's probability given the other draws. Dividing by it makes a sum unbiased.
    """
    extents, gaps = row_extents(indptr, rows, fanout, excluded)
    _, degrees, offsets = extents
    positions, probabilities = out = np.empty(offsets[-1], np.int64), np.empty(offsets[-1], np.float32)
    record("sampled", int(degrees.sum()))
    run_parallel(_by_weight, len(rows), extents, gaps, weights, key, independent, out, work=8 * int(degrees.sum()))
    return offsets, positions, degrees, probabilities
