"""What exact inference works out from the graph alone. Validation keeps it, and so does that work only once."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import numpy as np

from scalegnn.algorithms.layerwise import LayerwiseExecutor
from scalegnn.algorithms.reach import layer_nodes, layer_sizes
from scalegnn.graph.data import GraphData
from scalegnn.hardware.placement import Placement
from scalegnn.kernels.locality import neighbourly_order

_Value = TypeVar("_Value")
# The rows of a smaller graph stay in cache in any order.
_LEAST_NODES_TO_ORDER = 100_000


class InferencePlan:
    """For computing `wanted`, which are sorted and distinct. Only one that is `kept` remembers its parts."""

    def __init__(
        self, executor: LayerwiseExecutor, graph: GraphData, wanted: np.ndarray, *, kept: bool = False
    ) -> None:
        self.wanted, self.is_kept, self._graph = wanted, kept, graph
        self._nodes, self._is_ordered = layer_nodes(executor, graph, wanted), False
        self.sizes = layer_sizes(executor, graph, self._nodes)
        self._conditions: Hashable = None
        self._parts: dict[Hashable, Any] = {}

    def nodes(self, placement: Placement) -> list[np.ndarray]:
        """Layer k reads the rows of entry k, and makes those of entry k + 1.

        Neighbours are put together where that pays, which halves the time of aggregation on the host.
        """
        topology = self._graph.topology
        small = topology.num_nodes < _LEAST_NODES_TO_ORDER or self._graph.why_streamed  # or read in its own order
        few_edges = sum(size[2] for size in self.sizes) < topology.num_edges
        if not (self._is_ordered or small or few_edges or placement.name == "device"):
            order = neighbourly_order(topology.indptr, topology.indices)
            self._nodes = [
                order if len(nodes) == len(order) else order[np.isin(order, nodes, kind="table")]
                for nodes in self._nodes
            ]
            self._is_ordered = True
        return self._nodes

    def begin(self, conditions: Hashable) -> None:
        """Forget the parts that were made under other `conditions`, such as for another size of chunk."""
        if conditions != self._conditions:
            self._conditions, self._parts = conditions, {}

    def part(self, key: Hashable, make: Callable[[], _Value]) -> _Value:
        if not self.is_kept:
            return make()
        if key not in self._parts:
            self._parts[key] = make()
        return self._parts[key]
