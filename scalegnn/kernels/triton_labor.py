"""LABOR's sampling in Triton, draw for draw that of `priority.sample_by_id`.

An entry's rank is its priority times 2**31, plus its place in its row. Each row keeps its lowest ranks in rising order.
Rows are cut into pieces of PIECE entries, so that a hub is shared among many programs:

1. `first_pieces_kernel` writes the lowest ranks of each row's first piece.
2. `other_pieces_kernel` offers a row the ranks of its other pieces. A rank passes along the row's slots, and each slot
   keeps the smaller of the two and passes on the larger. In whatever order that happens, the lowest ranks remain.
3. `positions_kernel` turns the ranks into positions.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from scalegnn.kernels.triton_numbers import count_up_to, draw, draw32

# All are assumed: they have not been tuned on a GPU. A piece must hold the largest fan-out.
_ROWS, _PIECE, _MOST_PROGRAMS = 8, 128, 2048


@triton.jit
def _ranks(
    indices: tl.tensor,
    repeats: tl.tensor,
    gaps: tl.tensor,
    num_gaps: tl.tensor,
    key: tl.tensor,
    first: tl.tensor,
    places: tl.tensor,
    live: tl.tensor,
) -> tl.tensor:
    positions = first[:, None] + places
    if gaps is not None:
        positions += count_up_to(gaps, num_gaps, positions)
    ids = tl.load(indices + positions, mask=live, other=0)
    is_repeat = (tl.load(repeats + (positions >> 3), mask=live, other=0).to(tl.int64) >> (positions & 7)) & 1
    by_id = draw32(draw(key, tl.zeros([1, 1], tl.int64)), ids)
    priorities = tl.where(is_repeat > 0, draw(key, positions + 1).to(tl.uint32), by_id)
    return (priorities.to(tl.int64) << 31) | places


@triton.jit(do_not_specialize=["count", "fanout", "key", "total", "num_gaps"])
def first_pieces_kernel(
    firsts: tl.tensor,
    degrees: tl.tensor,
    offsets: tl.tensor,
    indices: tl.tensor,
    repeats: tl.tensor,
    gaps: tl.tensor,
    out: tl.tensor,
    out_other_pieces: tl.tensor,
    count: tl.tensor,
    fanout: tl.tensor,
    key: tl.tensor,
    total: tl.tensor,
    num_gaps: tl.tensor,
    KEY_IN_MEMORY: tl.constexpr,
    ROWS: tl.constexpr,
    PIECE: tl.constexpr,
) -> None:
    if KEY_IN_MEMORY:
        key = tl.load(key)
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    first = tl.load(firsts + rows, mask=rows < count, other=0)
    degree = tl.load(degrees + rows, mask=rows < count, other=0)
    offset = tl.load(offsets + rows, mask=rows < count, other=0)
    places = tl.arange(0, PIECE).to(tl.int64)[None, :]
    live = places < degree[:, None]
    ranks = _ranks(indices, repeats, gaps, num_gaps, key, first, places, live)
    ranks = tl.where(degree[:, None] > fanout, ranks, places)  # a short row keeps its order
    ranks, slot = tl.where(live, ranks, 0x7FFFFFFFFFFFFFFF), 0
    while slot < fanout:
        lowest = tl.min(ranks, axis=1)
        tl.store(out + offset + slot, lowest, mask=(slot < degree) & (offset + slot < total))
        ranks = tl.where(ranks == lowest[:, None], 0x7FFFFFFFFFFFFFFF, ranks)
        slot += 1
    others = tl.where((degree > 0) & (offset + fanout <= total), (degree - 1) // PIECE, 0)
    tl.store(out_other_pieces + rows, others, mask=rows < count)


@triton.jit(do_not_specialize=["count", "fanout", "key", "num_gaps"])
def other_pieces_kernel(
    firsts: tl.tensor,
    degrees: tl.tensor,
    offsets: tl.tensor,
    indices: tl.tensor,
    repeats: tl.tensor,
    gaps: tl.tensor,
    piece_ends: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    fanout: tl.tensor,
    key: tl.tensor,
    num_gaps: tl.tensor,
    KEY_IN_MEMORY: tl.constexpr,
    ROWS: tl.constexpr,
    PIECE: tl.constexpr,
) -> None:
    """The host does not know how many pieces there are, so the programs take turns until none is left."""
    if KEY_IN_MEMORY:
        key = tl.load(key)
    done, num_pieces = tl.program_id(0).to(tl.int64) * ROWS, tl.load(piece_ends + count - 1)
    while done < num_pieces:
        pieces = done + tl.arange(0, ROWS)
        exists = pieces < num_pieces
        rows = count_up_to(piece_ends, count, pieces)
        first = tl.load(firsts + rows, mask=exists, other=0)
        degree = tl.load(degrees + rows, mask=exists, other=0)
        # The pieces after a row's first may be taken in any order, so they are counted backwards.
        piece_in_row = tl.load(piece_ends + rows, mask=exists, other=0) - pieces
        places = (piece_in_row * PIECE)[:, None] + tl.arange(0, PIECE)[None, :]
        live = exists[:, None] & (places < degree[:, None])
        ranks = _ranks(indices, repeats, gaps, num_gaps, key, first, places, live)
        slots = out + tl.load(offsets + rows, mask=exists, other=0)[:, None] + tl.zeros([ROWS, PIECE], tl.int64)
        # The last slot only ever falls, so even an old value of it rules out most ranks.
        is_offered, slot = live & (ranks < tl.load(slots + fanout - 1, mask=live, other=0)), 0
        while slot < fanout:
            ranks = tl.maximum(ranks, tl.atomic_min(slots + slot, ranks, mask=is_offered, sem="relaxed"))
            slot += 1
        done += tl.num_programs(0) * ROWS


@triton.jit(do_not_specialize=["count", "total"])
def positions_kernel(
    firsts: tl.tensor, offsets: tl.tensor, out: tl.tensor, count: tl.tensor, total: tl.tensor, STEP: tl.constexpr
) -> None:
    entries = tl.program_id(0).to(tl.int64) * STEP + tl.arange(0, STEP)
    rows = count_up_to(offsets + 1, count, entries)
    live = (entries < total) & (rows < count)
    places = tl.load(out + entries, mask=live, other=0) & 0x7FFFFFFF
    tl.store(out + entries, tl.load(firsts + rows, mask=live, other=0) + places, mask=live)


def lowest(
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
    count, out, other_pieces = len(firsts), firsts.new_empty(total), torch.empty_like(firsts)
    arrays = firsts, degrees, offsets, indices, repeats, gaps
    shared = {"count": count, "fanout": fanout, "key": key, "num_gaps": 0 if gaps is None else len(gaps)}
    shared |= {"KEY_IN_MEMORY": isinstance(key, Tensor), "ROWS": _ROWS, "PIECE": _PIECE}
    first_pieces_kernel[(triton.cdiv(count, _ROWS),)](*arrays, out, other_pieces, total=total, **shared)
    other_pieces_kernel[(min(_MOST_PROGRAMS, count + 8),)](*arrays, other_pieces.cumsum(0), out, **shared)
    positions_kernel[(triton.cdiv(total, 256),)](firsts, offsets, out, count, total, STEP=256)
    return out
