"""The hottest nodes of a graph that is stored by partition, copied into one run of bytes.

They lie in every part, so without the copy a reader would have to fetch all features to get theirs.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from scalegnn.graph.features import LocalFeatures
from scalegnn.graph.topology import Topology
from scalegnn.kernels.csr import count_ids, keep_known

# In synthetic:products this share of the nodes sends a fifth of the edges.
_SHARE, _MOST = 0.02, 1 << 20
_NODES_AT_ONCE = 1 << 13


@dataclass(frozen=True, eq=False)
class Hot:
    """`rows` has the hottest first. `edges` holds those among them, with sources as rows of the graph."""

    rows: np.ndarray
    edges: Topology
    features: LocalFeatures


def hottest(topology: Topology, count: int, among: slice = slice(None)) -> np.ndarray:
    """A node is sampled about as often as it is the source of an edge. Ties go by row, so that it repeats.

    The rows that are returned count from the start of `among`.
    """
    sent = count_ids(topology.indices, topology.num_nodes)[among]
    least = np.partition(sent, -count)[-count] if count else np.inf
    rows = np.flatnonzero(sent >= least)
    return rows[np.argsort(-sent[rows], kind="stable")[:count]]


def rows_to_copy(topology: Topology) -> np.ndarray:
    return hottest(topology, min(_MOST, int(_SHARE * topology.num_nodes)))


def edges_among(topology: Topology, rows: np.ndarray) -> Iterator[Topology]:
    """The edges from `rows` to each of `rows`, in chunks."""
    known = np.full(topology.num_nodes, -1, topology.indices.dtype)
    known[rows] = rows
    for chunk in map(topology.rows, np.array_split(rows, 1 + len(rows) // _NODES_AT_ONCE)):
        yield Topology(*keep_known(chunk.indptr, chunk.indices, chunk.weights, known))
