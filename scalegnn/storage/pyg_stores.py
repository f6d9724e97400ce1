"""PyG's remote back end interface, both ways."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeGuard

import numpy as np
import torch
from torch_geometric.data import EdgeAttr, FeatureStore, GraphStore, TensorAttr

from scalegnn.errors import DataError, OptionError, ScaleGNNError, StorageError
from scalegnn.graph.arrays import checksums
from scalegnn.graph.data import GraphData
from scalegnn.graph.edge_features import as_given, usable_edge_attr
from scalegnn.graph.edges import build_edge_features, build_topology
from scalegnn.graph.features import ArrayFeatures, checked_rows
from scalegnn.graph.ids import as_array, check_offsets, select_nodes
from scalegnn.graph.labels import make_labels
from scalegnn.graph.splits import KEYS, find_splits
from scalegnn.graph.topology import Topology
from scalegnn.graph.traffic import Traffic
from scalegnn.hardware.memory import available_bytes
from scalegnn.kernels.csr import row_of_entries
from scalegnn.kernels.sample import sample_rows
from scalegnn.storage.hot_rows import HotRows
from scalegnn.urls import without_secrets

_MASKS = {"train_mask": "train", "val_mask": "valid", "test_mask": "test"}
# Features are told apart by this many rows, since reading all is what a remote store is there to avoid.
_ROWS_HASHED = 1024


def is_pair(source: object) -> TypeGuard[tuple[FeatureStore, GraphStore]]:
    if not isinstance(source, tuple | list) or len(source) != 2:
        return False
    return isinstance(source[0], FeatureStore) and isinstance(source[1], GraphStore)


def _edges(store: GraphStore) -> tuple[np.ndarray, int]:
    attributes = store.get_all_edge_attrs()
    if len(kinds := {one.edge_type for one in attributes}) != 1:
        raise DataError(f"The GraphStore has {len(kinds)} types of edges. It needs exactly one.")
    first, layout = attributes[0], attributes[0].layout.value
    if first.edge_type is not None and first.edge_type[0] != first.edge_type[-1]:
        raise DataError(f"The GraphStore's edges join two types of nodes: {first.edge_type}. That is not supported.")
    sources, targets = map(as_array, store.get_edge_index(first))
    if layout != "coo":
        offsets, ids = (sources, targets) if layout == "csr" else (targets, sources)
        check_offsets(offsets, len(ids), f"The GraphStore's {layout} offsets")
        sources, targets = (row_of_entries(offsets), ids) if layout == "csr" else (ids, row_of_entries(offsets))
    if sources.shape != targets.shape:
        raise DataError(f"The GraphStore has {len(sources)} sources for {len(targets)} targets.")
    return np.stack([sources, targets]), max(first.size or [0])


@dataclass(frozen=True, eq=False)
class _StoredIntegers:
    """The RowSource of a FeatureStore's integer `x`. How large its values are is not known, so no cache rounds them."""

    fetch: Callable[[np.ndarray], np.ndarray]
    shape: tuple[int, ...]
    is_flat: bool

    dtype = np.dtype(np.int64)

    def read(self, positions: np.ndarray) -> np.ndarray:
        return self.fetch(positions).reshape(len(positions), self.shape[1]).astype(np.int64)

    def checksums(self) -> list[str]:
        """There are none, because that would take all rows."""
        return []


