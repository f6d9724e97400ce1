"""The index kernels for tensors on any device. Each gives exactly what its Numba namesake does.

Sampling and relabelling wait for the stream that they run on, since their sizes depend on the data. Sampling does
not if it is `padded`: it is then told how many of its rows are real, and for how many entries there is room.
"""

import torch
from torch import Tensor

from scalegnn.kernels import triton_examples
from scalegnn.kernels.index_ops import lengths, rows_of
from scalegnn.kernels.triton_support import triton_kernel

# Triton holds a row's choices in registers.
MOST_TRITON_FANOUT = 64
_WORD = 2**32 - 1


def take(array: Tensor, positions: Tensor) -> Tensor:
    return array.index_select(0, positions)


def offsets_of(counts: Tensor) -> Tensor:
    return torch.nn.functional.pad(counts.cumsum(0), (1, 0))


def draw(key: Tensor | int, counter: Tensor) -> Tensor:
    """`random.draw` in int64, which wraps as uint64 does but shifts its sign in."""
    z = (counter + 1) * (0x9E3779B97F4A7C15 - 2**64) + key
    z = (z ^ (z >> 30) & (2**34 - 1)) * (0xBF58476D1CE4E5B9 - 2**64)
    z = (z ^ (z >> 27) & (2**37 - 1)) * (0x94D049BB133111EB - 2**64)
    return z ^ (z >> 31) & (2**33 - 1)


def _uniform(keys: Tensor, counter: int) -> Tensor:
    return (draw(keys, torch.full_like(keys, counter)) >> 11 & (2**53 - 1)).double() * 2.0**-53


def draw32(key: Tensor, counter: Tensor) -> Tensor:
    z = (key + counter * 0x9E3779B9) & _WORD
    z = (z ^ z >> 16) * 0x85EBCA6B & _WORD
    return (z ^ z >> 13) * 0xC2B2AE35 & _WORD


