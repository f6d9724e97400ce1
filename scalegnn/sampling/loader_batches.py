"""Making a drop-in loader's batch: the attributes of the nodes and edges that were sampled."""

import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data, HeteroData
from torch_geometric.data.storage import BaseStorage
from torch_geometric.loader.utils import filter_custom_hetero_store, filter_custom_store
from torch_geometric.sampler import HeteroSamplerOutput
from torch_geometric.typing import SparseTensor
from torch_geometric.utils import is_sparse, select, to_torch_sparse_tensor

from scalegnn.errors import DataError
from scalegnn.graph.features import ArrayFeatures
from scalegnn.sampling.loader_sources import PygGraph, adjacency_values, edge_stores, node_stores
from scalegnn.sampling.loader_threads import Batch, Output
from scalegnn.sparse.matrix import select_rows


def batch_of(data: PygGraph, out: Output, custom_cls: type | None = None) -> Batch:
    """`data` cut down to `out`, with `n_id` and `e_id` unless it has its own, and with the counts of each hop."""
    typed = isinstance(out, HeteroSamplerOutput)
    if isinstance(data, Data | HeteroData):
        batch = _cut(data, out)
    else:
        read = filter_custom_hetero_store if typed else filter_custom_store
        batch = read(*data, out.node, out.row, out.col, out.edge, custom_cls)
    for name, ids in (("n_id", out.node), ("e_id", out.edge)):
        for store, value in _with_stores(batch, ids):
            if name not in store:
                store[name] = value
    for name in ("batch", "num_sampled_nodes", "num_sampled_edges"):
        for store, value in _with_stores(batch, getattr(out, name)):
            store[name] = value
    return batch


def _with_stores(batch: Batch, values: Any) -> list[tuple[BaseStorage, Any]]:
    """A field of a sampler's output is a dict by type for a HeteroData, and one value for a Data."""
    if isinstance(batch, HeteroData):
        return [(batch[key], value) for key, value in (values or {}).items() if value is not None]
    return [] if values is None else [(batch.stores[0], values)]


def _cut(data: Batch, out: Output) -> Batch:
    def field(name: str, key: object) -> Any:
        values = getattr(out, name)
        return values.get(key, torch.empty(0, dtype=torch.long)) if isinstance(values, dict) else values

    batch = copy.copy(data)
    cut_nodes, cut_edges = node_stores(batch), edge_stores(batch)
    for node_type, store in node_stores(data).items():
        nodes = field("node", node_type)
        for key, value in store.items():
            if key == "num_nodes":
                cut_nodes[node_type][key] = len(nodes)
            elif key not in ("edge_index", "adj_t") and store.is_node_attr(key):
                cut_nodes[node_type][key] = _select(key, value, nodes, data.__cat_dim__(key, value, store))
    for relation, store in edge_stores(data).items():
        edge_index, edges = torch.stack([field("row", relation), field("col", relation)]), field("edge", relation)
        for key, value in store.items():
            if key == "edge_index":
                cut_edges[relation][key] = edge_index.to(value.device)
            elif key == "adj_t" and is_sparse(value):
                sizes = len(field("node", relation[2])), len(field("node", relation[0]))
                cut_edges[relation][key] = _adjacency(value, edge_index, edges, sizes)
            elif key != "num_nodes" and not store.is_node_attr(key) and store.is_edge_attr(key):
                # Where a typed graph's edges were made bidirectional, they have no ids, and so no attributes.
                dim = data.__cat_dim__(key, value, store)
                cut_edges[relation][key] = None if edges is None else _select(key, value, edges, dim)
    return batch


def _select(key: str, value: Any, ids: Tensor, dim: int) -> Any:
    # The Data is the user's, who may have changed it since the ids were checked. So may a transform the ids.
    length = value.shape[dim] if hasattr(value, "shape") else len(value)
    if len(ids) and not 0 <= ids.numpy().min() <= ids.numpy().max() < length:
        raise DataError(f"The Data's `{key}` is too short for its graph. After changing a Data, make a new loader.")
    if isinstance(value, np.ndarray):
        if dim == 0 and value.ndim == 2 and value.dtype == np.float32 and value.flags.c_contiguous:
            return select_rows(ArrayFeatures(np.asarray(value)), ids.numpy())
        taken = np.take(value, ids.numpy(), axis=dim)
        return torch.from_numpy(taken) if taken.dtype.kind in "biuf" else taken
    if isinstance(value, Tensor):
        plain = value.layout == torch.strided and value.is_cpu and value.dtype == torch.float32
        if plain and dim == 0 and value.dim() == 2 and value.is_contiguous() and not value.requires_grad:
            return select_rows(value, ids.numpy())
        ids = ids.to(value.device)
    return select(value, ids, dim)


def _adjacency(
    whole: Tensor | SparseTensor, edge_index: Tensor, edges: Tensor | None, sizes: tuple[int, int]
) -> Tensor | SparseTensor:
    """The batch's `adj_t`, of the same class and layout as the whole graph's."""
    values = adjacency_values(whole)
    values = None if values is None or edges is None else _select("adj_t", values, edges, 0)
    if isinstance(whole, SparseTensor):
        sources, targets = edge_index.to(whole.device())
        return SparseTensor(row=targets, col=sources, value=values, sparse_sizes=sizes, trust_data=True)
    return to_torch_sparse_tensor(edge_index.flip(0).to(whole.device), values, sizes, layout=whole.layout)
