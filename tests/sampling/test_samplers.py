import copy
import gc
import threading
from collections import Counter
from itertools import combinations, count

import numpy as np
import pytest
import scipy.stats
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch_geometric.data import Data
from torch_geometric.nn import GAT, GCN, GIN, GraphSAGE
from torch_geometric.utils import add_self_loops, k_hop_subgraph, remove_self_loops

import scalegnn as sg
from scalegnn.kernels import threads
from scalegnn.kernels.csr import row_of_entries
from scalegnn.kernels.induce import random_walks
from scalegnn.kernels.priority import repeated_entries, sample_by_id, sample_by_weight
from scalegnn.public_graph import data_of
from scalegnn.sampling import Cluster, Labor, Neighbor, RandomNodes, Saint, Shadow
from scalegnn.sampling.subgraphs import Subgraph
from scalegnn.threads import prefetched
from tests.graphs import awkward, edge_list, learnable, sage_trainer

SAMPLERS = [
    Neighbor([8, 8], batch_size=32, weighted=True),
    Labor([8, 8], batch_size=32),
    Shadow([6, 2], batch_size=32),
    Cluster(20, parts_per_batch=5),
    Saint("walk", budget=60),
    Saint("edge", budget=130),
    Saint("node", budget=300, steps=4),
    RandomNodes(2),
]
pytestmark = pytest.mark.filterwarnings("ignore:This model sums")


class Opaque(GraphSAGE):
    pass


def weighted(data):
    data.edge_weight = 0.5 + torch.rand(data.num_edges)
    return data


@pytest.mark.parametrize("kind", [GraphSAGE, GCN, GAT, GIN, Opaque])
@pytest.mark.parametrize("sampler", SAMPLERS, ids=str)
def test_every_sampler_trains_every_model(sampler, kind):
    trainer = sg.Trainer(kind(8, 32, 2, 4, jk="last"), weighted(learnable()), sampler=sampler, lr=0.01, quiet=True)
    trainer.fit(max_steps=40)
    assert trainer.evaluate("test")["accuracy"] > 0.9


@pytest.mark.parametrize("sampler", SAMPLERS, ids=str)
def test_results_depend_on_neither_threads_nor_prefetching_nor_other_labels(sampler, monkeypatch):
    monkeypatch.setattr(threads, "_LEAST_WORK", 1)
    data = weighted(learnable())
    scrambled = data.clone()
    scrambled.y[~data.train_mask] = 0

    def losses(data, count, prefetch):
        torch.set_num_threads(count)
        return [
            epoch.loss for epoch in sage_trainer(data, sampler=sampler, prefetch=prefetch).fit(2, eval=False).epochs
        ]

    assert losses(data, 1, 0) == pytest.approx(losses(scrambled, 4, 3), rel=1e-5)


@pytest.mark.parametrize("sampler", SAMPLERS, ids=str)
def test_a_schedule_is_as_long_as_each_of_its_epochs(sampler):
    schedule = sage_trainer(weighted(learnable()), sampler=sampler)._run.schedule
    assert [sum(1 for _ in schedule.epoch(number)) for number in range(2)] == [len(schedule)] * 2


@pytest.mark.parametrize("sampler", [s for s in SAMPLERS if not isinstance(s, Saint)], ids=str)
def test_each_seed_comes_once_an_epoch_in_a_new_order(sampler):
    data = weighted(learnable())
    trainer = sage_trainer(data, sampler=sampler)
    first, second = (torch.cat([batch.seeds for batch in trainer.batches()]).tolist() for _ in range(2))
    assert first != second
    assert sorted(first) == sorted(second) == np.flatnonzero(data.train_mask).tolist()


@given(st.integers(0, 999), st.integers(1, 120))
def test_induced_subgraphs_equal_pygs(seed, size):
    data = awkward(weighted=True, seed=seed)
    nodes, topology = np.random.default_rng(seed).permutation(120)[:size], data_of(sg.load(data)).topology
    part = Subgraph.induced(topology, nodes)
    ours = Data(
        edge_index=np.stack([part.indices, row_of_entries(part.indptr)]), edge_weight=topology.weights[part.positions]
    )
    assert edge_list(ours) == edge_list(data.subgraph(torch.from_numpy(nodes)))


