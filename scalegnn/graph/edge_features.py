"""Features of edges, as in PyG's `edge_attr`: one row for each edge, in the order of the graph's topology."""

from collections.abc import Iterator
from typing import Protocol

import numpy as np

from scalegnn.errors import DataError
from scalegnn.graph.arrays import checksums
from scalegnn.progress import warn

_CHECK_ELEMENTS = 1 << 22
INTEGER_DTYPES = ("int8", "int16", "int32", "int64")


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

    def checksums(self) -> list[str]:
        """Equal for equal rows, in memory and stored."""


class EdgeFeatures:
    """A RowSource over an array of one or two dimensions, in memory or mapped. The array is not copied."""

    def __init__(self, array: np.ndarray, *, is_flat: bool = False, known_checksums: list[str] | None = None) -> None:
        self.is_flat = is_flat or len(array.shape) == 1
        self.array = array[:, None] if len(array.shape) == 1 else array
        self._checksums = known_checksums
        self.shape: tuple[int, ...] = self.array.shape
        self.dtype = np.dtype(np.int64 if array.dtype.kind in "iu" else np.float32)

    def read(self, positions: np.ndarray) -> np.ndarray:
        return self.array.take(positions, axis=0).astype(self.dtype, copy=False)

    def checksums(self) -> list[str]:
        if self._checksums is None:
            self._checksums = checksums(np.ascontiguousarray(self.array))
        return self._checksums


def as_given(source: RowSource, positions: np.ndarray) -> np.ndarray:
    """The rows at `positions`, with one dimension if the user's array had one."""
    rows = source.read(positions)
    return rows[:, 0] if source.is_flat else rows


def held_dtype(source: RowSource) -> np.dtype:
    """The type that the rows are held in. For integers it may be narrower than the one that they are read in."""
    return source.array.dtype if isinstance(source, EdgeFeatures) else source.dtype


def held_bytes(source: RowSource | None) -> int:
    return 0 if source is None else source.shape[0] * source.shape[1] * held_dtype(source).itemsize


def narrowest_dtype(values: np.ndarray) -> np.dtype:
    """What to hold `values` in: the narrowest type that holds them if they are integers, and otherwise float32."""
    if values.dtype.kind not in "iu":
        return np.dtype(np.float32)
    low, high = int(values.min(initial=0)), int(values.max(initial=0))
    fitting = (name for name in INTEGER_DTYPES if np.iinfo(name).min <= low and high <= np.iinfo(name).max)
    return np.dtype(next(fitting, "int64"))


def row_chunks(source: RowSource, order: np.ndarray | None = None) -> Iterator[np.ndarray]:
    """All rows, or those of `order`, in one chunk or more."""
    count, step = source.shape[0] if order is None else len(order), max(1, _CHECK_ELEMENTS // max(1, source.shape[1]))
    for start in range(0, max(1, count), step):
        yield source.read(np.arange(start, min(start + step, count)) if order is None else order[start : start + step])


def usable_edge_attr(values: np.ndarray, num_edges: int, where: str) -> bool:
    """Many models never read `edge_attr`, so one that cannot be used does not keep its graph from loading."""
    try:
        check_edge_features(values, num_edges, where)
    except DataError as error:
        warn(f"The edge_attr is left out. {error}")
        return False
    return values.ndim == 1 or values.shape[1] > 0


def check_edge_features(values: np.ndarray, num_edges: int, where: str, first_edge: int = 0) -> None:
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
            value = rows[start + edge, column]
            raise DataError(
                f"{where}: edge {first_edge + start + edge}, column {column} has the value {value}. "
                "Replace it with a finite float32 number."
            )
