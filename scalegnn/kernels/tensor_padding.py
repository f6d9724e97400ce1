"""Blocks of a fixed shape, for which the host need not learn any size from the device.

A padded block is a valid block. Its real targets, edges and sources come first, and at least one target and one source
are padding. The edges that are left over belong to the padding targets, in equal shares. No real target reads a padding
row, so a layer needs to know nothing of this: it computes some rows in vain, and those get a gradient of zero.

The number of real rows is a tensor on the device. It is -1 once something has not fitted, in this block and in all that
are made from it. Such a block is still safe to compute on, but its results mean nothing.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from scalegnn.kernels import triton_examples
from scalegnn.kernels.index_ops import lengths
from scalegnn.kernels.tensor_indices import relabel, take
from scalegnn.kernels.triton_support import triton_kernel


@triton_kernel("scalegnn.kernels.triton_padding:pad_edges", triton_examples.pad_edges)
def pad_edges(
    offsets: Tensor, positions: Tensor, degrees: Tensor, indices: Tensor, real_rows: Tensor
) -> tuple[Tensor, ...]:
    """From what `sample_rows` chose to a block's indptr, positions, sources, scale and number of real rows.

    With 2 real rows of 4, and room for 7 edges, the offsets [0, 2, 3, 3, 3] become [0, 2, 3, 5, 7].
    """
    count, room = len(degrees), len(positions)
    reported = int(real_rows) if offsets[-1] <= room else -1
    real, rows = max(reported, 0), torch.arange(count + 1, device=offsets.device)
    edges = int(offsets[real])
    indptr = torch.where(rows < real, offsets, edges + (room - edges) * (rows - real) // (count - real))
    positions = torch.cat([positions[:edges], torch.arange(edges, room, device=offsets.device) % len(indices)])
    scale = torch.where(rows[:-1] < real, degrees / lengths(offsets).clamp(min=1), 0)
    return indptr, positions, take(indices, positions), scale, torch.full_like(real_rows, reported)


@triton_kernel("scalegnn.kernels.triton_padding:relabel_padded", triton_examples.relabel_padded)
def relabel_padded(
    known: Tensor, ids: Tensor, indptr: Tensor, real_rows: Tensor, limit: int, room: int
) -> tuple[Tensor, ...]:
    """`relabel` for a padded block's targets and sources.

    Returns the distinct ids padded to `room`, the numbers of `ids` and of `known`, and the count of real distinct ids.
    """
    real = max(int(real_rows), 0)
    edges = int(indptr[real])
    distinct, numbers = relabel(known[:real], ids[:edges], limit)
    numbers = torch.cat([numbers, torch.arange(edges, len(ids), dtype=ids.dtype, device=ids.device)]) % room
    reported = len(distinct) if len(distinct) < room and real_rows >= 0 else -1
    rows = torch.arange(len(known), device=ids.device)
    return F.pad(distinct, (0, room - len(distinct))), numbers, rows, torch.full_like(real_rows, reported)