def from_stores(
    pair: tuple[FeatureStore, GraphStore], *, task: str | None, keep_split: bool, cache_size: int | None
) -> GraphData:
    """Edges, labels and splits are read at once. Rows of `x` are fetched as they are needed."""
    store, name, traffic = pair[0], type(pair[0]).__name__, Traffic()
    attributes = {one.attr_name: copy.copy(one) for one in store.get_all_tensor_attrs()}
    for one in attributes.values():
        one.group_name = one.group_name if one.is_set("group_name") else None
    groups = {one.group_name for one in store.get_all_tensor_attrs() if isinstance(one.group_name, str)}
    if "x" not in attributes or len(groups) > 1:
        found = f"the groups {sorted(groups)}" if len(groups) > 1 else f"only {sorted(map(str, attributes))}"
        raise DataError(f"{name} must hold one group of nodes, with features named x. It has {found}.")

    def get(key: str, ids: np.ndarray | None = None) -> np.ndarray:
        wanted = copy.copy(attributes[key])
        wanted.index = None if ids is None else torch.tensor(ids)
        traffic.add(requests=1)
        try:
            found = store.get_tensor(wanted)
        except ScaleGNNError:
            raise
        except Exception as error:
            raise StorageError(f"{name} failed to give {key}: {without_secrets(repr(error))[:300]}") from error
        if found is None or (ids is not None and len(found) != len(ids)):
            raise DataError(f"{name} gave {'nothing' if found is None else f'{len(found)} rows'} for {key}.")
        return as_array(found)

    def fetch(ids: np.ndarray) -> np.ndarray:
        rows = get("x", ids)
        try:
            return checked_rows(rows, f"{name}'s x")
        except DataError:
            for node, row in zip(ids, rows, strict=True):  # name the node, and not its place in the request
                checked_rows(row[None], f"{name}'s x", node)
            raise

    edges, size = _edges(pair[1])
    shape = store.get_tensor_size(copy.copy(attributes["x"]))
    nodes = int(shape[0]) if shape else size or int(edges.max(initial=-1)) + 1
    some = fetch(np.unique(np.linspace(0, nodes - 1, min(nodes, _ROWS_HASHED)).astype(np.int64)))
    weights = get("edge_weight") if "edge_weight" in attributes else getattr(pair[1], "edge_weight", None)
    topology = build_topology(edges, None if weights is None else as_array(weights), nodes, "keep", "The GraphStore")
    described = ArrayFeatures(np.broadcast_to(np.float32(0), (nodes, some.shape[1])))
    features = HotRows(described, fetch, topology, cache_size or available_bytes() // 4, traffic)
    labels = make_labels(get("y"), nodes, f"{name}'s y", task=task) if "y" in attributes else None
    splits = find_splits({key: get(key) for key in attributes if key in KEYS}, nodes, name) if keep_split else []
    edge_attr = get("edge_attr") if "edge_attr" in attributes else getattr(pair[1], "edge_attr", None)
    edge_features = integers = None
    if edge_attr is not None and usable_edge_attr(as_array(edge_attr), topology.num_edges, f"{name}'s edge_attr"):
        edge_features = build_edge_features(as_array(edge_attr), edges, topology, "keep")
    if nodes and (first := get("x", np.arange(1))).dtype.kind in "iu":
        integers = _StoredIntegers(partial(get, "x"), features.shape, is_flat=first.ndim == 1)
    graph = GraphData.of(
        topology, features, labels, splits, name=name, edge_features=edge_features, integer_features=integers
    ).with_nodes(feature_checksums=checksums(some))
    graph.traffic = traffic
    return graph


class _ReadOnly:
    def _refuse(self, *arguments: object) -> bool:
        raise OptionError("A scalegnn graph does not change, so its stores can only be read.")

    _put_tensor = _remove_tensor = _put_edge_index = _remove_edge_index = _refuse


class GraphFeatureStore(_ReadOnly, FeatureStore):
    """`x`, and where the graph has them `y` and the three masks, under the group None."""

    def __init__(self, graph: GraphData) -> None:
        super().__init__()
        self._graph = graph
        self._masks = {key: np.zeros(graph.num_nodes, bool) for key in _MASKS if graph.splits}
        for key, mask in self._masks.items():
            mask[graph.splits[0][_MASKS[key]]] = True

    def get_all_tensor_attrs(self) -> list[TensorAttr]:
        names = ["x", "y"] if self._graph.labels else ["x"]
        return [TensorAttr(None, name) for name in [*names, *self._masks]]

    def _get_tensor(self, attr: TensorAttr) -> torch.Tensor:
        graph, index = self._graph, slice(None) if attr.index is None else attr.index
        if attr.group_name is not None or attr.attr_name not in [one.attr_name for one in self.get_all_tensor_attrs()]:
            raise KeyError(f"{graph.name} has no {attr.attr_name!r} in the group {attr.group_name!r}.")
        ids = np.arange(graph.num_nodes)[index] if isinstance(index, slice) else index
        rows = graph.to_rows(select_nodes(ids, graph.num_nodes, "index"))
        if attr.attr_name == "y":
            assert graph.labels is not None
            out = graph.labels.read(rows).reshape(len(rows), *graph.labels.values.shape[1:])
        else:
            out = graph.features_as_given(rows) if attr.attr_name == "x" else self._masks[attr.attr_name][rows]
        return torch.from_numpy(out)[0 if isinstance(index, int) else slice(None)]

    def _get_tensor_size(self, attr: TensorAttr) -> tuple[int, ...]:
        one = self._get_tensor(TensorAttr(attr.group_name, attr.attr_name, slice(0, 0)))
        return (self._graph.num_nodes, *one.shape[1:]) if attr.index is None else tuple(self._get_tensor(attr).shape)


class GraphEdgeStore(_ReadOnly, GraphStore):
    """The edges, of the type None. `edge_weight` and `edge_attr` are in the order of the csc layout."""

    def __init__(self, graph: GraphData) -> None:
        super().__init__()
        indptr, positions, _ = sample_rows(graph.topology.indptr, graph.to_rows(np.arange(graph.num_nodes)), -1, 0)
        edges = Topology(indptr, *graph.topology.at(positions))
        self._csc = torch.from_numpy(graph.to_ids(edges.indices).astype(np.int64)), torch.from_numpy(edges.indptr)
        self._size = graph.num_nodes, graph.num_nodes
        self.edge_weight = None if edges.weights is None else torch.from_numpy(edges.weights)
        features = graph.edge_features
        self.edge_attr = None if features is None else torch.from_numpy(as_given(features, positions))

    def get_all_edge_attrs(self) -> list[EdgeAttr]:
        return [EdgeAttr(None, "csc", size=self._size)]

    def _get_edge_index(self, edge_attr: EdgeAttr) -> tuple[torch.Tensor, torch.Tensor] | None:
        if edge_attr.edge_type is not None:
            return None
        return self._csc if edge_attr.layout.value == "csc" else getattr(self, edge_attr.layout.value)()[:2]
