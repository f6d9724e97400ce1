"""What a task trains and is scored on. Steps, ranks and micro-batches all divide items."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from scalegnn.graph.data import GraphData


class Items(Protocol):
    """The items of one split. Each is known by a whole number, which only its task reads."""

    @property
    def nodes(self) -> np.ndarray:
        """All nodes whose outputs they need, sorted and distinct."""

    def __len__(self) -> int: ...

    def in_order(self, random: np.random.Generator | None) -> np.ndarray:
        """All of them, shuffled if there is a generator."""

    def nodes_of(self, items: np.ndarray) -> np.ndarray:
        """The distinct nodes whose outputs these need, in the order that the loss gets them."""


@dataclass(frozen=True, eq=False)
class NodeItems:
    """Each item is a node, known by its row."""

    graph: GraphData
    nodes: np.ndarray

    def __len__(self) -> int:
        return len(self.nodes)

    def in_order(self, random: np.random.Generator | None) -> np.ndarray:
        """Shuffled by the user's ids, so that storing a graph by partition does not change its batches."""
        if random is None:
            return self.nodes
        return self.graph.to_rows(random.permutation(np.sort(self.graph.to_ids(self.nodes))))

    def nodes_of(self, items: np.ndarray) -> np.ndarray:
        return items
