"""Typed models, and the layers that are no matrix product, on a GPU or its stand-in against the host."""

import copy
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch_geometric.nn as pyg
from torch import nn

import scalegnn as sg
from tests.algorithms import zoo
from tests.algorithms.own_models import graph_with, quiet_trainer
from tests.algorithms.test_typed_models import Rgcn, built
from tests.algorithms.typed_zoo import TYPED_ZOO
from tests.oracles import assert_close
from tests.simulated import Simulation

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a cuda device")
each_gpu = pytest.mark.parametrize("gpu", [Simulation, pytest.param(nullcontext, marks=needs_cuda, id="cuda")])
SAMPLER = sg.sampling.Neighbor([3, 2], batch_size=20)


def with_edge_types():
    data = graph_with()
    data.edge_type = torch.randint(4, (data.num_edges,))
    return Rgcn(pyg.RGCNConv, num_bases=3), data


def with_embeddings():
    model, data = built(TYPED_ZOO["TurnsEdgesAround"])
    data["author"].num_nodes = len(data["author"].pop("x"))
    return model, data


CASES = {
    "maximum": lambda: (pyg.GraphSAGE(zoo.INPUTS, 8, 2, 4, aggr="max"), graph_with()),
    "gine": lambda: (zoo.Gine(0), graph_with("edge_attr")),
    "rgcn": with_edge_types,
    "embeddings": with_embeddings,
} | {name: partial(built, TYPED_ZOO[name]) for name in ("MixedHeteroConv", "WithEdgeFeaturesAndWeights", "Hgt")}


@each_gpu
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(("placement", "precision"), [("device", "fp32"), ("cached", "bf16")])
def test_training_and_prediction_follow_the_host(name, placement, precision, gpu):
    model, data = CASES[name]()
    options = {"optimizer": "sgd", "sampler": SAMPLER, "node_embeddings": 8 if name == "embeddings" else None}
    host = quiet_trainer(model, data, device="cpu", lr=0.001, **options)
    twin = copy.deepcopy(model)  # now that its lazy layers have weights
    expected, predictions = host.fit(max_steps=3, eval=False), host.predict()
    with gpu():
        device = quiet_trainer(twin, data, device="cuda", placement=placement, precision=precision, lr=0.001, **options)
        assert device._run.program.whole_model is None
        loss = device.fit(max_steps=3, eval=False).loss
        assert loss == pytest.approx(expected.loss, rel=1e-4 if precision == "fp32" else 0.03)
        if precision == "fp32":
            assert_close(device.predict(), predictions)
            for one, other in zip(twin.parameters(), model.parameters(), strict=True):
                if other.grad is not None:
                    assert_close(one.grad.cpu(), other.grad)


class GuardsAgainstOverflow(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.conv = nn.Linear(zoo.INPUTS, 8), pyg.SAGEConv(8, zoo.CLASSES)

    def forward(self, x, edge_index):
        large = self.first(x).float()
        large *= 1e6
        return self.conv(large / 1e6, edge_index)


@each_gpu
def test_a_models_own_float_holds_under_autocast(gpu):
    model, data = GuardsAgainstOverflow(), graph_with()
    expected = quiet_trainer(copy.deepcopy(model), data, device="cpu").fit(1, eval=False).loss
    with gpu():
        trainer = quiet_trainer(model, data, device="cuda", precision="fp16")
        assert trainer._run.program.blocks == 1
        assert trainer.fit(1, eval=False).loss == pytest.approx(expected, rel=0.01)
