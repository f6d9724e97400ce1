"""PyG `Data` and `HeteroData` objects and datasets."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch
from torch_geometric.data import Data, Dataset, HeteroData
from torch_geometric.utils import to_edge_index

from scalegnn.errors import DataError, OptionError
from scalegnn.graph.data import GraphData
from scalegnn.graph.edge_features import RowSource, usable_edge_attr
from scalegnn.graph.edge_order import EdgeOrder
from scalegnn.graph.edges import Direction, build_edge_features, build_topology
from scalegnn.graph.features import ArrayFeatures, FeatureSource, checked_rows, checked_sparse
from scalegnn.graph.ids import as_array
from scalegnn.graph.integer_features import IntegerMark, integers_of
from scalegnn.graph.labels import make_labels
from scalegnn.graph.schema import edge_type_dtype
from scalegnn.graph.sets import NodeSet
from scalegnn.graph.splits import KEYS, find_splits
from scalegnn.graph.typed import RelationEdges, typed_graph
from scalegnn.kernels import csr
from scalegnn.progress import warn

_TIMES = ("time", "edge_time", "node_time", "timestamp", "timestamps", "t")


def _edges(data: Data, where: str = "The Data") -> tuple[np.ndarray, np.ndarray | None]:
    if data.edge_index is not None:
        return as_array(data.edge_index), None if data.edge_weight is None else as_array(data.edge_weight)
    if "adj_t" not in data:
        raise DataError(f"{where} has no edge_index or adj_t. For a graph with no edges, use shape [2, 0].")
    dense = getattr(data.adj_t, "layout", None) == torch.strided
    (targets, sources), values = to_edge_index(data.adj_t.to_sparse() if dense else data.adj_t)
    weights = None if values is None or bool((values == 1).all()) else as_array(values)
    return np.stack([as_array(sources), as_array(targets)]), weights


def _features(x: object, where: str) -> FeatureSource:
    if hasattr(x, "to_torch_sparse_coo_tensor"):  # torch-sparse's
        x = x.to_torch_sparse_coo_tensor()
    if isinstance(x, torch.Tensor) and x.layout != torch.strided and x.sparse_dim() == x.dim() == 2:
        entries = x.detach().cpu().to_sparse_coo().coalesce()
        (rows, columns), values = as_array(entries.indices()), as_array(entries.values())
        return checked_sparse(np.searchsorted(rows, np.arange(len(x) + 1)), columns, values, x.shape[1], where)
    if hasattr(x, "tocsr"):  # SciPy's
        matrix = x.tocsr()
        return checked_sparse(matrix.indptr, matrix.indices, matrix.data, matrix.shape[1], where)
    return ArrayFeatures(checked_rows(as_array(x), where))


def _integers(x: object) -> RowSource | IntegerMark | None:
    if x is None or (isinstance(x, torch.Tensor) and x.is_floating_point()):
        return None
    return integers_of(as_array(x))


def _warn_of_ignored(data: Data, name: str) -> None:
    """Ignoring these can make scores look better than they are."""
    if times := [key for key in _TIMES if isinstance(getattr(data, key, None), torch.Tensor | np.ndarray)]:
        warn(
            f"{name}.{times[0]} is ignored: neighbours are not sampled by time, so later edges reach earlier "
            "predictions. If that matters, keep only the edges up to a date."
        )
    if links := [key for key in data.keys() if key.endswith("edge_label_index")]:  # noqa: SIM118
        warn(
            f"{name}.{links[0]} is ignored: the task is on nodes, and all of edge_index is used, even edges that are "
            "listed there as held out."
        )


def _from_dicts(data: Data, split: Mapping[str, Mapping[str, object]]) -> HeteroData:
    """OGB's datasets hold a typed graph as a Data of dicts."""
    typed = HeteroData()
    for key in ("num_nodes", "x", "y", "edge_index", "edge_attr"):
        for name, value in (getattr(data, f"{key}_dict", None) or {}).items():
            typed[name][key] = value
    for part, by_type in split.items():
        for name, ids in by_type.items():
            typed[name][part] = ids
    return typed


def _target_of(data: HeteroData, name: str) -> str:
    """The one type that has labels, or the one of those that has a split."""
    labelled = [node_type for node_type in data.node_types if "y" in data[node_type]]
    with_split = [node_type for node_type in labelled if not KEYS.keys().isdisjoint(data[node_type].keys())]
    if len(labelled) > 1 and len(with_split) != 1:
        raise OptionError(f"{name} has labels for {' and '.join(labelled)}. Choose, as in target={labelled[0]!r}.")
    return [*with_split, *labelled, *data.node_types][0]


def _node_set(nodes: Mapping[str, object], count: int, where: str, *, task: str | None, keep_split: bool) -> NodeSet:
    x, y = nodes.get("x"), nodes.get("y")
    features = _features(torch.empty(count, 0) if x is None else x, f"{where}.x")
    if features.shape[0] != count:
        raise DataError(f"{where}: there are {features.shape[0]} feature rows for {count} nodes.")
    return NodeSet(
        features,
        None if y is None else make_labels(as_array(y), count, f"{where}.y", task=task),
        find_splits(nodes, count, where) if keep_split else [],
        integers=_integers(x) if isinstance(features, ArrayFeatures) else None,
    )


