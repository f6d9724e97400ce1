"""A link step is PyG's on the graph without the step's edges, and held-out edges cannot change it."""

import copy
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch_geometric.data import Data
from torch_geometric.nn import GAT, GCN, GraphConv, GraphSAGE, InnerProductDecoder, SGConv, to_hetero
from torch_geometric.transforms import RandomLinkSplit
from torch_geometric.utils import to_undirected

import scalegnn as sg
from scalegnn.algorithms import LightGCN
from scalegnn.kernels.draws import Shuffled
from scalegnn.sampling import Cluster, Full, Labor, Neighbor, RandomNodes, Saint, Shadow
from tests.graphs import awkward
from tests.links.graphs import RATES, REVERSE, as_set, communities, encoder, losses_of, shop

EVERYTHING = [-1, -1]


class Outgoing(nn.Module):
    def __init__(self, inputs, width, layers):
        super().__init__()
        self.first, self.second = GraphConv(inputs, width), GraphConv(width, width, flow="target_to_source")

    def forward(self, x, edge_index):
        return self.second(self.first(x, edge_index).relu(), edge_index) / 50


class Whole(GraphSAGE):
    """It branches on values, so it runs whole on a subgraph."""

    def forward(self, x, edge_index):
        return super().forward(x if x.abs().sum() > 0 else -x, edge_index)


class Bilinear(nn.Bilinear):
    def __init__(self):
        super().__init__(16, 16, 1)


def sgc(inputs, width, layers):
    return SGConv(inputs, width, layers)


def without(edge_index, pairs):
    hidden = as_set(pairs, both_ways=True)
    return torch.tensor([(*edge,) not in hidden for edge in edge_index.T.tolist()])


