"""Neighbour sampling in Triton, draw for draw that of `sample._choose`."""

import triton
import triton.language as tl
from torch import Tensor

_ROWS = 32


@triton.jit
def _draw(key: tl.tensor, counter: tl.tensor) -> tl.tensor:
    z = key + (counter.to(tl.uint64) + 1) * 0x9E3779B97F4A7C15
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9
    z = (z ^ (z >> 27)) * 0x94D049BB133111EB
    return z ^ (z >> 31)


@triton.jit
def _uniform(key: tl.tensor, counter: tl.tensor) -> tl.tensor:
    return (_draw(key, counter) >> 11).to(tl.float64) * 1.1102230246251565e-16  # 2 ** -53


@triton.jit(do_not_specialize=["count", "fanout", "key"])
def sample_kernel(
    firsts: tl.tensor,
    degrees: tl.tensor,
    names: tl.tensor,
    offsets: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    fanout: tl.tensor,
    key: tl.tensor,
    ROWS: tl.constexpr,
    SLOTS: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    degree = tl.load(degrees + rows, mask=rows < count, other=0)
    keys = _draw(key.to(tl.int64).to(tl.uint64), tl.load(names + rows, mask=rows < count, other=0))
    slots, zero = tl.arange(0, SLOTS)[None, :], tl.zeros([ROWS], tl.int64)
    picks = zero[:, None] + slots  # a row that is short enough keeps these
    floyd = (degree > fanout) & (fanout * fanout <= 16 * degree)
    k = 0
    while k < fanout:
        top = degree - fanout + k
        pick = (_uniform(keys, zero + k) * (top + 1).to(tl.float64)).to(tl.int64)
        taken = tl.max(((picks == pick[:, None]) & (slots < k)).to(tl.int32), axis=1) > 0
        picks = tl.where(floyd[:, None] & (slots == k), tl.where(taken, top, pick)[:, None], picks)
        k += 1
    scanned = tl.where((degree > fanout) & (fanout * fanout > 16 * degree), degree, 0)
    longest, chosen, place = tl.max(scanned, axis=0), zero, 0
    while place < longest:
        lucky = _uniform(keys, zero + place) * (degree - place).to(tl.float64) < (fanout - chosen).to(tl.float64)
        hit = (place < scanned) & (chosen < fanout) & lucky
        picks = tl.where(hit[:, None] & (slots == chosen[:, None]), (zero + place)[:, None], picks)
        chosen = tl.where(hit, chosen + 1, chosen)
        place += 1
    first = tl.load(firsts + rows, mask=rows < count, other=0)[:, None]
    offset = tl.load(offsets + rows, mask=rows < count, other=0)[:, None]
    tl.store(out + offset + slots, first + picks, mask=slots < tl.minimum(degree, fanout)[:, None])


def sample(
    firsts: Tensor, degrees: Tensor, names: Tensor, offsets: Tensor, fanout: int, key: int, total: int
) -> Tensor:
    """A hub costs no more than another row: only rows of under fanout * fanout / 16 entries are scanned."""
    out, slots = firsts.new_empty(total), max(8, triton.next_power_of_2(fanout))
    sample_kernel[(triton.cdiv(len(names), _ROWS),)](
        firsts, degrees, names, offsets, out, len(names), fanout, key, ROWS=_ROWS, SLOTS=slots
    )
    return out
