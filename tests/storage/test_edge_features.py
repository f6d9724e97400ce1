"""Edge features and integer features of a graph that lies in a store, whole or streamed."""

import numpy as np
import pytest
import torch

import scalegnn as sg
from scalegnn.graph.items import NodeItems
from scalegnn.public_graph import data_of
from scalegnn.sampling import Cluster, Labor, Neighbor, Shadow
from scalegnn.sampling.protocol import Request
from scalegnn.sampling.streaming import schedule_for
from tests.graphs import assert_features_name_the_edges, numbered
from tests.storage.graphs import communities

CACHE = 300_000


def samples_of(graph, sampler):
    graph.verify(None)
    items = NodeItems(graph, np.sort(graph.splits[0]["train"]))
    request = Request(graph=graph, items=items, layers=2, hops=2, seed=0, edge_ids=True)
    return (sample for step in schedule_for(sampler, request).epoch(0) for sample in step)


def stored_by_parts(data, tmp_path):
    return sg.sampling.reorder(sg.load(data), tmp_path / "graph", parts=20)


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize(
    "sampler",
    [Neighbor([4, 4], batch_size=100), Labor([4, 4], batch_size=100), Shadow([3, 3], batch_size=100), Cluster()],
    ids=lambda sampler: type(sampler).__name__,
)
def test_a_window_knows_its_edges_and_holds_their_features(sampler, ranks, tmp_path, monkeypatch):
    monkeypatch.setattr("scalegnn.storage.buffer.local_size", lambda: ranks)
    data = numbered(communities(2000, 20))
    stored_by_parts(data, tmp_path)
    graph = data_of(sg.load(tmp_path / "graph", cache_size=CACHE))
    windows = []
    for sample in samples_of(graph, sampler):
        window = sample.window
        for block in sample.blocks:
            assert_features_name_the_edges(graph, window.in_graph(block), data)
            assert np.array_equal(block.edge_ids, window.in_graph(block).edge_ids)  # features are read before that
        if not windows or windows[-1] is not window:
            windows.append(window)
            ends = graph.to_ids(window.rows[window.topology.edge_index()])  # those among the hottest nodes too
            assert np.array_equal(graph.edge_features.read(window.edge_ids)[:, :2].T, ends)
    assert len(windows) > 3
    assert windows[0].topology.indptr[windows[0].first] > 0
    before = graph.traffic.counts()
    for window in windows:
        graph.edge_features.read(window.edge_ids)
    assert graph.traffic.counts() == before


@pytest.mark.parametrize("offset", [0, 2**40])
def test_a_window_has_its_nodes_integers(offset, tmp_path):
    data = communities(2000, 20)
    data.x = offset + torch.arange(2000)
    stored_by_parts(data, tmp_path)
    graph = data_of(sg.load(tmp_path / "graph", cache_size=110_000))
    window = next(samples_of(graph, Neighbor([2, 2]))).window
    assert np.array_equal(
        window.integer_features.read(np.arange(len(window.rows)))[:, 0], offset + graph.to_ids(window.rows)
    )


@pytest.mark.parametrize("cache_size", [None, CACHE])
@pytest.mark.parametrize("store", ["s3", "redis"])
def test_a_store_gives_them_back(store, cache_size, request, tmp_path):
    data = numbered(communities(2000, 20))
    data.x = (data.x * 2**30).long()[:, :2]
    url = request.getfixturevalue("s3").url if store == "s3" else request.getfixturevalue("redis_server").url("edges")
    stored_by_parts(data, tmp_path).save(url)
    graph = data_of(sg.load(url, cache_dir=tmp_path / "cache", cache_size=cache_size))
    assert bool(graph.why_streamed) == (store == "s3" and cache_size is not None)
    sample = next(samples_of(graph, Neighbor([4, 4])))
    for block in sample.blocks:
        assert_features_name_the_edges(graph, sample.window.in_graph(block) if sample.window else block, data)
    assert np.array_equal(graph.integer_features.read(graph.to_rows(np.arange(2000))), data.x)
    assert np.array_equal(np.sort(graph.edge_features.read(np.arange(graph.num_edges))[:, 2]), data.edge_attr[:, 2])
