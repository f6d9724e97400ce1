"""The drop-in NeighborLoader on typed graphs, and sampling by time."""

import pytest
import torch
import torch_geometric.loader as pyg
from torch_geometric.data import Data
from torch_geometric.nn import HeteroConv, SAGEConv
from torch_geometric.sampler import NumNeighbors
from torch_geometric.testing import MyFeatureStore, MyGraphStore
from torch_geometric.utils import bipartite_subgraph

import scalegnn as sg
from scalegnn.sampling import NeighborLoader
from tests.sampling.loader_cases import (
    BOUGHT,
    BUYS,
    FOLLOWS,
    TAGS,
    VIEWS,
    by_target,
    check_cut_from,
    contents,
    shop,
    times_of,
)

SEEDS = torch.tensor([5, 0, 44, 17])


def in_degrees(store, count):
    return store.edge_index[1].bincount(minlength=count)[:count]


@pytest.mark.parametrize("options", [{}, {"replace": True}, {"disjoint": True}, {"weight_attr": "edge_number"}])
def test_batches(options):
    data = shop()
    first, last = NeighborLoader(data, [2, 3], ("item", SEEDS), batch_size=3, **options)
    check_cut_from(first, data)
    assert (first["item"].batch_size, last["item"].input_id.tolist(), first.input_type) == (3, [3], "item")
    assert first["item"].n_id[:3].tolist() == [5, 0, 44]
    for store in first.node_stores:
        assert (len(store.num_sampled_nodes), sum(store.num_sampled_nodes)) == (3, store.num_nodes)
    for store in first.edge_stores:
        assert (len(store.num_sampled_edges), sum(store.num_sampled_edges)) == (2, store.num_edges)
    for relation in (BUYS, TAGS, VIEWS):
        degrees = in_degrees(data[relation], 45)[SEEDS[:3]]
        expected = 2 * (degrees > 0) if "replace" in options else degrees.clamp(max=2)
        assert torch.equal(in_degrees(first[relation], 3), expected)


@pytest.mark.filterwarnings("ignore:There exist node types")
@pytest.mark.parametrize("options", [{}, {"disjoint": True}, {"subgraph_type": "induced"}])
def test_with_all_neighbours_a_model_gives_the_whole_graphs_outputs(options):
    data = shop()
    layers = [HeteroConv({relation: SAGEConv(4, 4) for relation in data.edge_types}) for _ in range(2)]

    def model(graph):
        return layers[1](layers[0](graph.x_dict, graph.edge_index_dict), graph.edge_index_dict)["item"]

    batch = NeighborLoader(data, [-1, -1], "item", **options)(SEEDS)
    torch.testing.assert_close(model(batch)[:4], model(data)[SEEDS])


def test_an_induced_subgraph_has_all_edges_among_its_nodes():
    data = shop()
    batch = NeighborLoader(data, [1, 2], "item", subgraph_type="induced")(SEEDS)
    check_cut_from(batch, data)
    for relation, store in data.edge_items():
        nodes = batch[relation[0]].n_id, batch[relation[2]].n_id
        inside = bipartite_subgraph(nodes, store.edge_index, store.edge_number, size=store.size())[1]
        assert sorted(batch[relation].e_id.tolist()) == inside.tolist()


@pytest.mark.filterwarnings("ignore:Cannot convert to bidirectional")
def test_bidirectional_edges_go_into_the_reverse_relation():
    directional, both = (
        NeighborLoader(shop(), [-1, -1], "item", subgraph_type=kind)(SEEDS) for kind in ("directional", "bidirectional")
    )

    def pairs(edge_index):
        return set(map(tuple, edge_index.T.tolist()))

    expected = pairs(directional[BUYS].edge_index) | pairs(directional[BOUGHT].edge_index.flip(0))
    assert pairs(both[BUYS].edge_index) == expected == pairs(both[BOUGHT].edge_index.flip(0))
    assert list(both[BUYS].keys()) == ["edge_index"]


