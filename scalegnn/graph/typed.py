"""Putting a typed graph together from its relations, and taking one relation out of it again."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from scalegnn.errors import DataError
from scalegnn.graph.arrays import join_arrays, scratch_array
from scalegnn.graph.data import GraphData
from scalegnn.graph.edge_features import EdgeFeatures, as_given, narrowest_dtype
from scalegnn.graph.edges import EdgeSorter, checked_weights
from scalegnn.graph.ids import check_ids
from scalegnn.graph.schema import Relation, Schema
from scalegnn.graph.sets import EdgeSet, NodeSet
from scalegnn.graph.topology import Topology
from scalegnn.kernels import csr
from scalegnn.kernels.relations import count_relation
from scalegnn.kernels.sample import offsets_of

_CHUNK_EDGES = 1 << 21


@dataclass(frozen=True, eq=False)
class RelationEdges:
    """The edges of one relation as PyG holds them: each end counts within its own type."""

    edge_index: np.ndarray
    weights: np.ndarray | None = None
    features: np.ndarray | None = None  # checked already


def typed_graph(
    name: str, node_sets: Mapping[str, NodeSet], relations: Mapping[Relation, RelationEdges], target: str
) -> GraphData:
    """The graph in memory. Labels are predicted for the nodes of the type `target`."""
    schema = Schema(
        counts={node_type: len(nodes) for node_type, nodes in node_sets.items()},
        relations=tuple(relations),
        target=target,
        weighted=frozenset(relation for relation, edges in relations.items() if edges.weights is not None),
    )
    schema.rows(target)
    sorter, degrees, features = EdgeSorter(schema.bounds[-1], "keep", weighted=bool(schema.weighted)), {}, {}
    for relation, edges in relations.items():
        where = f"{name}[{relation}]"
        if missing := [end for end in relation[::2] if end not in node_sets]:
            raise DataError(f"{where}: there is no node type {missing[0]!r}. Give it `x` or `num_nodes`.")
        weights = checked_weights(edges.edge_index, edges.weights, where)
        sources, targets = (
            check_ids(ids, schema.counts[end], f"{where}, among the nodes of type {end!r}")
            for ids, end in zip(edges.edge_index, relation[::2], strict=True)
        )
        for start in range(0, len(sources), _CHUNK_EDGES):
            piece = slice(start, start + _CHUNK_EDGES)
            ends = [
                ids[piece].astype(np.int64) + schema.rows(end).start
                for ids, end in zip((sources, targets), relation[::2], strict=True)
            ]
            ones = np.ones(len(ends[0]), np.float32) if schema.weighted else None
            sorter.add(ends[0], ends[1], ones if weights is None else weights[piece], where)
        degrees[relation] = np.bincount(targets, minlength=schema.counts[relation[2]])
        if (values := edges.features) is not None:
            order = csr.group(np.ascontiguousarray(targets), schema.counts[relation[2]])[1]
            features[relation] = EdgeFeatures(values[order].astype(narrowest_dtype(values), copy=False))
    types = np.concatenate([schema.edge_types(node_type, degrees) for node_type in schema.by_row])
    edge_set = EdgeSet(Topology(**join_arrays(sorter.rows())), types=types, features_by_relation=features)
    return GraphData(name, dict(node_sets), edge_set, schema)


def edge_counts(graph: GraphData) -> dict[int | None, int]:
    """The edges of each relation by its number, and under None all edges."""
    return {None: graph.num_edges, **dict(enumerate(graph.edges_by_relation().values()))}


def relation_topology(graph: GraphData, number: int) -> Topology:
    """A copy of one relation's edges, with a row for each node of its target type. Sources count within their type."""
    schema, topology, types = graph.schema, graph.topology, graph.edges.types
    assert schema is not None and types is not None  # noqa: PT018
    relation = schema.relations[number]
    sources, targets = schema.rows(relation[0]), schema.rows(relation[2])
    indptr = topology.indptr[targets.start : targets.stop + 1]
    span = slice(indptr[0], indptr[-1])
    is_kept, counts = types[span] == number, np.empty(len(targets), np.int64)
    count_relation(indptr, types, number, counts)
    weights = topology.weights[span][is_kept] if topology.weights is not None and relation in schema.weighted else None
    indices = topology.indices[span][is_kept]
    indices -= sources.start
    return Topology(offsets_of(counts), indices, weights)


