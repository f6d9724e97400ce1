"""A linear map, bias, ReLU and dropout as one operation on reused buffers."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from scalegnn.kernels import activation, matmul
from scalegnn.kernels.activation import Mask, dropout_mask
from scalegnn.sparse.matrix import Matrix, Rows, as_tensor, multiply
from scalegnn.sparse.on_device import activate_on_device
from scalegnn.sparse.tensors import empty, to_array

_drops: ContextVar[bool] = ContextVar("drops", default=True)


@contextmanager
def without_dropout() -> Iterator[None]:
    token = _drops.set(False)
    try:
        yield
    finally:
        _drops.reset(token)


def dense(
    x: Rows, weight: Tensor | None, bias: Tensor | None = None, *, relu: bool = False, dropout: float = 0.0
) -> Tensor:
    """dropout(relu(x @ weight.T + bias)), each part optional. Dropout is below 1.

    x is [rows, inputs] and weight [outputs, inputs]. The mask is seeded from torch's generator.
    """
    dropout = dropout if _drops.get() else 0.0
    if isinstance(x, Matrix):
        assert weight is not None
        x, weight = multiply(x, weight.t()), None
    x = as_tensor(x)
    if weight is not None and x.shape[1:] != weight.shape[1:]:
        raise ValueError(f"Rows of shape {list(x.shape)} do not fit a weight of shape {list(weight.shape)}.")
    if not x.is_cpu:
        x = F.linear(x, weight, bias) if weight is not None else x if bias is None else x + bias
        return activate_on_device(x, relu=relu, dropout=dropout)
    if weight is not None and torch.is_autocast_enabled("cpu"):
        x, weight = F.linear(x, weight).float(), None
    mask = dropout_mask(dropout, int(torch.randint(1 << 62, ())) if dropout else 0)
    if dropout and not relu:
        return _Dropout.apply(dense(x, weight, bias), mask)
    if weight is None and not relu:
        return x if bias is None else x + bias
    return _Dense.apply(x.float(), weight, bias, relu, mask)


def by_heads(x: Tensor, weight: Tensor) -> Tensor:
    """[rows, heads, outputs] from x [rows, heads, inputs] and weight [heads, outputs, inputs]."""
    if x.is_cpu and not torch.is_autocast_enabled("cpu"):
        return _ByHeads.apply(x, weight)
    return torch.einsum("nhf,hcf->nhc", x, weight)


class _ByHeads(torch.autograd.Function):
    """einsum would copy its operands and its result to put the heads first. BLAS takes the strides as they are."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        out = empty(len(x), *weight.shape[:2])
        for head, matrix in enumerate(weight):
            torch.mm(x[:, head], matrix.t(), out=out[:, head])
        ctx.save_for_backward(x, weight)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        x, weight = ctx.saved_tensors
        grad_x = empty(*x.shape)
        for head, matrix in enumerate(weight):
            torch.mm(grad[:, head], matrix, out=grad_x[:, head])
        return grad_x, torch.stack([grad[:, head].t() @ x[:, head] for head in range(len(weight))])


class _Dropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, mask: Mask) -> Tensor:
        ctx.mask = mask
        activation.drop(to_array(x), mask, (out := empty(*x.shape)).numpy())
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        activation.drop(to_array(grad), ctx.mask, (out := empty(*grad.shape)).numpy())
        return out, None


class _Dense(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, relu: bool, mask: Mask) -> Tensor:
        out = empty(len(x), x.shape[1] if weight is None else len(weight))
        shift = np.zeros(out.shape[1], np.float32) if bias is None else to_array(bias)
        ctx.mask, ctx.ours = mask, weight is not None and matmul.suits(len(x), x.shape[1], len(weight))
        if weight is not None and ctx.ours:
            matmul.linear(to_array(x), to_array(weight), shift, relu, mask, out.numpy())
        elif relu:
            product = x if weight is None else torch.mm(x, weight.t(), out=empty(*out.shape))
            activation.relu_dropout(to_array(product), shift, mask, out.numpy())
        elif weight is not None:
            torch.addmm(torch.from_numpy(shift), x, weight.t(), out=out)
        ctx.save_for_backward(None if weight is None else x, weight, out if relu else None)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, out = ctx.saved_tensors
        wants_x, wants_weight, wants_bias = ctx.needs_input_grad[:3]
        grad_x = empty(*x.shape) if wants_x and weight is not None else None
        if out is not None and ctx.ours:
            arrays = to_array(grad), to_array(out), ctx.mask, to_array(x), to_array(weight)
            sums = matmul.relu_linear_backward(*arrays, None if grad_x is None else grad_x.numpy())
            grad_weight, grad_bias = map(torch.from_numpy, sums)
            return grad_x, grad_weight, grad_bias if wants_bias else None, None, None

        if out is None:
            grad_bias = grad.sum(0)
        else:
            incoming, grad = to_array(grad), empty(*grad.shape)
            grad_bias = torch.from_numpy(
                activation.relu_dropout_backward(incoming, to_array(out), ctx.mask, grad.numpy())
            )
        if grad_x is not None:
            torch.mm(grad, weight, out=grad_x)
        weights = grad.t() @ x if wants_weight else None
        return grad if weight is None else grad_x, weights, grad_bias if wants_bias else None, None, None
