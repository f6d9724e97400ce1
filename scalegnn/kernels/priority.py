"""Choosing the entries of a row that have the lowest random priorities: LABOR, and weighted sampling."""

import numpy as np

from scalegnn.kernels.index_ops import or_on_device
from scalegnn.kernels.jit import inline, kernel, prefetch
from scalegnn.kernels.ledger import record
from scalegnn.kernels.random import draw, draw32, uniform
from scalegnn.kernels.sample import Extents, Gaps, own_gaps, past_gaps, reopen_gaps, row_extents
from scalegnn.kernels.threads import run_parallel

# Ranking by counting is quadratic.
_MOST_RANKED = 128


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
def _rank_lowest(priorities: np.ndarray, degree: int, few: np.ndarray, first: int, out: np.ndarray) -> bool:
    """`_keep_lowest` for uniform uint32 priorities, with no branch to mispredict. False if it did not apply.

    A threshold that most likely passes enough leaves a few, and each of those is ranked by counting.
    """
    wanted, count = len(out), 0
    threshold = np.uint32(min(1.0, (1.5 * wanted + 6) / degree) * (2**32 - 1))
    for place in range(degree):
        few[count] = np.int64(priorities[place]) << 31 | place
        if priorities[place] <= threshold:
            count += 1
    if not wanted <= count <= _MOST_RANKED or degree >> 31:
        return False
    for one in range(count):
        rank = 0
        for other in range(count):
            rank += 1 if few[other] < few[one] else 0
        few[count + min(rank, wanted)] = few[one]
    for k in range(wanted):
        out[k] = first + (few[count + k] & (2**31 - 1))
    return True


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
    priorities, kept, stream = np.empty(longest, np.uint32), np.empty(longest, np.uint32), np.uint32(draw(key, 0))
    few = np.empty(2 * longest + 1, np.int64)
    for i in range(start, stop):
        coming = firsts[min(i + 4, stop - 1)]
        prefetch(repeats, coming >> 3)
        for line in range(4):
            prefetch(indices, coming * indices.itemsize + 64 * line)
        first, degree, out = firsts[i], degrees[i], positions[offsets[i] : offsets[i + 1]]
        if len(out) == degree:
            for k in range(degree):
                out[k] = first + k
            continue
        own = own_gaps(gaps, i)
        end = first + degree + len(own)
        row = indices[first:end]
        for k in range(len(row)):
            priorities[k] = draw32(stream, row[k])
        # A repeated edge draws by itself, or its copies would be taken or left together, and too rarely.
        for byte in range(first >> 3, (end >> 3) + 1):
            if repeats[byte]:
                for e in range(max(first, byte * 8), min(end, byte * 8 + 8)):
                    if repeats[byte] >> (e & 7) & 1:
                        priorities[e - first] = np.uint32(draw(key, e + 1))
        _close_gaps(priorities, degree, first, own)
        if not _rank_lowest(priorities, degree, few, first, out):
            _keep_lowest(priorities, degree, kept, first, out)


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
