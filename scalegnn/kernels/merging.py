"""Merging the rows of a square CSR matrix: choosing pairs, and adding up their entries."""

import numpy as np

from scalegnn.kernels.csr import NO_VALUES, Csr
from scalegnn.kernels.jit import kernel, prefetch
from scalegnn.kernels.sample import offsets_of, take
from scalegnn.kernels.threads import run_parallel


@kernel
def _contract(
    start: int, stop: int, matrix: Csr, mapping: np.ndarray, limit: int, groups: tuple[np.ndarray, ...], out: Csr
) -> None:
    indptr, indices, values = matrix
    (starts, members, counts), (room, out_indices, out_values) = groups, out
    slot = np.full(limit, -1, np.int32)
    sums = np.empty(min(limit, room[stop] - room[start]), np.float64)
    for group in range(start, stop):
        count, first = 0, room[group]
        for k in range(starts[group], starts[group + 1]):
            i, coming = members[k], indptr[members[min(k + 2, len(members) - 1)]]
            for line in range(3):
                prefetch(indices, coming * indices.itemsize + 64 * line)
            for e in range(indptr[i], indptr[i + 1]):
                prefetch(mapping, indices[min(e + 16, len(indices) - 1)] * mapping.itemsize)
                j = mapping[indices[e]]
                if j >= 0:
                    if slot[j] < 0:
                        slot[j], sums[count], out_indices[first + count] = count, 0.0, j
                        count += 1
                    sums[slot[j]] += values[e] if len(values) else np.float32(1)
        for k in range(count):
            slot[out_indices[first + k]], out_values[first + k] = -1, sums[k]
        counts[group] = count


def contract(
    indptr: np.ndarray,
    indices: np.ndarray,
    values: np.ndarray | None,
    mapping: np.ndarray,
    limit: int,
    starts: np.ndarray,
    members: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Add up the rows `members[starts[g]:starts[g + 1]]` of each group g, with each id j as `mapping[j]`.

    Those are below `limit`, or -1 to drop an entry. Returns each group's length, and the ids and values of all.
    """
    room = offsets_of(indptr[members + 1] - indptr[members])[starts]
    counts = np.empty(len(starts) - 1, np.int64)
    out = room, np.empty(room[-1], mapping.dtype), np.empty(room[-1], np.float32)
    matrix = indptr, indices, NO_VALUES if values is None else values
    run_parallel(_contract, len(counts), matrix, mapping, limit, (starts, members, counts), out, work=room[-1] // 8)
    filled = np.arange(counts.sum()) + np.repeat(room[:-1] - offsets_of(counts)[:-1], counts)
    return counts, take(out[1], filled), take(out[2], filled)


@kernel
def pair_up(matrix: Csr, gains: np.ndarray, order: np.ndarray, most: int) -> tuple[np.ndarray, np.ndarray, int]:
    """In `order`, pair each row i with the free row j of the largest value * (gains[i] + gains[j]), `most` times.

    Returns each row's partner, or itself; the id of its heaviest entry if it looked for one, or -1; and the pairs.
    """
    indptr, indices, values = matrix
    partner, favourite = np.arange(len(gains)), np.full(len(gains), -1)
    pairs, free = 0, gains.copy()  # 0 once a row has a partner
    for place in range(len(order)):
        i, coming = order[place], indptr[order[min(place + 4, len(order) - 1)]]
        prefetch(indices, coming * indices.itemsize)
        prefetch(values, coming * values.itemsize)
        if free[i] == 0 or pairs == most:
            continue
        best, score, heaviest = -1, np.float32(-np.inf), np.float32(-np.inf)
        for e in range(indptr[i], indptr[i + 1]):
            j, value = indices[e], values[e] if len(values) else np.float32(1)
            if j != i and value > heaviest:
                favourite[i], heaviest = j, value
            if j != i and free[j] > 0 and value * (free[i] + free[j]) > score:
                best, score = j, value * (free[i] + free[j])
        if best >= 0:
            partner[i], partner[best], free[i], free[best], pairs = best, i, 0, 0, pairs + 1
    return partner, favourite, pairs


@kernel
def keep_heaviest(
    counts: np.ndarray, indices: np.ndarray, values: np.ndarray, first: int, share: float, most: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """In place, keep each row's diagonal, and its `most` heaviest other entries or as many as make up `share` of it.

    The rows have the lengths `counts`, and are numbered from `first`.
    """
    read = filled = 0
    for row in range(len(counts)):
        ids, weights = indices[read : read + counts[row]].copy(), values[read : read + counts[row]].copy()
        read, start, sizes = read + counts[row], filled, np.abs(weights)
        wanted = share * sizes.sum()
        for k in range(len(ids)):
            if ids[k] == first + row:
                indices[filled], values[filled], wanted, sizes[k] = ids[k], weights[k], wanted - sizes[k], -1
                filled += 1
        for _ in range(min(most, len(ids) - (filled - start))):
            if wanted <= 0:
                break
            k = sizes.argmax()
            indices[filled], values[filled], wanted, sizes[k] = ids[k], weights[k], wanted - sizes[k], -1
            filled += 1
        counts[row] = filled - start
    return counts, indices[:filled], values[:filled]
