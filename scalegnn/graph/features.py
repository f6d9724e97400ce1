"""The read interface for node features."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from scalegnn.errors import DataError
from scalegnn.kernels import buffers, products

_CHECK_ELEMENTS = 1 << 22


class FeatureSource(Protocol):
    @property
    def shape(self) -> tuple[int, ...]:
        """(nodes, features)"""

    @property
    def array(self) -> np.ndarray | None:
        """All rows, if they are local: kernels then read them in place and nothing is gathered."""

    def read(self, ids: np.ndarray) -> np.ndarray:
        """The float32 rows of `ids`, which the caller has checked."""


@dataclass(frozen=True, eq=False)
class ArrayFeatures:
    """Features in one C-ordered float32 array, in memory or mapped."""

    array: np.ndarray

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape

    def read(self, ids: np.ndarray) -> np.ndarray:
        out = buffers.empty(len(ids), self.shape[1])
        products.gather(self.array, ids, out)
        return out


def checked_rows(rows: np.ndarray, where: str, first_node: int = 0) -> np.ndarray:
    """Feature rows as a C-ordered float32 matrix of finite values; a copy only where it must be."""
    if rows.ndim == 1:
        rows = rows[:, None]
    if rows.ndim != 2 or rows.dtype.kind not in "biuf":
        raise DataError(
            f"{where}: features must be numbers of shape [nodes, features], not {rows.dtype} {list(rows.shape)}."
        )
    with np.errstate(over="ignore"):
        out = np.ascontiguousarray(rows, np.float32)
    step = max(1, _CHECK_ELEMENTS // max(1, out.shape[1]))
    for start in range(0, len(out), step):
        finite = np.isfinite(out[start : start + step])
        if not finite.all():
            row, column = np.argwhere(~finite)[0]
            raise DataError(
                f"{where}: node {first_node + start + row}, column {column} has the feature value "
                f"{rows[start + row, column]}. Replace it with a finite float32 number."
            )
    return out
