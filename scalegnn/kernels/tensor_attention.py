"""GAT's softmax for tensors on any device. `rows` holds each entry's row, and all scores are float32."""

import torch
import torch.nn.functional as F
from torch import Tensor

from scalegnn.kernels import triton_examples
from scalegnn.kernels.triton_support import triton_kernel


def _logits(rows: Tensor, indices: Tensor, source: Tensor, target: Tensor, entry: Tensor | None) -> Tensor:
    logits = source.index_select(0, indices) + target.index_select(0, rows)
    return logits if entry is None else logits + entry


def _sums(places: Tensor, values: Tensor, like: Tensor) -> Tensor:
    return torch.zeros_like(like).index_add_(0, places, values)


@triton_kernel("scalegnn.kernels.triton_attention:attend", triton_examples.attend, sums_in_any_order=True)
def attend(
    rows: Tensor,
    indices: Tensor,
    source: Tensor,
    target: Tensor,
    entry: Tensor | None,
    ignored: Tensor | None,
    slope: float,
) -> Tensor:
    """Each row's softmax of leaky_relu(source[column] + target[row] + entry), without the `ignored` entries."""
    logits = F.leaky_relu(_logits(rows, indices, source, target, entry), slope)
    logits = logits if ignored is None else logits.masked_fill(ignored, -torch.inf)
    largest = torch.zeros_like(target).scatter_reduce_(0, rows, logits, "amax", include_self=False)
    powers = (logits - largest.index_select(0, rows)).exp()
    return powers / _sums(rows, powers, target).index_select(0, rows)


@triton_kernel(
    "scalegnn.kernels.triton_attention:attend_backward", triton_examples.attend_backward, sums_in_any_order=True
)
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
    """The gradients for `source`, `target` and `entry`, given what `attend` returned."""
    shares = alpha * (grad - _sums(rows, alpha * grad, target).index_select(0, rows))
    shares = torch.where(_logits(rows, indices, source, target, entry) > 0, shares, slope * shares)
    return _sums(indices, shares, source), _sums(rows, shares, target), shares
