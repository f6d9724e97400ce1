"""Joining a layer's weights, so that one matmul serves them all."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from scalegnn.sparse.tensors import empty, to_array


def joined_weights(first: Tensor, second: Tensor, dim: int) -> Tensor:
    """`torch.cat`. On a CPU that would wake torch's threads, which then spin for milliseconds against our kernels."""
    return _Joined.apply(first, second, dim) if first.is_cpu else torch.cat([first, second], dim)


class _Joined(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, first: Tensor, second: Tensor, dim: int) -> Tensor:
        ctx.cut, ctx.dim, shape = first.shape[dim], dim, list(first.shape)
        shape[dim] += second.shape[dim]
        np.concatenate([to_array(first), to_array(second)], dim, out=(out := empty(*shape)).numpy())
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        first, second = (torch.from_numpy(part.copy()) for part in np.split(grad.detach().numpy(), [ctx.cut], ctx.dim))
        return first, second, None
