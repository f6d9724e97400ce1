"""The drop-in loaders. Tests that take `engine` compare with PyG's own, which need pyg-lib or torch-sparse."""

import os
import pickle
import threading

import numpy as np
import pytest
import torch
import torch_geometric.loader as pyg
from torch_geometric import EdgeIndex
from torch_geometric.data import Data, HeteroData
from torch_geometric.nn import GCN, GraphSAGE
from torch_geometric.utils import k_hop_subgraph, subgraph, to_torch_sparse_tensor

import scalegnn as sg
from scalegnn.sampling import ClusterData, ClusterLoader, NeighborLoader
from tests.graphs import awkward, learnable, sage_trainer


def named(data=None):
    """Every attribute's value names its node or edge."""
    data = awkward(edges=300) if data is None else data
    data.x = torch.arange(data.num_nodes).float()[:, None].repeat(1, 3)
    data.node_name = [f"n{node}" for node in range(data.num_nodes)]
    data.node_rank = np.arange(data.num_nodes)
    data.edge_attr = torch.arange(data.num_edges)
    data.title = "a graph"
    return data


def check_attributes(batch, data):
    assert torch.equal(batch.x[:, 0].long(), batch.n_id)
    assert torch.equal(batch.y, data.y[batch.n_id])
    assert batch.node_name == [f"n{node}" for node in batch.n_id.tolist()]
    assert batch.node_rank.tolist() == batch.n_id.tolist()
    assert torch.equal(batch.edge_attr, batch.e_id)
    assert torch.equal(batch.n_id[batch.edge_index], data.edge_index[:, batch.e_id])
    assert batch.title == "a graph"


@pytest.mark.parametrize(
    "options",
    [{}, {"replace": True}, {"disjoint": True}, {"weight_attr": "edge_attr"}, {"num_workers": 2}],
)
def test_neighbor_batches(options):
    data = named()
    seeds = torch.tensor([5, 0, 118, 5, 77])
    loader = NeighborLoader(data, [3, 2], input_nodes=seeds, batch_size=4, **options)
    first, last = loader
    assert (len(loader), first.batch_size, last.batch_size, last.input_id.tolist()) == (2, 4, 1, [4])
    assert first.n_id[:4].tolist() == [5, 0, 118, 5]
    check_attributes(first, data)
    assert (sum(first.num_sampled_nodes), sum(first.num_sampled_edges)) == (first.num_nodes, first.num_edges)
    degrees = data.edge_index[1].bincount(minlength=120)[seeds[:4]]
    expected = 3 * (degrees > 0) if "replace" in options else degrees.clamp(max=3)
    assert torch.equal(first.edge_index[1].bincount(minlength=4)[:4], expected)
    if "disjoint" in options:
        assert first.batch[:4].tolist() == [0, 1, 2, 3]
        assert torch.equal(*first.batch[first.edge_index])


def test_all_neighbours_give_the_k_hop_subgraph_and_trimming_works():
    data, model = awkward(edges=300), GraphSAGE(20, 8, 2, 4)
    batch = next(iter(NeighborLoader(data, [-1, -1], input_nodes=data.val_mask, batch_size=6)))
    nodes, _, _, edges = k_hop_subgraph(batch.n_id[:6], 2, data.edge_index, directed=True, num_nodes=120)
    assert sorted(batch.n_id.tolist()) == nodes.tolist()
    assert sorted(batch.e_id.tolist()) == np.flatnonzero(edges).tolist()
    hops = {"num_sampled_nodes_per_hop": batch.num_sampled_nodes, "num_sampled_edges_per_hop": batch.num_sampled_edges}
    torch.testing.assert_close(
        model(batch.x, batch.edge_index, **hops)[:6], model(data.x, data.edge_index)[batch.input_id]
    )


def test_induced_and_bidirectional_subgraphs():
    data = named()
    induced = NeighborLoader(data, [2, 2], subgraph_type="induced")([4, 9])
    check_attributes(induced, data)
    assert induced.num_edges == subgraph(induced.n_id, data.edge_index, num_nodes=120)[0].shape[1]
    both = NeighborLoader(data, [2, 2], subgraph_type="bidirectional")([4, 9])
    assert sorted(both.edge_index.T.tolist()) == sorted(both.edge_index.flip(0).T.tolist())
    assert torch.equal(both.n_id[both.edge_index].sort(0).values, data.edge_index[:, both.e_id].sort(0).values)


