"""Typed graphs in an object store and in Redis, with caches of each size."""

import pickle
import uuid

import numpy as np
import pytest
import torch
from torch_geometric.nn import GraphSAGE, to_hetero

import scalegnn as sg
from scalegnn.errors import BudgetError, ScaleGNNWarning
from scalegnn.graph.features import RemoteFeatures
from scalegnn.graph.statistics import statistics
from scalegnn.public_graph import data_of
from tests.graph.typed_data import assert_same, with_everything
from tests.storage.graphs import Losses, bytes_in, communities

CACHE = 60_000


@pytest.fixture
def data():
    """Its features take 160 kB, and the rest 25 kB."""
    data = with_everything(papers=900)
    data["author"].x = torch.arange(40 * 800.0).view(40, 800)
    return data


@pytest.fixture(params=["s3", "redis"])
def url(request):
    if request.param == "s3":
        return request.getfixturevalue("s3").url
    return request.getfixturevalue("redis_server").url("g" + uuid.uuid4().hex)


def test_a_whole_graph_is_fetched_once(url, data, tmp_path):
    (local := sg.load(data)).save(url)
    graph = data_of(sg.load(url, cache_dir=tmp_path / "cache"))
    assert graph.summary() == data_of(local).summary()
    assert statistics(graph)["labelled"] == 900
    assert graph.contents() == data_of(local).contents()
    assert not any(graph.stored.files[name].is_full for name in ("indices", "edge_types", "type1-features"))
    assert_same(sg.Graph(graph).to_pyg(), data)
    again = pickle.loads(pickle.dumps(graph))
    assert_same(sg.Graph(again).to_pyg(), data)
    assert again.traffic.counts()["fetched_bytes"] == 0
    assert_same(sg.load(url, target="author").to_pyg(), data)


@pytest.mark.parametrize("format", ["fp32", "int8"])
def test_redis_keeps_the_hottest_rows_of_each_type(redis_server, data, format, tmp_path):
    (local := sg.load(data, feature_format=format)).save(url := redis_server.url("g" + uuid.uuid4().hex))
    graph = data_of(sg.load(url, cache_size=(size := CACHE // 3), cache_dir=tmp_path / "cache"))
    assert_same(sg.Graph(graph).to_pyg(), local.to_pyg())
    assert bytes_in(tmp_path / "cache") <= size + 2000
    sent = sum(torch.bincount(data[one].edge_index[0], minlength=40) for one in data.edge_types if one[0] == "author")
    for author, is_cached in ((sent.argmax(), True), (sent.argmin(), False)):
        before = graph.traffic.counts()["fetched_bytes"]
        graph.node_sets["author"].features.read(np.array([author]))
        assert (graph.traffic.counts()["fetched_bytes"] == before) == is_cached


@pytest.mark.parametrize("format", ["fp32", "sparse"])
@pytest.mark.parametrize("place", ["s3", "folder", "memory"])
def test_features_come_by_chunks_if_the_edges_fit(place, format, data, request, tmp_path):
    source = local = sg.load(data, feature_format=format)
    if place != "memory":
        local.save(source := request.getfixturevalue("s3").url if place == "s3" else tmp_path / "graph")
    with pytest.warns(ScaleGNNWarning, match="each batch may fetch most of the features"):
        graph = sg.load(source, cache_size=CACHE, cache_dir=tmp_path / "cache")
    assert all(isinstance(data_of(graph).node_sets[name].features, RemoteFeatures) for name in ("paper", "author"))
    assert_same(graph.to_pyg(), data)
    assert data_of(graph).fingerprint() == data_of(local).fingerprint()
    assert bytes_in(tmp_path / "cache") <= CACHE + 2000
    with pytest.raises(BudgetError, match="its edges cannot be streamed"):
        sg.load(source, cache_size=10_000, cache_dir=tmp_path / "cache")


def test_a_streamed_graph_keeps_its_edge_types(s3, tmp_path):
    data = communities(2000, 20)
    data.edge_type = data.edge_index[0] % 5
    sg.sampling.reorder(sg.load(data), tmp_path / "graph", parts=20).save(s3.url)
    graph = data_of(sg.load(s3.url, cache_size=300_000))
    graph.verify(None)
    assert graph.why_streamed
    assert np.array_equal(graph.edges.types, graph.to_ids(graph.topology.at(np.arange(graph.num_edges))[0]) % 5)


@pytest.mark.filterwarnings("ignore:.*each batch may fetch")
def test_training_with_a_small_cache_equals_the_local_one(url, tmp_path):
    def trained(graph):
        torch.manual_seed(0)
        model, seen = to_hetero(GraphSAGE(-1, 16, 2, graph.num_classes), graph.metadata()), Losses()
        trainer = sg.Trainer(model, graph, sampler=sg.sampling.Neighbor([4, 4], batch_size=200), callbacks=[seen])
        trainer.fit(max_steps=4)
        return seen.values, trainer.predict()

    (local := sg.load("synthetic:mag:0.001")).save(url)
    graph = sg.load(url, cache_size=500_000, cache_dir=tmp_path / "cache")
    assert isinstance(data_of(graph).features, RemoteFeatures)
    torch.testing.assert_close(trained(graph), trained(local))
