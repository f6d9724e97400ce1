"""Facts about a square CSR matrix as a graph, each in one pass."""

import numpy as np

from scalegnn.kernels.jit import inline, kernel, prefetch
from scalegnn.kernels.threads import run_parallel


@inline
def _root(parent: np.ndarray, i: int) -> int:
    while parent[i] != i:
        parent[i] = parent[parent[i]]
        i = parent[i]
    return i


@kernel
def components(indptr: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """The lowest row of each row's component, whatever the edges' direction. SciPy's would copy the edges."""
    parent = np.arange(len(indptr) - 1).astype(indices.dtype)
    for i in range(len(parent)):
        root = _root(parent, i)
        for e in range(indptr[i], indptr[i + 1]):
            prefetch(parent, indices[min(e + 24, len(indices) - 1)] * parent.itemsize)
            other = _root(parent, indices[e])
            parent[max(root, other)], root = min(root, other), min(root, other)
    for i in range(len(parent)):
        parent[i] = parent[parent[i]]
    return parent


@kernel
def tally(indptr: np.ndarray, indices: np.ndarray, classes: np.ndarray) -> tuple[int, int, int]:
    """The self-loops; and of the other entries, those with a class at both ends and those with the same one."""
    loops = known = same = 0
    for i in range(len(indptr) - 1):
        for e in range(indptr[i], indptr[i + 1]):
            loops += 1 if indices[e] == i else 0
        for e in range(indptr[i], indptr[i + 1] if len(classes) and classes[i] >= 0 else 0):
            other = classes[indices[e]] if indices[e] != i else -1
            known += 1 if other >= 0 else 0
            same += 1 if other == classes[i] else 0
    return loops, known, same


@kernel
def _profile(start: int, stop: int, indptr: np.ndarray, indices: np.ndarray, x: np.ndarray, out: np.ndarray) -> None:
    for i in range(start, stop):
        low, high, total, squares, count = np.inf, -np.inf, 0.0, 0.0, indptr[i + 1] - indptr[i]
        for e in range(indptr[i], indptr[i + 1]):
            prefetch(x, 4 * indices[min(e + 32, len(indices) - 1)])
            value = np.float64(x[indices[e]])
            low, high, total, squares = min(low, value), max(high, value), total + value, squares + value * value
        if count:
            out[i, 0], out[i, 1], out[i, 2] = low, high, total / count
            out[i, 3] = np.sqrt(max(0.0, squares / count - (total / count) ** 2))


def neighbour_profile(indptr: np.ndarray, indices: np.ndarray, x: np.ndarray) -> np.ndarray:
    """The least, the largest, the mean and the spread of `x` over each row's ids; zeros for an empty row."""
    out = np.zeros((len(x), 4), np.float32)
    run_parallel(_profile, len(x), indptr, indices, x.astype(np.float32), out, work=len(indices))
    return out
