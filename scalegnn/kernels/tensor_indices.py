"""The index kernels for tensors on any device. Each gives exactly what its Numba namesake does.

Sampling and relabelling wait for the stream that they run on, since their sizes depend on the data.
"""

import torch
from torch import Tensor

from scalegnn.kernels import triton_examples
from scalegnn.kernels.index_ops import lengths, rows_of
from scalegnn.kernels.triton_support import triton_kernel

# Triton holds a row's choices in registers.
_MOST_TRITON_FANOUT = 64
_WORD = 2**32 - 1


def take(array: Tensor, positions: Tensor) -> Tensor:
    return array.index_select(0, positions)


def offsets_of(counts: Tensor) -> Tensor:
    return torch.nn.functional.pad(counts.cumsum(0), (1, 0))


def _draw(key: Tensor | int, counter: Tensor) -> Tensor:
    """`random.draw` in int64, which wraps as uint64 does but shifts its sign in."""
    z = (counter + 1) * (0x9E3779B97F4A7C15 - 2**64) + key
    z = (z ^ (z >> 30) & (2**34 - 1)) * (0xBF58476D1CE4E5B9 - 2**64)
    z = (z ^ (z >> 27) & (2**37 - 1)) * (0x94D049BB133111EB - 2**64)
    return z ^ (z >> 31) & (2**33 - 1)


def _uniform(keys: Tensor, counter: int) -> Tensor:
    return (_draw(keys, torch.full_like(keys, counter)) >> 11 & (2**53 - 1)).double() * 2.0**-53


def _draw32(key: Tensor, counter: Tensor) -> Tensor:
    z = (key + counter * 0x9E3779B9) & _WORD
    z = (z ^ z >> 16) * 0x85EBCA6B & _WORD
    return (z ^ z >> 13) * 0xC2B2AE35 & _WORD


