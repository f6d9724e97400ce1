"""A link graph's topology holds only the training edges, whoever chose the split."""

import pickle

import pytest
import torch
from torch_geometric.data import Data
from torch_geometric.transforms import RandomLinkSplit

import scalegnn as sg
from tests.graphs import awkward, numbered
from tests.links.graphs import RATES, REVERSE, as_set, communities, shop


def assert_apart(graph):
    """No held-out link is a message or in another split, in either direction."""
    train, valid, test = (as_set(pairs, both_ways=True) for pairs in graph.splits.values())
    assert min(map(len, (train, valid, test))) > 0
    assert not (train | as_set(graph.to_pyg().edge_index)) & (valid | test)
    assert not valid & test


def test_a_drawn_split_lists_each_undirected_link_once():
    data = communities(1000, degree=8)
    graph = sg.load(data, task="link")
    assert_apart(graph)
    assert (graph.task, graph.num_classes) == ("link", 0)
    assert as_set(graph.to_pyg().edge_index) == as_set(graph.splits["train"], both_ways=True)
    sizes = [pairs.shape[1] for pairs in graph.splits.values()]
    assert sum(sizes) == data.num_edges // 2
    assert [size / sum(sizes) for size in sizes] == pytest.approx([0.85, 0.05, 0.1], abs=0.015)
    other = sg.load(data, task="link", split=1, holdout=(0.3, 0.2))
    assert other.splits["valid"].shape[1] / sum(sizes) == pytest.approx(0.3, abs=0.02)
    assert not as_set(graph.splits["test"]) <= as_set(other.splits["test"])
    data.edge_index = data.edge_index[:, torch.randperm(data.num_edges)]
    assert as_set(sg.load(data, task="link").splits["test"]) == as_set(graph.splits["test"])


def test_reverses_and_repeats_stay_together_and_the_edges_keep_their_values():
    data = numbered(awkward(weighted=True))
    graph = sg.load(data, task="link", holdout=(0.2, 0.2))
    assert_apart(graph)
    kept, held_out = graph.to_pyg(), as_set(torch.cat([*graph.splits.values()][1:], dim=1), both_ways=True)
    numbers = kept.edge_attr[:, 2].long()
    assert sorted(numbers.tolist()) == [
        k for k, pair in enumerate(data.edge_index.T.tolist()) if (*pair,) not in held_out
    ]
    assert torch.equal(kept.edge_index, data.edge_index[:, numbers])
    assert torch.equal(kept.edge_weight, data.edge_weight[numbers])
    every = torch.cat([*graph.splits.values()], dim=1)
    assert sorted(map(tuple, every.T.tolist())) == sorted(
        pair for pair in as_set(data.edge_index) if len(set(pair)) == 2
    )


@pytest.mark.parametrize("settings", [{}, {"split_labels": True}, {"disjoint_train_ratio": 0.3}])
def test_random_link_split_is_taken_as_it_is(settings):
    parts = RandomLinkSplit(is_undirected=True, **settings)(communities())
    graph = sg.load(parts, task="link")
    assert_apart(graph)
    assert as_set(graph.to_pyg().edge_index) == as_set(parts[0].edge_index)
    for name, data in zip(("train", "valid", "test"), parts, strict=True):
        pairs, labels = graph.pairs(name)
        if "split_labels" in settings:
            assert torch.equal(pairs, torch.cat([data.pos_edge_label_index, data.neg_edge_label_index], dim=1))
        else:
            assert torch.equal(pairs, data.edge_label_index)
            assert torch.equal(labels, data.edge_label)


def test_a_held_out_edge_whose_reverse_is_trained_on_gets_a_warning_with_the_count():
    train, valid, test = RandomLinkSplit(add_negative_train_samples=False)(communities())
    trained = as_set(train.edge_index, both_ways=True)
    count = sum(len(as_set(one.edge_label_index[:, one.edge_label == 1]) & trained) for one in (valid, test))
    with pytest.warns(sg.ScaleGNNWarning) as caught:
        graph = sg.load((train, valid, test), task="link")
    assert f"{count} held-out edges repeat or reverse a training edge" in str(caught[0].message)
    assert_apart(graph)
    assert graph.num_edges == train.num_edges


def test_labelled_pairs_of_one_data_are_split_and_leave_the_messages():
    data = communities()
    data.edge_label_index, data.edge_label = data.edge_index, torch.rand(data.num_edges) * 5
    graph = sg.load(data, task="link")
    assert_apart(graph)
    ratings = dict(zip(map(tuple, data.edge_index.T.tolist()), data.edge_label.tolist(), strict=True))
    pairs, values = graph.pairs("test")
    assert values.tolist() == [ratings[tuple(pair)] for pair in pairs.T.tolist()]


