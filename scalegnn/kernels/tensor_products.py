"""Sparse products for tensors on any device: in Triton, or in plain torch a bounded number of messages at a time."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from scalegnn.kernels import triton_examples
from scalegnn.kernels.index_ops import rows_of
from scalegnn.kernels.triton_support import triton_kernel

_CHUNK_ELEMENTS = 1 << 24


def _chunks(entries: int, width: int) -> Iterator[slice]:
    step = max(1, _CHUNK_ELEMENTS // max(1, width))
    return (slice(start, start + step) for start in range(0, entries, step))


def _send(sources: Tensor, targets: Tensor, values: Tensor, x: Tensor, out: Tensor) -> Tensor:
    for part in _chunks(len(values), x.shape[1]):
        out.index_add_(0, targets[part], x.index_select(0, sources[part]).float() * values[part, None])
    return out


@triton_kernel("scalegnn.kernels.triton_products:spmm", triton_examples.spmm)
def spmm(indptr: Tensor, indices: Tensor, values: Tensor, x: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """matrix @ x, summed in float32 and returned as `dtype`."""
    out = x.new_zeros((len(indptr) - 1, x.shape[1]), dtype=torch.float32)
    return _send(indices, rows_of(indptr, len(indices)), values, x, out).to(dtype)


@triton_kernel("scalegnn.kernels.triton_products:spread", triton_examples.spread, sums_in_any_order=True)
def spread(indptr: Tensor, indices: Tensor, values: Tensor, x: Tensor, columns: int) -> Tensor:
    """matrix.T @ x, in float32."""
    out = x.new_zeros((columns, x.shape[1]), dtype=torch.float32)
    return _send(rows_of(indptr, len(indices)), indices, values, x, out)


@triton_kernel("scalegnn.kernels.triton_products:sddmm", triton_examples.sddmm)
def sddmm(indptr: Tensor, indices: Tensor, a: Tensor, x: Tensor) -> Tensor:
    """a[i] . x[indices[e]], for each entry e of row i"""
    rows, out = rows_of(indptr, len(indices)), x.new_zeros(len(indices), dtype=torch.float32)
    for part in _chunks(len(out), x.shape[1]):
        out[part] = (a.index_select(0, rows[part]).float() * x.index_select(0, indices[part])).sum(1)
    return out


def _pairs(rows: Tensor, indices: Tensor, left: Tensor, right: Tensor) -> Iterator[tuple[slice, Tensor]]:
    for part in _chunks(len(rows), left.shape[1]):
        yield part, left.index_select(0, indices[part]).float() + right.index_select(0, rows[part])


def pair_scores(rows: Tensor, indices: Tensor, left: Tensor, right: Tensor, att: Tensor, slope: float) -> Tensor:
    """As `pairs.scores`."""
    out = att.new_empty(len(rows))
    for part, z in _pairs(rows, indices, left, right):
        out[part] = (F.leaky_relu(z, slope) * att.index_select(0, rows[part] % len(att))).sum(1)
    return out


def pair_scores_backward(
    rows: Tensor, indices: Tensor, left: Tensor, right: Tensor, att: Tensor, slope: float, grad: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    grad_left, grad_right, by_row = (torch.zeros_like(x, dtype=torch.float32) for x in (left, right, right))
    for part, z in _pairs(rows, indices, left, right):
        slopes = torch.where(z > 0, 1.0, slope) * grad[part, None]
        by_row.index_add_(0, rows[part], slopes * z)
        slopes *= att.index_select(0, rows[part] % len(att))
        grad_left.index_add_(0, indices[part], slopes)
        grad_right.index_add_(0, rows[part], slopes)
    return grad_left, grad_right, by_row.view(-1, *att.shape).sum(0)


def largest(rows: Tensor, indices: Tensor, x: Tensor, count: int) -> Tensor:
    """As `nonlinear.largest`, for a result of `count` rows."""
    out = x.new_zeros(count, x.shape[1]).index_fill_(0, rows.long(), -torch.inf)
    for part in _chunks(len(rows), x.shape[1]):
        sent = x.index_select(0, indices[part])
        out.scatter_reduce_(0, rows[part, None].long().expand_as(sent), sent, "amax")
    return out


def largest_backward(rows: Tensor, indices: Tensor, x: Tensor, result: Tensor, grad: Tensor) -> Tensor:
    def winners(part: slice) -> Tensor:
        return (x.index_select(0, indices[part]) == result.index_select(0, rows[part])).float()

    counts, out = torch.zeros_like(result), torch.zeros_like(x)
    for part in _chunks(len(rows), x.shape[1]):
        counts.index_add_(0, rows[part], winners(part))
    shares = grad / counts.clamp_(min=1)
    for part in _chunks(len(rows), x.shape[1]):
        out.index_add_(0, indices[part], winners(part) * shares.index_select(0, rows[part]))
    return out


def _messages(indices: Tensor, x: Tensor, term: tuple[Tensor, Tensor, Tensor]) -> Iterator[tuple[slice, Tensor]]:
    features, weight, bias = term
    for part in _chunks(len(indices), x.shape[1]):
        yield part, x.index_select(0, indices[part]).add_(bias).addmm_(features[part], weight)


def rectified_sum(rows: Tensor, indices: Tensor, x: Tensor, term: tuple[Tensor, Tensor, Tensor], count: int) -> Tensor:
    """As `nonlinear.rectified_sum`, for a result of `count` rows."""
    out = x.new_zeros(count, x.shape[1])
    for part, messages in _messages(indices, x, term):
        out.index_add_(0, rows[part], messages.relu_())
    return out


def rectified_sum_backward(
    rows: Tensor, indices: Tensor, x: Tensor, term: tuple[Tensor, Tensor, Tensor], grad: Tensor
) -> tuple[Tensor, Tensor]:
    grad_x, grad_weight = torch.zeros_like(x), torch.zeros_like(term[1])
    for part, messages in _messages(indices, x, term):
        slopes = grad.index_select(0, rows[part]).float() * (messages > 0)
        grad_x.index_add_(0, indices[part], slopes)
        grad_weight.addmm_(term[0][part].t(), slopes)
    return grad_x, grad_weight