@pytest.mark.parametrize("kind", [GraphSAGE, GAT, GIN, Opaque])
def test_a_cluster_batch_equals_pyg_on_its_parts_with_the_edges_between_them(kind):
    data, model = awkward(), kind(20, 16, 3, 4, jk="cat")
    twin, trainer = copy.deepcopy(model), sg.Trainer(model, data, sampler=Cluster(8, parts_per_batch=4))
    schedule, batch = trainer._run.schedule, next(trainer.batches())
    nodes = torch.cat(
        [torch.tensor(schedule._nodes[schedule._starts[p] : schedule._starts[p + 1]]) for p in schedule.steps(0)[0]]
    )
    part = data.subgraph(nodes.long())
    ours, theirs = trainer.forward(batch), twin(part.x, part.edge_index)[part.train_mask]
    torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=1e-4)
    gradients = [
        torch.autograd.grad(F.cross_entropy(out, batch.y), m.parameters()) for out, m in ((ours, model), (theirs, twin))
    ]
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)


def test_the_kept_share_of_edges_is_reported(capsys):
    facts = (
        sage_trainer(learnable(), sampler=Cluster(16, parts_per_batch=16), quiet=False)
        .fit(1)
        .config["sampler"]["facts"]
    )
    assert 0.3 < facts["edges_inside_parts"] < facts["edges_kept"] == 1
    assert "batches 100.0%" in capsys.readouterr().err


@pytest.mark.parametrize("entries_at_once", [1 << 21, 40])
def test_shadow_runs_a_deep_model_inside_each_seeds_own_subgraph(entries_at_once, monkeypatch):
    monkeypatch.setattr("scalegnn.kernels.induce._ENTRIES_AT_ONCE", entries_at_once)
    data, model = awkward(), GraphSAGE(20, 16, 3, 4)
    trainer = sg.Trainer(model, data, sampler=Shadow([-1], batch_size=20))
    batch = next(trainer.batches())
    for seed, ours in zip(batch.seeds.tolist(), trainer.forward(batch), strict=True):
        nodes, edges, root, _ = k_hop_subgraph(seed, 1, data.edge_index, relabel_nodes=True, num_nodes=120)
        torch.testing.assert_close(ours, model(data.x[nodes], edges)[root[0]], atol=1e-5, rtol=1e-4)


def standard_errors(sampler, model, data, draws):
    """How far each training node's mean output over its appearances is from the whole graph's, and that error."""
    trainer, seen = sg.Trainer(model, data, sampler=sampler, prefetch=0), [[] for _ in range(data.num_nodes)]
    with torch.no_grad():
        for batch in (batch for _ in range(draws) for batch in trainer.batches()):
            for seed, out in zip(batch.seeds.tolist(), trainer.forward(batch)[:, 0].tolist(), strict=True):
                seen[seed].append(out)
        exact = model(data.x, data.edge_index, data.edge_weight)[:, 0]
    return np.array([(np.mean(s) - exact[n].item()) / (scipy.stats.sem(s) + 1e-5) for n, s in enumerate(seen) if s])


def one_layer(kind):
    data, model = awkward(nodes=40, edges=200, features=1, classes=2, weighted=True), kind(1, 1, 1)
    data.x = data.x.abs() * (1 + data.edge_index[0].bincount(minlength=40)[:, None])  # so that a bias cannot cancel
    for parameter in model.parameters():
        torch.nn.init.ones_(parameter)
    return data, model


