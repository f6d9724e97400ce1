"""The features of an edge that stands for several, as when repeated edges are merged or a graph is coarsened."""

import numpy as np

from scalegnn.graph.topology import Topology
from scalegnn.kernels import csr, products


def positions_in(merged: Topology, sources: np.ndarray, targets: np.ndarray, num_nodes: int) -> np.ndarray:
    """Where each edge lies in `merged`, which repeats no edge, or -1 if it is not there. Targets are its rows."""
    keys = csr.row_of_entries(merged.indptr) * num_nodes + merged.indices
    order = np.argsort(keys)
    keys, order = np.append(keys[order], -1), np.append(order, -1)  # the last entry stands for "not there"
    wanted = targets.astype(np.int64) * num_nodes + sources
    places = np.searchsorted(keys[:-1], wanted)
    return np.where(keys[places] == wanted, order[places], -1)


def merged_rows(rows: np.ndarray, positions: np.ndarray, count: int, weights: np.ndarray | None = None) -> np.ndarray:
    """`count` rows, each made of the one or more `rows` that have its number in `positions`.

    Floats are averaged, in proportion to the size of their `weights`. Integers are codes, whose mean would be
    another code, so the row of the heaviest edge stands for all. Of equally heavy ones, that is the first.
    """
    starts, order = csr.group(positions, count)
    sizes = np.ones(len(order)) if weights is None else np.abs(weights[order]).astype(np.float64).clip(min=1e-30)
    owners = csr.row_of_entries(starts)
    if rows.dtype.kind in "iu":
        return rows[order[np.lexsort((-sizes, owners))[starts[:-1]]]]
    shares = (sizes / np.bincount(owners, sizes, count)[owners]).astype(np.float32)
    out = np.empty((count, rows.shape[1]), np.float32)
    products.spmm(starts, order, shares, np.ascontiguousarray(rows, np.float32), out)
    return out
