"""Padding and renumbering blocks of a fixed shape in Triton. `tensor_padding.py` says what the results are."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_STEP = 512


@triton.jit(do_not_specialize=["count", "room", "num_edges"])
def pad_edges_kernel(
    offsets: tl.tensor,
    positions: tl.tensor,
    degrees: tl.tensor,
    indices: tl.tensor,
    real_rows: tl.tensor,
    out_indptr: tl.tensor,
    out_positions: tl.tensor,
    out_sources: tl.tensor,
    out_scale: tl.tensor,
    out_real_rows: tl.tensor,
    count: tl.tensor,
    room: tl.tensor,
    num_edges: tl.tensor,
    STEP: tl.constexpr,
) -> None:
    places = tl.program_id(0).to(tl.int64) * STEP + tl.arange(0, STEP)
    real = tl.where(tl.load(offsets + count) <= room, tl.load(real_rows), -1)
    tl.store(out_real_rows + places, real + tl.zeros_like(places), mask=places == 0)
    real = tl.maximum(real, 0)
    edges = tl.load(offsets + real)

    position = tl.where(places < edges, tl.load(positions + places, mask=places < edges, other=0), places % num_edges)
    tl.store(out_positions + places, position, mask=places < room)
    tl.store(out_sources + places, tl.load(indices + position, mask=places < room, other=0), mask=places < room)

    start = tl.load(offsets + places, mask=places < real, other=0)
    of_padding = edges + (room - edges) * tl.maximum(places - real, 0) // (count - real)
    tl.store(out_indptr + places, tl.where(places < real, start, of_padding), mask=places <= count)
    chosen = tl.load(offsets + places + 1, mask=places < real, other=0) - start
    degree = tl.load(degrees + places, mask=places < real, other=0)
    tl.store(out_scale + places, degree.to(tl.float32) / tl.maximum(chosen, 1).to(tl.float32), mask=places < count)


def pad_edges(
    offsets: Tensor, positions: Tensor, degrees: Tensor, indices: Tensor, real_rows: Tensor
) -> tuple[Tensor, ...]:
    count, room = len(degrees), len(positions)
    out = torch.empty_like(offsets), torch.empty_like(positions), indices.new_empty(room)
    out += degrees.new_empty(count, dtype=torch.float32), torch.empty_like(real_rows)  # type: ignore[assignment]
    pad_edges_kernel[(triton.cdiv(max(count + 1, room), _STEP),)](
        offsets, positions, degrees, indices, real_rows, *out, count, room, len(indices), STEP=_STEP
    )
    return out


@triton.jit
def _listed_ids(
    known: tl.tensor,
    ids: tl.tensor,
    indptr: tl.tensor,
    real_rows: tl.tensor,
    count: tl.tensor,
    STEP: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A program's places in `known` and `ids` laid end to end, the ids there, and which of them are no padding."""
    places = tl.program_id(0).to(tl.int64) * STEP + tl.arange(0, STEP)
    real = tl.maximum(tl.load(real_rows), 0)
    is_target, is_source = places < real, (places >= count) & (places - count < tl.load(indptr + real))
    of_targets = tl.load(known + places, mask=is_target, other=0).to(tl.int64)
    of_sources = tl.load(ids + (places - count), mask=is_source, other=0).to(tl.int64)
    return places, tl.where(is_target, of_targets, of_sources), is_target | is_source


@triton.jit(do_not_specialize=["count", "length"])
def first_places_kernel(
    known: tl.tensor,
    ids: tl.tensor,
    indptr: tl.tensor,
    real_rows: tl.tensor,
    out_first_places: tl.tensor,
    out_is_new: tl.tensor,
    count: tl.tensor,
    length: tl.tensor,
    PHASE: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """All programs must end a phase before the next begins. Only the entries of listed ids are ever touched."""
    places, listed, live = _listed_ids(known, ids, indptr, real_rows, count, STEP)
    if PHASE == 0:
        tl.store(out_first_places + listed, places.to(tl.int32), mask=live)
    elif PHASE == 1:
        tl.atomic_min(out_first_places + listed, places.to(tl.int32), mask=live, sem="relaxed")
    else:
        is_first = tl.load(out_first_places + listed, mask=live, other=0) == places
        tl.store(out_is_new + places, (live & (is_first | (places < count))).to(tl.int64), mask=places < length)


@triton.jit(do_not_specialize=["count", "length", "room"])
def numbers_kernel(
    known: tl.tensor,
    ids: tl.tensor,
    indptr: tl.tensor,
    real_rows: tl.tensor,
    first_places: tl.tensor,
    new_so_far: tl.tensor,
    out_distinct: tl.tensor,
    out_numbers: tl.tensor,
    out_rows: tl.tensor,
    out_real_rows: tl.tensor,
    count: tl.tensor,
    length: tl.tensor,
    room: tl.tensor,
    STEP: tl.constexpr,
) -> None:
    places, listed, live = _listed_ids(known, ids, indptr, real_rows, count, STEP)
    distinct = tl.load(new_so_far + length - 1)
    real = tl.where(tl.load(real_rows) < 0, -1, tl.where(distinct < room, distinct, -1))
    tl.store(out_real_rows + places, real + tl.zeros_like(places), mask=places == 0)
    tl.store(out_rows + places, places, mask=places < count)

    first = tl.where(places < count, places, tl.load(first_places + listed, mask=live, other=0))
    number = tl.load(new_so_far + first, mask=live, other=0) - 1
    tl.store(out_distinct + number, listed, mask=live & (first == places) & (number < room))
    tl.store(out_distinct + places, tl.zeros_like(places), mask=(places >= distinct) & (places < room))
    number = tl.where(live, number, tl.maximum(places - count, 0)) % room
    tl.store(out_numbers + (places - count), number, mask=(places >= count) & (places < length))


def relabel_padded(
    known: Tensor, ids: Tensor, indptr: Tensor, real_rows: Tensor, limit: int, room: int
) -> tuple[Tensor, ...]:
    arrays, count, length = (known, ids, indptr, real_rows), len(known), len(known) + len(ids)
    first_places, is_new = ids.new_empty(limit, dtype=torch.int32), ids.new_empty(length, dtype=torch.int64)
    for phase in range(3):
        first_places_kernel[(triton.cdiv(length, _STEP),)](*arrays, first_places, is_new, count, length, phase, _STEP)
    out = ids.new_empty(room), torch.empty_like(ids), is_new.new_empty(count), torch.empty_like(real_rows)
    numbers_kernel[(triton.cdiv(max(length, room), _STEP),)](
        *arrays, first_places, is_new.cumsum(0), *out, count, length, room, STEP=_STEP
    )
    return out
