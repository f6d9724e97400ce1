"""Node features that the user gave as integers, such as the codes that an `nn.Embedding` looks up.

A graph's features are always a table of floats. That table holds small integers exactly, so a mark that they are
integers is enough. Only if it would change one of them are the integers kept a second time.
"""

from dataclasses import dataclass

import numpy as np

from scalegnn.graph.edge_features import EdgeFeatures, RowSource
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
        return np.rint(self.features.read(positions)).astype(np.int64)


def integers_of(x: np.ndarray) -> RowSource | IntegerMark | None:
    """What must be kept beside a float32 copy of `x` to give its integers back. None if `x` is not of integers."""
    if x.dtype.kind not in "iu":
        return None
    if x.size == 0 or max(-int(x.min()), int(x.max())) <= _LARGEST_EXACT:
        return IntegerMark(is_flat=x.ndim == 1)
    return EdgeFeatures(x)