@pytest.mark.filterwarnings("ignore::scalegnn.ScaleGNNWarning")
@pytest.mark.parametrize("exclude", [True, False])
@pytest.mark.parametrize("sampler", [partial(Neighbor, EVERYTHING), partial(Labor, EVERYTHING), Full])
@pytest.mark.parametrize("kind", [GraphSAGE, GCN, GAT, sgc, Outgoing, Whole])
def test_a_step_scores_as_pyg_does_without_its_own_edges(kind, sampler, exclude):
    """The graph is directed and weighted, with repeats, self-loops and a hub. GCN's degrees must lose the edges too."""
    graph, model = sg.load(awkward(weighted=True), task="link"), encoder(kind, 20)
    trainer = sg.Trainer(model, graph, sampler=sampler(batch_size=60), negatives=2, exclude_edges=exclude, quiet=True)
    data, batch = graph.to_pyg(), next(trainer.batches())
    assert batch.y.tolist() == [1] * 60 + [0] * 120
    assert as_set(batch.pairs[:, :60]) <= as_set(data.edge_index)
    assert not as_set(batch.pairs[:, 60:]) & as_set(data.edge_index)
    kept = without(data.edge_index, batch.pairs[:, : 60 * exclude])
    out = model(data.x, data.edge_index[:, kept], *([data.edge_weight[kept]] if kind in (GCN, sgc) else []))
    torch.testing.assert_close(trainer.forward(batch), out[batch.pairs].prod(0).sum(1), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("sampler", [partial(Neighbor, EVERYTHING), Full])
def test_a_typed_step_loses_its_edges_in_both_relations_and_in_no_other(sampler):
    data = shop(features=6)
    data["user", "views", "item"].edge_index = data[RATES].edge_index[:, ::2]
    graph = sg.load(data, task="link", target=RATES)
    model = to_hetero(encoder(inputs=6), graph.metadata())
    trainer = sg.Trainer(model, graph, sampler=sampler(batch_size=50), negatives=3, quiet=True)
    data, batch = graph.to_pyg(), next(trainer.batches())
    hidden, edges = as_set(batch.pairs[:, :50]), data.edge_index_dict
    kept = torch.tensor([(*edge,) not in hidden for edge in edges[RATES].T.tolist()])
    out = model(data.x_dict, edges | {RATES: edges[RATES][:, kept], REVERSE: edges[RATES][:, kept].flip(0)})
    assert batch.pairs[1].max() < data["item"].num_nodes
    expected = (out["user"][batch.pairs[0]] * out["item"][batch.pairs[1]]).sum(1)
    torch.testing.assert_close(trainer.forward(batch), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("sampler", [Neighbor([3, 2]), Neighbor([3, 2], weighted=True), Labor([3, 2]), Shadow([3, 2])])
def test_no_sampled_block_holds_an_edge_of_its_step_whichever_share_has_it(sampler):
    graph = sg.load(awkward(weighted=True), task="link")
    sampler = type(sampler)(**vars(sampler) | {"batch_size": 90})
    schedule = sg.Trainer(encoder(inputs=20), graph, sampler=sampler, quiet=True, accumulate=1)._run.schedule
    hidden = as_set(graph.splits["train"][:, schedule.steps(0)[0]], both_ways=True)
    for sample in (one for rank in range(2) for one in next(schedule.epoch(0, share=(rank, 2), micro_batches=2))):
        for block in sample.blocks:
            sources = block.indices if block.sources is None else block.sources[block.indices]
            edges = as_set(np.stack([sources, block.targets.repeat(np.diff(block.indptr))]))
            assert edges
            assert not edges & hidden


def by_hand(name, scores, count):
    own, theirs = scores[:count], scores[count:].view(count, -1)
    if name == "bpr":
        return -F.logsigmoid(own[:, None] - theirs).mean()
    if name == "softmax":
        return F.cross_entropy(torch.cat([own[:, None], theirs], dim=1), torch.zeros(count, dtype=torch.long))
    return -(F.logsigmoid(own).mean() + F.logsigmoid(-theirs).mean()) / 2


@pytest.mark.parametrize(
    ("loss", "how", "decoder"),
    [
        ("bce", "uniform", "dot"),
        ("bce", "shared", "mlp"),
        ("bpr", "degree", "cosine"),
        ("bpr", "pairs", "mlp"),
        ("softmax", "shared-degree", "cosine"),
        ("softmax", "uniform", Bilinear),
    ],
)
def test_steps_are_those_of_a_plain_loop_in_any_number_of_micro_batches(loss, how, decoder):
    graph = sg.load(communities(), task="link")
    data, sampler = graph.to_pyg(), Neighbor(EVERYTHING, batch_size=40)

    def settings():
        torch.manual_seed(1)
        chosen = {"loss": loss, "negative_sampling": how, "decoder": decoder if isinstance(decoder, str) else decoder()}
        return chosen | {"negatives": 5, "sampler": sampler, "optimizer": "sgd", "lr": 0.05, "quiet": True}

    trainer, expected = sg.Trainer(model := encoder(), graph, **settings()), []
    twin = copy.deepcopy(trainer.decoder)
    optimizer = torch.optim.SGD([*model.parameters(), *twin.parameters()], lr=0.05, momentum=0.9)
    for batch, _ in zip(trainer.batches(), range(4), strict=False):
        sources, targets = model(data.x, data.edge_index[:, without(data.edge_index, batch.pairs[:, :40])])[batch.pairs]
        scores = F.cosine_similarity(sources, targets) / 0.1 if decoder == "cosine" else twin(sources, targets)
        optimizer.zero_grad()
        (value := by_hand(loss, scores.view(-1), 40)).backward()
        optimizer.step()
        expected.append(value.item())
    for accumulate in (1, 3):
        assert losses_of(encoder(), graph, 4, accumulate=accumulate, **settings()) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("options", "how"),
    [
        ({}, "shared"),
        ({"negatives": 64}, "shared"),
        ({"negatives": 3}, "uniform"),
        ({"decoder": "mlp"}, "uniform"),
    ],
    ids=str,
)
def test_softmax_shares_its_negatives_only_where_there_are_many_and_that_saves_work(options, how):
    graph = sg.load(communities(), task="link")
    by_default = losses_of(encoder(), graph, loss="softmax", **options)
    assert by_default == losses_of(encoder(), graph, loss="softmax", negative_sampling=how, **options)


def test_a_loss_of_ones_own_gets_the_scores_and_their_labels():
    graph = sg.load(communities(), task="link")
    assert losses_of(encoder(), graph, loss=F.binary_cross_entropy_with_logits) == pytest.approx(
        losses_of(encoder(), graph)
    )


@pytest.mark.parametrize("count", [1, 2, 7, 1000, 4097])
def test_an_epoch_takes_every_link_once(count):
    order = Shuffled(count, 5)
    assert sorted(np.concatenate([order[:3], order[3:]])) == list(range(count))
    if count >= 1000:
        assert abs(np.corrcoef([np.arange(count), order[:], Shuffled(count, 6)[:]]) - np.eye(3)).max() < 0.1


def test_negatives_follow_their_distribution_and_come_from_the_targets_type():
    data = shop(features=4, users=400, items=40, each=2)
    data[RATES].edge_index[1, ::8] = 0
    data[REVERSE].edge_index = data[RATES].edge_index.flip(0)
    graph = sg.load(data, task="link")
    degrees = graph.splits["train"][1].bincount()
    for how, expected in (("shared", torch.ones(40) / 40), ("shared-degree", degrees / degrees.sum())):
        trainer = sg.Trainer(
            encoder(inputs=4), graph, sampler=Full(batch_size=1), negative_sampling=how, negatives=40_000
        )
        found = next(trainer.batches()).pairs[1, 1:].bincount() / 40_000
        torch.testing.assert_close(found, expected, atol=0.006, rtol=0)


@pytest.mark.parametrize("make", [communities, partial(shop, features=4, users=12, items=10, each=4)])
def test_negative_pairs_are_uniform_over_the_pairs_that_are_no_training_link(make):
    graph = sg.load(make(), task="link")
    options = {"sampler": Full(batch_size=1), "negative_sampling": "pairs", "negatives": 200_000}
    pairs = next(sg.Trainer(encoder(inputs=graph.num_features), graph, **options).batches()).pairs[:, 1:]
    is_open = torch.ones(*(pairs.amax(1) + 1).tolist())
    is_open[tuple(graph.splits["train"])] = 0
    if make is communities:
        is_open = (is_open * is_open.T).fill_diagonal_(0)
    else:
        is_open[is_open.all(1)] = 0  # a user with no training link is never drawn
    assert (is_open[tuple(pairs)] == 0).float().mean() < 0.001  # those that stayed void
    for side in (0, 1):
        expected = is_open.sum(1 - side) / is_open.sum()
        torch.testing.assert_close(pairs[side].bincount() / 200_000, expected, atol=0.003, rtol=0)


def test_a_user_who_has_every_item_gets_no_false_negative():
    data = shop(features=4, users=8, items=40)
    everything = torch.stack([torch.zeros(40, dtype=torch.long), torch.arange(40)])
    data[RATES].edge_index, data[REVERSE].edge_index = everything, everything.flip(0)
    graph = sg.load(data, task="link", holdout=(0, 0))
    assert losses_of(encoder(inputs=4), graph, loss="bpr") == [0] * 6


TECHNIQUES = {
    "neighbor": {"sampler": Neighbor([3, 3], batch_size=32)},
    "weighted": {"sampler": Neighbor([3, 3], batch_size=32, weighted=True)},
    "labor": {"sampler": Labor([3, 3], batch_size=32)},
    "shadow": {"sampler": Shadow([3, 3], batch_size=32)},
    "full": {"sampler": "full"},
    "by degree": {"negative_sampling": "degree"},
    "any pairs": {"negative_sampling": "pairs"},
    "shared": {"loss": "softmax"},
    "micro-batches": {"accumulate": 2},
    "coo": {"representation": "coo"},
    "bf16": {"precision": "bf16"},
    "preaggregate": {"preaggregate": True, "exclude_edges": False},
    "propagated": {"kind": sgc, "exclude_edges": False},
    "embeddings": {"node_embeddings": {"nodes": 4}, "inputs": 14},
    "whole model": {"kind": Whole},
    "cached": {"placement": "cached"},
    "device": {"placement": "device"},
    "fp16 features": {"store": lambda graph, path: sg.load(graph, feature_format="fp16")},
    "parts": {"store": lambda graph, path: sg.sampling.reorder(graph, path, parts=4)},
}


@pytest.mark.filterwarnings("ignore::scalegnn.ScaleGNNWarning")
@pytest.mark.parametrize("name", TECHNIQUES)
def test_held_out_edges_cannot_change_training(name, tmp_path, monkeypatch):
    monkeypatch.setattr("scalegnn.hardware.precision.precisions_of", lambda *_: ("fp32", "bf16"))  # on any CPU
    data, options = communities(), dict(TECHNIQUES[name])
    kind, inputs, store = options.pop("kind", GCN), options.pop("inputs", 10), options.pop("store", None)
    free = torch.tensor(sorted({(a, b) for a in range(20) for b in range(100, 120)})).T[:, torch.randperm(400)]

    def losses(extra, held_out):
        edges = to_undirected(torch.cat([data.edge_index, extra], dim=1))
        split = {"valid": held_out[:, :20], "test": held_out[:, 20:]}
        graph = sg.load(Data(data.x, edges, edge_weight=edges.sum(0) % 3 + 1.0), task="link", split=split)
        graph = store(graph, tmp_path / str(held_out.numel())) if store else graph
        return losses_of(encoder(kind, inputs), graph, **options)

    first = losses(free[:, :100], free[:, :100])
    assert losses(free[:, 100:], free[:, 100:]) == first
    assert losses(free[:, :100], free[:, :90]) != first  # as training edges, they do count


def test_storing_by_partition_changes_no_loss(tmp_path):
    graph, sampler = sg.load(communities(), task="link"), Neighbor([3, 3], batch_size=32)
    in_parts = sg.sampling.reorder(graph, tmp_path / "parts", parts=4)
    expected = losses_of(encoder(), graph, sampler=sampler)
    assert losses_of(encoder(), in_parts, sampler=sampler) == pytest.approx(expected, rel=1e-5)


def test_nothing_is_learned_of_a_random_graph_and_much_of_one_with_communities():
    edges = to_undirected(torch.randint(1000, (2, 8000)))
    for data, low, high in ((Data(torch.randn(1000, 10), edges), 0.45, 0.55), (communities(), 0.9, 1)):
        trainer = sg.Trainer(encoder(), sg.load(data, task="link"), lr=0.01, quiet=True)
        result = trainer.fit(15)
        assert result.metric == "rocauc"
        assert low < trainer.evaluate("test")["rocauc"] < high


def test_lightgcn_beats_popularity_with_its_defaults():
    trainer = sg.Trainer(LightGCN(), sg.load(shop(), task="link"), node_embeddings=16, lr=0.01, quiet=True)
    result = trainer.fit(10)
    assert (result.metric, result.baseline["method"]) == ("recall@20", "popularity")
    assert result.valid > 0.9 > 0.5 > result.baseline["valid"]


def test_given_negatives_are_used_unless_others_are_asked_for():
    parts = RandomLinkSplit(is_undirected=True)(communities())
    graph, given = sg.load(parts, task="link"), parts[0].edge_label_index[:, parts[0].edge_label == 0]
    for negatives in (None, 1):
        batches = list(sg.Trainer(encoder(), graph, negatives=negatives, quiet=True).batches())
        used = torch.cat([batch.pairs[:, batch.y == 0] for batch in batches], dim=1)
        assert used.shape == given.shape
        assert (as_set(used, both_ways=True) == as_set(given, both_ways=True)) == (negatives is None)


def test_ratings_are_fitted_in_their_own_units():
    data = communities()
    data.edge_label = 5000 + 100 * (data.edge_index[0] // 20).float()
    trainer = sg.Trainer(encoder(), graph := sg.load(data, task="link"), decoder="mlp", lr=0.01, quiet=True)
    result, (pairs, ratings) = trainer.fit(15), graph.pairs("test")
    assert (result.metric, result.baseline["method"]) == ("rmse", "mean rating")
    scores = trainer.evaluate("test")
    assert scores["r2"] > 0.8
    assert scores["rmse"] == pytest.approx(F.mse_loss(trainer.predict(pairs), ratings).sqrt().item(), rel=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(({"sampler": one}, "negatives would not be among them") for one in (Cluster(4), Saint(), RandomNodes())),
        ({"preaggregate": True}, "could not leave out the links"),
        ({"coarsen": 0.5}, "a coarse node stands for many"),
        ({"correct_and_smooth": True}, "spreads the labels"),
        ({"class_weights": "balanced"}, "no classes"),
        ({"negatives": 0}, "must hold negatives"),
        ({"decoder": "bilinear"}, "`decoder` is dot"),
        ({"decoder": nn.CosineSimilarity}, "not its class"),
        ({"decoder": nn.Linear(16, 1)}, "The decoder is called with"),
        ({"decoder": InnerProductDecoder()}, "The decoder is called with"),
        ({"decoder": nn.Bilinear(16, 16, 2)}, "one score for each"),
        ({"decoder_layers": 3}, "goes with decoder='mlp'"),
        ({"monitor": "hits@0"}, "Unknown metric"),
    ],
)
def test_what_would_leak_or_means_nothing_is_refused(options, message):
    with pytest.raises(sg.ScaleGNNError, match=message):
        sg.Trainer(encoder(), sg.load(communities(), task="link"), **options)


def test_link_options_are_refused_on_nodes():
    with pytest.raises(sg.ScaleGNNError, match="`negatives` goes with a link task"):
        sg.Trainer(encoder(inputs=20, out_channels=4), awkward(), negatives=1)
    with pytest.raises(sg.ScaleGNNError, match="`recommend` goes with a link task"):
        sg.Trainer(encoder(inputs=20, out_channels=4), awkward()).recommend([0])
