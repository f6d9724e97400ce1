import copy
import itertools

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from torch_geometric.nn import GAT, GCN, MLP, GraphSAGE, LabelPropagation, SGConv

import scalegnn as sg
from scalegnn.algorithms import SIGN, ResidualGNN
from scalegnn.kernels.ledger import Ledger, counting
from scalegnn.options import SAMPLERS
from scalegnn.planning import tracing
from tests.graphs import awkward, learnable


@pytest.fixture(scope="module")
def graph():
    return sg.load(awkward(nodes=30_000, edges=300_000, features=48))


class Own(GraphSAGE):
    pass


def test_flops_agree_with_torchs_counter(graph):
    model, counter = MLP([48, 64, 64, 4]), FlopCounterMode(display=False)
    with counter:
        copy.deepcopy(model)(torch.randn(5000, 48)).sum().backward()
    cost = sg.Trainer(model, graph, sampler=sg.sampling.Neighbor(batch_size=5000)).cost()
    assert cost.step_flops == pytest.approx(counter.get_total_flops(), rel=0.02)
    assert (cost.steps, cost.seeds, cost.epoch_flops) == (4, 5000, 4 * cost.step_flops)


def test_flops_of_one_gcn_layer_by_hand(graph):
    cost = sg.Trainer(GCN(48, 8, 1, 4), graph, sampler="full").cost()
    entries = graph.num_edges + graph.num_nodes  # with the self-loops
    assert cost.layers == ((30_000, 30_000, graph.num_edges),)
    assert cost.step_flops == pytest.approx(2 * 2 * (30_000 * 48 * 4 + entries * 4), rel=0.02)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_flops_of_a_sampled_step_by_hand(graph, accumulate):
    sampler = sg.sampling.Neighbor([5, 5], batch_size=512)
    cost = sg.Trainer(GraphSAGE(48, 64, 2), graph, sampler=sampler, accumulate=accumulate).cost()
    (_, hidden_rows, outer_edges), (_, seeds, inner_edges) = cost.layers
    assert (seeds, inner_edges) == (512 / accumulate, pytest.approx(5 * seeds, rel=0.05))
    # Both layers aggregate first. The backward pass repeats a product for each of its factors that has a gradient.
    first = (outer_edges + hidden_rows) * 48 + 2 * hidden_rows * (2 * 48) * 64
    second = 2 * (inner_edges + seeds) * 64 + 3 * seeds * (2 * 64) * 64
    assert cost.step_flops == pytest.approx(accumulate * 2 * (first + second), rel=0.1)  # a miniature rounds rows


class AcrossNodes(GraphSAGE):
    """It cannot be taken apart, so all of its work is torch's own."""

    def forward(self, x, edge_index):
        out = super().forward(x, edge_index)
        return out / out.detach().abs().max()


def test_the_cost_of_a_plain_pyg_step_is_what_torch_measures():
    data, model = awkward(nodes=10_000, edges=100_000, features=48), AcrossNodes(48, 8, 2, 4)
    cost = sg.Trainer(model, data, sampler="full").cost()
    with FlopCounterMode(display=False) as counter:
        model(data.x, data.edge_index).sum().backward()
    # That counts no sum of messages. Each layer adds up its rows and its degrees, and the second one its gradients.
    summed = data.num_edges * ((48 + 1) + (8 + 1) + 8)
    assert cost.step_flops == pytest.approx(counter.get_total_flops() + 2 * summed, rel=0.03)
    with torch.profiler.profile(profile_memory=True) as profile:
        model(data.x.clone(), data.edge_index.clone()).sum().backward()
    changes = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    held = itertools.accumulate(event.nbytes() for event in sorted(changes, key=lambda event: event.start_ns()))
    assert cost.activation_bytes == pytest.approx(max(held), rel=0.15)


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (lambda: GraphSAGE(48, 64, 3, 4, dropout=0.5), {}),
        (lambda: GraphSAGE(48, 64, 3, 4), {"preaggregate": True}),
        (lambda: GraphSAGE(48, 64, 2, 4), {"representation": "coo"}),
        (
            lambda: GCN(48, 64, 2, 4),
            {"representation": "dense", "sampler": sg.sampling.Neighbor([5, 5], batch_size=256)},
        ),
        (lambda: GCN(48, 64, 2, 4, norm="batch_norm"), {"sampler": "full"}),
        (lambda: GAT(48, 64, 2, 4, heads=4), {"sampler": "labor"}),
        (lambda: ResidualGNN(48, 64, 2, 4, conv="gatv2"), {"sampler": "cluster"}),
        (lambda: SIGN(48, 64, 4), {"sampler": "full"}),
        (lambda: Own(48, 64, 2, 4), {}),
    ],
)
def test_a_miniature_predicts_the_real_step(graph, model, options):
    trainer = sg.Trainer(model(), graph, **options)
    weights, random = copy.deepcopy(trainer.model.state_dict()), torch.get_rng_state()
    cost = trainer.cost()
    assert torch.equal(random, torch.get_rng_state())
    torch.testing.assert_close(trainer.model.state_dict(), weights)
    batch, ledger = next(trainer.batches()), Ledger()
    with counting(ledger), tracing._Counting():
        trainer.forward(batch).log_softmax(1).sum().backward()
    assert cost.step_flops == pytest.approx(tracing.flops(ledger), rel=0.1)
    assert cost.activation_bytes == pytest.approx(ledger.peak_bytes, rel=0.1)


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_every_sampler_has_a_formula_and_sizes(sampler):
    cost = sg.Trainer(GCN(8, 8, 2, 4), learnable(), sampler=sampler).cost()
    assert cost.batch.startswith("n ")
    assert cost.layers[0][1] >= cost.layers[1][1] >= cost.seeds > 0


def test_work_that_is_done_once():
    data = awkward()
    assert sg.Trainer(LabelPropagation(5, 0.9), data).cost().once_flops == 2 * 5 * data.num_edges * 4
    cost = sg.Trainer(SGConv(20, 4, K=3), data).cost()
    assert (cost.once_flops, cost.table_bytes) == (2 * 3 * data.num_edges * 20, 3 * data.x.nbytes)
