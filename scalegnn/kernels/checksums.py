"""A short checksum for each row, for stores that hand out single rows."""

import numpy as np

from scalegnn.kernels.jit import kernel
from scalegnn.kernels.random import draw


@kernel
def _checksums(rows: np.ndarray, width: int, ids: np.ndarray, out: np.ndarray) -> None:
    factors = np.empty(width, np.uint32)
    for c in range(width):
        factors[c] = np.uint32(draw(1, c)) | np.uint32(1)
    for i in range(len(rows)):
        row, total = rows[i], np.uint32(draw(2, ids[i]))
        for c in range(width):
            total = np.uint32(total + np.uint32(factors[c] * np.uint32(row[c])))
        out[i] = total


def checksums(rows: np.ndarray, width: int, ids: np.ndarray) -> np.ndarray:
    """uint8 [rows, 4], from each row's id and its first `width` bytes. Any one changed byte changes it."""
    _checksums(rows, width, ids.astype(np.int64, copy=False), out := np.empty(len(rows), "<u4"))
    return out.view(np.uint8).reshape(-1, 4)
