"""Dropout whose mask is a function of a key, the row and the column, as on the host. So padding does not change it."""

import torch
from torch import Tensor

from scalegnn.kernels import triton_examples
from scalegnn.kernels.tensor_indices import draw, draw32
from scalegnn.kernels.triton_support import triton_kernel


@triton_kernel("scalegnn.kernels.triton_dropout:drop", triton_examples.drop)
def drop(x: Tensor, gate: Tensor | None, key: Tensor | None, least: int, gain: float) -> Tensor:
    """x * gain, but 0 where `gate` is not above 0, and where the draw for `key` is below `least`."""
    out = (x.float() * gain).to(x.dtype)
    if gate is not None:
        out = out.masked_fill(gate <= 0, 0)
    if key is not None:
        rows, columns = (torch.arange(size, device=x.device) for size in x.shape)
        out = out.masked_fill(draw32(draw(key, rows)[:, None], columns) < least, 0)
    return out
