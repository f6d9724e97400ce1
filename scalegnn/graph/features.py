"""The read interface for node features, and the two ways to hold them locally."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from scalegnn.errors import DataError
from scalegnn.graph.ids import check_ids, check_offsets
from scalegnn.kernels import buffers, narrow, products
from scalegnn.kernels.sample import sample_rows

_CHECK_ELEMENTS = 1 << 22
# NumPy has no bfloat16, so its bits are held as uint16.
DTYPES = {"fp32": "float32", "fp16": "float16", "bf16": "uint16", "int8": "int8"}


class FeatureSource(Protocol):
    @property
    def shape(self) -> tuple[int, ...]:
        """(nodes, features)"""

    @property
    def format(self) -> str:
        """One of `options.FEATURE_FORMATS`."""

    @property
    def arrays(self) -> dict[str, np.ndarray]:
        """What is stored, by name."""

    def read(self, ids: np.ndarray) -> np.ndarray:
        """The float32 rows of `ids`, which the caller has checked."""

    def rows(self, ids: np.ndarray) -> "LocalFeatures":
        """The rows of `ids`, in the format that they are stored in."""


@dataclass(frozen=True, eq=False)
class ArrayFeatures:
    """Features in one C-ordered array, in memory or mapped. Kernels read it in place, and widen it as they go.

    For int8, a value is `code * affine[0, column] + affine[1, column]`.
    """

    array: np.ndarray
    affine: np.ndarray = field(default_factory=lambda: narrow.NO_AFFINE)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape

    @property
    def format(self) -> str:
        return next(name for name, dtype in DTYPES.items() if dtype == self.array.dtype)

    @property
    def arrays(self) -> dict[str, np.ndarray]:
        return {"features": self.array} | ({"feature_affine": self.affine} if len(self.affine) else {})

    def __len__(self) -> int:
        return len(self.array)

    def read(self, ids: np.ndarray) -> np.ndarray:
        out = buffers.empty(len(ids), self.shape[1])
        products.gather(self.array, ids, out, self.affine)
        return out

    def rows(self, ids: np.ndarray) -> "ArrayFeatures":
        return ArrayFeatures(self.array[ids], self.affine)


@dataclass(frozen=True, eq=False)
class SparseFeatures:
    """Features as a CSR matrix, such as bags of words. Entries for the same column add up."""

    indptr: np.ndarray  # int64 [nodes + 1]
    indices: np.ndarray  # int32
    values: np.ndarray  # float32
    width: int

    format = "sparse"

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.indptr) - 1, self.width

    @property
    def arrays(self) -> dict[str, np.ndarray]:
        return {"feature_indptr": self.indptr, "feature_indices": self.indices, "feature_values": self.values}

    @property
    def density(self) -> float:
        return len(self.indices) / max(1, self.shape[0] * self.width)

    def read(self, ids: np.ndarray) -> np.ndarray:
        out = buffers.empty(len(ids), self.width)
        narrow.expand((self.indptr, self.indices, self.values), ids, out)
        return out

    def rows(self, ids: np.ndarray) -> "SparseFeatures":
        indptr, positions, _ = sample_rows(self.indptr, ids, -1, 0)
        return SparseFeatures(indptr, self.indices[positions], self.values[positions], self.width)

    def check_offsets(self, where: str) -> None:
        check_offsets(self.indptr, len(self.indices), f"{where}: the features' offsets")

    def check(self, where: str) -> None:
        """Make sure that no kernel can be led out of bounds, and that every value is finite."""
        self.check_offsets(where)
        try:
            check_ids(self.indices, self.width, where)
        except DataError as error:
            raise DataError(f"{where}: a feature's column is not among the {self.width} that there are.") from error
        for start in range(0, len(self.values), _CHECK_ELEMENTS):
            if len(wrong := start + np.flatnonzero(~np.isfinite(self.values[start : start + _CHECK_ELEMENTS]))):
                node = int(np.searchsorted(self.indptr, wrong[0], "right")) - 1
                raise _not_finite(where, node, self.indices[wrong[0]], self.values[wrong[0]])


LocalFeatures = ArrayFeatures | SparseFeatures
# A chunk of checked float32 rows on its way to be stored.
Rows = np.ndarray | SparseFeatures


class RemoteFeatures(ABC):
    """Features that are not at hand. The arrays of `stored` tell only shapes and types."""

    def __init__(self, stored: LocalFeatures) -> None:
        self.stored, self.shape, self.format, self.arrays = stored, stored.shape, stored.format, stored.arrays

    @abstractmethod
    def rows(self, ids: np.ndarray) -> LocalFeatures: ...

    def read(self, ids: np.ndarray) -> np.ndarray:
        return self.rows(ids).read(np.arange(len(ids)))


def row_arrays(features: FeatureSource) -> dict[str, np.ndarray]:
    """The arrays that grow with the rows."""
    return {name: array for name, array in features.arrays.items() if name != "feature_affine"}


def affine_of(features: FeatureSource) -> np.ndarray:
    return features.arrays.get("feature_affine", narrow.NO_AFFINE)


def from_arrays(arrays: Mapping[str, np.ndarray], width: int, affine: np.ndarray) -> LocalFeatures:
    """The inverse of `row_arrays`."""
    if "features" in arrays:
        return ArrayFeatures(arrays["features"], affine)
    return SparseFeatures(arrays["feature_indptr"], arrays["feature_indices"], arrays["feature_values"], width)


def _not_finite(where: str, node: int, column: int, value: float) -> DataError:
    return DataError(
        f"{where}: node {node}, column {column} has the feature value {value}. Replace it with a finite float32 number."
    )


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
    chunk_rows = max(1, _CHECK_ELEMENTS // max(1, out.shape[1]))
    for start in range(0, len(out), chunk_rows):
        finite = np.isfinite(out[start : start + chunk_rows])
        if not finite.all():
            row, column = np.argwhere(~finite)[0]
            raise _not_finite(where, first_node + start + row, column, rows[start + row, column])
    return out


def checked_sparse(
    indptr: np.ndarray, indices: np.ndarray, values: np.ndarray, width: int, where: str
) -> SparseFeatures:
    with np.errstate(over="ignore"):
        arrays = indptr.astype(np.int64), indices, values.astype(np.float32)
    SparseFeatures(*arrays, width).check(where)
    if width >= 2**31:
        raise DataError(f"{where}: there are {width} feature columns. Hash them into fewer than 2^31.")
    return SparseFeatures(arrays[0], indices.astype(np.int32), arrays[2], width)
