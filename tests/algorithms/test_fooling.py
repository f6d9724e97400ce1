"""Models that a recording could get wrong. Each comes out right, block by block or whole."""

import inspect
import random

import pytest
import torch
import torch.nn.functional as F
import torch_geometric.nn as pyg
from torch import nn
from torch_geometric.utils import dropout_edge

import scalegnn as sg
from tests.algorithms import zoo
from tests.algorithms.own_models import assert_exact_predictions, assert_exact_step, graph_with, quiet_trainer


class Between(nn.Module):
    """Two layers, with anything between them."""

    def __init__(self, between, **options):
        super().__init__()
        self.between, self.scale, self.deep = between, 1.0, False
        self.conv1, self.conv2 = zoo.stack(pyg.GCNConv, **options)
        self.extra = pyg.SAGEConv(zoo.HIDDEN, zoo.HIDDEN)

    def forward(self, x, edge_index):
        return self.conv2(*self.between(self, self.conv1(x, edge_index).relu(), edge_index))


def branch_on_values(model, x, edge_index):
    if x.abs().max() > 1e9:
        x = x.tanh()
    return x, edge_index


def branch_on_the_number_of_nodes(model, x, edge_index):
    return (model.extra(x, edge_index) if x.size(0) > 140 else x), edge_index


def branch_on_the_number_of_edges(model, x, edge_index):
    return (2 * x if edge_index.shape[1] > 400 else x), edge_index


def skip_by_python(model, x, edge_index):
    return (x if model.training and random.random() < 0.01 else model.extra(x, edge_index)), edge_index


def skip_by_torch(model, x, edge_index):
    return (x if model.training and torch.rand(()) < 0.01 else model.extra(x, edge_index)), edge_index


def dropped_edges(model, x, edge_index):
    return x, dropout_edge(edge_index, 0.3, training=model.training)[0]


def mean_over_nodes(model, x, edge_index):
    return x - x.mean(0), edge_index


def divided_by_the_number_of_nodes(model, x, edge_index):
    return 100 * x / len(x), edge_index


def rolled_rows(model, x, edge_index):
    return x + x.roll(1, 0), edge_index


def through_numpy(model, x, edge_index):
    return x * torch.from_numpy(x.detach().numpy() > 0.1), edge_index


def by_attributes(model, x, edge_index):
    return model.scale * (model.extra(x, edge_index) if model.deep else x), edge_index


FOOLERS = [
    *(branch_on_values, branch_on_the_number_of_nodes, branch_on_the_number_of_edges, skip_by_python, skip_by_torch),
    *(dropped_edges, mean_over_nodes, divided_by_the_number_of_nodes, rolled_rows, through_numpy),
]


@pytest.mark.parametrize("between", FOOLERS)
def test_it_runs_whole_and_is_told_why(between):
    data, model = graph_with(), Between(between)
    with pytest.warns(sg.ScaleGNNWarning, match="runs whole"):
        trainer = sg.Trainer(model, data, quiet=True)
    lines, first = inspect.getsourcelines(between)
    assert any(f"line {first + k} of test_fooling.py" in trainer.explain() for k in range(len(lines))), (
        trainer.explain()
    )
    trainer.fit(1, eval=False)
    assert_exact_predictions(trainer, data)
    on_all = quiet_trainer(model, data, sampler="full")
    model.eval()
    assert_exact_step(on_all, data)


def test_edges_are_still_dropped_in_training():
    trainer = quiet_trainer(Between(dropped_edges), graph_with(), sampler="full")
    batch = next(trainer.batches())
    assert not torch.equal(trainer.forward(batch), trainer.forward(batch))


@pytest.mark.parametrize("change", [{"scale": 3.0}, {"deep": True}])
def test_a_callback_changes_an_attribute(change):
    class Change(sg.Callback):
        def on_step_end(self, trainer, *_):
            vars(trainer.model).update(change)

    data, model = graph_with(), Between(by_attributes)
    sampler = sg.sampling.Neighbor([-1, -1, -1], batch_size=30)
    trainer = quiet_trainer(model, data, sampler=sampler, callbacks=[Change()])
    trainer.fit(1, eval=False)
    assert (model.extra.lin_l.weight.grad is not None) == model.deep
    assert "runs whole" not in trainer.explain()
    assert_exact_predictions(trainer, data)
    assert_exact_step(trainer, data)


def test_a_cached_layer_keeps_no_batch_and_no_probe():
    data, model = graph_with(), Between(by_attributes, cached=True)
    trainer = quiet_trainer(model, data, sampler=sg.sampling.Neighbor([-1, -1], batch_size=30))
    trainer.fit(1, eval=False)
    assert model.conv1.cached and model.conv1._cached_edge_index is None  # noqa: PT018
    assert_exact_step(trainer, data)
    model(torch.randn(3, zoo.INPUTS), torch.tensor([[0], [1]]))  # now it holds another graph
    expected = Between(by_attributes)
    expected.load_state_dict(model.state_dict())
    torch.testing.assert_close(trainer.predict(), expected(data.x, data.edge_index), atol=1e-5, rtol=1e-4)