def test_torchs_seed_fixes_shuffling_sampling_and_the_transform():
    def noisy(batch):
        batch.noise = torch.rand(1).item()
        return batch

    loader = NeighborLoader(awkward(), [2], batch_size=50, shuffle=True, drop_last=True, transform=noisy)

    def epoch(seed=None):
        if seed is not None:
            torch.manual_seed(seed)
        return [(batch.n_id.tolist(), batch.noise) for batch in loader]

    first = epoch(1)
    assert len(first) == 2
    assert epoch() != first == epoch(1)


def test_batches_are_never_overwritten():
    data = awkward(nodes=5000, edges=30_000, features=200)
    for batch in list(NeighborLoader(data, [5], batch_size=1000)):
        assert torch.equal(batch.x, data.x[batch.n_id])


@pytest.mark.parametrize(("layout", "row"), [("csr", 0), ("csc", 1)])
def test_cluster_batches(layout, row, tmp_path):
    data = named()
    clusters = ClusterData(data, 6, save_dir=tmp_path / "parts", sparse_format=layout)
    batches = list(ClusterLoader(clusters, batch_size=4, shuffle=True, num_workers=3))
    assert (len(clusters), len(batches), len(os.listdir(tmp_path / "parts"))) == (6, 2, 1)
    for batch in (*batches, clusters[-1]):
        check_attributes(batch, data)
        assert batch.num_edges == subgraph(batch.n_id, data.edge_index, num_nodes=120)[0].shape[1]
        assert (batch.edge_index[row].diff() >= 0).all()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda d: NeighborLoader(d, [2], time_attr="absent"), "neither has it"),
        (lambda d: NeighborLoader(d, [2], input_time=d.y), "'time_attr' is not set"),
        (lambda d: NeighborLoader(d, [2], d.val_mask, d.y, time_attr="y"), "There are 24, and it has"),
        (lambda d: NeighborLoader(d, [2], time_attr="x"), "one number for each node"),
        (lambda d: NeighborLoader(d, [2], time_attr="y", temporal_strategy="lats"), "Did you mean 'last'"),
        (lambda d: NeighborLoader(d, [2], time_attr="y", subgraph_type="induced"), "Induced subgraphs"),
        (lambda d: NeighborLoader(d, [2], neighbor_sampler=print), "`neighbor_sampler` must be"),
        (lambda d: NeighborLoader(d, [2], input_id=[1]), "input_id has 1 entries"),
        (lambda d: NeighborLoader(d.x, [2]), "not a Tensor"),
        (lambda d: NeighborLoader(Data(x=d.x, edge_index=d.edge_index.T), [2]), r"shape \[2, edges\]"),
        (lambda d: NeighborLoader(Data(x=d.x, adj=d.edge_index), [2]), "not from `adj`"),
        (lambda d: NeighborLoader(d, [2], worker_init_fn=print), "`worker_init_fn`"),
        (lambda d: NeighborLoader(d, [2], batchsize=4), "`batchsize`"),
        (lambda d: NeighborLoader(d, {"edge": [2]}), "num_neighbors is a list"),
        (lambda d: NeighborLoader(d, [2], input_nodes=torch.tensor([120])), "node id 120"),
        (lambda d: NeighborLoader(d, [2], weight_attr="absent"), "weight_attr='absent'"),
        (lambda d: ClusterData(HeteroData(), 2), "homogeneous"),
        (lambda d: ClusterData(d, 2, keep_inter_cluster_edges=True), "`keep_inter_cluster_edges`"),
        (lambda d: sage_trainer(d, sampler=NeighborLoader(d, [2, 2], transform=print)), "`transform` would be lost"),
        (lambda d: sage_trainer(d, sampler=NeighborLoader(awkward(edges=9), [2, 2])), "Give both the same Data"),
    ],
)
def test_what_is_not_supported_raises(make, message):
    with pytest.raises(sg.ScaleGNNError, match=message):
        make(awkward())


