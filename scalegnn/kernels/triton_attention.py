"""GAT's softmax in Triton. A program takes STEP entries, whichever rows they lie in, so a hub is shared among many."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_STEP = 512


@triton.jit
def _logits(
    places: tl.tensor,
    live: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    source: tl.tensor,
    target: tl.tensor,
    entry: tl.tensor,
) -> tl.tensor:
    logits = tl.load(source + column, mask=live, other=0) + tl.load(target + row, mask=live, other=0)
    if entry is not None:
        logits += tl.load(entry + places, mask=live, other=0)
    return logits


@triton.jit(do_not_specialize=["count"])
def logits_kernel(
    rows: tl.tensor,
    indices: tl.tensor,
    source: tl.tensor,
    target: tl.tensor,
    entry: tl.tensor,
    ignored: tl.tensor,
    out: tl.tensor,
    out_largest: tl.tensor,
    count: tl.tensor,
    slope: tl.tensor,
    STEP: tl.constexpr,
) -> None:
    places = tl.program_id(0).to(tl.int64) * STEP + tl.arange(0, STEP)
    live = places < count
    row, column = tl.load(rows + places, mask=live, other=0), tl.load(indices + places, mask=live, other=0)
    logits = _logits(places, live, row, column, source, target, entry)
    # Adding 0 turns -0 into 0. Triton's atomic maximum compares bits, and some versions take -0 for the lowest.
    logits = tl.where(logits > 0, logits, logits * slope) + 0.0
    if ignored is not None:
        logits = tl.where(tl.load(ignored + places, mask=live, other=0), -float("inf"), logits)
    tl.store(out + places, logits, mask=live)
    tl.atomic_max(out_largest + row, logits, mask=live, sem="relaxed")


@triton.jit(do_not_specialize=["count"])
def softmax_kernel(
    rows: tl.tensor,
    largest: tl.tensor,
    out: tl.tensor,
    out_totals: tl.tensor,
    count: tl.tensor,
    DIVIDES: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """One launch adds up each row's powers, and a second divides by those sums."""
    places = tl.program_id(0).to(tl.int64) * STEP + tl.arange(0, STEP)
    live = places < count
    row = tl.load(rows + places, mask=live, other=0)
    powers = tl.exp(tl.load(out + places, mask=live, other=0) - tl.load(largest + row, mask=live, other=0))
    if DIVIDES:
        tl.store(out + places, powers / tl.load(out_totals + row, mask=live, other=1), mask=live)
    else:
        tl.atomic_add(out_totals + row, powers, mask=live, sem="relaxed")


def attend(
    rows: Tensor,
    indices: Tensor,
    source: Tensor,
    target: Tensor,
    entry: Tensor | None,
    ignored: Tensor | None,
    slope: float,
) -> Tensor:
    count, grid = len(rows), (triton.cdiv(len(rows), _STEP),)
    out, largest, totals = source.new_empty(count), torch.full_like(target, -torch.inf), torch.zeros_like(target)
    logits_kernel[grid](rows, indices, source, target, entry, ignored, out, largest, count, slope, STEP=_STEP)
    for divides in (False, True):
        softmax_kernel[grid](rows, largest, out, totals, count, divides, STEP=_STEP)
    return out


@triton.jit(do_not_specialize=["count"])
def attend_backward_kernel(
    rows: tl.tensor,
    indices: tl.tensor,
    source: tl.tensor,
    target: tl.tensor,
    entry: tl.tensor,
    alphas: tl.tensor,
    grads: tl.tensor,
    out_means: tl.tensor,
    out_source: tl.tensor,
    out_target: tl.tensor,
    out_entry: tl.tensor,
    count: tl.tensor,
    slope: tl.tensor,
    HAS_MEANS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """One launch finds each row's mean gradient, and a second the gradients of the scores."""
    places = tl.program_id(0).to(tl.int64) * STEP + tl.arange(0, STEP)
    live = places < count
    row = tl.load(rows + places, mask=live, other=0)
    alpha, grad = tl.load(alphas + places, mask=live, other=0), tl.load(grads + places, mask=live, other=0)
    if HAS_MEANS:
        column = tl.load(indices + places, mask=live, other=0)
        gain = tl.where(_logits(places, live, row, column, source, target, entry) > 0, 1.0, slope)
        share = gain * alpha * (grad - tl.load(out_means + row, mask=live, other=0))
        tl.store(out_entry + places, share, mask=live)
        tl.atomic_add(out_source + column, share, mask=live, sem="relaxed")
        tl.atomic_add(out_target + row, share, mask=live, sem="relaxed")
    else:
        tl.atomic_add(out_means + row, alpha * grad, mask=live, sem="relaxed")


def attend_backward(
    rows: Tensor,
    indices: Tensor,
    source: Tensor,
    target: Tensor,
    entry: Tensor | None,
    alpha: Tensor,
    grad: Tensor,
    slope: float,
) -> tuple[Tensor, ...]:
    means, *out = *map(torch.zeros_like, (target, source, target)), torch.empty_like(alpha)
    for has_means in (False, True):
        attend_backward_kernel[(triton.cdiv(len(rows), _STEP),)](
            rows, indices, source, target, entry, alpha, grad, means, *out, len(rows), slope, has_means, STEP=_STEP
        )
    return tuple(out)