@triton_kernel("scalegnn.kernels.triton_sample:extents", triton_examples.extents)
def _extents(
    indptr: Tensor, rows: Tensor, fanout: int, excluded: Tensor | None, real_rows: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """As `sample.row_extents`, in a matrix that lacks the `excluded` entries. Rows beyond the real ones are empty."""
    rows = rows.long()
    firsts, ends = take(indptr, rows), take(indptr, rows + 1)
    if excluded is not None:
        firsts, ends = (places - torch.searchsorted(excluded, places) for places in (firsts, ends))
    degrees = ends - firsts
    if real_rows is not None:
        degrees = degrees.masked_fill(torch.arange(len(rows), device=rows.device) >= real_rows, 0)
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


def _resized(positions: Tensor, total: int) -> Tensor:
    """Triton leaves the room that is to spare as it found it, so nothing may rely on what it holds."""
    return (
        positions
        if len(positions) == total
        else torch.nn.functional.pad(positions, (0, total - len(positions)), value=-1)
    )


@triton_kernel("scalegnn.kernels.triton_sample:sample", triton_examples.sample)
def _sample(
    firsts: Tensor, degrees: Tensor, names: Tensor, offsets: Tensor, fanout: int, key: int | Tensor, total: int
) -> Tensor:
    if fanout <= 0:
        return _leading(firsts, offsets, total)
    positions = _leading(firsts, offsets, int(offsets[-1]))
    if len(long := (degrees > fanout).nonzero()[:, 0]):
        slots = offsets[long, None] + torch.arange(fanout, device=firsts.device)
        positions[slots] = firsts[long, None] + _choose(degrees[long], draw(key, names[long].long()), fanout)
    return _resized(positions, total)


def _gaps(excluded: Tensor | None) -> Tensor | None:
    """Where each excluded entry would be in the matrix without them."""
    return None if excluded is None else excluded - torch.arange(len(excluded), device=excluded.device)


def _past_gaps(positions: Tensor, gaps: Tensor | None) -> Tensor:
    """Each position moves past the entries that were left out before it."""
    return positions if gaps is None else positions + torch.searchsorted(gaps, positions, right=True)


def sample_rows(
    indptr: Tensor,
    rows: Tensor,
    fanout: int,
    key: int | Tensor,
    names: Tensor | None = None,
    *,
    excluded: Tensor | None = None,
    padded: tuple[Tensor, int] | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    firsts, degrees, offsets = _extents(indptr, rows, fanout, excluded, padded[0] if padded else None)
    total = padded[1] if padded else int(offsets[-1])
    sample = _sample if total and 0 < fanout <= MOST_TRITON_FANOUT else _sample.twin
    positions = sample(firsts, degrees, rows if names is None else names, offsets, fanout, key, total)
    return offsets, _past_gaps(positions, _gaps(excluded)), degrees


@triton_kernel("scalegnn.kernels.triton_labor:lowest", triton_examples.lowest)
def _lowest(
    firsts: Tensor,
    degrees: Tensor,
    offsets: Tensor,
    indices: Tensor,
    repeats: Tensor,
    gaps: Tensor | None,
    fanout: int,
    key: int | Tensor,
    total: int,
) -> Tensor:
    everything = offsets_of(degrees)
    candidates = _leading(firsts, everything, int(everything[-1]))
    positions = _past_gaps(candidates, gaps)
    priorities = draw32(draw(key, positions.new_zeros(1)) & _WORD, take(indices, positions).long())
    repeated = take(repeats, positions >> 3) >> (positions & 7) & 1
    priorities = torch.where(repeated > 0, draw(key, positions + 1) & _WORD, priorities)
    row = rows_of(everything, len(positions))
    order = (row << 32 | priorities.masked_fill(take(degrees <= fanout, row), 0)).argsort(stable=True)
    return _resized(take(candidates, take(order, _leading(everything[:-1], offsets, int(offsets[-1])))), total)


def sample_by_id(
    indptr: Tensor,
    indices: Tensor,
    repeats: Tensor,
    rows: Tensor,
    fanout: int,
    key: int | Tensor,
    *,
    excluded: Tensor | None = None,
    padded: tuple[Tensor, int] | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    if fanout < 0:
        return sample_rows(indptr, rows, -1, key, excluded=excluded)
    firsts, degrees, offsets = _extents(indptr, rows, fanout, excluded, padded[0] if padded else None)
    total, gaps = padded[1] if padded else int(offsets[-1]), _gaps(excluded)
    lowest = _lowest if total and fanout <= MOST_TRITON_FANOUT else _lowest.twin
    positions = lowest(firsts, degrees, offsets, indices, repeats, gaps, fanout, key, total)
    return offsets, _past_gaps(positions, gaps), degrees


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


@triton_kernel("scalegnn.kernels.triton_matrices:with_own_rows", triton_examples.with_own_rows)
def with_own_rows(
    indptr: Tensor,
    indices: Tensor,
    own_rows: Tensor,
    index_type: torch.dtype,
    mean: bool,
    paired: bool,
    beside: bool,
    drops_loops: bool,
) -> tuple[Tensor, ...]:
    """The matrix that takes the sum or the `mean` of each row's entries, and adds the row's own column.

    `paired` and `beside` are as in `sparse/operators.py`. With `drops_loops`, an own column that was there gets a 0.
    """
    ones = torch.ones(len(own_rows), device=indptr.device)
    scale = 1 / lengths(indptr).clamp(min=1) if mean else ones
    values = (indices != take(own_rows, rows_of(indptr, len(indices)))).float() if drops_loops else ones[:0]
    indices = indices.to(index_type)
    if paired:
        indices, own_rows = 2 * indices, 2 * own_rows.long() + 1
    indptr, indices, values = append_to_rows(indptr, indices, values, scale, own_rows, ones)
    if beside:
        indptr = torch.stack([indptr - 1, indptr], dim=1).flatten()[1:]
    return indptr, indices, values


@triton_kernel("scalegnn.kernels.triton_matrices:for_heads", triton_examples.for_heads)
def _for_heads(indptr: Tensor, indices: Tensor, heads: int, index_type: torch.dtype) -> tuple[Tensor, Tensor]:
    offsets, total = offsets_of(lengths(indptr).repeat_interleave(heads)), len(indices) * heads
    columns = take(indices, _leading(indptr[:-1].repeat_interleave(heads), offsets, total)).long()
    return offsets, (columns * heads + rows_of(offsets, total) % heads).to(index_type)


def repeat_for_heads(indptr: Tensor, indices: Tensor, heads: int, limit: int) -> tuple[Tensor, Tensor]:
    return _for_heads(indptr, indices, heads, torch.int32 if limit * heads < 2**31 else torch.int64)
