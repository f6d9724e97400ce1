import numpy as np
import pytest
import torch
from torch_geometric.utils import scatter

import scalegnn as sg
from scalegnn.datasets import synthetic_mag
from scalegnn.public_graph import data_of

WRITES, CITES = ("author", "writes", "paper"), ("paper", "cites", "paper")
TOPICS, WORKS = ("paper", "has_topic", "field_of_study"), ("author", "affiliated_with", "institution")


@pytest.fixture(scope="module")
def graph(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SCALEGNN_HOME", str(tmp_path_factory.mktemp("home")))
        return sg.load("synthetic:mag:0.02")


def test_counts(graph):
    assert graph.num_nodes_dict == {"author": 22_693, "field_of_study": 1199, "institution": 175, "paper": 14_728}
    edges = {WORKS: 20_880, WRITES: 142_913, CITES: 108_325, TOPICS: 150_102}
    assert graph.num_edges_dict == edges | {(b, f"rev_{name}", a): count for (a, name, b), count in edges.items()}
    assert graph.num_features_dict == {"author": 0, "field_of_study": 0, "institution": 0, "paper": 128}
    assert (graph.target, graph.num_classes) == ("paper", 349)
    assert [len(ids) for ids in graph.splits.values()] == [12_591, 1298, 839]


def test_it_does_not_change(graph):
    """Benchmarks are compared across versions."""
    assert data_of(graph).fingerprint() == "9ed8475d8f10eb1ccc10ea4a3e74f487"


@pytest.mark.parametrize("source", ["synthetic:mag:0.0001", "synthetic:mag:0.003"])
def test_edges_are_distinct_and_reversed(source, monkeypatch):
    monkeypatch.setattr(synthetic_mag, "_CHUNK_EDGES", 5000)
    data = sg.load(source).to_pyg()
    for a, name, b in (WRITES, CITES, TOPICS, WORKS):
        pairs = set(zip(*data[a, name, b].edge_index.tolist(), strict=True))
        assert len(pairs) == data[a, name, b].num_edges > 0
        assert pairs == set(zip(*data[b, f"rev_{name}", a].edge_index.flip(0).tolist(), strict=True))
    assert not data[CITES].has_self_loops()


def test_degrees_have_heavy_tails(graph):
    data = graph.to_pyg()
    for relation, end in ((WRITES, 0), (WRITES, 1), (CITES, 1), (TOPICS, 1), (WORKS, 1)):
        degrees = np.bincount(data[relation].edge_index[end])
        assert degrees.max() > 20 * np.median(degrees)


def test_the_labels_need_the_relations(graph):
    data = graph.to_pyg()
    papers = data["paper"]

    def accuracy(x):
        """Of the nearest class mean."""
        means = scatter(x[papers.train_mask], papers.y[papers.train_mask], dim_size=349, reduce="mean")
        return (torch.cdist(x, means).argmin(1) == papers.y)[~papers.train_mask].float().mean()

    def mean(x, sources, targets, count):
        return scatter(x[sources], targets, dim_size=count, reduce="mean")

    authors, written = data[WRITES].edge_index
    by_authors = mean(mean(papers.x, written, authors, data["author"].num_nodes), authors, written, papers.num_nodes)
    cited = mean(papers.x, *data[CITES].edge_index.flip(0), papers.num_nodes)
    alone = accuracy(papers.x)
    assert 0.05 < alone < min(accuracy(by_authors), accuracy(papers.x + cited)) - 0.2
