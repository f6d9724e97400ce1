"""Neighbour sampling in Triton, draw for draw that of `sample._choose`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from scalegnn.kernels.triton_numbers import count_up_to, draw, uniform

_ROWS = 32


@triton.jit(do_not_specialize=["count", "fanout", "num_excluded"])
def extents_kernel(
    indptr: tl.tensor,
    nodes: tl.tensor,
    excluded: tl.tensor,
    real_rows: tl.tensor,
    out_firsts: tl.tensor,
    out_degrees: tl.tensor,
    out_counts: tl.tensor,
    count: tl.tensor,
    fanout: tl.tensor,
    num_excluded: tl.tensor,
    ROWS: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    node = tl.load(nodes + rows, mask=rows < count, other=0).to(tl.int64)
    first, end = tl.load(indptr + node).to(tl.int64), tl.load(indptr + node + 1).to(tl.int64)
    if excluded is not None:
        first -= count_up_to(excluded, num_excluded, first - 1)
        end -= count_up_to(excluded, num_excluded, end - 1)
    degree = end - first
    if real_rows is not None:
        degree = tl.where(rows < tl.load(real_rows), degree, 0)
    tl.store(out_firsts + rows, first, mask=rows < count)
    tl.store(out_degrees + rows, degree, mask=rows < count)
    tl.store(out_counts + rows + 1, tl.where(fanout < 0, degree, tl.minimum(degree, fanout)), mask=rows < count)
    tl.store(out_counts + rows, tl.zeros_like(degree), mask=rows == 0)


def extents(
    indptr: Tensor, nodes: Tensor, fanout: int, excluded: Tensor | None, real_rows: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    count, num_excluded = len(nodes), 0 if excluded is None else len(excluded)
    firsts, degrees, counts = (nodes.new_empty(size, dtype=torch.int64) for size in (count, count, count + 1))
    extents_kernel[(triton.cdiv(count, 256),)](
        indptr, nodes, excluded, real_rows, firsts, degrees, counts, count, fanout, num_excluded, ROWS=256
    )
    return firsts, degrees, counts.cumsum(0)


@triton.jit(do_not_specialize=["count", "fanout", "key", "total"])
def sample_kernel(
    firsts: tl.tensor,
    degrees: tl.tensor,
    names: tl.tensor,
    offsets: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    fanout: tl.tensor,
    key: tl.tensor,
    total: tl.tensor,
    KEY_IN_MEMORY: tl.constexpr,
    ROWS: tl.constexpr,
    SLOTS: tl.constexpr,
) -> None:
    if KEY_IN_MEMORY:
        key = tl.load(key)
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    degree = tl.load(degrees + rows, mask=rows < count, other=0)
    keys = draw(key, tl.load(names + rows, mask=rows < count, other=0))
    slots, zero = tl.arange(0, SLOTS)[None, :], tl.zeros([ROWS], tl.int64)
    picks = zero[:, None] + slots  # a row that is short enough keeps these
    floyd = (degree > fanout) & (fanout * fanout <= 16 * degree)
    k = 0
    while k < fanout:
        top = degree - fanout + k
        pick = (uniform(keys, zero + k) * (top + 1).to(tl.float64)).to(tl.int64)
        taken = tl.max(((picks == pick[:, None]) & (slots < k)).to(tl.int32), axis=1) > 0
        picks = tl.where(floyd[:, None] & (slots == k), tl.where(taken, top, pick)[:, None], picks)
        k += 1
    scanned = tl.where((degree > fanout) & (fanout * fanout > 16 * degree), degree, 0)
    longest, chosen, place = tl.max(scanned, axis=0), zero, 0
    while place < longest:
        lucky = uniform(keys, zero + place) * (degree - place).to(tl.float64) < (fanout - chosen).to(tl.float64)
        hit = (place < scanned) & (chosen < fanout) & lucky
        picks = tl.where(hit[:, None] & (slots == chosen[:, None]), (zero + place)[:, None], picks)
        chosen = tl.where(hit, chosen + 1, chosen)
        place += 1
    first = tl.load(firsts + rows, mask=rows < count, other=0)[:, None]
    offset = tl.load(offsets + rows, mask=rows < count, other=0)[:, None]
    wanted = (slots < tl.minimum(degree, fanout)[:, None]) & (offset + slots < total)
    tl.store(out + offset + slots, first + picks, mask=wanted)


def sample(
    firsts: Tensor, degrees: Tensor, names: Tensor, offsets: Tensor, fanout: int, key: int | Tensor, total: int
) -> Tensor:
    """A hub costs no more than another row: only rows of under fanout * fanout / 16 entries are scanned."""
    out, slots = firsts.new_empty(total), max(8, triton.next_power_of_2(fanout))
    sample_kernel[(triton.cdiv(len(names), _ROWS),)](
        firsts, degrees, names, offsets, out, len(names), fanout, key, total, isinstance(key, Tensor), _ROWS, slots
    )
    return out
