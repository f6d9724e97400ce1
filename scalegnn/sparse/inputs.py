"""Features as an input layer takes them: where they lie, gathered, or as sparse rows."""

import numpy as np
import torch
from torch import Tensor

from scalegnn.embeddings.features import LearnedFeatures
from scalegnn.graph.features import ArrayFeatures, SparseFeatures
from scalegnn.graph.untyped import JoinedFeatures
from scalegnn.hardware.features import DeviceFeatures, RowSource
from scalegnn.kernels.index_ops import Array
from scalegnn.kernels.sample import sample_rows, take
from scalegnn.sparse.matrix import Matrix, select_rows
from scalegnn.sparse.tensors import to_tensor

# Against a dense matmul, a non-zero costs about this many elements, its backward pass included.
_SPARSE_COST = 10


def projection_share(features: RowSource) -> float:
    """The cost of multiplying these features by weights, over that of dense ones."""
    return min(1.0, _SPARSE_COST * features.density) if isinstance(features, SparseFeatures) else 1.0


def rows_to_project(features: RowSource, ids: Array | None) -> Tensor | Matrix:
    """The rows of `ids`, or all rows, for `dense` to multiply: sparse where that is the cheaper."""
    if isinstance(features, SparseFeatures) and projection_share(features) < 1:
        if ids is None:
            return Matrix(features.indptr, features.indices, features.values, features.width)
        indptr, places, _ = sample_rows(features.indptr, ids, -1, 0)
        return Matrix(indptr, take(features.indices, places), take(features.values, places), features.width)
    if ids is None and isinstance(features, ArrayFeatures) and features.format == "fp32":
        return to_tensor(features.array)
    if ids is None and isinstance(features, DeviceFeatures):
        return features.widen(features.array)
    return read_rows(features, ids)


def read_rows(features: RowSource, ids: Array | None) -> Tensor:
    """The dense rows of `ids`, or all rows, on the device that the source delivers to."""
    if isinstance(features, JoinedFeatures):  # a part may be learned, and then its rows have a gradient
        if ids is None:
            return torch.cat([read_rows(part, None) for part in features.parts])
        own, order = features.split(ids)
        return select_rows(torch.cat(list(map(read_rows, features.parts, own))), order)
    ids = np.arange(features.shape[0]) if ids is None else ids
    return features.lookup(ids) if isinstance(features, LearnedFeatures) else to_tensor(features.read(ids))
