"""Graphs in .npz files: gnn-benchmark's CSR layout, or plain arrays of edges, features and labels."""

from pathlib import Path

import numpy as np
import scipy.sparse

from scalegnn.datasets.npz_file import NpzFile, PickledArray
from scalegnn.errors import DataError
from scalegnn.graph.data import GraphData
from scalegnn.graph.edge_features import usable_edge_attr
from scalegnn.graph.edges import Direction, build_edge_features, build_topology
from scalegnn.graph.features import ArrayFeatures, FeatureSource, checked_rows, checked_sparse
from scalegnn.graph.ids import check_ids
from scalegnn.graph.labels import make_labels
from scalegnn.graph.splits import find_splits
from scalegnn.progress import say

_FEATURES = ("node_features", "attr_matrix", "features", "x")
_LABELS = ("node_labels", "labels", "y")
_WEIGHTS = ("edge_weight", "edge_weights")
# With only edges to go by, the largest id gives the number of nodes. Beyond these it is a database key.
_ALWAYS_PLAUSIBLE, _MOST_NODES_PER_ENDPOINT = 1 << 24, 100


def _first(file: NpzFile, keys: tuple[str, ...]) -> np.ndarray | None:
    return next((file[key] for key in keys if key in file), None)


def _csr(file: NpzFile, prefix: str) -> scipy.sparse.csr_matrix:
    data, indices, indptr, shape = (file[f"{prefix}_{part}"] for part in ("data", "indices", "indptr", "shape"))
    try:
        columns = int(shape[1])
        if len(outside := indices[(indices < 0) | (indices >= columns)]):
            raise ValueError(f"it has {columns} columns, and holds the index {outside[0]}")
        matrix = scipy.sparse.csr_matrix((data.astype(np.float32), indices, indptr), shape=tuple(shape))
        matrix.check_format(full_check=True)
    except (IndexError, TypeError, ValueError) as error:
        raise DataError(f"{file.path}: the {prefix}_* arrays are not a valid CSR matrix: {error}.") from error
    return matrix


def _edges(file: NpzFile) -> tuple[np.ndarray, np.ndarray | None, int | None]:
    """The [2, edges] endpoints, their weights, and the number of nodes if the file states it."""
    if "adj_indptr" in file:
        matrix = _csr(file, "adj")
        matrix.eliminate_zeros()
        entries = matrix.tocoo()
        weights = None if (entries.data == 1).all() else entries.data
        return np.stack([entries.row, entries.col]), weights, matrix.shape[0]
    if "edges" in file:
        edges = file["edges"]
        return edges.T if edges.shape[1:] == (2,) else edges, _first(file, _WEIGHTS), None
    if "edge_index" in file:
        return file["edge_index"], _first(file, _WEIGHTS), None
    raise DataError(
        f"{file.path} holds no graph: expected adj_indptr, edges or edge_index, and found "
        f"{', '.join(file) or 'no arrays'}."
    )


def _features(file: NpzFile) -> FeatureSource | None:
    if "attr_indptr" in file:
        matrix = _csr(file, "attr")
        return checked_sparse(matrix.indptr, matrix.indices, matrix.data, matrix.shape[1], str(file.path))
    x = _first(file, _FEATURES)
    return None if x is None else ArrayFeatures(checked_rows(x, str(file.path)))


def has_edge_attr(path: Path) -> bool:
    """Only a list of edges gives its rows an order to follow."""
    return "edge_attr" in (file := NpzFile(path)) and "adj_indptr" not in file


def _edge_attr(file: NpzFile, num_edges: int) -> np.ndarray | None:
    if not has_edge_attr(file.path):
        return None
    try:
        values = file["edge_attr"]
    except PickledArray:
        say(f"{file.path}: leaving out edge_attr, which is pickled.")
        return None
    return values if usable_edge_attr(values, num_edges, f"{file.path}, edge_attr") else None


def _count_nodes(edges: np.ndarray, where: str) -> int:
    count = int(check_ids(edges, 2**62, where).max(initial=-1)) + 1
    if count > max(_ALWAYS_PLAUSIBLE, _MOST_NODES_PER_ENDPOINT * edges.size):
        raise DataError(
            f"{where}: node id {count - 1} is far beyond its {edges.size // 2} edges. Number the nodes from 0."
        )
    return count


def read_npz(path: Path, *, directed: bool, task: str | None, keep_split: bool) -> GraphData:
    file, where = NpzFile(path), str(path)
    edges, weights, num_nodes = _edges(file)
    x = _features(file)
    y = _csr(file, "labels").toarray() if "labels_indptr" in file else _first(file, _LABELS)
    if num_nodes is None:
        sized = next((array for array in (x, y) if array is not None and array.shape), None)
        num_nodes = _count_nodes(edges, where) if sized is None else sized.shape[0]
    try:
        names = file["class_names"].astype(str).ravel().tolist() if "class_names" in file else None
    except PickledArray:
        say(f"{path}: leaving out the class names, which are pickled.")
        names = None
    direction: Direction = "keep" if directed else "symmetrise"
    topology = build_topology(edges, weights, num_nodes, direction, where)
    edge_attr = _edge_attr(file, edges.shape[1])
    return GraphData.of(
        topology,
        ArrayFeatures(np.empty((num_nodes, 0), np.float32)) if x is None else x,
        None if y is None else make_labels(y, num_nodes, where, task=task, class_names=names),
        find_splits(file, num_nodes, where) if keep_split else [],
        name=path.name,
        edge_features=None if edge_attr is None else build_edge_features(edge_attr, edges, topology, direction),
    )