@pytest.mark.filterwarnings("ignore:.*without a 'pyg-lib' installation")
@pytest.mark.parametrize("seeds", ["mask", "ids"])
@pytest.mark.parametrize("kind", ["directional", "other"])
def test_at_fanout_all_batches_equal_pygs(engine, seeds, kind):
    data = named(awkward(edges=300).coalesce())
    del data.node_name
    options = {"input_nodes": data.val_mask if seeds == "mask" else torch.tensor([9, 2, 119, 40]), "batch_size": 3}
    if kind == "other":  # each of these is in one extension only
        options |= {"disjoint": True} if engine == "pyg-lib" else {"subgraph_type": "induced"}
    for ours, theirs in zip(
        *(make(data, [-1, -1], **options) for make in (NeighborLoader, pyg.NeighborLoader)), strict=True
    ):
        assert sorted(ours.n_id.tolist()) == sorted(theirs.n_id.tolist())
        assert sorted(ours.e_id.tolist()) == sorted(theirs.e_id.tolist())
        assert torch.equal(ours.input_id, theirs.input_id)
        assert torch.equal(ours.n_id[: ours.batch_size], theirs.n_id[: theirs.batch_size])
        assert set(theirs.keys()) <= set(ours.keys())
        if engine == "pyg-lib":
            assert (ours.num_sampled_nodes, ours.num_sampled_edges) == (
                theirs.num_sampled_nodes,
                theirs.num_sampled_edges,
            )


def test_bidirectional_edges_equal_pygs(engine):
    data = awkward(edges=300)
    ours, theirs = (
        make(data, [-1], subgraph_type="bidirectional")([4, 0]) for make in (NeighborLoader, pyg.NeighborLoader)
    )
    assert sorted(ours.n_id[ours.edge_index].T.tolist()) == sorted(theirs.n_id[theirs.edge_index].T.tolist())


def check_trains(module, kind, **workers):
    def run():
        data = learnable()
        data.edge_weight = torch.rand(data.num_edges, generator=torch.Generator().manual_seed(0))
        data.y[~data.train_mask & ~data.test_mask] = 0  # learning from these would spoil the score
        if kind == "neighbor":
            loader = module.NeighborLoader(data, [5, 5], batch_size=64, shuffle=True, **workers)
        else:
            loader = module.ClusterLoader(module.ClusterData(data, 16), batch_size=4, shuffle=True)
        torch.manual_seed(0)
        trainer = sg.Trainer(GCN(8, 16, 2, 4), data, sampler=loader, lr=0.02, quiet=True)
        assert sorted(torch.cat([batch.seeds for batch in trainer.batches()])) == list(data.train_mask.nonzero())
        result = trainer.fit(8, eval=False)
        assert trainer.evaluate("test")["accuracy"] > 0.9
        return result.loss

    assert run() == pytest.approx(run())


@pytest.mark.parametrize("kind", ["neighbor", "cluster"])
def test_the_trainer_takes_our_loaders(kind):
    check_trains(sg.sampling, kind)


@pytest.mark.filterwarnings("ignore:.*without a 'pyg-lib' installation")
@pytest.mark.parametrize(("kind", "workers"), [("neighbor", 0), ("neighbor", 1), ("cluster", 0)])
def test_the_trainer_takes_pygs_loaders(engine, kind, workers):
    check_trains(pyg, kind, num_workers=workers)


def test_through_a_loader_with_all_neighbours_the_fused_path_is_exact():
    data, model = awkward(weighted=True), GCN(20, 8, 2, 4)
    trainer = sg.Trainer(model, data, sampler=NeighborLoader(data, [-1, -1], data.train_mask, batch_size=5))
    batch = next(trainer.batches())
    torch.testing.assert_close(trainer.forward(batch), model(data.x, data.edge_index, data.edge_weight)[batch.seeds])


@pytest.mark.parametrize("options", [{}, {"weight_attr": "edge_weight"}])
def test_disjoint_copies_of_a_seed_draw_by_themselves(options):
    batch = NeighborLoader(awkward(weighted=True), [2], torch.zeros(6, dtype=torch.long), disjoint=True, **options)(
        range(6)
    )
    assert len({tuple(pair) for pair in batch.e_id.view(6, 2).tolist()}) == 6


