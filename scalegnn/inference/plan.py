"""What exact inference works out from the graph alone. Validation keeps it, and so does that work only once."""

from collections.abc import Callable, Hashable
from typing import TypeVar

import numpy as np

from scalegnn.algorithms.program import Program
from scalegnn.algorithms.sweeps import level_nodes, level_sizes, of_type
from scalegnn.hardware.placement import Placement
from scalegnn.kernels.locality import neighbourly_order

_Value = TypeVar("_Value")
# The rows of a smaller graph stay in cache in any order.
_LEAST_NODES_TO_ORDER = 100_000


class InferencePlan:
    """For computing `wanted`, which are sorted and distinct. Only one that is `kept` remembers its parts."""

    def __init__(self, program: Program, wanted: np.ndarray, *, kept: bool = False) -> None:
        self.program, self.graph, self.wanted, self.is_kept = program, program.edges.graph, wanted, kept
        self._nodes, self._is_ordered = level_nodes(program, wanted), False
        self.sizes = level_sizes(self.graph, self._nodes)
        self.wanted_of = {node_type: of_type(self.graph, wanted, node_type) for node_type in program.results}
        self.start_of = {  # the place in `wanted` where each type's nodes begin
            node_type: int(np.searchsorted(wanted, self.graph.rows_of_type(node_type).start))
            for node_type in program.results
        }
        self._conditions: Hashable = None
        self._parts: dict[Hashable, object] = {}

    def nodes(self, placement: Placement) -> dict[tuple[int, str], np.ndarray]:
        """Each level's of each type. Neighbours are put together where that pays: it halves aggregation's time."""
        topology = self.graph.topology
        small = topology.num_nodes < _LEAST_NODES_TO_ORDER or self.graph.why_streamed  # or read in its own order
        few_edges = sum(size.edges for size in self.sizes) < topology.num_edges
        if not (self._is_ordered or small or few_edges or placement.name == "device"):
            order, self._is_ordered = neighbourly_order(topology.indptr, topology.indices), True
            for level, nodes in enumerate(self._nodes):
                self._nodes[level] = order if len(nodes) == len(order) else order[np.isin(order, nodes, kind="table")]
        return {
            (level, node_type): self.wanted_of[node_type]
            if nodes is self.wanted and node_type in self.wanted_of
            else of_type(self.graph, nodes, node_type)
            for level, nodes in enumerate(self._nodes)
            for node_type in self.graph.node_sets
        }

    def begin(self, conditions: Hashable) -> None:
        """Forget the parts that were made under other `conditions`, such as for another size of chunk."""
        if conditions != self._conditions:
            self._conditions, self._parts = conditions, {}

    def part(self, key: Hashable, make: Callable[[], _Value]) -> _Value:
        if not self.is_kept:
            return make()
        if key not in self._parts:
            self._parts[key] = make()
        return self._parts[key]  # type: ignore[return-value]
