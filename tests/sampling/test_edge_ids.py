"""A block says where its edges lie in the graph, if the request asks for that."""

from dataclasses import replace

import numpy as np
import pytest

import scalegnn as sg
from scalegnn.graph.items import NodeItems
from scalegnn.options import SAMPLERS, SamplerOptions
from scalegnn.public_graph import data_of
from scalegnn.sampling.adapters import Loader
from scalegnn.sampling.named import build_sampler
from scalegnn.sampling.protocol import Request
from scalegnn.sampling.streaming import schedule_for
from tests.graphs import awkward, learnable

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


def test_a_loader_and_a_streamed_graph_say_that_they_cannot(tmp_path):
    data = learnable(200)
    data.x = data.x.repeat(1, 8)
    with pytest.raises(sg.ScaleGNNError, match="ids of its edges"):
        schedule_for(Loader(sg.sampling.NeighborLoader(data, [2, 2])), asking(sg.load(data)))
    sg.sampling.reorder(sg.load(data), tmp_path / "graph", parts=8)
    with pytest.raises(sg.ScaleGNNError, match="ids of their edges"):
        schedule_for(sg.sampling.Neighbor([2, 2]), asking(sg.load(tmp_path / "graph", cache_size=55_000)))
