"""Edges, held as a CSR matrix by target."""

from dataclasses import dataclass

import numpy as np

from scalegnn.graph.ids import check_ids, check_offsets
from scalegnn.kernels.csr import NO_VALUES, row_of_entries, row_sums
from scalegnn.kernels.sample import reach, sample_rows, take


@dataclass(frozen=True, eq=False)
class Topology:
    """Node i receives from `indices[indptr[i]:indptr[i + 1]]`.

    The edges 0->1, 2->1 and 1->2 are indptr [0, 0, 2, 3] and indices [0, 2, 1]. A chunk of a large graph is a Topology
    too: it has some of the rows, and its sources keep their numbers.
    """

    indptr: np.ndarray  # int64 [nodes + 1]
    indices: np.ndarray  # int32 while ids fit, else int64 [edges]
    weights: np.ndarray | None = None  # float32 [edges]

    @property
    def num_nodes(self) -> int:
        return len(self.indptr) - 1

    @property
    def num_edges(self) -> int:
        return len(self.indices)

    @property
    def arrays(self) -> dict[str, np.ndarray]:
        return {name: array for name in ("indptr", "indices", "weights") if (array := getattr(self, name)) is not None}

    @property
    def weights_or_empty(self) -> np.ndarray:
        """The weights as kernels take them."""
        return NO_VALUES if self.weights is None else self.weights

    def degrees(self, nodes: np.ndarray) -> np.ndarray:
        """The number of incoming edges of each of `nodes`."""
        return self.indptr[nodes + 1] - self.indptr[nodes]

    def at(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        """The sources and weights of the edges at `positions`."""
        return take(self.indices, positions), None if self.weights is None else take(self.weights, positions)

    def rows(self, targets: np.ndarray, fanout: int = -1, key: int = 0) -> "Topology":
        """A copy of the rows `targets`, with up to `fanout` (-1: all) random edges of each."""
        indptr, positions, _ = sample_rows(self.indptr, targets, fanout, key)
        return Topology(indptr, *self.at(positions))

    def reach(self, rows: np.ndarray) -> np.ndarray:
        """`rows` and all that send to them, sorted and distinct."""
        return reach(self.indptr, self.indices, rows)

    def row_sums(self, fill: float | None) -> tuple[np.ndarray, np.ndarray]:
        """Each node's summed weights and its self-loop's, as `kernels.csr.row_sums` defines them."""
        return row_sums(self.indptr, self.indices, self.weights_or_empty, fill)

    def edge_index(self) -> np.ndarray:
        return np.stack([self.indices, row_of_entries(self.indptr)])

    def check(self, where: str) -> None:
        """Make sure that no kernel can be led out of bounds."""
        check_offsets(self.indptr, self.num_edges, f"{where}: the edge offsets")
        check_ids(self.indices, self.num_nodes, where)