@pytest.mark.parametrize("form", ["dict", "default"])
def test_fanouts_by_relation(form):
    data = shop()
    some = {BUYS: [1, 0], "views": [-1, 0], ("item", "user"): [0, 2]}
    fanouts = NumNeighbors({BUYS: [1, 0], VIEWS: [-1, 0], BOUGHT: [0, 2]}, default=[0, 0])
    if form == "dict":
        fanouts = {relation: [0, 0] for relation in data.edge_types if relation not in (BUYS, VIEWS, BOUGHT)} | some
    batch = NeighborLoader(data, fanouts, "item")(SEEDS)
    check_cut_from(batch, data)
    assert torch.equal(in_degrees(batch[BUYS], 4), in_degrees(data[BUYS], 45)[SEEDS].clamp(max=1))
    assert torch.equal(in_degrees(batch[VIEWS], 4), in_degrees(data[VIEWS], 45)[SEEDS])
    users = batch["user"].n_id
    assert torch.equal(in_degrees(batch[BOUGHT], len(users)), in_degrees(data[BOUGHT], 30)[users].clamp(max=2))
    assert batch[TAGS].num_edges == batch[FOLLOWS].num_edges == 0


def test_relations_with_the_same_edges_draw_by_themselves():
    data = shop()
    data[VIEWS].edge_index, data[VIEWS].edge_number = data[BUYS].edge_index, data[BUYS].edge_number
    batch = NeighborLoader(data, [1], "item")(range(45))
    assert not torch.equal(batch[BUYS].e_id, batch[VIEWS].e_id)


@pytest.mark.parametrize("input_nodes", [SEEDS, ("item", SEEDS)])
def test_a_typed_graph_whose_seeds_need_no_type(input_nodes):
    data = shop()
    data["item"].y = torch.arange(45) % 3
    graph = sg.load(data)
    ours, expected = (
        NeighborLoader(*given, batch_size=4)(range(4))
        for given in ((graph, [-1, -1], input_nodes), (data, [-1, -1], ("item", SEEDS)))
    )
    assert torch.equal(ours["item"].y[: ours["item"].batch_size], SEEDS % 3)
    for name in ("user", "item", "tag"):
        assert torch.equal(ours[name].x, expected[name].x)
    for relation in data.edge_types:
        assert torch.equal(ours[relation].edge_index, expected[relation].edge_index)
    assert len(NeighborLoader(graph, [2])) == 45


def test_a_pair_of_stores_gives_the_batches_of_its_hetero_data():
    data, features, edges = shop("node"), MyFeatureStore(), MyGraphStore()
    del data["alone"]
    for name, store in data.node_items():
        for key, value in store.items():
            features.put_tensor(value, group_name=name, attr_name=key, index=None)
    for relation, store in data.edge_items():
        edges.put_edge_index(tuple(store.edge_index), edge_type=relation, layout="coo", size=store.size())
    ours, stored = (
        contents(NeighborLoader(one, [-1, -1], "item", time_attr="time")(SEEDS)) for one in (data, (features, edges))
    )
    shared = [key for key in ours if key[1] not in ("title", "edge_number")]
    assert [stored[key] for key in shared] == [ours[key] for key in shared]


@pytest.mark.parametrize("level", ["node", "edge"])
@pytest.mark.parametrize(
    "options", [{}, {"temporal_strategy": "last"}, {"replace": True}, {"weight_attr": "edge_number"}]
)
def test_no_seed_sees_its_future(level, options):
    data, until = shop(level), torch.tensor([25, 60, 10, -1])
    batch = NeighborLoader(data, [2, 2], ("item", SEEDS), until, time_attr="time", **options)(range(4))
    check_cut_from(batch, data)
    assert torch.equal(batch["item"].seed_time, until)
    for relation in (BUYS, VIEWS, BOUGHT, FOLLOWS):
        targets, times, ids = batch[relation[2]], times_of(data, relation), batch[relation].e_id
        for row in range(sum(targets.num_sampled_nodes[:2])):
            usable = (data[relation].edge_index[1] == targets.n_id[row]) & (times <= until[targets.batch[row]])
            chosen = ids[batch[relation].edge_index[1] == row]
            assert usable[chosen].all()
            assert len(chosen) == (2 * usable.any() if "replace" in options else min(2, usable.sum()))
            if "temporal_strategy" in options:
                assert sorted(times[chosen].tolist()) == sorted(times[usable].tolist())[-2:]
    assert torch.equal(in_degrees(batch[TAGS], 4) > 0, in_degrees(data[TAGS], 45)[SEEDS] > 0)


