"""Probes: tiny graphs to try a model on, with the kinds of data that the real graph has."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import nn

from scalegnn.algorithms.recording.calling import Arguments
from scalegnn.algorithms.recording.probes import tensors_of
from scalegnn.graph.data import GraphData
from scalegnn.graph.edge_features import EdgeFeatures, RowSource
from scalegnn.graph.edges import build_topology
from scalegnn.graph.features import ArrayFeatures
from scalegnn.graph.sets import NodeSet
from scalegnn.graph.typed import RelationEdges, relation_edges, typed_graph
from scalegnn.sparse.conversion import from_topology

_LEAST_NODES, _LOOPS, _REPEATS, _HUB_EDGES = 53, 11, 9, 20


def _primes(least: int) -> Iterator[int]:
    return (n for n in itertools.count(least) if all(n % k for k in range(2, int(n**0.5) + 1)))


def probe_sizes(model: nn.Module, graph: GraphData, number: int = 0) -> list[int]:
    """The nodes of each type in a model's probe of this `number`, and in a typed graph the edges of each relation.

    A tensor's node axis and its type are known by its length. So the sizes differ, and none is a width of the model.
    """
    widths = {length for _, _, tensor in tensors_of(model) for length in tensor.shape}
    widths |= {nodes.features.shape[1] for nodes in graph.node_sets.values()}
    types, relations = len(graph.node_sets), len(graph.schema.relations) if graph.schema else 0
    nodes = list(itertools.islice((n for n in _primes(_LEAST_NODES) if n not in widths), (number + 1) * types))[-types:]
    edges = (n for n in _primes(4 * nodes[-1] + _LOOPS + _REPEATS) if n not in widths)
    return nodes + list(itertools.islice(edges, relations))


def _edges(generator: np.random.Generator, nodes: int, *, tame: bool, loops: bool, repeats: bool) -> np.ndarray:
    edges = generator.integers(nodes, size=(2, 3 * nodes))
    edges[1, :_HUB_EDGES], edges[0, -2], edges[1, -1] = 0, nodes - 1, nodes - 1
    edges[1, -2], edges[0, -1] = 1, 2
    if tame:
        edges = np.concatenate([edges, [np.arange(nodes), np.roll(np.arange(nodes), 1)]], axis=1)
    else:
        edges = edges[:, ~np.isin(edges, (nodes - 3, nodes - 2)).any(axis=0)]
    edges = np.unique(edges[:, edges[0] != edges[1]], axis=1)
    if repeats:
        edges = np.concatenate([edges, edges[:, generator.integers(edges.shape[1], size=_REPEATS)]], axis=1)
    if loops:
        edges = np.concatenate([edges, np.tile(np.arange(_LOOPS), (2, 1))], axis=1)
    return edges


def _relation(generator: np.random.Generator, sources: int, targets: int, count: int, *, tame: bool) -> np.ndarray:
    edges = generator.integers([[sources - 3], [targets - 3]], size=(2, count))
    edges[1, :_HUB_EDGES], edges[:, -1] = 0, (sources - 1, targets - 1)
    edges[:, _HUB_EDGES : _HUB_EDGES + _LOOPS] = np.arange(_LOOPS)
    edges[:, -1 - _REPEATS : -1] = edges[:, _HUB_EDGES - 4 : _HUB_EDGES - 4 + _REPEATS]
    if tame:
        start, most = _HUB_EDGES + _LOOPS, max(sources, targets)
        edges[:, start : start + most] = np.arange(1, most + 1) % sources, np.arange(most) % targets
    return edges


def _nodes_like(generator: np.random.Generator, like: NodeSet, count: int, *, tame: bool) -> NodeSet:
    rows, integers = np.arange(count) % max(1, len(like)), like.integer_features
    x = generator.standard_normal((count, like.features.shape[1]), np.float32)
    if not len(like):
        return NodeSet(ArrayFeatures(x), integers=integers and EdgeFeatures(np.zeros(x.shape, np.int64)))
    x = like.features.read(rows) if tame else x
    return NodeSet(ArrayFeatures(x), integers=integers and EdgeFeatures(integers.read(rows)))


def _rows_like(generator: np.random.Generator, like: RowSource | None, count: int, *, tame: bool) -> np.ndarray | None:
    if like is None:
        return None
    values = (
        like.read(np.arange(count) % like.shape[0]) if like.shape[0] else np.zeros((count, like.shape[1]), like.dtype)
    )
    if values.dtype.kind == "f" and not tame:  # some stay as they are, for a model that picks edges by their values
        values[::2] = generator.uniform(0.1, 1, values[::2].shape)
    return values


def probe_graph(
    like: GraphData, sizes: Sequence[int], *, tame: bool = False, loops: bool = True, repeats: bool = True
) -> GraphData:
    """A directed graph with a hub, self-loops, repeated edges and isolated nodes. `probe_sizes` gives the sizes.

    A `tame` one is for models that fail on that: it has no isolated node, and the real graph's features.
    """
    generator = np.random.default_rng(sizes[0])

    def weights(count: int) -> np.ndarray:
        return np.asarray(generator.uniform(0.1, 1, count), np.float32)

    if (schema := like.schema) is not None:
        counts, relations = dict(zip(like.node_sets, sizes, strict=False)), {}
        for relation, count in zip(schema.relations, sizes[len(counts) :], strict=True):
            relations[relation] = RelationEdges(
                _relation(generator, counts[relation[0]], counts[relation[2]], count, tame=tame),
                weights(count) if relation in schema.weighted else None,
                _rows_like(generator, like.edges.features_by_relation.get(relation), count, tame=tame),
            )
        sets = {name: _nodes_like(generator, like.node_sets[name], count, tame=tame) for name, count in counts.items()}
        return typed_graph("probe", sets, relations, schema.target)
    edges = _edges(generator, sizes[0], tame=tame, loops=loops, repeats=repeats)
    count, types = edges.shape[1], like.edges.types
    topology = build_topology(
        edges, None if like.topology.weights is None else weights(count), sizes[0], "keep", "probe"
    )
    nodes, features = (
        _nodes_like(generator, like.nodes, sizes[0], tame=tame),
        _rows_like(generator, like.edge_features, count, tame=tame),
    )
    return GraphData.of(
        topology,
        nodes.features,
        name="probe",
        edge_features=None if features is None else EdgeFeatures(features),
        integer_features=nodes.integers,
        edge_types=None if types is None else generator.permutation(count) % (1 + int(types.max(initial=0))),
    )


def arguments_of(graph: GraphData, device: torch.device, *, integers: bool, representation: str = "coo") -> Arguments:
    """A small graph as fresh tensors."""

    def placed(array: np.ndarray | None) -> torch.Tensor | None:
        return None if array is None else torch.tensor(array).to(device)

    def x_of(nodes: NodeSet) -> torch.Tensor | None:
        table = nodes.integer_features if integers and nodes.integer_features is not None else nodes.features
        return placed(table.read(np.arange(len(nodes))))

    if graph.schema is not None:
        each = {relation: relation_edges(graph, number) for number, relation in enumerate(graph.schema.relations)}
        return Arguments(
            {name: x_of(nodes) for name, nodes in graph.node_sets.items()},
            {relation: placed(edges.edge_index) for relation, edges in each.items()},
            {relation: placed(edges.weights) for relation, edges in each.items() if edges.weights is not None},
            {
                relation: placed(rows.read(np.arange(rows.shape[0])))
                for relation, rows in graph.edges.features_by_relation.items()
            },
        )
    edges, features, types = from_topology(graph.topology, representation), graph.edge_features, graph.edges.types
    edge_index, weights = edges if representation == "coo" else (edges, None)
    return Arguments(
        x_of(graph.nodes),
        edge_index.to(device),
        None if weights is None else weights.to(device),
        None if features is None else placed(features.read(np.arange(graph.num_edges))),
        None if types is None else placed(types.astype(np.int64)),
    )