@pytest.mark.parametrize(
    ("sampler", "kind"),
    [
        *((Labor([2]), kind) for kind in (GraphSAGE, GCN)),
        *(
            (Saint(mode, budget=12, steps=1, coverage=10**6), kind)
            for mode in ("walk", "edge", "node")
            for kind in (GraphSAGE, GCN)
        ),
        (Neighbor([3], weighted=True), GCN),
    ],
    ids=str,
)
def test_aggregation_is_unbiased(sampler, kind, monkeypatch):
    monkeypatch.setattr(sg.sampling.saint, "_MOST_TRIALS", 15_000)
    data, model = one_layer(kind)
    errors = standard_errors(sampler, model, data, 1500)
    assert len(errors) == 24
    assert np.abs(errors).max() < 4.5
    assert abs(errors.mean()) < 1


def test_that_test_finds_the_bias_of_saint_without_normalisation():
    data, model = one_layer(GraphSAGE)
    assert np.abs(standard_errors(Saint("edge", budget=12, steps=1, coverage=0), model, data, 1500)).max() > 8


def test_saints_loss_is_unbiased():
    data = awkward(nodes=40, edges=200)
    degree = data.edge_index[0].bincount(minlength=40).float()
    trainer = sage_trainer(data, sampler=Saint("node", budget=15, steps=3000, coverage=3000))
    batches = list(trainer.batches())
    estimate, plain = (
        sum(((b.weight if use else 1) * degree[b.seeds]).mean() for b in batches) / 3000 for use in (1, 0)
    )
    assert float(estimate) == pytest.approx(float(degree[data.train_mask].mean()), rel=0.03)
    assert plain > 1.08 * estimate


def test_saints_weights_enter_the_loss_and_exclude_a_custom_one():
    trainers = [sage_trainer(awkward(), sampler=Saint(steps=1)) for _ in range(2)]
    batch = next(trainers[0].batches())
    expected = (F.cross_entropy(trainers[0].forward(batch), batch.y, reduction="none") * batch.weight).mean()
    assert trainers[1].fit(1).loss == pytest.approx(expected.item())
    with pytest.raises(sg.ScaleGNNError, match="coverage=0"):
        sage_trainer(awkward(), sampler=Saint(), loss=F.cross_entropy)


def test_a_step_with_no_training_node_changes_nothing():
    trainer = sage_trainer(
        sg.load(learnable(), split={"train": [0, 399]}), sampler=Saint(budget=1, steps=2, coverage=1)
    )
    before = copy.deepcopy(trainer.model.state_dict())
    with pytest.warns(sg.ScaleGNNWarning, match="No batch"):
        trainer.fit(1)
    torch.testing.assert_close(trainer.model.state_dict(), before)


def test_walks_follow_incoming_edges_and_stay_at_dead_ends():
    assert random_walks(np.array([0, 0, 1, 2]), np.array([0, 1]), np.array([2, 0]), 3, 1).T.tolist() == [
        [2, 1, 0, 0],
        [0] * 4,
    ]


@pytest.mark.parametrize("row", [[0, 1, 2, 3, 4], [3, 1, 3, 3, 0]])
def test_labor_takes_every_subset_of_edges_equally_often(row):
    indptr, indices = np.array([0, 5, 5, 5, 5, 5]), np.array(row)
    repeats = repeated_entries(indptr, indices)
    counts = Counter(tuple(sorted(sample_by_id(indptr, indices, repeats, np.array([0]), 2, k)[1])) for k in range(5000))
    assert set(counts) == set(combinations(range(5), 2))
    assert scipy.stats.chisquare(list(counts.values())).pvalue > 0.001


def test_labor_has_the_same_fanouts_and_fewer_nodes():
    graph = sg.load("synthetic:products:0.02")
    plain, labor = (
        next(sage_trainer(graph, sampler=kind([10, 5], batch_size=256)).batches())._work.sample.blocks
        for kind in (Neighbor, Labor)
    )
    assert np.array_equal(plain[1].indptr, labor[1].indptr)
    assert len(labor[0].local()[1]) < 0.6 * len(plain[0].local()[1])


