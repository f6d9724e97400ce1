"""What a drop-in loader reads from a Data, a HeteroData or a (FeatureStore, GraphStore) pair.

A graph without types is read as a typed one with the one relation `PLAIN`.
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch_geometric import EdgeIndex
from torch_geometric.data import Data, FeatureStore, GraphStore, HeteroData, remote_backend_utils
from torch_geometric.data.storage import BaseStorage
from torch_geometric.typing import SparseTensor
from torch_geometric.utils import is_sparse

from scalegnn.checks import unknown
from scalegnn.errors import DataError, OptionError
from scalegnn.graph.ids import as_array, check_ids
from scalegnn.graph.schema import Relation
from scalegnn.graph.sets import EDGES, NODES
from scalegnn.kernels.csr import row_of_entries
from scalegnn.public_graph import Graph
from scalegnn.storage.pyg_stores import is_pair

PLAIN: Relation = (NODES, EDGES, NODES)
PygGraph: TypeAlias = Data | HeteroData | tuple[FeatureStore, GraphStore]
# An attribute's values by node type, and by relation.
Values = tuple[dict[str, np.ndarray], dict[Relation, np.ndarray]]


class Source(ABC):
    data: PygGraph
    typed: bool
    sizes: dict[str, int]  # each node type's number of nodes
    relations: list[Relation]

    @abstractmethod
    def _given_edges(self, relation: Relation) -> object:
        """[2, edges], not checked yet."""

    @abstractmethod
    def values(self, name: str) -> Values:
        """The attribute `name`, from every node type and relation that has it."""

    def edges(self, relation: Relation) -> tuple[np.ndarray, np.ndarray]:
        """The sources and the targets. An edge's id is its place here."""
        where = f"the edge_index of {relation}" if self.typed else "edge_index"
        return self.checked_pairs(relation, self._given_edges(relation), where)

    def checked_pairs(self, relation: Relation, pairs: object, where: str) -> tuple[np.ndarray, np.ndarray]:
        array = as_array(pairs.as_tensor() if isinstance(pairs, EdgeIndex) else pairs)
        if array.ndim != 2 or len(array) != 2:
            raise DataError(f"{where} must have the shape [2, edges], not {list(array.shape)}.")
        sources, targets = (self.size_of(node_type) for node_type in relation[::2])
        return check_ids(array[0], sources, where), check_ids(array[1], targets, where)

    def size_of(self, node_type: str) -> int:
        if node_type not in self.sizes:
            raise unknown("node type", node_type, self.sizes)
        return self.sizes[node_type]

    def relation_named(self, given: str | Sequence[str]) -> Relation:
        """As in PyG, a relation is given whole, by its two node types, or by its name. It need not have edges."""
        parts = tuple(given.split("__") if isinstance(given, str) else given)
        found = [relation for relation in self.relations if parts in (relation[::2], relation[1:2])]
        if len(found) > 1 and (parts[0], "to", parts[-1]) not in found:
            raise OptionError(f"{given!r} could mean any of {found}. Name one of them in full.")
        if len(found) == 1:
            return found[0]
        if len(parts) not in (2, 3):
            raise self.no_relation(given)
        return parts[0], parts[1] if len(parts) == 3 else "to", parts[-1]

    def no_relation(self, given: object) -> OptionError:
        return OptionError(f"There is no relation {given!r}. The graph has {self.relations}.")


class DataSource(Source):
    def __init__(self, data: Data | HeteroData) -> None:
        self.data, self.typed = data, isinstance(data, HeteroData)
        self._nodes, self._edges = node_stores(data), edge_stores(data)
        self.relations, self.sizes = list(self._edges), {}
        for node_type in dict.fromkeys([*self._nodes, *(end for one in self.relations for end in one[::2])]):
            counted = self._nodes.get(node_type) if self.typed else data  # a subclass of Data may count for itself
            if counted is None or (size := counted.num_nodes) is None:
                owner = f"The node type {node_type!r}" if self.typed else "The Data"
                raise DataError(f"{owner} does not say how many nodes it has. Give it `x` or `num_nodes`.")
            self.sizes[node_type] = int(size)

    def _given_edges(self, relation: Relation) -> object:
        store = self._edges[relation]
        edge_index, adj_t = store.get("edge_index"), store.get("adj_t")
        if not is_sparse(adj_t):
            if edge_index is None and "adj" in store:
                raise DataError("These loaders read the edges from `edge_index` or a sparse `adj_t`, not from `adj`.")
            return np.empty((2, 0), np.int64) if edge_index is None else edge_index
        if edge_index is None:
            return _entries(adj_t)
        if adjacency_values(adj_t) is not None and not np.array_equal(edge_index.cpu().numpy(), _entries(adj_t)):
            raise DataError("`adj_t` and `edge_index` do not list the same edges in the same order. Keep one of them.")
        return edge_index

    def values(self, name: str) -> Values:
        nodes = {key: store for key, store in self._nodes.items() if name in store}
        edges = {key: store for key, store in self._edges.items() if name in store}
        if nodes and not self.typed:  # a Data keeps both kinds in one store
            nodes, edges = (nodes, {}) if self._nodes[NODES].is_node_attr(name) else ({}, edges)
        return (
            {key: as_array(store[name]) for key, store in nodes.items()},
            {key: as_array(store[name]) for key, store in edges.items()},
        )


