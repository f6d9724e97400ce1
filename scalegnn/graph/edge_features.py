"""Features of edges, as in PyG's `edge_attr`: one row for each edge, in the order of the graph's topology."""

from typing import Protocol

import numpy as np

from scalegnn.errors import DataError

_CHECK_ELEMENTS = 1 << 22


class RowSource(Protocol):
    """Rows that reach a model in the type that the user gave them: edge features, or integer node features."""

    @property
    def shape(self) -> tuple[int, ...]:
        """(rows, width)"""

    @property
    def dtype(self) -> np.dtype:
        """What `read` gives: int64 if the user's values were integers, and otherwise float32."""

    @property
    def is_flat(self) -> bool:
        """Whether the user's array had one dimension. The width is then 1."""

    def read(self, positions: np.ndarray) -> np.ndarray:
        """A copy of the rows at `positions`, which the caller has checked: [len(positions), width]."""


class EdgeFeatures:
    """A RowSource over an array of one or two dimensions, in memory or mapped. The array is not copied."""

    def __init__(self, array: np.ndarray, *, is_flat: bool = False) -> None:
        self.is_flat = is_flat or array.ndim == 1
        self.array = array[:, None] if array.ndim == 1 else array
        self.shape: tuple[int, ...] = self.array.shape
        self.dtype = np.dtype(np.int64 if array.dtype.kind in "iu" else np.float32)

    def read(self, positions: np.ndarray) -> np.ndarray:
        return self.array.take(positions, axis=0).astype(self.dtype, copy=False)


def check_edge_features(values: np.ndarray, num_edges: int, where: str) -> None:
    """Make sure that `values` has a number, or a row of numbers, for each edge, and that float32 holds them."""
    if values.ndim not in (1, 2) or values.dtype.kind not in "biuf" or len(values) != num_edges:
        raise DataError(
            f"{where}: edge features must be numbers of shape [{num_edges}] or [{num_edges}, features], "
            f"not {values.dtype} {list(values.shape)}."
        )
    if values.dtype.kind != "f" or values.size == 0:
        return
    rows = values.reshape(num_edges, -1)
    step = max(1, _CHECK_ELEMENTS // rows.shape[1])
    for start in range(0, num_edges, step):
        with np.errstate(over="ignore"):
            finite = np.isfinite(rows[start : start + step].astype(np.float32, copy=False))
        if not finite.all():
            edge, column = np.argwhere(~finite)[0]
            raise DataError(
                f"{where}: edge {start + edge}, column {column} has the value {rows[start + edge, column]}. "
                "Replace it with a finite float32 number."
            )
