"""What a task trains and is scored on. Steps, ranks and micro-batches all divide items."""

from collections.abc import Sized
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from scalegnn.graph.data import GraphData
from scalegnn.graph.topology import Topology


class Order(Protocol):
    """Items in some order. An array is one."""

    def __len__(self) -> int: ...

    def __getitem__(self, run: slice, /) -> np.ndarray: ...


class Items(Protocol):
    """The items of one split. Each is known by a whole number, which only its task reads."""

    @property
    def nodes(self) -> np.ndarray:
        """All nodes whose outputs they need, sorted and distinct."""

    def __len__(self) -> int: ...

    def in_order(self, random: np.random.Generator | None) -> Order:
        """All of them, shuffled if there is a generator."""

    def nodes_of(self, items: np.ndarray) -> np.ndarray:
        """The distinct nodes whose outputs these need, whatever is drawn for them."""

    def draw(self, items: np.ndarray, key: int) -> tuple[np.ndarray, Sized]:
        """The distinct seeds, in the order that the loss gets them; and the items as the task's `targets` takes them.

        Anything random, such as negatives, is a function of `key` and the item.
        """

    def edges_to_hide(self, items: np.ndarray, topology: Topology) -> np.ndarray | None:
        """The sorted positions of the edges that would give these items' answers away."""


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

    def draw(self, items: np.ndarray, key: int) -> tuple[np.ndarray, np.ndarray]:
        return items, items

    def edges_to_hide(self, items: np.ndarray, topology: Topology) -> None:
        return None
