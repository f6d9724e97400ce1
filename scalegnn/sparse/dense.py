"""A linear map, bias, ReLU and dropout as one operation on reused buffers."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from scalegnn.kernels import activation
from scalegnn.sparse.tensors import empty, to_array

# The backward pass masks this many elements at a time, so that it needs no second full-size gradient.
_TILE_ELEMENTS = 1 << 22


def dense(
    x: Tensor, weight: Tensor | None, bias: Tensor | None = None, *, relu: bool = False, dropout: float = 0.0
) -> Tensor:
    """dropout(relu(x @ weight.T + bias)), each part optional. Dropout (below 1) needs `relu`.

    x is [rows, inputs] and weight [outputs, inputs]. The mask is seeded from torch's generator.
    """
    if weight is None and not relu:
        return x if bias is None else x + bias
    key = int(torch.randint(1 << 62, ())) if dropout else 0
    return _Dense.apply(x.float(), weight, bias, relu, dropout, key)


class _Dense(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, relu: bool, dropout: float, key: int
    ) -> Tensor:
        if weight is None:
            out = empty(*x.shape).copy_(x)
        else:
            out = torch.mm(x, weight.t(), out=empty(len(x), len(weight)))
        if relu:
            shift = np.zeros(out.shape[1], np.float32) if bias is None else to_array(bias)
            activation.relu_dropout(out.numpy(), shift, dropout, key)
        elif bias is not None:
            out += bias
        ctx.dropout = dropout
        ctx.save_for_backward(None if weight is None else x, weight, out if relu else None)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, out = ctx.saved_tensors
        wants_x, wants_weight, wants_bias = ctx.needs_input_grad[:3]
        grad_x = empty(*(grad if weight is None else x).shape) if wants_x or weight is None else None
        grad_weight = torch.zeros_like(weight) if wants_weight else None
        grad_bias = torch.zeros(grad.shape[1])
        step = max(1, _TILE_ELEMENTS // grad.shape[1])
        for start in range(0, len(grad), step):
            rows = slice(start, start + step)
            tile = grad[rows]
            if out is not None:
                masked = grad_x[rows] if weight is None and grad_x is not None else empty(*tile.shape)
                sums = activation.relu_dropout_backward(
                    to_array(tile), to_array(out[rows]), ctx.dropout, masked.numpy()
                )
                tile = masked
                grad_bias += torch.from_numpy(sums)
            elif wants_bias:
                grad_bias += tile.sum(0)
            if grad_weight is not None:
                grad_weight.addmm_(tile.t(), x[rows])
            if grad_x is not None and weight is not None:
                torch.mm(tile, weight, out=grad_x[rows])
        return grad_x if wants_x else None, grad_weight, grad_bias if wants_bias else None, None, None, None
