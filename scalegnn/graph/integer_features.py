"""Node features that the user gave as integers, such as the codes that an `nn.Embedding` looks up.

A graph's features are always a table of floats. That table holds small integers exactly, so a mark that they are
integers is enough. Only if it would change one of them are the integers kept a second time.
"""

from dataclasses import dataclass

import numpy as np

from scalegnn.graph.edge_features import EdgeFeatures, RowSource, narrowest_dtype, row_chunks
from scalegnn.graph.features import FeatureSource

_LARGEST_EXACT = 1 << 24  # float32 holds every integer up to this one


@dataclass(frozen=True)
class IntegerMark:
    """Says that rounding the graph's features gives the user's integers."""

    is_flat: bool


@dataclass(frozen=True, eq=False)
class RoundedFeatures:
    """The RowSource of features that have an IntegerMark."""

    features: FeatureSource
    is_flat: bool

    dtype = np.dtype(np.int64)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.features.shape

    def read(self, positions: np.ndarray) -> np.ndarray:
        with np.errstate(invalid="ignore"):  # the largest int64 becomes a float that is too large for int64
            return np.rint(self.features.read(positions)).astype(np.int64)

    def checksums(self) -> list[str]:
        """There are none, because the graph's fingerprint covers its features."""
        return []


def integers_of(x: np.ndarray) -> RowSource | IntegerMark | None:
    """What must be kept beside a float32 copy of `x` to give its integers back. None if `x` is not of integers."""
    if x.dtype.kind not in "iu":
        return None
    if x.size == 0 or max(-int(x.min()), int(x.max())) <= _LARGEST_EXACT:
        return IntegerMark(is_flat=x.ndim == 1)
    return EdgeFeatures(x.astype(narrowest_dtype(x), copy=False))


def dtype_beside(features: FeatureSource, integers: RowSource, order: np.ndarray | None = None) -> np.dtype | None:
    """The type in which to keep `integers` (those of `order`) beside `features`. None if a mark is enough."""
    dtype, are_equal = np.dtype(np.int8), True
    for exact, rounded in zip(row_chunks(integers, order), row_chunks(RoundedFeatures(features, False)), strict=True):
        dtype = np.promote_types(dtype, narrowest_dtype(exact))
        are_equal = are_equal and np.array_equal(exact, rounded)
    return None if are_equal else dtype


def integers_beside(features: FeatureSource, integers: RowSource | None) -> RowSource | IntegerMark | None:
    """What must be kept beside `features`, which are `integers` in some feature format, to give those back."""
    if integers is None:
        return None
    if (dtype := dtype_beside(features, integers)) is None:
        return IntegerMark(integers.is_flat)
    exact = np.concatenate([rows.astype(dtype) for rows in row_chunks(integers)])
    return EdgeFeatures(exact, is_flat=integers.is_flat)