def test_a_data_that_shrank_is_noticed():
    data = awkward()
    loader = NeighborLoader(data, [2])
    loader([100])
    data.x = data.x[:5]
    with pytest.raises(sg.ScaleGNNError, match="`x` is too short"):
        loader([100])


def test_loaders_that_would_mislead_the_trainer():
    data, flipped, heavier = (awkward(weighted=True) for _ in range(3))
    flipped.edge_index, heavier.edge_weight = data.edge_index.flip(0), 2 * data.edge_weight
    for other in (flipped, heavier):
        with pytest.raises(sg.ScaleGNNError, match="not the Trainer's"):
            sage_trainer(data, sampler=NeighborLoader(other, [2, 2]))
    with pytest.raises(sg.ScaleGNNError, match="has no batch"):
        sage_trainer(data, sampler=NeighborLoader(data, [2, 2], batch_size=500, drop_last=True))
    with pytest.warns(sg.ScaleGNNWarning, match="biased"):
        sage_trainer(data, sampler=NeighborLoader(data, [2, 2], weight_attr="edge_weight"))


@pytest.mark.parametrize("cache", [False, True])
def test_pygs_layerwise_inference(cache):
    data, model = awkward(), GraphSAGE(20, 8, 3, 4).eval()
    out = model.inference(NeighborLoader(data, [-1], batch_size=50), cache=cache)
    torch.testing.assert_close(out, model(data.x, data.edge_index))


def test_text_and_lengths_are_pygs():
    loader = NeighborLoader(awkward(), [2], batch_size=50)
    batches = iter(loader)
    assert (str(loader), len(batches), iter(batches)) == ("NeighborLoader()", 3, batches)
    assert [batch.batch_size for batch in batches] == [50, 50, 20]
    assert len(iter(ClusterLoader(ClusterData(awkward(), 6), batch_size=4))) == 2


@pytest.mark.parametrize("kind", ["directional", "bidirectional"])
def test_no_hops_give_the_seeds_alone(kind):
    data = named()
    batch = NeighborLoader(data, [], subgraph_type=kind)([7, 3])
    check_attributes(batch, data)
    assert (batch.n_id.tolist(), batch.edge_index.shape) == ([7, 3], (2, 0))
    if kind == "directional":
        assert (batch.num_sampled_nodes, batch.num_sampled_edges) == ([2], [])


@pytest.mark.parametrize("filter_per_worker", [True, False])
def test_pygs_zip_loader(filter_per_worker):
    data = named()
    loaders = [NeighborLoader(data, [2], torch.arange(first, first + 20)) for first in (0, 50)]
    pairs = list(pyg.ZipLoader(loaders, filter_per_worker, batch_size=10))
    assert [[int(batch.n_id[0]) for batch in pair] for pair in pairs] == [[0, 50], [10, 60]]
    check_attributes(pairs[1][1], data)


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("layout", [torch.sparse_csr, torch.sparse_csc, torch.sparse_coo])
def test_a_data_with_only_adj_t(layout):
    plain, model = awkward(weighted=True), GCN(20, 8, 2, 4, normalize=False)
    adj_t = to_torch_sparse_tensor(plain.edge_index.flip(0), plain.edge_weight, (120, 120), layout=layout)
    batch = NeighborLoader(Data(x=plain.x, adj_t=adj_t), [-1, -1])([4, 0, 9])
    assert (batch.adj_t.layout, "edge_index" in batch) == (layout, False)
    expected = model(plain.x, plain.edge_index, plain.edge_weight)[[4, 0, 9]]
    torch.testing.assert_close(model(batch.x, batch.adj_t.to_sparse_csr())[:3], expected, atol=1e-4, rtol=1e-4)
    with pytest.raises(sg.ScaleGNNError, match="do not list the same edges"):
        NeighborLoader(Data(x=plain.x, adj_t=adj_t, edge_index=plain.edge_index), [2])


