"""A copy of a graph as PyG's Data or HeteroData."""

import numpy as np
import torch
from torch_geometric.data import Data, HeteroData

from scalegnn.graph.data import GraphData
from scalegnn.graph.edge_features import as_given
from scalegnn.graph.sets import NodeSet
from scalegnn.graph.typed import relation_edges

_MASKS = {"train": "train_mask", "valid": "val_mask", "test": "test_mask"}


def _node_attributes(graph: GraphData, nodes: NodeSet) -> dict[str, object]:
    rows = graph.to_rows(np.arange(len(nodes)))
    found: dict[str, object] = {"num_nodes": len(nodes)}
    if graph.schema is None or nodes.features.shape[1]:
        found = {"x": torch.from_numpy(nodes.features_as_given(rows))}
    if nodes.labels is not None:
        labels = torch.from_numpy(nodes.labels.read(rows))
        found["y"] = labels.squeeze(1) if labels.dim() == 2 else labels
    for part, chosen in nodes.splits[0].items() if nodes.splits else ():
        ids = torch.tensor(graph.to_ids(chosen))
        found[_MASKS[part]] = torch.zeros(len(nodes), dtype=torch.bool).index_fill_(0, ids, True)
    return found


def _tensors(**arrays: np.ndarray | None) -> dict[str, torch.Tensor]:
    """Of arrays that are copies already."""
    return {name: torch.from_numpy(array) for name, array in arrays.items() if array is not None}


def to_pyg(graph: GraphData) -> Data | HeteroData:
    graph.verify("A PyG Data")
    if graph.schema is None:
        weights, features, types = graph.topology.weights, graph.edge_features, graph.edges.types
        edges = _tensors(
            edge_index=graph.to_ids(graph.topology.edge_index()),
            edge_weight=None if weights is None else weights.copy(),
            edge_attr=None if features is None else as_given(features, np.arange(graph.num_edges)),
            edge_type=None if types is None else types.astype(np.int64),
        )
        return Data(**_node_attributes(graph, graph.nodes), **edges)
    data = HeteroData()
    for node_type, nodes in graph.node_sets.items():
        data[node_type].update(_node_attributes(graph, nodes))
    for number, relation in enumerate(graph.schema.relations):
        one = relation_edges(graph, number)
        data[relation].update(_tensors(edge_index=one.edge_index, edge_weight=one.weights, edge_attr=one.features))
    return data
