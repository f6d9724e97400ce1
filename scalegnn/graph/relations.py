"""Joining a typed graph's relations into its one topology, and checking that they were joined rightly."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise

import numpy as np

from scalegnn.errors import DataError
from scalegnn.graph.schema import Relation, Schema
from scalegnn.graph.topology import Topology
from scalegnn.kernels import csr
from scalegnn.kernels.relations import first_misplaced

_CHUNK_EDGES = 1 << 21


def reverse_of(relation: Relation) -> Relation:
    """Named as PyG's ToUndirected names it."""
    source, name, target = relation
    return target, f"rev_{name}", source


def row_runs(indptr: np.ndarray, cost_of_row: int = 1) -> Iterator[tuple[int, int]]:
    """The start and stop of one or more runs of rows, each with few enough edges to copy at once."""
    costs = indptr - indptr[0] + cost_of_row * np.arange(len(indptr))
    cuts = np.unique(np.searchsorted(costs, np.arange(_CHUNK_EDGES, costs[-1], _CHUNK_EDGES)))
    return pairwise([0, *cuts.tolist(), len(indptr) - 1])


def joined_relations(schema: Schema, relations: Mapping[Relation, Topology]) -> Iterator[dict[str, np.ndarray]]:
    """The arrays of the one topology, and `edge_types`, for consecutive runs of its rows.

    Each of `relations` has a row for each node of its target type, and its sources count within their type.
    """
    for node_type in schema.by_row:
        into = {schema.relations[number]: relations[schema.relations[number]] for number in schema.into(node_type)}
        indptr = sum((one.indptr for one in into.values()), np.zeros(schema.counts[node_type] + 1, np.int64))
        for start, stop in row_runs(indptr, max(1, len(into))):
            degrees = {relation: np.diff(one.indptr[start : stop + 1]) for relation, one in into.items()}
            types = schema.edge_types(node_type, degrees)
            offsets, places = csr.group(types.astype(np.int32), len(schema.relations))
            indices = np.empty(len(types), csr.index_dtype(schema.bounds[-1]))
            weights = np.ones(len(types), np.float32) if schema.weighted else None
            for number, (relation, one) in zip(schema.into(node_type), into.items(), strict=True):
                span, theirs = slice(one.indptr[start], one.indptr[stop]), places[offsets[number] : offsets[number + 1]]
                indices[theirs] = one.indices[span].astype(indices.dtype) + schema.rows(relation[0]).start
                if weights is not None and one.weights is not None:
                    weights[theirs] = one.weights[span]
            yield Topology(indptr[start : stop + 1] - indptr[start], indices, weights).arrays | {"edge_types": types}


def count_edge_types(types: np.ndarray, relations: int) -> list[int]:
    counts = np.zeros(relations, np.int64)
    for start in range(0, len(types), _CHUNK_EDGES):
        counts += np.bincount(types[start : start + _CHUNK_EDGES], minlength=relations)
    return counts.tolist()


def check_relations(schema: Schema, topology: Topology, types: np.ndarray, counts: Sequence[int], where: str) -> None:
    """Make sure, of a checked topology, that no kernel can be led from one type's rows into another's."""
    ends = [(schema.rows(source), schema.rows(target)) for source, _, target in schema.relations]
    ranges = np.array([[one.start, one.stop, other.start, other.stop] for one, other in ends], np.int64).reshape(-1, 4)
    found = np.zeros(len(ranges), np.int64)
    if (edge := first_misplaced(topology.indptr, topology.indices, types, ranges, found)) >= 0:
        raise DataError(f"{where}: edge {edge} does not belong to its relation. Import or copy the graph again.")
    if found.tolist() != list(counts):
        raise DataError(f"{where}: the relations have other numbers of edges than it says. Import the graph again.")
