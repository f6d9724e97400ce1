"""The edges of the relation that a link task predicts, and the way from their ends' ids to rows."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from scalegnn.graph.data import GraphData
from scalegnn.graph.schema import Relation
from scalegnn.graph.topology import Topology
from scalegnn.kernels.csr import row_of_entries
from scalegnn.kernels.edge_search import ALL_KINDS, Kinds, find_entries

_CHUNK_EDGES = 1 << 19


@dataclass(frozen=True, eq=False)
class LinkEdges:
    """Sources and targets are ids within their own types. In a plain graph, both range over all nodes."""

    graph: GraphData
    relation: Relation | None
    reverses: tuple[Relation, ...] = ()

    @classmethod
    def of(cls, graph: GraphData) -> "LinkEdges":
        assert graph.links is not None
        return cls(graph, graph.links.relation, graph.links.reverses)

    @property
    def node_types(self) -> tuple[str, str]:
        """Of the sources, and of the targets."""
        return (self.graph.target,) * 2 if self.relation is None else (self.relation[0], self.relation[2])

    @cached_property
    def sources(self) -> range:
        return self.graph.rows_of_type(self.node_types[0])

    @cached_property
    def targets(self) -> range:
        return self.graph.rows_of_type(self.node_types[1])

    @property
    def counts(self) -> tuple[int, int]:
        return len(self.sources), len(self.targets)

    @property
    def is_bipartite(self) -> bool:
        return self.node_types[0] != self.node_types[1]

    def source_rows(self, ids: np.ndarray) -> np.ndarray:
        return self.graph.to_rows(ids.astype(np.int64) + self.sources.start)

    def target_rows(self, ids: np.ndarray) -> np.ndarray:
        return self.graph.to_rows(ids.astype(np.int64) + self.targets.start)

    @cached_property
    def rows(self) -> np.ndarray:
        """Those of all sources and targets, sorted."""
        rows = [self.source_rows(np.arange(len(self.sources)))]
        if self.is_bipartite:
            rows.append(self.target_rows(np.arange(len(self.targets))))
        return np.sort(np.concatenate(rows))

    def keys(self, sources: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return pair_keys(sources, targets, is_bipartite=self.is_bipartite)

    def _kinds(self, relations: tuple[Relation | None, ...]) -> Kinds:
        schema, types = self.graph.schema, self.graph.edges.types
        if schema is None or types is None:
            return ALL_KINDS
        return types, np.array([relation in relations for relation in schema.relations])

    def has(self, sources: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """Whether each pair is an edge of the relation."""
        topology, rows = self.graph.topology, (self.target_rows(targets), self.source_rows(sources))
        return find_entries(topology.indptr, topology.indices, self._kinds((self.relation,)), *rows)[1]

    def positions_between(self, sources: np.ndarray, targets: np.ndarray, topology: Topology) -> np.ndarray:
        """Where `topology` has these pairs, their reverses and their repeats: sorted and distinct.

        It is the graph's, or one with edges turned around. In such a one, the edges of all relations count.
        """
        ones, others = self.source_rows(sources), self.target_rows(targets)
        kinds = self._kinds((self.relation, *self.reverses)) if topology is self.graph.topology else ALL_KINDS
        return find_entries(topology.indptr, topology.indices, kinds, np.r_[ones, others], np.r_[others, ones])[0]

    def chunks(self) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """The positions, sources and targets of the relation's edges, in the topology's order."""
        graph, indptr, (types, counts) = self.graph, self.graph.topology.indptr, self._kinds((self.relation,))
        start = self.targets.start
        while start < self.targets.stop:
            stop = int(np.searchsorted(indptr, indptr[start] + _CHUNK_EDGES, "right")) - 1
            stop = min(max(stop, start + 1), self.targets.stop)
            span = slice(indptr[start], indptr[stop])
            columns = (
                np.arange(span.start, span.stop),
                graph.to_ids(graph.topology.indices[span]) - self.sources.start,
                graph.to_ids(row_of_entries(indptr[start : stop + 1]) + start) - self.targets.start,
            )
            is_own = counts[types[span]] if len(types) else slice(None)
            yield columns[0][is_own], columns[1][is_own], columns[2][is_own]
            start = stop


def pair_keys(sources: np.ndarray, targets: np.ndarray, *, is_bipartite: bool) -> np.ndarray:
    """An int64 for each pair, which its reverse and its repeats share. It is unique while ids are below 2**32."""
    if not is_bipartite:
        sources, targets = np.minimum(sources, targets), np.maximum(sources, targets)
    return sources.astype(np.int64) << 32 | targets


def is_among(keys: np.ndarray, known: np.ndarray) -> np.ndarray:
    """`np.isin`, for `known` keys that are sorted."""
    if not len(known):
        return np.zeros(len(keys), bool)
    return known[np.searchsorted(known, keys).clip(max=len(known) - 1)] == keys