def test_weighted_draws_follow_the_weights():
    weights, draws = np.array([1, 0, 2, 5], np.float32), 8000
    indptr = np.arange(draws + 1) * 4
    first = sample_by_weight(indptr, np.tile(weights, draws), np.arange(draws), 1, 7)[1] % 4
    counts = np.bincount(first)
    assert counts[1] == 0
    assert scipy.stats.chisquare(counts[weights > 0], [1000, 2000, 5000]).pvalue > 0.001
    assert sorted(sample_by_weight(indptr, weights, np.array([0]), 3, 7)[1]) == [0, 2, 3]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Neighbor([2, 2], weighted=True), "needs edge weights"),
        (lambda: Labor([2]), "1 fan-outs, and the model has 2 layers"),
        (lambda: Saint("rw"), "Unknown GraphSAINT mode"),
        (lambda: Saint("edge", walk_length=2), "walk_length is for"),
        (lambda: Cluster(0), "parts must be"),
        (lambda: Cluster(partitioner="metiss"), "Did you mean 'metis'"),
        (lambda: RandomNodes(100), "cannot each have one of the 72"),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises(sg.ScaleGNNError, match=message):
        sage_trainer(awkward(), sampler=make())


def prefetch_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("scalegnn-prefetch")]


@pytest.mark.parametrize("how", ["close", "drop"])
def test_prefetching_runs_ahead_is_bounded_and_stops(how):
    gc.collect()
    made, ahead = [], threading.Event()

    def items():
        for number in count():
            made.append(number)
            if number == 4:
                ahead.set()
            yield number

    stream = prefetched(items(), 3)
    assert [next(stream), next(stream)] == [0, 1]
    assert ahead.wait(30)
    assert len(prefetch_threads()) == 1
    if how == "close":
        stream.close()
    else:
        del stream
    assert made == [0, 1, 2, 3, 4]
    assert not prefetch_threads()


def test_an_error_while_prefetching_comes_in_its_turn():
    stream = prefetched((1 // number for number in (1, 1, 0, 1)), 3)
    assert [next(stream), next(stream)] == [1, 1]
    with pytest.raises(ZeroDivisionError):
        next(stream)


def test_gcn_on_a_subgraph_is_the_same_with_and_without_stored_self_loops():
    plain, looped, model = awkward(), awkward(), GCN(20, 8, 2, 4)
    plain.edge_index = remove_self_loops(plain.edge_index)[0]
    looped.edge_index = add_self_loops(plain.edge_index, num_nodes=120)[0]
    trainers = [sg.Trainer(model, data, sampler=RandomNodes(3)) for data in (plain, looped)]
    torch.testing.assert_close(*(trainer.forward(next(trainer.batches())) for trainer in trainers))


@given(st.integers(0, 999), st.integers(1, 600), st.integers(1, 200))
def test_labor_takes_the_neighbours_that_a_larger_fanout_ranks_first(key, degree, fanout):
    indptr, indices = np.array([0] + [degree + 1] * 601), np.random.default_rng(key).permutation(601)[: degree + 1]
    repeats = repeated_entries(indptr, indices)
    some, most = (
        sample_by_id(indptr, indices, repeats, np.array([0]), k, key)[1] for k in (min(fanout, degree), degree)
    )
    assert len(set(most)) == degree
    assert np.array_equal(some, most[:fanout])


@pytest.mark.parametrize(("layers", "fanout"), [(2, [15, 10]), (4, [15, 10, 5, 5])])
def test_fanouts_that_are_left_out_follow_the_depth(layers, fanout):
    trainer = sg.Trainer(GraphSAGE(8, 8, layers, 4), learnable(), sampler=Labor(batch_size=128), quiet=True)
    assert list(trainer.fit(1).config["sampler"]["fanout"]) == fanout


def test_the_seeds_are_not_shuffled_for_every_step(monkeypatch):
    trainer, epochs = sage_trainer(learnable(), batch_size=8), []
    steps = trainer._run.schedule.steps
    monkeypatch.setattr(trainer._run.schedule, "steps", lambda epoch: epochs.append(epoch) or steps(epoch))
    assert trainer.fit(1).steps == 30
    assert len(epochs) <= 2
