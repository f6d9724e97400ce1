"""The hottest nodes of a graph that is stored by partition, copied into one run of bytes.

They lie in every part, so without the copy a reader would have to fetch all features to get theirs.
"""

from dataclasses import dataclass

import numpy as np

from scalegnn.graph.blocks import incoming
from scalegnn.graph.features import FeatureSource
from scalegnn.graph.topology import Topology
from scalegnn.kernels.csr import count_ids, keep_known
from scalegnn.kernels.sample import offsets_of

# In synthetic:products this share of the nodes sends a fifth of the edges.
_SHARE, _MOST = 0.02, 1 << 20
_NODES_AT_ONCE = 1 << 13


@dataclass(frozen=True, eq=False)
class Hot:
    """`rows` has the hottest first. `edges` holds those among them, with sources as rows of the graph."""

    rows: np.ndarray
    edges: Topology
    features: FeatureSource


def hottest(topology: Topology, count: int) -> np.ndarray:
    """A node is sampled about as often as it is the source of an edge. Ties go by row, so that it repeats."""
    sent = count_ids(topology.indices, topology.num_nodes)
    least = np.partition(sent, -count)[-count] if count else np.inf
    rows = np.flatnonzero(sent >= least)
    return rows[np.argsort(-sent[rows], kind="stable")[:count]]


def hot_rows_and_edges(topology: Topology) -> tuple[np.ndarray, Topology]:
    rows = hottest(topology, min(_MOST, int(_SHARE * topology.num_nodes)))
    known = np.full(topology.num_nodes, -1, topology.indices.dtype)
    known[rows] = rows
    parts = []
    for some in np.array_split(rows, 1 + len(rows) // _NODES_AT_ONCE):
        block = incoming(topology, some)
        indptr, indices, weights = keep_known(block.indptr, block.indices, block.weights, known)
        parts.append((np.diff(indptr), indices.copy(), None if weights is None else weights.copy()))
    degrees, sources, values = zip(*parts, strict=True)
    joined = None if topology.weights is None else np.concatenate(values)
    return rows, Topology(offsets_of(np.concatenate(degrees)), np.concatenate(sources), joined)