@pytest.mark.parametrize("times", [torch.tensor([1, 0, 1, 2]) + 2**60, torch.tensor([0.3, 0.1, 0.3, 0.30001])])
def test_a_seed_has_its_own_time_and_sees_an_equal_one(times):
    data = Data(num_nodes=4, edge_index=torch.tensor([[3, 2, 1], [0, 0, 0]]), time=times)
    assert NeighborLoader(data, [-1], time_attr="time")([0]).n_id.tolist() == [0, 1, 2]


@pytest.mark.filterwarnings("ignore:.*without a 'pyg-lib' installation", "ignore:Cannot convert to bidirectional")
@pytest.mark.parametrize(
    ("level", "options"),
    [
        (None, {}),
        (None, {"disjoint": True}),
        (None, {"subgraph_type": "bidirectional"}),
        (None, {"input_nodes": ("user", torch.arange(30) % 4 == 1)}),
        ("node", {}),
        ("node", {"temporal_strategy": "last", "num_neighbors": {BUYS: [2, 1], BOUGHT: [1, 2], FOLLOWS: [2, 2]}}),
        ("edge", {"input_time": torch.tensor([25, 60, 10, 90])}),
    ],
)
def test_batches_equal_pygs_in_every_attribute(engine, level, options):
    if engine != "pyg-lib":
        pytest.skip("torch-sparse has neither times nor counts by hop")
    data = by_target(shop(level))
    options = {"num_neighbors": [-1, -1], "input_nodes": ("item", SEEDS), "batch_size": 3, "is_sorted": True} | options
    if isinstance(options["num_neighbors"], dict):
        options["num_neighbors"] = NumNeighbors(options["num_neighbors"], default=[-1, -1])
    if level:
        options["time_attr"] = "time"
    for ours, theirs in zip(NeighborLoader(data, **options), pyg.NeighborLoader(data, **options), strict=True):
        assert contents(ours) == contents(theirs)


def changed(store, **values):
    data = shop("node")
    data[store].update(values)
    return data


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (shop(), {"input_nodes": None}, "input_nodes is a node type"),
        (shop(), {"input_nodes": "items"}, "Did you mean 'item'"),
        (shop(), {"input_nodes": ("tag", [7])}, "node id 7"),
        (shop(), {"num_neighbors": {BUYS: [2]}}, "has nothing for"),
        (shop(), {"num_neighbors": {("user", "likes", "item"): [2]}}, "There is no relation"),
        (shop(), {"num_neighbors": {("user", "item"): [2]}}, "could mean any of"),
        (shop(), {"num_neighbors": NumNeighbors({BUYS: [2]}, [2, 2])}, "hops must be the same"),
        (shop("edge"), {"time_attr": "time"}, "`input_time` must give"),
        (shop("node"), {"time_attr": "time", "input_nodes": "tag"}, "`input_time` must give"),
        (changed(BUYS, time=torch.zeros(120)), {"time_attr": "time"}, "both have it"),
        (changed("tag", time=torch.full((7,), torch.nan)), {"time_attr": "time"}, "no NaN"),
        (changed(TAGS, edge_index=torch.tensor([[7], [0]])), {}, "'marks'.*node id 7"),
        (changed(("shop", "sells", "item"), edge_index=torch.tensor([[0], [0]])), {}, "'shop' does not say"),
    ],
)
def test_mistakes(data, options, message):
    types = data.metadata()
    with pytest.raises(sg.ScaleGNNError, match=message):
        NeighborLoader(data, **{"num_neighbors": [2], "input_nodes": "item"} | options)
    assert data.metadata() == types
