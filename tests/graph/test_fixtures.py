"""Stored graphs with each optional part of the format, as they were written. They must open in every later version."""

from pathlib import Path

import pytest
import torch

import scalegnn as sg
from scalegnn.public_graph import data_of

FIXTURES = Path(__file__).parents[1] / "fixtures"


def test_from_tables():
    graph = sg.load(FIXTURES / "graph-v1-tables")
    assert (graph.node_ids.tolist(), graph.class_names) == (["007", "7", "é"], ("cat", "dog"))
    assert graph.to_pyg().x.tolist() == [[-1, 0, 1], [1, 1, 0], [3, 0, 1]]
    nodes = {"id": ["a"], "size": [7], "colour": ["red"]}
    assert sg.datasets.from_tables([("a", "a")], nodes, like=graph).to_pyg().x.tolist() == [[5, 0, 1]]


def test_coarse():
    graph = sg.load(FIXTURES / "graph-v1-coarse")
    assert graph.coarsening.lift(graph.to_pyg().x)[:, 0].tolist() == [0, 0, 3]
    assert graph.coarsening.label_distribution[0].tolist() == [0.5, 0.5]
    assert graph.coarsening.report["nodes"] == [3, 2]


@pytest.mark.parametrize("cache_size", [None, 2500])
@pytest.mark.filterwarnings("ignore:.*its cache holds")
def test_uploaded_by_partition_in_pieces(cache_size):
    graph = sg.load(FIXTURES / "graph-v1-uploaded", cache_size=cache_size)
    data_of(graph).verify(None)
    assert bool(data_of(graph).why_streamed) == bool(cache_size)
    assert data_of(graph).to_ids(data_of(graph).stored.hot.rows[:1]).tolist() == [0]
    assert torch.equal(
        torch.from_numpy(data_of(graph).features.read(data_of(graph).to_rows(slice(None)))),
        torch.arange(600.0).view(50, 12),
    )


def test_with_edge_features_and_integers():
    data = sg.load(FIXTURES / "graph-v2").to_pyg()
    assert data.x.tolist() == [16_777_216, 16_777_217, -3]
    assert data.edge_index.tolist() == [[2, 0, 2], [0, 1, 1]]
    assert data.edge_attr.tolist() == [[2.5, 0], [0.5, 1], [2.5, 1]]


def test_with_small_integers():
    x = sg.load(FIXTURES / "graph-v1-integers").to_pyg().x
    assert (x.dtype, x.tolist()) == (torch.int64, [[1, 0], [0, 7]])


def test_typed():
    graph = sg.load(FIXTURES / "graph-v2-typed")
    data, wrote = graph.to_pyg(), ("author", "wrote", "paper")
    assert (graph.target, graph.node_types) == ("paper", ["author", "paper", "topic"])
    assert graph.num_edges_dict == {wrote: 3, ("paper", "about", "topic"): 1, ("paper", "rev_wrote", "author"): 3}
    assert [graph.node_ids_of(name).tolist() for name in graph.node_types] == [["7", "é"], ["007", "7"], ["x"]]
    assert {name: x.tolist() for name, x in data.x_dict.items()} == {"author": [[0, 1], [1, 0]], "paper": [[-1], [1]]}
    assert (graph.class_names, data["paper"].y.tolist()) == (("cat", "dog"), [1, 0])
    assert data[wrote].edge_index.tolist() == [[0, 1, 0], [0, 0, 1]]
    assert (data[wrote].edge_weight.tolist(), data[wrote].edge_attr.tolist()) == ([0.5, 2, 3], [[1], [0], [1]])
