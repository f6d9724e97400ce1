"""Edge features and integer node features reach the graph unchanged. Each edge's features name that edge."""

import numpy as np
import pytest
import torch
from torch_geometric.data import Data
from torch_geometric.utils import sort_edge_index

from scalegnn.datasets.sources import load_data


def awkward_data(num_nodes=30, num_edges=200):
    """Directed, with repeats and self-loops. An edge's features are its source, its target and its own number."""
    edge_index = torch.randint(num_nodes - 2, (2, num_edges), generator=torch.Generator().manual_seed(0))
    edge_attr = torch.cat([edge_index.T, torch.arange(num_edges)[:, None]], dim=1).float()
    return Data(x=torch.arange(num_nodes).float()[:, None], edge_index=edge_index, edge_attr=edge_attr)


@pytest.mark.parametrize("is_sorted", [False, True])
def test_edge_order_finds_each_of_the_users_edges(is_sorted):
    data = awkward_data()
    if is_sorted:
        data.edge_index, data.edge_attr = sort_edge_index(data.edge_index, data.edge_attr)
    graph = load_data(data)
    positions = graph.edge_order()
    assert np.array_equal(graph.topology.edge_index()[:, positions], data.edge_index)
    assert np.array_equal(graph.edge_features.read(positions), data.edge_attr)


@pytest.mark.parametrize("largest", [7, 16_777_217, -(2**62) - 1])
def test_integers_stay_exact(largest):
    codes = torch.tensor([largest, largest - 1, 0])
    graph = load_data(Data(x=codes, edge_index=torch.tensor([[0, 1, 2], [0, 1, 2]]), edge_attr=codes))
    for source in (graph.integer_features, graph.edge_features):
        rows = source.read(np.arange(3))
        assert (source.is_flat, rows.dtype, rows.tolist()) == (True, np.int64, codes[:, None].tolist())