def _extents(indptr: Tensor, rows: Tensor, fanout: int, excluded: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """In a matrix that lacks the `excluded` entries."""
    firsts, ends = take(indptr, rows), take(indptr, rows + 1)
    if excluded is not None:
        firsts, ends = (places - torch.searchsorted(excluded, places) for places in (firsts, ends))
    degrees = ends - firsts
    return firsts, degrees, offsets_of(degrees if fanout < 0 else degrees.clamp(max=fanout))


def _leading(firsts: Tensor, offsets: Tensor, total: int) -> Tensor:
    """The positions of each row's first entries, as many as `offsets` has room for."""
    shift = (firsts - offsets[:-1]).repeat_interleave(lengths(offsets), output_size=total)
    return torch.arange(total, device=firsts.device) + shift


def _choose(degrees: Tensor, keys: Tensor, fanout: int) -> Tensor:
    """[rows, fanout] places in rows that are longer than that, by the two methods of `sample._choose`."""
    out = degrees.new_zeros(len(degrees), fanout + 1)
    for k in range(fanout):
        top = degrees - fanout + k
        pick = (_uniform(keys, k) * (top + 1)).long()
        out[:, k] = torch.where((out[:, :k] == pick[:, None]).any(1), top, pick)
    if len(short := (fanout * fanout > 16 * degrees).nonzero()[:, 0]):
        degrees, keys, count = degrees[short], keys[short], torch.zeros_like(short)
        for place in range(int(degrees.max())):
            out[short, count] = torch.full_like(short, place)  # it stays only if `count` moves on
            taken = (count < fanout) & (_uniform(keys, place) * (degrees - place) < fanout - count)
            count = torch.where(taken, count + 1, count)
    return out[:, :fanout]


@triton_kernel("scalegnn.kernels.triton_sample:sample", triton_examples.sample)
def _sample(
    firsts: Tensor, degrees: Tensor, names: Tensor, offsets: Tensor, fanout: int, key: int, total: int
) -> Tensor:
    positions = _leading(firsts, offsets, total)
    if fanout > 0 and len(long := (degrees > fanout).nonzero()[:, 0]):
        slots = offsets[long, None] + torch.arange(fanout, device=firsts.device)
        positions[slots] = firsts[long, None] + _choose(degrees[long], _draw(key, names[long].long()), fanout)
    return positions


def sample_rows(
    indptr: Tensor, rows: Tensor, fanout: int, key: int, names: Tensor | None = None, *, excluded: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    rows = rows.long()
    names = rows if names is None else names
    firsts, degrees, offsets = _extents(indptr, rows, fanout, excluded)
    total = int(offsets[-1])
    sample = _sample if total and 0 < fanout <= _MOST_TRITON_FANOUT else _sample.twin
    positions = sample(firsts, degrees, names, offsets, fanout, key, total)
    if excluded is not None:  # each position moves past the entries that were left out before it
        closed = excluded - torch.arange(len(excluded), device=excluded.device)
        positions = positions + torch.searchsorted(closed, positions, right=True)
    return offsets, positions, degrees


def sample_by_id(
    indptr: Tensor,
    indices: Tensor,
    repeats: Tensor,
    rows: Tensor,
    fanout: int,
    key: int,
    *,
    excluded: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    everything, positions, degrees = sample_rows(indptr, rows, -1, key, excluded=excluded)
    if fanout < 0:
        return everything, positions, degrees
    priorities = _draw32(_draw(key, positions.new_zeros(1)) & _WORD, take(indices, positions).long())
    repeated = take(repeats, positions >> 3) >> (positions & 7) & 1
    priorities = torch.where(repeated > 0, _draw(key, positions + 1) & _WORD, priorities)
    row = rows_of(everything, len(positions))
    order = (row << 32 | priorities.masked_fill(take(degrees <= fanout, row), 0)).argsort(stable=True)
    offsets = offsets_of(degrees.clamp(max=fanout))
    return offsets, take(positions, take(order, _leading(everything[:-1], offsets, int(offsets[-1])))), degrees


def relabel(known: Tensor, ids: Tensor, limit: int) -> tuple[Tensor, Tensor]:
    if ids.is_mps:  # it cannot scatter the least of int64 values, and the host must wait for the result in any case
        distinct, numbers = relabel(known.cpu(), ids.cpu(), limit)
        return distinct.to(ids.device), numbers.to(ids.device)
    every = torch.cat([known.long(), ids.long()])
    places = torch.arange(len(every), device=ids.device)
    first = take(every.new_empty(limit).scatter_reduce_(0, every, places, "amin", include_self=False), every)
    new = (first == places) | (places < len(known))
    return every[new].to(ids.dtype), take(new.cumsum(0) - 1, first[len(known) :]).to(ids.dtype)


def induce(indptr: Tensor, indices: Tensor, nodes: Tensor, groups: None = None) -> tuple[Tensor, Tensor, Tensor]:
    offsets, positions, _ = sample_rows(indptr, nodes, -1, 0)
    number_of = indices.new_full((len(indptr) - 1,), -1, dtype=torch.int32)
    number_of[nodes] = torch.arange(len(nodes), dtype=torch.int32, device=nodes.device)
    numbers = take(number_of, take(indices, positions))
    kept = (inside := numbers >= 0).nonzero()[:, 0]
    return take(offsets_of(inside), offsets), take(numbers, kept), take(positions, kept)


def append_to_rows(
    indptr: Tensor, indices: Tensor, values: Tensor, scale: Tensor, last_indices: Tensor, last_values: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    rows = rows_of(indptr, len(indices))
    indptr = indptr + torch.arange(len(indptr), device=indptr.device)
    slots = torch.cat([torch.arange(len(indices), device=indptr.device) + rows, indptr[1:] - 1])
    values = take(scale, rows) * values if len(values) else take(scale, rows)
    indices, values = torch.cat([indices, last_indices.to(indices.dtype)]), torch.cat([values, last_values]).float()
    indices, values = (torch.empty_like(part).index_put_((slots,), part) for part in (indices, values))
    return indptr, indices, values


def repeat_for_heads(indptr: Tensor, indices: Tensor, heads: int, limit: int) -> tuple[Tensor, Tensor]:
    offsets, total = offsets_of(lengths(indptr).repeat_interleave(heads)), len(indices) * heads
    columns = take(indices, _leading(indptr[:-1].repeat_interleave(heads), offsets, total)).long()
    columns = columns * heads + rows_of(offsets, total) % heads
    return offsets, columns.int() if limit * heads < 2**31 else columns