@pytest.mark.filterwarnings("ignore:.*without a 'pyg-lib' installation")
def test_a_sparse_tensor_equals_pygs(engine):
    from torch_sparse import SparseTensor

    plain = awkward(weighted=True)
    adj_t = SparseTensor.from_edge_index(plain.edge_index.flip(0), plain.edge_weight, (120, 120))
    data = Data(x=plain.x, adj_t=adj_t)
    ours, theirs = (make(data, [-1, -1])([4, 9]) for make in (NeighborLoader, pyg.NeighborLoader))
    assert torch.equal(ours.n_id, theirs.n_id)
    assert torch.equal(ours.e_id, theirs.e_id)
    torch.testing.assert_close(ours.adj_t.to_dense(), theirs.adj_t.to_dense())


def test_an_edge_index_object_and_a_data_without_edges():
    data = named()
    data.edge_index = EdgeIndex(data.edge_index, sparse_size=(120, 120))
    check_attributes(NeighborLoader(data, [3, 3])([4, 9]), named())
    assert NeighborLoader(Data(x=data.x), [3])([4, 9]).x[:, 0].tolist() == [4, 9]


@pytest.mark.parametrize("kind", ["neighbor", "cluster"])
def test_without_workers_a_batch_has_the_features_of_the_moment(kind):
    data = awkward()
    loader = NeighborLoader(data, [2], batch_size=20) if kind == "neighbor" else ClusterLoader(ClusterData(data, 6))
    for step, batch in enumerate(loader):
        assert torch.equal(batch.x, data.x[batch.n_id])
        data.x = data.x + 1 if step % 2 else data.x.add_(1)


def test_workers_change_no_batch_and_the_users_code_stays_on_its_thread():
    threads = set()

    def note(value):
        threads.add(threading.current_thread())
        return value

    def epoch(**options):
        torch.manual_seed(0)
        loader = NeighborLoader(awkward(), [2, 2], batch_size=7, shuffle=True, transform=note, **options)
        return [batch.x.tolist() for batch in loader]

    first = epoch()
    assert len(first) == 18
    assert epoch(num_workers=2, prefetch_factor=3) == first == epoch(num_workers=1, transform_sampler_output=note)
    assert threads == {threading.current_thread()}


def test_a_batch_sampler_is_read_as_it_is_needed():
    def endless():
        while True:
            yield [1, 2]

    assert next(iter(NeighborLoader(awkward(), [2], batch_sampler=endless()))).input_id.tolist() == [1, 2]


def test_the_samplers_output_can_be_transformed():
    def first_edge(out):
        out.row, out.col, out.edge = out.row[:1], out.col[:1], out.edge[:1]
        return out

    data = named()
    batch = NeighborLoader(data, [3], transform_sampler_output=first_edge)([0, 4])
    check_attributes(batch, data)
    assert batch.num_edges == 1


def test_a_sampler_can_be_shared_changed_and_pickled():
    data = named()
    first = NeighborLoader(data, [1])
    second = NeighborLoader(data, [1], [0], neighbor_sampler=first.node_sampler)
    first.node_sampler.num_neighbors = [4]
    assert pickle.loads(pickle.dumps(second))([0]).num_edges == 4
    with pytest.raises(sg.ScaleGNNError, match="made for a graph with other nodes"):
        NeighborLoader(awkward(nodes=50), [1], neighbor_sampler=first.node_sampler)


def test_draws_with_replacement_follow_the_weights():
    edge_index = torch.tensor([[1, 2, 3, 4, 0, 0], [0, 0, 0, 0, 1, 2]])
    data = Data(num_nodes=5, edge_index=edge_index, edge_weight=torch.tensor([0, 1, 3, 0, 0, 5.0]))
    batch = NeighborLoader(data, [4000], replace=True, weight_attr="edge_weight")([0, 1, 2, 3])
    assert batch.e_id.bincount().tolist() == pytest.approx([0, 1000, 3000, 0, 0, 4000], rel=0.1)


@pytest.mark.parametrize("given", ["graph", "stores"])
def test_a_graph_and_its_stores(given):
    data, model = awkward(), GraphSAGE(20, 8, 2, 4)
    graph = sg.load(data)
    batch = NeighborLoader(graph if given == "graph" else graph.to_pyg_stores(), [-1, -1], data.val_mask)(range(24))
    assert torch.equal(batch.y[:24], data.y[data.val_mask])
    torch.testing.assert_close(model(batch.x, batch.edge_index)[:24], model(data.x, data.edge_index)[data.val_mask])
