"""Models that do more on the real graph, or after training, than they do on a small probe."""

import pytest
import torch
import torch.nn.functional as F
import torch_geometric.nn as pyg
from torch import nn
from torch_geometric.utils import scatter

import scalegnn as sg
from tests.algorithms.own_models import assert_exact_predictions, assert_exact_step, graph_with, quiet_trainer
from tests.algorithms.zoo import CLASSES, INPUTS


class ClipsAllMessages(pyg.MessagePassing):
    def forward(self, x, edge_index):
        return self.propagate(edge_index, x=x)

    def message(self, x_j):
        return x_j * (200 / x_j.norm()).clamp(max=1)


class Before(nn.Module):
    """A layer, with anything before it. The graph's features are far larger than a probe's."""

    def __init__(self, before):
        super().__init__()
        self.before, self.conv = before, pyg.GraphConv(INPUTS, CLASSES)
        self.clips, self.norm = ClipsAllMessages(), nn.BatchNorm1d(1, affine=False)
        self.gcn, self.appnp = pyg.GCNConv(INPUTS, INPUTS), pyg.APPNP(2, 0.1, dropout=0.5)
        genconv = pyg.GENConv(INPUTS, INPUTS, norm="layer")
        self.deep = pyg.DeepGCNLayer(genconv, nn.LayerNorm(INPUTS), nn.ReLU(), ckpt_grad=True)
        self.kinds = [1.0 + (torch.arange(150) >= 100)]

    def forward(self, x, edge_index, edge_weight):
        return self.conv(self.before(self, x.clone(), edge_index, edge_weight), edge_index)


def large_values():
    data = graph_with("weights")
    data.x, data.edge_weight[400] = 20 * data.x, 900
    return data


def first_rows(model, x, edge_index, weights):
    x[:100] += 5
    return x


def first_edges(model, x, edge_index, weights):
    return model.gcn(x, edge_index[..., :1000])


def chunks_of_rows(model, x, edge_index, weights):
    return torch.cat([chunk.relu() for chunk in x.split(64)])


def chunks_of_edges(model, x, edge_index, weights):
    return sum(x.index_add(0, chunk[1], x[chunk[0]]) for chunk in edge_index.split(300, dim=1))


def edges_of_low_ids(model, x, edge_index, weights):
    return model.gcn(x, edge_index[:, edge_index[0] < 100])


def table_by_id(model, x, edge_index, weights):
    return x.index_add(0, edge_index[1], model.kinds[0][edge_index[0]][:, None] * x[edge_index[0]])


def norm_of_all_weights(model, x, edge_index, weights):
    return x.index_add(0, edge_index[1], (weights / weights.norm().clamp(min=50))[:, None] * x[edge_index[0]])


def norm_of_all_messages(model, x, edge_index, weights):
    return model.clips(x, edge_index)


def columns_over_a_threshold(model, x, edge_index, weights):
    return F.normalize((x - 10).relu(), dim=0)


def rows_by_a_mask(model, x, edge_index, weights):
    is_small = x[:, 0] < 10
    x[is_small] = 2 * x[is_small]
    return x


def clamps_a_view(model, x, edge_index, weights):
    x[:, 0].clamp_(max=10)
    return x


def clamps_its_weights(model, x, edge_index, weights):
    model.conv.lin_rel.weight.data.clamp_(-0.3, 0.3)
    return x


@pytest.mark.parametrize(
    ("before", "reason"),
    [
        (first_rows, "by their position"),
        (first_edges, "by their position"),
        (chunks_of_rows, "by their position"),
        (chunks_of_edges, "by their position"),
        (edges_of_low_ids, "by their ids"),
        (table_by_id, "node ids in a table"),
        (norm_of_all_weights, "statistic over all edges"),
        (norm_of_all_messages, "statistic over all edges"),
        (columns_over_a_threshold, "combines the rows"),
        (rows_by_a_mask, "by a mask"),
        (clamps_a_view, "through a view"),
        (clamps_its_weights, "model's own tensors"),
    ],
)
def test_it_runs_whole(before, reason):
    data = large_values()
    trainer = quiet_trainer(Before(before), data, lr=0.1)
    trainer.fit(1, eval=False)
    assert_exact_predictions(trainer, data)
    assert reason in trainer.explain()


def outgoing_over_a_threshold(model, x, edge_index, weights):
    return x.index_add(0, edge_index[0], (x > 10).float()[edge_index[1]])


def running_statistics_of_edges(model, x, edge_index, weights):
    return x + scatter(model.norm(weights[:, None]), edge_index[1], 0, len(x))


def counts_the_edges_that_it_keeps(model, x, edge_index, weights):
    senders, receivers = edge_index[:, weights < 100]
    return x + x.new_zeros(len(x)).index_add(0, receivers, torch.ones(len(senders)))[:, None]


def complex_rows(model, x, edge_index, weights):
    return (torch.fft.fft(x) * scatter(x[edge_index[0]], edge_index[1], 0, len(x), "mean")).imag


def writes_columns(model, x, edge_index, weights):
    x[:, :4] *= 2
    x[:, 4:100] += 1
    return model.gcn(x, edge_index)


def checkpoints_a_layer(model, x, edge_index, weights):
    return model.deep(x, edge_index)


def drops_weights_in_each_hop(model, x, edge_index, weights):
    return model.appnp(x, edge_index)


def drops_messages(model, x, edge_index, weights):
    return scatter(F.dropout(x[edge_index[0]], 0.5, model.training), edge_index[1], 0, len(x), "mean")


@pytest.mark.parametrize(
    "before",
    [
        *(outgoing_over_a_threshold, running_statistics_of_edges, complex_rows, writes_columns),
        *(counts_the_edges_that_it_keeps, checkpoints_a_layer, drops_weights_in_each_hop, drops_messages),
    ],
)
def test_it_runs_block_by_block(before):
    data, model = large_values(), Before(before)
    hops = quiet_trainer(model, data)._run.program.blocks
    assert hops is not None
    trainer = quiet_trainer(model, data, sampler=sg.sampling.Neighbor([-1] * hops, batch_size=30))
    assert_exact_predictions(trainer, data)
    trainer.fit(1, eval=False)
    assert_exact_predictions(trainer, data)
    model.eval()
    assert_exact_step(trainer, data)


def test_degrees_of_dropped_weights_are_those_of_the_messages():
    def drops_weights(model, x, edge_index, weights):
        return model.gcn(x, edge_index, F.dropout(weights, 0.5, model.training))

    assert "normalises by those that are left" in quiet_trainer(Before(drops_weights), large_values()).explain()


class MeanForEachType(nn.Module):
    """A probe has as many edges of one type as of another."""

    def __init__(self):
        super().__init__()
        self.linears = nn.ModuleList(nn.Linear(INPUTS, CLASSES) for _ in range(4))

    def forward(self, x, edge_index, edge_type):
        out = 0
        for number, linear in enumerate(self.linears):
            senders, receivers = edge_index[:, edge_type == number]
            out = out + linear(scatter(x[senders], receivers, 0, len(x), "mean"))
        return out


def test_sets_of_edges_of_one_size_are_told_apart():
    data, model = graph_with(), MeanForEachType()
    data.edge_type = torch.randint(4, (data.num_edges,))
    trainer = quiet_trainer(model, data)
    assert trainer._run.program.blocks == 1, trainer.explain()
    torch.testing.assert_close(trainer.predict(), model(data.x, data.edge_index, data.edge_type))