def relation_edges(graph: GraphData, number: int) -> RelationEdges:
    """A copy of one relation, with each target's edges together."""
    assert graph.schema is not None
    topology = relation_topology(graph, number)
    source = graph.edges.features_by_relation.get(graph.schema.relations[number])
    features = None if source is None else as_given(source, np.arange(topology.num_edges))
    return RelationEdges(topology.edge_index().astype(np.int64, copy=False), topology.weights, features)


def relation_orders(graph: GraphData) -> dict[Relation, np.ndarray]:
    """Where each of a HeteroData's edges lies in its `relation_topology`, if the graph was loaded from one."""
    return {
        relation: order.positions(relation_topology(graph, number), len(graph.node_sets[relation[0]]))
        for number, relation in enumerate(graph.schema.relations if graph.schema else ())
        if (order := graph.edges.given_orders.get(relation)) is not None
    }


def with_types(graph: GraphData, node_types: Sequence[str], relations: Sequence[Relation]) -> GraphData:
    """Only these of its types and relations, in this order. Unless that is the graph, its edges are copied."""
    assert graph.schema is not None
    if (tuple(node_types), tuple(relations)) == (tuple(graph.node_sets), graph.schema.relations):
        return graph
    graph.verify("Another order of the relations")
    edges = {relation: relation_edges(graph, graph.schema.relations.index(relation)) for relation in relations}
    copy = typed_graph(graph.name, {name: graph.node_sets[name] for name in node_types}, edges, graph.target)
    kept = replace(copy.edges, given_orders=graph.edges.given_orders, sections=graph.edges.sections)
    return replace(copy, edges=kept, traffic=graph.traffic)


def with_turned_relations(graph: GraphData) -> GraphData:
    """A copy in memory that also has each relation turned around, as a relation of its own after the others."""
    assert graph.schema is not None
    relations = {relation: relation_edges(graph, number) for number, relation in enumerate(graph.schema.relations)}
    for (source, name, target), edges in list(relations.items()):
        relations[target, f"{name}, turned around", source] = replace(edges, edge_index=edges.edge_index[::-1])
    both = typed_graph(graph.name, graph.node_sets, relations, graph.target)
    assert both.schema is not None
    return replace(both, schema=replace(both.schema, turned=len(graph.schema.relations)))


def with_target(graph: GraphData, target: str) -> GraphData:
    """The same graph for another type's labels. That numbers the rows anew, so the edges are copied."""
    assert graph.schema is not None and graph.edges.types is not None  # noqa: PT018
    if target == graph.schema.target:
        return graph
    graph.schema.rows(target)
    graph.verify("Another `target`")
    old, new = graph.schema, replace(graph.schema, target=target)
    shifts = np.array([new.rows(source).start - old.rows(source).start for source, _, _ in old.relations], np.int64)
    given = {name: array for name, array in graph.edges.arrays.items() if name != "indptr"}
    arrays, filled = {name: scratch_array(len(array), array.dtype) for name, array in given.items()}, 0
    indptrs = [graph.topology.indptr[rows.start : rows.stop + 1] for rows in map(old.rows, new.by_row)]
    for indptr in indptrs:
        for start in range(indptr[0], indptr[-1], _CHUNK_EDGES):
            stop = min(start + _CHUNK_EDGES, indptr[-1])
            span = slice(filled, filled := filled + stop - start)
            for name, array in given.items():
                arrays[name][span] = array[start:stop]
            arrays["indices"][span] += shifts[arrays["edge_types"][span]]
    types, degrees = arrays.pop("edge_types"), np.concatenate([np.diff(indptr) for indptr in indptrs])
    edges = replace(graph.edges, topology=Topology(offsets_of(degrees), **arrays), types=types)
    return GraphData(graph.name, graph.node_sets, edges, new, graph.origin, traffic=graph.traffic)