def _typed(data: HeteroData, name: str, *, task: str | None, keep_split: bool, target: str | None) -> GraphData:
    if not data.node_types:
        raise DataError(f"{name} has no node types. Give each type `x` or `num_nodes`.")
    target, node_sets, relations = _target_of(data, name) if target is None else target, {}, {}
    for node_type, nodes in data.node_items():
        where, count, given = f"{name}[{node_type!r}]", int(nodes.num_nodes or 0), nodes.to_dict()
        _warn_of_ignored(Data.from_dict(given), where)
        if node_type == target:
            node_sets[node_type] = _node_set(given, count, where, task=task, keep_split=keep_split)
            continue
        try:
            node_sets[node_type] = _node_set(given, count, where, task=None, keep_split=True)
        except DataError as error:  # nothing reads the labels of a type that is not the target
            node_sets[node_type] = _node_set({"x": given.get("x")}, count, where, task=None, keep_split=False)
            warn(f"The labels and the split of {node_type!r} are left out. {error}")
    for relation, store in data.edge_items():
        where, attributes = f"{name}[{relation}]", Data.from_dict(store.to_dict())
        _warn_of_ignored(attributes, where)
        edges, weights = _edges(attributes, where)
        values = as_array(store.edge_attr) if "edge_attr" in store else None
        is_usable = values is not None and usable_edge_attr(values, edges.shape[-1], f"{where}.edge_attr")
        relations[relation] = RelationEdges(edges, weights, values if is_usable else None)
    graph = typed_graph(name, node_sets, relations, target)
    orders = {one: EdgeOrder.of(edges.edge_index, len(node_sets[one[2]])) for one, edges in relations.items()}
    return replace(graph, edges=replace(graph.edges, given_orders=orders))


def _edge_types(data: Data, edges: np.ndarray, name: str) -> np.ndarray | None:
    """The relations that RGCNConv takes, in the order of the topology. Many models never read them."""
    if (values := getattr(data, "edge_type", None)) is None:
        return None
    values = as_array(values)
    if values.dtype.kind not in "iu" or values.shape != edges.shape[1:] or not values.min(initial=0) >= 0:
        warn(f"{name}.edge_type is left out. It must hold a whole number from 0 for each of {edges.shape[1]} edges.")
        return None
    order = csr.group(np.ascontiguousarray(edges[1], np.int64), int(data.num_nodes or 0))[1]
    return values.astype(edge_type_dtype(int(values.max(initial=0)) + 1))[order]


def from_pyg(
    source: Data | HeteroData | Dataset,
    *,
    task: str | None,
    keep_split: bool = True,
    direction: Direction = "keep",
    target: str | None = None,
) -> GraphData:
    """The graph of a `Data`, or of a dataset that holds one. Float32 features are shared, not copied."""
    name, data = type(source).__name__, source
    if isinstance(source, Dataset):
        if len(source) != 1:
            raise DataError(f"{name} holds {len(source)} graphs. Pass one, or join them with PyG's Batch.")
        data = source[0]
    if isinstance(data, Data) and "edge_index_dict" in data:
        data = _from_dicts(data, source.get_idx_split() if hasattr(source, "get_idx_split") else {})
    if isinstance(data, HeteroData):
        return _typed(data, name, task=task, keep_split=keep_split, target=target)
    if not isinstance(data, Data):
        raise DataError(f"Cannot load a {name}. Pass a name, a path, a URL, or a PyG Data or dataset.")

    _warn_of_ignored(data, name)
    edges, weights = _edges(data)
    num_nodes = int(data.num_nodes or 0)
    x = _features(torch.empty(num_nodes, 0) if data.x is None else data.x, f"{name}.x")
    # OGB's datasets keep their split beside the Data.
    split = source.get_idx_split() if hasattr(source, "get_idx_split") else data.to_dict()
    topology = build_topology(edges, weights, num_nodes, direction, f"{name}.edge_index")
    edge_attr, edge_features = None if data.edge_attr is None else as_array(data.edge_attr), None
    if edge_attr is not None and usable_edge_attr(edge_attr, edges.shape[1], f"{name}.edge_attr"):
        edge_features = build_edge_features(edge_attr, edges, topology, direction)
    return GraphData.of(
        topology,
        x,
        None if data.y is None else make_labels(as_array(data.y), num_nodes, f"{name}.y", task=task),
        find_splits(split, num_nodes, name) if keep_split else [],
        name=name,
        edge_features=edge_features,
        integer_features=_integers(data.x) if isinstance(x, ArrayFeatures) else None,
        given_order=EdgeOrder.of(edges, num_nodes) if direction == "keep" else None,
        edge_types=_edge_types(data, edges, name) if direction == "keep" else None,
    )
