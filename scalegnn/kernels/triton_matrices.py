"""Making a layer's matrix from a block in one launch. A program takes STEP entries, so hubs need no care."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from scalegnn.kernels.triton_numbers import count_up_to

_STEP = 512


@triton.jit(do_not_specialize=["count", "entries", "mean", "paired", "beside", "drops_loops"])
def own_rows_kernel(
    indptr: tl.tensor,
    indices: tl.tensor,
    own_rows: tl.tensor,
    out_indptr: tl.tensor,
    out_indices: tl.tensor,
    out_values: tl.tensor,
    count: tl.tensor,
    entries: tl.tensor,
    mean: tl.tensor,
    paired: tl.tensor,
    beside: tl.tensor,
    drops_loops: tl.tensor,
    STEP: tl.constexpr,
) -> None:
    places = tl.program_id(0).to(tl.int64) * STEP + tl.arange(0, STEP)
    live, rows = places < entries, count_up_to(indptr + 1, count, places)
    source = tl.load(indices + places, mask=live, other=0).to(tl.int64)
    degree = tl.load(indptr + rows + 1, mask=live, other=1) - tl.load(indptr + rows, mask=live, other=0)
    value = tl.where(mean != 0, 1.0 / degree.to(tl.float32), 1.0)
    is_dropped = source == tl.where(drops_loops != 0, tl.load(own_rows + rows, mask=live, other=0), -1)
    tl.store(out_indices + places + rows, source * (1 + paired), mask=live)
    tl.store(out_values + places + rows, tl.where(is_dropped, 0.0, value), mask=live)

    # From here on, a place is a row.
    start = tl.load(indptr + places, mask=places <= count, other=0) + places
    slot = tl.load(indptr + places + 1, mask=places < count, other=0) + places
    own = tl.load(own_rows + places, mask=places < count, other=0).to(tl.int64)
    tl.store(out_indices + slot, own * (1 + paired) + paired, mask=places < count)
    tl.store(out_values + slot, tl.full([STEP], 1.0, tl.float32), mask=places < count)
    tl.store(out_indptr + places * (1 + beside), start, mask=places <= count)
    tl.store(out_indptr + 2 * places + 1, slot, mask=places < tl.where(beside != 0, count, 0))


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
    count, entries = len(own_rows), len(indices)
    out = (
        indptr.new_empty(2 * count + 1 if beside else count + 1),
        indptr.new_empty(entries + count, dtype=index_type),
        indptr.new_empty(entries + count, dtype=torch.float32),
    )
    own_rows_kernel[(triton.cdiv(max(entries, count + 1), _STEP),)](
        indptr, indices, own_rows, *out, count, entries, *map(int, (mean, paired, beside, drops_loops)), STEP=_STEP
    )
    return out


@triton.jit(do_not_specialize=["count", "entries", "heads"])
def heads_kernel(
    indptr: tl.tensor,
    indices: tl.tensor,
    out_indptr: tl.tensor,
    out_indices: tl.tensor,
    count: tl.tensor,
    entries: tl.tensor,
    heads: tl.tensor,
    STEP: tl.constexpr,
) -> None:
    places, head = tl.program_id(0).to(tl.int64) * STEP + tl.arange(0, STEP), tl.program_id(1)
    live, rows = places < entries, count_up_to(indptr + 1, count, places)
    first, end = tl.load(indptr + rows, mask=live, other=0), tl.load(indptr + rows + 1, mask=live, other=0)
    column = tl.load(indices + places, mask=live, other=0).to(tl.int64) * heads + head
    slot = first * heads + head * (end - first) + places - first
    tl.store(out_indices + slot, column, mask=live)

    # From here on, a place is a row.
    first = tl.load(indptr + places, mask=places <= count, other=0)
    end = tl.load(indptr + places + 1, mask=places < count, other=0)
    exists = places * heads + head <= count.to(tl.int64) * heads
    tl.store(out_indptr + places * heads + head, first * heads + head * (end - first), mask=exists)


def for_heads(indptr: Tensor, indices: Tensor, heads: int, index_type: torch.dtype) -> tuple[Tensor, Tensor]:
    count, entries = len(indptr) - 1, len(indices)
    out = indptr.new_empty(count * heads + 1), indptr.new_empty(entries * heads, dtype=index_type)
    heads_kernel[(triton.cdiv(max(entries, count + 1), _STEP), heads)](
        indptr, indices, *out, count, entries, heads, STEP=_STEP
    )
    return out
