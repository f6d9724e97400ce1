"""The autograd of the sparse products whose matrix is on a device."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from scalegnn.hardware.features import DeviceFeatures
from scalegnn.kernels import tensor_products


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
