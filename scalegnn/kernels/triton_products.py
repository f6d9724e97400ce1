"""Fused gather-aggregate in Triton. Rows of any stored type are widened in registers, and summed in fp32.

A product is one launch with two kinds of program, and each program takes WIDE columns. All tensors are contiguous.

- Most take ROWS rows of the matrix, STEP entries of each at a time. They skip the hubs: rows of over PIECE entries.
- The host cannot know where the hubs are without waiting for the device. So there is also a program for every
  PIECE-th entry. If that entry lies in a hub, the program takes one piece of the hub, and otherwise it ends at once.

With PIECE = 4, a hub that holds the entries 2 to 12 is cut into 2-7, 8-11 and 12, for the programs 1, 2 and 3.

Triton loads several columns with one instruction only if it can prove that each row starts on a multiple of them, and
of an integer argument it notes only whether 16 divides it. So the width is passed as `groups` times a constant GROUP.
"""

import math
from collections.abc import Hashable
from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from scalegnn.kernels.index_ops import rows_of

# Both are assumed: they have not been tuned on a GPU.
_PIECE = 512
_KEPT_COUNTERS = 1 << 16


@triton.jit
def _short_rows(
    indptr: tl.tensor, tile: tl.tensor, count: tl.tensor, ROWS: tl.constexpr, PIECE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """A tile's rows, their first entries, their degrees (0 for a hub), and which of them exist and are no hubs."""
    rows = tile.to(tl.int64) * ROWS + tl.arange(0, ROWS)
    first = tl.load(indptr + rows, mask=rows < count, other=0)
    degree = tl.load(indptr + rows + 1, mask=rows < count, other=0) - first
    short = (rows < count) & (degree <= PIECE)
    return rows, first, tl.where(short, degree, 0), short


@triton.jit
def _row_of_piece(
    indptr: tl.tensor, piece: tl.tensor, count: tl.tensor, PIECE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The row that holds entry `piece * PIECE`, with its start and end. Each round tries 128 rows at once."""
    row = tl.full([], 0, tl.int64)
    span = count.to(tl.int64)
    while span > 1:
        span = (span + 127) // 128
        tried = row + tl.arange(0, 128) * span
        reached = (tried < count) & (tl.load(indptr + tried, mask=tried < count, other=0) <= piece * PIECE)
        row = tl.max(tl.where(reached, tried, row), axis=0)
    return row, tl.load(indptr + row).to(tl.int64), tl.load(indptr + row + 1).to(tl.int64)


@triton.jit
def _entries_of_piece(
    piece: tl.tensor, first: tl.tensor, end: tl.tensor, PIECE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Where a piece starts and stops. A hub's first piece also takes the hub's entries before it."""
    entry = piece * PIECE
    return tl.where(entry - first < PIECE, first, entry), tl.minimum(entry + PIECE, end)


@triton.jit
def _gather_short_rows(
    indptr: tl.tensor,
    indices: tl.tensor,
    values: tl.tensor,
    x: tl.tensor,
    out: tl.tensor,
    tile: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
    WIDE: tl.constexpr,
    PIECE: tl.constexpr,
) -> None:
    rows, first, degree, short = _short_rows(indptr, tile, count, ROWS, PIECE)
    columns = tl.program_id(1) * WIDE + tl.arange(0, WIDE)
    total, longest, done = tl.zeros([ROWS, WIDE], tl.float32), tl.max(degree, axis=0), 0
    while done < longest:
        places = done + tl.arange(0, STEP)[None, :]
        live = places < degree[:, None]
        sources = tl.load(indices + first[:, None] + places, mask=live, other=0).to(tl.int64)
        weights = tl.load(values + first[:, None] + places, mask=live, other=0)
        wanted = live[:, :, None] & (columns < width)[None, None, :]
        messages = tl.load(x + sources[:, :, None] * width + columns[None, None, :], mask=wanted, other=0)
        total += tl.sum(messages.to(tl.float32) * weights[:, :, None], axis=1)
        done += STEP
    inside = short[:, None] & (columns < width)[None, :]
    tl.store(out + rows[:, None] * width + columns[None, :], total.to(out.dtype.element_ty), mask=inside)


@triton.jit
def _gather_piece(
    indptr: tl.tensor,
    indices: tl.tensor,
    values: tl.tensor,
    x: tl.tensor,
    out: tl.tensor,
    piece_sums: tl.tensor,
    counters: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    STEP: tl.constexpr,
    WIDE: tl.constexpr,
    PIECE: tl.constexpr,
) -> None:
    """Each piece stores its sum, and the last to finish adds them up in their order, so that repeats agree exactly."""
    piece = tl.program_id(0).to(tl.int64)
    row, first, end = _row_of_piece(indptr, piece, count, PIECE)
    if end - first > PIECE:
        columns = tl.program_id(1) * WIDE + tl.arange(0, WIDE)
        done, stop = _entries_of_piece(piece, first, end, PIECE)
        totals = tl.zeros([STEP, WIDE], tl.float32)
        while done < stop:
            entries = done + tl.arange(0, STEP)
            sources = tl.load(indices + entries, mask=entries < stop, other=0).to(tl.int64)
            weights = tl.load(values + entries, mask=entries < stop, other=0)
            wanted = (entries < stop)[:, None] & (columns < width)[None, :]
            messages = tl.load(x + sources[:, None] * width + columns[None, :], mask=wanted, other=0)
            totals += messages.to(tl.float32) * weights[:, None]
            done += STEP
        tl.store(piece_sums + piece * width + columns, tl.sum(totals, axis=0), mask=columns < width)

        first_piece, end_piece = (first + PIECE - 1) // PIECE, (end + PIECE - 1) // PIECE
        counter = counters + first_piece * tl.num_programs(1) + tl.program_id(1)
        tl.debug_barrier()  # one thread counts for the program, so all must have stored by then
        if tl.atomic_add(counter, 1, sem="acq_rel") == end_piece - first_piece - 1:
            total = _add_pieces(piece_sums, first_piece, end_piece, columns, width, STEP, WIDE)
            tl.store(out + row * width + columns, total.to(out.dtype.element_ty), mask=columns < width)
            tl.store(counter, 0)


@triton.jit
def _add_pieces(
    piece_sums: tl.tensor,
    done: tl.tensor,
    stop: tl.tensor,
    columns: tl.tensor,
    width: tl.tensor,
    STEP: tl.constexpr,
    WIDE: tl.constexpr,
) -> tl.tensor:
    totals = tl.zeros([STEP, WIDE], tl.float32)
    while done < stop:
        pieces = done + tl.arange(0, STEP)[:, None]
        wanted = (pieces < stop) & (columns < width)[None, :]
        # Other programs wrote these, so they are read past this processor's own cache.
        totals += tl.load(piece_sums + pieces * width + columns[None, :], mask=wanted, other=0, cache_modifier=".cg")
        done += STEP
    return tl.sum(totals, axis=0)


@triton.jit(do_not_specialize=["count", "pieces", "groups"])
def spmm_kernel(
    indptr: tl.tensor,
    indices: tl.tensor,
    values: tl.tensor,
    x: tl.tensor,
    out: tl.tensor,
    out_piece_sums: tl.tensor,
    out_counters: tl.tensor,
    count: tl.tensor,
    pieces: tl.tensor,
    groups: tl.tensor,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
    WIDE: tl.constexpr,
    PIECE: tl.constexpr,
) -> None:
    width = groups * GROUP
    if tl.program_id(0) < pieces:
        _gather_piece(
            indptr, indices, values, x, out, out_piece_sums, out_counters, count, width, ROWS * STEP, WIDE, PIECE
        )
    else:
        tile = tl.program_id(0) - pieces
        _gather_short_rows(indptr, indices, values, x, out, tile, count, width, ROWS, STEP, WIDE, PIECE)


@triton.jit
def _spread_short_rows(
    indptr: tl.tensor,
    indices: tl.tensor,
    values: tl.tensor,
    x: tl.tensor,
    out: tl.tensor,
    tile: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
    WIDE: tl.constexpr,
    PIECE: tl.constexpr,
) -> None:
    rows, first, degree, short = _short_rows(indptr, tile, count, ROWS, PIECE)
    columns = tl.program_id(1) * WIDE + tl.arange(0, WIDE)
    inside = short[:, None] & (columns < width)[None, :]
    own = tl.load(x + rows[:, None] * width + columns[None, :], mask=inside, other=0).to(tl.float32)
    longest, done = tl.max(degree, axis=0), 0
    while done < longest:
        places = done + tl.arange(0, STEP)[None, :]
        live = places < degree[:, None]
        sources = tl.load(indices + first[:, None] + places, mask=live, other=0).to(tl.int64)
        weights = tl.load(values + first[:, None] + places, mask=live, other=0)
        wanted = live[:, :, None] & (columns < width)[None, None, :]
        shares = own[:, None, :] * weights[:, :, None]
        tl.atomic_add(out + sources[:, :, None] * width + columns[None, None, :], shares, mask=wanted, sem="relaxed")
        done += STEP


@triton.jit
def _spread_piece(
    indptr: tl.tensor,
    indices: tl.tensor,
    values: tl.tensor,
    x: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    STEP: tl.constexpr,
    WIDE: tl.constexpr,
    PIECE: tl.constexpr,
) -> None:
    piece = tl.program_id(0).to(tl.int64)
    row, first, end = _row_of_piece(indptr, piece, count, PIECE)
    if end - first > PIECE:
        columns = tl.program_id(1) * WIDE + tl.arange(0, WIDE)
        own = tl.load(x + row * width + columns, mask=columns < width, other=0).to(tl.float32)
        done, stop = _entries_of_piece(piece, first, end, PIECE)
        while done < stop:
            entries = done + tl.arange(0, STEP)
            sources = tl.load(indices + entries, mask=entries < stop, other=0).to(tl.int64)
            weights = tl.load(values + entries, mask=entries < stop, other=0)
            wanted = (entries < stop)[:, None] & (columns < width)[None, :]
            shares = own[None, :] * weights[:, None]
            tl.atomic_add(out + sources[:, None] * width + columns[None, :], shares, mask=wanted, sem="relaxed")
            done += STEP


@triton.jit(do_not_specialize=["count", "pieces", "groups"])
def spread_kernel(
    indptr: tl.tensor,
    indices: tl.tensor,
    values: tl.tensor,
    x: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    pieces: tl.tensor,
    groups: tl.tensor,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
    WIDE: tl.constexpr,
    PIECE: tl.constexpr,
) -> None:
    width = groups * GROUP
    if tl.program_id(0) < pieces:
        _spread_piece(indptr, indices, values, x, out, count, width, ROWS * STEP, WIDE, PIECE)
    else:
        tile = tl.program_id(0) - pieces
        _spread_short_rows(indptr, indices, values, x, out, tile, count, width, ROWS, STEP, WIDE, PIECE)


@triton.jit(do_not_specialize=["count", "groups"])
def sddmm_kernel(
    rows: tl.tensor,
    indices: tl.tensor,
    a: tl.tensor,
    x: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    groups: tl.tensor,
    GROUP: tl.constexpr,
    STEP: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """A program takes STEP entries, whichever rows they lie in, so hubs need no care."""
    width = groups * GROUP
    entries = tl.program_id(0).to(tl.int64) * STEP + tl.arange(0, STEP)
    targets = tl.load(rows + entries, mask=entries < count, other=0).to(tl.int64)[:, None]
    sources = tl.load(indices + entries, mask=entries < count, other=0).to(tl.int64)[:, None]
    total, done = tl.zeros([STEP], tl.float32), 0
    while done * WIDE < width:
        columns = done * WIDE + tl.arange(0, WIDE)[None, :]
        wanted = (entries < count)[:, None] & (columns < width)
        left = tl.load(a + targets * width + columns, mask=wanted, other=0).to(tl.float32)
        total += tl.sum(left * tl.load(x + sources * width + columns, mask=wanted, other=0).to(tl.float32), axis=1)
        done += 1
    tl.store(out + entries, total, mask=entries < count)


def width_arguments(width: int, widest: int) -> dict[str, int]:
    group = math.gcd(width, 16)
    wide = next((wide for wide in (16, 64) if width <= wide), widest)
    return {"groups": width // group, "GROUP": group, "WIDE": wide}


def _tiling(indptr: Tensor, indices: Tensor, width: int) -> tuple[tuple[int, int], dict[str, int]]:
    """The grid of a product, and its sizes. Sampled rows are short and alike, so several share a program."""
    count, pieces = len(indptr) - 1, math.ceil(len(indices) / _PIECE)
    rows, step = (8, 2) if len(indices) <= 16 * count else (1, 16)
    sizes = {"count": count, "pieces": pieces, "ROWS": rows, "STEP": step, "PIECE": _PIECE}
    sizes |= width_arguments(width, 128)
    return (pieces + math.ceil(count / rows), math.ceil(width / sizes["WIDE"])), sizes


@cache
def _kept_counters(device: torch.device, stream: Hashable) -> Tensor:
    return torch.zeros(_KEPT_COUNTERS, dtype=torch.int32, device=device)


def _counters(count: int, device: torch.device) -> Tensor:
    """Zeros, which a product leaves at zero. A stream runs one product at a time, so it saves a launch by reuse."""
    if count > _KEPT_COUNTERS:
        return torch.zeros(count, dtype=torch.int32, device=device)
    return _kept_counters(device, torch.cuda.current_stream(device) if device.type == "cuda" else None)


def spmm(indptr: Tensor, indices: Tensor, values: Tensor, x: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """matrix @ x"""
    width = x.shape[1]
    grid, sizes = _tiling(indptr, indices, width)
    out = x.new_empty((sizes["count"], width), dtype=dtype)
    piece_sums = x.new_empty((sizes["pieces"], width), dtype=torch.float32)
    counters = _counters(sizes["pieces"] * grid[1], x.device)
    spmm_kernel[grid](indptr, indices, values, x, out, piece_sums, counters, **sizes)
    return out


def spread(indptr: Tensor, indices: Tensor, values: Tensor, x: Tensor, columns: int) -> Tensor:
    """matrix.T @ x. Atomic sums need no transpose, and come in any order."""
    grid, sizes = _tiling(indptr, indices, x.shape[1])
    out = x.new_zeros((columns, x.shape[1]), dtype=torch.float32)
    spread_kernel[grid](indptr, indices, values, x, out, **sizes)
    return out


def sddmm(indptr: Tensor, indices: Tensor, a: Tensor, x: Tensor) -> Tensor:
    """a[i] . x[indices[e]], for each entry e of row i"""
    count, step = len(indices), 32
    out = x.new_empty(count, dtype=torch.float32)
    sddmm_kernel[(math.ceil(count / step),)](
        rows_of(indptr, count), indices, a, x, out, count, STEP=step, **width_arguments(x.shape[1], 64)
    )
    return out