def test_probing_leaves_no_trace():
    data, model = graph_with(), zoo.GcnWithBatchNorm(0.5)
    before, states = {name: one.clone() for name, one in model.state_dict().items()}, torch.get_rng_state()
    quiet_trainer(model, data).explain()
    assert torch.equal(states, torch.get_rng_state())
    assert all(torch.equal(before[name], one) for name, one in model.state_dict().items())
    assert all(one.grad is None for one in model.parameters())


class ClosedGate(nn.Module):
    """At first its messages are all zero, so they do not show which edges it reads."""

    def __init__(self):
        super().__init__()
        self.gate, self.linear = nn.Parameter(torch.zeros(1)), nn.Linear(zoo.INPUTS, zoo.CLASSES)

    def forward(self, x, edge_index):
        x = self.linear(x)
        return x.index_add(0, edge_index[0], (self.gate * x[edge_index[1]]).tanh())


def test_a_gate_that_opens_later():
    data, model = graph_with(), ClosedGate()
    trainer = quiet_trainer(model, data, sampler=sg.sampling.Neighbor([-1], batch_size=30), lr=0.1)
    assert not model.gate.any()
    trainer.fit(1, eval=False)
    assert_exact_predictions(trainer, data)
    assert_exact_step(trainer, data)


class Propagated(nn.Module):
    def __init__(self):
        super().__init__()
        self.mlp, self.appnp = pyg.MLP([zoo.INPUTS, zoo.HIDDEN, zoo.CLASSES], norm=None), pyg.APPNP(10, 0.1)

    def forward(self, x, edge_index):
        return self.appnp(self.mlp(x), edge_index)


def test_default_fanouts_follow_the_hops():
    assert len(quiet_trainer(Propagated(), graph_with())._run.sampler.fanout) == 10
    with pytest.warns(sg.ScaleGNNWarning, match=r"10 hops.* 3 fan-outs|3 fan-outs.* 10 hops"):
        sg.Trainer(Propagated(), graph_with(), sampler=sg.sampling.Neighbor([5, 5, 5]), quiet=True).fit(1)


def test_a_custom_loss_gets_all_outputs():
    data, seen = graph_with(), []

    def loss(out, y):
        seen.append([one.shape for one in out])
        return F.cross_entropy(out[0], y) + out[1].square().mean()

    quiet_trainer(zoo.SeveralOutputs(0.0), data, loss=loss).fit(1, eval=False)
    assert seen[-1] == [(90, zoo.CLASSES), (90, zoo.HIDDEN)]


class WeightForEachEdge(nn.Module):
    def __init__(self, edges):
        super().__init__()
        self.weights, self.conv = nn.Parameter(torch.rand(edges) + 0.5), pyg.GraphConv(zoo.INPUTS, zoo.CLASSES)

    def forward(self, x, edge_index):
        return self.conv(x, edge_index, self.weights)


class RowForEachNode(nn.Module):
    def __init__(self, nodes):
        super().__init__()
        self.rows, self.conv = nn.Embedding(nodes, zoo.INPUTS), pyg.GCNConv(zoo.INPUTS, zoo.CLASSES)

    def forward(self, x, edge_index):
        return self.conv(x + self.rows.weight, edge_index)


@pytest.mark.parametrize("build", [lambda d: WeightForEachEdge(d.num_edges), lambda d: RowForEachNode(d.num_nodes)])
def test_a_parameter_for_each_edge_or_node_trains_on_the_whole_graph(build):
    data = graph_with()
    with pytest.warns(sg.ScaleGNNWarning, match="on the whole graph in every step"):
        trainer = sg.Trainer(build(data), data, sampler=sg.sampling.Neighbor([2]), quiet=True)
    assert_exact_step(trainer, data)
    trainer.fit(2)
    assert_exact_predictions(trainer, data)


def test_large_integer_codes_reach_the_model_unchanged():
    class Parity(nn.Module):
        def __init__(self):
            super().__init__()
            self.rows, self.conv = nn.Embedding(2, zoo.HIDDEN), pyg.SAGEConv(zoo.HIDDEN, zoo.CLASSES)

        def forward(self, x, edge_index):
            return self.conv(self.rows(x % 2), edge_index)

    data = graph_with()
    data.x = 16_777_216 + torch.arange(data.num_nodes) % 2
    trainer = quiet_trainer(Parity(), data, sampler=sg.sampling.Neighbor([-1]))
    assert_exact_step(trainer, data)
    assert_exact_predictions(trainer, data)
