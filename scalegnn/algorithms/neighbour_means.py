"""Features for a node type that has none: the mean of its neighbours'."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial

import numpy as np

from scalegnn.embeddings.features import LearnedFeatures
from scalegnn.graph.data import GraphData
from scalegnn.graph.derived import derived_matrix
from scalegnn.graph.edges import build_topology
from scalegnn.graph.features import ArrayFeatures, FeatureSource
from scalegnn.graph.topology import Topology
from scalegnn.graph.typed import relation_topology
from scalegnn.kernels import products

_FLOATS_AT_ONCE = 1 << 23
# Part of the cache's key: raise it when a result changes.
_REVISION = 1
# A relation's number, whether it is read against its direction, and the type at its other end.
_Way = tuple[int, bool, str]


def with_neighbour_means(graph: GraphData, *, quiet: bool) -> GraphData:
    """The means are of stored features, and never of learned ones. A plain graph stays as it is.

    Types further from any features take the means of those means. Neighbours' types of one width are averaged
    together, and other widths stand side by side. A type that no features reach gets the constant 1.
    """
    lacking = [name for name, nodes in graph.node_sets.items() if not nodes.features.shape[1]]
    if graph.schema is None or not lacking:
        return graph
    graph.verify("The mean of neighbours' features")
    stored = graph
    for name, nodes in graph.node_sets.items():
        if isinstance(nodes.features, LearnedFeatures):
            features = nodes.features.stored
            if features is None:
                features = ArrayFeatures(np.empty((len(nodes), 0), np.float32))
            stored = stored.with_node_set(name, replace(nodes, features=features))
    known = {
        name: one.features for name, one in stored.node_sets.items() if one.features.shape[1] and one.integers is None
    }
    fingerprint = cache(stored.fingerprint)
    while any(name not in known for name in lacking):
        found = {name: ways for name in graph.node_sets if name not in known and (ways := _ways(graph, name, known))}
        if not found:
            break
        for name, ways in found.items():
            by_width = defaultdict(list)
            for way in ways:
                by_width[known[way[2]].shape[1]].append(way)
            matrix = derived_matrix(
                f"The mean of the neighbours' features for {name}",
                lambda name=name: (_REVISION, "neighbours' mean", fingerprint(), name),  # type: ignore[misc]
                (len(graph.node_sets[name]), sum(by_width)),
                partial(_fill, graph, list(by_width.values()), known),
                quiet=quiet,
            )
            known[name] = ArrayFeatures(matrix)
    for name in lacking:
        nodes = graph.node_sets[name]
        features = known[name] if name in known else ArrayFeatures(np.ones((len(nodes), 1), np.float32))
        graph = graph.with_node_set(name, replace(nodes, features=features))
    return graph


def _ways(graph: GraphData, node_type: str, known: dict[str, FeatureSource]) -> list[_Way]:
    """The relations that bring features to a type; or if none does, those that leave it for a type with features."""
    assert graph.schema is not None
    relations = list(enumerate(graph.schema.relations))
    incoming = [(k, False, source) for k, (source, _, target) in relations if target == node_type and source in known]
    return incoming or [
        (k, True, target) for k, (source, _, target) in relations if source == node_type and target in known
    ]


def _fill(graph: GraphData, groups: Sequence[Sequence[_Way]], known: dict[str, FeatureSource], out: np.ndarray) -> None:
    start = 0
    for ways in groups:
        sums, counts = out[:, start : start + known[ways[0][2]].shape[1]], np.zeros(len(out), np.float32)
        sums[:] = 0
        for number, is_turned, other in ways:
            edges = relation_topology(graph, number)
            if is_turned:
                turned = build_topology(
                    edges.edge_index()[::-1], None, max(len(out), edges.num_nodes), "keep", graph.name
                )
                edges = Topology(turned.indptr[: len(out) + 1], turned.indices)
            counts += np.diff(edges.indptr)
            _add_neighbours(edges, known[other], sums)
        sums /= counts.clip(min=1)[:, None]
        start += sums.shape[1]


def _add_neighbours(edges: Topology, features: FeatureSource, sums: np.ndarray) -> None:
    """A run of edges at a time, which may begin and end within a hub's."""
    step = max(1, _FLOATS_AT_ONCE // sums.shape[1])
    for start in range(0, edges.num_edges, step):
        rows = features.read(edges.indices[start : start + step])
        first, last = np.searchsorted(edges.indptr, [start, start + len(rows) - 1], "right") - 1
        indptr = (edges.indptr[first : last + 2] - start).clip(0, len(rows))
        has_edges = np.flatnonzero(np.diff(indptr))
        part = np.empty((len(has_edges), sums.shape[1]), np.float32)
        places, ones = np.arange(len(rows), dtype=np.int32), np.ones(len(rows), np.float32)
        products.spmm(np.r_[indptr[has_edges], len(rows)], places, ones, rows, part)
        sums[first + has_edges] += part
