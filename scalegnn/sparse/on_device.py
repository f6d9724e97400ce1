"""The autograd of the sparse products, of attention and of dropout, for tensors on a device."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from scalegnn.hardware.features import DeviceFeatures
from scalegnn.kernels import tensor_attention, tensor_dropout, tensor_products
from scalegnn.kernels.activation import dropout_mask


def multiply_on_device(indptr: Tensor, indices: Tensor, values: Tensor, x: Tensor | DeviceFeatures) -> Tensor:
    """matrix @ x, for a tensor or for features where they lie. Under autocast, in the type that a matmul will want."""
    halves = indptr.is_cuda and torch.is_autocast_enabled("cuda")
    dtype = torch.get_autocast_dtype("cuda") if halves else torch.float32
    if not isinstance(x, DeviceFeatures):
        return _Multiply.apply(indptr, indices, values.float(), x, dtype)
    if x.affine is None:
        return tensor_products.spmm(indptr, indices, values, x.array, dtype)
    # Each value is code * step + origin, so the origin counts as often as the row's weights add up to.
    origins = tensor_products.spmm(indptr, torch.zeros_like(indices), values, x.affine[1:])
    return origins.addcmul_(tensor_products.spmm(indptr, indices, values, x.array), x.affine[0]).to(dtype)


class _Multiply(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, indptr: Tensor, indices: Tensor, values: Tensor, x: Tensor, dtype: torch.dtype) -> Tensor:
        ctx.columns = len(x)
        ctx.save_for_backward(indptr, indices, values, x if ctx.needs_input_grad[2] else None)
        return tensor_products.spmm(indptr, indices, values, x, dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        indptr, indices, values, x = ctx.saved_tensors
        grad_values = tensor_products.sddmm(indptr, indices, grad, x) if ctx.needs_input_grad[2] else None
        grad_x = tensor_products.spread(indptr, indices, values, grad, ctx.columns) if ctx.needs_input_grad[3] else None
        return None, None, grad_values, grad_x, None


def activate_on_device(x: Tensor, *, relu: bool, dropout: float) -> Tensor:
    """dropout(relu(x)), each part optional. Without Triton, torch's own dropout is far faster than our twin."""
    if dropout and tensor_dropout.drop.verdict(x.device) is None:
        return _Dropout.apply(x, relu, dropout)
    return F.dropout(x.relu() if relu else x, dropout, training=dropout > 0)


class _Dropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, relu: bool, dropout: float) -> Tensor:
        # The key is drawn on the device, so that each replay of a CUDA graph gets a new one.
        key, mask = torch.randint(1 << 62, (), device=x.device), dropout_mask(dropout, 0)
        ctx.rate = int(mask.least), float(mask.gain)
        out = tensor_dropout.drop(x, x if relu else None, key, *ctx.rate)
        ctx.save_for_backward(*((out, None) if relu else (None, key)))  # after a ReLU, the zeros are the mask
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return tensor_dropout.drop(grad, *ctx.saved_tensors, *ctx.rate), None, None


class DeviceAttend(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        rows: Tensor,
        indices: Tensor,
        source: Tensor,
        target: Tensor,
        entry: Tensor | None,
        ignored: Tensor | None,
        slope: float,
    ) -> Tensor:
        ctx.slope, alpha = slope, tensor_attention.attend(rows, indices, source, target, entry, ignored, slope)
        ctx.save_for_backward(rows, indices, source, target, entry, alpha)
        return alpha

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        source, target, entry = tensor_attention.attend_backward(*ctx.saved_tensors, grad, ctx.slope)
        return None, None, source, target, entry if ctx.needs_input_grad[4] else None, None, None


class DevicePairScores(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        rows: Tensor,
        indices: Tensor,
        left: Tensor,
        right: Tensor,
        att: Tensor,
        slope: float,
    ) -> Tensor:
        ctx.slope = slope
        ctx.save_for_backward(rows, indices, left, right, att)
        return tensor_products.pair_scores(rows, indices, left, right, att, slope)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, indices, left, right, att = ctx.saved_tensors
        return None, None, *tensor_products.pair_scores_backward(rows, indices, left, right, att, ctx.slope, grad), None
