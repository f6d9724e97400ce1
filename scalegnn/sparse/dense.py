"""A linear map, bias, ReLU and dropout as one operation on reused buffers."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from scalegnn.kernels import activation, matmul
from scalegnn.kernels.activation import Mask, dropout_mask
from scalegnn.kernels.ledger import counting
from scalegnn.kernels.matmul_backward import linear_backward
from scalegnn.sparse.matrix import Matrix, Rows, as_tensor, multiply
from scalegnn.sparse.on_device import activate_on_device
from scalegnn.sparse.tensors import empty, to_array

_drops: ContextVar[bool] = ContextVar("drops", default=True)
_holds_outputs: ContextVar[bool] = ContextVar("holds_outputs", default=False)


@contextmanager
def holding_outputs() -> Iterator[None]:
    """A GPU keeps a ReLU's output for the backward pass. In this block so does a CPU, to count a GPU's memory."""
    token = _holds_outputs.set(True)
    try:
        yield
    finally:
        _holds_outputs.reset(token)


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

    x is [rows, inputs] and weight [outputs, inputs]. A weight of [heads, outputs, inputs] maps each head's own columns
    of x to its own columns of the result. The mask is seeded from torch's generator.
    """
    dropout = dropout if _drops.get() else 0.0
    if weight is not None and bias is not None and bias.shape != (outputs := weight.shape[:-1].numel(),):
        bias = bias.expand(1, outputs)[0]  # F.linear broadcasts it, but the kernels read a number for each output
    if isinstance(x, Matrix):
        assert weight is not None
        x, weight = multiply(x, weight.t()), None
    x = as_tensor(x)
    if weight is not None and x.shape[1:] != (weight.shape[-1] * (len(weight) if weight.dim() == 3 else 1),):
        raise ValueError(f"Rows of shape {list(x.shape)} do not fit a weight of shape {list(weight.shape)}.")
    if not x.is_cpu:
        return activate_on_device(_by_torch(x, weight, bias), relu=relu, dropout=dropout)
    mask = dropout_mask(dropout, int(torch.randint(1 << 62, ())) if dropout else 0)
    if dropout and not relu:
        return _Dropout.apply(dense(x, weight, bias), mask)
    if weight is not None:
        heads = weight if weight.dim() == 3 else weight[None]
        if matmul.suits(len(x), heads.shape[2], heads.shape[1]):
            return _Dense.apply(x.float(), heads, bias, relu, mask)
        if torch.is_autocast_enabled("cpu"):
            x = _by_torch(x, weight, None).float()
        else:
            x, bias = as_tensor(_LibraryProduct.apply(x.float(), heads, bias)), None
    if relu:
        return _Activation.apply(x.float(), bias, mask)
    return x if bias is None else x + bias


def _by_torch(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    if weight is not None and weight.dim() == 2:
        return F.linear(x, weight, bias)
    if weight is not None:
        x = torch.einsum("nhf,hcf->nhc", x.reshape(len(x), *weight.shape[::2]), weight).flatten(1)
    return x if bias is None else x + bias


class _LibraryProduct(torch.autograd.Function):
    """torch's matmul, into reused buffers. einsum would copy its operands to put the heads first."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        (heads, outputs, inputs), out = weight.shape, empty(len(x), len(weight) * weight.shape[1])
        rows, results = x.unflatten(1, (heads, inputs)), out.unflatten(1, (heads, outputs))
        for head, matrix in enumerate(weight):
            torch.mm(rows[:, head], matrix.t(), out=results[:, head])
        ctx.save_for_backward(rows, weight)
        return out if bias is None else out.add_(bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (rows, weight), (wants_x, _, wants_bias) = ctx.saved_tensors, ctx.needs_input_grad
        by_head, grad_x = grad.unflatten(1, weight.shape[:2]), None
        if wants_x:
            grad_x = empty(*rows.shape)
            for head, matrix in enumerate(weight):
                torch.mm(by_head[:, head], matrix, out=grad_x[:, head])
        grad_weight = torch.empty(weight.shape)
        for head, result in enumerate(grad_weight):
            torch.mm(by_head[:, head].t(), rows[:, head], out=result)
        return None if grad_x is None else grad_x.flatten(1), grad_weight, grad.sum(0) if wants_bias else None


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


class _Activation(torch.autograd.Function):
    """Bias, ReLU and dropout."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor | None, mask: Mask) -> Tensor:
        out, ctx.mask = empty(*x.shape), mask
        activation.relu_dropout(to_array(x), _shift(bias, x.shape[1]), mask, out.numpy())
        ctx.save_for_backward(out)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        (out,), grad_x = ctx.saved_tensors, empty(*grad.shape)
        sums = activation.relu_dropout_backward(to_array(grad), to_array(out), ctx.mask, grad_x.numpy())
        return grad_x, torch.from_numpy(sums) if ctx.needs_input_grad[1] else None, None


class _Dense(torch.autograd.Function):
    """Of its output it keeps only a bit a number, so the output's buffer is free again once it has been read."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, relu: bool, mask: Mask) -> Tensor:
        out = empty(len(x), len(weight) * weight.shape[1])
        with counting(None) if _holds_outputs.get() else nullcontext():  # a GPU has the output in place of the bits
            live = matmul.room_for_bits(*out.shape) if relu and any(ctx.needs_input_grad) else matmul.NO_BITS
        ctx.activation = matmul.Activation(_shift(bias, out.shape[1]), relu, mask, live)
        ctx.bf16 = torch.is_autocast_enabled("cpu")
        matmul.linear(to_array(x), to_array(weight), ctx.activation, out.numpy(), bf16=ctx.bf16)
        ctx.save_for_backward(x, weight, out if relu and _holds_outputs.get() else None)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = map(to_array, ctx.saved_tensors[:2])
        grad_x = empty(*x.shape) if ctx.needs_input_grad[0] else None
        room = None if grad_x is None else grad_x.numpy()
        sums = linear_backward(to_array(grad), x, weight, ctx.activation, room, bf16=ctx.bf16)
        grad_weight, grad_bias = map(torch.from_numpy, sums)
        return grad_x, grad_weight, grad_bias if ctx.needs_input_grad[2] else None, None, None


def _shift(bias: Tensor | None, width: int) -> np.ndarray:
    return np.zeros(width, np.float32) if bias is None else to_array(bias)
