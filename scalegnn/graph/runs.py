"""Finding the edges of one relation that end at a node. Each node's edges lie in runs, one for each relation."""

from dataclasses import dataclass, field

import numpy as np

from scalegnn.graph.data import GraphData
from scalegnn.graph.schema import Schema
from scalegnn.kernels.index_ops import Array, cast, is_tensor, like
from scalegnn.kernels.relations import fill_runs


@dataclass(frozen=True, eq=False)
class RelationRuns:
    """A finer `indptr` over the same edges: a row for each node and each relation that ends in its type.

    Any kernel that chooses among a row's edges can therefore choose among a relation's. It takes 8 bytes a run.
    """

    schema: Schema
    indptr: np.ndarray
    firsts: dict[str, int]  # each type's first run
    _copies: dict[object, Array] = field(default_factory=dict, repr=False)

    @classmethod
    def of(cls, graph: GraphData) -> "RelationRuns":
        schema, types = graph.schema, graph.edges.types
        assert schema is not None and types is not None  # noqa: PT018
        counts = [schema.counts[node_type] * len(schema.into(node_type)) for node_type in schema.by_row]
        firsts = dict(zip(schema.by_row, np.cumsum([0, *counts]).tolist(), strict=False))
        indptr = np.full(sum(counts) + 1, graph.num_edges, np.int64)
        for node_type, first in firsts.items():
            rows, numbers = schema.rows(node_type), np.array(schema.into(node_type), np.int64)
            fill_runs(graph.topology.indptr[rows.start : rows.stop + 1], types, numbers, indptr[first:])
        return cls(schema, indptr, firsts)

    def indptr_beside(self, array: Array) -> Array:
        """`indptr`, where `array` is."""
        if not is_tensor(array):
            return self.indptr
        if array.device not in self._copies:
            self._copies[array.device] = like(self.indptr, array)
        return self._copies[array.device]

    def of_nodes(self, relation: int, nodes: Array) -> Array:
        """The runs of one relation, for nodes that count within its target type."""
        node_type = self.schema.relations[relation][2]
        numbers = self.schema.into(node_type)
        return cast(nodes, np.int64) * len(numbers) + (self.firsts[node_type] + numbers.index(relation))

    def degrees(self, relation: int, nodes: Array) -> Array:
        indptr, runs = self.indptr_beside(nodes), self.of_nodes(relation, nodes)
        return indptr[runs + 1] - indptr[runs]
