"""Conversions among edge lists, torch's layouts, torch-sparse and SciPy. All go through CSR arrays."""

import warnings
from typing import Any

import numpy as np
import torch

from scalegnn.checks import unknown, whole_number
from scalegnn.errors import DataError, OptionError
from scalegnn.graph.edges import build_topology
from scalegnn.graph.ids import as_array
from scalegnn.graph.topology import Topology
from scalegnn.options import REPRESENTATIONS
from scalegnn.public_graph import Graph, data_of
from scalegnn.sparse.footprint import check_fits, held_bytes

_FORMS = (*REPRESENTATIONS, "torch-coo", "scipy")
_SIDES = ("targets", "sources")


def sparse_tensor_class() -> type:
    try:
        from torch_sparse import SparseTensor
    except Exception as error:  # a build for another torch raises OSError
        raise OptionError(
            f"The sparse-tensor representation needs a working torch-sparse ({type(error).__name__}: {error}). "
            "Install it from PyG's wheel index, or use csr."
        ) from error
    return SparseTensor


def convert(edges: Any, to: str, *, num_nodes: int | None = None, rows: str = "targets") -> Any:
    """Convert edges from one form to another, on the CPU.

    Time and memory are linear in the nodes and edges, unless one of the two forms is dense.

    Args:
        edges: a Graph; a pair (edge_index, weights or None); a matrix that is dense, or from torch.sparse, SciPy or
            torch-sparse; or integers of shape [2, edges], which are always read as an edge_index, even if they are [2,
            2].
        to: "coo" gives the pair (edge_index, float32 weights or None), "scipy" a csr_array, and "sparse-tensor" a
            SparseTensor. Those keep repeated edges. "dense", "csr" and "torch-coo" give a float32 tensor [nodes, nodes]
            of that layout, which holds the sum of a repeated edge's weights.
        num_nodes: for a list of edges. By default it is one more than the largest id.
        rows: whether a matrix, given or returned, has a row for each of the "targets" or the "sources". With "targets"
            it is PyG's `adj_t`, so `matrix @ x` aggregates. PyG's `to_dense_adj` and `to_scipy_sparse_matrix` use
            "sources".
    """
    if to not in _FORMS:
        raise unknown("representation", to, _FORMS)
    if rows not in _SIDES:
        raise unknown("value of rows", rows, _SIDES)
    flip = rows == "sources" and to != "coo"
    if isinstance(edges, Graph):
        edges = data_of(edges)
        edges.verify()
        topology, size, count = edges.topology, edges.num_nodes, edges.num_edges
        _check(to, size, count, topology.weights, num_nodes)
        if not flip and edges.layout is None:
            return from_topology(topology, to)
        edge_index, weights = edges.to_ids(topology.edge_index()), topology.weights
    else:
        edge_index, weights, stated = _edge_list(edges, rows)
        if stated is not None:
            size = stated
        elif num_nodes is not None:
            size = whole_number("num_nodes", num_nodes, 0)
        else:
            size = max(0, int(edge_index.max()) + 1) if edge_index.size else 0
        _check(to, size, edge_index.shape[-1], weights, num_nodes)
    return from_topology(build_topology(edge_index[::-1] if flip else edge_index, weights, size, "keep", "convert"), to)


def _check(to: str, size: int, count: int, weights: np.ndarray | None, num_nodes: int | None) -> None:
    if num_nodes not in (None, size):
        raise OptionError(f"num_nodes is {num_nodes}, and these edges are among {size} nodes. Leave it out.")
    needed, in_csr = (held_bytes(name, size, size, count, weighted=weights is not None) for name in (to, "csr"))
    check_fits(to, max(needed, 8 * size), in_csr)


def _edge_list(edges: Any, rows: str) -> tuple[np.ndarray, np.ndarray | None, int | None]:
    """[sources, targets], the weights, and the number of nodes if the form states it."""
    if isinstance(edges, tuple) and len(edges) == 2:
        edge_index = as_array(edges[0])
        if edge_index.ndim != 2 or len(edge_index) != 2 or edge_index.dtype.kind not in "iu":
            raise DataError(f"An edge_index holds integers of shape [2, edges], not {list(edge_index.shape)}.")
        return edge_index, None if edges[1] is None else as_array(edges[1]), None
    values: Any
    if hasattr(edges, "sparse_sizes"):
        (row, column, values), shape = edges.coo(), edges.sparse_sizes()
    elif hasattr(edges, "tocoo"):
        entries = edges.tocoo()
        row, column, values, shape = entries.row, entries.col, entries.data, entries.shape
    elif isinstance(edges, torch.Tensor) and edges.layout != torch.strided:
        entries, shape = edges.detach().to_sparse_coo(), edges.shape
        row, column, values = entries._indices()[0], entries._indices()[-1], entries._values()
    elif isinstance(edges, torch.Tensor | np.ndarray):
        array = as_array(edges)
        if array.ndim == 2 and len(array) == 2 and array.dtype.kind in "iu":
            sizes = [size for size in edges.sparse_size() if size] if hasattr(edges, "sparse_size") else []  # EdgeIndex
            return array, None, max(sizes) if len(sizes) == 2 else None
        (row, column), shape = np.nonzero(array) if array.ndim == 2 else (array, array), array.shape
        values = array[row, column] if array.ndim == 2 else None
    else:
        raise DataError(f"Cannot convert a {type(edges).__name__}. Pass a Graph, an edge_index or a matrix.")
    if len(shape) != 2 or shape[0] != shape[1]:
        raise DataError(f"An adjacency matrix is square, and this one has the shape {list(shape)}.")
    ends = [as_array(column), as_array(row)]
    weights = None if values is None or (as_array(values) == 1).all() else as_array(values)
    return np.stack(ends if rows == "targets" else ends[::-1]), weights, int(shape[0])


def from_topology(topology: Topology, to: str) -> Any:
    """A copy that shares no memory with `topology`, with a row for each target."""
    import scipy.sparse

    size, weights = (topology.num_nodes,) * 2, topology.weights
    if to == "coo":
        return torch.from_numpy(topology.edge_index()), None if weights is None else torch.tensor(weights)
    values = np.ones(topology.num_edges, np.float32) if weights is None else weights.copy()
    index = np.int32 if max(*size, len(values)) < 2**31 else np.int64
    matrix = scipy.sparse.csr_array((values, topology.indices.astype(index), topology.indptr.astype(index)), size)
    if to == "scipy":
        return matrix
    if to == "dense":
        return torch.from_numpy(matrix.toarray())
    if to == "sparse-tensor":
        matrix.sort_indices()
        indptr, indices = (torch.from_numpy(array.astype(np.int64)) for array in (matrix.indptr, matrix.indices))
        value = None if weights is None else torch.from_numpy(matrix.data)
        return sparse_tensor_class()(rowptr=indptr, col=indices, value=value, sparse_sizes=size, is_sorted=True)
    matrix.sum_duplicates()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sparse (CSR tensor support|invariant checks)")
        indptr, indices, data = map(torch.from_numpy, (matrix.indptr, matrix.indices, matrix.data))
        csr = torch.sparse_csr_tensor(indptr, indices, data, size)
        return csr if to == "csr" else csr.to_sparse_coo()
