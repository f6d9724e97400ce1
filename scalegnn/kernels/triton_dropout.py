"""ReLU and dropout in Triton, with the masks of `activation.py`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from scalegnn.kernels.triton_numbers import draw, draw32
from scalegnn.kernels.triton_products import width_arguments


@triton.jit(do_not_specialize=["count", "groups", "least"])
def dropout_kernel(
    x: tl.tensor,
    gate: tl.tensor,
    key: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    least: tl.tensor,
    gain: tl.tensor,
    groups: tl.tensor,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    width = groups * GROUP
    rows = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    columns = (tl.program_id(1) * WIDE + tl.arange(0, WIDE))[None, :]
    places, inside = rows * width + columns, (rows < count) & (columns < width)
    values = tl.load(x + places, mask=inside, other=0).to(tl.float32) * gain
    if gate is not None:
        values = tl.where(tl.load(gate + places, mask=inside, other=0).to(tl.float32) <= 0, 0.0, values)
    if key is not None:
        values = tl.where(draw32(draw(tl.load(key), rows), columns).to(tl.int64) < least.to(tl.int64), 0.0, values)
    tl.store(out + places, values.to(out.dtype.element_ty), mask=inside)


def drop(x: Tensor, gate: Tensor | None, key: Tensor | None, least: int, gain: float) -> Tensor:
    out, sizes = torch.empty_like(x), width_arguments(x.shape[1], 128)
    rows = 2048 // sizes["WIDE"]
    dropout_kernel[(triton.cdiv(len(x), rows), triton.cdiv(x.shape[1], sizes["WIDE"]))](
        x, gate, key, out, len(x), least, gain, ROWS=rows, **sizes
    )
    return out