class StoreSource(Source):
    def __init__(self, pair: tuple[FeatureStore, GraphStore]) -> None:
        self.data = features, graph = pair
        kinds = list(dict.fromkeys(attribute.edge_type for attribute in graph.get_all_edge_attrs()))
        attributes = features.get_all_tensor_attrs()
        self.typed = kinds != [None]
        self.relations = kinds if self.typed else [PLAIN]
        if self.typed:
            groups = [attribute.group_name for attribute in attributes if isinstance(attribute.group_name, str)]
            node_types = dict.fromkeys([*groups, *(end for relation in kinds for end in relation[::2])])
            self.sizes = {name: remote_backend_utils.num_nodes(features, graph, name) for name in node_types}
        elif size := graph.get_all_edge_attrs()[0].size:
            self.sizes = {NODES: max(size)}
        else:
            raise DataError("The GraphStore does not say how many nodes it has. Give `size` to `put_edge_index`.")

    def _given_edges(self, relation: Relation) -> object:
        if not self.typed:
            return torch.stack(self.data[1].coo()[:2])
        return torch.stack([by_relation[relation] for by_relation in self.data[1].coo([relation])[:2]])

    def values(self, name: str) -> Values:
        found = {}
        for attribute in map(copy.copy, self.data[0].get_all_tensor_attrs()):
            if attribute.attr_name == name:
                attribute.index = None
                found[attribute.group_name] = as_array(self.data[0].get_tensor(attribute))
        if self.typed:
            nodes = {group: array for group, array in found.items() if group in self.sizes}
            return nodes, {group: array for group, array in found.items() if group in self.relations}
        for array in found.values():
            is_for_nodes = len(array) == self.sizes[NODES] and "edge" not in name
            return ({NODES: array}, {}) if is_for_nodes else ({}, {PLAIN: array})
        return {}, {}


def source_of(data: PygGraph | Graph) -> Source:
    if isinstance(data, Graph):
        data = data.to_pyg()
    if isinstance(data, Data | HeteroData):
        return DataSource(data)
    if is_pair(data):
        return StoreSource(data)
    raise DataError(
        f"A loader takes a Data, a HeteroData, a Graph or a (FeatureStore, GraphStore), not a {type(data).__name__}."
    )


def node_stores(data: Data | HeteroData) -> dict[str, BaseStorage]:
    return dict(data.node_items()) if isinstance(data, HeteroData) else {NODES: data.node_stores[0]}


def edge_stores(data: Data | HeteroData) -> dict[Relation, BaseStorage]:
    return dict(data.edge_items()) if isinstance(data, HeteroData) else {PLAIN: data.edge_stores[0]}


def _entries(adj_t: Tensor | SparseTensor) -> np.ndarray:
    """The `edge_index` of a transposed adjacency matrix, in the order of `adjacency_values`."""
    if isinstance(adj_t, SparseTensor):
        targets, sources = map(as_array, adj_t.coo()[:2])
    elif adj_t.layout == torch.sparse_csr:
        targets, sources = row_of_entries(as_array(adj_t.crow_indices())), as_array(adj_t.col_indices())
    elif adj_t.layout == torch.sparse_csc:
        targets, sources = as_array(adj_t.row_indices()), row_of_entries(as_array(adj_t.ccol_indices()))
    else:
        targets, sources = as_array(adj_t._indices())
    return np.stack([sources, targets])


def adjacency_values(adj_t: Tensor | SparseTensor) -> Tensor | None:
    if isinstance(adj_t, SparseTensor):
        return adj_t.storage.value()
    return adj_t._values() if adj_t.layout == torch.sparse_coo else adj_t.values()