def test_an_edge_that_is_labelled_as_no_link_carries_no_message():
    data = awkward()
    data.edge_label = (data.edge_index.sum(0) % 2).float()
    graph = sg.load(data, task="link", holdout=(0.2, 0.2))
    assert_apart(graph)
    assert graph.to_pyg().edge_index.sum(0).remainder(2).all()
    assert 0 < graph.pairs("test")[1].mean() < 1


def test_by_time_the_latest_are_held_out():
    sources = torch.arange(100)
    data = Data(edge_index=torch.stack([sources, sources + 1]), when=sources.flip(0), num_nodes=101)
    graph = sg.load(data, task="link", time="when")
    assert [sorted(pairs[0].tolist()) for pairs in graph.splits.values()] == [
        list(range(*span)) for span in ((15, 100), (10, 15), (0, 10))
    ]
    assert_apart(graph)
    data.when = torch.zeros(100)
    with pytest.raises(sg.ScaleGNNError, match="have the latest time"):
        sg.load(data, task="link", time="when")


def test_a_dict_names_the_held_out_pairs():
    data = communities()
    once = data.edge_index[:, data.edge_index[0] < data.edge_index[1]]
    negatives = torch.tensor([[0, 199], [1, 198]])
    graph = sg.load(
        data, task="link", split={"val": once[:, :9], "test": {"edge": once.T[9:20], "edge_neg": negatives}}
    )
    assert_apart(graph)
    assert as_set(graph.splits["train"], both_ways=True) == as_set(once[:, 20:], both_ways=True)
    assert torch.equal(graph.pairs("test")[0], torch.cat([once[:, 9:20], negatives.T], dim=1))


@pytest.mark.parametrize("reverse", [REVERSE, ("item", "rated_by", "user")])
def test_a_relations_reverse_loses_the_same_edges_and_other_relations_none(reverse):
    data = shop()
    data[reverse].edge_index = data[REVERSE].pop("edge_index")
    if reverse != REVERSE:
        del data[REVERSE]
    assert sg.load(data, task="link").splits["test"].shape[1] > 0
    data["user", "views", "item"].edge_index = views = data[RATES].edge_index[:, ::2]
    with pytest.raises(sg.ScaleGNNError, match="several relations"):
        sg.load(data, task="link")
    graph = sg.load(data, task="link", target="rates")
    kept = graph.to_pyg()
    assert as_set(kept[RATES].edge_index) == as_set(kept[reverse].edge_index.flip(0)) == as_set(graph.splits["train"])
    assert as_set(torch.cat([*graph.splits.values()], dim=1)) == as_set(data[RATES].edge_index)
    assert as_set(kept["views"].edge_index) == as_set(views)


def test_random_link_split_on_a_typed_graph_without_its_reverse_relation():
    parts = RandomLinkSplit(edge_types=RATES)(shop())
    with pytest.warns(sg.ScaleGNNWarning, match="edges of the training data repeat or reverse a held-out edge"):
        kept = sg.load(parts, task="link").to_pyg()
    assert as_set(kept[REVERSE].edge_index.flip(0)) == as_set(parts[0][RATES].edge_index)


@pytest.mark.parametrize("data", [communities(), shop()], ids=["plain", "typed"])
def test_links_are_stored_and_pickled(data, tmp_path):
    graph = sg.load(data, task="link")
    graph.save(tmp_path / "links")
    sg.load(data).save(tmp_path / "whole")
    stored = [
        sg.load(tmp_path / "links"),
        sg.load(tmp_path / "links", task="link"),
        sg.load(tmp_path / "whole", task="link"),
    ]
    for other in (*stored, *(pickle.loads(pickle.dumps(one)) for one in (graph, *stored))):
        assert (other.task, other.num_edges) == ("link", graph.num_edges)
        torch.testing.assert_close([other.splits, other.pairs("test")], [graph.splits, graph.pairs("test")])
    for options, message in (({"split": 1}, "split already"), ({"task": "binary"}, "for link prediction")):
        with pytest.raises(sg.ScaleGNNError, match=message):
            sg.load(tmp_path / "links", **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"holdout": "0.6,0.5"}, "holdout is the shares"),
        ({"time": "when"}, "no attribute 'when'"),
        ({"target": "rates"}, "one type of edge"),
        ({"split": {"test": [[0], [200]]}}, "node id 200 is out of range"),
        ({"split": {"test": [0, 1, 2]}}, r"shape \[2, pairs\]"),
        ({"split": "part"}, "column"),
        ({"task": None, "holdout": 0.1}, "goes with task='link'"),
    ],
)
def test_mistakes(options, message):
    with pytest.raises(sg.ScaleGNNError, match=message):
        sg.load(communities(), **{"task": "link"} | options)
