"""Merging nodes whose propagated features agree, class by class.

A convolution gives such nodes nearly the same rows, so merging them changes its output least (ConvMatch, Dickens et
al. 2024). Clustering within each class keeps labels pure, and is far cheaper (CGC, Gao et al. 2025).
"""

from collections.abc import Iterator

import numpy as np

from scalegnn.coarsening.pooling import Groups
from scalegnn.graph.arrays import scratch_array
from scalegnn.graph.data import GraphData
from scalegnn.graph.encoding import dense_chunks
from scalegnn.graph.features import ArrayFeatures
from scalegnn.graph.topology import Topology
from scalegnn.kernels import csr, products
from scalegnn.kernels.bisection import bisect
from scalegnn.kernels.merging import keep_heaviest
from scalegnn.kernels.sample import offsets_of, take

# These were chosen on the validation nodes of Amazon Computers and synthetic:products.
_WIDTH, _FANOUT = 128, 48
# Contraction leaves most pairs of nodes with some light edge, which costs a step as much as a heavy one.
_WEIGHT_KEPT, _MOST_NEIGHBOURS = 0.98, 32
# In a large graph only some nodes are merged: so many for each coarse node, within the bounds.
_MEMBERS, _LEAST_MEMBERS, _LEAST_POOL, _USUAL_POOL = 16, 3, 1 << 16, 1 << 19
_ROWS_AT_ONCE, _ROWS_TO_FIT, _VALUES_TO_FIT = 1 << 15, 1 << 16, 1 << 24


def _pool(nodes: int, labelled: np.ndarray, count: int, random: np.random.Generator) -> np.ndarray:
    """The nodes to merge. Up to half are training nodes, and the others are their surroundings."""
    size = max(_LEAST_POOL, _LEAST_MEMBERS * count, min(_MEMBERS * count, _USUAL_POOL))
    if 2 * size >= nodes:
        return np.arange(nodes)
    priority = random.random(nodes, np.float32)
    priority[random.permutation(labelled)[: size // 2]] = -1
    return np.sort(np.argpartition(priority, size)[:size])


def _narrow(graph: GraphData, random: np.random.Generator) -> ArrayFeatures:
    """The features, on their main axes if they are wide. With none, random ones, which propagation makes local."""
    features, (nodes, width) = graph.features, graph.features.shape
    if isinstance(features, ArrayFeatures) and 0 < width <= _WIDTH:
        return features
    axes = np.eye(width, dtype=np.float32) if width <= _WIDTH else None
    if axes is None:
        some = features.read(np.sort(random.permutation(nodes)[: max(2 * _WIDTH, _VALUES_TO_FIT // width)]))
        axes = random.standard_normal((width, _WIDTH), np.float32)
        for _ in range(2):
            axes = np.linalg.qr(some.T @ (some @ axes))[0]
    out, done = scratch_array(nodes * (axes.shape[1] or 16), np.float32).reshape(nodes, -1), 0
    for rows in dense_chunks(features):
        out[done : done + len(rows)] = rows @ axes if width else random.standard_normal((len(rows), out.shape[1]))
        done += len(rows)
    return ArrayFeatures(out)


def _averaged(graph: GraphData, pool: np.ndarray, x: ArrayFeatures, places: np.ndarray | None, key: int) -> np.ndarray:
    """For each of `pool`, the mean over itself and some neighbours. With `places`, x has rows only for the pool."""
    out = scratch_array(len(pool) * x.shape[1], np.float32).reshape(len(pool), -1)
    for start in range(0, len(pool), _ROWS_AT_ONCE):
        edges = graph.topology.rows(targets := pool[start : start + _ROWS_AT_ONCE], _FANOUT, key)
        indptr, indices = edges.indptr, edges.indices
        if places is not None:
            (indptr, indices, _), targets = csr.keep_known(indptr, indices, None, places), take(places, targets)
        shares = 1 / (np.diff(indptr) + 1)
        indptr, indices, values = csr.append_to_rows(indptr, indices, csr.NO_VALUES, shares, targets, shares)
        products.spmm(indptr, indices, values, x.array, out[start : start + _ROWS_AT_ONCE], x.affine)
    return out


def _classes(x: np.ndarray, labelled: np.ndarray, y: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """The labels `y` of the rows `labelled`, and for the others a guess by ridge regression. They count from 0."""
    y = np.unique(y, return_inverse=True)[1]
    some = random.permutation(len(labelled))[:_ROWS_TO_FIT]
    mean = x[labelled[some]].mean(0)
    rows, sums = (x[labelled[some]] - mean).astype(np.float64), np.zeros((y.max() + 1, x.shape[1]))
    gram, counts = rows.T @ rows, np.bincount(y[some], minlength=len(sums))
    starts, order = csr.group(y[some], len(sums))
    sums[counts > 0] = np.add.reduceat(rows[order], starts[:-1][counts > 0])
    ridge = (np.trace(gram) / len(rows) + 1e-12) * np.eye(len(gram))
    weights = np.linalg.solve(gram + ridge, sums.T).astype(np.float32)
    shift, size = (counts / len(rows) - mean @ weights).astype(np.float32), max(1, _VALUES_TO_FIT // 4 // len(sums))
    classes = np.concatenate([(x[at : at + size] @ weights + shift).argmax(1) for at in range(0, len(x), size)])
    classes[labelled] = y
    return classes


def _shares(sizes: np.ndarray, count: int) -> np.ndarray:
    """The offsets of each class's coarse nodes: at least one, and at most one a member."""
    spare = np.cumsum(np.r_[0, sizes - 1]) * (count - len(sizes)) // max(1, sizes.sum() - len(sizes))
    return spare + np.arange(len(sizes) + 1)


class _PrunedGroups(Groups):
    def edges(self, topology: Topology) -> Iterator[Topology]:
        """Only the heaviest edges of each group."""
        first = 0
        for chunk in super().edges(topology):
            edges = np.diff(chunk.indptr), chunk.indices, chunk.weights_or_empty
            degrees, sources, weights = keep_heaviest(*edges, first, _WEIGHT_KEPT, _MOST_NEIGHBOURS)
            yield Topology(offsets_of(degrees), sources, weights)
            first += len(degrees)


def by_features(graph: GraphData, labelled: np.ndarray, count: int, random: np.random.Generator) -> Groups:
    pool, labels = _pool(graph.num_nodes, labelled, count, random), graph.labels
    places = np.full(graph.num_nodes, -1, graph.topology.indices.dtype)
    places[pool] = np.arange(len(pool))
    x = _averaged(graph, pool, _narrow(graph, random), None, int(random.integers(1 << 62)))
    x = _averaged(graph, pool, ArrayFeatures(x), places, int(random.integers(1 << 62)))
    # Without this, long rows would only be told from short ones.
    x /= np.sqrt(np.einsum("ij,ij->i", x, x)).clip(min=1e-20)[:, None]
    classes, labelled = np.zeros(len(pool), np.int64), labelled[places[labelled] >= 0]
    if labels is not None and labels.has_classes and 0 < len(np.unique(labels.read(labelled))) <= count:
        classes = _classes(x, places[labelled], labels.read(labelled), random)
    starts, order = csr.group(classes, int(classes.max()) + 1)
    mapping = np.full(graph.num_nodes, -1)
    mapping[pool] = bisect(x, order, starts, _shares(np.diff(starts), count))
    return _PrunedGroups(mapping, count)
