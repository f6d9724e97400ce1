"""A block says where its edges lie in the graph, if the request asks for that."""

from dataclasses import replace

import numpy as np
import pytest
from torch_geometric.loader import NeighborLoader
from torch_geometric.typing import WITH_PYG_LIB, WITH_TORCH_SPARSE

import scalegnn as sg
from scalegnn.graph.items import NodeItems
from scalegnn.options import SAMPLERS, SamplerOptions
from scalegnn.public_graph import data_of
from scalegnn.sampling.adapters import Loader
from scalegnn.sampling.named import build_sampler
from scalegnn.sampling.protocol import Request
from scalegnn.sampling.streaming import schedule_for
from tests.graphs import assert_features_name_the_edges, awkward, numbered

NEEDS_PYG_LIB = pytest.mark.skipif(not (WITH_PYG_LIB or WITH_TORCH_SPARSE), reason="PyG's loader needs a back end")
FLAGS = [{"sampler": name, "parts": 4 if name == "cluster" else None} for name in SAMPLERS] + [{"weighted": True}]


def asking(graph, layers=2):
    graph = data_of(graph)
    items = NodeItems(graph, np.sort(graph.splits[0]["train"]))
    return Request(graph=graph, items=items, layers=layers, hops=2, seed=0, edge_ids=True)


@pytest.mark.parametrize("share", [(0, 1), (1, 2)])
@pytest.mark.parametrize("layers", [2, None])
@pytest.mark.parametrize("flags", FLAGS, ids=str)
def test_each_id_names_the_edge_with_the_same_ends_and_weight(flags, layers, share):
    sampler = build_sampler(SamplerOptions(**flags), 2)
    request = asking(sg.load(awkward(weighted=True)), layers)  # the weights tell repeated edges apart
    topology = request.graph.topology
    (sample,) = next(schedule_for(sampler, request).epoch(0, share=share))
    for block in sample.blocks:
        assert len(block.edge_ids) == len(block.indices) > 0
        sources = block.indices if block.sources is None else block.sources[block.indices]
        targets = np.repeat(block.targets, np.diff(block.indptr))
        assert np.array_equal(topology.indices[block.edge_ids], sources)
        assert np.array_equal(np.searchsorted(topology.indptr, block.edge_ids, "right") - 1, targets)
        assert np.array_equal(topology.weights[block.edge_ids], block.weights)
    (unasked,) = next(schedule_for(sampler, replace(request, edge_ids=False)).epoch(0, share=share))
    assert all(block.edge_ids is None for block in unasked.blocks)


@pytest.mark.parametrize("loader", [sg.sampling.NeighborLoader, pytest.param(NeighborLoader, marks=NEEDS_PYG_LIB)])
def test_a_loaders_edges_have_their_own_features(loader):
    data = numbered(awkward())
    request = asking(sg.load(data))
    (sample,) = next(schedule_for(Loader(loader(data, [3, 3], data.train_mask, batch_size=20)), request).epoch(0))
    for block in sample.blocks:
        assert_features_name_the_edges(request.graph, block, data)
    data.edge_index = data.edge_index.flip(1)
    with pytest.raises(sg.ScaleGNNError, match="another order"):
        schedule_for(Loader(loader(data, [3, 3])), request)
